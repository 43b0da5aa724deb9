"""The experiences of temporal goals, handled exactly on environment × automaton."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.checks import Valid, is_traced, require_count, require_shape
from telicjax.core.logspace import logsumexp
from telicjax.core.sharding import jit
from telicjax.mdp.absorption import Links, links_of
from telicjax.policies.acting import PolicyLike, tabulate
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.experiences.base import AbstractTilted, Standard, require_untilted
from telicjax.telic.experiences.causal import CausalExperiences
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.telic.experiences.markov import (
    MarkovExperiences,
    actions_share_outcomes,
    by_changes,
    causal_by_changes,
)
from telicjax.telic.temporal.automaton import Automaton, Goals, as_automaton
from telicjax.telic.temporal.outcomes import log_outcome_probs
from telicjax.telic.temporal.policy import AutomatonPolicy
from telicjax.worlds.environment import Environment


class TemporalExperiences(AbstractTilted):
    """Episodes of up to `horizon` actions, with one feature per temporal goal: 1 if it holds, else 0.

    `goals` is a goal, a list of goals or their `Automaton`. `policy` has no memory (a `TabularPolicy` of
    shape `[S, A]`, or a network), or has the automaton's (shape `[Q, S, A]`, or an `AutomatonPolicy`). The
    cost is proportional to `horizon × Q × S` and to the number of ways in which several goals can turn out.

    Attributes:
        tilt: the multipliers by which the episodes have been reweighted, if they are a projection.

    Examples:
        >>> env, policy = tx.GridWorld.from_text("S..").environment, tx.TabularPolicy.uniform(3, 4)
        >>> print(tx.TemporalExperiences(policy, env, tx.reach(2), horizon=2).moments.round(4))
        [0.0625]
    """

    policy: TabularPolicy
    env: Environment
    automaton: Automaton
    tilt: Float[Array, " K"] | None
    links: Links | None
    horizon: int = eqx.field(static=True)

    def __init__(
        self, policy: PolicyLike, env: Environment, goals: "Goals | Automaton", horizon: int
    ) -> None:
        if not isinstance(env, Environment):
            raise TypeError(f"env must be an Environment, not {type(env).__name__}; see SampledExperiences")
        self.horizon = require_count("horizon", horizon, least=0)
        self.env, self.automaton, self.tilt = env, as_automaton(goals, env), None
        self.automaton.require_fits(env)
        self.policy, self.links = _as_table(policy, env, self.automaton), links_of(env)
        self.valid()

    @property
    def n_features(self) -> int:
        return self.automaton.outcomes.shape[-1]

    @property
    def outcomes(self) -> FiniteExperiences:
        """The distribution over which of the goals hold, which is all that a projection needs."""
        return _outcomes(self)

    @property
    def log_probability(self) -> Float[Array, " K"]:
        """The log-probability of each goal, however small."""
        return _log_probability(self)

    def log_partition(self, multipliers: Float[Array, " K"]) -> Float[Array, ""]:
        return self.outcomes.log_partition(multipliers)

    def standardized(self) -> Standard:
        return self.outcomes.standardized()._replace(counts=True)

    def divergence(self, other: "TemporalExperiences") -> Float[Array, ""]:
        if (
            not isinstance(other, TemporalExperiences)
            or other.automaton.table.shape != self.automaton.table.shape
        ):
            raise ValueError("other must be TemporalExperiences of the same goals")
        return _divergence(self, other)

    def causal(self) -> CausalExperiences:
        require_untilted(self)
        return _causal(self, actions_share_outcomes(self.env))

    def policy_divergence(self) -> Float[Array, ""]:
        return by_changes(*_on_product(self), self.tilt).policy_divergence()

    def valid(self) -> Valid:
        return self.policy.valid(self.env.legal) & self.env.valid() & self.automaton.valid()


def _as_table(policy: PolicyLike, env: Environment, automaton: Automaton) -> TabularPolicy:
    if isinstance(policy, AutomatonPolicy):
        same = eqx.tree_equal(policy.automaton, automaton)
        if not is_traced(same) and not same:
            raise ValueError(
                "policy remembers another automaton than that of the goals; use SampledExperiences"
            )
        table = tabulate(policy.policy, automaton.n_states, env.n_states)
        policy = TabularPolicy(jnp.where(same, table.logits, jnp.nan))
    elif not isinstance(policy, TabularPolicy):
        policy = tabulate(policy, env.n_states)
    require_shape("policy", policy.logits, env.legal.shape, (automaton.n_states, *env.legal.shape))
    return policy


@jit
def _divergence(ours: TemporalExperiences, theirs: TemporalExperiences) -> Array:
    if all(e.tilt is None and e.policy.logits.ndim == 2 for e in (ours, theirs)):
        blank = jnp.zeros_like(ours.env.initial)[:, None]
        pair = [MarkovExperiences(e.policy, e.env, blank, e.horizon) for e in (ours, theirs)]
    else:
        pair = [by_changes(*_on_product(e), e.tilt) for e in (ours, theirs)]
    return pair[0].divergence(pair[1])


def _on_product(experiences: TemporalExperiences) -> tuple[TabularPolicy, Environment, Array, int]:
    """The policy, the dynamics and which goals hold, by state of environment × automaton; and the horizon."""
    automaton, env = experiences.automaton, experiences.env
    logits = jnp.broadcast_to(experiences.policy.logits, (automaton.n_states, *env.legal.shape))
    product, holds = automaton.product(env), jnp.repeat(automaton.holds.astype(logits.dtype), env.n_states, 0)
    return TabularPolicy(logits.reshape(product.legal.shape)), product, holds, experiences.horizon


@jit
def _causal(experiences: TemporalExperiences, shared: bool) -> CausalExperiences:
    policy, product, holds, horizon = _on_product(experiences)
    policy = TabularPolicy(jnp.where(experiences.valid(), policy.logits, jnp.nan))
    return causal_by_changes(policy, product, holds, horizon, shared, experiences.automaton)


@jit
def _outcomes(experiences: TemporalExperiences) -> FiniteExperiences:
    automaton, env = experiences.automaton, experiences.env
    log_policy = experiences.policy.log_probs_within(env.legal)
    log_probs = log_outcome_probs(log_policy, env, automaton, experiences.links, experiences.horizon)
    log_probs = jnp.where(experiences.valid(), log_probs, jnp.nan)
    outcomes = FiniteExperiences(log_probs, automaton.outcomes.astype(log_probs.dtype))
    return outcomes if experiences.tilt is None else outcomes.tilted(experiences.tilt)


@jit
def _log_probability(experiences: TemporalExperiences) -> Array:
    log_probs = experiences.outcomes.log_probs[:, None]
    return logsumexp(jnp.where(experiences.automaton.outcomes, log_probs, -jnp.inf), 0)
