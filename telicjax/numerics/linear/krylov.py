"""Matrix-free linear solves, for systems too large to write down. A solve that fails gives NaN."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from telicjax.core.logspace import safe_divide

Operator = Callable[[Array], Array]


def _identity(x: Array) -> Array:
    return x


def solve_matrix_free(jacobian: Callable[[PyTree], PyTree], rhs: PyTree, *_: object) -> PyTree:
    """A `Rule.solve` for many unknowns, whose Jacobian need not be symmetric."""
    flat, unravel = ravel_pytree(rhs)
    solve = stabilized_biconjugate_gradients
    return unravel(
        jax.lax.custom_linear_solve(lambda x: ravel_pytree(jacobian(unravel(x)))[0], flat, solve, solve)
    )


def solve_symmetric(
    apply: Operator,
    rhs: Array,
    *,
    precondition: Operator = _identity,
    curvature: Array | None = None,
    max_steps: int = 2000,
) -> Array:
    """Conjugate gradients, differentiable, for a Hessian at a minimum. Flat directions are left alone.

    Where a minimum is not unique, rounding pushes along directions that nothing resists. A solve that fails
    is tried again with a trace of `curvature`, the usual size of the diagonal, added to it.
    """
    tolerance = float(jnp.finfo(rhs.dtype).eps) ** 0.5

    def solve(apply: Operator, rhs: Array) -> Array:
        if curvature is None:
            return attempt(apply, rhs)

        def again(last: tuple[Array, Array]) -> tuple[Array, Array]:
            ridge = 8 * tolerance * last[1] * curvature
            return attempt(lambda x: apply(x) + ridge * x, rhs), last[1] + 1

        first = (jnp.full_like(rhs, jnp.nan), jnp.zeros((), rhs.dtype))
        return jax.lax.while_loop(lambda last: jnp.isnan(last[0]).any() & (last[1] < 2), again, first)[0]

    def attempt(apply: Operator, rhs: Array) -> Array:
        scale = jnp.max(jnp.abs(rhs))
        rhs = safe_divide(rhs, scale)
        direction = precondition(rhs)
        initial = jnp.sum(rhs * direction)

        def step(carry: tuple) -> tuple:
            x, residual, direction, size, best, least, steps = carry
            image = apply(direction)
            length = safe_divide(size, jnp.sum(direction * image))
            x, residual = x + length * direction, residual - length * image
            scaled = precondition(residual)
            new = jnp.sum(residual * scaled)
            best, least = jnp.where(new < least, x, best), jnp.fmin(new, least)
            return x, residual, scaled + new / size * direction, new, best, least, steps + 1

        def unfinished(carry: tuple) -> Array:
            _, _, _, size, _, least, steps = carry
            # A residual that grows this much has met a flat direction, past which the answer only gets worse.
            return (size > tolerance**2 * initial) & (size < 1e6 * least) & (steps < max_steps)

        zero = jnp.zeros_like(rhs)
        *_, best, least, _ = jax.lax.while_loop(
            unfinished, step, (zero, rhs, direction, initial, zero, initial, 0)
        )
        return jnp.where(least <= 0.3 * tolerance * initial, best * scale, jnp.nan)

    return jax.lax.custom_linear_solve(apply, rhs, solve, symmetric=True)


def stabilized_biconjugate_gradients(
    apply: Operator,
    rhs: Array,
    *,
    precondition: Operator = _identity,
    axis: int | None = None,
    max_steps: int = 5000,
) -> Array:
    """BiCGSTAB, restarted from the true residual, for independent systems along `axis`. No derivative."""
    eps = float(jnp.finfo(rhs.dtype).eps)

    def dot(a: Array, b: Array) -> Array:
        return jnp.sum(a * b, axis, keepdims=True)

    def size(x: Array) -> Array:
        return jnp.max(jnp.abs(x), axis, keepdims=True)

    def correction(start: Array, steps: Array) -> tuple[Array, Array]:
        """Cut the residual by a few digits, which is as far as its recurrence can be trusted."""
        # A shadow that covers every unknown cannot lose sight of a residual that moves along a path.
        shadow = start + 1 + jnp.cos(jnp.arange(start.size, dtype=start.dtype)).reshape(start.shape) / 2

        def step(carry: tuple) -> tuple:
            x, residual, direction, product, busy, steps = carry
            along = precondition(direction)
            image = apply(along)
            length = jnp.where(busy, safe_divide(product, dot(shadow, image)), 0)
            residual -= length * image
            across = precondition(residual)
            bent = apply(across)
            smoothing = jnp.where(busy, safe_divide(dot(bent, residual), dot(bent, bent)), 0)
            x, residual = x + length * along + smoothing * across, residual - smoothing * bent
            new = dot(shadow, residual)
            direction = residual + safe_divide(new * length, product * smoothing) * (
                direction - smoothing * image
            )
            busy &= (size(residual) > eps**0.5) & (size(residual) < eps**-0.5) & (length * smoothing != 0)
            return x, residual, direction, new, busy, steps + 1

        carry = (jnp.zeros_like(start), start, start, dot(shadow, start), size(start) > 0, steps + 1)
        x, *_, steps = jax.lax.while_loop(lambda c: jnp.any(c[4]) & (c[5] < max_steps), step, carry)
        return x, steps

    def restart(carry: tuple) -> tuple:
        x, residual, _, rounds, steps = carry
        change, steps = correction(safe_divide(residual, size(residual)), steps)
        x += change * size(residual)
        residual = rhs - apply(x)
        solved = size(residual) <= 4 * eps * (size(x) + size(rhs))
        return x, jnp.where(solved, 0, residual), solved, rounds + 1, steps

    start = (jnp.zeros_like(rhs), rhs, size(rhs) == 0, 0, 0)
    x, residual, *_ = jax.lax.while_loop(
        lambda c: ~jnp.all(c[2]) & (c[3] < 12) & (c[4] < max_steps), restart, start
    )
    return jnp.where(size(residual) <= eps**0.5 * size(rhs), x, jnp.nan)
