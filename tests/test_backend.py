"""The tuned forms, held against the plain ones."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxrl_value as jv
from jaxrl_value.backend import compiler, random, tables
from jaxrl_value.backend.control_flow import in_place, repeat
from jaxrl_value.backend.host_calls import fill_on_host
from jaxrl_value.networks.heads import QNetwork
from jaxrl_value.parts.fractions import cosines
from tests.support import KEY, loop_world, small, step


def both(function, *arguments):
    """The tuned result, which must be the plain one too."""
    program = jax.jit(function)
    with jv.plain_forms():
        plain = program(*arguments)
    tuned = program(*arguments)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-3, atol=2e-5), tuned, plain)
    return tuned


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def numbered_like(tree):
    return jax.tree.map(lambda x: 0.3 * normal(*x.shape), tree)


NETWORKS = {
    "batch first": (jv.MLP((16, 12)), (5, 3)),
    "batch last": (jv.MLP((16, 12), layer_norm=True), (32, 3)),
    "small images": (jv.ConvNet((4,), convolutions=[(3, 4, 2)]), (2, 9, 9, 2)),
    "large images": (jv.ConvNet((), convolutions=[(5, 8, 8)]), (2, 40, 40, 1)),
}


@pytest.mark.parametrize("case", NETWORKS)
def test_a_networks_values_and_gradients_in_both_modes(case):
    torso, shape = NETWORKS[case]
    network, obs = QNetwork(torso, jv.Head(dueling=True), 2), normal(*shape)
    params = numbered_like(jax.eval_shape(network.init, KEY, obs))

    def size(params, obs):
        return jnp.square(network.apply(params, obs)).mean()

    def derivatives(params, obs):
        by_obs = jax.vmap(lambda d: jax.jvp(lambda x: size(params, x), (obs,), (d,))[1])(jnp.stack([obs, -obs]))
        of_two = jax.grad(lambda p: jax.vmap(size, (None, 0))(p, jnp.stack([obs, 2 * obs])).sum())(params)
        return (
            jax.grad(size, (0, 1))(params, obs),
            by_obs,
            of_two,
            jax.jvp(lambda p: jax.grad(size)(p, obs), (params,), (params,))[1],
        )

    (_, backward), forward, *_ = both(derivatives, params, obs)
    assert_allclose(forward, np.vdot(backward, obs) * np.array([1, -1]), rtol=1e-3)


@pytest.mark.parametrize("value", [jv.Categorical(11, -2.0, 2.0), jv.Quantile(5, 0.5)], ids=["c51", "quantile"])
def test_a_gradient_update(value):
    agent = jv.DQN(
        network=jv.MLP((16,)), value=value, backup=jv.Double(), optimizer=optax.sgd, learning_rate=1.0, target_period=1
    )
    state = jax.jit(lambda: agent.init(KEY, jv.Spec.of(jnp.zeros(3), 2)))()
    batch = jv.Batch.of(step(normal(32, 3), normal(32, 3)[::-1], normal(32), np.arange(32) % 2), 0.9)
    both(lambda state: agent.learn(state, KEY, batch)[0].target, state)


def test_the_cosines_of_iqn():
    both(cosines, jnp.linspace(0, 1, 9))


@pytest.mark.parametrize("num_envs", [1, 9, 200])
def test_a_tables_update(num_envs):
    rng, table = np.random.default_rng(1), normal(5, 4)
    cells = rng.integers(5, size=num_envs), rng.integers(4, size=num_envs)

    def moved(table):
        scratch = tables.scratch_for(table, num_envs)
        return tables.move_cells(
            table, jnp.ones_like(table), scratch, cells, normal(num_envs), lambda q, y, n: (y - q) / n
        )

    both(moved, table)


def test_loops_under_vmap_leave_spare_turns_without_effect():
    def body(i, carry):
        x, big = jv.when(i % 2 == 0, lambda x: 3 * x, carry[0]), carry[1]
        big = in_place(lambda big, active: big.at[i].add(jnp.where(active, x, 0)), big)
        return (x, big, jv.when(i > 0, lambda y: y + 1, 2 * carry[2])), x

    start = jnp.float32(1), jnp.zeros(3), jnp.float32(1)
    (x, big, y), sums = both(jax.vmap(lambda count: repeat(count, body, start)), jnp.array([0, 1, 3]))
    assert (x.tolist(), y.tolist(), sums.tolist()) == ([1, 3, 9], [1, 2, 11], [0, 3, 15])
    assert big.tolist() == [[0, 0, 0], [3, 0, 0], [3, 3, 9]]


def test_the_plain_forms_are_ordinary_jax_and_learn():
    env = loop_world()
    agent = small("rainbow_no_n_step", env, total_steps=12_000)

    def program():
        return str(jax.make_jaxpr(lambda: jv.train_step(agent, env, jv.init(agent, env, KEY), 2))())

    with jv.plain_forms():
        plain = program()
        assert random.uniform(KEY, ()) == jax.random.uniform(KEY, ())
        assert jv.train(agent, env, eval_points=1).scores["q_error"][0] < 0.1
    tuned = program()
    for mark in "optimization_barrier", "custom_vmap":
        assert mark in tuned and mark not in plain


@pytest.mark.parametrize("option", [("xla_cpu_no_such_option", True), ("xla_cpu_experimental_ynn_fusion_type", "GONE")])
def test_an_option_that_xla_has_dropped_is_left_out(option, monkeypatch):
    monkeypatch.setattr(compiler, "_ON_CPU", (*compiler._ON_CPU, option))
    assert jv.train(jv.QLearning(total_steps=100), loop_world()).metrics["steps"][0, -1] == 100


def test_host_calls_do_without_the_experimental_callback(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.buffer_callback", None)
    wanted = [jax.ShapeDtypeStruct((2,), np.float32)]
    assert jax.jit(lambda x: fill_on_host(lambda out, x: out[0].fill(x + 1), wanted, x))(2.0)[0].tolist() == [3, 3]


def test_gymnax_loads_no_plotting_until_it_draws():
    script = """
import sys, jax, jaxrl_value as jv
jv.make_env("CartPole-v1")
assert not {"matplotlib", "seaborn", "pandas"} & set(sys.modules)
import gymnax, matplotlib.pyplot
env, params = gymnax.make("Catch-bsuite")
figure, _ = env.render(env.reset(jax.random.key(0), params)[1], params)
assert matplotlib.pyplot.get_fignums() == [figure.number]
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"MPLBACKEND": "agg"})
