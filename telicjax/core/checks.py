"""Input checks that raise on concrete values and give a flag on traced ones."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import chex
import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

Valid = bool | Bool[Array, ""]
"""The outcome of a check: `True` for concrete values, which raise otherwise, and a flag for traced ones."""

SUM_TOLERANCE = 1e-3
"""Probabilities may miss a sum of 1 by this much; they are renormalized before use."""

_to_device = jax.jit(jnp.asarray, inline=True)
_LARGE = 2**15


def is_traced(tree: PyTree) -> bool:
    """Whether any value in the tree is unknown until run time."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_float(value: Any) -> Float[Array, "..."]:
    """An array in the value's own floating type, or in JAX's default one for integers and booleans."""
    # Both routes are several times quicker than jnp.asarray, which would be most of an eager call. The
    # copies keep later changes to the caller's array out of ours.
    if isinstance(value, np.ndarray | float) and np.result_type(value).kind == "f":
        if isinstance(value, np.ndarray) and value.size > _LARGE:
            return jax.device_put(_aligned_copy(value))
        return _to_device(np.array(value) if isinstance(value, np.ndarray) else value)
    if isinstance(value, int):
        return _to_device(float(value))  # weakly typed like a float, so that 1 and 1.0 compile alike
    if not isinstance(value, jax.Array):
        # Integers become floats on the host, since JAX would first wrap them around to 32 bits.
        value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        value = jnp.asarray(value.astype(float) if value.dtype.kind in "biuO" else value)
    return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)


def as_setting(value: Any, kind: Any = float) -> Any:
    """A number as an array of one type, so that neither its value nor `1` for `1.0` recompiles.

    A concrete one stays on the host, where it can be inspected even inside `jit`.
    """
    dtype = jnp.result_type(kind)
    return jnp.asarray(value).astype(dtype) if is_traced(value) else np.asarray(value, dtype)


def _aligned_copy(value: np.ndarray) -> np.ndarray:
    """A copy in the precision that JAX will use, placed so that a CPU device takes it without another."""
    dtype, alignment = jax.dtypes.canonicalize_dtype(value.dtype.newbyteorder("=")), 64
    raw = np.empty(value.size * dtype.itemsize + alignment, np.uint8)
    copy = np.ndarray(value.shape, dtype, raw, -raw.ctypes.data % alignment)
    copy[...] = value
    return copy


def require(holds: Callable[..., Any], *values: Any, message: str) -> Valid:
    """Whether `holds(xp, *values)` everywhere; concrete values that fail raise `ValueError(message)`.

    `xp` is NumPy for concrete values, so that the check is immediate even inside `jit`, and `jax.numpy`
    for traced ones, where the solver turns the flag into `Status.INVALID_INPUT`.
    """
    if is_traced(values):
        return jnp.all(holds(jnp, *(jax.lax.stop_gradient(jnp.asarray(value)) for value in values)))
    with np.errstate(all="ignore"):
        if not np.all(holds(np, *map(np.asarray, values))):
            raise ValueError(message)
    return True


def require_finite(name: str, value: ArrayLike) -> Valid:
    """`require` that there is no NaN and no infinity."""

    def finite(xp: Any, x: Any) -> Any:
        # XLA sums twice as fast as it reduces flags, and only a finite number less itself is 0.
        return np.isfinite(x) if xp is np else jnp.sum(x - x) == 0

    return require(finite, value, message=f"{name} holds NaN or an infinite value")


def require_within(name: str, value: ArrayLike, low: float, high: float) -> Valid:
    """`require` that `low <= value <= high`."""
    shown = f", not {value}" if isinstance(value, int | float) else ""
    message = f"{name} must be between {low} and {high}{shown}"
    return require(lambda _, x: (x >= low) & (x <= high), value, message=message)


def require_distribution(name: str, probs: ArrayLike, axis: int | None = -1) -> Valid:
    """`require` probabilities that sum to 1 along the axis, or over the whole array for `None`."""
    signs = require(lambda _, p: p >= 0, probs, message=f"{name} holds NaN or a negative probability")
    sums = require(
        lambda xp, p: xp.abs(p.sum(axis) - 1) <= SUM_TOLERANCE,
        probs,
        message=f"the probabilities in {name} do not sum to 1",
    )
    return signs & sums


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of an array, a number or nested lists, which may hold traced numbers."""
    return np.shape(jnp.asarray(value) if isinstance(value, list | tuple) and is_traced(value) else value)


def require_shape(name: str, value: Any, *shapes: tuple[int | str, ...]) -> None:
    """Raise unless the value has one of the shapes, in which a string names an axis of any size."""
    found = shape_of(value)
    if not any(_fits(found, tuple(shape)) for shape in shapes):
        wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise ValueError(f"{name} must have shape {wanted}, not {list(found)}")


# The checks would otherwise be a tenth of a small eager call.
@functools.lru_cache(maxsize=1024)
def _fits(found: tuple[int, ...], shape: tuple[int | str, ...]) -> bool:
    with contextlib.suppress(AssertionError):
        sizes = [None if isinstance(size, str) else size for size in shape]
        chex.assert_shape(jax.ShapeDtypeStruct(found, bool), sizes)
        return True
    return False


def require_count(name: str, value: Any, least: int = 1) -> int:
    """A whole number that fixes a shape or a loop's length, and so cannot be traced."""
    if is_traced(value):
        raise ValueError(f"{name} fixes a shape, so it must be a Python integer and not a traced value")
    if isinstance(value, bool) or np.ndim(value) or np.asarray(value).dtype.kind not in "iu" or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def require_index(name: str, value: ArrayLike, size: int) -> Valid:
    """`require` one whole number from 0 to `size - 1`."""
    if np.ndim(value) or jnp.result_type(value).kind not in "iu":
        raise ValueError(f"{name} must be one whole number, not {value!r}")
    return require_within(name, value, 0, size - 1)


def require_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A JAX random key, which a bare seed is often mistaken for."""
    if not eqx.is_array(key) or not (key.ndim == 1 or jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise ValueError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}")
    return key
