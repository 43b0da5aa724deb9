"""Telling whether two traced functions are the same, in any process."""

import functools
import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from telicjax.sweeps.hosts import whole
from telicjax.sweeps.program import draws_by_batch, equations

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def library_hash() -> str:
    """A hash of telicjax's source and of the versions that decide how it is traced."""
    digest = hashlib.sha256(f"{jax.__version__} {eqx.__version__}".encode())
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def identify(program: Jaxpr) -> tuple[str, str | None]:
    """A hash of every operation and constant, and the name of an operation that it cannot see into, if any.

    Derivative rules hide nothing: those that the function uses were traced with it, and the rest never run.
    """
    parts: list[Jaxpr | str] = [program]
    if _has_own_vmap_rule(program):
        mapped = jax.vmap(lambda point: jax.core.eval_jaxpr(program, program.consts, point))
        parts.append(jax.make_jaxpr(mapped)(np.zeros(2, np.int32)))
    if draws_by_batch(program):
        parts.append("point by point")
    # This setting changes the random numbers of a key, but not the operations that draw them.
    if not jax.config.values["jax_threefry_partitionable"]:
        parts.append("unpartitioned")
    digest = hashlib.sha256()
    for part in _describe(parts):
        digest.update(part if isinstance(part, bytes) else part.encode())
        digest.update(b"\0")
    known = _library_primitives()
    opaque = (equation.primitive.name for equation in equations(parts) if _is_opaque(equation, known))
    return digest.hexdigest(), next(opaque, None)


def _has_own_vmap_rule(program: Jaxpr) -> bool:
    """Whether a user's `custom_vmap` rule, which the trace does not show, decides what a chunk computes."""
    return any(
        equation.primitive.name == "custom_vmap_call"
        and not Path(equation.params["call"].debug_info.func_filename or "").is_relative_to(_PACKAGE)
        for equation in equations(program)
    )


def _library_primitives() -> set[Primitive]:
    modules = [module for name, module in [*sys.modules.items()] if _is_library(name)]
    return {value for module in modules for value in vars(module).values() if isinstance(value, Primitive)}


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in ("jax", "equinox")


def _is_opaque(equation: JaxprEqn, known: set[Primitive]) -> bool:
    """Whether an operation takes values from code that the trace does not hold."""
    if (callback := equation.params.get("callback")) is not None:
        # One that only prints returns nothing, and equinox's only raise errors.
        owner = getattr(getattr(callback, "callback_func", None), "__module__", None) or ""
        return bool(equation.outvars) and not owner.startswith("equinox.")
    if (inner := equation.params.get("_prim")) is not None:
        hidden = any(isinstance(value, jax.stages.Traced) for value in inner.params.values())
        return hidden or not _is_library(type(inner).__module__)
    return equation.primitive not in known or equation.primitive.name == "ffi_call"


def _describe(value: object) -> Iterator[str | bytes]:
    if hasattr(value, "eqns"):
        yield from _describe_jaxpr(value)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _describe(item)
    elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield from _describe(jax.random.key_data(value))
    elif hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(whole(value))
        yield from (f"{array.dtype}{array.shape}", array.tobytes())
    elif isinstance(value, set | frozenset):
        yield from sorted(map(str, value))
    elif isinstance(value, jax.tree_util.PyTreeDef):
        yield str(cast(Any, value).num_leaves)
    elif isinstance(value, type) or not (callable(value) or hasattr(value, "call_wrapped")):
        yield re.sub(r"0x[0-9a-fA-F]+| at \S+:\d+", "", repr(value))
    else:
        # Derivative rules are opaque objects, whose printed form holds an address or a file's path.
        yield type(value).__name__


def _describe_jaxpr(value: Any) -> Iterator[str | bytes]:
    jaxpr = getattr(value, "jaxpr", value)
    numbers: dict[Any, int] = {}

    def variables(group: Any) -> Iterator[str | bytes]:
        for variable in group:
            if hasattr(variable, "val"):
                yield from _describe(variable.val)
            else:
                yield f"{numbers.setdefault(variable, len(numbers))}:{variable.aval.str_short()}"

    yield from _describe(list(getattr(value, "consts", ())))
    yield from variables([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from variables([*equation.invars, *equation.outvars])
        yield from _describe(sorted((name, v) for name, v in equation.params.items() if name != "name"))
    yield from variables(jaxpr.outvars)
