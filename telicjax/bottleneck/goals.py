"""Clusters of goals for which a policy acts alike, and how many of them are natural."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from telicjax.bottleneck.plain import solve_soft
from telicjax.bottleneck.solver.derivatives import read_hard
from telicjax.bottleneck.solver.hard import find_partition
from telicjax.bottleneck.solver.inputs import as_joint, blank_if_invalid, soft_settings
from telicjax.bottleneck.solver.source import Source, table_information
from telicjax.core.checks import is_traced, require, require_count, require_key, require_shape
from telicjax.core.logspace import safe_divide
from telicjax.core.memory import require_memory
from telicjax.core.sharding import auto_sharded, jit
from telicjax.core.status import AbstractResult
from telicjax.numerics.implicit import OnFailure, detach
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.measures import require_policy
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
    """

    encoder: Float[Array, "*K G C"]
    relevance: Float[Array, "*K"]
    complexity: Float[Array, "*K"]
    n_clusters: Int[Array, "*K"]

    @property
    def labels(self) -> Int[Array, "*K G"]:
        """Each goal's likeliest cluster. Hard clusters are numbered in order of their first goals."""
        return jnp.argmax(self.encoder, axis=-1)

    @property
    def efficiency(self) -> Float[Array, "*K"]:
        """`I(G;C) / log |C|`, the share of the bottleneck's capacity in use; 0 for one cluster."""
        capacity = jnp.log(self.n_clusters.astype(self.complexity.dtype))
        return jnp.minimum(safe_divide(self.complexity, capacity), 1)


class EfficiencyCurve(GoalClusters):
    """`GoalClusters` for each of several sizes, with the encoders padded to the largest.

    Attributes:
        sufficient: whether the clusters, fewer than the goals, keep all of `I(G;A|S)` to rounding.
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

    Differentiable in the policy, the tasks' weights and `beta`.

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
    """
    valid = _require_problem(policy, tasks, "n_clusters", [n_clusters])
    require_shape("beta", beta, ())
    hard = not is_traced(beta) and beta == math.inf
    dtype = jnp.result_type(policy.logits, tasks.weights, jnp.float32)
    beta, tolerance, max_steps, usable = soft_settings("beta", beta, tolerance, max_steps, dtype)
    search = (int(n_clusters), require_key(key), require_count("restarts", restarts))
    problem = (policy, tasks.weights, tasks.environment.legal, bool(synergy), usable & valid)
    if hard:
        return _hard_clusters(problem, np.asarray(n_clusters, np.int32), *search, max_steps, on_failure)
    return _soft_clusters(problem, beta, *search, tolerance, max_steps, on_failure)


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
    """Hard `cluster_goals` for each of `sizes` in one compilation; `.natural` chooses among them.

    `sizes` defaults to 2 to 10, or to as many of those as there are goals. Partitions that are nearly as
    relevant as the best can differ in efficiency, so the search is twice as wide by default.
    """
    require_tasks(tasks)
    sizes = range(min(2, tasks.n_goals), min(10, tasks.n_goals) + 1) if sizes is None else sizes
    require_shape("sizes", sizes, ("K",))
    valid = _require_problem(policy, tasks, "sizes", sizes)
    problem = (policy, tasks.weights, tasks.environment.legal, bool(synergy), jnp.asarray(valid))
    search = (int(max(sizes)), require_key(key), require_count("restarts", restarts))
    return _hard_clusters(problem, np.asarray(sizes, np.int32), *search, jnp.asarray(max_steps), on_failure)


def _require_problem(policy: TabularPolicy, tasks: TaskFamily, name: str, sizes: Sequence[int]) -> ArrayLike:
    require_policy("policy", policy, tasks)
    goals, (states, actions) = tasks.n_goals, tasks.environment.legal.shape
    require_shape("policy", policy.logits, (goals, states, actions))
    if not len(sizes) or max(require_count(name, size) for size in sizes) > goals:
        raise ValueError(f"{name} must be from 1 to the number of goals, {goals}")
    each = _COPIES * states * actions * policy.logits.dtype.itemsize
    require_memory(f"clustering on {states:,} states", each, goals, "goals")
    legal = tasks.environment.legal
    message = "policy holds NaN or +inf, or has a state in which it takes no legal action"
    return require(lambda _, acts: acts, _acts(policy.logits, legal), message=message)


@jax.jit
@auto_sharded
def _acts(logits: Array, legal: Array) -> Array:
    # Whole arrays are checked on the device, where NumPy would take as long as the clustering.
    return jnp.all(logits < jnp.inf) & jnp.all(jnp.any((logits > -jnp.inf) & legal[None], axis=2))


def _source(
    policy: TabularPolicy, weights: Array, legal: Array, synergy: bool, valid: Array
) -> tuple[Source, Array]:
    valid &= jnp.all(weights >= 0) & (weights.sum() > 0) & (weights.sum() < jnp.inf)
    logits = policy.logits.astype(jnp.promote_types(policy.logits.dtype, jnp.float32))
    policy = eqx.tree_at(lambda p: p.logits, policy, jnp.where(valid, logits, 0))
    joint = weights[..., None] * jnp.exp(policy.log_probs_within(legal))
    return Source(as_joint(joint, valid), synergy), valid


@jit
def _hard_clusters(
    problem: tuple,
    sizes: Int[ArrayLike, "*K"],
    width: int,
    key: PRNGKeyArray,
    restarts: int,
    max_steps: Array,
    on_failure: OnFailure,
) -> Any:
    (source, valid), sizes = _source(*problem), jnp.asarray(sizes)

    def one_size(size: Array) -> tuple[Array, ...]:
        found, _ = find_partition(
            detach(source), width, size, key, restarts=restarts, max_steps=max_steps, valid=valid
        )
        encoder = jax.nn.one_hot(found.state, width, dtype=source.joint.dtype)
        reading = read_hard(source, encoder, found.status, on_failure)
        return *found[1:], *(blank_if_invalid(value, found.status) for value in reading), size

    if not sizes.ndim:
        return GoalClusters(*one_size(sizes))
    curve, fixed = jax.lax.map(one_size, sizes), detach(source)
    kept = jax.lax.map(
        lambda encoder: table_information(fixed.pool(encoder).swapaxes(0, 1)), detach(curve[3])
    )
    lost = table_information(fixed.joint.swapaxes(0, 1)) - kept
    return EfficiencyCurve(*curve, (lost <= _ULPS * jnp.finfo(lost.dtype).eps) & (sizes < len(fixed.joint)))


@jit
def _soft_clusters(
    problem: tuple,
    beta: Array,
    width: int,
    key: PRNGKeyArray,
    restarts: int,
    tolerance: Array,
    max_steps: Array,
    on_failure: OnFailure,
) -> GoalClusters:
    source, valid = _source(*problem)
    soft = solve_soft(source, beta, width, key, restarts, tolerance, max_steps, valid, on_failure)
    return GoalClusters(
        soft.status,
        soft.residual,
        soft.steps,
        soft.encoder,
        soft.relevance,
        soft.complexity,
        jnp.int32(width),
    )
