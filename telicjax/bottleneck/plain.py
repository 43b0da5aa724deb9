"""The information bottleneck of a two-way table, at one beta or along a curve."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.bottleneck.solver.annealing import anneal
from telicjax.bottleneck.solver.derivatives import read_soft
from telicjax.bottleneck.solver.inputs import as_joint, blank_if_invalid, soft_settings
from telicjax.bottleneck.solver.soft import finite_beta
from telicjax.bottleneck.solver.source import Source
from telicjax.core.checks import require_count, require_key, require_shape
from telicjax.core.information import as_table, require_table
from telicjax.core.memory import require_memory
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult
from telicjax.numerics.implicit import OnFailure, detach


class Bottleneck(AbstractResult):
    """An encoder that minimizes `complexity - beta * relevance`. A curve has a leading axis over beta.

    The residual is what one more self-consistent update would gain, in nats.

    Attributes:
        encoder: `p(t|x)`, heaviest cluster first. Unused clusters are columns of zeros, or of nearly zeros
            where one was still fading when the tolerance was met.
        relevance: `I(T;Y)`.
        complexity: `I(X;T)`.
    """

    encoder: Float[Array, "*B X T"]
    relevance: Float[Array, "*B"]
    complexity: Float[Array, "*B"]


def information_bottleneck(
    joint: Float[ArrayLike, "X Y"],
    *,
    beta: ArrayLike,
    key: PRNGKeyArray,
    n_clusters: int | None = None,
    restarts: int = 48,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 20_000,
    on_failure: OnFailure = "nan",
) -> Bottleneck:
    """Compress `X` into clusters `T` that predict `Y`: minimize `I(X;T) - beta I(T;Y)`.

    Differentiable in `joint` and `beta`.

    Args:
        joint: probabilities or counts.
        beta: from 0 to infinity.
        key: seeds the search.
        n_clusters: the most clusters to use; by default one for each row, which is no limit.
        restarts: random partitions to try when there are fewer clusters than rows.
        tolerance: on the residual; by default 1e-9 in float32 and 1e-18 in float64, plus rounding error.
        max_steps: the most updates from any one start.
        on_failure: the derivative of an unsolved lane, "nan" or "zero".

    >>> result = information_bottleneck([[4, 1], [3, 2], [2, 3], [1, 4]], beta=10, key=jax.random.key(0))
    >>> round(float(result.complexity), 3), int((result.encoder.sum(0) > 0).sum())
    (0.424, 2)
    """
    require_shape("beta", beta, ())
    return _bottleneck(joint, "beta", beta, key, n_clusters, restarts, tolerance, max_steps, on_failure)


def bottleneck_curve(
    joint: Float[ArrayLike, "X Y"],
    betas: Float[ArrayLike, " B"],
    *,
    key: PRNGKeyArray,
    n_clusters: int | None = None,
    restarts: int = 48,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 20_000,
    on_failure: OnFailure = "nan",
) -> Bottleneck:
    """`information_bottleneck` at each of `betas`, in any order, annealed both upward and downward.

    No point's encoder beats another's at that one's beta, so the curve is monotone and concave to rounding.
    """
    require_shape("betas", betas, ("B",))
    return _bottleneck(joint, "betas", betas, key, n_clusters, restarts, tolerance, max_steps, on_failure)


def _bottleneck(
    joint: ArrayLike,
    name: str,
    betas: ArrayLike,
    key: PRNGKeyArray,
    n_clusters: int | None,
    restarts: int,
    tolerance: ArrayLike | None,
    max_steps: ArrayLike,
    on_failure: OnFailure,
) -> Bottleneck:
    joint = as_table(joint)
    valid = require_table("joint", joint)
    width = len(joint) if n_clusters is None else require_count("n_clusters", n_clusters)
    betas, tolerance, max_steps, usable = soft_settings(name, betas, tolerance, max_steps, joint.dtype)
    each = joint.dtype.itemsize * (len(joint) * (3 * betas.size + 8) + 8 * joint.shape[1] + 3 * width)
    require_memory(f"a bottleneck of {len(joint):,} rows at {betas.size:,} betas", each, width, "clusters")
    restarts = require_count("restarts", restarts)
    return _solve_table(
        joint, betas, width, require_key(key), restarts, tolerance, max_steps, usable & valid, on_failure
    )


def solve_soft(
    source: Source,
    betas: Float[Array, "*B"],
    width: int,
    key: PRNGKeyArray,
    restarts: int,
    tolerance: Array,
    max_steps: Array,
    valid: Array,
    on_failure: OnFailure,
) -> Bottleneck:
    """The soft bottleneck of any source, at one beta or a vector of them."""
    flat = betas.reshape(-1)
    fixed, used = detach((source, finite_beta(flat))), min(width, len(source.joint))
    found = anneal(
        *fixed, used, key, restarts=restarts, tolerance=tolerance, max_steps=max_steps, valid=valid
    )

    def finish(point: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        beta, encoder, status = point
        encoder = encoder[:, jnp.argsort(-jnp.sum(fixed[0].mass[:, None] * encoder, axis=0))]
        encoder, *rest = read_soft(source, beta, encoder, status, on_failure)
        reading = (jnp.pad(encoder, ((0, 0), (0, width - used))), *rest)
        return tuple(blank_if_invalid(value, status) for value in reading)

    reading = jax.lax.map(jax.checkpoint(finish), (flat, found.state, found.status))
    result = Bottleneck(found.status, found.residual, found.steps, *reading)
    return jax.tree.map(lambda leaf: leaf.reshape(betas.shape + leaf.shape[1:]), result)


@jit
def _solve_table(
    joint: Array,
    betas: Array,
    width: int,
    key: PRNGKeyArray,
    restarts: int,
    tolerance: Array,
    max_steps: Array,
    valid: Array,
    on_failure: OnFailure,
) -> Bottleneck:
    source = Source(as_joint(joint, valid)[:, None])
    return solve_soft(source, betas, width, key, restarts, tolerance, max_steps, valid, on_failure)
