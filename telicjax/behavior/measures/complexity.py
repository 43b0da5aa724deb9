"""Each subject's policy complexity and reward, beside the most that such complexity could earn."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from telicjax.behavior.learners.likelihood import Trials, task_size
from telicjax.behavior.measures.estimates import Estimator, estimate_information
from telicjax.behavior.measures.segments import segment_sums
from telicjax.core.checks import as_float, is_traced, require_finite, require_shape
from telicjax.core.logspace import normalize
from telicjax.core.memory import require_memory
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status
from telicjax.relevance.one_step import one_step_frontier
from telicjax.worlds.episodes import Episodes

# In nats for the whole range of the action values.
_BETAS = np.concatenate([[0], np.geomspace(0.25, 40, 30), [np.inf]])


class PolicyComplexity(AbstractResult):
    """Means over each subject's blocks in each of `C` conditions; NaN where there are no trials.

    The status is the worst among the frontiers of those blocks.

    Attributes:
        complexity: `I(S;A)`, in nats.
        reward: the mean reward.
        best_reward: the frontier's reward at each block's complexity.
        frontier_complexity, frontier_reward: the frontier, at `B` betas from 0 to infinity.
        n_trials: the answered trials.

    Examples:
        >>> episodes = tx.Episodes([[0, 1, 0, 1]], [[0, 1, 0, 1]], rewards=[[1, 1, 1, 1]])
        >>> tx.policy_complexity(episodes, method="plug_in").reward.tolist()
        [[1.0]]
    """

    complexity: Float[Array, "subjects C"]
    reward: Float[Array, "subjects C"]
    best_reward: Float[Array, "subjects C"]
    frontier_complexity: Float[Array, "subjects C B"]
    frontier_reward: Float[Array, "subjects C B"]
    n_trials: Int[Array, "subjects C"]
    _advice: ClassVar = dict.fromkeys(
        [Status.STEP_LIMIT, Status.NO_PROGRESS], "Use float64 (JAX_ENABLE_X64=1)."
    )

    @property
    def gap(self) -> Float[Array, "subjects C"]:
        """`best_reward - reward`: what was lost beyond the loss that a simple policy must bear."""
        return self.best_reward - self.reward


def policy_complexity(
    episodes: Episodes,
    *,
    action_values: Float[ArrayLike, "*E S A"] | None = None,
    method: Estimator = "jackknife",
    n_states: int | None = None,
    n_actions: int | None = None,
) -> PolicyComplexity:
    """Estimate `I(S;A)` and the frontier in each block, since a state may mean something else in the next.

    Args:
        action_values: the task's expected rewards `Q(s, a)`, for all or for each episode. By default they are
            the block's mean rewards, with an untried action as bad as the block's worst. When rewards are
            random, that puts the frontier too high.
        method: how `estimate_information` corrects for few trials.

    Examples:
        >>> episodes = tx.Episodes([[0, 1, 0, 1]], [[0, 1, 0, 1]], rewards=[[1, 1, 1, 1]])
        >>> round(tx.policy_complexity(episodes, method="plug_in").complexity.item(), 3)  # log 2
        0.693
    """
    sizes = task_size(episodes, n_states, n_actions)
    if action_values is not None:
        action_values = as_float(action_values)
        require_shape("action_values", action_values, sizes, (len(episodes), *sizes))
        require_finite("action_values", action_values)
    shape = (episodes.n_subjects, episodes.count("condition"))
    # Where conditions alternate, an episode has a part in each of them.
    parts = episodes.condition if episodes.condition.ndim == 1 else np.arange(shape[1])[None]
    keys = (episodes.subject, parts, episodes.block)
    xp: Any = jnp if is_traced(keys) else np
    keys = xp.stack(xp.broadcast_arrays(*(xp.asarray(key).reshape(len(key), -1) for key in keys)), -1)
    size = {} if xp is np else {"size": keys.size // 3}
    groups, block = xp.unique(keys.reshape(-1, 3), axis=0, return_inverse=True, **size)
    require_memory("policy complexity", 24 * len(_BETAS) * sizes[0] * sizes[1], len(groups), "blocks")
    steps = Trials.of(episodes), episodes.condition
    return _measure(*steps, action_values, block.reshape(len(episodes), -1), groups, sizes, shape, method)


@jit
def _measure(
    steps: Trials,
    condition: Array,
    given: Array | None,
    block: Array,
    groups: Array,
    sizes: tuple[int, int],
    shape: tuple[int, int],
    method: Estimator,
) -> PolicyComplexity:
    states, actions, rewards, _ = steps
    owner = block if condition.ndim == 1 else jnp.take_along_axis(block, condition, 1)
    pair, tables = (owner * sizes[0] + states) * sizes[1] + actions, (len(groups), *sizes)
    pair, pairs = jnp.where(actions >= 0, pair, 0).ravel(), math.prod(tables)
    # Sums are taken from each block's greatest reward, so that an offset does not use up their digits.
    peaks = jnp.where(actions >= 0, jax.lax.stop_gradient(rewards), -jnp.inf)
    offset = jax.ops.segment_max(peaks.ravel(), jnp.broadcast_to(owner, peaks.shape).ravel(), len(groups))
    offset = jnp.where(offset > -jnp.inf, offset, 0)
    counts = jnp.zeros(pairs, jnp.int32).at[pair].add(actions.ravel() >= 0)
    earned = segment_sums(jnp.where(actions >= 0, rewards - offset[owner], 0).ravel(), pair, pairs)
    counts, earned = counts.reshape(tables).astype(rewards.dtype), earned.reshape(tables)
    trials = counts.sum((1, 2))
    if given is None:
        values = earned / jnp.maximum(counts, 1)
        worst = jnp.min(values, (1, 2), where=counts > 0, initial=jnp.inf, keepdims=True)
        values = jnp.where(counts > 0, values, worst)
    else:
        given = given.astype(rewards.dtype).reshape(-1, 1, *sizes) - offset[block][..., None, None]
        values = segment_sums(given.reshape(-1, *sizes), block.ravel(), len(groups))
        values /= jnp.maximum(jnp.bincount(block.ravel(), length=len(groups)), 1)[:, None, None]

    def frontier(counts: Array, values: Array, complexity: Array, offset: Array) -> tuple:
        # A block without trials gets a task that is solved at once, and no weight.
        values, seen = jnp.where(counts.any(), values, 0), counts.sum(1) + ~counts.any()
        span = jax.lax.stop_gradient(jnp.ptp(values))
        span = jnp.where(span > 0, span, 1)
        curve = one_step_frontier(normalize(seen), values, _BETAS.astype(span.dtype) / span)
        rising, utility = jax.lax.cummax(curve.information), curve.utility + offset
        best = jnp.interp(complexity, rising, curve.utility) + offset
        return (curve.status.max(), curve.residual.max(), curve.steps.max()), (best, rising, utility)

    cell, complexity = (groups[:, 0], groups[:, 1]), estimate_information(counts, method=method)
    report, curves = jax.vmap(frontier)(counts, values, jnp.nan_to_num(complexity), offset)
    reward = earned.sum((1, 2)) / jnp.maximum(trials, 1) + offset
    report = [jnp.zeros(shape, part.dtype).at[cell].max(part) for part in report]
    columns = jnp.column_stack([jnp.ones_like(reward), complexity, reward, *curves])
    columns = jnp.where(trials[:, None] > 0, columns, 0)
    sums = segment_sums(columns, cell[0] * shape[1] + cell[1], math.prod(shape)).reshape(*shape, -1)
    means, total = sums / sums[..., :1], jnp.zeros(shape, jnp.int32).at[cell].add(trials.astype(jnp.int32))
    fields = *report, *(means[..., i] for i in (1, 2, 3)), *jnp.split(means[..., 4:], 2, -1), total
    return PolicyComplexity(*fields)
