"""DQN with the kernels in place of its network's layers. The weights, the loss and the optimiser are the library's."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import jaxrl_value as jv
from benchmarks.fused_mlp.kernels import Layer, Weights, fused
from jaxrl_value.backend.dense import factor_dtype
from jaxrl_value.networks.network_policies import NetworkPolicy
from jaxrl_value.networks.torsos import as_vectors
from jaxrl_value.parts.node import fields_of


class FusedPolicy(NetworkPolicy, eq=False):
    """For an `MLP` under a plain head, which is the kernels' last layer.

    Its features come with the torso's inputs. Only those are read, so the compiler drops the plain torso unless an
    addition asks for its features.
    """

    def encode(self, obs: Any) -> Any:
        return super().encode(obs), as_vectors(self.network.inputs(self.standardized(obs)))

    def trained(self, features: Any) -> Any:
        return features[0]

    def predict(self, features: Any, noise: jax.Array | None, fractions: jax.Array | None) -> jax.Array:
        network, x = self.network, features[1]
        is_plain = network.head == jv.Head() and network.memory is None and fractions is None
        if type(network.torso) is not jv.MLP or not is_plain:
            raise ValueError("The fused MLP needs network=MLP(...), the default head, and no memory or Implicit value.")
        hidden, dtype = network.torso.hidden, network.torso.dtype
        layers = [
            Layer(width, True, factor_dtype(n, dtype)) for n, width in zip((x.shape[1], *hidden), hidden, strict=False)
        ]
        head = Layer(network.num_actions * network.outputs, False, "float32")
        return jnp.reshape(fused((*layers, head), self._weights(), x), (len(x), network.num_actions, -1))

    def _weights(self) -> list[Weights]:
        params, weights = self.params["params"], []
        for i in range(len(self.network.torso.hidden)):
            norm = params["torso"].get(f"LayerNorm_{i}")
            weights.append(
                params["torso"][f"Dense_{i}"] | ({"scale": norm["scale"], "shift": norm["bias"]} if norm else {})
            )
        return [*weights, params["actions_0"]]


class FusedDQN(jv.DQN):
    """It acts and learns through the kernels. The policy that it hands out is the library's own."""

    @classmethod
    def of(cls, agent: jv.DQN) -> "FusedDQN":
        return cls(**fields_of(agent))

    def q_function(self, state: Any, params: Any) -> NetworkPolicy:
        plain = super().q_function(state, params)
        return FusedPolicy(**{field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)})

    def policy(self, state: Any) -> NetworkPolicy:
        return super().q_function(state, state.learner.params)

    def _acting_values(self, state: Any, obs: Any, noise: jax.Array) -> jax.Array:
        network = self.q_function(state, state.learner.params)
        return network.action_values(network.encode(obs))
