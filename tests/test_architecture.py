import ast
import graphlib
import re

from tests.support import ROOT

ORDER = (
    "errors backend parts,mdp networks,replay,solvers agents,envs loop experiments storage reports sweeps search cli"
)
LEVELS = {name: level for level, names in enumerate(ORDER.split()) for name in names.split(",")}
FILES = list((ROOT / "jaxrl_value").glob("*/*.py"))


def imports(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxrl_value."):
            parts = node.module.split(".")[1:]
            yield from ((*parts, alias.name)[:2] for alias in node.names)


def test_imports_point_one_way():
    assert {file.parent.name for file in FILES} == LEVELS.keys() - {"errors"}
    graph = {(file.parent.name, file.stem): set(imports(file)) for file in FILES}
    for (own, name), used in graph.items():
        for package, module in used:
            assert package == own or LEVELS[package] < LEVELS[own], f"{own}/{name} imports {package}/{module}"
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle within a folder


def test_agents_know_nothing_of_the_device_or_the_compiler():
    for file in FILES:
        if file.parent.name == "agents":
            assert not set(imports(file)) & {("backend", "devices"), ("backend", "fusion")}, file.name


def test_no_experimental_module_is_imported_before_it_is_needed():
    assert [
        file.name for file in FILES if re.search(r"(?m)^(from|import) .*experimental", file.read_text("utf-8"))
    ] == []
