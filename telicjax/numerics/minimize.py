"""Smooth unconstrained minimization of any pytree, by a quasi-Newton method on the one loop."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult
from telicjax.core.tracing import Traced, traced
from telicjax.numerics.descent import descend
from telicjax.numerics.implicit import OnFailure, Rule, detach, implicit
from telicjax.numerics.linear.dense import solve_dense
from telicjax.numerics.linear.krylov import solve_symmetric
from telicjax.numerics.loop import Outcome
from telicjax.numerics.refine import refine
from telicjax.numerics.settings import Settings

_DIRECT_SIZE = 64


class Minimum(AbstractResult):
    """A local minimum. `residual` is `max |gradient|`, and `steps` counts evaluations.

    Attributes:
        params: where the objective is least, shaped like the start.
        value: the objective there.

    Examples:
        >>> print(f"{tx.minimize(lambda x, a: jnp.exp(x) - a * x, 0.0, 2.0).value:.4f}")  # 2 - 2 log 2
        0.6137
    """

    params: PyTree
    value: Float[Array, ""]


def minimize(
    objective: Callable[[PyTree, PyTree], Float[Array, ""]],
    start: PyTree,
    args: PyTree = None,
    *,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 5000,
    on_failure: OnFailure = "nan",
) -> Minimum:
    """Minimize `objective(params, args)` over the floating-point arrays of `start`.

    The result has implicit derivatives in `args` and in whatever the objective closes over. An objective
    that is NaN or `+inf` at some point is backed away from there, so it need only be finite at the start.

    Args:
        tolerance: the largest gradient allowed, in the objective's units. By default the search goes on until
            rounding the parameters accounts for the gradient, which means the same in any units. That test
            takes second derivatives of the objective.

    Examples:
        >>> print(f"{tx.minimize(lambda x, a: jnp.exp(x) - a * x, 0.0, 2.0).params:.4f}")  # log 2
        0.6931
    """
    settings = Settings.of(tolerance, max_steps, on_failure)
    start, args = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, (start, args))
    params, rest = eqx.partition(start, eqx.is_inexact_array)
    if not any(leaf.size for leaf in jax.tree.leaves(params)):
        raise ValueError("start holds no floating-point array to optimize")
    function = traced(
        lambda params: objective(eqx.combine(params, rest), args), params, name="objective(params, args)"
    )
    if getattr(function.output, "shape", None) != ():
        raise ValueError(f"objective must return one number, not {function.output}")
    found = _minimize(function, params, settings)
    return dataclasses.replace(found, params=eqx.combine(found.params, rest))


@jit
def _minimize(objective: Traced, start: PyTree, settings: Settings) -> Minimum:
    flat, unravel = ravel_pytree(start)
    loss = eqx.Partial(lambda objective, x: objective(unravel(x)), objective)
    frozen, tolerance, steps = detach(loss), settings.tolerance, settings.max_steps

    def evaluate(x: Array, _: None) -> tuple[Array, Array, None]:
        return *jax.value_and_grad(frozen)(x), None

    if tolerance is None:
        outcome = refine(lambda *_: (frozen, None), flat, max_steps=steps, valid=settings.valid)
    else:
        outcome = descend(evaluate, flat, tolerance=tolerance, max_steps=steps, valid=settings.valid)
    best, value = at_minimum(loss, outcome, settings.on_failure)
    return Minimum(*outcome[1:], unravel(best), value)


def at_minimum(
    loss: Callable[[Array], Array], outcome: Outcome, on_failure: OnFailure
) -> tuple[Float[Array, " N"], Float[Array, ""]]:
    """What `descend` found, with derivatives in the leaves of `loss`, a callable pytree."""
    point, status = outcome.state, outcome.status
    rule = Rule(lambda x, loss: jax.grad(loss)(x), solve_hessian)
    best = implicit(rule, point.x, point.x, loss, status=status, on_failure=on_failure)
    rule = rule._replace(read=lambda x, loss: loss(x), stationary=True)
    return best, implicit(rule, point.value, point.x, loss, status=status, on_failure=on_failure)


def solve_hessian(hessian: Callable[[Array], Array], rhs: Array, *_: object) -> Array:
    """The `Rule.solve` at a minimum: by conjugate gradients for many unknowns, and NaN if they fail."""
    return solve_dense(hessian, rhs) if rhs.size <= _DIRECT_SIZE else solve_symmetric(hessian, rhs)
