import ast

from tests.support import ROOT

LEVELS = {"errors": 0, "parts": 1, "models": 1, "agents": 2, "envs": 2, "loop": 3, "sweeps": 4, "cli": 5}


def test_imports_point_one_way():
    files = list((ROOT / "jaxrl_value").glob("*/*.py"))
    assert {file.parent.name for file in files} == LEVELS.keys() - {"errors"}
    for file in files:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxrl_value."):
                own, used = file.parent.name, node.module.split(".")[1]
                assert used == own or LEVELS[used] < LEVELS[own], f"{file.name} imports {node.module}"
