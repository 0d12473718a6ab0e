"""Settings, models and policies as JSON and plain arrays. Reading them back builds only what has been listed."""

import contextlib
import dataclasses
import functools
import io
import json
import math
import os
import secrets
import threading
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.trees import is_key
from jaxrl_value.errors import InputError
from jaxrl_value.parts.node import fields_of
from jaxrl_value.parts.registry import BUILT_IN, OWN

FORMAT = 2
_READING = threading.Lock()  # NumPy parses headers with `ast`, which in early Python 3.11 can fail across threads
NEEDS_CODE = (
    "This needs your own {}, and files hold no code. Decorate its class with jv.register, or pass it: "
    "jv.load(folder, agent=..., env=...), jv.load_policy(file, network=...) for a network alone, or "
    "jv.load_policy(file, agent=..., env=...)."
)


class Form(NamedTuple):
    """How a kind of value that is no dataclass is stored."""

    write: Callable[[Any], dict[str, Any] | None]  # None for a value of another kind
    read: Callable[[dict[str, Any]], Any]


# What a file may name besides the registered classes. `experiments.labels` lists it all.
CLASSES: dict[str, type] = {}
FORMS: dict[str, Form] = {}


class Damaged(InputError):
    """A file was read whole, and is not what was written."""

    def __init__(self, name: object) -> None:
        super().__init__(f"{name} is damaged, or was not written by jaxrl_value.")


class Foreign(nn.Module):
    """Stands for a user's own object, of which a file holds only a description."""

    description: str = ""

    def __call__(self, *_: Any) -> Any:
        raise InputError(NEEDS_CODE.format(self))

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
    if is_built_in(value):
        return {"class": type(value).__name__, "fields": {name: inner(x) for name, x in fields_of(value).items()}}
    return _in_form(value) or _describe(value, depth)


def _in_form(value: Any) -> dict[str, Any] | None:
    return next(filter(None, (form.write(value) for form in FORMS.values())), None)


def is_built_in(value: Any) -> bool:
    name = type(value).__name__
    return (BUILT_IN.get(name) or CLASSES.get(name)) is type(value)


def is_listed(value: Any) -> bool:
    """Whether `value` is stored as what it is. What it holds may still be a user's own."""
    plain = bool | int | float | str | np.generic | np.ndarray | jax.Array | list | tuple | dict | None
    return isinstance(value, plain) or is_built_in(value) or bool(_in_form(value))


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


def decode(data: Any, arrays: Any = (), own: dict[str, type] = OWN) -> Any:
    """The inverse of `encode`. A user's object is made if its class is among `own`, and is else `Foreign`."""
    if isinstance(data, list):
        return tuple(decode(part, arrays, own) for part in data)
    if not isinstance(data, dict):
        return data
    if "class" in data:
        kind = BUILT_IN.get(data["class"]) or CLASSES[data["class"]]
        return kind(**decode({"dict": data["fields"]}, arrays, own))
    if "dict" in data:
        return {name: decode(part, arrays, own) for name, part in data["dict"].items()}
    if data.get("own") in own and data.get("holds"):
        with contextlib.suppress(TypeError, ValueError, KeyError):  # the class has other fields now
            usual = {field.name: encode(field.default, None, 1) for field in dataclasses.fields(own[data["own"]])}
            given = {name: x for name, x in data["holds"]["dict"].items() if x != usual[name] or not _is_own(x)}
            if not has_foreign(fields := decode({"dict": given}, arrays, own)):
                return own[data["own"]](**fields)
    if "array" in data:
        array = arrays[data["array"]]
        dtype = data.get("dtype", "bfloat16" if array.dtype == "V2" else None)  # older files hold it as raw bytes
        return array if dtype is None else array.view(jnp.dtype(dtype))
    if "float" in data:
        return float(data["float"])
    return next((form.read(data) for tag, form in FORMS.items() if tag in data), None) or Foreign(json.dumps(data))


def _is_own(data: Any) -> bool:
    return isinstance(data, dict) and "own" in data


def has_foreign(value: Any) -> bool:
    """Whether a decoded value holds a mere description of a user's object."""
    parts = value if isinstance(value, tuple) else (value if isinstance(value, dict) else fields_of(value)).values()
    return isinstance(value, Foreign) or any(map(has_foreign, parts))


def checksum(arrays: list[np.ndarray]) -> int:
    return functools.reduce(
        lambda crc, x: zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data, crc), arrays, 0
    )


def pack(value: Any) -> bytes:
    """A NumPy .npz archive: `value` as JSON under "json", and its arrays under their numbers."""
    _dump(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _dump(value: Any, file: IO[bytes]) -> None:
    arrays: list[np.ndarray] = []
    text = json.dumps({"format": FORMAT, "value": encode(value, arrays)})
    np.savez(file, *arrays, json=np.frombuffer(text.encode(), np.uint8))


def unpack(content: bytes, name: object) -> Any:
    """The inverse of `pack`. The archive's checksums tell damage."""
    try:
        with _READING, np.load(io.BytesIO(content), allow_pickle=False) as archive:
            data = json.loads(archive["json"].tobytes())
            check_format(data["format"], name)
            return decode(data["value"], [archive[f"arr_{i}"] for i in range(len(archive.files) - 1)])
    except (InputError, MemoryError, ImportError, SystemError):
        raise
    except Exception as error:  # from bytes in memory, nothing else can pass
        raise Damaged(name) from error


def check_format(version: int, name: object) -> None:
    if version > FORMAT:
        raise InputError(f"{name} has format {version}, and this version reads up to {FORMAT}. Upgrade jaxrl_value.")


def read_file(path: Path) -> Any:
    return unpack(path.read_bytes(), path)


def write_file(path: Path, value: Any) -> None:
    with replacing(path) as file:
        _dump(value, file)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once all of it is on the disk. After an error, `path` is as it was."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def sync_folder(path: Path) -> None:
    """Make a folder's new names outlast a power cut, where the file system can. Windows opens no folder."""
    with contextlib.suppress(OSError):
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` by `content`, or leave it as it was."""
    with replacing(path) as file:
        file.write(content)
