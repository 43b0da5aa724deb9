"""Learning from rollouts alone: a policy that moves into a telic state, or a proposal that finds a rare one.

Both raise the probability of the episodes that the projection favors. While no weighting of the samples meets
the state, they favor those that came nearest, as the cross-entropy method does.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from telicjax.core.checks import as_float, as_setting, require_count
from telicjax.core.linear import matmul
from telicjax.core.logspace import log_normalize, normalize, safe_divide, weighted
from telicjax.core.loop import choose
from telicjax.core.status import AbstractResult, Status, bare
from telicjax.telic.automaton import Automaton
from telicjax.telic.experiences import precision_of
from telicjax.telic.learning import LearnedPolicy
from telicjax.telic.parameters import strongly_typed
from telicjax.telic.projection import Projection, project
from telicjax.telic.rollouts import Rollouts, World, require_sampling
from telicjax.telic.sampled import SampledExperiences, as_features, remembering
from telicjax.telic.scores import log_probability
from telicjax.telic.state import TelicState

_ELITE_SHARE = 0.1
_ROUNDING = 1e-4
Progress = Callable[[Rollouts], Float[ArrayLike, ""]]


class AdaptedProposal(AbstractResult):
    """A proposal for `SampledExperiences`. The status is that of projecting one more batch drawn with it.

    `residual` is that projection's standard error.

    Attributes:
        proposal: the last proposal.
        effective_samples: those of each batch, before each update and after the last.
    """

    proposal: PyTree
    effective_samples: Float[Array, " steps+1"]


def learn_from_rollouts(
    policy: PyTree,
    env: World,
    features: Any,
    horizon: int,
    state: TelicState,
    optimizer: optax.GradientTransformation,
    *,
    key: PRNGKeyArray,
    steps: int,
    n_samples: int = 512,
    progress: Progress | None = None,
    tolerance: ArrayLike = 1e-5,
) -> LearnedPolicy:
    """Descend the sampled telic distance, going on while samples are too few, where `learn_policy` stops.

    The first four arguments are those of `SampledExperiences`. `progress` scores one episode, higher for
    nearer the state, and guides learning until the state is first seen; by default the features do, or the
    stages of a temporal goal. Descent stops once a batch is within `tolerance` nats of the state, so the
    policy is in it only within sampling error. `distances` is NaN where samples were too few. The result has
    no derivative.
    """
    task = _task(env, features, horizon, state, n_samples, progress)
    settings = optimizer, require_count("steps", steps, 0), as_setting(tolerance), key
    policy, last, history, taken = _descend(None, strongly_typed(policy), task, *settings)
    short = (last.status == Status.CONVERGED) & (last.distance > tolerance)
    status = jnp.where(short, Status.STEP_LIMIT, last.status).astype(jnp.int32)
    return LearnedPolicy(status, last.distance, taken, policy, history.distance)


def adapt_proposal(
    policy: PyTree,
    env: World,
    features: Any,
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

    The arguments are those of `learn_from_rollouts`. The proposal starts as `proposal`, or else as the
    policy, and may have a memory that the policy lacks. It cannot change the environment's luck.
    """
    task = _task(env, features, horizon, state, n_samples, progress)
    start = strongly_typed(policy if proposal is None else proposal)
    settings = optimizer, require_count("steps", steps, 0), as_setting(-math.inf), key
    proposal, last, history, taken = _descend(policy, start, task, *settings)
    return AdaptedProposal(last.status, last.error, taken, proposal, history.effective)


class _Task(NamedTuple):
    env: World
    features: Any
    horizon: int
    state: TelicState
    n_samples: int
    progress: Progress | None


class _Batch(NamedTuple):
    status: Array
    distance: Array
    error: Array
    effective: Array


def _task(
    env: World, features: Any, horizon: int, state: TelicState, n_samples: int, progress: Progress | None
) -> _Task:
    horizon, n_samples = require_sampling(env, horizon, n_samples, least=4)
    if progress is not None and not callable(progress):
        raise ValueError("progress must be a function of one episode")
    return _Task(env, as_features(features, env), horizon, state, n_samples, progress)


@eqx.filter_jit
def _descend(
    policy: PyTree, learner: PyTree, task: _Task, optimizer: Any, steps: int, tolerance: Array, key: Array
) -> tuple[PyTree, _Batch, _Batch, Array]:
    """Train the learner as the proposal for the policy, or as the policy itself if that is `None`."""
    parameters, fixed = eqx.partition(learner, eqx.is_inexact_array)

    def update(carry: tuple) -> tuple:
        parameters, memory, history, step, _ = carry
        learner = eqx.combine(parameters, fixed)
        sampled = SampledExperiences(
            learner if policy is None else policy,
            *task[:3],
            key=jax.random.fold_in(key, step),
            n_samples=task.n_samples,
            proposal=None if policy is None else learner,
        )
        result = project(sampled, task.state)
        shift = _shift(sampled, result, task)
        if policy is not None:
            # The proposal's own episodes have a mean score of 0, and so serve as the baseline.
            gains, own = normalize(jnp.maximum(shift, 0)), jnp.arange(task.n_samples) >= task.n_samples // 2
            shift = gains - gains.sum() * normalize(own.astype(gains.dtype))

        def loss(parameters: PyTree) -> Array:
            actor = remembering(eqx.combine(parameters, fixed), task.features)
            return -jnp.sum(weighted(shift, log_probability(actor, task.env, sampled.rollouts)))

        batch = _Batch(
            result.status,
            bare(result.distance, result.status),
            result.standard_error,
            result.effective_samples,
        )
        running = (step < steps) & ~(batch.distance <= tolerance) & (batch.status != Status.INVALID_INPUT)
        changes, new_memory = optimizer.update(jax.grad(loss)(parameters), memory, parameters)
        moved = optax.apply_updates(parameters, changes), new_memory
        parameters, memory = choose(running, moved, (parameters, memory))
        history = jax.tree.map(lambda past, now: past.at[step].set(now.astype(past.dtype)), history, batch)
        return parameters, memory, history, step + running, running

    blank = jnp.zeros(steps + 1, precision_of(parameters))
    history = _Batch(blank.astype(jnp.int32), blank, blank, blank)
    start = (parameters, optimizer.init(parameters), history, jnp.int32(0), jnp.bool_(True))
    parameters, _, history, taken, _ = jax.lax.while_loop(lambda carry: carry[-1], update, start)
    history = jax.tree.map(lambda past: past[jnp.minimum(jnp.arange(steps + 1), taken)], history)
    return eqx.combine(parameters, fixed), jax.tree.map(lambda past: past[-1], history), history, taken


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
    return jnp.where(jnp.where(seen, result.distance > 0, elite.any() & ~elite.all()), after - before, 0)


def _scores(sampled: SampledExperiences, probs: Array, task: _Task) -> Float[Array, " N"]:
    if task.progress is not None:
        scores = as_float(jax.vmap(task.progress)(sampled.rollouts))
        if scores.size != len(probs):
            raise ValueError(f"progress must give one number per episode, not shape {scores.shape[1:]}")
        return scores.reshape(-1)
    graded = (
        jax.vmap(task.features.progress)(sampled.rollouts)
        if isinstance(task.features, Automaton)
        else sampled.features
    )
    mean = matmul(probs, sampled.features)
    direction = (mean < task.state.lower).astype(mean.dtype) - (mean > task.state.upper)
    return matmul(graded, safe_divide(direction, jnp.ptp(graded, axis=0)))
