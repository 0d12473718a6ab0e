import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from jaxrl_value.backend.convolution import Convolutions, by_slices, native
from jaxrl_value.backend.dense import affine, feature_axis, turned
from jaxrl_value.backend.devices import on_cpu, tuned_for_gpu
from jaxrl_value.networks.heads import QNetwork, dueling
from tests.support import KEY


def count(network, obs):
    return sum(x.size for x in jax.tree.leaves(jax.eval_shape(network.init, KEY, obs)))


def test_parameter_counts():
    assert count(QNetwork(jv.MLP((128, 128)), jv.Head(), 2), jnp.zeros((1, 4))) == 17_410
    assert count(QNetwork(jv.NatureCNN(), jv.Head(), 18), jnp.zeros((1, 4, 84, 84), jnp.uint8)) == 1_693_362


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(3, 20), (20, 3), (20, 20), (3, 4)])
def test_our_dense_layer_has_the_usual_values_and_gradients(shape, axis):
    rng = np.random.default_rng(0)
    arguments = [rng.normal(size=size).astype("f") for size in ((5, shape[0]), shape, shape[1])]
    layers = (lambda x, *weights: turned(affine(turned(x, axis), *weights, axis), axis), lambda x, w, b: x @ w + b)
    ours, usual = (
        jax.jit(jax.value_and_grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1, 2)))(*arguments) for f in layers
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-5), ours, usual)


@pytest.mark.parametrize("levels", [None, np.float32([0.2, 0.5, 0.9])])
@pytest.mark.parametrize("head", [jv.Head(), jv.Head(dueling=True, noisy=True, hidden=(12,))])
def test_a_large_batch_gives_what_its_small_parts_give(head, levels):
    torso, obs = jv.MLP((16, 24), layer_norm=True), jax.random.normal(KEY, (64, 4))
    assert feature_axis(64, 4, torso.hidden) == (0 if on_cpu() or tuned_for_gpu() else 1)
    assert feature_axis(8, 4, torso.hidden) == 1
    network = QNetwork(torso, head, 3, outputs=5 if levels is None else 1)
    params = jax.jit(network.init)(KEY, obs, None, levels)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(params, obs):
        prediction = network.apply(params, obs, KEY, levels)
        return jnp.sin(prediction).sum(), prediction

    whole, prediction = gradient(params, obs)
    parts, predictions = zip(*(gradient(params, part) for part in jnp.split(obs, 8)), strict=True)
    assert_allclose(prediction, np.concatenate(predictions), atol=1e-5)
    jax.tree.map(lambda a, *b: assert_allclose(a, sum(b), atol=2e-4, rtol=1e-4), whole, *parts)


@pytest.mark.parametrize(
    "torso, shape",
    [(jv.MLP((16, 16), layer_norm=True), (32, 3)), (jv.ConvNet((16,), convolutions=[(4, 2, 1)]), (2, 4, 4, 3))],
)
def test_bfloat16_is_what_a_torso_computes_in_and_not_what_it_keeps(torso, shape):
    rng, narrow = np.random.default_rng(0), torso.clone(dtype=jnp.bfloat16)
    obs = rng.normal(size=shape).astype("f")
    like = jax.eval_shape(narrow.init, KEY, obs)
    assert like == jax.eval_shape(torso.init, KEY, obs)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), like)
    found, wanted = jax.jit(lambda params: (narrow.apply(params, obs), torso.apply(params, obs)))(params)
    assert found.dtype == jnp.bfloat16
    assert_allclose(np.asarray(found, "f"), wanted, atol=0.03 * np.max(wanted))


def test_a_policy_keeps_its_dtype_in_a_file_and_starts_runs_of_another(tmp_path):
    agent, spec = jv.PQN(network=jv.MLP((4,), dtype="bfloat16")), jv.Spec.of(jnp.zeros(2), 2)
    like = jax.eval_shape(lambda: agent.policy(agent.init(KEY, spec)))
    jax.tree.map(lambda x: np.ones(x.shape, x.dtype), like).save(tmp_path / "policy.npz")
    policy = jv.load_policy(tmp_path / "policy.npz")
    assert policy.network.torso.dtype == "bfloat16"
    assert agent.replace(network=jv.MLP((4,))).inheritance(policy, spec)[0] is policy.params


@pytest.mark.parametrize("dtype", ["float16", "half a float", None, 16])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(jv.InputError, match="must be float32 or bfloat16"):
        jv.MLP(dtype=dtype).check()


def test_dueling():
    assert_array_equal(dueling(jnp.zeros((2, 1)), jnp.array([[1.0, 3], [10, 30]])), [[-1, 1], [-10, 10]])


def test_noise_needs_a_key():
    network, obs = QNetwork(jv.MLP((8,)), jv.Head(True, True, (8,)), 3), jnp.ones((1, 4))
    params, apply = network.init(KEY, obs), jax.jit(network.apply)
    assert not np.allclose(apply(params, obs, jax.random.key(1)), apply(params, obs, jax.random.key(2)))
    silent = jax.tree.map_with_path(lambda path, x: x * ("spread" not in str(path[-1])), params)
    assert_allclose(apply(params, obs, None), apply(silent, obs, KEY), atol=1e-6)


@pytest.mark.parametrize("size, stride", [(3, 1), (8, 4), (3, 2), (2, 4), (6, 4)])
def test_the_sliced_convolution_equals_xlas(size, stride):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, 21, 18, 3)).astype("f"), rng.normal(size=(size, size, 3, 5)).astype("f")
    ours = jax.jit(by_slices, static_argnums=2)(x.swapaxes(0, 3), kernel, stride).swapaxes(0, 3)
    assert_allclose(ours, native(x, kernel, stride), atol=1e-4)


def test_both_forms_compute_flaxs_layers():
    module, x = Convolutions(((4, 3, 1),), True), jax.random.normal(KEY, (2, 6, 7, 3))
    rng = np.random.default_rng(0)
    weights = {name[:-2]: rng.normal(size=w.shape).astype("f") for name, w in module.init(KEY, x)["params"].items()}
    wanted = nn.Conv(4, (3, 3), padding="VALID").apply({"params": {k: weights[k] for k in ("kernel", "bias")}}, x)
    wanted = nn.relu(nn.LayerNorm().apply({"params": {"scale": weights["scale"], "bias": weights["shift"]}}, wanted))
    for form in module.sliced, module.whole:
        assert_allclose(form(x, [weights]), wanted.transpose(0, 3, 1, 2).reshape(2, -1), atol=1e-4)


@pytest.mark.parametrize("shape", [(40, 40), (40, 40, 1), (4, 40, 40), (40, 40, 4), (4, 40, 40, 3)])
def test_image_layouts(shape):
    features, _ = jax.eval_shape(jv.NatureCNN().init_with_output, KEY, jnp.zeros((2, *shape), jnp.uint8))
    assert features.shape == (2, 512)
