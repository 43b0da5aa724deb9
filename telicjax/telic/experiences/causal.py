"""Experiences that a tilt changes only through the policy."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from telicjax.core.checks import Valid, as_float, require_finite
from telicjax.core.information import Cumulants, non_negative
from telicjax.core.logspace import normalize
from telicjax.core.sharding import jit
from telicjax.mdp.paths import Weights, policy_paths
from telicjax.mdp.recursions import backward, escapes
from telicjax.mdp.soft_bellman import Dynamics, SoftCumulants, SoftValues, expected_total, with_end
from telicjax.numerics.linear.compensated import Pair
from telicjax.numerics.linear.dense import matmul
from telicjax.policies.stepwise import StepPolicy
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.experiences.additive import AbstractAdditive
from telicjax.telic.experiences.base import AbstractExperiences, Precise, Refined, Standard
from telicjax.telic.temporal.automaton import Automaton
from telicjax.telic.temporal.policy import AutomatonPolicy
from telicjax.worlds.environment import Environment


class CausalExperiences(AbstractAdditive):
    """What `.causal()` makes of Markov, temporal, bandit and arrival experiences.

    Their projection minimizes the KL of Amir et al., Eq. 7, over the experiences of policies alone, which may
    depend on the whole history. The minimum is global, and infeasibility is a proof for every policy. In
    the dual, `log Z` becomes `E[V_0]`, where `V_t(s) = log Σ_a π₀(a|s) exp E[λ·f + V_t+1(s')]`.

    Attributes:
        default: `π₀`, over the states of `env`, which include an automaton's or the goal.
        tilt: the multipliers by which the policy has been tilted, if these are a projection.

    Examples:
        >>> pulls = tx.BanditExperiences([0.5, 0.5], tx.Bandit([0.75, 0.25]))
        >>> nearest = tx.project(pulls.causal(), tx.TelicState(lower=0.625))
        >>> print(f"{nearest.distance:.4f}", nearest.experiences.policy.probs[0, 0].round(3))
        0.1308 [0.75 0.25]
    """

    default: TabularPolicy
    env: Environment
    features: Float[Array, "S K"] | Float[Array, "S A #M K"]
    horizon: int = eqx.field(static=True)
    _shared: bool = eqx.field(static=True, repr=False)
    _at_start: Float[Array, " K"] = eqx.field(repr=False)
    _contexts: Automaton | Int[Array, " G"] | None = eqx.field(repr=False)
    tilt: Float[Array, " K"] | None
    _bonus: Array | None = eqx.field(repr=False)

    def __init__(
        self,
        default: TabularPolicy,
        env: Environment,
        features: Array,
        horizon: int,
        shared: bool,
        at_start: Array | None = None,
        contexts: Automaton | Array | None = None,
    ) -> None:
        """`shared` is as for `Dynamics`, and `at_start` is the features' mean before any step."""
        self.default, self.env, self.features, self.horizon = default, env, features, horizon
        self._at_start = jnp.zeros(self.n_features, features.dtype) if at_start is None else at_start
        self._shared, self._contexts, self.tilt, self._bonus = shared, contexts, None, None

    @property
    def policy(self) -> StepPolicy | AutomatonPolicy:
        """The policy that has these experiences, `π_t ∝ π₀ exp Q_t`.

        Its `probs` are `[T, S, A]`, or `[T, Q, S, A]` with the automaton of temporal goals, or `[T, G, S, A]`
        for the goals of arrival experiences.
        """
        return _policy(self)

    def causal(self) -> Self:
        return self

    def log_partition(self, multipliers: Float[Array, " K"] | Refined) -> Float[Array, ""]:
        plain = multipliers.high if isinstance(multipliers, Refined) else as_float(multipliers)
        return super().log_partition(multipliers) + matmul(plain, self._at_start)

    def cumulants(self, multipliers: Float[Array, " K"]) -> Cumulants:
        value, mean, curvature = super().cumulants(multipliers)
        return Cumulants(value + matmul(multipliers, self._at_start), mean + self._at_start, curvature)

    def precisely(self, multipliers: Pair) -> Precise:
        (value, divergence, mean, magnitude, root), start = super().precisely(multipliers), self._at_start
        return Precise(
            value.plus(matmul(multipliers.high, start)), divergence, mean + start, magnitude + start, root
        )

    def standardized(self) -> Standard:
        standard = super().standardized()
        model = eqx.tree_at(lambda e: e._at_start, standard.experiences, self._at_start / standard.scale)
        return standard._replace(experiences=model)

    def divergence(self, other: AbstractExperiences) -> Float[Array, ""]:
        other = other.causal()
        layout = self.env.probs.shape, self.horizon
        if not isinstance(other, CausalExperiences) or (other.env.probs.shape, other.horizon) != layout:
            raise ValueError("other must have the same horizon and layout of successors")
        return _divergence(self, other)

    def policy_divergence(self) -> Float[Array, ""]:
        return self.divergence(
            CausalExperiences(self.default, self.env, self.features, self.horizon, self._shared)
        )

    def valid(self) -> Valid:
        return (
            self.default.valid(self.env.legal) & self.env.valid() & require_finite("features", self.features)
        )

    def _log_total(self, bonus: Array) -> Float[Array, ""]:
        return backward(self._values(bonus), self.horizon)

    def _carried(self, bonus: Array, features: Array, quickly: bool) -> Cumulants:
        return backward(SoftCumulants(self._values(bonus), jax.vmap(self._mean, -1)(features)), self.horizon)

    def _max_distance(self, bonus: Array) -> Float[Array, ""]:
        log_policy = self.default.log_probs_within(self.env.legal)
        spread = jnp.maximum(bonus.max(), 0) - jnp.minimum(bonus.min(), 0)
        return self.horizon * (spread - jnp.where(log_policy > -jnp.inf, log_policy, 0).min())

    def _mean(self, values: Array) -> Float[Array, "A S"]:
        """The mean over each action's outcomes, which is all of a feature that a policy can aim at."""
        values = self._by_outcome(values)
        if values.shape[-1:] in ((), (1,)):
            return jnp.broadcast_to(values, (*self.env.legal.shape, 1))[..., 0].T
        return jnp.sum(normalize(self.env.probs) * values, -1).T

    def _values(self, bonus: Array) -> SoftValues:
        logits = self.default.log_probs_within(self.env.legal).T + self._mean(bonus)
        dtype = jnp.result_type(logits, self.env.probs)
        return SoftValues(Dynamics.of(self.env, self._shared, dtype), logits.astype(dtype))


@jit
def _policy(experiences: CausalExperiences) -> StepPolicy | AutomatonPolicy:
    contexts, horizon = experiences._contexts, experiences.horizon
    logits = experiences._values(experiences._plus()).log_policy(horizon)[..., :-1].swapaxes(1, 2)
    if contexts is None:
        return StepPolicy(logits)
    count = contexts.n_states if isinstance(contexts, Automaton) else len(contexts)
    policy = StepPolicy(logits.reshape(horizon, count, logits.shape[1] // count, logits.shape[2]))
    return AutomatonPolicy(policy, contexts) if isinstance(contexts, Automaton) else policy  # pyright: ignore[reportCallIssue]


@jit
def _divergence(ours: CausalExperiences, theirs: CausalExperiences) -> Array:
    pair, horizon = (ours, theirs), ours.horizon
    values = [e._values(e._plus()) for e in pair]
    mine, other = (Weights.of(jnp.ones(()), part.log_policy(horizon)) for part in values)
    outcomes = Weights.of(normalize(ours.env.probs)).log_ratio(Weights.of(normalize(theirs.env.probs)))
    costs = mine.log_ratio(other) + with_end(ours._mean(outcomes))[None]
    # A tilt changes no policy's support, so the defaults show whether the divergence is finite.
    p, q = (policy_paths(e.default, e.env) for e in pair)
    value = expected_total(values[0].dynamics, jnp.exp(mine.log), costs)
    value += jnp.sum(normalize(ours.env.initial) * p.start.log_ratio(q.start))
    return jnp.where(escapes(p, q, horizon), jnp.inf, non_negative(value))
