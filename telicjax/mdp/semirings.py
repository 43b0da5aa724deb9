"""What the backward recursion can carry at each node, and how a step combines it over the node's edges.

Rescaled weights are several times faster than logarithms, but one scale cannot span every node of a sharply
tilted graph. They therefore report whether they may have underflowed.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from telicjax.core.arrays import fold, gather, rows_of, total_of
from telicjax.core.information import Cumulants, relative_entropy
from telicjax.core.logspace import normalize, safe_log
from telicjax.mdp.paths import Paths, Weights, constant, whole
from telicjax.numerics.linear.dense import symmetric


class Logarithmic:
    """Each node holds the log of its paths' weight, less a shift that keeps float32 from drifting."""

    def __init__(self, paths: Paths, last: Float[Array, " S"]) -> None:
        self.paths, self.first = paths, (last, jnp.zeros((), last.dtype))

    def step(self, carry: tuple) -> tuple:
        return self.with_shares(carry)[0]

    def with_shares(self, carry: tuple) -> tuple[tuple, Float[Array, "J S"]]:
        """The carry one step earlier, and each edge's share of its node's weight, up to a factor."""
        values, shift = carry
        successors, edges, start = self.paths
        values, shares = _log_total(edges, gather(values, successors))
        extra = whole(jnp.max(values + start.exact_log))
        return (values - extra, shift + extra), shares

    def finish(self, carry: tuple, horizon: int) -> tuple[Array, Bool[Array, ""]]:
        """The log of the total weight, and whether it may have underflowed."""
        return _log_total(self.paths.start, carry[0])[0] + carry[1], jnp.array(False)


class Scaled:
    """Each node holds its paths' weight, divided by a power of 2 that all nodes share."""

    def __init__(self, paths: Paths, last: Float[Array, " S"]) -> None:
        # The edges are left as they are where possible, since every step repeats the rounding of a shift.
        self.edge_shift = jnp.maximum(whole(paths.edges.exact_log.max()) - 4, 0)
        self.edges = rows_of(paths.successors, paths.edges.relative_to(self.edge_shift))
        start_shift, last_shift = whole(paths.start.exact_log.max()), whole(last.max())
        self.start, self.shift = paths.start.relative_to(start_shift), start_shift + last_shift
        self.least_log_weight = jnp.minimum(
            _least_finite(paths.edges.exact_log - self.edge_shift),
            _least_finite(paths.start.exact_log - start_shift),
        )
        self.least_log_value = _least_finite(last - last_shift)
        # With no structural zeros a value of 0 is an underflow. An unreached sink does not count.
        self.dense = jnp.all(last[:-1] > -jnp.inf) & (
            (last[-1] > -jnp.inf) | ~jnp.any(paths.successors[:, :-1] == len(last) - 1)
        )
        self.watched = last > -jnp.inf
        self.first = (jnp.exp(last - last_shift), jnp.zeros((), jnp.int32), jnp.ones_like(last))

    def step(self, carry: tuple) -> tuple:
        values, exponent, least = carry
        totals = total_of(lambda successors, weights: weights * gather(values, successors), self.edges)
        seen = jax.lax.stop_gradient(totals)
        peak = jnp.maximum(seen.max(), jnp.finfo(seen.dtype).tiny ** 0.5)
        mantissa, extra = jnp.frexp(peak)
        least = jnp.minimum(least, jnp.where((seen > 0) | (self.dense & self.watched), seen, 1))
        return (totals * checkpoint_name(mantissa / peak, "scale"), exponent + extra, least)

    def finish(self, carry: tuple, horizon: int) -> tuple[Array, Bool[Array, ""]]:
        """As in `Logarithmic`."""
        values, exponent, least = carry
        total, limits = jnp.sum(self.start * values), jnp.finfo(values.dtype)
        # Terms that underflow are negligible beside a large enough sum. Where sums may rightly be 0, no
        # term at all may underflow.
        smallest = jnp.minimum(jnp.log(least.min()), self.least_log_value)
        margin = jnp.where(
            self.dense, jnp.minimum(smallest, safe_log(total)), smallest + self.least_log_weight
        )
        underflowed = ~(margin > math.log(limits.tiny / limits.eps))
        value = safe_log(jnp.where(underflowed, 1, total)) + self.shift
        return value + (exponent.astype(total.dtype) * math.log(2) + horizon * self.edge_shift), underflowed


class Centred:
    """Each node holds `Logarithmic`'s weight, and the mean and covariance of features summed along its paths.

    A list of arrays, one per feature or pair, compiles to far tighter loops than their stack does.
    """

    def __init__(self, weights: Logarithmic, features: Float[Array, "K J S"]) -> None:
        self.weights, self.features = weights, features
        self.pairs = list(zip(*np.triu_indices(len(features)), strict=True))
        self.origin, zeros = jnp.argmax(weights.paths.start.exact_log), jnp.zeros_like(weights.first[0])
        shift = jnp.zeros(len(features), zeros.dtype)
        self.first = (weights.first, [zeros] * len(features), [zeros] * len(self.pairs), shift)

    def step(self, carry: tuple) -> tuple:
        weights, means, spreads, shift = carry
        successors = self.weights.paths.successors
        # Means are recentred on the likeliest first node, or they grow until float32 rounds steps away.
        extra = whole(jnp.stack([mean[self.origin] for mean in means]))
        weights, shares = self.weights.with_shares(weights)
        means = [f + (gather(m, successors) - e) for f, m, e in zip(self.features, means, extra, strict=True)]
        spreads = [gather(spread, successors) for spread in spreads]
        return weights, *self._pool(shares, means, spreads), shift + extra

    def finish(self, carry: tuple, horizon: int) -> Cumulants:
        (values, scale), means, spreads, shift = carry
        value, shares = _log_total(self.weights.paths.start, values)
        mean, spread = map(jnp.stack, self._pool(shares, means, spreads))
        return Cumulants(value + scale, mean + shift, symmetric(spread, len(mean)))

    def _pool(self, shares: Array, means: list[Array], spreads: list[Array]) -> tuple[list, list]:
        """The law of total covariance over a node's edges; centring at each step avoids cancellation."""
        total = fold(jnp.add, shares)
        inverse = 1 / jnp.where(total == 0, 1, total)
        centres = [fold(jnp.add, shares * mean) * inverse for mean in means]
        gaps = [mean - centre[None] for mean, centre in zip(means, centres, strict=True)]
        terms = [spread + gaps[k] * gaps[m] for spread, (k, m) in zip(spreads, self.pairs, strict=True)]
        return centres, [fold(jnp.add, shares * term) * inverse for term in terms]


class ActionDivergence:
    """Each node holds `Logarithmic`'s weight, and the divergence still to come of actions from a policy."""

    def __init__(self, weights: Logarithmic, log_policy: Float[Array, "A S"]) -> None:
        self.weights, self.first = weights, (weights.first, jnp.zeros_like(weights.first[0]))
        self.log_policy = jnp.pad(log_policy, ((0, 0), (0, 1)))

    def step(self, carry: tuple) -> tuple:
        weights, shares = self.weights.with_shares(carry[0])
        shares = normalize(shares, 0)
        taken = shares.reshape(len(self.log_policy), -1, shares.shape[1]).sum(1)
        here = relative_entropy(safe_log(taken), self.log_policy, 0)
        return weights, here + jnp.sum(shares * gather(carry[1], self.weights.paths.successors), 0)

    def finish(self, carry: tuple, horizon: int) -> Float[Array, ""]:
        return jnp.sum(normalize(_log_total(self.weights.paths.start, carry[0][0])[1]) * carry[1])


class Escapes:
    """Each node holds whether a path of positive weight, however small, has none in another graph."""

    def __init__(self, paths: Paths, other: Paths) -> None:
        self.paths, self.other, self.first = paths, other, jnp.zeros(paths.start.log.shape, bool)
        self.possible = paths.edges.exact_log > -jnp.inf
        self.edges = (other.edges.exact_log == -jnp.inf) | (paths.successors != other.successors)

    def step(self, carry: Array) -> Array:
        return jnp.any(self.possible & (self.edges | jnp.append(carry, False)[self.paths.successors]), 0)

    def finish(self, carry: Array, horizon: int) -> Bool[Array, ""]:
        ours, theirs = (paths.start.exact_log > -jnp.inf for paths in (self.paths, self.other))
        return jnp.any(ours & (~theirs | carry))


def _least_finite(logs: Array) -> Array:
    return jnp.minimum(constant(logs).min(), 0)


def _log_total(weights: Weights, values: Array) -> tuple[Array, Array]:
    peak, shares = weights._replace(log=weights.log + values).shares()
    return peak + safe_log(shares.sum(0)), shares
