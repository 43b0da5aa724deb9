"""What a run of the actor-critic returns."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from telicjax.core.printing import describe
from telicjax.core.sharding import jit
from telicjax.core.status import RUNNING, Status
from telicjax.telic.learning.actor_critic.estimate import shortfall
from telicjax.telic.learning.actor_critic.learner import SEGMENT, Problem
from telicjax.telic.learning.actor_critic.loop import Checkpoint, Run
from telicjax.telic.learning.gradient import LearnedPolicy

# A run has stalled if it is at least this long, and its last quarter closed less than this share of the gap.
_LEAST_UPDATES, _LEAST_GAIN = 40, 0.02


class TrainedPolicy(LearnedPolicy):
    """A `LearnedPolicy` from the actor-critic, whose `distances` are NaN except where it was tested.

    Its status is `NO_PROGRESS` if the means have stopped nearing their bounds, and `TOO_FEW_SAMPLES` if a
    feature that is short of its bound has been the same in every episode. Once training has stopped, the last
    point of each curve repeats.

    Attributes:
        means: after each update, the features' means over recent training episodes; NaN until one ends.
        env_steps: after each update, the environment steps that training has used, those before a resume too.
        test_steps: those that testing has used besides.
        moments: the features' means in a batch of fresh episodes, or if the policy is untested in training's.
        shortfall: how much each of those must rise, or if negative fall, to be within its bounds.
        divergence: `KL(P_policy || P_start)` in nats, from that batch; NaN if it is untested.
        divergence_error: its standard error.
        checkpoint: for `resume`: a tree of arrays with the critic, the optimizers and unfinished episodes.

    Examples:
        >>> env, policy = tx.GridWorld.from_text("S..").environment, tx.TabularPolicy.uniform(3, 4)
        >>> task = env, tx.reach(2), 2, tx.TelicState(0.5)
        >>> learned = tx.learn_from_rollouts(policy, *task, key=jax.random.key(0), steps=50)
        >>> print(learned.env_steps[:2], learned.shortfall)
        [ 512. 1024.] [0.]
    """

    means: Float[Array, "steps K"]
    env_steps: Float[Array, " steps"]
    test_steps: Float[Array, ""]
    moments: Float[Array, " K"]
    shortfall: Float[Array, " K"]
    divergence: Float[Array, ""]
    divergence_error: Float[Array, ""]
    checkpoint: Checkpoint
    _advice: ClassVar = {
        Status.STEP_LIMIT: "Raise steps, or go on with resume; means shows how learning went.",
        Status.NO_PROGRESS: "The means have stopped nearing the bounds, which may be out of reach. "
        "The policy is as near as training came. Loosen them, or try a larger policy or n_samples.",
        Status.TOO_FEW_SAMPLES: "A feature was the same in every episode. Raise steps, or give progress.",
        Status.INVALID_INPUT: "The policy, environment or features gave NaN or an infinite value, an "
        "observation is outside the policy's inputs, or a traced bound is invalid.",
    }

    def _lines(self) -> list[str]:
        lines = super()._lines()
        if not np.any(self.converged):
            lines[1:1] = describe({"shortfall": self.shortfall}, np.array(True))
        return lines


@jit
def report(problem: Problem, run: Run) -> TrainedPolicy:
    """The result so far, whose policy is only the parameters."""
    (learner, evidence, state, _, test_steps), steps = run.checkpoint, len(run.means)
    estimate = learner.course.estimate
    places = jnp.minimum(jnp.arange(steps + 1), run.taken)
    means, updates = run.means[jnp.maximum(places[1:] - 1, 0)], learner.updates - run.taken + places[1:]
    status = jnp.where(run.status == RUNNING, Status.STEP_LIMIT, run.status)

    gaps, quarter = (
        jnp.abs(shortfall(means, state.lower[None], state.upper[None])),
        4 * jnp.arange(steps) // max(steps, 1),
    )
    before, after = (jnp.mean(gaps, 0, where=(quarter == i)[:, None]) for i in (2, 3))
    # A gap that is within the noise of a few hundred episodes is no sign of a limit.
    wide = after > 0.1 * jnp.sqrt(estimate.variance)
    stalled = (steps >= _LEAST_UPDATES) & wide.any() & jnp.all(~wide | (after >= (1 - _LEAST_GAIN) * before))
    short = shortfall(estimate.mean, state.lower, state.upper) != 0
    unseen = (estimate.weight > 0) & jnp.any(short & ~estimate.varied)
    failure = jnp.where(unseen, Status.TOO_FEW_SAMPLES, jnp.where(stalled, Status.NO_PROGRESS, status))
    status = jnp.where(run.status == Status.STEP_LIMIT, failure, status).astype(jnp.int32)

    # A test speaks only of the policy that it saw.
    sample, tested = run.sample, run.sample.taken == run.taken
    bound, *divergence = (
        jnp.where(tested, x, jnp.nan) for x in (evidence.bound, sample.divergence, sample.divergence_error)
    )
    moments = jnp.where(tested, sample.moments, jnp.where(estimate.weight > 0, estimate.mean, jnp.nan))
    return TrainedPolicy(
        status,
        bound,
        run.taken,
        problem.policy(learner.parameters),
        run.distances[places],
        means,
        updates.astype(means.dtype) * (problem.size * SEGMENT),
        test_steps,
        moments,
        shortfall(moments, state.lower, state.upper),
        *divergence,
        checkpoint=run.checkpoint,
    )
