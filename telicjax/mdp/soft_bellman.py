"""The soft Bellman recursion, in which a bonus tilts the policy and leaves the dynamics as they are.

    Q_t(s, a) = bonus(s, a) + E[V_t+1(s')],    V_t(s) = log Σ_a π₀(a|s) exp Q_t(s, a).

`E[V_0]` is convex in the bonus. Its gradient in a multiplier is that feature's mean under the tilted policy,
and its Hessian is the sum over steps of the covariance, over actions, of the features still to come.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from telicjax.core.arrays import fold, gather, rows_of, total_of
from telicjax.core.information import Cumulants
from telicjax.core.logspace import normalize
from telicjax.mdp.paths import whole
from telicjax.numerics.linear.dense import symmetric
from telicjax.worlds.environment import Environment

# XLA otherwise repeats a gather or a sum inside each of the loops that use it.
_stored = jax.lax.optimization_barrier


class Dynamics(NamedTuple):
    """An environment with states last in memory, and one more state, `S`, in which ended episodes stay.

    Attributes:
        successors: with an action axis of size 1 if all actions in a state share their outcomes.
    """

    successors: Int[Array, "M #A S+1"]
    probs: Float[Array, "M A S+1"]
    start: Float[Array, " S+1"]

    @classmethod
    def of(cls, env: Environment, shared: bool, dtype: jnp.dtype) -> Self:
        """`shared` promises that the actions in each state differ only in their odds."""
        successors, probs = jnp.where(env.done, env.n_states, env.successors).T, normalize(env.probs).T
        if shared:
            # An environment swapped in later may not keep the promise, and must not give a plausible answer.
            successors, probs = successors[:, :1], jnp.where(successors == successors[:, :1], probs, jnp.nan)
        stay = jnp.zeros((*probs.shape[:2], 1), dtype).at[0].set(1)
        start = with_end(normalize(env.initial).astype(dtype))
        return cls(
            with_end(successors, env.n_states), jnp.concatenate([probs.astype(dtype), stay], -1), start
        )

    def ahead(self, values: Float[Array, " S+1"]) -> Float[Array, "A S+1"]:
        """The mean of the next state's value, after each action."""
        arrived = gather(values, self.successors)
        arrived = _stored(arrived) if arrived.shape != self.probs.shape else arrived
        return total_of(jnp.multiply, rows_of(self.probs, arrived))

    def under(self, policy: Float[Array, "A S+1"]) -> "Dynamics":
        """With one action, which is to follow the policy."""
        probs, (slots, actions, states) = self.probs * policy[None], self.successors.shape
        if actions == 1:
            probs = _stored(fold(jnp.add, probs.swapaxes(0, 1)))
        successors, probs = (x.reshape(slots * actions, 1, states) for x in (self.successors, probs))
        return Dynamics(successors, probs, self.start)


def with_end(values: Array, fill: float = 0) -> Array:
    """Values by state, along the last axis, with one for ended episodes."""
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, 1)], constant_values=fill)


class SoftValues:
    """The semiring of `V`, less a shift that keeps float32 from rounding a step's bonus away."""

    def __init__(self, dynamics: Dynamics, logits: Float[Array, "A S"]) -> None:
        """`logits` is `log π₀ + bonus`."""
        self.dynamics, self.origin = dynamics, jnp.argmax(dynamics.start)
        self.logits = with_end(logits, -jnp.inf).at[0, -1].set(0)
        self.first = (jnp.zeros_like(dynamics.start), jnp.zeros((), logits.dtype))

    def step(self, carry: tuple) -> tuple:
        return self.with_policy(carry)[0]

    def with_policy(self, carry: tuple) -> tuple[tuple, Float[Array, "A S+1"], Float[Array, "A S+1"]]:
        """The carry one step earlier, and that step's policy as probabilities and as their logarithms."""
        values, shift = carry
        extra = whole(values[self.origin])
        logits = self.logits + self.dynamics.ahead(values - extra)
        peak = jax.lax.stop_gradient(fold(jnp.maximum, logits))
        odds = jnp.exp(logits - peak[None])
        total = fold(jnp.add, odds)
        log_total = jnp.log(total)
        return (peak + log_total, shift + extra), odds / total[None], logits - peak[None] - log_total[None]

    def finish(self, carry: tuple, horizon: int) -> Float[Array, ""]:
        return jnp.sum(self.dynamics.start * carry[0]) + carry[1]

    def log_policy(self, horizon: int) -> Float[Array, "T A S+1"]:
        """The tilted policy at every step."""

        def step(carry: tuple, _time: None) -> tuple[tuple, Array]:
            earlier, _, log_probs = self.with_policy(carry)
            return earlier, log_probs

        return jax.lax.scan(step, self.first, length=horizon, reverse=True)[1]


class SoftCumulants:
    """The semiring of `V` with its gradient and Hessian in the multipliers of some features."""

    def __init__(self, values: SoftValues, features: Float[Array, "K A S"]) -> None:
        self.values, self.features = values, list(with_end(features))
        self.pairs, zeros = list(zip(*np.triu_indices(len(features)), strict=True)), values.first[0]
        shift = jnp.zeros(len(features), zeros.dtype)
        self.first = (values.first, [zeros] * len(features), [zeros] * len(self.pairs), shift)

    def step(self, carry: tuple) -> tuple:
        values, means, curvatures, shift = carry
        ahead, extra = self.values.dynamics.ahead, whole(jnp.stack([m[self.values.origin] for m in means]))
        values, policy, _ = self.values.with_policy(values)
        policy = _stored(policy)
        chain = self.values.dynamics.under(policy)
        to_come = [f + ahead(mean - e) for f, mean, e in zip(self.features, means, extra, strict=True)]
        to_come = _stored(to_come)
        means = _stored([fold(jnp.add, policy * x) for x in to_come])
        gaps = [x - mean[None] for x, mean in zip(to_come, means, strict=True)]
        curvatures = [
            chain.ahead(curvature)[0] + fold(jnp.add, policy * gaps[k] * gaps[m])
            for curvature, (k, m) in zip(curvatures, self.pairs, strict=True)
        ]
        return values, means, curvatures, shift + extra

    def finish(self, carry: tuple, horizon: int) -> Cumulants:
        values, *moments, shift = carry
        start = self.values.dynamics.start
        mean, upper = (jnp.stack([jnp.sum(start * x) for x in part]) for part in moments)
        return Cumulants(self.values.finish(values, horizon), mean + shift, symmetric(upper, len(mean)))


def expected_total(
    dynamics: Dynamics, policy: Float[Array, "T A S+1"], costs: Float[Array, "T A S+1"]
) -> Array:
    """The mean sum of costs over an episode, where the policy and the costs change from step to step."""

    def step(values: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
        return fold(jnp.add, now[0] * (now[1] + dynamics.ahead(values))), None

    values, _ = jax.lax.scan(step, jnp.zeros_like(dynamics.start), (policy, costs), reverse=True)
    return jnp.sum(dynamics.start * values)
