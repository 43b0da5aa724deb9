"""The multivariate bottleneck: several clusterings at once, specified by two Bayesian networks."""

import math
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.bottleneck.solver.derivatives import read
from telicjax.bottleneck.solver.evolution import best_encoders
from telicjax.bottleneck.solver.networks import Network, Networks
from telicjax.bottleneck.solver.soft import finite_beta
from telicjax.bottleneck.solver.source import as_joint
from telicjax.core.checks import require_count, require_key, require_shape, require_within
from telicjax.core.information import as_table, require_table
from telicjax.core.memory import require_memory
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult
from telicjax.numerics.implicit import OnFailure, detach
from telicjax.numerics.settings import Settings


class MultivariateBottleneck(AbstractResult):
    """Encoders that minimize `complexity - beta * relevance`.

    The residual is what one more round of self-consistent updates would gain, in nats.

    Attributes:
        encoders: for each bottleneck's name, `p(t | parents)`, with the parents' axes in the order given.
        relevance: the sum of `I(X; parents of X)` over the output network.
        complexity: the sum of `I(T; parents of T)` over the bottlenecks.

    Examples:
        >>> parallel = {"inputs": {"T1": "A", "T2": "A"}, "outputs": {"B": ["T1", "T2"]}, "n_clusters": 2}
        >>> result = tx.multivariate_bottleneck(np.eye(4), "AB", **parallel, beta=5, key=jax.random.key(0))
        >>> np.round(result.encoders["T1"].sum(0), 2).tolist()  # A is halved
        [2.0, 2.0]
    """

    encoders: dict[str, Float[Array, "*parents T"]]
    relevance: Float[Array, ""]
    complexity: Float[Array, ""]


def multivariate_bottleneck(
    joint: Float[ArrayLike, "*observed"],
    variables: Sequence[str],
    *,
    inputs: Network,
    outputs: Network,
    n_clusters: int | Mapping[str, int],
    beta: ArrayLike,
    key: PRNGKeyArray,
    restarts: int = 16,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 20_000,
    on_failure: OnFailure = "nan",
) -> MultivariateBottleneck:
    """Minimize the information along one network's edges, less `beta` times that along another's.

    That is `Σ I(X; parents of X in inputs) - beta Σ I(X; parents of X in outputs)` (van Dijk and Polani,
    Eq. 3). Differentiable in `joint` and `beta`.

    Args:
        joint: probabilities or counts, with one axis for each observed variable.
        variables: the names of those axes.
        inputs: what is compressed. Each new name is a bottleneck, and its parents must be observed. Edges
            into observed variables add only a constant, and are left out.
        outputs: what is predicted, as each variable's parents.
        n_clusters: the size of every bottleneck, or of each by name.
        beta: from 0 to infinity.
        key: seeds the search.
        restarts: random starts. The best quarter of them are varied to replace the rest, several times.
        tolerance: on the residual, as in `information_bottleneck`.
        max_steps: the most rounds of updates from any one start.
        on_failure: the derivative of an unsolved lane, "nan" or "zero".

    Examples:
        >>> parallel = {"inputs": {"T1": "A", "T2": "A"}, "outputs": {"B": ["T1", "T2"]}, "n_clusters": 2}
        >>> result = tx.multivariate_bottleneck(np.eye(4), "AB", **parallel, beta=5, key=jax.random.key(0))
        >>> round(float(result.relevance), 3)  # ln 4: each bottleneck takes its own bit
        1.386
    """
    joint = as_table(joint)
    networks = Networks.parse(joint, variables, inputs, outputs)
    valid = require_table("joint", joint.reshape(1, -1))
    sizes = n_clusters if isinstance(n_clusters, Mapping) else dict.fromkeys(networks.names, n_clusters)
    if set(sizes) != set(networks.names):
        raise ValueError(f"n_clusters must give a size for each of {list(networks.names)}, and no other")
    extents = (*joint.shape, *(require_count("n_clusters", sizes[name]) for name in networks.names))
    families = networks.compressions + networks.predictions
    shapes = tuple(tuple(extents[axis] for axis in family) for family in families)
    each = 8 * joint.dtype.itemsize * sum(map(math.prod, shapes))
    require_memory("this multivariate bottleneck", each, require_count("restarts", restarts), "restarts")
    require_shape("beta", beta, ())
    valid &= require_within("beta", beta, 0, math.inf)
    settings = Settings.of(tolerance, max_steps, on_failure, valid=valid)
    search = (extents[joint.ndim :], require_key(key), int(restarts))
    return _solve(networks, jnp.asarray(beta, joint.dtype), search, settings)


@jit
def _solve(
    networks: Networks, beta: Array, search: tuple[tuple, Array, int], settings: Settings
) -> MultivariateBottleneck:
    networks = eqx.tree_at(lambda n: n.joint, networks, as_joint(networks.joint, settings.valid))
    found = best_encoders(detach(networks), detach(finite_beta(beta)), *search, settings)
    encoders, *informations = read(networks, beta, found.state, found.status, settings.on_failure)
    return MultivariateBottleneck(*found[1:], dict(zip(networks.names, encoders, strict=True)), *informations)
