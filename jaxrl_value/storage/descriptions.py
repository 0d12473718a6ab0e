"""An agent and an environment as a folder stores them, so that they can be made again."""

import json
from typing import Any

import jax

from jaxrl_value.envs.base import Env
from jaxrl_value.envs.registry import is_model_file
from jaxrl_value.mdp.model import MDP
from jaxrl_value.parts.archive import encode


def describe_env(env: Env) -> dict[str, Any]:
    source, options = (env.origin.source, env.origin.options) if env.origin else (env, {})
    if env.model and (is_model_file(source) or isinstance(source, MDP)):  # by content, wherever the file lies
        source = {"model": [encode(x)["crc32"] for x in jax.tree.leaves(env.model.replace(roundoff=None))]}
    elif not isinstance(source, str):
        source = encode(source)
    return {"name": env.name, "source": source, "options": encode(options)["dict"]}


def is_stored_model(description: dict[str, Any]) -> bool:
    return isinstance(description["source"], dict) and "model" in description["source"]


def difference(old: Any, new: Any, path: str = "", own_fields: bool = False) -> str | None:
    """The first place where two descriptions differ. With `own_fields`, a user's class may have gained a field."""
    if isinstance(old, dict) and isinstance(new, dict) and old.get("class") == new.get("class"):
        names = old if own_fields and path.endswith(".holds.dict") else old | new
        inner = (
            difference(old.get(k), new.get(k), path if k == "fields" else f"{path}.{k}", own_fields) for k in names
        )
        return next(filter(None, inner), None)
    return None if old == new else f"{path[1:]} is {json.dumps(old)[:80]} there and {json.dumps(new)[:80]} here"
