"""Telic states: sets of experience distributions, given by bounds on expected features."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from telicjax.core.checks import Valid, as_float, require, require_shape


class TelicState(eqx.Module):
    """The distributions `P` with `lower <= E_P[f] <= upper`, for `K` features `f`.

    Bounds may be equal, as in Amir et al., Eq. 15, or infinite. A number stands for one feature, or for all
    if the other bound is a list.

    Examples:
        >>> bool(tx.TelicState(lower=0.9).contains(jnp.array([0.95])))
        True
    """

    lower: Float[Array, " K"]
    upper: Float[Array, " K"]

    def __init__(
        self, lower: Float[ArrayLike, "*K"] = -math.inf, upper: Float[ArrayLike, "*K"] = math.inf
    ) -> None:
        # Checking and broadcasting on the host is several times quicker, and is much of a small eager call.
        xp = jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((lower, upper))) else np
        lower, upper = (as_float(b) if xp is jnp else _on_host(b) for b in (lower, upper))
        require_shape("lower", lower, (), ("K",))
        require_shape("upper", upper, (), lower.shape or ("K",))
        _require_bounds(lower, upper)
        shape = lower.shape or upper.shape or (1,)
        if shape == (0,):
            raise ValueError("lower and upper must bound at least one feature")
        self.lower, self.upper = (
            as_float(b if b.shape == shape else xp.broadcast_to(b, shape)) for b in (lower, upper)
        )

    def contains(self, moments: Float[Array, " K"], tolerance: ArrayLike = 0.0) -> Bool[Array, ""]:
        """Whether expected features lie within the bounds, widened by the tolerance."""
        return jnp.all((moments >= self.lower - tolerance) & (moments <= self.upper + tolerance))

    def valid(self) -> Valid:
        """Whether traced bounds pass the checks that concrete ones passed on construction."""
        return _require_bounds(self.lower, self.upper)


def _on_host(bound: ArrayLike) -> np.ndarray:
    array = np.asarray(bound)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype if array.dtype.kind == "f" else float))


def _require_bounds(lower: ArrayLike, upper: ArrayLike) -> Valid:
    return (
        require(lambda _, bound: bound < math.inf, lower, message="lower holds NaN or +inf")
        & require(lambda _, bound: bound > -math.inf, upper, message="upper holds NaN or -inf")
        & require(lambda _, low, high: low <= high, lower, upper, message="lower is above upper")
    )
