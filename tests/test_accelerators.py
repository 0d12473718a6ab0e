"""The forms of the program that an accelerator runs, traced and run on the CPU."""

import contextlib
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_value as jv
from jaxrl_value.backend import devices, layout
from tests.support import KEY, loop_world, small


@pytest.fixture
def traced_for(monkeypatch):
    @contextlib.contextmanager
    def pretend(platform):
        with jax.default_device(jax.devices("cpu")[0]), monkeypatch.context() as patch:
            patch.setattr(devices, "local_devices", lambda: [SimpleNamespace(platform=platform)])
            jax.clear_caches()
            layout.COMPILED.clear()
            yield

    yield pretend
    jax.clear_caches()
    layout.COMPILED.clear()


@pytest.mark.parametrize(
    "name, fields, grid",
    [
        ("q_learning", {"num_envs": 200, "total_steps": 200 * 5003, "epsilon": 1.0}, {}),
        ("prioritized_dqn", {"updates_per_step": 1.5, "total_steps": 8 * 703}, {"target_period": [5, 8]}),
        ("dqn", {"total_steps": 8 * 203}, {"updates_per_step": [1, 2]}),
        ("pqn", {"total_steps": 64 * 20}, {}),
    ],
)
def test_both_forms_learn_the_same(traced_for, name, fields, grid):
    env, results = loop_world(), []
    agent = small(name, env, **fields | {"epsilon": 1.0, "learning_rate": 1e-3})
    for platform in "cpu", "gpu":
        with traced_for(platform):
            runs = jv.train(agent, env, grid=grid, progress=False)
            counts = {name: runs.metrics[name] for name in ("episodes", "updates") if name in runs.metrics}
            results.append((counts, runs.q_values(np.arange(3))))
    np.testing.assert_equal(results[0][0], results[1][0])
    assert_allclose(results[0][1], results[1][1], atol=0.01)


@pytest.mark.parametrize("name, env_id", [("rainbow", "Breakout-MinAtar"), ("q_learning", "Taxi-v4")])
def test_a_step_has_no_cpu_trick_and_never_waits_for_the_host(traced_for, name, env_id):
    env = jv.make_env(env_id)
    agent, programs = jv.make_agent(name, env, num_envs=4096), {}
    for platform in "cpu", "gpu":
        with traced_for(platform):
            state = jax.eval_shape(lambda: jv.init(agent, env, KEY))
            programs[platform] = str(jax.make_jaxpr(lambda state: jv.train_step(agent, env, state, 10))(state))
    for mark in "optimization_barrier", "while[", "cond[":
        assert mark in programs["cpu"] and mark not in programs["gpu"]
