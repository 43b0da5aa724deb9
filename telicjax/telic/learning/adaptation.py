"""Plain gradients from rollouts: a policy that moves into a telic state, or a proposal that finds a rare one.

Both raise the probability of the episodes that the projection favors. While no weighting of the samples meets
the state, they favor those that came nearest, as the cross-entropy method does.
"""

import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from telicjax.core.checks import as_float, as_setting, require_count, require_key
from telicjax.core.information import relative_entropy
from telicjax.core.logspace import log_normalize, normalize, safe_divide, safe_log, weighted
from telicjax.core.random import threefry_key
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, verdict
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.training import Assessment, Optimizer, train
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.rollouts import World
from telicjax.policies.scores import log_probability
from telicjax.telic.experiences.base import precision_of
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.telic.experiences.sampled import (
    Features,
    SampledExperiences,
    of_episodes,
)
from telicjax.telic.learning.evidence import Evidence, examine, margin_penalty
from telicjax.telic.learning.gradient import NEAR, LearnedPolicy
from telicjax.telic.learning.setting import Progress, Setting
from telicjax.telic.projection.project import Projection, project
from telicjax.telic.state import TelicState
from telicjax.telic.temporal.automaton import Automaton
from telicjax.worlds.rollouts import Rollouts

_ELITE_SHARE = 0.1
_ROUNDING = 1e-4
_GRACE = 8
# A proposal that fails every other batch passes this many in a row once in a thousand runs.
_REPEATS = 10


class AdaptedProposal(AbstractResult):
    """A proposal for `SampledExperiences`. It has converged if fresh batches drawn with it can be projected.

    `residual` is the standard error of one such projection.

    Attributes:
        proposal: the last proposal.
        effective_samples: those of each batch, before each update and after the last.

    Examples:
        >>> env, policy = tx.GridWorld.from_text("S..").environment, tx.TabularPolicy.uniform(3, 4)
        >>> task = env, tx.reach(2), 2, tx.TelicState(0.5), optax.adam(0.3)
        >>> counts = tx.adapt_proposal(policy, *task, key=jax.random.key(0), steps=20).effective_samples
        >>> print(counts[-1] > 2 * counts[0])
        True
    """

    proposal: PyTree
    effective_samples: Float[Array, " steps+1"]
    _advice: ClassVar = {Status.TOO_FEW_SAMPLES: "Raise steps or n_samples, or give progress."}


def descend_gradient(
    policy: PyTree,
    task: tuple,
    optimizer: optax.GradientTransformation,
    steps: int,
    tolerance: ArrayLike | None,
    key: PRNGKeyArray,
) -> LearnedPolicy:
    """The `"gradient"` method of `learn_from_rollouts`, whose `distances` are NaN for too few samples."""
    policy, last, history, evidence, taken = _train(None, policy, task, optimizer, steps, tolerance, key)
    status = jnp.where(last.status == Status.CONVERGED, Status.STEP_LIMIT, last.status)
    status = jnp.where(evidence.shown, Status.CONVERGED, status).astype(jnp.int32)
    return LearnedPolicy(status, evidence.bound, taken, policy, history.distance)


def adapt_proposal(
    policy: PyTree,
    env: World,
    features: Features,
    horizon: int,
    state: TelicState,
    optimizer: optax.GradientTransformation,
    *,
    key: PRNGKeyArray,
    steps: int,
    n_samples: int = 512,
    progress: Progress | None = None,
    proposal: PyTree = None,
) -> AdaptedProposal:
    """Train a proposal toward the episodes that the policy's projection favors, leaving the policy as it is.

    The arguments are those of `learn_from_rollouts` with `method="gradient"`. The proposal starts as
    `proposal`, or else as the policy, and may have a memory that the policy lacks. It cannot change
    the environment's probabilities.

    Examples:
        >>> env, policy = tx.GridWorld.from_text("S..").environment, tx.TabularPolicy.uniform(3, 4)
        >>> task = env, tx.reach(2), 2, tx.TelicState(0.5), optax.adam(0.3)
        >>> adapted = tx.adapt_proposal(policy, *task, key=jax.random.key(0), steps=20)
        >>> print(adapted.converged, adapted.proposal.probs[0].argmax())  # it heads east
        True 1
    """
    task, start = (
        (env, features, horizon, state, n_samples, progress),
        policy if proposal is None else proposal,
    )
    proposal, last, history, _, taken = _train(policy, start, task, optimizer, steps, None, key)
    return AdaptedProposal(last.status, last.error, taken, proposal, history.effective)


class _Task(NamedTuple):
    env: World
    features: Callable[[Rollouts], Array]
    horizon: int
    state: TelicState
    n_samples: int
    progress: Progress | None
    stages: Callable[[Rollouts], Array] | None


class _Batch(NamedTuple):
    status: Array
    distance: Array
    error: Array
    effective: Array


def _train(
    policy: PyTree,
    given: PyTree,
    task: tuple,
    optimizer: optax.GradientTransformation,
    steps: int,
    tolerance: ArrayLike | None,
    key: Array,
) -> tuple[PyTree, _Batch, _Batch, Evidence, Array]:
    """Train `given` as the proposal for the policy, or as the policy itself if that is `None`."""
    env, features, horizon, state, n_samples, progress = task
    setting = Setting.of(policy, given, env, features, horizon, n_samples, progress)
    stages = None if setting.automaton is None else eqx.Partial(Automaton.progress, setting.automaton)
    stages = of_episodes("features", stages, setting.stage, setting.actor, setting.horizon)
    task = _Task(
        setting.world, setting.features, setting.horizon, state, setting.n_samples, setting.progress, stages
    )
    parameters, actor = setting.parameters, None if policy is None else setting.actor
    within = None if tolerance is None else as_setting(tolerance)
    settings = Optimizer(optimizer, parameters), require_count("steps", steps, 0), within, require_key(key)
    parameters, *outcome = _descend(actor, parameters, setting.build, task, *settings)
    return setting.trained(parameters), *outcome  # pyright: ignore[reportReturnType]


@jit
def _descend(
    policy: PyTree,
    first: PyTree,
    build: Callable[[PyTree], AbstractPolicy],
    task: _Task,
    optimizer: Optimizer,
    steps: int,
    tolerance: Array | None,
    key: Array,
) -> tuple[PyTree, _Batch, _Batch, Evidence, Array]:
    key = threefry_key(key)

    def assess(parameters: PyTree, carried: tuple, trip: Array) -> Assessment[tuple]:
        evidence, grace = carried
        learner, step = build(parameters), jnp.minimum(trip, steps)
        actors: PyTree = {"policy": learner} if policy is None else {"policy": policy, "proposal": learner}

        def draw(key: Array) -> SampledExperiences:
            return SampledExperiences(
                env=task.env,
                features=task.features,
                horizon=task.horizon,
                key=key,
                n_samples=task.n_samples,
                **actors,
            )

        def log_probs(parameters: PyTree) -> Array:
            return log_probability(build(parameters), task.env, sampled.rollouts)

        sampled = draw(jax.random.fold_in(key, trip))
        result = project(sampled, task.state)
        distance = result.distance
        if policy is None:
            seen = jnp.where(result.effective_samples > 0, result.last_distance, jnp.nan)
            fresh = jax.random.fold_in(key, ~trip)
            evidence = examine(
                evidence, sampled, seen, draw, task.state, tolerance, step=step, steps=steps, key=fresh
            )
            distance, again = jnp.where(evidence.shown, evidence.distance, distance), False
        else:
            again = result.converged & (result.effective_samples < 4 * sampled.min_effective)
        batch = _Batch(result.status, distance, result.standard_error, result.effective_samples)
        running = (step < steps) & ~evidence.shown & (result.status != Status.INVALID_INPUT)

        # Just after a batch near the state, one that cannot meet it has only missed some rare outcome.
        met = result.effective_samples > 0
        grace = jnp.where(met, _GRACE * (result.last_distance <= NEAR), jnp.maximum(grace - 1, 0))
        loss, now = _loss(sampled, result, task), log_probs(parameters)

        def searched(parameters: PyTree) -> Array:
            return loss(jnp.where(now > -jnp.inf, log_probs(parameters) - now, 0))

        value, slopes = jax.value_and_grad(loss)(jnp.zeros_like(now))
        # Through the slopes, only an optimizer that searches needs the episodes' probabilities themselves.
        gradient = jax.grad(lambda p: jnp.sum(weighted(slopes, log_probs(p))))(parameters)
        status = verdict(~(running | again))
        carried = evidence, grace.astype(jnp.int32)
        return Assessment(value, gradient, searched, status, batch, carried, running & (met | (grace == 0)))

    zero = jnp.zeros((), precision_of(first))
    start, blank = (
        (Evidence.none(task.state, zero.dtype), jnp.int32(0)),
        _Batch(jnp.int32(0), zero, zero, zero),
    )
    parameters, (evidence, _), history, _, trips = train(
        assess, first, optimizer, start, blank, length=steps + 1, extra=_REPEATS - 1, stochastic=True
    )
    last = jax.tree.map(lambda past: past[-1], history)
    return parameters, last, history, evidence, jnp.minimum(trips - 1, steps)


def _loss(sampled: SampledExperiences, result: Projection, task: _Task) -> Callable[[Array], Array]:
    """The learner's divergence from the favored episodes, given the change in their log-probabilities."""
    samples, shift = sampled.samples, _shift(sampled, result, task)
    size, seen = len(shift), result.effective_samples > 0
    if sampled.groups == 1:
        own, favored = samples.probs, shift + samples.probs
        value = result.last_distance
    else:
        # The proposal's own episodes have a mean score of 0, and so serve as the baseline.
        favored = normalize(jnp.maximum(shift, 0))
        own = favored.sum() * normalize((jnp.arange(size) >= size // 2).astype(favored.dtype))
        # The policy's weight and the proposal's sum to 2.
        proposed = normalize(jnp.maximum(2 - jnp.exp(sampled.log_weights), jnp.finfo(own.dtype).eps))
        value = relative_entropy(safe_log(favored), jnp.log(proposed))
    # No batch that meets the state is further than this, so first meeting it counts as progress.
    value = jnp.where(seen, value, math.log(size))

    def loss(change: Array) -> Array:
        total = value + jnp.sum(weighted(own, jnp.expm1(change)) - weighted(favored, change))
        if sampled.groups > 1:
            return total
        moved = FiniteExperiences(log_normalize(samples.log_probs + change), samples.features)
        return total + jnp.where(seen, margin_penalty(moved, task.state, samples), 0)

    return loss


def _shift(sampled: SampledExperiences, result: Projection, task: _Task) -> Float[Array, " N"]:
    """How much weight each episode should gain. It is exactly 0 where there is nothing to learn."""
    before = sampled.samples.probs
    scores = _scores(sampled, before, task)
    level = jax.lax.top_k(scores, math.ceil(_ELITE_SHARE * len(scores)))[0][-1]
    elite = jnp.where(jnp.any(scores > level), scores > level, scores >= level)
    if sampled.groups == 1:
        # Among the best that tie the less likely are favored, or early lessons would end all exploring.
        likely = sampled.rollouts.log_probs
        unusual = elite & (likely < jnp.mean(likely, where=elite) - _ROUNDING * jnp.abs(likely))
        elite = jnp.where(jnp.any(scores > level) | elite.all() | ~unusual.any(), elite, unusual)
    nearest = jnp.exp(log_normalize(jnp.where(elite, sampled.log_weights, -jnp.inf)))
    seen = result.effective_samples > 0
    after = jnp.where(seen, result.experiences.samples.probs, nearest)
    return jnp.where(jnp.where(seen, result.last_distance > 0, elite.any() & ~elite.all()), after - before, 0)


def _scores(sampled: SampledExperiences, probs: Array, task: _Task) -> Float[Array, " N"]:
    if task.progress is not None:
        scores = as_float(jax.vmap(task.progress)(sampled.rollouts))
        if scores.size != len(probs):
            raise ValueError(f"progress must give one number per episode, not shape {scores.shape[1:]}")
        return scores.reshape(-1)
    graded = sampled.features if task.stages is None else jax.vmap(task.stages)(sampled.rollouts)
    mean = matmul(probs, sampled.features)
    direction = (mean < task.state.lower).astype(mean.dtype) - (mean > task.state.upper)
    return matmul(graded, safe_divide(direction, jnp.ptp(graded, axis=0)))
