"""Short digests of a user's code and data, which tell whether two things compute the same."""

import collections
import dis
import enum
import functools
import hashlib
import io
import logging
import numbers
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxrl_value.backend.trees import PyTree, is_key
from jaxrl_value.parts.registry import is_own

_DEPTH = 8
_CONTENTS: dict[int, str] = {}  # the digests of living arrays
# The instructions that say what code does, in forms that every Python version shares.
_READS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "LOAD_DEREF", "LOAD_FAST", "IMPORT_"
_OPERATORS = "BINARY_OP", "COMPARE_OP", "CONTAINS_OP", "IS_OP", "UNARY_"
_CONSTANTS = "LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT", "KW_NAMES"


def digest(tokens: Iterable[Any]) -> str:
    """Arrays count by their content, and anything else by its text."""
    state = hashlib.sha256()
    for token in tokens:
        if isinstance(token, np.ndarray | jax.Array) and token.dtype != object:
            array = np.asarray(jax.random.key_data(token) if is_key(token) else token)
            state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            token = array.shape, array.dtype.name
        state.update(f"{token}\0".encode(errors="backslashreplace"))
    return state.hexdigest()[:16]


def traced(function: Callable[..., PyTree], *arguments: PyTree) -> str:
    """A digest of the program that JAX traces, with its constants. Of `arguments`, only the shapes count.

    The names of functions and variables do not count, nor does an argument that is never used.
    """
    closed = jax.make_jaxpr(lambda *given: function(*given))(*arguments)  # a new function, so that no cache answers
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(arguments)]
    return digest(_program(closed, names))


def equations(program: Any, times: int = 1) -> Iterator[tuple[Any, int]]:
    """Every equation of a jaxpr and of those inside it, with how often a scan repeats it."""
    for equation in getattr(program, "jaxpr", program).eqns:
        yield equation, times
        for inner in filter(_is_program, jax.tree.leaves(equation.params)):
            yield from equations(inner, times * equation.params.get("length", 1))


def _is_program(value: Any) -> bool:
    return hasattr(value, "eqns")


def _program(program: Any, inputs: list[str] | None = None) -> Iterator[Any]:
    jaxpr = getattr(program, "jaxpr", program)
    constants = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=False))
    names: dict[Any, Any] = {var: f"constant {i}" for i, var in enumerate(jaxpr.constvars)}
    names |= {var: digest([np.asarray(x) if not is_key(x) else x]) for var, x in constants.items()}
    names |= dict(zip(jaxpr.invars, inputs or [f"input {i}" for i in range(len(jaxpr.invars))], strict=True))

    def operands(variables: Iterable[Any]) -> Iterator[Any]:
        for var in variables:
            yield (var.val if is_key(var.val) else np.asarray(var.val)) if hasattr(var, "val") else names[var]
            yield var.aval.str_short()

    for i, equation in enumerate(jaxpr.eqns):
        yield equation.primitive.name
        yield from operands(equation.invars)
        for name, value in sorted(equation.params.items()):
            for part in jax.tree.leaves(value):
                if _is_program(part):
                    yield from _program(part)
                elif name == "callback":  # Python that runs outside the program
                    yield from _source(part, set(), _DEPTH) if equation.outvars else ()  # a log changes no result
                elif name != "name" and (isinstance(part, np.ndarray) or " at 0x" not in repr(part)):
                    yield from (name, part if isinstance(part, np.ndarray) else repr(part))
        names |= {var: (i, j) for j, var in enumerate(equation.outvars)}
    yield from operands(jaxpr.outvars)


def source(value: Any, exact: bool = False) -> str:
    """A digest of the Python code and data that `value` holds or names. A library's code counts by its name.

    In the digests that folders hold, a global also counts if an attribute has its name. With `exact` it does not.
    """
    return digest(map(_watched, _source(value, set(), _DEPTH, exact)))


def _watched(token: Any) -> Any:
    """JAX keeps its copy of a NumPy array that it has traced. If the array has since changed, make it forget."""
    if type(token) is not np.ndarray or token.dtype == object:
        return token
    key, content = id(token), digest([token])
    if key not in _CONTENTS:
        weakref.finalize(token, _CONTENTS.pop, key, None)
    elif _CONTENTS[key] != content:
        jax.clear_caches()
    _CONTENTS[key] = content
    return content


def _source(value: Any, seen: set[int], depth: int, exact: bool = False) -> Iterator[Any]:
    def each(parts: Iterable[Any]) -> Iterator[Any]:
        for part in parts:
            yield from _source(part, seen, depth - 1, exact)

    if value is None or isinstance(value, bool | int | float | str | bytes | np.generic | np.ndarray | jax.Array):
        yield value if not isinstance(value, jax.core.Tracer) else "traced"
    elif isinstance(value, numbers.Number | enum.Enum | range):
        yield repr(value)
    elif hasattr(type(value), "to_numpy"):  # a pandas table
        yield from each(
            [value.to_numpy().tolist(), list(getattr(value, "index", ())), list(getattr(value, "columns", ()))]
        )
    elif isinstance(value, set | frozenset):
        yield sorted(map(source, value))
    elif isinstance(value, list | tuple | collections.deque | Mapping):
        yield len(value)
        yield from each((value.items() if isinstance(value, Mapping) else value) if depth > -_DEPTH else ())
    elif depth > 0 and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, functools.partial):
            yield from each((value.func, value.args, value.keywords))
        elif isinstance(value, types.MethodType):
            yield from each((value.__func__, value.__self__))
        elif isinstance(value, types.FunctionType):
            yield from _function(value, each, exact)
        elif isinstance(value, type) and is_own(value):
            yield from each(_members(value))
        elif isinstance(value, type | types.ModuleType | logging.Logger | io.IOBase):
            yield getattr(value, "__name__", type(value).__name__)
        else:
            slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
            held = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
            held = {
                name: x
                for name, x in held.items()
                if name[0] != "_" or (is_own(type(value)) and name[:2] != "__" and not isinstance(value, nn.Module))
            }
            yield from each((type(value), getattr(value, "__wrapped__", None), held))


def _members(kind: type) -> Iterator[Any]:
    """What a user's class and its bases define: code and plain data."""
    for base in kind.__mro__[:-1]:
        if not is_own(base):
            yield base.__name__
            continue
        for name, member in vars(base).items():
            member = getattr(member, "fget", getattr(member, "__func__", member))
            member = getattr(member, "__wrapped__", member)
            is_written = isinstance(member, types.FunctionType) and not _is_generated(member)
            if is_written or not (name.startswith("_") or isinstance(member, types.FunctionType)):
                yield name, member


def _is_generated(method: types.FunctionType) -> bool:
    """As by dataclasses or flax, from the fields."""
    return not is_own(method) or (method.__name__.startswith("__") and "__create_fn__" in method.__code__.co_qualname)


def _function(
    function: types.FunctionType, each: Callable[[Iterable[Any]], Iterator[Any]], exact: bool
) -> Iterator[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    if not is_own(function):
        yield function.__qualname__
        yield from each(cells)
        return
    named, read = [], []
    for instruction in _instructions(function.__code__):
        if instruction.opname.startswith(_READS + _CONSTANTS):
            yield from instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            named += [instruction.argval] * instruction.opname.startswith(_READS[:4])
            read += [instruction.argval] * instruction.opname.startswith(_READS[: 2 if exact else 4])
        elif instruction.opname.startswith(_OPERATORS):
            yield instruction.argrepr.removeprefix("bool(").removesuffix(")") or instruction.opname
    used = [function.__globals__[name] for name in dict.fromkeys(read) if name in function.__globals__]
    modules = [vars(x) for x in used if isinstance(x, types.ModuleType) and is_own(x)]
    used += [names[name] for names in modules for name in dict.fromkeys(named) if name in names]
    yield from each((function.__defaults__, function.__kwdefaults__, *cells, *used))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from _instructions(instruction.argval)
        elif not isinstance(instruction.argval, frozenset):  # whose order changes from process to process
            yield instruction


def numbers_in(kind: type) -> str:
    """A digest of the numbers that a user's class spells out in its methods, or reads from its module or itself.

    What those methods assign to, such as a count of instances, is left out.
    """
    methods = [member[1] for member in _members(kind) if isinstance(member[1], types.FunctionType)]
    for method in methods:  # which grow by the user's functions that they call
        called = (
            method.__globals__.get(step.argval)
            for step in _instructions(method.__code__)
            if step.opname == "LOAD_GLOBAL"
        )
        methods += [
            x for x in called if isinstance(x, types.FunctionType) and is_own(x) and x not in methods and is_own(method)
        ]
    steps = [(method, step) for method in methods if is_own(method) for step in _instructions(method.__code__)]
    assigned = {step.argval for _, step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")}
    found = []
    for method, step in steps:
        if step.opname.startswith(_CONSTANTS):
            found += jax.tree.leaves(step.argval)
        elif step.opname.startswith(_READS) and step.argval not in assigned:
            cells = dict(zip(method.__code__.co_freevars, method.__closure__ or (), strict=True))
            if step.opname == "LOAD_DEREF" and cells.get(step.argval, types.CellType()) != types.CellType():
                found.append(cells[step.argval].cell_contents)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
                scope = method.__globals__ if step.opname == "LOAD_GLOBAL" else vars(kind)
                found.append(scope.get(step.argval))
    return digest(sorted({digest([x]) for x in found if is_number(x)}))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.ndarray | jax.Array) and not isinstance(value, bool)
