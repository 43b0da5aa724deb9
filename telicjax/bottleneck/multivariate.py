"""The multivariate bottleneck: several clusterings at once, specified by two Bayesian networks."""

import math
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.bottleneck.solver.derivatives import solve_self_consistent
from telicjax.bottleneck.solver.inputs import as_joint, blank_if_invalid, soft_settings
from telicjax.bottleneck.solver.networks import Encoders, Network, Networks
from telicjax.bottleneck.solver.reseeding import reseed, tidy
from telicjax.bottleneck.solver.soft import SEARCH_TOLERANCE, accelerate, finite_beta
from telicjax.bottleneck.solver.source import floored
from telicjax.core.checks import require_count, require_key, require_shape
from telicjax.core.information import as_table, require_table
from telicjax.core.logspace import normalize
from telicjax.core.memory import require_memory
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult
from telicjax.numerics.implicit import OnFailure, Rule, detach, implicit
from telicjax.numerics.loop import Outcome

_RUNGS = 4


class MultivariateBottleneck(AbstractResult):
    """Encoders that minimize `complexity - beta * relevance`.

    The residual is what one more round of self-consistent updates would gain, in nats.

    Attributes:
        encoders: for each bottleneck's name, `p(t | parents)`, with the parents' axes in the order given.
        relevance: the sum of `I(X; parents of X)` over the output network.
        complexity: the sum of `I(T; parents of T)` over the bottlenecks.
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
    restarts: int = 32,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 20_000,
    on_failure: OnFailure = "nan",
) -> MultivariateBottleneck:
    """Minimize the information along one network's edges, less `beta` times that along another's.

    Differentiable in `joint` and `beta`. The parallel bottleneck of a table over `A` and `B` has
    `inputs={"T1": ["A"], "T2": ["A"]}` and `outputs={"B": ["T1", "T2"]}`.

    Args:
        joint: probabilities or counts, with one axis for each observed variable.
        variables: the names of those axes.
        inputs: what is compressed. Each new name is a bottleneck, and its parents must be observed. Edges
            into observed variables add only a constant, and are left out.
        outputs: what is predicted, as each variable's parents.
        n_clusters: the size of every bottleneck, or of each by name.
        beta: from 0 to infinity.
        key: seeds the search.
        restarts: random starts; half begin at `beta`, and the rest are annealed up to it from below.
        tolerance: on the residual, as in `information_bottleneck`.
        max_steps: the most rounds of updates at any one beta.
        on_failure: the derivative of an unsolved lane, "nan" or "zero".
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
    beta, *limits, usable = soft_settings("beta", beta, tolerance, max_steps, joint.dtype)
    search = (shapes[: len(sizes)], require_key(key), int(restarts), *limits, usable & valid)
    return _solve(networks, beta, search, on_failure)


@jit
def _solve(networks: Networks, beta: Array, search: tuple, on_failure: OnFailure) -> MultivariateBottleneck:
    args = (eqx.tree_at(lambda n: n.joint, networks, as_joint(networks.joint, search[-1])), finite_beta(beta))
    found = _search(*detach(args), *search)
    value = _measure(found.state, detach(args))
    value = implicit(_RULE, value, found.state, args, status=found.status, on_failure=on_failure)
    encoders, *informations = jax.tree.map(lambda leaf: blank_if_invalid(leaf, found.status), value)
    return MultivariateBottleneck(*found[1:], dict(zip(networks.names, encoders, strict=True)), *informations)


def _search(
    networks: Networks,
    beta: Array,
    shapes: tuple[tuple[int, ...], ...],
    key: PRNGKeyArray,
    restarts: int,
    tolerance: Array,
    max_steps: Array,
    valid: Array,
) -> Outcome[Encoders]:
    masses = networks.masses
    weights, unravel = ravel_pytree(
        tuple(jnp.broadcast_to(mass[..., None], shape) for mass, shape in zip(masses, shapes, strict=True))
    )

    def lower(at: Array, change: Array) -> Array:
        return weights * change / floored(at)

    def climb(encoders: Encoders, rung: tuple[Array, Array, Array]) -> tuple[Encoders, tuple]:
        beta, searching, keys = rung
        goal = jnp.where(searching, jnp.maximum(tolerance, SEARCH_TOLERANCE), tolerance)

        def refresh(encoder: Array, mass: Array, key: PRNGKeyArray) -> Array:
            rows = tidy(mass.ravel(), encoder.reshape(mass.size, -1), goal)[0]
            return jnp.where(searching, reseed(mass.ravel(), rows, beta, key), rows).ravel()

        def sweep(flat: Array) -> Array:
            # One encoder at a time never raises the Lagrangian; all at once, they would chase one another.
            encoders = list(unravel(flat))
            for index in range(len(encoders)):
                encoders[index] = networks.update(tuple(encoders), index, beta)
            return ravel_pytree(encoders)[0]

        start = jnp.concatenate(list(map(refresh, encoders, masses, keys)))
        outcome = accelerate(sweep, lower, start, beta=beta, tolerance=goal, max_steps=max_steps, valid=valid)
        return tuple(map(normalize, unravel(outcome.state))), outcome[1:]

    def restart(lowest: Array, noise: Array, keys: PRNGKeyArray) -> tuple[Outcome, Array]:
        # The last two rungs stay at beta: one converges, and one merges the copies which that leaves.
        rungs = jnp.arange(_RUNGS + 2)
        ladder = beta ** (lowest + (1 - lowest) * rungs.astype(beta.dtype) / (_RUNGS - 1))
        betas = jnp.where((rungs < _RUNGS - 1) & (beta > 1), ladder, beta)
        start = tuple(map(jax.nn.softmax, unravel(3 * noise)))
        encoders, (status, residual, steps) = jax.lax.scan(climb, start, (betas, rungs < _RUNGS, keys))
        cost = networks.complexity(encoders) - beta * networks.relevance(encoders)
        return Outcome(encoders, status[-1], residual[-1], steps.sum(dtype=jnp.int32)), cost

    noise_key, seed_key = jax.random.split(key)
    outcomes, costs = jax.vmap(restart)(
        jnp.minimum(1, jnp.linspace(2, 0, restarts, dtype=beta.dtype)),
        jax.random.normal(noise_key, (restarts, len(weights)), beta.dtype),
        jax.random.split(seed_key, (restarts, _RUNGS + 2, len(shapes))),
    )
    return jax.tree.map(lambda leaf: leaf[jnp.argmin(costs)], outcomes)


def _update_all(encoders: Encoders, args: tuple[Networks, Array]) -> Encoders:
    return tuple(args[0].update(encoders, index, args[1]) for index in range(len(encoders)))


def _measure(encoders: Encoders, args: tuple[Networks, Array]) -> tuple[Encoders, Array, Array]:
    return encoders, args[0].relevance(encoders), args[0].complexity(encoders)


_RULE = Rule(
    condition=lambda encoders, args: jax.tree.map(jnp.subtract, encoders, _update_all(encoders, args)),
    solve=lambda jacobian, rhs, encoders, args: solve_self_consistent(
        jacobian, rhs, encoders, args[0].masses
    ),
    read=_measure,
)
