"""A traced function: its identity, for resuming, and its size, for chunking."""

import hashlib
import heapq
import re
from collections.abc import Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np


def fingerprint(closed_jaxpr: Any) -> str:
    """A hash of every operation and constant, which is the same in any process."""
    digest = hashlib.sha256()
    for part in _describe(closed_jaxpr):
        digest.update(part if isinstance(part, bytes) else part.encode())
        digest.update(b"\0")
    return digest.hexdigest()


def working_bytes(closed_jaxpr: Any) -> int:
    """An estimate of one call's peak memory: its outputs and its few largest intermediate arrays."""
    outputs = sum(map(_bytes, closed_jaxpr.out_avals))
    return 2 * outputs + sum(heapq.nlargest(8, _sizes(closed_jaxpr))) + 256


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def _sizes(value: Any) -> Iterator[int]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _sizes(item)
    for equation in getattr(value, "eqns", ()):
        yield from (_bytes(variable.aval) for variable in equation.outvars)
        yield from _sizes(list(equation.params.values()))


def _describe(value: Any) -> Iterator[str | bytes]:
    if hasattr(value, "eqns"):
        yield from _describe_jaxpr(value)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _describe(item)
    elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield from _describe(jax.random.key_data(value))
    elif hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        yield from (f"{array.dtype}{array.shape}", array.tobytes())
    elif isinstance(value, set | frozenset):
        yield from sorted(map(str, value))
    elif isinstance(value, jax.tree_util.PyTreeDef):
        yield str(cast(Any, value).num_leaves)
    else:
        # Derivative rules are opaque objects, whose printed form holds an address or a file's path.
        yield (
            re.sub(r"0x[0-9a-fA-F]+| at \S+:\d+", "", repr(value))
            if _is_plain(value)
            else type(value).__name__
        )


def _is_plain(value: Any) -> bool:
    return isinstance(value, type) or not (callable(value) or hasattr(value, "call_wrapped"))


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
