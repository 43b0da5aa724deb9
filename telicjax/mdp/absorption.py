"""The probability that a chain on environment × automaton ends well, in plain arithmetic.

Unlike a semiring of `backward`, this merges outcomes that lead to the same state, moves whole rows of
automaton states at once, and has its own forward pass for the gradient. That is many times faster, but it
underflows, so its caller checks the answer's size.

Each loop carries the result of its first gather, which keeps XLA from repeating it inside the next ones.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from telicjax.core.arrays import UNROLLED, gather, rows_of, total_of
from telicjax.core.checks import is_traced
from telicjax.numerics.linear.graph import Graph
from telicjax.worlds.environment import Environment

# Lists of sources are padded to the longest, which wastes too much if nearly all states lead to one.
_MOST_PADDING = 16


class Links(NamedTuple):
    """Each state and the others that it leads to, and the links `n × S + s` that lead to it, or `N × S`."""

    targets: Int[Array, "N S"]
    sources: Int[Array, "P S"]


class Chain(NamedTuple):
    """Probabilities by environment state and automaton state.

    Attributes:
        weights: of going on along each link.
        exits: of ending well at this step.
        last: of being well if the horizon comes here.
        start: of starting here.
    """

    weights: Float[Array, "N S Q"]
    exits: Float[Array, "S Q"]
    last: Float[Array, "S Q"]
    start: Float[Array, "S Q"]


def links_of(env: Environment) -> Links | None:
    """The environment's links, or `None` if they are traced or too uneven."""
    if is_traced(env.successors):
        return None
    own = np.arange(env.n_states, dtype=np.int32)
    targets = np.concatenate([own[None], Graph(env.successors).neighbours.T])
    real = np.flatnonzero((targets != own) | (np.arange(len(targets)) == 0)[:, None])
    order = real[np.argsort(targets.flat[real], kind="stable")]
    arrivals = targets.flat[order]
    rank = np.arange(len(order)) - np.searchsorted(arrivals, own)[arrivals]
    if rank.max() >= _MOST_PADDING * len(targets):
        return None
    sources = np.full((rank.max() + 1, env.n_states), targets.size, np.int32)
    sources[rank, arrivals] = order
    return Links(jnp.asarray(targets), jnp.asarray(sources))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def absorption(chain: Chain, links: Links, reads: Int[Array, "S Q"], merges: int, horizon: int) -> Array:
    """The probability of ending well.

    `reads[s, q]` is the flat index of the node that arriving in `s` from `q` leads to, or `S × Q` if no
    link of positive weight does that. At most `merges` of the others repeat an earlier one.
    """
    return jnp.sum(chain.start * _backward(chain, links, reads, horizon)[0])


@absorption.defjvp
def _absorption_jvp(merges: int, horizon: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The gradient comes from a forward pass of gathers; transposing would scatter, far more slowly."""
    chain, links, reads = primals
    values, arrivals = _backward(chain, links, reads, horizon)
    # One more row, which nothing leads to, gives `read` a zero to gather.
    sources = jnp.pad(links.sources, ((0, 0), (0, 1)), constant_values=links.targets.size)
    inward = gather(jnp.pad(chain.weights.reshape(-1, reads.shape[1]), ((0, 1), (0, 0))), sources)
    sources, read = sources % len(reads), _transposed(reads, merges)

    # One array for each link compiles to far tighter loops than their stack does.
    groups = list(links.targets) if len(links.targets) <= UNROLLED else [links.targets]

    def step(carry: tuple, arrival: Array) -> tuple[tuple, None]:
        moved, opening, visits, flows = carry
        here = read(moved, opening * chain.start)
        flows = [
            flow + jnp.broadcast_to(here, flow.shape) * gather(arrival, rows)
            for flow, rows in zip(flows, groups, strict=True)
        ]
        return (_weighted_rows(inward, here, sources), 0 * opening, visits + here.ravel(), flows), None

    blank = jnp.zeros_like(chain.start)
    flows = [jnp.zeros((*rows.shape, blank.shape[1]), blank.dtype) for rows in groups]
    start = (jnp.zeros_like(inward[0]), jnp.ones((), blank.dtype), blank.ravel(), flows)
    (moved, opening, visits, flows), _ = jax.lax.scan(step, start, arrivals, reverse=True)
    flows = jnp.stack(flows).reshape(chain.weights.shape)
    gradient = Chain(flows, visits.reshape(reads.shape), read(moved, opening * chain.start), values)
    return jnp.sum(chain.start * values), jnp.stack(jax.tree.map(_dot, gradient, tangents[0])).sum()


def _transposed(reads: Array, merges: int) -> Callable[[Array, Array], Array]:
    """`x, base -> base.at[reads].add(x)`, gathering each node's first term and scattering only the rest."""
    flat, size = reads.ravel(), reads.size
    own = jnp.arange(size, dtype=flat.dtype)
    first = jnp.full(size + 1, size, flat.dtype).at[flat].min(own)
    (later,) = jnp.nonzero((flat < size) & (first[flat] != own), size=merges, fill_value=size)
    into = jnp.append(flat, 0)[later]

    def read(x: Array, base: Array) -> Array:
        total = gather(x.ravel(), first[:size]) + base.ravel()
        total = total.at[into].add(gather(x.ravel(), later), mode="promise_in_bounds")
        return total.reshape(reads.shape)

    return read


def _backward(chain: Chain, links: Links, reads: Array, horizon: int) -> tuple[Array, Array]:
    """Each node's chance of ending well, and the same on arrival at each step, the last step first."""
    reads = jnp.minimum(reads, reads.size - 1)

    def before(arrival: Array) -> Array:
        return chain.exits + _weighted_rows(chain.weights, arrival, links.targets)

    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        arrival = gather(carry[0].reshape(-1), reads)
        return (before(arrival), arrival), arrival

    (_, arrival), arrivals = jax.lax.scan(step, (chain.last, chain.last), length=horizon)
    return before(arrival) if horizon else chain.last, arrivals


def _weighted_rows(weights: Array, table: Array, rows: Array) -> Array:
    return total_of(lambda weight, row: weight * gather(table, row), rows_of(weights, rows))


def _dot(first: Array, second: Array) -> Array:
    return jnp.sum(first * second)
