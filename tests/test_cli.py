import contextlib
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxrl_value as jv
from jaxrl_value.cli import main, values
from tests.support import ROOT, python


@pytest.fixture
def run(capsys, monkeypatch):
    """The command, in this process: (exit status, standard output, standard error)."""

    def command(line, *more):
        monkeypatch.setattr(sys, "argv", ["jaxrl-value", *line.split(), *map(str, more)])
        monkeypatch.setattr(main, "_configure", lambda: None)
        with pytest.raises(SystemExit) as stopped:
            main.main()
        return stopped.value.code, *capsys.readouterr()

    return command


def test_the_main_job_solves_cartpole():
    result = python("-m", "jaxrl_value", "train", "dqn", "CartPole-v1", "--seeds", 8, "--json", env={"XLA_FLAGS": ""})
    status, (row,) = result.returncode, json.loads(result.stdout)["summary"]
    assert status == 0 and row["iqm"] >= 475 and row["diverged"] == 0 and len(row["scores"]) == 8


def test_train_report_and_play(run, tmp_path):
    line = "train q_learning,sarsa FrozenLake-v1 --seeds 10-12 --env-set is_slippery=false --grid gamma=0.9,0.99 --out"
    status, table, _ = run(line, tmp_path, "--set", "total_steps=1e5")
    assert status == 0 and "probability" in table
    assert run("report", tmp_path)[:2] == (0, table) and (tmp_path / "report" / "curves.png").exists()
    assert "gained 1 in 6 steps" in run("play", tmp_path / "sarsa-FrozenLake-v1")[1]
    assert Image.open(tmp_path / "sarsa-FrozenLake-v1" / "play.gif").n_frames == 7


def test_a_list_of_settings_the_best_policy_and_going_on(run, tmp_path):
    line = "train q_learning,sarsa TwoCell --seeds 2 --setting gamma=0.5 --setting gamma=0.9,num_envs=2 --json --set"
    assert run(line, "total_steps=2000", "--keep", "best", "--eval-points", 3, "--out", tmp_path / "a")[0] == 0
    options = "--set", "learning_rate=0", "--start-from", tmp_path / "a", "--eval-episodes", 2, "--out", tmp_path / "b"
    rows = json.loads(run(line, "total_steps=20", *options)[1])["summary"]
    assert [(row["gamma"], row["num_envs"], row["iqm"]) for row in rows] == [(0.5, 16, 500), (0.9, 2, 500)] * 2
    first, second = (jv.load(tmp_path / name / "sarsa-TwoCell") for name in "ab")
    assert (first.q_values([0, 1]) == second.q_values([0, 1])).all() and (second.scores["episodes"] == 2).all()


@pytest.mark.parametrize("env", ["gymnasium:CartPole-v1", "Breakout-MinAtar", "UmbrellaChain-bsuite"])
def test_play_draws_other_kinds_of_env(env, run, tmp_path):
    assert run(f"train dqn {env} --set total_steps=64 --set network=MLP(4) --out", tmp_path)[0] == 0
    assert run("play --frames 5", tmp_path)[0] == 0
    assert Image.open(tmp_path / "play.gif").n_frames > 1


def test_a_csv_model_trains(run):
    status, out, _ = run("train q_learning --json --set total_steps=1e5", next(ROOT.glob("examples/data/*.csv")))
    (row,) = json.loads(out)["summary"]
    assert status == 0 and row["exact_return"] == pytest.approx(row["optimal_return"], rel=0.02)


def test_list(run):
    assert {"rainbow", "pqn"} <= set(json.loads(run("list --json")[1])["agents"])
    assert "replay.capacity = " in run("list dqn CartPole-v1")[1]


@pytest.mark.parametrize(
    "line, message",
    [
        ("train dqnn CartPole-v1", "Did you mean 'dqn'"),
        ("train dqn Pendulum-v1", "continuous"),
        ("train dqn CartPole-v1 --set gamma", "name=value"),
        ("train dqn CartPole-v1 --set gamma=1,5", "gamma must be"),
        ("train dqn CartPole-v1 --set value=Categorica(5)", "Did you mean 'Categorical'"),
        ("train dqn CartPole-v1 --set gamma=0.5 --grid gamma=0.1,0.2", "both"),
        ("train dqn CartPole-v1 --seeds many", "--seeds takes"),
        ("train dqn CartPole-v1 --set replay.capacity=1e12", "replay.capacity"),
        ("train dqn missing.csv", "missing.csv"),
        ("report missing", "not a run folder"),
    ],
)
def test_a_mistake_gets_one_line(line, message, run):
    status, out, error = run(line)
    assert status != 0 and not out and message in error and error.count("\n") == 1


@pytest.mark.parametrize(
    "text, value",
    [
        ("1e5", 100_000),
        ("100_000", 100_000),
        ("1e-3", 0.001),
        ("TRUE", True),
        ("none", None),
        ("(64, 64)", (64, 64)),
        ("64,64", (64, 64)),
        ("[8]", (8,)),
        ("8x8", "8x8"),
        ("double", jv.Double()),
        ("Categorical(11, -1, high=1e3)", jv.Categorical(11, -1, 1000)),
        ("__import__('os').getcwd()", "__import__('os').getcwd()"),
    ],
)
def test_values(text, value):
    parsed = values.parse_settings([f"x = {text}"])["x"]
    assert parsed == value and type(parsed) is type(value)


VALUES = st.one_of(st.integers(), st.floats(-1e9, 1e9), st.booleans(), st.lists(st.integers(), max_size=3).map(tuple))


@given(st.lists(VALUES, min_size=1, max_size=4))
def test_a_grid_reads_back_what_python_prints(items):
    assert values.parse_grid([f"x={','.join(map(repr, items))}"]) == {"x": items}


@given(st.text(st.sampled_from("=,()[]{}'\"1e5_-.* MLP\0x")) | st.text())
def test_any_text_is_read_or_refused_clearly(text):
    for parse in values.parse_settings, values.parse_grid:
        with contextlib.suppress(jv.InputError):
            assert list(parse([f"x={text}"])) == ["x"]


def test_help_needs_no_jax():
    result = python("-X", "importtime", "-m", "jaxrl_value", "train", "--help")
    assert "--seeds" in result.stdout
    assert not {"jax", "numpy"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_a_repeated_command_compiles_nothing(tmp_path, monkeypatch):
    command, env = ("-m", "jaxrl_value", "train", "sarsa", "FrozenLake-v1", "--json"), {"XDG_CACHE_HOME": str(tmp_path)}
    for name in "JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS":
        monkeypatch.delenv(name)
    first, cached = python(*command, env=env), set(tmp_path.rglob("*"))
    assert json.loads(first.stdout) == json.loads(python(*command, env=env).stdout)
    assert any("advance" in path.name for path in cached) and set(tmp_path.rglob("*")) == cached
