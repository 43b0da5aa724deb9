"""An approximate inverse Hessian of the Lagrangian in the logits, for descent and derivatives."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.logspace import safe_divide
from telicjax.mdp.process import sum_goals_and_states
from telicjax.numerics.linear.krylov import Operator
from telicjax.relevance.solver.objective import Objective, Slope

_LOST = 0.01


def preconditioner(objective: Objective, at: Slope, stiffness: Float[Array, ""]) -> Operator:
    """The map from a centred natural gradient to a step, which is not centred.

    The model is the information's own curvature plus `stiffness × visits` in the Fisher metric, which stands
    for the value's. Taken pair by pair that is mirror descent. But information does not resist a change that
    all goals make together in one state, or all states for one goal, so those directions get longer steps.
    """
    weights, probs, alpha = at.weights(objective), at.probs, objective.alpha
    resistance = stiffness * at.visits
    inverse = jnp.where(weights > 0, safe_divide(jnp.ones_like(weights), weights + resistance), 0)
    share = weights * inverse

    def pulls(natural: Array) -> list[Array]:
        by_state, by_goal = sum_goals_and_states(share[None] * probs * natural)
        return [by_state, by_goal, by_goal.sum(2, keepdims=True)]

    given_state, given_goal = at.marginals
    spread = (probs - (1 - alpha) * given_state - alpha * given_goal) ** 2
    by_state, by_goal = sum_goals_and_states(
        share[None] * (resistance[None] * probs + weights[None] * spread)
    )
    state_mass = weights.sum(1)[None, :, None] * given_state
    goal_mass = weights.sum(0)[None, None] * given_goal
    curvatures = [
        (1 - alpha) * by_state + alpha * state_mass,
        alpha * by_goal + (1 - alpha) * goal_mass,
        by_goal.sum(2, keepdims=True),
    ]
    # The pull itself is the curvature, in the logits, of an action on its way out of use.
    parts = zip([1 - alpha, alpha, 2 * alpha * (1 - alpha)], curvatures, pulls(at.natural), strict=True)
    gains = [safe_divide(part, own + jnp.abs(pull)) for part, own, pull in parts]

    def apply(natural: Array) -> Array:
        by_state, by_goal, overall = (gain * pull for gain, pull in zip(gains, pulls(natural), strict=True))
        return inverse[None] * natural + share[None] * (by_state + (by_goal + overall))

    return apply


def regrowth(objective: Objective, at: Slope) -> Float[Array, ""]:
    """About what can be gained from actions that are all but lost and now wanted back.

    Their gradient is in proportion to their probability, so it shows nothing of this.
    """
    weights, alpha = at.weights(objective), objective.alpha
    pulls = sum_goals_and_states(at.probs * at.natural)
    masses = weights.sum(1)[None, :, None], weights.sum(0)[None, None]
    gain, surprise = 0, jnp.log1p(safe_divide(jnp.full_like(at.probs, _LOST), at.probs))
    for pull, mass, marginal, part in zip(pulls, masses, at.marginals, (1 - alpha, alpha), strict=True):
        # A whole state, or goal, wants an action back if its rate of growth there is positive.
        rate = jnp.clip(safe_divide(-pull, mass * marginal), 0, 1)
        gain += jnp.sum(jnp.where(marginal < _LOST, _LOST * mass * rate**2, 0))
        surprise -= part * jnp.log1p(safe_divide(_LOST * weights[None], mass * marginal))
    # One pair does if the Lagrangian still falls after it alone has taken a little of the action.
    lost = objective.process.allowed & (at.probs < _LOST) & (weights[None] > 0)
    onward = jnp.where(lost, at.natural + weights[None] * surprise, 0)
    return gain + _LOST * jnp.sum(jnp.maximum(-onward, 0))


def usual_stiffness(at: Slope) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The excess, kept above rounding, and the excess per visit, near which the stiffness settles."""
    scale = jnp.abs(at.lagrangian) + jnp.finfo(at.probs.dtype).eps ** 0.5
    return scale, scale / jnp.sum(at.visits)
