"""The forms of the program that an accelerator runs: lowered for CUDA and TPU, and run on the CPU."""

import contextlib
import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_value as jv
from jaxrl_value.agents.recipes import RECIPES
from jaxrl_value.backend import compiler, devices, layout
from jaxrl_value.backend.arithmetic import global_norm
from jaxrl_value.backend.control_flow import loop
from jaxrl_value.networks.heads import QNetwork
from tests.support import KEY, loop_world, small

PRETENDED = jax.make_user_context(None)  # keeps each platform's traces apart in JAX's caches
LOWERED_FOR = {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}
CPU_FORMS = r"optimization_barrier %c\w* : tensor<i32>|complex<|xla_cpu|lapack"  # the first is `fusion.apart`
# Every other agent is one of these with some parts left out.
AGENTS = [
    name
    for name, recipe in RECIPES.items()
    if not any(other.kind is recipe.kind and set(recipe.parts) < set(other.parts) for other in RECIPES.values())
]


@pytest.fixture
def traced_for(monkeypatch):
    @contextlib.contextmanager
    def pretend(platform):
        with jax.default_device(jax.devices("cpu")[0]), PRETENDED(platform), monkeypatch.context() as patch:
            patch.setattr(devices, "local_devices", lambda: [SimpleNamespace(platform=platform)])
            layout.COMPILED.clear()
            yield

    yield pretend
    layout.COMPILED.clear()


@pytest.fixture
def lowered(traced_for):
    def text(platform, function, *arguments):
        with traced_for(platform):
            return jax.export.export(jax.jit(function), platforms=[LOWERED_FOR[platform]])(*arguments).mlir_module()

    return text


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


def step_of(name):
    """A training step as a function of its state's arrays, and their shapes."""
    env = jv.make_env("Breakout-MinAtar") if name == "rainbow" else loop_world()
    agent = jv.make_agent(name, env) if name == "rainbow" else small(name, env)
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: jv.init(agent, env, KEY)))
    return lambda leaves: jax.tree.leaves(jv.train_step(agent, env, structure.unflatten(leaves), 2)), leaves


@pytest.mark.parametrize("name", AGENTS)
def test_a_training_step_lowers_without_cpu_forms_float64_or_callbacks(lowered, name):
    step = step_of(name)
    for platform in "gpu", "tpu":
        program = lowered(platform, *step)
        assert not re.findall(rf"{CPU_FORMS}|[<x]f64>|callback", program)
        if name in ("q_learning", "rainbow"):  # the host would wait at each condition
            assert "stablehlo.case" not in program


def test_the_cpus_forms_would_be_noticed(lowered):
    assert re.search(CPU_FORMS, lowered("cpu", *step_of("q_learning")))


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_the_solvers_lower(lowered, platform):
    mdp = loop_world().mdp

    def values(gamma):
        return jv.solve(mdp, gamma).q, jv.evaluate_policy(mdp, "uniform", gamma).v, jv.solve(mdp, gamma, horizon=3).v

    assert not re.findall(f"{CPU_FORMS}|callback", lowered(platform, values, np.float32(0.9)))


def test_a_gpus_narrow_layers_have_the_plain_derivatives(traced_for):
    network, rng = QNetwork(jv.MLP((16, 12)), jv.Head(), 2), np.random.default_rng(0)
    obs = rng.normal(size=(32, 3)).astype("f")
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), jax.eval_shape(network.init, KEY, obs))

    @jax.jit
    def derivatives(*point):
        return jax.jvp(jax.grad(lambda *at: jnp.square(network.apply(*at)).mean(), (0, 1)), point, point)

    with jv.plain_forms():
        plain = derivatives(params, obs)
    with traced_for("gpu"):
        jax.tree.map(functools.partial(assert_allclose, rtol=1e-3, atol=1e-3), derivatives(params, obs), plain)


def test_a_gpus_norm_counts_small_and_large_arrays(traced_for):
    tree = [np.full(size, 100 / size**0.5, "f") for size in (1, 50, 2**14, 2**15)]
    with traced_for("gpu"):
        assert jax.jit(global_norm)(tree) == pytest.approx(200, 1e-3)


def test_a_gpus_loop_carries_few_arrays_and_keeps_their_bits_and_derivatives(traced_for):
    exact = [np.int32(-(2**31)), np.uint32(2**32 - 1), np.bool_(True), np.uint8([3, 255]), np.float32([np.nan, -0.0])]
    rows = [np.arange(5, dtype=np.int32) - i for i in range(4)]

    def last(x):
        carry = loop(3, lambda now: ([2 * y for y in now[0]], *now[1:]), ([x + i for i in range(4)], exact, rows))
        return sum(carry[0]), carry[1:]

    with traced_for("gpu"):
        (total, kept), slope = jax.jit(jax.value_and_grad(last, has_aux=True))(1.0)
        (scan,) = (x for x in jax.make_jaxpr(last)(1.0).eqns if x.primitive.name == "scan")
    assert (total, slope) == (80, 32) and len(scan.outvars) <= 4  # three packs and the counter
    for found, wanted in zip(jax.tree.leaves(kept), exact + rows, strict=True):
        assert (found.dtype, found.shape, np.asarray(found).tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


@pytest.mark.parametrize("terms, is_whole", [(512, True), (513, False)])
def test_a_gpu_splits_no_sum_unless_one_is_long(terms, is_whole):
    x = jax.ShapeDtypeStruct((2, terms, 600), np.float32)
    program = jax.jit(jax.vmap(lambda x: x.T @ x)).lower(x)
    stand_in = SimpleNamespace(as_text=program.as_text, compile=lambda options: options)
    assert (
        "xla_gpu_experimental_force_split_k" in compiler.compile_with(stand_in, compiler.options_for("gpu", True))
    ) == is_whole
