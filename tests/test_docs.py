"""The docs' code and the examples run, at small sizes."""

import re
import runpy
import shlex
import sys

import pytest

import jaxrl_value as jv
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def output_of(tmp_path, monkeypatch, capsys):
    """Runs a script as the main program, but in this process, which has imported and compiled much of what it needs."""

    def run(script, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", list(map(str, (script, *arguments))))
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    return run


def short(agent, env, seeds=1, grid=None, train=jv.train, **options):
    """Every run of a page is cut to two seeds and a few thousand steps."""
    steps = min(agent.total_steps, max(6_000, 2 * agent.cycle * agent.num_envs))
    return train(agent.replace(total_steps=steps), env, min(seeds, 2), grid, **options)


def short_search(agent, env, trials=64, tune=jv.tune, **options):
    return tune(agent.replace(total_steps=2_000), env, 2, seeds=1, held_out=1, **options | {"out": None})


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


RUN_HERE = [page for page in PAGES if blocks(page, "python") and page.name != "third_party.md"]  # see tests/envs


@pytest.mark.parametrize("page", RUN_HERE, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch, output_of):
    monkeypatch.setattr(jv, "train", short)
    monkeypatch.setattr(jv, "tune", short_search)
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    output_of("page.py")


def test_the_docs_commands_parse():
    from typer.main import get_command

    from jaxrl_value.cli.main import app

    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    commands = [shlex.split(line.split("jaxrl-value ")[-1], comments=True) for line in lines if "jaxrl-value " in line]
    assert len(commands) > 10
    for name, *arguments in (words[2:] if words[0] == "--import" else words for words in commands):
        get_command(app).commands[name].make_context(name, arguments)


def test_links_lead_somewhere_and_every_public_name_is_documented():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in jv.__all__ if not re.search(rf"`{name}\b", reference)] == []


@pytest.mark.parametrize(
    "script, expected",
    [
        (
            "textbook.py",
            r"(?s)-2\.25 +-2\.75.*episode 2000: 0\.9[89].*QLearning.* -13 when.*Sarsa.* -1[57] when",
        ),
        ("own_loop.py", r"V\(start\) = 0\.(5[6-9]|6[0-2])"),
        ("replay_only.py", r"\[2\.75, 3\.5, 5\.0\]"),
        ("ablation.py --seeds 2 --steps 800 --envs CartPole-v1 --parts c51", "rainbow_no_c51"),
    ],
)
def test_an_example(script, expected, output_of):
    name, *arguments = script.split()
    assert re.search(expected, output_of(ROOT / "examples" / name, *arguments))


def test_the_tensorboard_example(tmp_path, output_of):
    output_of(ROOT / "examples" / "tensorboard_log.py", tmp_path)
    assert b"episode_return/run_1" in next(tmp_path.glob("events.*")).read_bytes()
