"""Names, presets, and settings that must be refused before anything is compiled."""

import contextlib
import json

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_value as jv
from jaxrl_value.agents.fields import all_fields
from jaxrl_value.agents.recipes import PARTS, RAINBOW, RECIPES
from jaxrl_value.parts.archive import decode, encode
from tests.support import TABULAR

ENVS = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Freeway-MinAtar", "Catch-bsuite", "Taxi-v4", "ALE/Pong-v5"]


def parts(agent):
    flags = (
        isinstance(agent.backup, jv.Double),
        agent.head.dueling,
        isinstance(agent.replay, jv.PrioritizedReplay),
        agent.n_step > 1,
        isinstance(agent.value, jv.Categorical),
        agent.head.noisy,
    )
    return {name for name, present in zip(RAINBOW, flags, strict=True) if present}


@pytest.mark.parametrize("env_id", ENVS)
def test_the_name_fixes_the_algorithm(env_id):
    env = jv.make_env(env_id)
    for name, (kind, recipe, own, _) in RECIPES.items():
        if name not in TABULAR and not own:  # other tests register variants
            agent = jv.make_agent(name, env)
            assert type(agent) is kind
            assert kind is jv.PQN or parts(agent) == set(recipe) & set(RAINBOW), name
            for field, value in (item for part in recipe for item in PARTS[part].items()):
                assert type(all_fields(agent)[field]) is type(value), name
            assert decode(json.loads(json.dumps(encode(agent)))) == agent, name


@pytest.mark.parametrize(
    "name, optimizer, period",
    [
        ("dqn", optax.rmsprop(2.5e-4, 0.95, 0.01 / 32**2, centered=True), 40_000),
        ("prioritized_dqn", optax.rmsprop(2.5e-4 / 4, 0.95, 0.01 / 128**2, centered=True), 120_000),
        ("c51", optax.adam(2.5e-4, eps=0.01 / 32), 40_000),
        ("iqn", optax.adam(5e-5, eps=0.01 / 32), 40_000),
        ("rainbow_no_prioritized", optax.adam(6.25e-5, eps=1.5e-4), 32_000),
    ],
)
def test_atari_presets_step_as_the_papers_do(name, optimizer, period):
    agent, gradient = jv.make_agent(name, jv.make_env("ALE/Pong-v5")), np.float32([1e-5, 1e-3, 1])
    ours, theirs = (o.update(gradient, o.init(gradient))[0] for o in (agent.optimizer(agent.learning_rate), optimizer))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    assert 4 * agent.target_period * agent.num_envs / agent.updates_per_step == period  # in frames


def test_presets_bend_to_what_the_caller_sets():
    agent = jv.make_agent("dqn", jv.make_env("CartPole-v1"), total_steps=500, **{"network.hidden": [8, 8]})
    assert agent.warmup_steps < 500 and agent.network.hidden == (8, 8)
    assert jv.make_agent("pqn", jv.make_env("CartPole-v1"), total_steps=100).rollout_steps == 3
    assert jv.make_agent("pqn", jv.make_env("CartPole-v1"), num_envs=4096).total_steps == 4096 * 4000


@pytest.mark.parametrize("steps, num_envs", [(10**6, 32), (400_000, 32), (100_000, 16), (5_000, 8)])
def test_a_short_dqn_run_takes_fewer_envs_unless_told(steps, num_envs):
    env = jv.make_env("CartPole-v1")
    assert jv.make_agent("dqn", env, total_steps=steps).num_envs == num_envs
    assert jv.make_agent("dqn", env, total_steps=steps, num_envs=20).num_envs == 20


@pytest.mark.parametrize(
    "name, fields, message",
    [
        ("rainbo", {}, "Did you mean 'rainbow'"),
        ("dqn", {"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ("dqn", {"capacity": 10}, "Did you mean 'replay.capacity'"),
        ("dqn", {"replay.alpha": 0.5}, "Unknown DQN field"),
        ("pqn", {"n_step": 3}, "Unknown PQN field"),
        ("dqn", {"gamma": 1.5}, "gamma must be at least 0 and at most 1"),
        ("dqn", {"gamma": "high"}, "gamma must be a finite number"),
        ("dqn", {"epsilon": -0.1}, "epsilon must be"),
        ("dqn", {"epsilon": jv.Linear(2, 0)}, "epsilon.start"),
        ("dqn", {"learning_rate": float("nan")}, "learning_rate"),
        ("dqn", {"learning_rate": jv.PerVisit()}, "only a tabular agent's learning rate"),
        ("dqn", {"batch_size": 64, "replay": jv.UniformReplay(32), "num_envs": 1}, "exceeds replay.capacity"),
        ("dqn", {"num_envs": 64, "replay.capacity": 32}, "must hold n_step"),
        ("dqn", {"warmup_steps": 10**6}, "warmup_steps"),
        ("dqn", {"num_envs": 0}, "num_envs"),
        ("dqn", {"num_envs": 1000, "total_steps": 10}, "needs at least 1,000"),
        ("dqn", {"target_period": 2.5}, "target_period"),
        ("dqn", {"value": jv.Double()}, "value must be"),
        ("dqn", {"optimizer": optax.adam(1e-3)}, "function of the learning rate"),
        ("dqn", {"optimizer": lambda rate: rate}, "function of the learning rate"),
        ("dqn", {"optimizer": lambda rate: optax.sgd(float(rate))}, "cannot update the network"),
        ("pqn", {"optimizer": lambda rate: optax.contrib.dpsgd(rate, 1.0, 0.1, 0)}, "cannot update the network"),
        ("dqn", {"optimizer": "adam(epsilon=0.1)"}, "Did you mean 'eps'"),
        ("dqn", {"optimizer": "adam(0.1)"}, "only keywords"),
        ("dqn", {"optimizer": "adam(eps=tiny)"}, "cannot update the network"),
        ("dqn", {"network": jv.ConvNet()}, "needs an image"),
        ("c51", {"value": jv.Categorical(51, 5, -5)}, "value.high - value.low"),
        ("pqn", {"minibatches": 7}, "must divide"),
        ("q_learning", {}, "bins=10"),
    ],
)
def test_bad_settings_are_refused_before_compiling(name, fields, message, compilations):
    env = jv.make_env("CartPole-v1")
    with compilations() as compiled, pytest.raises(jv.InputError, match=message):
        jv.train(jv.make_agent(name, env, **fields), env)
    assert not compiled


@pytest.mark.parametrize("name", ["rainbow", "iqn", "munchausen_dqn", "pqn", "sarsa"])
def test_any_value_in_any_field_is_taken_or_refused_clearly(name):
    env = jv.make_env("FrozenLake-v1")
    for field in all_fields(jv.make_agent(name, env)):
        for value in None, True, -1, 0, 2.5, 10**30, float("inf"), "text", (), (1, "a"), jv.Linear(), jv.MLP():
            with contextlib.suppress(jv.InputError):
                assert isinstance(jv.make_agent(name, env, **{field: value}), jv.Agent)


@given(st.floats(allow_nan=True))
def test_gamma_is_taken_only_between_0_and_1(gamma):
    with contextlib.nullcontext() if 0 <= gamma <= 1 else pytest.raises(jv.InputError):
        jv.QLearning(gamma=gamma).check(jv.Spec.of(0, 2, num_states=2))


@pytest.mark.parametrize(
    "first, second",
    [
        (jv.QLearning(), jv.ExpectedSarsa()),
        (jv.DQN(), jv.DQN(backup=jv.Double())),
        (jv.Quantile(8), jv.Implicit(8)),
        (jv.Linear(1, 0), type("Own", (jv.Linear,), {})(1, 0)),
        (jv.UniformReplay(), type("Own", (jv.UniformReplay,), {})()),
    ],
)
def test_classes_with_like_fields_differ_in_structure(first, second):
    assert jax.tree.structure(first) != jax.tree.structure(second)
    assert jax.tree.structure(first) == jax.tree.structure(first.replace())


def test_jit_never_runs_one_class_as_another():
    number = jax.jit(lambda backup: backup.number)
    assert [number(type("Own", (jv.Greedy,), {"number": i})()) for i in range(100)] == list(range(100))


def test_a_callers_epsilon_is_a_share_of_steps_unless_they_ask_for_repeats():
    env = jv.make_env("TwoCell")
    assert type(jv.make_agent("dqn", env, **{"epsilon.fraction": 0.5}).exploration) is jv.EzGreedy
    for fields in {"epsilon": 0.1}, {"epsilon.end": 0.1}:
        assert type(jv.make_agent("dqn", env, **fields).exploration) is jv.EpsilonGreedy
        assert jv.make_agent("pqn", env, **fields, **{"exploration.mu": 3}).exploration.mu == 3
