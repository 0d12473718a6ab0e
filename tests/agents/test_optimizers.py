"""Optimisers other than Adam, and parameters other than float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxrl_value as jv
from jaxrl_value.agents.components import parse
from jaxrl_value.agents.optimizers import Optimizer
from jaxrl_value.experiments.labels import label
from jaxrl_value.parts.archive import pack, unpack
from tests.support import KEY, assert_same_runs, loop_world, small, step

INJECTED = optax.inject_hyperparams(optax.sgd)
UNUSUAL = {
    "injected in a chain": lambda rate: optax.chain(optax.clip(9.0), INJECTED(rate / 2, momentum=0.5)),
    "injected and accumulated": lambda rate: optax.MultiSteps(INJECTED(rate), 2),
    "rprop": optax.rprop,
    "injected rprop": optax.inject_hyperparams(optax.rprop),
    "lookahead": lambda rate: optax.lookahead(optax.sgd(rate), 3, 0.5),
    "schedule-free": optax.contrib.schedule_free_sgd,
    "polyak": optax.polyak_sgd,
    "line search": lambda rate: optax.chain(optax.sgd(rate), optax.scale_by_backtracking_linesearch(5)),
}


def descent(factory, schedule, dtype=jnp.float32):
    """Where each of 60 steps leads on the parabola (x − 1)² / 2, from 0."""

    def loss(x):
        return jnp.sum((x.astype(jnp.float32) - 1) ** 2) / 2

    def update(carry, fraction):
        x, state = carry
        x, state = optimizer.update(state, x, x.astype(jnp.float32) - 1, jv.Progress(fraction), loss(x), loss)
        return (x, state), x[0]

    optimizer, start = Optimizer(factory, schedule), jnp.zeros(1, dtype)
    return jax.lax.scan(update, (start, optimizer.init(start)), jnp.arange(60) / 60)[1]


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_optimiser_descends_and_follows_the_schedule(name):
    schedules = jv.Linear(*jnp.array([[0.3, 0.3, 1], [0.1, 0.1, 1], [0.3, 0, 0.1], [0, 0.3, 0.1]]).T)
    steady, slower, decayed, warmed = jax.jit(jax.vmap(lambda schedule: descent(UNUSUAL[name], schedule)))(schedules)
    assert_allclose([steady[-1], warmed[-1]], 1, atol=0.1)
    assert 0 < slower[1] < steady[1] and warmed[0] == 0
    assert abs(decayed[4] - steady[4]) > 0.01


def test_an_injected_rate_is_the_schedules_and_other_hyperparameters_stay():
    env = loop_world()
    agent = small("pqn", env, optimizer=lambda rate: INJECTED(rate, momentum=0.5), total_steps=256)
    stored = jv.train_step(agent, env, jv.init(agent, env, KEY), 24)[0].agent.learner.optimizer.hyperparams
    assert (stored["learning_rate"], stored["momentum"]) == pytest.approx((1e-2 / 4, 0.5))


def test_an_optimiser_that_finds_its_own_rate_gets_a_factor_of_one():
    env = loop_world()
    assert jv.make_agent("dqn", env, optimizer=lambda r: optax.contrib.prodigy(r)).learning_rate == jv.Linear(1, 0)
    assert jv.make_agent("dqn", env, optimizer=optax.contrib.dog, learning_rate=0.5).learning_rate == 0.5
    assert jv.make_agent("dqn", env, optimizer=optax.rprop).learning_rate.start < 0.01


def test_an_optimiser_with_keywords_is_read_stored_and_shown():
    optimizer = parse("sgd(nesterov=true, momentum=0.5)")
    assert_allclose(descent(optimizer, 0.1), descent(lambda rate: optax.sgd(rate, 0.5, True), 0.1))
    assert unpack(pack(optimizer), "file") == optimizer == parse(label(optimizer)) != parse("sgd(momentum=0.5)")


class Narrow(nn.Module):
    dtype: type

    @nn.compact
    def __call__(self, x):
        kernel = self.param("kernel", nn.initializers.normal(1.0), (x.shape[1], 16), self.dtype)
        assert kernel.dtype == self.dtype
        return nn.tanh(x.astype(self.dtype) @ kernel)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_steps_below_a_parameters_precision_add_up(dtype):
    assert descent(optax.sgd, 0.3, dtype)[-1] == 1  # rounded steps would stall short of it


def test_polyak_averaging_moves_a_low_precision_target():
    sizes = {"warmup_steps": 0, "batch_size": 1, "replay": jv.UniformReplay(4), "target_period": 1}
    agent = jv.DQN(**sizes, network=Narrow(jnp.bfloat16), learning_rate=0.0, target_rate=1e-3, updates_per_step=500)
    state = agent.init(KEY, jv.Spec.of(0, 2, num_states=3))
    after, _ = jax.jit(agent.update)(state.replace(target=optax.tree.scale(2, state.target)), KEY, step(0, 1))
    ratios = jax.tree.map(jnp.divide, after.target, state.target)["params"]["torso"]["kernel"]
    assert_allclose(ratios, 1 + 0.999**500, rtol=1e-3)


@pytest.mark.parametrize("name, dtype", [("dqn", jnp.float16), ("pqn", jnp.bfloat16)])
def test_a_low_precision_network_learns_resumes_and_reloads(name, dtype, tmp_path):
    def stop(run, metrics):
        if metrics["steps"] > agent.total_steps / 20:
            raise KeyboardInterrupt

    env = loop_world()
    agent = small(name, env, network=Narrow(dtype))
    with pytest.raises(KeyboardInterrupt):
        jv.train(agent, env, out=tmp_path / "runs", callback=stop, checkpoint_seconds=0)
    steps = []
    runs = jv.train(agent, env, out=tmp_path / "runs", callback=lambda _, metrics: steps.append(metrics["steps"]))
    assert len(steps) < 50 and runs.scores["q_error"][0] < 0.08
    assert_same_runs(jv.load(tmp_path / "runs", agent=agent), jv.train(agent, env))
    runs[0].save(tmp_path / "policy.npz")
    policy = jv.load_policy(tmp_path / "policy.npz", network=agent.network)
    np.testing.assert_array_equal(policy.q_values(jnp.arange(3)), runs[0].policy.q_values(jnp.arange(3)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4, jnp.float16])
def test_arrays_are_stored_in_their_own_dtype(dtype):
    for array in jnp.arange(6).astype(dtype).reshape(2, 3).T, jnp.ones((), dtype):
        back = unpack(pack({"x": array}), "file")["x"]
        assert back.dtype == dtype and back.tolist() == array.tolist()
