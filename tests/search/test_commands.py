import subprocess
import sys

import numpy as np
import optax
import pandas as pd
import pytest
from PIL import Image

import jaxrl_value as jv
from jaxrl_value.agents import recipes
from jaxrl_value.experiments.identity import difference
from jaxrl_value.experiments.plan import Sweep
from jaxrl_value.parts import registry
from jaxrl_value.search.commands import command_for
from jaxrl_value.sweeps import training
from tests.search.world import AGENT, ENV
from tests.support import assert_same_runs
from tests.test_cli import run  # noqa: F401


def words_of(command):
    """As a shell splits them, after `jaxrl-value`."""
    return subprocess.check_output(["sh", "-c", f"printf '%s\\0' {command}"], text=True).split("\0")[1:-1]


def test_the_printed_command_trains_the_winner_again(run, tmp_path):  # noqa: F811
    line = "tune q_learning FrozenLake-v1 --env-set is_slippery=false --trials 3 --seeds 1 --held-out 5-6"
    fields = "total_steps=4000", "num_envs=4", "epsilon=0", "learning_rate=0"
    given = [word for field in (*fields, "name==$(echo a) '$b$'") for word in ("--set", field)]
    options = *given, "--space", "default", "--space", "learning_rate=0.1:1:log", "--out", tmp_path / "search"
    status, printed, _ = run(line, *options)
    assert status == 0 and run("", *words_of(printed.splitlines()[-1]), "--out", tmp_path / "again")[0] == 0
    again = jv.load(tmp_path / "again")
    assert_same_runs(again, jv.load(tmp_path / "search"))
    assert again.seeds == [5, 6] and again.agent_name == "=$(echo a) '$b$'" and again.scores["score"].min() == 1
    assert list(pd.read_csv(tmp_path / "search" / "trials.csv"))[-3:] == ["diverged", "gamma", "learning_rate"]
    assert Image.open(tmp_path / "search" / "search.png").width > 500


@pytest.mark.parametrize("space", ["gamma=0.5:", "gamma=a:b", "gamma=0:1:log:2", "gamma=1:0", "gamma"])
def test_a_bad_space_is_one_line(space, run):  # noqa: F811
    status, printed, error = run("tune q_learning TwoCell --space", space)
    assert (status, printed, error.count("\n")) == (2, "", 1) and "gamma" in error


class Halved(jv.Schedule):
    start: float = 1.0

    def __call__(self, progress):
        return self.start * 0.5**progress.fraction


@pytest.fixture
def own_names(monkeypatch):
    monkeypatch.setitem(registry.OWN, "Halved", Halved)
    monkeypatch.setitem(recipes.RECIPES, "mine", recipes.recipe_of("sarsa"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: jv.make_agent("rainbow", ENV, total_steps=3_000).replace(num_envs=16, optimizer=optax.sgd),
        lambda: jv.make_agent("dqn", ENV, optimizer="adam(eps=1e-4)", network=jv.MLP((8,))).replace(memory=jv.GRU(4)),
        lambda: jv.PQN(name="pqn", max_grad_norm=None),
        lambda: jv.make_agent("mine", ENV, epsilon=Halved(1 / 3)),
    ],
)
def test_a_command_makes_the_same_experiment(make, own_names, run, monkeypatch):  # noqa: F811
    sweep, asked = Sweep.of(make(), ENV, [3, 1], None), []
    monkeypatch.setattr(training, "carry_out", lambda sweep, folder: sys.exit(asked.append(sweep)))
    words = words_of(command_for(sweep))
    run("", *words)
    assert "mine" not in words and asked[0].seeds == [3, 1] and not difference(asked[0].identity, sweep.identity)


@pytest.mark.parametrize("epsilon", [Halved(), lambda progress: 0.5])
def test_code_without_a_name_has_no_command(epsilon):
    assert command_for(Sweep(AGENT.replace(epsilon=epsilon), ENV, [0], [{}])) is None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MountainCar-v0", {"bins": (np.int64(3), 5), "bounds": np.float32([[-1.2, -0.07], [0.6, 0.07]])}),
        ("MountainCar-v0", {"bins": 3, "goal_position": np.inf, "force": np.array(0.002)}),
        ("FrozenLake-v1", {"desc": np.array(["SF", "HG"])}),
    ],
)
def test_a_command_holds_arrays(name, options, run, monkeypatch):  # noqa: F811
    sweep, asked = Sweep.of(jv.QLearning(name="q_learning"), jv.make_env(name, **options), 1, None), []
    monkeypatch.setattr(training, "carry_out", lambda sweep, folder: sys.exit(asked.append(sweep)))
    run("", *words_of(command_for(sweep)))
    assert not difference(asked[0].identity, sweep.identity)
