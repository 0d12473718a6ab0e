"""Making a `QNetwork` for an environment, and its first weights."""

import functools

import flax.errors
import flax.linen as nn
import jax

from jaxrl_value.backend.trees import PyTree
from jaxrl_value.errors import InputError
from jaxrl_value.networks.heads import Head, QNetwork
from jaxrl_value.networks.memory import Memory
from jaxrl_value.parts.transition import Spec


def q_network(torso: nn.Module, memory: Memory | None, head: Head, outputs: int, spec: Spec) -> QNetwork:
    network = QNetwork(torso, head, spec.num_actions, spec.num_states, outputs, spec.channels)
    if memory is None:
        return network
    inputs = feature_count(network, spec) + memory.last_action * spec.num_actions + memory.last_reward
    return network.clone(memory=memory, memory_inputs=inputs)


@functools.lru_cache(maxsize=64)
def feature_count(network: QNetwork, spec: Spec) -> int:
    """How many numbers the head reads."""
    return jax.eval_shape(lambda: network.init_with_output(jax.random.key(0), spec.zeros(2), method="first_features"))[
        0
    ].shape[1]


def first_weights(network: QNetwork, key: jax.Array, spec: Spec, fractions: jax.Array | None) -> PyTree:
    """Raises InputError for a network that is no pure function of its weights."""
    params = network.init(key, *(example := (spec.zeros(2), None, fractions)))
    if extra := sorted(set(params) - {"params"}):
        raise InputError(
            f"The network keeps state outside its parameters ({', '.join(extra)}), as BatchNorm does, and agents "
            "do not carry such state. Use LayerNorm or GroupNorm."
        )
    try:
        jax.eval_shape(network.apply, params, *example)
    except flax.errors.InvalidRngError as error:
        raise InputError("The network draws random numbers, as Dropout does. Make it deterministic.") from error
    return params
