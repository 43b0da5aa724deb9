"""Clusters of goals for which a policy acts alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from telicjax.bottleneck.clusters import ULPS, EfficiencyCurve, GoalClusters, SampledClusters
from telicjax.bottleneck.sampled import require_room, sample_table
from telicjax.bottleneck.solver.annealing import solve_soft
from telicjax.bottleneck.solver.derivatives import read
from telicjax.bottleneck.solver.hard import find_partition
from telicjax.bottleneck.solver.source import Source, as_joint, floored, information
from telicjax.core.checks import (
    Valid,
    is_traced,
    require,
    require_count,
    require_key,
    require_shape,
    require_within,
)
from telicjax.core.sharding import auto_sharded, jit
from telicjax.numerics.implicit import OnFailure, detach
from telicjax.numerics.settings import Settings
from telicjax.policies.acting import PolicyLike
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.inputs import require_policy
from telicjax.relevance.sampled.setting import DRAWN_GOALS
from telicjax.worlds.simulated_tasks import SimulatedTasks
from telicjax.worlds.tasks import TaskFamily, require_tasks, require_unsampled


def cluster_goals(
    policy: PolicyLike,
    tasks: TaskFamily | SimulatedTasks,
    n_clusters: int,
    *,
    key: PRNGKeyArray,
    synergy: bool = False,
    beta: ArrayLike = math.inf,
    restarts: int = 48,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 20_000,
    on_failure: OnFailure = "nan",
    n_samples: int | None = None,
) -> GoalClusters | SampledClusters:
    """Group the goals so that the group and the state predict the action: minimize `I(G;C) - beta I(C;A|S)`.

    This is van Dijk and Polani, Eq. 5, and with `synergy` their Eq. 6. Differentiable in the policy, the
    tasks' weights and `beta`.

    Args:
        policy: `[G, S, A]`, usually `relevant_information(tasks, beta=inf).policy`. For `SimulatedTasks`, any
            that observes `(goal, observation)`.
        tasks: gives `p(g, s)`. `SimulatedTasks` give `SampledClusters`, with a standard error.
        n_clusters: from 1 to the number of goals.
        key: seeds the search.
        synergy: maximize `I(S;A|C)` instead, the state information that knowing the cluster unlocks.
        beta: infinity gives hard clusters, and a finite value soft ones.
        restarts: random partitions to try.
        tolerance: on the residual of soft clusters, as in `information_bottleneck`.
        max_steps: the most updates from any one start.
        on_failure: the derivative of an unsolved lane, "nan" or "zero".
        n_samples: for `SimulatedTasks`, the most distinct states that the search sees; by default 512.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment)
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3] * 3, [3] * 3, [1] * 3]])  # west, west, east
        >>> tx.cluster_goals(policy, tasks, 2, key=jax.random.key(0)).labels.tolist()
        [0, 0, 1]
    """
    require_shape("beta", beta, ())
    valid = require_within("beta", beta, 0, math.inf)
    job = _prepare(policy, tasks, "n_clusters", [n_clusters], key, restarts, bool(synergy), n_samples)
    settings = Settings.of(tolerance, max_steps, on_failure, valid=valid & job.valid)
    if not is_traced(beta) and beta == math.inf:
        size = np.asarray(n_clusters, np.int32)
        return job.finish(GoalClusters(*_hard_clusters(job.goals, size, job.search, settings)))
    beta = jnp.asarray(beta, jnp.result_type(*job.goals[:2], jnp.float32))
    return job.finish(_soft_clusters(job.goals, beta, job.search, settings))


def efficiency_curve(
    policy: PolicyLike,
    tasks: TaskFamily | SimulatedTasks,
    sizes: Sequence[int] | None = None,
    *,
    key: PRNGKeyArray,
    synergy: bool = False,
    restarts: int = 96,
    max_steps: ArrayLike = 20_000,
    on_failure: OnFailure = "nan",
    n_samples: int | None = None,
) -> EfficiencyCurve | SampledClusters:
    """Hard `cluster_goals` for each of `sizes`, with the efficiency `I(G;C) / log |C|` of each.

    `.natural` chooses among them (van Dijk and Polani, Section 6). `sizes` share one compilation, and default
    to 2 to 10, or to as many of those as there are goals. Partitions that are nearly as relevant as the best
    can differ in efficiency, so the search is twice as wide by default.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment)
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3] * 3, [3] * 3, [1] * 3]])  # west, west, east
        >>> np.round(tx.efficiency_curve(policy, tasks, key=jax.random.key(0)).efficiency.tolist(), 2)
        array([0.92, 0.58])
    """
    goals = _count_goals(tasks)
    sizes = range(min(2, goals), min(10, goals) + 1) if sizes is None else sizes
    require_shape("sizes", sizes, ("K",))
    job = _prepare(policy, tasks, "sizes", sizes, key, restarts, bool(synergy), n_samples)
    settings = Settings.of(None, max_steps, on_failure, valid=job.valid)
    found = _hard_clusters(job.goals, np.asarray(sizes, np.int32), job.search, settings)
    return job.finish(EfficiencyCurve(*found))


_Goals = tuple[Float[Array, "G S A"], Float[Array, "G S"], Bool[Array, "S A"], bool]
"""The policy's logits, `p(g, s)`, the legal actions, and whether relevance is synergy."""
_Search = tuple[int, PRNGKeyArray, int]
"""The most clusters, the key and the number of restarts."""


class _Job(NamedTuple):
    """A table to cluster, and the way from its clusters to those of the tasks."""

    goals: _Goals
    search: _Search
    valid: Valid
    finish: Callable[[GoalClusters], Any]


def _count_goals(tasks: TaskFamily | SimulatedTasks) -> int:
    if not isinstance(tasks, SimulatedTasks):
        require_tasks(tasks)
    return tasks.n_goals or DRAWN_GOALS


def _prepare(
    policy: PolicyLike,
    tasks: TaskFamily | SimulatedTasks,
    name: str,
    sizes: Sequence[int],
    key: PRNGKeyArray,
    restarts: int,
    synergy: bool,
    n_samples: int | None,
) -> _Job:
    goals = _count_goals(tasks)
    if not len(sizes) or max(require_count(name, size) for size in sizes) > goals:
        raise ValueError(f"{name} must be from 1 to the number of goals, {goals}")
    search = int(max(sizes)), require_key(key), require_count("restarts", restarts)
    if isinstance(tasks, SimulatedTasks):
        table, valid, finish = sample_table(policy, tasks, n_samples, synergy, jax.random.fold_in(key, 1))
        return _Job((*table, synergy), search, valid, finish)
    require_unsampled(n_samples=n_samples)
    require_policy("policy", policy := cast(TabularPolicy, policy), tasks)
    legal = tasks.environment.legal
    require_shape("policy", policy.logits, (goals, *legal.shape))
    require_room(goals, *legal.shape, dtype=policy.logits.dtype)
    message = "policy holds NaN or +inf, or has a state in which it takes no legal action"
    valid = require(lambda _, acts: acts, _acts(policy.logits, legal), message=message)
    return _Job((policy.logits, tasks.weights, legal, synergy), search, valid, lambda found: found)


@jax.jit
@auto_sharded
def _acts(logits: Array, legal: Array) -> Array:
    # Whole arrays are checked on the device, where NumPy would take as long as the clustering.
    return jnp.all(logits < jnp.inf) & jnp.all(jnp.any((logits > -jnp.inf) & legal[None], axis=2))


def _source(goals: _Goals, settings: Settings) -> tuple[Source, Settings]:
    logits, weights, legal, synergy = goals
    settings = settings.only_if((weights.min() >= 0) & (weights.sum() > 0) & (weights.sum() < jnp.inf))
    logits = jnp.where(legal[None], logits.astype(jnp.promote_types(logits.dtype, jnp.float32)), -jnp.inf)
    logits = jnp.where(settings.valid, logits, 0)
    odds = jnp.exp(logits - detach(jnp.maximum(logits.max(2, keepdims=True), jnp.finfo(logits.dtype).min)))
    joint = weights[..., None] * odds / floored(odds.sum(2, keepdims=True))
    return Source(as_joint(joint, settings.valid), synergy), settings


@jit
def _hard_clusters(goals: _Goals, sizes: Int[ArrayLike, "*K"], search: _Search, settings: Settings) -> tuple:
    """The fields of `GoalClusters` for one size, and of `EfficiencyCurve` for several."""
    (source, settings), (width, key, restarts) = _source(goals, settings), search
    fixed, sizes = detach(source), jnp.asarray(sizes)

    def one_size(size: Array) -> tuple[Array, ...]:
        found, _ = find_partition(fixed, width, size, key, restarts, settings)
        encoder = jax.nn.one_hot(found.state, width, dtype=source.joint.dtype)
        kept = information(fixed.pool(encoder), (0,), (2,))
        return *found[1:], *read(source, None, encoder, found.status, settings.on_failure), size, kept

    if not sizes.ndim:
        return one_size(sizes)[:-1]
    *curve, kept = jax.lax.map(one_size, sizes)
    lost = information(fixed.joint, (0,), (2,)) - kept
    return *curve, (lost <= ULPS * jnp.finfo(lost.dtype).eps) & (sizes < len(fixed.joint))


@jit
def _soft_clusters(goals: _Goals, beta: Array, search: _Search, settings: Settings) -> GoalClusters:
    source, settings = _source(goals, settings)
    return GoalClusters(*solve_soft(source, beta, *search, settings), n_clusters=jnp.int32(search[0]))
