"""Two experiments are the same only if they compute the same, in folders and in reports."""

import json
import random
from types import SimpleNamespace

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_value as jv
from jaxrl_value.experiments import fingerprints, identity
from jaxrl_value.experiments.plan import Sweep
from tests.support import Counter, loop_world, python

QUICK = jv.QLearning(total_steps=200, num_envs=2)
DEEP = jv.PQN(total_steps=8, num_envs=2, rollout_steps=2, minibatches=1, epochs=1, network=jv.MLP((2,)))


def difference(first, second):
    there, here = (Sweep.of(*pair, 1, None).settings[0].identity for pair in (first, second))
    found = identity.difference(json.loads(json.dumps(there)), here)
    assert found or identity.bucket(there) == identity.bucket(here)
    return found


def shop(prices, combine=jnp.add, **options):
    def step(key, state, action):
        return 0, state, combine(jnp.asarray(prices)[action], 1.0), True

    return QUICK, jv.make_env((lambda key: (0, 0), step), num_actions=2, num_states=1, **options)


def net(activation=nn.relu, width=2):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return activation(nn.Dense(width)(x))

    return DEEP.replace(network=Net()), loop_world()


def corridor(prize, length=999):
    """A host environment whose prize lies further than any probe goes."""

    class Corridor(Counter):
        def step(self, action):
            obs, *_ = super().step(action)
            return obs, prize * float(obs[0] == length), obs[0] == length, False, {}

    return DEEP, jv.make_env(Corridor)


class Priced(Counter):
    made = 0

    def __init__(self, prize):
        Priced.made += 1
        self.prize, self.serial = prize, Priced.made


def scaled(function):
    return DEEP, jv.make_env(lambda: gymnasium.wrappers.TransformReward(Counter(), function))


class Backwards(Counter):
    def step(self, action):
        obs, *rest = super().step(action)
        return -obs, *rest


def called_back(bonus):
    return lambda price, _: jax.pure_callback(lambda x: x + bonus, price, price, vmap_method="expand_dims")


def far(value):
    """Prices that differ only where a printed array has an ellipsis."""
    return np.where(np.arange(5000) == 2500, value, 0.0)


PAIRS = {
    "closed-over data": (lambda: shop(far(1.0)), lambda: shop(far(2.0)), "env.code"),
    "a last digit": (lambda: shop([1.0, 0.1]), lambda: shop([1.0, 0.1000001]), "env.code"),
    "an operation": (lambda: shop([1.0, 2.0]), lambda: shop([1.0, 2.0], jnp.subtract), "env.code"),
    "inside a jit": (
        *(lambda x=x: shop([1.0, 2.0], jax.jit(lambda a, b: a + jnp.asarray(far(x)).sum())) for x in (1, 2)),
        "env.code",
    ),
    "a mask": (*(lambda x=x: shop([1.0, 2.0], mask=lambda o, s: jnp.arange(2) == x) for x in (0, 1)), "env.code"),
    "a terminal limit": (
        lambda: (QUICK, loop_world()),
        lambda: (QUICK, jv.make_env(loop_world(), terminal_limit=True)),
        "terminal_limit",
    ),
    "a start": (lambda: (QUICK, loop_world()), lambda: (QUICK, jv.make_env(loop_world(), start=2)), "env.source"),
    "bounds": (
        *(lambda x=x: (QUICK, jv.make_env("MountainCar-v0", bins=2, bounds=(-x, x))) for x in (1, 2)),
        "env.bounds",
    ),
    "a parameter": (*(lambda x=x: (DEEP, jv.make_env("CartPole-v1", gravity=x)) for x in (9.8, 9.9)), "gravity is 9.8"),
    "a constructor's option": (
        *(lambda x=x: (DEEP, jv.make_env("Catch-bsuite", rows=x)) for x in (10, 9)),
        "rows is 10",
    ),
    "an activation": (net, lambda: net(nn.tanh), "agent.code"),
    "a width": (net, lambda: net(width=3), "agent.code"),
    "an optimiser": (
        *(lambda x=x: (DEEP.replace(optimizer=lambda r: x(r)), loop_world()) for x in (optax.sgd, optax.lion)),
        "agent.code",
    ),
    "a host's id": (
        *(
            lambda x=x: (DEEP, jv.make_env(lambda: gymnasium.make(x, max_episode_steps=9)))
            for x in ("CartPole-v0", "CartPole-v1")
        ),
        "CartPole-v0",
    ),
    "a host's keyword": (
        *(
            lambda x=x: (QUICK, jv.make_env(lambda: gymnasium.make("FrozenLake-v1", reward_schedule=(x, 0, 0))))
            for x in (1, 2)
        ),
        "reward_schedule",
    ),
    "a host's wrapper": (lambda: scaled(lambda r: r), lambda: scaled(lambda r: -r), "TransformReward.func"),
    "a host's logic": (lambda: (DEEP, jv.make_env(Counter)), lambda: (DEEP, jv.make_env(Backwards)), "env.probe"),
    "a host's config": (
        *(lambda x=x: (DEEP, jv.make_env(lambda: Priced(SimpleNamespace(at={x})))) for x in (1, 2)),
        "env.prize",
    ),
    "a callback's data": (*(lambda x=x: shop([1.0, 2.0], called_back(np.float32(x))) for x in (1, 2)), "env.code"),
    "a host's argument": (*(lambda x=x: (DEEP, jv.make_env(lambda: Priced(x))) for x in (1, 2)), "prize is 1"),
    "a host's far prize": (lambda: corridor(5.0), lambda: corridor(6.0), "numbers_in_code"),
    "Atari": (*(lambda x=x: (DEEP, jv.make_env("ALE/Pong-v5", noop_max=x)) for x in (30, 5)), "noop_max"),
}


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", PAIRS)
def test_what_is_made_again_is_the_same_and_a_change_is_named(name):
    first, second, message = PAIRS[name]
    assert difference(first(), first()) is None
    assert message in difference(first(), second())


def test_spelling_does_not_count():
    assert difference(*((QUICK.replace(gamma=x), loop_world()) for x in (0.9, 0.3 * 3))) is None

    def renamed(key, place, choice):
        paid = jnp.asarray([1.0, 2.0])[choice]
        return 0, place, jnp.add(paid, 1.0), True

    other = jv.make_env((lambda k: (0, 0), renamed), num_actions=2, num_states=1)
    assert difference(shop([1.0, 2.0]), (QUICK.replace(total_steps=200.0), other)) is None
    lake = jv.make_env("FrozenLake-v1")
    for same in jv.make_env("FrozenLake-v1", is_slippery=True, max_steps=100), jv.make_env(lake.mdp):
        assert difference((QUICK, lake), (QUICK, same)) is None
    assert difference((DEEP, jv.make_env("CartPole-v1")), (DEEP, jv.make_env("CartPole-v1", gravity=9.8))) is None


@pytest.mark.parametrize("draw", [np.random.rand, random.SystemRandom().random], ids=["global", "unseeded"])
def test_a_host_env_that_ignores_its_seed_is_still_itself(draw):
    def noisy(sign):
        return scaled(lambda reward: sign * draw())

    assert difference(noisy(1), noisy(1)) is None
    assert difference(noisy(1), noisy(-1))


def test_after_an_upgrade_the_code_itself_tells(monkeypatch):
    before = Sweep.of(*shop([1.0, 2.0]), 1, None).identity
    monkeypatch.setattr(identity, "_libraries", lambda: "newer")
    monkeypatch.setattr(fingerprints, "traced", lambda *_: "another program for the same code")
    assert identity.difference(before, Sweep.of(*shop([1.0, 2.0]), 1, None).identity) is None
    assert "env.code" in identity.difference(before, Sweep.of(*shop([1.0, 3.0]), 1, None).identity)


@pytest.mark.parametrize("field", ["agent.initial_value", "env.terminal_limit"])
def test_a_field_that_a_folder_lacks_counts_as_its_default(field, tmp_path):
    jv.train(QUICK, loop_world(), out=tmp_path)
    stored = json.loads((tmp_path / "settings.json").read_text())
    del stored["identity"][field]
    stored["agent"]["fields"].pop(field.removeprefix("agent."), None)
    (tmp_path / "settings.json").write_text(json.dumps(stored))
    assert jv.Report(tmp_path, jv.train(QUICK, loop_world(), [0, 1], out=tmp_path)).summary()["seeds"].tolist() == [2]
    with pytest.raises(jv.InputError, match=field):
        jv.train(
            QUICK.replace(initial_value=1.0 * ("agent" in field)),
            jv.make_env(loop_world(), terminal_limit="env" in field),
            out=tmp_path,
        )


def test_changed_data_is_not_served_by_a_compiled_program():
    prices = np.array([1.0, 2.0])
    agent, env = shop(prices)
    assert jv.train(agent, env).scores["score"][0] == 3
    prices[:] = 70, 5
    assert jv.train(agent, env).scores["score"][0] == 71


def test_identities_hold_in_another_process():
    code = """
import json, optax
from tests.sweeps.test_identity import *
pairs = shop([1.0]), net(), corridor(5.0), (DEEP.replace(optimizer=lambda r: optax.sgd(r)), loop_world())
print(json.dumps([Sweep.of(*pair, 1, None).identity for pair in pairs]))
"""
    pairs = shop([1.0]), net(), corridor(5.0), (DEEP.replace(optimizer=lambda r: optax.sgd(r)), loop_world())
    theirs = json.loads(python("-c", code, env={"JAX_DEFAULT_MATMUL_PRECISION": "highest"}).stdout)
    for there, pair in zip(theirs, pairs, strict=True):
        here = Sweep.of(*pair, 1, None).identity
        assert identity.difference(there, here) is None
        assert all(there[name]["source"] == here[name]["source"] for name in here if name.endswith(".code"))


ENTRIES = st.dictionaries(st.sampled_from("abc"), st.integers(0, 1) | st.just({"default": 0}), max_size=3)


@given(ENTRIES, ENTRIES)
def test_sameness_is_symmetric_and_reflexive(first, second):
    assert identity.difference(first, first) is None
    assert set(identity.differing(first, second)) == set(identity.differing(second, first))


def test_load_takes_only_the_agent_and_env_that_were_trained(tmp_path):
    agent, env = shop([1.0, 2.0])
    jv.train(agent, env, out=tmp_path)
    assert jv.load(tmp_path, agent=agent, env=shop([1.0, 2.0])[1]).evaluate(1) == 3
    with pytest.raises(jv.InputError, match=r'not the agent.*"QLearning" there and "Sarsa" here'):
        jv.load(tmp_path, agent=jv.Sarsa(total_steps=200, num_envs=2))
    with pytest.raises(jv.InputError, match="not the environment"):
        jv.load(tmp_path, env=shop([1.0, 9.0])[1])


def test_reports_pool_equal_settings_and_count_a_seed_once(tmp_path):
    env = loop_world()
    jv.train(QUICK, env, [0, 1, 2], out=tmp_path / "a")
    jv.train(QUICK, env, [2, 3], {"gamma": [0.5, 0.99]}, out=tmp_path / "b")
    report = jv.Report(tmp_path, jv.train(QUICK.replace(gamma=0.5), env, [7]))
    assert report.summary()[["agent", "gamma", "seeds"]].values.tolist() == [
        ["QLearning", 0.99, 4],
        ["QLearning", 0.5, 3],
    ]
    assert sorted(set(report.to_frame().query("gamma == 0.99")["seed"])) == [0, 1, 2, 3]


def test_reports_keep_different_things_apart_and_say_how_they_differ():
    lakes = [jv.make_env("FrozenLake-v1", **options) for options in ({}, {"is_slippery": False})]
    envs = [*lakes, loop_world(), loop_world(scale=2.0)]
    report = jv.Report(*(jv.train(QUICK, env) for env in envs))
    assert [cell.task() for cell in report.cells] == [
        "FrozenLake-v1",
        "FrozenLake-v1 is_slippery=False",
        "MDP",
        "MDP (2)",
    ]
    assert report.improvement().empty
    report = jv.Report(*(jv.train(QUICK.replace(epsilon=x), lakes[0]) for x in (0.1, 0.3)))
    assert report.improvement()[["agent", "over"]].values.tolist() == [
        ["QLearning epsilon=0.3", "QLearning epsilon=0.1"]
    ]


def test_a_setting_that_a_grid_does_not_name_shows_its_values_in_every_task(tmp_path):
    jv.train(QUICK, loop_world(), grid=[{}, {"gamma": 0.5}], out=tmp_path)
    assert jv.load(tmp_path).summary()["gamma"].tolist() == [0.99, 0.5]
    jv.train(QUICK, loop_world(max_steps=9), out=tmp_path / "inner")
    assert jv.Report(tmp_path).aggregate()["envs"].tolist() == [2, 1]
