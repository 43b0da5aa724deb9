"""Derivatives of a solved chain: of its steps in the waypoints, and of the best chain in its problem.

Each link has the implicit derivatives of `nearest_policy`, so nothing here runs a search.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from telicjax.core.logspace import safe_divide
from telicjax.numerics.implicit import Rule, detach, implicit
from telicjax.numerics.linear.dense import einsum, matmul, solve_dense
from telicjax.numerics.loop import Outcome
from telicjax.numerics.parameters import finite
from telicjax.numerics.settings import Settings
from telicjax.numerics.sqp.model import Minimum
from telicjax.telic.control.solver.family import Family
from telicjax.telic.control.solver.kkt import Program, differentiable
from telicjax.telic.control.solver.programs import bounds_of
from telicjax.telic.state import TelicState


class Chain(NamedTuple):
    """Links to this many `waypoints`, then the link to the target, then blank ones.

    Attributes:
        weights: each step's multiplier in the least largest step. One feature needs none.
    """

    links: Outcome[Minimum]
    waypoints: Int[Array, ""]
    weights: Float[Array, " links"]

    @property
    def costs(self) -> Float[Array, " links"]:
        """Each step's divergence."""
        return self.links.state.point.values[:, 0]

    @property
    def unit(self) -> Float[Array, ""]:
        """The largest step, or 1 if none is taken."""
        return jnp.where(self.costs.max() > 0, self.costs.max(), 1)

    @property
    def used(self) -> Bool[Array, " links"]:
        return jnp.arange(len(self.weights)) <= self.waypoints

    @property
    def movable(self) -> Bool[Array, " links"]:
        """Whether each link ends at a waypoint."""
        return jnp.arange(len(self.weights)) < self.waypoints

    def directions(self) -> Float[Array, "links K N"]:
        """Natural gradients of each waypoint's moments, orthogonal in its metric and one step long.

        Moments that depend on each other leave some at 0, so waypoints that move along them can be met.
        """
        point = self.links.state.point
        root = jnp.sqrt(point.metric)[:, None]
        rows = point.jacobian[:, 1:] / root
        rows = safe_divide(rows, jnp.max(jnp.abs(rows), -1, keepdims=True))
        left, sizes, right = jnp.linalg.svd(rows, full_matrices=False)
        kept = (sizes > 128 * jnp.finfo(rows.dtype).eps * sizes[:, :1]) & self.movable[:, None]
        return einsum("wkr,wr,wrn->wkn", left, kept * jnp.sqrt(2 * self.unit), right) / root


class Problem(NamedTuple):
    """A solved chain, with the inputs that derivatives reach."""

    family: Family
    state: TelicState
    chain: Chain


def retrace(shifts: Float[Array, "links K"], problem: Problem) -> tuple[Array, Array, Array]:
    """The policies, moments and costs, with derivatives in `shifts` along the directions, which are 0."""
    family, state, chain = problem
    point, multipliers = chain.links.state[:2]
    lower, upper = bounds_of(family, state)[:2]
    changes = einsum("wkn,wjn,wj->wk", point.jacobian[:, 1:], chain.directions(), shifts)
    moving, target = chain.movable[:, None], (chain.used & ~chain.movable)[:, None]
    active = (multipliers != 0) | (moving & (chain.costs.max() > 0)) | (target & (lower == upper)[None])
    bounds = jnp.where(
        moving, point.values[:, 1:] + changes, jnp.where(multipliers > 0, lower[None], upper[None])
    )

    def link(previous: Array, given: tuple) -> tuple[Array, tuple[Array, Array, Array]]:
        outcome, used, bounds, active = given
        point, around = outcome.state.point, family.around(jnp.where(used, previous, family.origin))
        program = Program(around, None, bounds, active, jnp.asarray(False), point.metric)
        cost, x, _, _, moments = differentiable(program, outcome, point.values[1:], Settings.of(None, 0))
        return x, (x, moments, cost)

    return jax.lax.scan(link, family.origin, (chain.links, chain.used, jnp.where(active, bounds, 0), active))[
        1
    ]


def with_derivatives(
    family: Family, state: TelicState, outcome: Outcome[Chain], settings: Settings
) -> tuple[Array, Array, Array]:
    """What `retrace` gives, with the derivatives of the best chain."""
    chain, problem = outcome.state, Problem(family, state, detach(outcome.state))
    point, one = chain.links.state.point, jnp.ones_like(chain.unit)
    shifts = jnp.zeros_like(point.values[:, 1:])
    attach = functools.partial(implicit, args=problem, status=outcome.status, on_failure=settings.on_failure)
    parts = point.x, point.values[:, 1:]
    if len(state.lower) == 1:
        largest, parts = attach(_LEVEL, (one, parts), (jnp.where(chain.movable[:, None], shifts, one),))
    else:
        solution = shifts, one, chain.weights
        largest, parts = attach(_LARGEST, one, solution), attach(_PARTS, parts, solution)
    # The steps of the best chain stay equal.
    costs = finite(chain.costs)
    return *parts, costs + costs.max() * (largest - 1)


def _equal_steps(solution: tuple[Array], problem: Problem) -> tuple[Array]:
    """With one feature, the waypoints are as many as the equalities. The target's row holds their value."""
    (unknowns,), chain = solution, problem.chain
    costs = retrace(jnp.where(chain.movable[:, None], unknowns, 0), problem)[2] / chain.unit
    return (jnp.where(chain.used, costs - _common_step(solution, problem), unknowns[:, 0])[:, None],)


def _common_step(solution: tuple[Array], problem: Problem) -> Array:
    return solution[0][problem.chain.waypoints, 0]


def _lagrangian(solution: tuple[Array, Array, Array], problem: Problem) -> Array:
    (shifts, largest, weights), chain = solution, problem.chain
    return largest + matmul(weights, (retrace(shifts, problem)[2] / chain.unit - largest) * chain.used)


def _parts(solution: tuple[Array, ...], problem: Problem) -> tuple[Array, Array]:
    return retrace(jnp.where(problem.chain.movable[:, None], solution[0], 0), problem)[:2]


_LEVEL = Rule(_equal_steps, solve_dense, lambda *given: (_common_step(*given), _parts(*given)))
_LARGEST = Rule(jax.grad(_lagrangian), solve_dense, _lagrangian, stationary=True)
_PARTS = Rule(jax.grad(_lagrangian), solve_dense, _parts)
