"""What clustering goals returns, and how many clusters are natural."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from telicjax.core.logspace import safe_divide
from telicjax.core.status import AbstractResult, Status
from telicjax.relevance.sampled.estimates import AbstractEstimates

ULPS = 16
"""The rounding error of an information of about one nat."""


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
        return _natural(self, self.sufficient)

    def _shown(self) -> dict[str, object]:
        return {"natural": self.natural if self.converged.all() else None, **super()._shown()}


class SampledClusters(GoalClusters, AbstractEstimates):
    """`GoalClusters`, or an `EfficiencyCurve`, of `SimulatedTasks`.

    The status and residual are the search's, on a sample of states. `relevance` is then measured on fresh
    ones, and `kinds` says if it is only a bound. The complexity and efficiency are exact for `goals`.

    Attributes:
        relevance_error: the standard error of `relevance`.
        goals: those listed, or those drawn from the sampler.
        sufficient: for a curve, as in `EfficiencyCurve`, on the search's states.
        biases: `kinds` as arrays, from 0 to 3 in the order given there.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment).simulated(9)
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3] * 3, [3] * 3, [1] * 3]])  # west, west, east
        >>> found = tx.cluster_goals(policy, tasks, 2, key=jax.random.key(0))
        >>> print(found.labels, f"{found.relevance:.3f}", found.kinds)
        [0 0 1] 0.637 {'relevance': 'estimate'}
    """

    relevance_error: Float[Array, "*K"]
    goals: PyTree
    sufficient: Bool[Array, " K"] | None

    @property
    def natural(self) -> Int[Array, ""]:
        """As in `EfficiencyCurve`."""
        if self.sufficient is None:
            raise ValueError("natural chooses among several sizes, which efficiency_curve gives")
        return _natural(self, self.sufficient)

    def _shown(self) -> dict[str, object]:
        chosen = self.sufficient is not None and self.converged.all()
        return {"natural": self.natural if chosen else None, **super()._shown()}


def _natural(curve: GoalClusters, sufficient: Bool[Array, " K"]) -> Int[Array, ""]:
    score = jnp.where(sufficient, 2, curve.efficiency - 2 * (curve.n_clusters < 3))
    best = score >= score.max(-1, keepdims=True) - ULPS * jnp.finfo(score.dtype).eps
    return jnp.where(best, curve.n_clusters, curve.n_clusters.max(-1, keepdims=True)).min(-1)
