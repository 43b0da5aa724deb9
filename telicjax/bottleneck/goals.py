"""Clusters of goals for which a policy acts alike, and how many of them are natural."""

import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from telicjax.bottleneck.solver.annealing import solve_soft
from telicjax.bottleneck.solver.derivatives import read
from telicjax.bottleneck.solver.hard import find_partition
from telicjax.bottleneck.solver.source import Source, as_joint, table_information
from telicjax.core.checks import (
    Valid,
    is_traced,
    require,
    require_count,
    require_key,
    require_shape,
    require_within,
)
from telicjax.core.logspace import log_normalize, safe_divide
from telicjax.core.memory import require_memory
from telicjax.core.sharding import auto_sharded, jit
from telicjax.core.status import AbstractResult, Status
from telicjax.numerics.implicit import OnFailure, detach
from telicjax.numerics.settings import Settings
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.inputs import require_policy
from telicjax.worlds.tasks import TaskFamily, require_tasks

# Arrays of G × S × A numbers at the search's peak, the policy included.
_COPIES = 6
# The rounding error of an information of about one nat.
_ULPS = 16


class GoalClusters(AbstractResult):
    """Goals `G` compressed into clusters `C`. An efficiency curve has a leading axis over sizes.

    The residual is the relevance that the best move of one goal would add, or for soft clusters what one
    more self-consistent update would gain.

    Attributes:
        encoder: `p(c|g)`; for hard clusters, zeros and ones.
        relevance: `I(C;A|S)`, or `I(S;A|C)` for synergy clusters.
        complexity: `I(G;C)`.
        n_clusters: `|C|`.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment)
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3] * 3, [3] * 3, [1] * 3]])  # west, west, east
        >>> round(float(tx.cluster_goals(policy, tasks, 2, key=jax.random.key(0)).relevance), 3)
        0.637
    """

    encoder: Float[Array, "*K G C"]
    relevance: Float[Array, "*K"]
    complexity: Float[Array, "*K"]
    n_clusters: Int[Array, "*K"]
    _advice: ClassVar[dict[Status, str]] = {
        Status.STEP_LIMIT: "Raise max_steps, or for soft clusters loosen tolerance."
    }

    @property
    def labels(self) -> Int[Array, "*K G"]:
        """Each goal's likeliest cluster. Hard clusters are numbered in order of their first goals."""
        return jnp.argmax(self.encoder, axis=-1)

    @property
    def efficiency(self) -> Float[Array, "*K"]:
        """`I(G;C) / log |C|`, the share of the bottleneck's capacity in use; 0 for one cluster."""
        capacity = jnp.log(self.n_clusters.astype(self.complexity.dtype))
        return jnp.minimum(safe_divide(self.complexity, capacity), 1)

    def _shown(self) -> dict[str, object]:
        return {**super()._shown(), "efficiency": self.efficiency, "labels": self.labels}


class EfficiencyCurve(GoalClusters):
    """`GoalClusters` for each of several sizes, with the encoders padded to the largest.

    Attributes:
        sufficient: whether the clusters, fewer than the goals, keep all of `I(G;A|S)` to rounding.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment)
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3] * 3, [3] * 3, [1] * 3]])  # west, west, east
        >>> int(tx.efficiency_curve(policy, tasks, key=jax.random.key(0)).natural)
        2
    """

    sufficient: Bool[Array, " K"]

    @property
    def natural(self) -> Int[Array, ""]:
        """The least number of clusters that is sufficient, or else the most efficient; of equals, the least.

        Most worlds can be halved evenly, so 2 is chosen for its efficiency only if no larger size is offered.
        """
        score = jnp.where(self.sufficient, 2, self.efficiency - 2 * (self.n_clusters < 3))
        best = score >= score.max(-1, keepdims=True) - _ULPS * jnp.finfo(score.dtype).eps
        return jnp.where(best, self.n_clusters, self.n_clusters.max(-1, keepdims=True)).min(-1)

    def _shown(self) -> dict[str, object]:
        return {"natural": self.natural if self.converged.all() else None, **super()._shown()}


def cluster_goals(
    policy: TabularPolicy,
    tasks: TaskFamily,
    n_clusters: int,
    *,
    key: PRNGKeyArray,
    synergy: bool = False,
    beta: ArrayLike = math.inf,
    restarts: int = 48,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 20_000,
    on_failure: OnFailure = "nan",
) -> GoalClusters:
    """Group the goals so that the group and the state predict the action: minimize `I(G;C) - beta I(C;A|S)`.

    This is van Dijk and Polani, Eq. 5, and with `synergy` their Eq. 6. Differentiable in the policy, the
    tasks' weights and `beta`.

    Args:
        policy: `[G, S, A]`, usually `relevant_information(tasks, beta=inf).policy`.
        tasks: gives `p(g, s)`.
        n_clusters: from 1 to the number of goals.
        key: seeds the search.
        synergy: maximize `I(S;A|C)` instead, the state information that knowing the cluster unlocks.
        beta: infinity gives hard clusters, and a finite value soft ones.
        restarts: random partitions to try.
        tolerance: on the residual of soft clusters, as in `information_bottleneck`.
        max_steps: the most updates from any one start.
        on_failure: the derivative of an unsolved lane, "nan" or "zero".

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment)
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3] * 3, [3] * 3, [1] * 3]])  # west, west, east
        >>> tx.cluster_goals(policy, tasks, 2, key=jax.random.key(0)).labels.tolist()
        [0, 0, 1]
    """
    search, valid = _check(policy, tasks, "n_clusters", [n_clusters], key, restarts)
    goals = (policy.logits, tasks.weights, tasks.environment.legal, bool(synergy))
    require_shape("beta", beta, ())
    valid &= require_within("beta", beta, 0, math.inf)
    settings = Settings.of(tolerance, max_steps, on_failure, valid=valid)
    if not is_traced(beta) and beta == math.inf:
        return GoalClusters(*_hard_clusters(goals, np.asarray(n_clusters, np.int32), search, settings))
    beta = jnp.asarray(beta, jnp.result_type(policy.logits, tasks.weights, jnp.float32))
    return _soft_clusters(goals, beta, search, settings)


def efficiency_curve(
    policy: TabularPolicy,
    tasks: TaskFamily,
    sizes: Sequence[int] | None = None,
    *,
    key: PRNGKeyArray,
    synergy: bool = False,
    restarts: int = 96,
    max_steps: ArrayLike = 20_000,
    on_failure: OnFailure = "nan",
) -> EfficiencyCurve:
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
    require_tasks(tasks)
    sizes = range(min(2, tasks.n_goals), min(10, tasks.n_goals) + 1) if sizes is None else sizes
    require_shape("sizes", sizes, ("K",))
    search, valid = _check(policy, tasks, "sizes", sizes, key, restarts)
    goals = (policy.logits, tasks.weights, tasks.environment.legal, bool(synergy))
    settings = Settings.of(None, max_steps, on_failure, valid=valid)
    return EfficiencyCurve(*_hard_clusters(goals, np.asarray(sizes, np.int32), search, settings))


_Goals = tuple[Float[Array, "G S A"], Float[Array, "G S"], Bool[Array, "S A"], bool]
"""The policy's logits, `p(g, s)`, the legal actions, and whether relevance is synergy."""
_Search = tuple[int, PRNGKeyArray, int]
"""The most clusters, the key and the number of restarts."""


def _check(
    policy: TabularPolicy, tasks: TaskFamily, name: str, sizes: Sequence[int], key: Array, restarts: int
) -> tuple[_Search, Valid]:
    require_policy("policy", policy, tasks)
    goals, (states, actions) = tasks.n_goals, tasks.environment.legal.shape
    require_shape("policy", policy.logits, (goals, states, actions))
    if not len(sizes) or max(require_count(name, size) for size in sizes) > goals:
        raise ValueError(f"{name} must be from 1 to the number of goals, {goals}")
    each = _COPIES * states * actions * policy.logits.dtype.itemsize
    require_memory(f"clustering on {states:,} states", each, goals, "goals")
    message = "policy holds NaN or +inf, or has a state in which it takes no legal action"
    valid = require(lambda _, acts: acts, _acts(policy.logits, tasks.environment.legal), message=message)
    return (int(max(sizes)), require_key(key), require_count("restarts", restarts)), valid


@jax.jit
@auto_sharded
def _acts(logits: Array, legal: Array) -> Array:
    # Whole arrays are checked on the device, where NumPy would take as long as the clustering.
    return jnp.all(logits < jnp.inf) & jnp.all(jnp.any((logits > -jnp.inf) & legal[None], axis=2))


def _source(goals: _Goals, settings: Settings) -> tuple[Source, Settings]:
    logits, weights, legal, synergy = goals
    settings = settings.only_if(jnp.all(weights >= 0) & (weights.sum() > 0) & (weights.sum() < jnp.inf))
    logits = jnp.where(settings.valid, logits.astype(jnp.promote_types(logits.dtype, jnp.float32)), 0)
    joint = weights[..., None] * jnp.exp(log_normalize(jnp.where(legal[None], logits, -jnp.inf)))
    return Source(as_joint(joint, settings.valid), synergy), settings


@jit
def _hard_clusters(goals: _Goals, sizes: Int[ArrayLike, "*K"], search: _Search, settings: Settings) -> tuple:
    """The fields of `GoalClusters` for one size, and of `EfficiencyCurve` for several."""
    (source, settings), (width, key, restarts) = _source(goals, settings), search
    fixed, sizes = detach(source), jnp.asarray(sizes)

    def one_size(size: Array) -> tuple[Array, ...]:
        found, _ = find_partition(fixed, width, size, key, restarts, settings)
        encoder = jax.nn.one_hot(found.state, width, dtype=source.joint.dtype)
        return *found[1:], *read(source, None, encoder, found.status, settings.on_failure), size

    if not sizes.ndim:
        return one_size(sizes)
    curve = jax.lax.map(one_size, sizes)
    kept = jax.lax.map(lambda each: table_information(fixed.pool(each).swapaxes(0, 1)), detach(curve[3]))
    lost = table_information(fixed.joint.swapaxes(0, 1)) - kept
    return *curve, (lost <= _ULPS * jnp.finfo(lost.dtype).eps) & (sizes < len(fixed.joint))


@jit
def _soft_clusters(goals: _Goals, beta: Array, search: _Search, settings: Settings) -> GoalClusters:
    source, settings = _source(goals, settings)
    return GoalClusters(*solve_soft(source, beta, *search, settings), n_clusters=jnp.int32(search[0]))
