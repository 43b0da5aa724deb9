"""Derivatives of encoders and of what is read from them, by the implicit rule."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PyTree

from telicjax.bottleneck.solver.soft import finite_beta
from telicjax.bottleneck.solver.source import Source, floored
from telicjax.core.logspace import normalize, safe_divide
from telicjax.numerics.implicit import OnFailure, Rule, detach, implicit
from telicjax.numerics.linear.krylov import solve_symmetric

Reading = tuple[Float[Array, "X T"], Float[Array, ""], Float[Array, ""]]
"""An encoder, its relevance and its complexity."""


def read_soft(
    source: Source, beta: Array, encoder: Array, status: Int[Array, ""], on_failure: OnFailure
) -> Reading:
    """The reading of a self-consistent encoder, with its derivatives in the source and in beta."""
    args = (source, finite_beta(beta))
    value = _measure(encoder, detach(args))
    return implicit(_SOFT, value, encoder, args, status=status, on_failure=on_failure)


def read_hard(source: Source, encoder: Array, status: Int[Array, ""], on_failure: OnFailure) -> Reading:
    """The reading of a partition, which a small change in the source leaves as it is."""
    value = _measure(encoder, detach((source,)))
    return implicit(_HARD, value, encoder, (source,), status=status, on_failure=on_failure)


def solve_self_consistent(
    jacobian: Callable[[PyTree], PyTree], rhs: PyTree, encoders: PyTree, masses: PyTree
) -> PyTree:
    """Invert the Jacobian of `encoder - update(normalize(encoder))`, given the mass of each encoder's rows.

    Up to Fisher's metric it is the Lagrangian's Hessian, so conjugate gradients apply. NaN if they fail.
    """
    flat, unravel = ravel_pytree(rhs)
    scales = jax.tree.map(_fisher_scale, *detach((encoders, masses)))
    scale = ravel_pytree(scales)[0]
    inverse = safe_divide(jnp.ones_like(scale), scale)

    def apply(x: Array) -> Array:
        return ravel_pytree(jacobian(unravel(x)))[0]

    def solver(inward: Array, outward: Array) -> Callable:
        return lambda matvec, b: outward * solve_symmetric(lambda x: inward * matvec(outward * x), inward * b)

    # The scaled Jacobian is symmetric only at the solution, so second derivatives need its true transpose.
    return unravel(jax.lax.custom_linear_solve(apply, flat, solver(scale, inverse), solver(inverse, scale)))


def _fisher_scale(encoder: Array, mass: Array) -> Array:
    counts = mass[..., None] * encoder > floored(jnp.zeros((), encoder.dtype))
    return jnp.where(counts, jnp.sqrt(mass[..., None] / floored(encoder)), 0)


def _update(encoder: Array, args: tuple[Source, Array]) -> Array:
    source, beta = args
    return source.encode(source.pool(normalize(encoder)), beta)


def _measure(encoder: Array, args: tuple[Any, ...]) -> Reading:
    return encoder, args[0].relevance(encoder), args[0].complexity(encoder)


def _measure_soft(encoder: Array, args: tuple[Source, Array]) -> Reading:
    # Rows without mass are outside the linear solve, and one more update gives them their derivative.
    return _update(encoder, args), *_measure(encoder, args)[1:]


_SOFT = Rule(
    condition=lambda encoder, args: encoder - _update(encoder, args),
    solve=lambda jacobian, rhs, encoder, args: solve_self_consistent(jacobian, rhs, encoder, args[0].mass),
    read=_measure_soft,
)
_HARD = Rule(
    condition=lambda encoder, _: encoder - detach(encoder), solve=lambda _, rhs, *__: rhs, read=_measure
)
