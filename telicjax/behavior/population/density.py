"""The hierarchical model: its priors, and the likelihood of each subject's coefficients.

Subjects are on the last axis throughout, which is the one that a CPU vectorizes.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from telicjax.behavior.learners.likelihood import Trials, run_trials, score
from telicjax.behavior.learners.models import AbstractLearner
from telicjax.behavior.population.conditions import Switching
from telicjax.behavior.population.design import Design
from telicjax.behavior.population.priors import Prior, to_logit
from telicjax.worlds.episodes import Episodes

# A spread is this many prior scales times the softplus of its coordinate. Unlike the usual exponential, that
# leaves the prior's upper tail Gaussian, where trajectories would otherwise diverge.
SOFTNESS = 0.25


class Hierarchy(eqx.Module):
    """The population. Its coordinates are the weights in units of their priors, and then the spreads.

    Attributes:
        weight_scales: each weight's prior scale, in its place among `[coefficients, columns]`.
        centres: the prior mean of each coefficient.
        spread_scales: each spread's prior scale, for the coefficients that share it.
    """

    weight_scales: Float[np.ndarray, "weights K Q"]
    centres: Float[np.ndarray, " K"]
    spread_scales: Float[np.ndarray, "spreads K"]
    between: Float[np.ndarray, "Q S"]

    @staticmethod
    def of(design: Design, priors: dict[str, Prior], bounds: dict[str, tuple[float, float]]) -> "Hierarchy":
        coefficients, between = design.coefficients, design.between.T
        weights, centres, spreads = [], np.zeros(len(coefficients)), {}
        for k, (name, j) in enumerate(coefficients):
            prior = priors[name]
            centres[k] = 0 if j else to_logit(prior.median or 0, *bounds[name])
            row = spreads.setdefault((name, j > 0), np.zeros(len(coefficients)))
            row[k] = prior.condition_spread if j else prior.spread
            for q in design.columns_of(name):
                weights.append(np.zeros((len(coefficients), len(between))))
                weights[-1][k, q] = prior.effect if j or q else prior.scale
        return Hierarchy(np.array(weights), centres, np.array(list(spreads.values())), between)

    @property
    def size(self) -> int:
        return len(self.weight_scales) + len(self.spread_scales)

    def __call__(self, point: Float[Array, " H"]) -> tuple[Float[Array, "K S"], Float[Array, "K 1"], Array]:
        """Each subject's prior means and spreads, and the point's log prior density."""
        free, soft = jnp.split(point, [len(self.weight_scales)])
        spreads = SOFTNESS * jax.nn.softplus(soft)
        log_prior = jnp.sum(jax.nn.log_sigmoid(soft) - spreads**2 / 2) - jnp.sum(free**2) / 2
        weights = jnp.sum(free[:, None, None] * self.weight_scales, 0)
        means = jnp.sum(weights[..., None] * self.between[None], 1) + self.centres[:, None]
        return means, jnp.sum(spreads[:, None] * self.spread_scales, 0)[:, None], log_prior

    def on_host(self, points: Float[np.ndarray, "... H"]) -> tuple[np.ndarray, np.ndarray]:
        """The weights `[..., K, Q]`, with the centres in the first column, and the spreads `[..., K]`."""
        free, soft = np.split(np.asarray(points, float), [len(self.weight_scales)], axis=-1)
        weights = np.tensordot(free, self.weight_scales, 1)
        weights[..., 0] += self.centres
        return weights, SOFTNESS * np.logaddexp(soft, 0) @ self.spread_scales


class Subjects(NamedTuple):
    """Each subject's episodes, which run side by side as each starts afresh, and their fixed parameters."""

    trials: Trials
    condition: Int[np.ndarray, "S E"]
    fixed: dict[str, Float[np.ndarray, " S"]]

    @staticmethod
    def of(trials: Trials, episodes: Episodes, design: Design, fixed: dict[str, ArrayLike]) -> "Subjects":
        """`trials` has the states of `Recoded` episodes, and the rewards that the model expects."""
        taken, count = np.asarray(trials.actions) >= 0, len(design.subjects)
        kept, steps = np.flatnonzero(taken.any(1)), np.flatnonzero(taken.any(0))[-1] + 1
        kept = kept[np.argsort(np.asarray(episodes.subject)[kept], kind="stable")]
        owner = np.asarray(episodes.subject)[kept]
        slot = np.arange(len(kept)) - np.searchsorted(owner, owner)

        def padded(values: np.ndarray, blank: int) -> np.ndarray:
            table = np.full((count, slot.max() + 1, *values.shape[1:]), blank, values.dtype)
            table[owner, slot] = values[kept]
            return table

        columns = zip(trials[:3], (-1, -1, 0), strict=True)
        first = np.asarray(episodes.condition).reshape(len(taken), -1)[:, 0]
        return Subjects(
            Trials(*(padded(np.asarray(x)[:, :steps], blank) for x, blank in columns)),  # pyright: ignore[reportArgumentType]
            padded(design.condition_rows[np.maximum(first, 0)], 0),
            {name: np.broadcast_to(np.asarray(value, float), count) for name, value in fixed.items()},
        )


class Likelihood(eqx.Module):
    """One subject's log-likelihood.

    Attributes:
        within: the coefficients' weights in each condition.
        counts: the fitted parameters, with how many coefficients each has.
    """

    model: AbstractLearner
    within: Float[np.ndarray, "C C"]
    counts: tuple[tuple[str, int], ...] = eqx.field(static=True)
    sizes: tuple[int, int] = eqx.field(static=True)
    alternating: bool = eqx.field(static=True)

    def __call__(self, coefficients: Float[Array, " K"], subject: Subjects) -> Float[Array, ""]:
        shared: dict[str, ArrayLike] = dict(subject.fixed)
        varying, start = {}, 0
        for name, count in self.counts:
            own, (low, high) = coefficients[start : start + count], self.model.bounds[name]
            logits = jnp.sum(self.within * own[None], 1) if count > 1 else own[0]
            (varying if count > 1 else shared)[name] = low + (high - low) * jax.nn.sigmoid(logits)
            start += count
        learner, conditions = self.model.replace(**shared), len(self.within)

        def episode(trials: Trials, condition: ArrayLike) -> Array:
            here = jnp.arange(conditions) == condition
            if self.alternating:
                own = Switching.of(learner, varying, conditions)
            else:
                own = learner.replace(**{name: jnp.sum(here * values) for name, values in varying.items()})
            return jnp.sum(run_trials(own, trials, self.sizes, score))

        if len(subject.condition) == 1:
            return episode(*jax.tree.map(lambda x: x[0], (subject.trials, subject.condition)))
        return jnp.sum(jax.vmap(episode)(subject.trials, subject.condition))
