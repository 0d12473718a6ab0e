"""Giving a stored policy back the code that a file cannot hold: a user's network, value or whole policy."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_value.agents.base import Agent
from jaxrl_value.envs.base import Env
from jaxrl_value.errors import InputError
from jaxrl_value.networks.network_policies import NetworkPolicy
from jaxrl_value.networks.policies import OwnPolicy, Policy, TablePolicy
from jaxrl_value.parts.archive import Foreign, encode, has_foreign, read_file
from jaxrl_value.parts.transition import Spec
from jaxrl_value.storage.descriptions import difference


def load_policy(
    path: str | os.PathLike[str], network: Any = None, agent: Agent | None = None, env: Env | Spec | None = None
) -> Policy:
    """Read a file from `Policy.save` or `Run.save`.

    Args:
        path: The file.
        network: Your own torso, if the policy had one.
        agent: The agent, if other parts of its policy were your own and are not registered, such as the value.
        env: Its environment or `Spec`, to go with `agent`.

    Example:
        >>> agent = jv.QLearning()
        >>> agent.policy(agent.init(jax.random.key(0), jv.Spec.of(0, 2, num_states=3))).save("policy.npz")
        >>> int(jv.load_policy("policy.npz")(1))
        0
    """
    policy = read_file(Path(path).expanduser())
    if not isinstance(policy, Policy):
        raise InputError(f"{path} holds no single policy. Write one with runs[i].save(path).")
    if network is not None:
        policy = _with_torso(policy, network)
    if agent is not None:
        policy = revived(policy, agent, lambda: getattr(env, "spec", env))
    return jax.tree.map(jnp.asarray, policy.by_registry() if isinstance(policy, OwnPolicy) else policy)


def revived(policy: Any, agent: Any, spec: Callable[[], Any]) -> Policy:
    """`policy`, or a row of them, with the parts that are `agent`'s own. `spec()` gives its spec, if that is needed."""
    if not isinstance(agent, Agent) or (isinstance(policy, OwnPolicy) and has_foreign(agent)):
        return policy
    if isinstance(policy, OwnPolicy):
        if not isinstance(known := spec(), Spec):
            raise InputError(f"To rebuild your own {policy.kind}, pass env= as well as agent=.")
        like = jax.eval_shape(lambda: agent.policy(agent.init(jax.random.key(0), known)))
        stored = (json.loads(policy.template) or {}).get("fields", {}).get("network")
        if stored and (
            found := difference(stored, encode(getattr(like, "network", None)), ".network", own_fields=True)
        ):
            raise InputError(f"This is not the network that was trained: {found}.")
        return policy.rebuilt(like)
    own: Any = agent
    if isinstance(policy, NetworkPolicy) and isinstance(policy.value, Foreign):  # format 1 kept none of its numbers
        policy = policy.replace(value=jax.tree.map(lambda x: jnp.full(jnp.shape(policy.unit), x), own.value))
    if isinstance(policy, NetworkPolicy) and isinstance(policy.network.head, Foreign):
        policy = policy.replace(network=policy.network.clone(head=own.head))
    network = getattr(agent, "network", None)
    return policy if network is None or isinstance(network, Foreign) else _with_torso(policy, network)


def needs_code(policy: Policy) -> bool:
    if isinstance(policy, NetworkPolicy):
        return any(isinstance(part, Foreign) for part in (policy.value, policy.network.head, policy.network.torso))
    return isinstance(policy, OwnPolicy)


def with_spaces(policy: Policy, spec: Callable[[], Spec]) -> Policy:
    """A policy of format 1 lacks its spaces, which the environment knows. Its sizes must be that environment's."""
    if not isinstance(policy, TablePolicy | NetworkPolicy) or policy.spaces is not None:
        return policy
    policy.check_suits(known := spec())
    return policy.replace(spaces=known.spaces)


def _with_torso(policy: Any, torso: Any) -> Any:
    if not isinstance(policy, NetworkPolicy) or policy.network.torso is torso:
        return policy
    if found := difference({"network": encode(policy.network.torso)}, {"network": encode(torso)}, own_fields=True):
        raise InputError(f"This is not the network that was trained: {found}.")
    return policy.replace(network=policy.network.clone(torso=torso))
