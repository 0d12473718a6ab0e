"""Settings, models and policies as JSON and plain arrays. Reading them back builds only the classes listed here."""

import dataclasses
import functools
import io
import json
import math
import os
import types
import zipfile
import zlib
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.agents.components import COMPONENTS
from jaxrl_value.agents.fields import fields_of
from jaxrl_value.agents.optimizers import OPTIMIZERS, Configured, named_optimizer
from jaxrl_value.agents.recipes import RECIPES
from jaxrl_value.errors import InputError
from jaxrl_value.models import MDP
from jaxrl_value.models.layout import Grid
from jaxrl_value.parts.heads import QNetwork
from jaxrl_value.parts.policies import NetworkPolicy, TablePolicy
from jaxrl_value.parts.scaling import Moments
from jaxrl_value.parts.spaces import Bins, Discrete, Spaces
from jaxrl_value.parts.transition import is_key

FORMAT = 2
_CLASSES = COMPONENTS | {
    kind.__name__: kind
    for kind in (
        QNetwork,
        NetworkPolicy,
        TablePolicy,
        Moments,
        Spaces,
        Discrete,
        Bins,
        MDP,
        Grid,
        *(k for k, _ in RECIPES.values()),
    )
}


class Foreign(nn.Module):
    """Stands for a user's own object, of which a file holds only a description."""

    description: str = ""

    def __call__(self, *_: Any) -> Any:
        raise InputError(
            f"This needs your own {self}, and files hold no code. Pass it: jv.load(folder, agent=..., env=...) "
            "or jv.load_policy(file, network=...)."
        )

    def __str__(self) -> str:
        return str(json.loads(self.description)["own"])


def encode(value: Any, arrays: list[np.ndarray] | None = None, depth: int = 0) -> Any:
    """`value` as JSON data. Arrays are appended to `arrays`, or without that list only fingerprinted."""

    def inner(part: Any) -> Any:
        return encode(part, arrays, depth)

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | jax.Array):
        array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
        if arrays is None:
            return {"own": "array", "shape": list(array.shape), "crc32": checksum([array])}
        if jnp.issubdtype(array.dtype, jnp.number) and not np.issubdtype(array.dtype, np.number):  # as bfloat16
            arrays.append(array.view(f"u{array.itemsize}"))
            return {"array": len(arrays) - 1, "dtype": array.dtype.name}
        arrays.append(array)
        return {"array": len(arrays) - 1}
    if isinstance(value, list | tuple):
        return [inner(part) for part in value]
    if isinstance(value, dict):
        return {"dict": {str(name): inner(part) for name, part in value.items()}}
    if isinstance(value, Foreign):
        return json.loads(value.description)
    if _CLASSES.get(type(value).__name__) is type(value):
        return {"class": type(value).__name__, "fields": {name: inner(x) for name, x in fields_of(value).items()}}
    if isinstance(value, Configured):
        return {"optimizer": value.name, "keywords": {name: inner(x) for name, x in value.keywords.items()}}
    if any(value is optimizer for optimizer in OPTIMIZERS.values()):
        return {"optimizer": next(name for name, optimizer in OPTIMIZERS.items() if optimizer is value)}
    return _describe(value, depth)


def _describe(value: Any, depth: int) -> dict[str, Any]:
    """A user's object by its name and the values that it holds: enough to tell that a setting has changed."""
    parts: Any = fields_of(value) or {k: x for k, x in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    if isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, types.FunctionType):
        plain = [x for x in value.__code__.co_consts if isinstance(x, int | float)]
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = plain, value.__defaults__, [x for x in held if isinstance(x, int | float | str | tuple)]
    elif isinstance(value, type | types.ModuleType):
        parts = {}
    name = getattr(value, "__name__", type(value).__name__)
    return {"own": name, "holds": encode(parts, None, depth + 1) if depth < 2 else None}


def decode(data: Any, arrays: Any = ()) -> Any:
    if isinstance(data, list):
        return tuple(decode(part, arrays) for part in data)
    if not isinstance(data, dict):
        return data
    if "class" in data:
        return _CLASSES[data["class"]](**{name: decode(x, arrays) for name, x in data["fields"].items()})
    if "dict" in data:
        return {name: decode(part, arrays) for name, part in data["dict"].items()}
    if "array" in data:
        array = arrays[data["array"]]
        dtype = data.get("dtype", "bfloat16" if array.dtype == "V2" else None)  # older files hold it as raw bytes
        return array if dtype is None else array.view(jnp.dtype(dtype))
    if "float" in data:
        return float(data["float"])
    if "optimizer" in data:
        return named_optimizer(data["optimizer"], **{name: decode(x) for name, x in data.get("keywords", {}).items()})
    return Foreign(json.dumps(data))


def label(value: Any) -> Any:
    """A grid value for a table: a plain value as it is, and a component by the fields that are not its defaults."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return f"({', '.join(str(label(part)) for part in value)})"
    if _CLASSES.get(type(value).__name__) is type(value):
        usual = {field.name: field.default for field in dataclasses.fields(_CLASSES[type(value).__name__])}
        changed = [f"{name}={label(x)}" for name, x in fields_of(value).items() if encode(x) != encode(usual[name])]
        return f"{type(value).__name__}({', '.join(changed)})"
    if isinstance(value, dict):
        return ", ".join(f"{name}={label(part)}" for name, part in value.items())
    if isinstance(value, Configured):
        return repr(value)
    data = encode(value)
    return data.get("optimizer") or f"{data['own']}#{zlib.crc32(json.dumps(data).encode()) % 2**16:04x}"


def checksum(arrays: list[np.ndarray]) -> int:
    return functools.reduce(
        lambda crc, x: zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data, crc), arrays, 0
    )


def pack(value: Any) -> bytes:
    """A NumPy .npz archive: `value` as JSON under "json", and its arrays under their numbers."""
    arrays: list[np.ndarray] = []
    text = json.dumps({"format": FORMAT, "value": encode(value, arrays)})
    buffer = io.BytesIO()
    np.savez(buffer, *arrays, json=np.frombuffer(text.encode(), np.uint8))
    return buffer.getvalue()


def unpack(content: bytes, name: object) -> Any:
    """The inverse of `pack`. The archive's checksums tell damage."""
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            data = json.loads(archive["json"].tobytes())
            check_format(data["format"], name)
            return decode(data["value"], [archive[f"arr_{i}"] for i in range(len(archive.files) - 1)])
    except InputError:
        raise
    except (zipfile.BadZipFile, ValueError, KeyError, TypeError, EOFError, IndexError, NotImplementedError) as error:
        raise InputError(f"{name} is damaged, or was not written by jaxrl_value ({type(error).__name__}).") from error


def check_format(version: int, name: object) -> None:
    if version > FORMAT:
        raise InputError(f"{name} has format {version}, and this version reads up to {FORMAT}. Upgrade jaxrl_value.")


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` by `content`, or leave it as it was."""
    draft = path.with_name(f"{path.name}.partial")
    try:
        with draft.open("wb") as file:
            file.write(content)
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
