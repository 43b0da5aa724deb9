"""Linear algebra at full precision, and the linear solves behind implicit derivatives."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

# GPUs otherwise multiply float32 in TF32, which keeps three digits.
matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)

_UNROLLED_SIZE = 8


def solve_positive_definite(matrix: Float[Array, "K K"], rhs: Float[Array, " K"]) -> Float[Array, " K"]:
    """Solve a symmetric positive definite system; the answer is NaN if the matrix is not one."""
    size = len(rhs)
    if size > _UNROLLED_SIZE:
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix), rhs)
    # Gauss-Jordan steps vectorize over a batch, where LAPACK would be called once per lane.
    rows = jnp.concatenate([matrix, rhs[:, None]], axis=1)

    def eliminate(k: Array, rows: Array) -> Array:
        pivot = rows[k] / jnp.where(rows[k, k] > 0, rows[k, k], jnp.nan)
        return jnp.where(jnp.arange(size)[:, None] == k, pivot[None], rows - rows[:, k, None] * pivot[None])

    return jax.lax.fori_loop(0, size, eliminate, rows)[:, -1]


def square_root(covariance: Float[Array, "K K"]) -> Float[Array, "K K"]:
    """An upper triangular `R` with `RᵀR` the covariance, plus a ridge that outweighs its rounding."""
    limits, variance = jnp.finfo(covariance.dtype), jnp.maximum(jnp.diagonal(covariance), 0)
    ridge = (16 + 2 * len(variance)) * limits.eps * variance + limits.tiny / limits.eps
    return jnp.linalg.cholesky(covariance + jnp.diag(ridge), upper=True)


def triangle(rows: Float[Array, "N K"]) -> Float[Array, "K K"]:
    """An upper triangular `R` with `RᵀR = rowsᵀ rows`, which keeps the digits that the product would lose."""
    return jnp.linalg.qr(jnp.pad(rows, ((0, max(rows.shape[1] - len(rows), 0)), (0, 0))), mode="r")


def solve_dense(jacobian: Callable[[PyTree], PyTree], rhs: PyTree, *_: object) -> PyTree:
    """A `Rule.solve` for few unknowns. A singular Jacobian gives the least-norm answer.

    The Jacobian is scaled to a unit diagonal first, so that its rank does not depend on the unknowns' units.
    """
    flat, unravel = ravel_pytree(rhs)
    basis = jnp.eye(flat.size, dtype=flat.dtype)
    matrix = jax.vmap(lambda x: ravel_pytree(jacobian(unravel(x)))[0], out_axes=1)(basis)
    diagonal = jax.lax.stop_gradient(jnp.abs(jnp.diagonal(matrix)))
    scale = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    inverse = jnp.linalg.pinv(matrix * scale[:, None] * scale[None, :])
    return unravel(scale * matmul(inverse, scale * flat))


def symmetric(upper: Float[Array, " P"], size: int) -> Float[Array, "K K"]:
    """The symmetric matrix whose upper triangle is given in the order of `numpy.triu_indices`."""
    rows, columns = np.triu_indices(size)
    place = np.zeros((size, size), int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return upper[place]
