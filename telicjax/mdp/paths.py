"""Sums over all paths of a weighted graph, by a backward recursion that never lists them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.arrays import fold, gather
from telicjax.core.information import Cumulants
from telicjax.mdp.recursions import Logarithmic, Paths, Scaled, Weights, whole
from telicjax.numerics.linear.dense import symmetric
from telicjax.numerics.loop import when

__all__ = ["Paths", "Weights", "log_path_sum", "path_cumulants"]

# XLA otherwise repeats a gather or an exponential inside each of the loops that use it.
_stored = jax.lax.optimization_barrier


def log_path_sum(
    paths: Paths, horizon: int, *, ended: ArrayLike = 0.0, unfinished: ArrayLike = 0.0
) -> Float[Array, ""]:
    """The log of the total weight of all paths, differentiable to any order.

    Paths that reach node `S` get the further log-weight `ended`, and others `unfinished`, which may be given
    per node. With `unfinished=-inf` this is the log-probability of ending in time, however small.
    """
    closed = _with_sink(paths, ended, unfinished)

    def total(recursion: Scaled | Logarithmic) -> tuple[Array, Array]:
        # Reverse mode keeps each step's nodes and scale, and recomputes its edges.
        kept = jax.checkpoint_policies.save_only_these_names("scale")
        step = eqx.filter_checkpoint(
            lambda carry, _: (recursion.step(carry)[0], None), prevent_cse=False, policy=kept
        )
        carry, _ = jax.lax.scan(step, recursion.first, length=horizon)
        value, _, underflowed = recursion.finish(carry, horizon)
        return value, underflowed

    value, underflowed = total(Scaled(*closed))
    return when(underflowed, eqx.filter_checkpoint(lambda _: total(Logarithmic(*closed))[0]), value)


def path_cumulants(paths: Paths, features: Float[Array, "K J S"], horizon: int) -> Cumulants:
    """`log_path_sum` with the mean and covariance of features summed along the path, in one pass.

    The work and the compiled code grow with the square of `K`.
    """
    size = len(features)
    rows, columns = np.triu_indices(size)
    paths, last = _with_sink(paths, 0.0, 0.0)
    features = jnp.pad(features, ((0, 0), (0, 0), (0, 1)))
    origin = jnp.argmax(paths.start.exact_log)

    # A list of arrays, one per feature or pair, compiles to far tighter loops than their stack does.
    def pool(shares: Array, means: list[Array], spreads: list[Array]) -> tuple[list[Array], list[Array]]:
        """The law of total covariance over a node's edges; centring at each step avoids cancellation."""
        total = fold(jnp.add, shares)
        inverse = _stored(1 / jnp.where(total == 0, 1, total))
        centres = _stored([fold(jnp.add, shares * mean) * inverse for mean in means])
        gaps = [mean - centre[None] for mean, centre in zip(means, centres, strict=True)]
        terms = [spread + gaps[k] * gaps[m] for spread, k, m in zip(spreads, rows, columns, strict=True)]
        return centres, [fold(jnp.add, shares * term) * inverse for term in terms]

    recursion = Logarithmic(paths, last)

    def step(_: Array, state: tuple) -> tuple:
        carry, means, spreads, shift = state
        # Means are recentred on the likeliest first node, or they grow until float32 rounds steps away.
        extra = whole(jnp.stack([mean[origin] for mean in means]))
        carry, shares = recursion.step(carry)
        means = [features[k] + (gather(means[k], paths.successors) - extra[k]) for k in range(size)]
        spreads = [gather(spread, paths.successors) for spread in spreads]
        shares, means = _stored((shares, means))
        return carry, *pool(shares, means, spreads), shift + extra

    zeros = jnp.zeros_like(last)
    first = (recursion.first, [zeros] * size, [zeros] * len(rows), jnp.zeros(size, last.dtype))
    carry, means, spreads, shift = jax.lax.fori_loop(0, horizon, step, first)
    value, shares, _ = recursion.finish(carry, horizon)
    mean, spread = map(jnp.stack, pool(shares, means, spreads))
    return Cumulants(value, mean + shift, symmetric(spread, size))


def _with_sink(paths: Paths, ended: ArrayLike, unfinished: ArrayLike) -> tuple[Paths, Array]:
    """The graph with node `S` in it, leading back to itself, and each node's log-weight at the horizon."""
    (edges, nodes), dtype = paths.successors.shape, paths.edges.log.dtype
    stay = Weights.of((jnp.arange(edges)[:, None] == 0).astype(dtype))
    sink = Paths(jnp.full((edges, 1), nodes), stay, Weights.of(jnp.zeros(1, dtype)))
    # A sink that nothing reaches has no weight, so that it does not set the scale of the other nodes.
    ended = jnp.where(jnp.any(paths.successors == nodes), ended, -jnp.inf)
    last = jnp.append(jnp.broadcast_to(jnp.asarray(unfinished, dtype), (nodes,)), ended.astype(dtype))
    closed = jax.tree.map(lambda a, b: jnp.concatenate([a, b.astype(a.dtype)], axis=-1), paths, sink)
    # On a large graph XLA would spend seconds folding whatever depends only on a constant `last`.
    return closed, _stored(last)
