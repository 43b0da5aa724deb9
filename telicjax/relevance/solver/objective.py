"""The Lagrangian `α I(S;A|G) + (1 - α) I(G;A|S) - β E[V]`, its parts and its gradient."""

import dataclasses
from typing import Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.logspace import safe_divide, safe_log
from telicjax.mdp.evaluation import Chain, Links, evaluate
from telicjax.mdp.optimal import Optimum
from telicjax.mdp.process import Process, centre, mean_action, sum_actions
from telicjax.numerics.loop import Outcome
from telicjax.numerics.settings import Settings

Method = Literal["descent", "self_consistent"]
Weighting = Literal["fixed", "visits"]


class Objective(eqx.Module):
    """What to minimize; `beta` is finite. Without `links`, all allowed actions are optimal."""

    process: Process
    links: Links | None
    alpha: Float[Array, ""]
    beta: Float[Array, ""]
    weighting: Weighting = eqx.field(static=True)


class Problem(eqx.Module):
    """All that a solver is given besides beta and a start."""

    process: Process
    optimal: Outcome[Optimum]
    alpha: Float[Array, ""]
    settings: Settings
    method: Method = eqx.field(static=True)
    weighting: Weighting = eqx.field(static=True)

    @property
    def tolerance(self) -> Float[Array, ""]:
        """In the tasks' precision."""
        return self.settings.tolerance_in(self.alpha.dtype, 1e-6, 1e-16)

    def objective(self, beta: Float[Array, ""]) -> Objective:
        """The Lagrangian at this beta, with each reward replaced by minus the action's gap.

        Values then are `V - V*` and the Lagrangian is its excess, both sums of terms of one sign that float32
        holds at any beta. Infinite beta allows only the optimal actions.
        """
        (values, offset, gaps), infinite = jax.lax.stop_gradient(self.optimal.state), jnp.isinf(beta)
        advantage = self.process.action_values(values, offset)
        rewards = advantage - jax.lax.stop_gradient(advantage) - gaps
        allowed = self.process.allowed & ~(infinite & (gaps > 0))
        process = dataclasses.replace(self.process, rewards=rewards, allowed=allowed)
        return Objective(process, Links.of(process), self.alpha, jnp.where(infinite, 0, beta), self.weighting)


class Point(NamedTuple):
    """A policy, with its values, utility and Lagrangian under some `Objective`."""

    log_probs: Float[Array, "A S G"]
    values: Float[Array, "S G"]
    utility: Float[Array, ""]
    lagrangian: Float[Array, ""]

    @classmethod
    def unmeasured(cls, log_probs: Float[Array, "A S G"]) -> Self:
        """With the values of an optimal policy, and a Lagrangian that any other improves on."""
        zero = jnp.zeros((), log_probs.dtype)
        return cls(log_probs, jnp.zeros_like(log_probs[0]), zero, zero + jnp.inf)


class Marginals(NamedTuple):
    """The policy as seen without one of its two inputs."""

    given_state: Float[Array, "A S 1"]
    given_goal: Float[Array, "A 1 G"]

    def log_prior(self, alpha: Array) -> Float[Array, "A S G"]:
        """`α log p(a|g) + (1 - α) log p(a|s)`."""
        return alpha * _finite_log(self.given_goal) + (1 - alpha) * _finite_log(self.given_state)


class Measures(NamedTuple):
    """`I(S;A|G)`, `I(G;A|S)`, `E[V]` and `V`."""

    state_information: Float[Array, ""]
    goal_information: Float[Array, ""]
    utility: Float[Array, ""]
    values: Float[Array, "S G"]

    def lagrangian(self, alpha: Array, beta: Array | float) -> Float[Array, ""]:
        """Their weighted sum."""
        return alpha * self.state_information + (1 - alpha) * self.goal_information - beta * self.utility


class Slope(NamedTuple):
    """The Lagrangian at a policy, and what a step from there needs.

    Attributes:
        lagrangian: its value.
        probs: the policy.
        marginals: `p(a|s)` and `p(a|g)`.
        values: `V`; under visits only its mean is known, which then fills the table.
        visits: `d = (I - γ Pᵀ)⁻¹ p`.
        natural: the gradient in the logits divided by `probs`: `p log(π / prior) - β d Q`, less its mean.
            Under visits `d` takes the place of `p`, and `β Q` is less the information still to come.
    """

    lagrangian: Float[Array, ""]
    probs: Float[Array, "A S G"]
    marginals: Marginals
    values: Float[Array, "S G"]
    visits: Float[Array, "S G"]
    natural: Float[Array, "A S G"]

    def weights(self, objective: Objective) -> Float[Array, "S G"]:
        """How much each pair's information counts."""
        return objective.process.weights if objective.weighting == "fixed" else self.visits


def marginals_of(weights: Float[Array, "S G"], probs: Float[Array, "A S G"]) -> Marginals:
    """`p(a|s)` and `p(a|g)`, which are 0 for a state or goal of no weight."""
    joint = weights[None] * probs
    sums = (joint.sum(axis, keepdims=True) for axis in (2, 1))
    return Marginals(*(safe_divide(total, sum_actions(total)[None]) for total in sums))


def information_terms(weights: Float[Array, "S G"], log_probs: Array) -> list[Float[Array, "S G"]]:
    """Each pair's divergence from `p(a|g)` and from `p(a|s)`, whose means are `I(S;A|G)` and `I(G;A|S)`."""
    probs = jnp.exp(log_probs)
    return [_divergence(log_probs, probs, marginal) for marginal in reversed(marginals_of(weights, probs))]


def measure(objective: Objective, log_probs: Array, values: Float[Array, "S G"] | None = None) -> Measures:
    """The parts of the Lagrangian. Under fixed weights, the policy's `values` save evaluating it."""
    process, weights = objective.process, objective.process.weights
    if values is None or objective.weighting == "visits":
        chain, values = evaluate(process, objective.links, jnp.exp(log_probs))
        weights = weights if objective.weighting == "fixed" else chain.decisions(process)
    state, goal = (jnp.sum(weights * term) for term in information_terms(weights, log_probs))
    return Measures(state, goal, jnp.sum(process.weights * values), values)


def slope(objective: Objective, log_probs: Float[Array, "A S G"], probs: Array | None = None) -> Slope:
    """The value and gradient, from one factorization. `probs` saves an exponential."""
    process, beta = objective.process, objective.beta
    probs = jnp.exp(log_probs) if probs is None else probs
    if objective.weighting == "visits":
        return _slope_along_episodes(objective, log_probs, probs)
    weights = process.weights
    marginals, surprise = _surprise(objective, weights, log_probs, probs)
    information = mean_action(surprise, probs)
    natural, values, visits = weights[None] * (surprise - information[None]), jnp.zeros_like(weights), weights
    if objective.links is not None:
        chain, values = evaluate(process, objective.links, probs)
        visits = chain.visits(weights)
        natural -= (beta * visits)[None] * (process.action_values(values) - values[None])
    lagrangian = jnp.sum(weights * (information - beta * values))
    return Slope(lagrangian, probs, marginals, values, visits, jnp.where(process.allowed, natural, 0))


def _slope_along_episodes(objective: Objective, log_probs: Array, probs: Array) -> Slope:
    """Information is one more cost of each step. The marginals minimize it, so their change adds nothing."""
    process, alpha = objective.process, objective.alpha
    chain = Chain(process, objective.links or Links.of(process), probs)
    # A trace of weight leads the pairs where nothing is decided to the soft Bellman policy as well.
    visits = chain.decisions(process) + jnp.finfo(probs.dtype).tiny ** 0.4
    marginals, surprise = _surprise(objective, visits, log_probs, probs)
    gains = dataclasses.replace(process, rewards=objective.beta * process.rewards - surprise)
    goal, state = (_divergence(log_probs, probs, marginal) for marginal in marginals)
    reward = jnp.where(process.active, sum_actions(probs * process.rewards), 0)
    gain = jnp.where(process.active, objective.beta * reward - alpha * state - (1 - alpha) * goal, 0)
    worth = jnp.where(process.active[None], gains.action_values(chain.values(gain)), -surprise)
    natural = jnp.where(process.allowed, -visits[None] * centre(worth, probs), 0)
    utility = jnp.sum(visits * reward)
    return Slope(-jnp.sum(visits * gain), probs, marginals, jnp.full_like(visits, utility), visits, natural)


def _surprise(
    objective: Objective, weights: Array, log_probs: Array, probs: Array
) -> tuple[Marginals, Array]:
    """The marginals, and `log(π / prior)` for each allowed action."""
    marginals = marginals_of(weights, probs)
    surprise = _finite(log_probs) - marginals.log_prior(objective.alpha)
    return marginals, jnp.where(objective.process.allowed, surprise, 0)


def _divergence(log_probs: Array, probs: Array, marginal: Array) -> Float[Array, "S G"]:
    """`Σ π log(π / q) - π + q`. Its rounding falls with its size, so it can be summed over long episodes."""
    ratio = _finite(log_probs) - _finite_log(marginal)
    close = (jnp.abs(ratio) < jnp.finfo(probs.dtype).eps ** (1 / 6)) & (probs > 0) & (marginal > 0)
    x = jnp.where(close, ratio, 0)
    series = x**2 * (1 / 2 - x * (1 / 6 - x * (1 / 24 - x / 120)))
    return sum_actions(jnp.where(close, probs * series, probs * ratio + (marginal - probs)))


def _finite(logs: Array) -> Array:
    """Logarithms in which that of 0, always multiplied by a weight of 0, is replaced by 0."""
    return jnp.where(logs == -jnp.inf, 0, logs)


def _finite_log(probs: Array) -> Array:
    return _finite(safe_log(probs))
