"""A start for the weighting by visits in navigation: a search over the goal-blind policy `q(a|s)` alone.

At alpha 0, without slip or discount, the best policy for a given `q` has the soft values `log Z`, where
`Z(s, g) = N(s, g) / N(g, g)` and `N = (I - e^{βr} P_q)⁻¹`. One factorization then serves every goal, so many
starts can be tried. They are needed: a good `q` is a one-way tour of the world, and each tour is a local
minimum. With slip, discount or alpha the same form is only a guide. Descent always has the last word.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from telicjax.core.arrays import gather
from telicjax.core.logspace import safe_divide
from telicjax.core.status import verdict
from telicjax.mdp.evaluation import Links
from telicjax.mdp.process import add_up, centre, log_softmax, sum_actions
from telicjax.numerics.descent import descend
from telicjax.numerics.linear.elimination import factorize, substitute
from telicjax.numerics.linear.pattern import plan_of
from telicjax.numerics.loop import choose, converge
from telicjax.relevance.solver.objective import Objective, Problem

TRIES = 6
"""The most tours that a search tries. It ends sooner once `_QUORUM` are within `_ALIKE` of the best."""

_QUORUM, _ALIKE = 3, 3e-3
# Moves have a set length, as near the uniform policy the gradient is far too small to go by.
_STRIDE, _MOMENTUM, _LONGEST_MOVE = 0.25, 0.7, 1.0
# A fading pull toward the uniform policy lets the widest loops form first, and the local turns after them.
_HEAT = 0.15
_FLOOR = -12.0
# Enough for descent, whose steps cost ten times as much, to accept most refined tours as they are.
_TOLERANCE, _REFINEMENTS = 1e-4, 200
# Beyond this alpha a tour is no better a start than noise, nor with slip beyond this price of a step.
_ONE_WAY_ALPHA, _SLIPPERY_PRICE = 0.2, 0.5


class _Tour(NamedTuple):
    log_prior: Float[Array, "A S"]
    reach: Float[Array, "S G"]


def has_shared_form(problem: Problem) -> bool:
    """Whether the shapes allow a search: rewards that all goals share, and a world that can be factorized."""
    process, goals = problem.process, problem.process.weights.shape[1]
    shared = process.rewards.shape[2] == 1 < goals
    return problem.weighting == "visits" and shared and plan_of(process.graph, goals) is not None


def _is_navigation(problem: Problem) -> Bool[Array, ""]:
    """Whether every step costs, and each goal ends in one state."""
    process = problem.process
    costly = jnp.all((process.rewards < 0) | ~(process.allowed & process.active[None]))
    return costly & jnp.all(jnp.sum(process.solvable & ~process.active, 0) == 1)


def is_exact(problem: Problem) -> Bool[Array, ""]:
    """Whether the search minimizes the Lagrangian itself."""
    certain = jnp.all((problem.process.flow == 0) | (problem.process.flow == 1))
    return _is_navigation(problem) & certain & jnp.all(problem.process.leaving == 0) & (problem.alpha == 0)


def search_traffic(
    problem: Problem, objective: Objective, noise: Float[Array, "A S tries"], needed: ArrayLike, plain: Array
) -> Float[Array, "A S G"]:
    """The logits of the best policy for the best `q` found, or the `plain` ones where no search helps."""
    process, dtype = problem.process, noise.dtype
    links = objective.links or Links.of(process)
    plan, usable = (
        plan_of(process.graph, process.weights.shape[1]),
        (process.allowed & process.active[None]).any(2),
    )
    assert plan is not None
    usable |= ~usable.any(0, keepdims=True)
    costs = jnp.where(usable, jnp.maximum(-process.rewards[..., 0], 0), 0)
    usual = costs.sum() / usable.sum()
    wanted = jnp.where(objective.beta > 0, objective.beta * usual, jnp.inf)
    needed &= _is_navigation(problem) & (problem.alpha < _ONE_WAY_ALPHA)
    needed &= (wanted < _SLIPPERY_PRICE) | jnp.all(jnp.sum(process.flow > 0, 0) <= 1)
    # Beyond these prices of a step the best tours hardly change, and rounding would hide them.
    price = jnp.clip(wanted, jnp.minimum(0.3 / costs.shape[1], 0.01), 1.5)
    costs, rounds = costs * price / usual, jnp.clip(20 * price**-0.35, 20, 150).astype(jnp.int32)
    kept, own = jnp.exp(-costs), jnp.arange(costs.shape[1])[None, None]
    staying = jnp.sum(jnp.where(process.successors == own, process.flow, 0), 0)
    ends, weights = process.solvable & ~process.active, jnp.where(process.active, process.weights, 0)
    # `N` falls exponentially with distance, so it is given most of the range. Pairs beyond that are left out.
    least = float(jnp.finfo(dtype).tiny) ** 0.6
    sources = ends * jnp.asarray(1 / least, dtype)

    def evaluate(prior: Array) -> tuple[Array, Array]:
        """`N`, scaled, and the visits to each state and action over the action's probability."""
        leaving = sum_actions(prior * (kept * process.leaving - jnp.expm1(-costs))) + least
        moving = jnp.sum(links.flow * (prior * kept)[None], 1)
        factors = factorize(plan, leaving[:, None], moving[..., None])
        reach = substitute(plan, factors, sources, transposed=False)
        pull = weights / (reach + least)
        arriving = jnp.sum(pull * reach, 0) / (jnp.sum(jnp.where(ends, reach, 0), 0) + least)
        # Taking out what arrives leaves only the visits before the goal is first reached.
        pull -= jnp.where(ends, arriving[None], 0)
        flow = jnp.where(ends, 0, substitute(plan, factors, pull, transposed=True))
        onward = add_up(
            lambda p, to: p * jnp.sum(flow * gather(reach, to), 1)[None], links.flow, links.neighbours
        )
        return reach, kept * jnp.maximum(onward + staying * jnp.sum(flow * reach, 1)[None], 0)

    def cool(done: Array, carry: tuple) -> tuple:
        _, logits, move = carry
        log_prior = log_softmax(logits, usable)
        prior, log_prior = jnp.exp(log_prior), jnp.where(usable, log_prior, 0)
        reach, demand = evaluate(prior)
        visits, left = sum_actions(prior * demand), 1 - (done / rounds).astype(dtype)
        # This is the step that plain alternation takes.
        step = jnp.log(jnp.where(visits[None] > 0, jnp.maximum(safe_divide(demand, visits[None]), 0.01), 1))
        size = jnp.sqrt(safe_divide(jnp.sum(visits[None] * prior * step**2), visits.sum()))
        step = safe_divide(_STRIDE * jnp.minimum(3 * left, 1) * step, size)
        heat = _HEAT * jnp.maximum(1.3 * left - 0.3, 0) * centre(log_prior, prior)
        move = _MOMENTUM * move + jnp.clip(step, -_LONGEST_MOVE, _LONGEST_MOVE) - heat
        return _Tour(log_prior, reach), jnp.maximum(log_prior + move, _FLOOR), move

    def soft_values(tour: _Tour) -> Array:
        log_reach = jnp.log(tour.reach + least)
        return log_reach - jnp.sum(jnp.where(ends, log_reach, 0), 0, keepdims=True)

    def attempt(carry: tuple) -> tuple[tuple, Array, Array]:
        best, found, count = carry
        tour = jax.lax.fori_loop(0, rounds, cool, (best, noise[..., count] / 40, jnp.zeros_like(costs)))[0]
        cost = -jnp.sum(weights * soft_values(tour))
        best, found = choose(cost < found.min(), tour, best), found.at[count].set(cost)
        alike = jnp.sum(found <= found.min() * (1 + _ALIKE))
        return (best, found, count + 1), cost, verdict(alike >= _QUORUM)

    tries = noise.shape[2]
    start = _Tour(jnp.zeros_like(costs), jnp.zeros_like(weights)), jnp.full(tries, jnp.inf, dtype), 0
    best, found, _ = converge(attempt, start, max_steps=tries, valid=needed, vectorized=True).state

    def cost_of(flat: Array, _: _Tour) -> tuple[Array, Array, _Tour]:
        """In the square roots of `q`, curvature is even and a lost action is an ordinary minimum."""
        roots = jnp.where(usable, flat.reshape(costs.shape), 0)
        total = sum_actions(roots**2)[None]
        reach, demand = evaluate(prior := roots**2 / total)
        tour = _Tour(jnp.maximum(jnp.log(prior), 2 * _FLOOR), reach)
        gradient = -2 * roots / total * centre(demand, prior)
        return -jnp.sum(weights * soft_values(tour)) / found.min(), gradient.ravel() / found.min(), tour

    roots = jnp.sqrt(jnp.where(usable, jnp.exp(best.log_prior), 0) / costs.shape[1]).ravel()
    exact = needed & is_exact(problem) & (jnp.abs(price / wanted - 1) < 1e-3)
    refined = descend(cost_of, roots, best, tolerance=_TOLERANCE, max_steps=_REFINEMENTS, valid=exact).state
    best = choose(exact & (refined.value < 1), refined.carry, best)
    worth = dataclasses.replace(process, rewards=-costs[..., None]).action_values(soft_values(best))
    # The gaps make up for a price that was held down, and lead the pairs that were left out.
    rest = jnp.maximum(objective.beta - price / usual, 0)
    rest = jnp.where(best.reach > least, rest, objective.beta - 2 * _FLOOR / usual)
    return jnp.where(
        needed, best.log_prior[..., None] + worth + rest[None] * objective.process.rewards, plain
    )
