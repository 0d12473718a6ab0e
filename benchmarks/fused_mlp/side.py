"""The library's side of a DQN workload, in the variant that the command line names."""

import functools
import sys

import jaxrl_value as jv
from benchmarks.fused_mlp.agent import FusedDQN
from benchmarks.sides import library
from benchmarks.worker import serve
from jaxrl_value.parts.registry import BUILT_IN


def in_bfloat16(agent: jv.DQN) -> jv.DQN:
    return agent.replace(network=agent.network.clone(dtype="bfloat16"))


if __name__ == "__main__":
    BUILT_IN[FusedDQN.__name__] = FusedDQN  # or each timed call would trace it anew, as it does a user's own code
    variant = {"fused": FusedDQN.of, "bfloat16": in_bfloat16}[sys.argv[1]]
    serve(library.PACKAGES, dqn=functools.partial(library.dqn, variant=variant))
