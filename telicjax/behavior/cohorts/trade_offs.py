"""A trade-off for each part of a cohort, and whether the data identify its parameters."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from telicjax.behavior.cohorts.design import Design
from telicjax.behavior.cohorts.parts import (
    Measures,
    batch_width,
    count_steps,
    in_batches,
    split_steps,
    unsolved_notes,
)
from telicjax.behavior.goals import trade_off
from telicjax.core.information import conditional_information
from telicjax.core.logspace import normalize, safe_divide
from telicjax.core.sharding import jit
from telicjax.core.widths import batch_size
from telicjax.numerics.settings import Settings
from telicjax.relevance.solver.runs import run, warm_start
from telicjax.worlds.observed import Steps

# A fit does not identify a parameter whose standard error is above this.
_LOOSEST = {"log_beta": 1.0, "alpha": 0.5, "lapse": 0.5}
# In log beta and alpha: far above the inner descent's error, and far below those standard errors.
_NUDGES = 0.05 * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])


def _fisher(
    loss: trade_off.Loss, fit: trade_off.TradeOffFit, random: Array, visits: Array
) -> Float[Array, "3 3"]:
    """The Fisher information on log beta, alpha and lapse. Differences compile faster than derivatives."""
    points = jnp.stack([jnp.log(fit.beta), fit.alpha])[None] + _NUDGES.astype(fit.beta.dtype)
    points = points.at[:, 1].set(jnp.clip(points[:, 1], 0, 1))

    def policy(point: Array) -> Array:
        objective = dataclasses.replace(loss.problem, alpha=point[1]).objective(jnp.exp(point[0]))
        return jnp.exp(
            run(loss.problem, objective, warm_start(objective, fit.policy.logits.T)).state.log_probs.T
        )

    moved, probs = jax.lax.map(policy, points), fit.policy.probs
    slopes = (
        (1 - fit.lapse) * (moved[:2] - moved[2:]) / jnp.diag(points[:2] - points[2:])[:, None, None, None]
    )
    slopes = jnp.concatenate([slopes, (random - probs)[None]])
    # An action that is expected less than once in all says no more than one that is expected once.
    chances = jnp.maximum((1 - fit.lapse) * probs + fit.lapse * random, 1 / visits.sum())
    weights = safe_divide(visits[..., None], chances)
    return jnp.sum(slopes[:, None] * slopes[None] * weights[None, None], (2, 3, 4))


@jit
def _fit_each(loss: trade_off.Loss, settings: Settings, counts: Array) -> tuple:
    """For each lane: the information, the parameters, whether it converged, and the Fisher information."""
    random = normalize(loss.legal.astype(loss.problem.alpha.dtype))[None]
    weights = loss.problem.process.weights.T

    def lane(counts: Array) -> tuple:
        fit = trade_off.solve(eqx.tree_at(lambda loss: loss.seen.counts, loss, counts), settings)
        # With its lapses the policy is fixed by the data even where beta is not.
        joint = weights[..., None] * ((1 - fit.lapse) * fit.policy.probs + fit.lapse * random)
        information = conditional_information(joint), conditional_information(joint.swapaxes(0, 1))
        fisher = _fisher(loss, fit, random, counts.sum(0).reshape(weights.shape).astype(weights.dtype))
        return information, (jnp.log(fit.beta), fit.alpha, fit.lapse), fit.converged, fisher

    return jax.lax.map(lane, counts, batch_size=batch_size(len(counts)))


def _standard_errors(fisher: Float[np.ndarray, "fits P P"]) -> Float[np.ndarray, "fits P"]:
    # The addition outweighs rounding, and leaves the errors along a ridge far above any limit.
    return np.sqrt(
        np.diagonal(np.linalg.inv(fisher + np.eye(fisher.shape[-1]) * (1e-6 * fisher + 1e-4)), 0, 1, 2)
    )


def fit_trade_offs(design: Design, loss: trade_off.Loss, settings: Settings, steps: Steps) -> Measures:
    """`Cohort.fit_trade_off`'s measures, without the parameters that most fits leave open."""
    parts = split_steps(design, loss.seen, steps)
    fit, total = functools.partial(_fit_each, loss, settings), len(parts.keys)
    information, parameters, converged, fisher = in_batches(
        fit, lambda part: (count_steps(parts.keys[part], loss.seen),), total, batch_width(total, loss.seen)
    )
    solved, free = converged > 0, np.flatnonzero([True, loss.alpha is None, loss.lapse is None])
    notes, found = (
        unsolved_notes(int(np.sum(~solved)), total, "trade-offs"),
        {"state_information": information[0]},
    )
    if loss.problem.process.weights.shape[-1] > 1:
        found["goal_information"] = information[1]
    errors = _standard_errors(fisher[np.ix_(solved, free, free)])
    for index, own in zip(free, errors.T, strict=True):
        name, limit = list(_LOOSEST.items())[index]
        # Along a ridge all subjects stop near one point, which would give a narrow interval on nothing.
        withheld = (loose := np.sum(~(own <= limit))) > solved.sum() / 2
        if loose:
            outcome = "it is left out" if withheld else "read its interval with care"
            notes.append(f"The data cannot identify {name} in {loose} of {solved.sum()} fits, so {outcome}.")
        if not withheld:
            found[name] = parameters[index]
    if np.any(~(errors <= np.array(list(_LOOSEST.values()))[None, free])):
        fix = "hold alpha or lapse at a value, " if len(free) > 1 else ""
        notes.append(f"To avoid that, {fix}give each fit more trials, or compare the information instead.")
    values = np.full((len(found), *design.shape), np.nan)
    values[:, *parts.cells] = np.where(solved, list(found.values()), np.nan)
    return dict(zip(found, values, strict=True)), notes
