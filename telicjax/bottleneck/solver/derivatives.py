"""Derivatives of encoders and of what is read from them, by the implicit rule."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from telicjax.bottleneck.solver.networks import Networks
from telicjax.bottleneck.solver.soft import finite_beta
from telicjax.bottleneck.solver.source import Source, floored
from telicjax.core.logspace import safe_divide
from telicjax.core.status import Status
from telicjax.numerics.implicit import OnFailure, Rule, detach, implicit
from telicjax.numerics.linear.krylov import solve_symmetric


def read(
    model: Source | Networks,
    beta: Array | None,
    encoder: PyTree,
    status: Array,
    on_failure: OnFailure,
    known: tuple[Array, Array] | None = None,
) -> tuple:
    """A self-consistent encoder, its relevance and its complexity, with derivatives in the model and beta.

    Without a beta the encoder is a partition, which a small change in the model leaves as it is. The two
    informations are not computed again if they are `known`.
    """
    rule, args = (_HARD, (model,)) if beta is None else (_SOFT, (model, finite_beta(beta)))
    value = (encoder, *known) if known else _measure(encoder, detach(args))
    value = implicit(rule, value, encoder, args, status=status, on_failure=on_failure)
    blank = jnp.where(status == Status.INVALID_INPUT, jnp.nan, 0)
    return jax.tree.map(lambda leaf: leaf + blank.astype(leaf.dtype), value)


def _solve(jacobian: Callable, rhs: PyTree, encoders: PyTree, args: tuple) -> PyTree:
    """Invert the Jacobian of `encoder - update(normalize(encoder))`.

    Up to Fisher's metric it is the Lagrangian's Hessian, so conjugate gradients apply. NaN if they fail.
    """
    flat, unravel = ravel_pytree(rhs)
    scales = jax.tree.map(_fisher_scale, *detach((encoders, args[0].mass)))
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


def _measure(encoder: PyTree, args: tuple) -> tuple[PyTree, Array, Array]:
    return encoder, args[0].relevance(encoder), args[0].complexity(encoder)


_SOFT = Rule(
    condition=lambda encoder, args: jax.tree.map(jnp.subtract, encoder, args[0].update(encoder, args[1])),
    solve=_solve,
    # Rows without mass are outside the linear solve, and one more update gives them their derivative.
    read=lambda encoder, args: (args[0].update(encoder, args[1]), *_measure(encoder, args)[1:]),
)
_HARD = Rule(
    condition=lambda encoder, _: encoder - detach(encoder), solve=lambda _, rhs, *__: rhs, read=_measure
)
