"""The handling of arguments that the public bottleneck solvers share."""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from telicjax.bottleneck.solver.soft import default_tolerance
from telicjax.core.checks import require_within
from telicjax.core.information import normalize_table
from telicjax.core.status import Status


def soft_settings(
    name: str, betas: ArrayLike, tolerance: ArrayLike | None, max_steps: ArrayLike, dtype: jnp.dtype
) -> tuple[Array, Array, Array, Bool[Array, ""]]:
    """The three settings as arrays, so that their values never recompile, and whether they are valid."""
    tolerance = default_tolerance(dtype) if tolerance is None else tolerance
    valid = (
        require_within(name, betas, 0, math.inf)
        & require_within("tolerance", tolerance, 0, math.inf)
        & require_within("max_steps", max_steps, 1, math.inf)
    )
    betas = jnp.asarray(betas, dtype)
    if not betas.size:
        raise ValueError(f"{name} is empty")
    return betas, jnp.asarray(tolerance, dtype), jnp.asarray(max_steps, jnp.int32), jnp.asarray(valid)


def blank_if_invalid(value: Array, status: Array) -> Array:
    """NaN in place of numbers that were computed from invalid input."""
    return value + jnp.where(status == Status.INVALID_INPUT, jnp.nan, 0).astype(value.dtype)


def as_joint(table: Array, valid: Array) -> Array:
    """The table normalized. An invalid one is replaced, so that its NaN cannot reach a shared parameter."""
    return normalize_table(jnp.where(valid, table, 1))
