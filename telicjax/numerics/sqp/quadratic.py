"""The quadratic model of a dual problem with lower and upper bounds, and the move that maximizes it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, Bool, Float

from telicjax.numerics.linear.dense import matmul, solve_positive_definite, triangle


class Covariance(NamedTuple):
    """A curvature given as a matrix."""

    matrix: Float[Array, "K K"]

    @property
    def diagonal(self) -> Float[Array, " K"]:
        return jnp.maximum(jnp.diagonal(self.matrix), 0)

    def times(self, x: Array) -> Array:
        return matmul(self.matrix, x)

    def along(self, x: Array) -> Array:
        return matmul(x, self.times(x))

    def damped(self, root: Array) -> "Covariance":
        return Covariance(self.matrix + jnp.diag(root**2 + _least(root)))

    def solve(self, free: Bool[Array, " K"], rhs: Array) -> Array:
        identity = jnp.eye(len(rhs), dtype=rhs.dtype)
        return solve_positive_definite(jnp.where(free[:, None] & free[None], self.matrix, identity), rhs)


class Root(NamedTuple):
    """The curvature `matrixᵀ matrix`, which can tell apart features that agree to twice as many digits."""

    matrix: Float[Array, "M K"]

    @property
    def diagonal(self) -> Float[Array, " K"]:
        return jnp.sum(self.matrix**2, 0)

    def times(self, x: Array) -> Array:
        return matmul(matmul(self.matrix, x), self.matrix)

    def along(self, x: Array) -> Array:
        return jnp.sum(matmul(self.matrix, x) ** 2)

    def damped(self, root: Array) -> "Root":
        return Root(jnp.vstack([self.matrix, jnp.diag(root + _least(root))]))

    def solve(self, free: Bool[Array, " K"], rhs: Array) -> Array:
        columns = jnp.vstack([self.matrix * free[None], jnp.diag(~free).astype(rhs.dtype)])
        return jax.scipy.linalg.cho_solve((triangle(columns), False), rhs)


type Curvature = Covariance | Root


def _least(like: Array) -> float:
    return float(jnp.finfo(like.dtype).tiny / jnp.finfo(like.dtype).eps)


def facing(multipliers: Array, lower: Array, upper: Array) -> Array:
    """The bound that each multiplier presses on, and 0 for one that presses on none."""
    return jnp.where(multipliers > 0, lower, jnp.where(multipliers < 0, upper, 0))


def linear_gain(multipliers: Array, move: Array, mean: Array, lower: Array, upper: Array) -> Array:
    """The model's gain without its curvature, arranged so that large multipliers do not cancel."""
    old, new = facing(multipliers, lower, upper), facing(multipliers + move, lower, upper)
    new = jnp.where(multipliers + move == 0, old, new)
    return jnp.sum(move * (new - mean) + multipliers * (new - old))


def model_step(curvature: Curvature, multipliers: Array, mean: Array, lower: Array, upper: Array) -> Array:
    """The move that maximizes the model, by an active-set method; with equalities it is one linear solve.

    `signs` says which bound each multiplier presses on. A multiplier that would change sign stops at 0 and
    leaves the set. Once the set is solved, those whose bounds the model now violates join it.
    """
    equal = lower == upper

    def violations(moments: Array) -> Array:
        return (moments < lower).astype(mean.dtype) - (moments > upper)

    def improve(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        move, signs, rounds, _ = carry
        free = equal | (signs != 0)
        slope = jnp.where(free, jnp.where(signs > 0, lower, upper) - mean - curvature.times(move), 0)
        direction = jnp.where(free, curvature.solve(free, slope), 0)
        shrinks = ~equal & (signs * direction < 0)
        room = jnp.where(shrinks, jnp.abs(multipliers + move) / jnp.abs(direction), jnp.inf)
        length = jnp.minimum(room.min(), 1)
        stopped = room <= length
        move = jnp.where(stopped, -multipliers, move + length * direction)
        joining = jnp.where(free | stopped.any(), 0, violations(mean + curvature.times(move)))
        more = (stopped.any() | jnp.any(joining != 0)) & (rounds < 4 * len(mean) + 8)
        return move, jnp.where(stopped, 0, signs) + joining, rounds + 1, more

    signs = jnp.where(multipliers == 0, violations(mean), jnp.sign(multipliers))
    start = (jnp.zeros_like(mean), signs, jnp.int32(0), jnp.bool_(True))
    return jax.lax.while_loop(lambda carry: carry[3], improve, start)[0]
