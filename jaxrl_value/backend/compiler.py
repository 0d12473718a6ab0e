"""The XLA options of our own programs. One that this jaxlib does not know is left out."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax

from jaxrl_value.backend.devices import is_plain

Options = tuple[tuple[str, Any], ...]

# The second keeps the weights from being copied on each update.
_ON_CPU = (("xla_cpu_prefer_vector_width", 512), ("xla_cpu_copy_insertion_use_region_analysis", True))
# Splitting a small loop across cores costs more than it gains, and the other cores have runs of their own.
_ONE_CORE = (("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),)
# A large network spreads over the cores best when XLA leaves only the matrix products to its kernel library.
_ALL_CORES = (("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),)
_QUICKLY = (("xla_backend_optimization_level", 1), ("xla_cpu_use_fusion_emitters", False))
# Every kernel joins a CUDA graph, in which those that do not depend on each other run side by side.
_ON_GPU = (("xla_gpu_graph_min_graph_size", 1), ("xla_gpu_command_buffer_scheduling_mode", "CONCURRENT"))
# XLA cuts a product's sum into parts to fill the GPU, for three more kernels. Only a long sum repays them.
_WHOLE_SUMS = (("xla_gpu_experimental_force_split_k", 1),)
_SHORT_SUM = 512
_PRODUCT = re.compile(r"dot_general .*contracting_dims = \[([\d, ]*)\].* : \(tensor<((?:\d+x)*)")


def options_for(platform: str, one_core: bool) -> Options:
    known = {"cpu": _ON_CPU + (_ONE_CORE if one_core else _ALL_CORES), "gpu": _ON_GPU}
    return () if is_plain() else known.get(platform, ())


def for_one_call(options: Options) -> Options:
    """Those of a program that runs only briefly, and so is better compiled quickly than well."""
    return options + _QUICKLY if options[: len(_ON_CPU)] == _ON_CPU else options


def longest_sum(lowered: jax.stages.Lowered) -> int:
    """The most terms that any matrix product of a program adds up."""
    products = _PRODUCT.findall(lowered.as_text())
    sums = ([int(shape.split("x")[int(axis)]) for axis in re.findall(r"\d+", axes)] for axes, shape in products)
    return max(map(math.prod, sums), default=0)


def compile_with(lowered: jax.stages.Lowered, options: Options) -> jax.stages.Compiled:
    if options == _ON_GPU and longest_sum(lowered) <= _SHORT_SUM:
        options += _WHOLE_SUMS
    try:
        return lowered.compile(dict(options))
    except jax.errors.JaxRuntimeError:
        if all(map(_is_accepted, options)):
            raise
        return lowered.compile(dict(filter(_is_accepted, options)))


def jit_on_all_cores(function: Callable[..., Any], platform: str, **keywords: Any) -> Callable[..., Any]:
    """`jax.jit` with our options, which JAX takes only outside any other trace."""
    return jax.jit(function, compiler_options=dict(filter(_is_accepted, options_for(platform, False))), **keywords)


@functools.cache
def _is_accepted(option: tuple[str, Any]) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.lru_cache(maxsize=64)
def scratch_bytes(program: jax.stages.Compiled) -> int:
    """The memory that a call needs beside its arguments and results. XLA works it out anew each time it is asked."""
    return int(getattr(program.memory_analysis(), "temp_size_in_bytes", 0))
