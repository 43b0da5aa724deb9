"""Rounds of training, each twice as long as the last, until fresh episodes show that one has settled."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from telicjax.core.sharding import jit
from telicjax.core.status import RUNNING, Status
from telicjax.numerics.implicit import detach
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import choose, converge, when
from telicjax.relevance.learned.audit import Audit, audit
from telicjax.relevance.learned.result import LearnedInformation
from telicjax.relevance.learned.trade_off import Course, TradeOff
from telicjax.telic.learning.actor_critic.learner import SEGMENT, Learner, Problem, cast_like, start, update

# A shorter round cannot show that the objective has stopped falling.
_LEAST_UPDATES = 100
# In nats. With nothing at stake, as at beta 0, a share would be one of rounding errors.
_LEAST_SCALE = 0.1


class Plan(NamedTuple):
    """The updates in the first round and in all, and how a round is judged.

    Attributes:
        capacity: the length of the curves. It is at least `most`, and apart from it so that runs of different
            lengths compile once.
    """

    first: Int[Array, ""]
    most: Int[Array, ""]
    capacity: int
    episodes: int
    tolerance: Float[Array, ""]


class _Run(NamedTuple):
    """The round under way has `length` updates, and ends with number `end`."""

    learner: Learner[Course]
    means: Float[Array, "capacity 3"]
    length: Int[Array, ""]
    end: Int[Array, ""]
    seen: Audit
    residual: Float[Array, ""]
    status: Int[Array, ""]


@jit
def train(
    problem: Problem[TradeOff], plan: Plan, valid: Array, key: PRNGKeyArray
) -> tuple[LearnedInformation, Bool[Array, " 5"]]:
    """The result, whose policies are only their parameters, and which kinds of fault ended training."""
    problem, (start_key, training_key, testing_key) = detach(problem), jax.random.split(key, 3)

    def trip(run: _Run) -> tuple[_Run, Array, Array]:
        if plan.capacity:
            run = _updated(problem, run, training_key)
        due = (run.status == RUNNING) & (run.learner.updates == run.end)
        run = when(due, lambda run: _judged(problem, plan, run, testing_key), run)
        return run, jnp.zeros(()), run.status

    learner, aim = start(problem, start_key), problem.aim
    means, sums, one = (jnp.full(shape, jnp.nan, learner.dtype) for shape in ((plan.capacity, 3), 4, ()))
    run = _Run(learner, means, plan.first, plan.first, Audit(sums, sums, one, one), one, jnp.int32(RUNNING))
    run, status, *_ = converge(trip, run, max_steps=plan.most + 1, valid=valid, vectorized=True)

    seen, residual = jax.tree.map(
        lambda x: jnp.where(status == Status.INVALID_INPUT, jnp.nan, x), (run.seen, run.residual)
    )
    learner, used = run.learner, jnp.arange(1, plan.capacity + 1, dtype=one.dtype) * (problem.size * SEGMENT)
    policies = problem.policy(learner.parameters), *learner.course.defaults
    curves = matmul(run.means, aim.prices), run.means[:, 2], used
    numbers = *seen.means, *seen.errors, seen.cut, *curves, aim.beta, aim.alpha
    return LearnedInformation(status, residual, learner.updates, *policies, *numbers), learner.course.faults


def _updated(problem: Problem[TradeOff], run: _Run, key: PRNGKeyArray) -> _Run:
    taken = run.learner.updates
    left = (run.end - taken).astype(run.means.dtype) / run.length
    learner, valid = update(problem, run.learner, left, jax.random.fold_in(key, taken))
    # Until every lane has ended an episode, only the short ones have been seen.
    fair = learner.lanes.time.max() < learner.updates * SEGMENT
    means = run.means.at[taken].set(jnp.where(fair, learner.course.estimate.mean, jnp.nan))
    status = jnp.where(valid, RUNNING, Status.INVALID_INPUT).astype(jnp.int32)
    return run._replace(learner=learner, means=means, status=status)


def _judged(problem: Problem[TradeOff], plan: Plan, run: _Run, key: PRNGKeyArray) -> _Run:
    """The run at the end of a round: finished, or ready for the next."""
    learner, aim = run.learner, problem.aim
    actors = problem.actor(learner.parameters), *aim.others(problem, learner.course)
    seen = audit(problem, actors, plan.episodes, jax.random.fold_in(key, run.end))
    scale = jnp.maximum(jnp.abs(aim.prices * seen.means[:3]).sum(), _LEAST_SCALE)
    # Policy and default can each be nearly best for the other while the pair still slides downhill.
    objectives = matmul(run.means, aim.prices)
    tenth = 10 * (jnp.arange(plan.capacity) - run.end + run.length) // jnp.maximum(run.length, 1)
    fall = jnp.nanmean(objectives, where=tenth == 5) - jnp.nanmean(objectives, where=tenth == 9)
    residual = jnp.fmax(seen.gain, fall) / scale
    settled = (run.length >= _LEAST_UPDATES) & (residual <= plan.tolerance) & ~jnp.isnan(fall)
    steady = ~learner.course.estimate.varied[2] & (seen.errors[2] <= 1e-6 * jnp.abs(seen.means[2]))
    blind = steady & (run.end > 0) & (aim.beta > 0)
    failure = jnp.where(blind, Status.TOO_FEW_SAMPLES, Status.STEP_LIMIT)
    status = jnp.where(settled & ~blind, Status.CONVERGED, jnp.where(run.end < plan.most, RUNNING, failure))
    status = jnp.where(jnp.isfinite(seen.means).all(), status, Status.INVALID_INPUT)
    # Defaults that were fitted to a poor policy would hold the next round near it.
    course = choose(status == RUNNING, aim.restarted(learner.course), learner.course)
    onward = 2 * run.length, run.end + 2 * run.length
    return cast_like(_Run(learner._replace(course=course), run.means, *onward, seen, residual, status), run)
