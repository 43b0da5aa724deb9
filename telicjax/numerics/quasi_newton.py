"""Estimates of the inverse Hessian from the steps taken so far."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, Float

from telicjax.numerics.linear.dense import matmul

MEMORY = 20


class WholeInverse(NamedTuple):
    """The BFGS estimate of the inverse Hessian."""

    inverse: Float[Array, "N N"]
    fresh: Array

    @classmethod
    def identity(cls, x: Array) -> "WholeInverse":
        return cls(jnp.eye(x.size, dtype=x.dtype), jnp.asarray(True))

    def apply(self, gradient: Array) -> Array:
        # For a few parameters in many lanes, this fuses where a batched matrix product would not.
        return jnp.sum(self.inverse * gradient[None, :], axis=1)

    def update(self, move: Array, change: Array) -> "WholeInverse":
        overlap, predicted = jnp.sum(move * change), self.apply(change)
        ratio = overlap / jnp.sum(change * predicted)
        # BFGS mends an estimate that is too large quickly and one too small slowly, so scale up (Al-Baali).
        scale = jnp.where(self.fresh, ratio, jnp.clip(ratio, 1, 100))
        half = (0.5 * (1 + scale / ratio) * move - scale * predicted) / overlap
        return WholeInverse(
            scale * self.inverse + jnp.outer(half, move) + jnp.outer(move, half), jnp.asarray(False)
        )


class RecentSteps(NamedTuple):
    """The L-BFGS estimate: the latest moves and changes of gradient, oldest first, scaled to unit overlap."""

    moves: Float[Array, "memory N"]
    changes: Float[Array, "memory N"]

    @classmethod
    def identity(cls, x: Array) -> "RecentSteps":
        return cls(*jnp.zeros((2, MEMORY, x.size), x.dtype))

    def apply(self, gradient: Array) -> Array:
        # The compact form (Byrd, Nocedal and Schnabel) is a few matrix products instead of a chain of 40.
        upper = jnp.triu(matmul(self.moves, self.changes.T), 1) + jnp.eye(MEMORY, dtype=gradient.dtype)
        latest = jnp.sum(self.changes[-1] ** 2)
        shares = jax.scipy.linalg.solve_triangular(upper, matmul(self.moves, gradient))
        rest = (gradient - matmul(shares, self.changes)) / jnp.where(latest > 0, latest, 1)
        back = jax.scipy.linalg.solve_triangular(upper, shares - matmul(self.changes, rest), trans=1)
        return rest + matmul(back, self.moves)

    def update(self, move: Array, change: Array) -> "RecentSteps":
        scale = jax.lax.rsqrt(jnp.sum(move * change))
        return RecentSteps(
            *(jnp.vstack([old[1:], scale * new]) for old, new in zip(self, (move, change), strict=True))
        )
