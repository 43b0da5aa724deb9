"""Updates, with a test on fresh episodes whenever training's own say that the policy may be in the state."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from telicjax.core.random import threefry_key
from telicjax.core.sharding import jit
from telicjax.core.status import RUNNING, Status, verdict
from telicjax.numerics.loop import converge, when
from telicjax.policies.scores import replay
from telicjax.telic.experiences.sampled import SampledExperiences
from telicjax.telic.learning.actor_critic.bounds import Bounds, Pursuit
from telicjax.telic.learning.actor_critic.estimate import shortfall
from telicjax.telic.learning.actor_critic.learner import SEGMENT, Learner, Problem, cast_like, start, update
from telicjax.telic.learning.evidence import RESOLUTION, Evidence, examine
from telicjax.telic.projection.project import telic_distance
from telicjax.telic.state import TelicState
from telicjax.worlds.environment import Environment
from telicjax.worlds.rollouts import Rollouts

# A test draws batches of about this many steps, but of no fewer or more episodes than these.
_BATCH_STEPS, _BATCH_SIZES = 2**17, (64, 1024)
# After a test that fails, training goes on for this share of its length so far, and at least so many updates.
_PAUSE, _LEAST_PAUSE = 0.1, 4


class Checkpoint(NamedTuple):
    """All that training needs in order to go on: a tree of arrays.

    Attributes:
        evidence: what the tests have found, so that later ones share their error rate.
        state: the bounds that they were of.
        due: the first update after which there may be another test.
        test_steps: the environment steps that they have used.
    """

    learner: Learner[Pursuit]
    evidence: Evidence
    state: TelicState
    due: Int[Array, ""]
    test_steps: Float[Array, ""]


class Judge(NamedTuple):
    """The features as `SampledExperiences` takes them, and how a policy is judged; with 0 episodes, never."""

    features: Callable[[Rollouts], Array]
    episodes: int
    tolerance: Array | None


class Sample(NamedTuple):
    """What the last batch of fresh episodes showed, and after how many of the run's updates."""

    taken: Int[Array, ""]
    moments: Float[Array, " K"]
    divergence: Float[Array, ""]
    divergence_error: Float[Array, ""]


class Run(NamedTuple):
    """One call's training, of which `taken` updates have been made."""

    checkpoint: Checkpoint
    sample: Sample
    means: Float[Array, "steps K"]
    distances: Float[Array, " steps+1"]
    taken: Int[Array, ""]
    status: Int[Array, ""]


@jit
def prepare(problem: Problem[Bounds], checkpoint: Checkpoint | None, steps: int, key: PRNGKeyArray) -> Run:
    """A run of up to `steps` updates, from the start or from a checkpoint."""
    learner = start(problem, jax.random.fold_in(threefry_key(key), 0))
    dtype, state = learner.dtype, problem.aim.state
    new = Checkpoint(learner, Evidence.none(state, dtype), state, jnp.int32(0), jnp.zeros((), dtype))
    if checkpoint is not None:
        if list(map(jnp.shape, jax.tree.leaves(checkpoint))) != list(map(jnp.shape, jax.tree.leaves(new))):
            raise ValueError(
                "resume is from a run with another policy, task, optimizer, n_samples or nearest"
            )
        old = cast_like(jax.tree.unflatten(jax.tree.structure(new), jax.tree.leaves(checkpoint)), new)
        same = jnp.stack([old.state.lower == state.lower, old.state.upper == state.upper])
        evidence = new.evidence._replace(
            tests=old.evidence.tests, worst=jnp.where(same, old.evidence.worst, jnp.inf)
        )
        new = old._replace(evidence=evidence, state=state)
    valid = state.valid() & (problem.env.valid() if isinstance(problem.env, Environment) else True)
    features = len(state.lower)
    unknown = (jnp.full(shape, jnp.nan, dtype) for shape in (features, (), (), (steps, features), steps + 1))
    sample = Sample(jnp.int32(-1), next(unknown), next(unknown), next(unknown))
    status = jnp.where(valid, RUNNING, Status.INVALID_INPUT).astype(jnp.int32)
    return Run(new, sample, next(unknown), next(unknown), jnp.int32(0), status)


@jit
def advance(problem: Problem[Bounds], judge: Judge, run: Run, updates: ArrayLike, key: PRNGKeyArray) -> Run:
    """The run after this many more updates, or at its end."""
    steps, key = len(run.means), threefry_key(key)
    training_key, testing_key = jax.random.fold_in(key, 1), jax.random.fold_in(key, 2)

    def trip(run: Run) -> tuple[Run, Array, Array]:
        learner, valid = run.checkpoint.learner, jnp.bool_(True)
        if steps:
            left = 1 - run.taken.astype(learner.dtype) / steps
            learner, valid = update(problem, learner, left, jax.random.fold_in(training_key, learner.updates))
            means = run.means.at[run.taken].set(
                jnp.where(learner.course.estimate.weight > 0, learner.course.estimate.mean, jnp.nan)
            )
            run = run._replace(
                checkpoint=run.checkpoint._replace(learner=learner), means=means, taken=run.taken + 1
            )
        last = run.taken == steps
        if judge.episodes:
            due = (learner.updates >= run.checkpoint.due) & _promising(problem, judge, learner)
            run = when(valid & (last | due), lambda run: _tested(problem, judge, run, testing_key), run)
        status = jnp.where(last, Status.STEP_LIMIT, RUNNING)
        status = jnp.where(run.checkpoint.evidence.shown, Status.CONVERGED, status)
        status = jnp.where(valid, status, Status.INVALID_INPUT).astype(jnp.int32)
        return run._replace(status=status), jnp.zeros(()), verdict(status != RUNNING)

    return converge(trip, run, max_steps=updates, valid=run.status == RUNNING, vectorized=True).state


def _promising(problem: Problem[Bounds], judge: Judge, learner: Learner[Pursuit]) -> Array:
    """The nearest policy is not the first one inside, so that is tested only at the end."""
    estimate, allowed = learner.course.estimate, RESOLUTION if judge.tolerance is None else judge.tolerance
    gap = shortfall(estimate.mean, problem.aim.state.lower, problem.aim.state.upper)
    return (
        (not problem.aim.nearest) & (estimate.weight > 0) & jnp.all(gap**2 <= 2 * allowed * estimate.variance)
    )


def _tested(problem: Problem[Bounds], judge: Judge, run: Run, key: PRNGKeyArray) -> Run:
    (learner, evidence, state, _, used), horizon = run.checkpoint, problem.horizon
    policy = problem.build(problem.policy(learner.parameters))
    size = min(max(_BATCH_STEPS // horizon, _BATCH_SIZES[0]), _BATCH_SIZES[1], judge.episodes)

    def draw(key: PRNGKeyArray) -> SampledExperiences:
        return SampledExperiences(policy, problem.env, judge.features, horizon, key=key, n_samples=size)

    # A resumed run may test the same policy again, and must not see the same episodes.
    first, rest = jax.random.split(
        jax.random.fold_in(jax.random.fold_in(key, learner.updates), evidence.tests)
    )
    batch = draw(first)
    # Testing's effort is in proportion to training's, here counted in its own batches.
    worth = problem.size * SEGMENT / (size * horizon)
    step = (learner.updates * worth).astype(jnp.int32)
    evidence = examine(
        evidence._replace(due=step, steps=0 * evidence.steps),
        batch,
        telic_distance(batch.samples, state),
        draw,
        state,
        judge.tolerance,
        step=step,
        steps=int(len(run.means) * worth),
        key=rest,
        episodes=judge.episodes,
        on_edge=problem.aim.nearest,
    )
    policies = [policy, problem.build(problem.first)]
    costs = replay(lambda _, ours, theirs: ours.divergence(theirs), policies, batch.env, batch.rollouts)
    sample = Sample(run.taken, batch.features.mean(0), costs.mean(), costs.std(ddof=1) / size**0.5)
    due = learner.updates + jnp.maximum(_PAUSE * learner.updates, _LEAST_PAUSE)
    checkpoint = Checkpoint(learner, evidence, state, due, used + batch.rollouts.mask.sum() + evidence.steps)
    distances = run.distances.at[run.taken].set(evidence.distance)
    return cast_like(run._replace(checkpoint=checkpoint, sample=sample, distances=distances), run)
