"""The one backward recursion, which sums over all paths of a weighted graph without listing them."""

from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from telicjax.core.information import Cumulants
from telicjax.mdp.paths import Paths, Weights
from telicjax.mdp.semirings import ActionDivergence, Centred, Escapes, Logarithmic, Scaled
from telicjax.numerics.loop import when


class Semiring[Total](Protocol):
    """What nodes hold at the horizon, how to get it one step earlier, and how to sum it over the start."""

    @property
    def first(self) -> PyTree: ...
    def step(self, carry: PyTree) -> PyTree: ...
    def finish(self, carry: PyTree, horizon: int) -> Total: ...


def backward[Total](semiring: Semiring[Total], horizon: int) -> Total:
    """The semiring's total over the paths of up to `horizon` steps."""
    # Reverse mode keeps each step's nodes and scale, and recomputes its edges.
    kept = jax.checkpoint_policies.save_only_these_names("scale")
    step = eqx.filter_checkpoint(
        lambda carry, _: (semiring.step(carry), None), prevent_cse=False, policy=kept
    )
    return semiring.finish(jax.lax.scan(step, semiring.first, length=horizon)[0], horizon)


def log_path_sum(
    paths: Paths, horizon: int, *, ended: ArrayLike = 0.0, unfinished: ArrayLike = 0.0
) -> Float[Array, ""]:
    """The log of the total weight of all paths, differentiable to any order.

    Paths that reach node `S` get the further log-weight `ended`, and others `unfinished`, which may be given
    per node. With `unfinished=-inf` this is the log-probability of ending in time, however small.
    """
    closed = _with_sink(paths, ended, unfinished)
    value, underflowed = backward(Scaled(*closed), horizon)
    return when(
        underflowed, eqx.filter_checkpoint(lambda _: backward(Logarithmic(*closed), horizon)[0]), value
    )


def path_cumulants(paths: Paths, features: Float[Array, "K J S"], horizon: int) -> Cumulants:
    """`log_path_sum` with the mean and covariance of features summed along the path, in one pass.

    The work and the compiled code grow with the square of `K`.
    """
    features = jnp.pad(features, ((0, 0), (0, 0), (0, 1)))
    return backward(Centred(Logarithmic(*_with_sink(paths, 0.0, 0.0)), features), horizon)


def action_divergence(paths: Paths, log_policy: Float[Array, "A S"], horizon: int) -> Float[Array, ""]:
    """`Σ_t E[KL(P(a | history) || π(a|s))]`, for paths drawn by weight whose edges are grouped by action."""
    return backward(ActionDivergence(Logarithmic(*_with_sink(paths, 0.0, 0.0)), log_policy), horizon)


def escapes(paths: Paths, other: Paths, horizon: int) -> Bool[Array, ""]:
    """Whether some path has weight in the first graph and none in the other."""
    semiring = Escapes(*jax.lax.stop_gradient((paths, other)))
    needed = jnp.any(semiring.possible & semiring.edges)
    return when(needed, lambda _: backward(semiring, horizon), semiring.finish(semiring.first, 0))


def _with_sink(paths: Paths, ended: ArrayLike, unfinished: ArrayLike) -> tuple[Paths, Array]:
    """The graph with node `S` in it, leading back to itself, and each node's log-weight at the horizon."""
    (edges, nodes), dtype = paths.successors.shape, paths.edges.log.dtype
    stay = Weights.of((jnp.arange(edges)[:, None] == 0).astype(dtype))
    sink = Paths(jnp.full((edges, 1), nodes), stay, Weights.of(jnp.zeros(1, dtype)))
    # A sink that nothing reaches has no weight, so that it does not set the scale of the other nodes.
    ended = jnp.where(jnp.any(paths.successors == nodes), ended, -jnp.inf)
    last = jnp.append(jnp.broadcast_to(jnp.asarray(unfinished, dtype), (nodes,)), ended.astype(dtype))
    closed = jax.tree.map(lambda a, b: jnp.concatenate([a, b.astype(a.dtype)], axis=-1), paths, sink)
    return closed, last
