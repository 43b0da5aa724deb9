"""Whether fresh episodes show that a policy is in a telic state, and the margin that lets them show it.

A bound is cleared when its mean slack exceeds an empirical Bernstein radius. No sample can clear an equality,
or a bound on which nearly every episode lies, so those are judged by the distance: `n` episodes show
`√D ≤ √D̂ + √(log(1/risk) / n)`, which is the Chernoff bound both for Gaussian means and for rare failures.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from telicjax.core.logspace import log_normalize, logsumexp, safe_divide
from telicjax.numerics.implicit import detach
from telicjax.numerics.loop import when
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.telic.experiences.sampled import SampledExperiences
from telicjax.telic.projection.project import telic_distance
from telicjax.telic.state import TelicState

RISK = 1e-3
"""The chance that any of a run's tests passes a policy that it should not."""
RESOLUTION = 2e-3
"""The default tolerance, in nats for each feature whose bounds cannot be cleared."""

EPISODES = 30_000
"""The fewest in a test. A longer list is projected in three stages, which take far longer to compile."""

_LEAST_BATCHES = 16
# In standard deviations of one episode's feature: several times the radius of a test.
_MARGIN = 0.2
# Testing may draw about this many batches for each update.
_EFFORT = 4


class Evidence(NamedTuple):
    """What a run's tests have found.

    Attributes:
        shown: whether the last one passed.
        bound: an upper confidence bound on the distance.
        distance: its estimate.
        tests: how many there have been.
        due: the first step at which there may be another.
        worst: the least slack of any episode since the first, so that a rare loss is not forgotten.
        steps: the environment steps that they have drawn.
    """

    shown: Bool[Array, ""]
    bound: Float[Array, ""]
    distance: Float[Array, ""]
    tests: Int[Array, ""]
    due: Int[Array, ""]
    worst: Float[Array, "2 K"]
    steps: Float[Array, ""]

    @classmethod
    def none(cls, state: TelicState, dtype: jnp.dtype) -> "Evidence":
        """Before the first batch."""
        unknown, zero = jnp.full((), jnp.nan, dtype), jnp.int32(0)
        worst = jnp.full((2, len(state.lower)), jnp.inf, dtype)
        return cls(jnp.bool_(False), unknown, unknown, zero, zero, worst, jnp.zeros((), dtype))


def margin_penalty(samples: FiniteExperiences, state: TelicState, scale_of: FiniteExperiences) -> Array:
    """A loss that goes on pulling the means inward at the state's edge, where the distance stops.

    It is in nats, as if the bounds were a margin further in, measured by the spread of `scale_of`.
    """
    fixed = detach(scale_of)
    spread = _mean_and_spread(fixed.probs, fixed.features - fixed.features[:1])[1]
    slack, bounded = _slack(samples.features, state)
    inside = safe_divide(jnp.sum(samples.probs[:, None, None] * slack, 0), spread[None])
    margin = jnp.minimum(_MARGIN, safe_divide(jax.lax.stop_gradient(state.upper - state.lower) / 2, spread))
    short = jnp.where(bounded & (spread > 0)[None], jnp.maximum(margin[None] - inside, 0), 0)
    pull = jnp.minimum(short, margin[None])
    return jnp.sum(pull * (short - pull / 2))


def examine(
    evidence: Evidence,
    batch: SampledExperiences,
    distance: Array,
    draw: Callable[[PRNGKeyArray], SampledExperiences],
    state: TelicState,
    tolerance: Array | None,
    *,
    step: Array,
    steps: int,
    key: PRNGKeyArray,
    episodes: int = EPISODES,
    on_edge: bool = False,
) -> Evidence:
    """Test the policy on new batches from `draw`, if this one, at this distance, gives hope of a pass.

    Without a tolerance every bound must be cleared that can be, unless the policy is meant to be `on_edge`.
    `draw` must carry no derivative.
    """
    batch, distance, state = detach((batch, distance, state))
    (size, features), dtype = batch.features.shape, evidence.bound.dtype
    pooled = max(math.ceil(episodes / size), _LEAST_BATCHES)
    # A test that is still undecided may go on for more rounds as the run gets longer.
    rounds = jnp.maximum(_EFFORT * step // pooled, 1)
    # These shares of the risk sum to 1 over all tests, their rounds and their bounds.
    tests = evidence.tests.astype(dtype)
    surprise = jnp.log((tests + 1) * (tests + 2) * rounds * (2 * features + 1) / RISK)
    limits = rounds * pooled, max(_EFFORT * steps, pooled)
    test = _Test(state, tolerance, surprise, size, pooled, *limits, on_edge)

    def run(evidence: Evidence) -> Evidence:
        def extend(carry: tuple) -> tuple:
            tally, pool, used, _, _ = carry
            fresh = draw(jax.random.fold_in(key, tally.batches))
            new = _log_weights(fresh), fresh.features
            pool = jax.tree.map(lambda old, x: old.at[tally.batches % pooled].set(x), pool, new)
            tally = _merged(tally, _tally(fresh, state, dtype))
            decided = (tally.batches % pooled == 0) & test.settled(tally)
            used += fresh.rollouts.mask.sum(dtype=dtype)
            return tally, pool, used, decided, ~decided & test.hopeful(tally) & (tally.batches < test.limit)

        empty = jax.tree.map(jnp.zeros_like, seen)._replace(worst=seen.worst, best=seen.worst)
        pool = jax.tree.map(
            lambda x: jnp.zeros((pooled, *x.shape), x.dtype), (_log_weights(batch), batch.features)
        )
        tally, (log_weights, values), used, decided, _ = jax.lax.while_loop(
            lambda carry: carry[-1], extend, (empty, pool, evidence.steps, jnp.bool_(False), wanted)
        )
        log_probs = log_normalize(log_weights.reshape(-1))
        # Measured from a bound, rare failures are not lost in the rounding of a large mean.
        origin = jnp.where(jnp.isfinite(state.lower), state.lower, jnp.nan_to_num(state.upper, posinf=0))
        values, cleared = values.reshape(-1, features) - origin[None], test.cleared(tally).all()
        # Invalid input costs the solver no step.
        samples = FiniteExperiences(jnp.where(decided & ~cleared, log_probs, jnp.nan), values)
        found = telic_distance(samples, TelicState(state.lower - origin, state.upper - origin))
        found = jnp.where(cleared, 0, found).astype(dtype)
        bound = jnp.where(cleared, 0, test.bound(found, tally, jnp.exp(-log_probs.max())))
        return Evidence(
            decided & (bound <= test.allowed(tally)),
            jnp.where(decided, bound, evidence.bound).astype(dtype),
            jnp.where(decided, found, evidence.distance),
            evidence.tests + 1,
            step + 1 + tally.batches // _EFFORT,
            tally.worst,
            used,
        )

    seen = _tally(batch, state, dtype)
    seen = seen._replace(worst=jnp.minimum(seen.worst, evidence.worst))
    near = jnp.sqrt(distance) <= jnp.sqrt(test.allowed(seen)) + math.sqrt(features / size)
    wanted = near & test.hopeful(seen) & ((step == steps) | (step >= evidence.due))
    evidence = evidence._replace(
        bound=test.bound(distance, seen, size).astype(dtype),
        distance=distance.astype(dtype),
        worst=jnp.where(evidence.tests > 0, seen.worst, evidence.worst),
    )
    return when(wanted, run, evidence)


class _Tally(NamedTuple):
    """The weighted slack of episodes in each lower and upper bound, and the share with none."""

    batches: Int[Array, ""]
    mean: Float[Array, "2 K"]
    spread: Float[Array, "2 K"]
    worst: Float[Array, "2 K"]
    best: Float[Array, "2 K"]
    on_bound: Float[Array, "2 K"]


class _Test(NamedTuple):
    """The rules of one test, which pools `pooled` batches of `size` at a time, and draws at most `limit`.

    `final_limit` is that of a test at the run's last step.
    """

    state: TelicState
    tolerance: Array | None
    surprise: Array
    size: int
    pooled: int
    limit: Array
    final_limit: int
    on_edge: bool

    def radius(self, tally: _Tally, batches: ArrayLike) -> Array:
        rate = self.surprise / self.size / batches
        return tally.spread * jnp.sqrt(2 * rate) + (tally.mean - tally.worst) * rate

    def free(self) -> Array:
        return jnp.isinf(jnp.stack([self.state.lower, self.state.upper]))

    def cleared(self, tally: _Tally) -> Array:
        return self.free() | (tally.mean > self.radius(tally, tally.batches))

    def tight(self, tally: _Tally) -> Array:
        """The bounds that leave no room to be cleared."""
        narrow = (self.state.upper - self.state.lower)[None] <= 4 * self.radius(tally, self.final_limit)
        return ~self.free() & (narrow | (tally.on_bound >= 0.99) | self.on_edge)

    def allowed(self, tally: _Tally) -> Array:
        default = RESOLUTION * jnp.maximum(self.tight(tally).any(0).sum(), 1)
        return default if self.tolerance is None else self.tolerance

    def bound(self, distance: Array, tally: _Tally, episodes: ArrayLike) -> Array:
        others = jnp.maximum(jnp.sum(~self.cleared(tally).all(0)) - 1, 0)
        noise = (jnp.sqrt(self.surprise) + jnp.sqrt(others / 2)) / jnp.sqrt(episodes)
        return (jnp.sqrt(distance) + noise) ** 2

    def hopeful(self, tally: _Tally) -> Array:
        """Whether a pass is within one standard error. Giving up early can only lower the risk."""
        mean = tally.mean + tally.spread / jnp.sqrt(tally.batches.astype(tally.mean.dtype) * self.size)
        return self._passes(tally, mean, self.free() | (mean > self.radius(tally, self.limit)))

    def settled(self, tally: _Tally) -> Array:
        """Whether only the distance is left to check."""
        return self._passes(tally, tally.mean, self.cleared(tally))

    def _passes(self, tally: _Tally, mean: Array, cleared: Array) -> Array:
        # Bernstein's inequality bounds the distance from below, one bound at a time.
        deficit = jnp.maximum(-mean, 0)
        scale = jnp.hypot(tally.spread, jnp.sqrt(deficit) * jnp.sqrt(jnp.abs(tally.best - tally.mean) / 3))
        room = jnp.sqrt(self.allowed(tally)) - jnp.sqrt(self.surprise / (self.size * self.pooled))
        near = deficit <= math.sqrt(2) * scale * room
        excused = self.tight(tally) if self.tolerance is None else True
        return jnp.all(cleared | (excused & near & (room > 0)))


def _slack(features: Float[Array, "N K"], state: TelicState) -> tuple[Float[Array, "N 2 K"], Array]:
    """How far inside each bound the episodes are, which is 0 for an infinite one, and the finite bounds."""
    bounds = jnp.stack([state.lower, -state.upper])
    bounded = jnp.isfinite(bounds)
    slack = jnp.stack([features, -features], 1) - jnp.where(bounded, bounds, 0)[None]
    return jnp.where(bounded[None], slack, 0), bounded


def _log_weights(batch: SampledExperiences) -> Array:
    """Importance weights of mean 1. Scaling each batch's to that exactly would bias small batches."""
    return batch.samples.log_probs + logsumexp(batch.log_weights)


def _mean_and_spread(probs: Array, values: Array) -> tuple[Array, Array]:
    def average(values: Array) -> Array:
        return jnp.tensordot(probs, values, 1, precision="highest")

    mean = average(values)
    # Squares in the user's units could overflow.
    size = jnp.abs(values - mean[None]).max(0)
    return mean, size * jnp.sqrt(average(safe_divide(values - mean[None], size[None]) ** 2))


def _tally(batch: SampledExperiences, state: TelicState, dtype: jnp.dtype) -> _Tally:
    weights, slack = jnp.exp(_log_weights(batch))[:, None, None], _slack(batch.features, state)[0]
    rounding = 16 * jnp.finfo(batch.features.dtype).eps * jnp.abs(batch.features)[:, None]
    on_bound = jnp.sum(weights * (jnp.abs(slack) <= rounding), 0) / weights.sum()
    slack = weights * slack
    moments = _mean_and_spread(jnp.full(len(slack), 1 / len(slack), slack.dtype), slack)
    return _Tally(jnp.int32(1), *(x.astype(dtype) for x in (*moments, slack.min(0), slack.max(0), on_bound)))


def _merged(old: _Tally, new: _Tally) -> _Tally:
    share, change = 1 / (old.batches + 1).astype(old.mean.dtype), new.mean - old.mean
    newer = jnp.sqrt(share) * jnp.hypot(new.spread, jnp.sqrt(1 - share) * change)
    return _Tally(
        old.batches + 1,
        old.mean + share * change,
        jnp.hypot(jnp.sqrt(1 - share) * old.spread, newer),
        jnp.minimum(old.worst, new.worst),
        jnp.maximum(old.best, new.best),
        old.on_bound + share * (new.on_bound - old.on_bound),
    )
