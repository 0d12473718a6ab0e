"""The kernels' values and gradients, held against those of the plain form. It prints a line of JSON for each case."""

import contextlib
import json
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxrl_value as jv
from benchmarks.fused_mlp.agent import FusedDQN


class Case(NamedTuple):
    runs: int
    batch: int
    inputs: int
    network: jv.MLP
    actions: int
    exact: bool = False  # all numbers are small and whole, so that nothing is rounded


CASES = {
    "the workloads' network": Case(3, 128, 4, jv.MLP((120, 84)), 2),
    "whole numbers": Case(3, 200, 4, jv.MLP((120, 84)), 2, exact=True),
    "whole numbers in bfloat16": Case(2, 70, 67, jv.MLP((100,), dtype="bfloat16"), 5, exact=True),
    "odd sizes with LayerNorm": Case(2, 70, 67, jv.MLP((33,), layer_norm=True), 5),
    "one run of a few samples": Case(1, 10, 4, jv.MLP((64, 64), layer_norm=True), 3),
    "the widest, in bfloat16": Case(2, 256, 128, jv.MLP((128, 128, 128), layer_norm=True, dtype="bfloat16"), 128),
}
# Rounding turns a few ReLUs on or off, so a gradient's error is about the square root of the rounding's own.
TOLERANCES = {"float32": {"values": 5e-3, "gradients": 0.1}, "bfloat16": {"values": 3e-2, "gradients": 0.2}}
INTERPRETED = TOLERANCES | {"float32": {"values": 1e-5, "gradients": 1e-4}}  # there, float32 is not rounded
EXACT = {"values": 1e-6, "gradients": 1e-6}


def errors(case: Case, interpret: bool) -> dict[str, float]:
    """The largest relative error, in the Euclidean norm, of any array of any run. The plain form is all in float32."""
    plain = jv.DQN(network=case.network.clone(dtype="float32"), replay=jv.UniformReplay(32))
    fused, rng = FusedDQN.of(plain.replace(network=case.network)), np.random.default_rng(0)
    like = jax.eval_shape(lambda: plain.init(jax.random.key(0), jv.Spec.of(jnp.zeros(case.inputs), case.actions)))
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)

    def drawn(*shape: int, spread: float = 1.0) -> np.ndarray:
        size = case.runs, *shape
        return (rng.integers(-1, 2, size) if case.exact else rng.normal(0, spread, size)).astype(np.float32)

    params = jax.tree.map(lambda x: drawn(*x.shape, spread=len(x) ** -0.5 if x.ndim > 1 else 1), like.learner.params)
    arguments = params, drawn(case.batch, case.inputs), drawn(case.batch, case.actions)

    def results(agent: jv.DQN) -> dict[str, Any]:
        def values(params: Any, obs: jax.Array) -> jax.Array:
            network = agent.q_function(state, params)
            return network.action_values(network.encode(obs))

        def one(params: Any, obs: jax.Array, cotangent: jax.Array) -> dict[str, Any]:
            q, backward = jax.vjp(values, params, obs)
            return {"values": q, "gradients": backward(cotangent)}

        if case.runs > 1:
            return jax.device_get(jax.jit(jax.vmap(one))(*arguments))
        return jax.tree.map(lambda x: np.asarray(x)[None], jax.jit(one)(*jax.tree.map(lambda x: x[0], arguments)))

    with jv.plain_forms(), jax.default_matmul_precision("highest"):
        wanted = results(plain)
    with plgpu.force_gpu_interpret_mode() if interpret else contextlib.nullcontext():
        found = results(fused)

    def error(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        gap, size = (np.linalg.norm(x.reshape(case.runs, -1), axis=1) for x in (found - wanted, wanted))
        return gap / size

    return {name: float(np.max(jax.tree.leaves(x))) for name, x in jax.tree.map(error, found, wanted).items()}


def verdict(case: Case, interpret: bool) -> dict[str, Any]:
    limits = EXACT if case.exact else (INTERPRETED if interpret else TOLERANCES)[case.network.dtype]
    found = errors(case, interpret)
    return found | {"matches": all(found[name] <= limit for name, limit in limits.items())}


if __name__ == "__main__":
    for name, case in CASES.items():
        print(json.dumps({"case": name} | verdict(case, interpret="--interpret" in sys.argv)), flush=True)
