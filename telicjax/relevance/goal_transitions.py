"""Goal information transitions: where an agent must fetch goal information, and where it can drop some."""

import math
from typing import ClassVar, Literal, cast, overload

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.checks import as_setting, is_traced, require_count, require_key, require_shape
from telicjax.core.memory import require_memory
from telicjax.core.status import AbstractResult, Status
from telicjax.policies.acting import PolicyLike
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.inputs import require_policy
from telicjax.relevance.sampled.estimates import combined
from telicjax.relevance.sampled.transitions import SampledTransitions, sampled_transitions
from telicjax.relevance.transitions.pooling import MAX_MEAN_LENGTH, estimate_transitions
from telicjax.relevance.transitions.posterior_walk import GROUPS
from telicjax.worlds.simulated_tasks import SimulatedTasks
from telicjax.worlds.tasks import TaskFamily, require_tasks, require_unsampled

_COPIES = 8


class GoalTransitions(AbstractResult):
    """Goal information at each state, in nats, pooled over all decisions made there.

    `E` is the episode so far. A state where no decision is made has 0 throughout. The residual is the largest
    standard error, and steps count the decisions of the sampled episodes.

    Attributes:
        new: `I(G; A | E, s)`, what the action needs beyond what earlier ones used.
        old: `I(G; E | A, s)`, what earlier actions used and this one does not.
        new_error: the standard error of `new`.
        old_error: the standard error of `old`.
        visits: the exact expected number of decisions in the state, per episode.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> policy = tx.relevant_information(tasks, beta=np.inf).policy
        >>> np.round(tx.goal_transitions(policy, tasks, key=jax.random.key(0)).visits.tolist(), 2)
        array([0.17, 0.67, 0.17])
    """

    new: Float[Array, " S"]
    old: Float[Array, " S"]
    new_error: Float[Array, " S"]
    old_error: Float[Array, " S"]
    visits: Float[Array, " S"]
    _advice: ClassVar[dict[Status, str]] = {
        Status.STEP_LIMIT: "Ask for fewer episodes, or shorten them with a lower discount.",
        Status.NO_PROGRESS: "The visits could not be solved for. Use float64, or a lower discount.",
        Status.INFEASIBLE: "Under this policy episodes hardly ever end. Set a discount below 1.",
    }

    def _shown(self) -> dict[str, object]:
        peaks = {"largest new": self.new.max(-1), "in state": self.new.argmax(-1)}
        return {**peaks, "largest old": self.old.max(-1), **super()._shown()}


@overload
def goal_transitions(
    policy: TabularPolicy, tasks: TaskFamily, *, key: PRNGKeyArray, episodes: ArrayLike | None = ...
) -> GoalTransitions: ...
@overload
def goal_transitions(
    policy: PolicyLike,
    tasks: SimulatedTasks,
    *,
    key: PRNGKeyArray,
    episodes: int | None = ...,
    states: PyTree = ...,
    radius: ArrayLike | None = ...,
) -> SampledTransitions: ...
def goal_transitions(
    policy: PolicyLike,
    tasks: TaskFamily | SimulatedTasks,
    *,
    key: PRNGKeyArray,
    episodes: ArrayLike | None = None,
    states: PyTree = None,
    radius: ArrayLike | None = None,
) -> GoalTransitions | SampledTransitions:
    """Estimate new information `I(G; A | E, s)` (van Dijk and Polani, Eq. A.2) and old, `I(G; E | A, s)`.

    `E` is the episode so far, and episodes start from `p(g, s)`.

    A discount acts as a chance `1 - γ` of stopping after each step. By default there are enough episodes for
    500 decisions a state, and 300,000 in all; memory does not depend on their number or length. A policy that
    does not end raises an error, or gives `Status.INFEASIBLE` when traced. Being sampled, the estimates have
    no derivative, and asking for one gives NaN.

    With `SimulatedTasks`, the policy is any that observes `(goal, observation)`, and the default is 400
    decisions for each of `states`. These are the simulator's, along a first axis; by default all, if they are
    numbered and at most 1,024, and otherwise up to 256 that are spread over where the policy goes. A decision
    counts for the one whose observation has the same integers and the nearest floats, within any `radius`.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> policy = tx.relevant_information(tasks, beta=np.inf).policy
        >>> round(float(tx.goal_transitions(policy, tasks, key=jax.random.key(0)).new[1]), 2)  # ln 2 / 2
        0.35
    """
    if isinstance(tasks, SimulatedTasks):
        return sampled_transitions(
            policy, tasks, key, episodes, states, math.inf if radius is None else radius
        )
    require_unsampled(states=states, radius=radius)
    require_policy("policy", policy := cast(TabularPolicy, policy), tasks)
    require_key(key)
    if episodes is not None and not is_traced(episodes):
        require_count("episodes", episodes, GROUPS)
    each = _COPIES * tasks.environment.legal.size * tasks.rewards.dtype.itemsize
    require_memory("goal_transitions", each, tasks.n_goals, "goals")
    count = as_setting(0 if episodes is None else episodes, jnp.int32)
    result = GoalTransitions(*estimate_transitions(policy, tasks, key, count))
    if not is_traced(result) and result.status == Status.INFEASIBLE:
        raise ValueError(
            f"under this policy episodes last over {MAX_MEAN_LENGTH:,.0f} steps on average, or never end; "
            "set a discount below 1"
        )
    return result


def subgoals(
    transitions: GoalTransitions | SampledTransitions,
    tasks: TaskFamily | SimulatedTasks,
    count: int,
    *,
    by: Literal["new", "old", "both"] = "new",
) -> Int[Array, " count"]:
    """The `count` states where the information peaks, highest first.

    A peak is a state at least as high as every state that it leads to. If there are too few, the highest
    other states follow. `by="both"` ranks the sum of new and old information.

    For `SimulatedTasks` they are indices into `transitions.states`. Each value is first lowered by its
    standard error, so that a state which was seldom seen does not win by chance.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> policy = tx.relevant_information(tasks, beta=np.inf).policy
        >>> tx.subgoals(tx.goal_transitions(policy, tasks, key=jax.random.key(0)), tasks, 1).tolist()
        [1]
    """
    if by not in ("new", "old", "both"):
        raise ValueError(f'by must be "new", "old" or "both", not {by!r}')
    names = ("new", "old") if by == "both" else (by,)
    score = jnp.sum(jnp.stack([getattr(transitions, name) for name in names]), 0)
    if isinstance(transitions, SampledTransitions):
        require_shape("transitions.new", score, ("K",))
        score = jnp.maximum(score - combined(*(getattr(transitions, f"{name}_error") for name in names)), 0)
        around = jnp.where(transitions.links, score[None], 0).max(1)
    else:
        require_tasks(tasks)
        environment = cast(TaskFamily, tasks).environment
        require_shape("transitions.new", score, (environment.n_states,))
        around = jnp.where(environment.probs > 0, score[environment.successors], 0).max((1, 2))
    if require_count("count", count) > len(score):
        raise ValueError(f"count must be at most the {len(score)} states, not {count}")
    return jnp.lexsort((-score, (score < around) | (score == 0)))[:count]
