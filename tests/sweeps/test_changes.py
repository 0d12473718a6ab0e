"""What a user changes after `train` has returned alters no score, identity or report."""

import types

import gymnasium
import jax
import numpy as np
import pytest

import jaxrl_value as jv
from jaxrl_value.experiments import identity
from jaxrl_value.experiments.plan import Sweep
from jaxrl_value.networks.policies import TablePolicy
from jaxrl_value.sweeps.runs import Runs

AGENT = jv.QLearning(total_steps=12, num_envs=1)
price = None  # shares its name with an attribute, and nothing reads it


class Shop(gymnasium.Env):
    """Pays its price on every step."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def __init__(self, price):
        self.price = price

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.price[0], True, False, {}


def train(env, agent=AGENT, **options):
    return jv.train(agent, env, progress=False, eval_episodes=2, eval_points=1, **options)


def test_a_jax_environment_keeps_its_scores_and_is_refused_once_changed(tmp_path):
    tolls = np.array([2.0])
    env = jv.make_env((lambda key: (0, 0), lambda key, s, a: (0, 0, -tolls[0], True)), num_actions=2, num_states=1)
    runs, _ = train(env), train(env, out=tmp_path)
    loaded = jv.load(tmp_path, env=env)
    tolls[0] = 7
    assert runs[0].score == -2 and jv.Report(runs, loaded).summary()["iqm"].tolist() == [-2]
    for call in runs.evaluate, runs.env, loaded.evaluate:
        with pytest.raises(jv.InputError, match="environment custom has changed"):
            call()
    tolls[0] = 2
    assert runs.env().name == "custom"


def test_a_host_environment_keeps_its_row_and_is_refused_once_changed():
    market, calls, sweeps = types.SimpleNamespace(price=0.0), [], []

    def make():
        calls.append(None)
        return Shop([market.price])

    env = jv.make_env(make)
    for market.price in 4.0, 6.0:
        sweeps.append(train(env))
    assert jv.Report(*sweeps).summary()[["env", "iqm"]].values.tolist() == [["make", 4], ["make (2)", 6]]
    assert sweeps[1].env().on_host  # its log is no change
    with pytest.raises(jv.InputError, match="has changed"):
        sweeps[0].evaluate()


def test_a_change_that_no_probe_meets_is_refused_and_loses_no_row(monkeypatch):
    monkeypatch.setattr(identity.probes, "_block", lambda *_: [0.0, 0.0, 0.0])
    prices, sweeps = {}, []

    class Late(Shop):
        def step(self, action):
            return 0, prices["late"], True, False, {}

    prices["late"] = 0.0
    env = jv.make_env(Late, price=None)
    for prices["late"] in 1.0, 9.0:
        sweeps.append(train(env))
    assert jv.Report(*sweeps, sweeps[0]).summary()["iqm"].tolist() == [1, 9]
    with pytest.raises(jv.InputError, match="has changed"):
        sweeps[0].evaluate()


def test_plain_data_is_copied(monkeypatch):
    prices, others = np.array([3.0]), [5.0]
    env = jv.make_env(Shop, price=prices)
    prices[0] = 8
    runs = train(env, grid=[{}, {"env.price": others}])
    others[0] = 8
    monkeypatch.setitem(globals(), "price", 8)
    assert runs.evaluate(1).tolist() == [[3], [5]] and runs.settings[1] == {"env.price": [5]}

    gamma = np.array(0.5)
    (setting,) = Sweep(AGENT.replace(gamma=gamma), jv.make_env("TwoCell"), [0], [{}]).settings
    gamma[...] = 0.25
    assert setting.identity["agent.gamma"] == 0.5


def test_a_changed_policy_is_refused():
    scale = [1.0]

    class Scaled(TablePolicy):
        def values(self, encoded):
            return scale[0] * super().values(encoded)

    class Scaling(jv.QLearning):
        def policy(self, state):
            plain = super().policy(state)
            return Scaled(table=plain.table, spaces=plain.spaces)

    runs = train(jv.make_env("TwoCell"), Scaling(total_steps=12, num_envs=1))
    assert runs.q_values([0]).shape == (1, 1, runs.env().num_actions)
    scale[0] = -1.0
    assert np.isfinite(runs[0].score)
    for call in runs.evaluate, runs.against_exact, lambda: runs.q_values([0]):
        with pytest.raises(jv.InputError, match="agent has changed"):
            call()


@pytest.mark.parametrize("name", ["TwoCell", "gymnasium:FrozenLake-v1"])
def test_built_in_parts_are_not_settled(name):
    env = jv.make_env(name)
    assert not any(Sweep(jv.make_agent(a, env), env, [0], [{}]).settings[0].has_own_code for a in ("sarsa", "r2d2"))


def test_a_report_says_when_it_leaves_out_a_run_that_differs():
    runs = train(jv.make_env("TwoCell"))
    assert runs._results[0].scores is None and not identity.has_own_parts(runs[0].policy)
    (result,) = runs._results
    other = Runs(runs.catalogue, runs.keys, [result.take([0], [0])])
    other.scores = jax.tree.map(np.copy, runs.scores) | {"score": runs.scores["score"] + 1}
    with pytest.warns(UserWarning, match=r"seeds \[0\], and ended differently"):
        assert jv.Report(runs, other).summary()["seeds"].tolist() == [1]
