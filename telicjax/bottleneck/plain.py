"""The information bottleneck of a two-way table, at one beta or along a curve."""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.bottleneck.solver.annealing import solve_soft
from telicjax.bottleneck.solver.source import Source, as_joint
from telicjax.core.checks import require_count, require_key, require_shape, require_within, shape_of
from telicjax.core.information import as_table, require_table
from telicjax.core.memory import require_memory
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult
from telicjax.numerics.implicit import OnFailure
from telicjax.numerics.settings import Settings


class Bottleneck(AbstractResult):
    """An encoder that minimizes `complexity - beta * relevance`. A curve has a leading axis over beta.

    The residual is what one more self-consistent update would gain, in nats.

    Attributes:
        encoder: `p(t|x)`, heaviest cluster first. Unused clusters are columns of zeros, or of nearly zeros
            where one was still fading when the tolerance was met.
        relevance: `I(T;Y)`.
        complexity: `I(X;T)`.

    Examples:
        >>> result = tx.information_bottleneck([[2, 0], [1, 0], [0, 2]], beta=10, key=jax.random.key(0))
        >>> result.encoder.argmax(1).tolist()
        [0, 0, 1]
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

    This is van Dijk and Polani, Eq. 3, with one bottleneck variable. Differentiable in `joint` and `beta`.

    Args:
        joint: probabilities or counts.
        beta: from 0 to infinity.
        key: seeds the search.
        n_clusters: the most clusters to use; by default one for each row, which is no limit.
        restarts: with fewer clusters than rows, the random partitions to try, and the clusters to replace.
        tolerance: on the residual; by default 1e-9 in float32 and 1e-18 in float64, plus rounding error.
        max_steps: the most updates from any one start.
        on_failure: the derivative of an unsolved lane, "nan" or "zero".

    Examples:
        >>> result = tx.information_bottleneck([[2, 0], [1, 0], [0, 2]], beta=10, key=jax.random.key(0))
        >>> round(float(result.relevance), 3)  # all of H(Y)
        0.673
    """
    require_shape("beta", beta, ())
    return _bottleneck(joint, beta, n_clusters, key, restarts, Settings.of(tolerance, max_steps, on_failure))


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

    Examples:
        >>> curve = tx.bottleneck_curve([[2, 0], [1, 0], [0, 2]], [0.5, 10], key=jax.random.key(0))
        >>> np.round(curve.relevance.tolist(), 3)  # nothing up to beta = 1, and then H(Y)
        array([0.   , 0.673])
    """
    require_shape("betas", betas, ("B",))
    return _bottleneck(joint, betas, n_clusters, key, restarts, Settings.of(tolerance, max_steps, on_failure))


def _bottleneck(
    joint: ArrayLike, betas: ArrayLike, size: int | None, key: Array, restarts: int, settings: Settings
) -> Bottleneck:
    joint, name = as_table(joint), "betas" if shape_of(betas) else "beta"
    valid = require_table("joint", joint) & require_within(name, betas, 0, math.inf)
    width = len(joint) if size is None else require_count("n_clusters", size)
    betas = jnp.asarray(betas, joint.dtype)
    if not betas.size:
        raise ValueError(f"{name} is empty")
    each = joint.dtype.itemsize * (len(joint) * (3 * betas.size + 8) + 8 * joint.shape[1] + 3 * width)
    require_memory(f"a bottleneck of {len(joint):,} rows at {betas.size:,} betas", each, width, "clusters")
    search = (width, require_key(key), require_count("restarts", restarts))
    return _solve(joint, betas, search, settings.only_if(valid))


@jit
def _solve(joint: Array, betas: Array, search: tuple[int, Array, int], settings: Settings) -> Bottleneck:
    return Bottleneck(*solve_soft(Source(as_joint(joint, settings.valid)[:, None]), betas, *search, settings))
