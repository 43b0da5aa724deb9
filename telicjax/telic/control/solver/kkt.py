"""Implicit derivatives of a search over a policy family, from its Karush-Kuhn-Tucker conditions."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from telicjax.core.logspace import safe_divide
from telicjax.core.status import Status, bare
from telicjax.numerics.implicit import Rule, implicit
from telicjax.numerics.linear.dense import matmul, solve_dense
from telicjax.numerics.linear.krylov import solve_symmetric
from telicjax.numerics.loop import Outcome
from telicjax.numerics.settings import Settings
from telicjax.numerics.sqp.model import Minimum
from telicjax.telic.control.solver.family import Family, Target

_DIRECT_SIZE = 48


class Program(NamedTuple):
    """With a `goal`, its score under a bound on complexity; with none, complexity under bounds on moments.

    Attributes:
        bounds: the bound that each multiplier presses on, where it is `active`.
        pinned: whether the only policy allowed is the origin.
        metric: the Fisher information at the answer, which sets the units of the linear solve.
    """

    family: Family
    goal: Target | None
    bounds: Float[Array, " K"]
    active: Bool[Array, " K"]
    pinned: Bool[Array, ""]
    metric: Float[Array, " N"]


def differentiable(
    program: Program, outcome: Outcome[Minimum], moments: Array, settings: Settings
) -> tuple[Array, ...]:
    """The objective, `x`, multipliers, complexity and moments, with derivatives in the program.

    A lane that is infeasible or invalid keeps only its `bare` objective.
    """
    point, status, on_failure = outcome.state.point, outcome.status, settings.on_failure
    complexity = point.values[0 if program.goal is None else 1]
    solution = (point.x, jnp.where(program.active, outcome.state.multipliers, 0))
    undefined = (status == Status.INFEASIBLE) | (status == Status.INVALID_INPUT)
    value = jnp.where(undefined, bare(jnp.zeros_like(point.values[0]), status), point.values[0])
    value = implicit(_VALUE, value, solution, program, status=status, on_failure=on_failure)
    parts = jax.tree.map(lambda part: jnp.where(undefined, jnp.nan, part), (*solution, complexity, moments))
    return value, *implicit(_PARTS, parts, solution, program, status=status, on_failure=on_failure)


def _lagrangian(solution: tuple[Array, Array], program: Program) -> Array:
    family, goal, bounds, active, pinned, _ = program
    x = jnp.where(pinned, family.origin, solution[0])
    value = family.complexity(x) if goal is None else family.score(x, goal)
    bounded = family.moments(x) if goal is None else family.complexity(x)[None]
    return value - jnp.sum(jnp.where(active, solution[1], 0) * (bounded - bounds))


def _condition(solution: tuple[Array, Array], program: Program) -> tuple[Array, Array]:
    by_x, by_multipliers = jax.grad(_lagrangian)(solution, program)
    by_x = jnp.where(program.pinned, solution[0] - program.family.origin, by_x)
    return by_x, jnp.where(program.active, by_multipliers, solution[1])


def _parts(solution: tuple[Array, Array], program: Program) -> tuple[Array, Array, Array, Array]:
    return *solution, program.family.complexity(solution[0]), program.family.moments(solution[0])


def _solve(jacobian: Callable, rhs: tuple[Array, Array], solution: tuple, program: Program) -> tuple:
    """Solve in the units of the Fisher information: along the bounds first, then across them."""
    x, multipliers = solution
    scale = jnp.where(program.pinned, 1, jax.lax.rsqrt(jax.lax.stop_gradient(program.metric)))

    def hessian(move: Array) -> Array:
        return scale * jacobian((scale * move, jnp.zeros_like(multipliers)))[0]

    basis = jnp.eye(len(multipliers), dtype=x.dtype)
    normals = jax.vmap(lambda unit: jacobian((jnp.zeros_like(x), unit))[0] * scale)(basis)
    units = jax.lax.stop_gradient(safe_divide(jnp.ones_like(multipliers), jnp.max(jnp.abs(normals), axis=1)))
    normals = normals * units[:, None]
    inverse = jnp.linalg.pinv(normals)

    def along(move: Array) -> Array:
        return move - matmul(inverse, matmul(normals, move))

    across = matmul(inverse, rhs[1] * units)
    rest = along(scale * rhs[0] - hessian(across))
    if len(x) <= _DIRECT_SIZE:
        matrix = jax.vmap(hessian)(jnp.eye(len(x), dtype=x.dtype))
        # The normals are given the Hessian's own size, or rounding along them would pass for curvature.
        size = jax.lax.stop_gradient(jnp.max(jnp.abs(matrix)))
        tangential = solve_dense(lambda v: along(matmul(matrix, along(v))) + size * (v - along(v)), rest)
    else:
        tangential = solve_symmetric(lambda v: along(hessian(along(v))), rest)
    move = across + along(tangential)
    change = matmul(scale * rhs[0] - hessian(move), inverse) * units
    return scale * move, jnp.where(program.active, change, rhs[1])


_VALUE = Rule(_condition, _solve, _lagrangian, stationary=True)
_PARTS = Rule(_condition, _solve, _parts)
