"""What a deep agent takes over from a trained policy."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_value.agents.base import unfit
from jaxrl_value.backend.trees import shapes
from jaxrl_value.networks.network_policies import NetworkPolicy
from jaxrl_value.networks.policies import Policy
from jaxrl_value.networks.torsos import Torso
from jaxrl_value.parts.archive import encode
from jaxrl_value.parts.returns import ReturnRange
from jaxrl_value.parts.values import Value


def taken_over(policy: Policy, blank: NetworkPolicy, value: Value, units: float) -> tuple[Any, ...]:
    """The weights, the observations' moments, and the bounds on returns under which outputs keep their meaning.

    `blank` has the shapes of the agent's own policy, and `value` and `units` are the agent's.
    """
    if not isinstance(policy, NetworkPolicy):
        raise unfit("it has no network")
    scaled = blank.normalize_returns
    theirs = _kind(policy.replace(normalize_returns=scaled) if policy.normalize_returns is None else policy)
    for (name, there), here in zip(theirs.items(), _kind(blank).values(), strict=True):
        if encode(there) != encode(here):
            raise unfit(
                f"its {name} is {' '.join(str(there).split())}, and this agent's is {' '.join(str(here).split())}"
            )
    inputs = blank.inputs and policy.inputs and policy.inputs.replace(constant=blank.inputs.constant)
    if shapes((policy.params, inputs)) != shapes((blank.params, blank.inputs)):
        raise unfit("its weights have other shapes or types than this agent's")
    bound = value.bound_of(policy.value, policy.unit, units * policy.unit if scaled else None)
    seen = ReturnRange.start(1).replace(bound=bound)
    unit = seen.size / units if scaled else jnp.float32(1)
    if not np.isclose(unit, policy.unit, 1e-4, 0):
        raise unfit("its outputs are scaled, as under normalize_returns, and this agent's would be otherwise")
    if not value.fitted(seen, unit).reads_like(policy.value):
        raise unfit("its value has another range than this agent's")
    return policy.params, inputs, bound


def _kind(policy: NetworkPolicy) -> dict[str, Any]:
    torso = policy.network.torso  # its weights are the same whatever it computes in
    return {
        "kind": type(policy).__name__,
        "network": torso.clone(dtype="float32") if isinstance(torso, Torso) else torso,
        "memory": policy.network.memory,
        "head": dataclasses.replace(policy.network.head, hold=1),
        "value": type(policy.value).__name__,
        "normalize_observations": policy.inputs is not None,
        "normalize_returns": policy.normalize_returns,
    }
