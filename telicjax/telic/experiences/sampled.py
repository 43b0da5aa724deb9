"""Experiences estimated from rollouts, for any policy, environment and feature."""

import math
from collections.abc import Callable
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.checks import (
    Valid,
    as_float,
    as_setting,
    require,
    require_finite,
    require_key,
    require_shape,
    require_within,
)
from telicjax.core.logspace import log_normalize, logsumexp, safe_divide, weighted
from telicjax.core.random import threefry_key
from telicjax.core.sharding import jit
from telicjax.core.status import Status
from telicjax.core.tracing import traced
from telicjax.numerics.implicit import detach
from telicjax.numerics.linear.dense import matmul
from telicjax.policies.acting import AbstractConditionedPolicy, PolicyLike, require_actions
from telicjax.policies.distributions import Distribution
from telicjax.policies.rollouts import Stage, World, action_space, require_sampling, simulate
from telicjax.policies.scores import environment_score, log_probability, policy_score, replay
from telicjax.policies.snapshots import runs_users_code, snapshot
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.experiences.base import AbstractTilted, Reliability, Standard
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.telic.temporal.automaton import Automaton, Goals, is_goals
from telicjax.telic.temporal.policy import AutomatonPolicy
from telicjax.worlds.environment import Environment
from telicjax.worlds.rollouts import Rollouts

Features = Callable[[Rollouts], ArrayLike] | Goals | ArrayLike


class SampledExperiences(AbstractTilted):
    """`n_samples` weighted episodes of a policy, which stand for its distribution (Amir et al., Eq. 6).

    `features` is a function of one episode of `Rollouts` that returns `K` numbers, a temporal goal or a list
    of them, or in a finite environment an array as for `MarkovExperiences`. With a `proposal`, a policy that
    makes the target common, half of the episodes are its own; the other half keep every weight below 2.

    Derivatives in the policy and in a finite environment are score-function estimates, with the sample's mean
    as baseline. A projection that rests on fewer than `min_effective` samples has `Status.TOO_FEW_SAMPLES`,
    and so has one that no weighting of the samples can meet.

    Attributes:
        policy: as it acted when the episodes were drawn, whatever its functions have read since.
        rollouts: the episodes, whose `log_probs` are those with which they were drawn.
        features: each episode's.
        log_weights: the log-ratio of each episode's probability under the policy to that.
        tilt: the multipliers by which the episodes have been reweighted, if they are a projection.
        groups: how many equal parts were drawn separately.

    Examples:
        >>> env, policy = tx.GridWorld.from_text("S..").environment, tx.TabularPolicy.uniform(3, 4)
        >>> sampled = tx.SampledExperiences(policy, env, tx.reach(2), 2, key=jax.random.key(0))
        >>> print(abs(sampled.moments - 1 / 16) < 0.015)
        [ True]
    """

    policy: PyTree
    env: Environment | None
    rollouts: Rollouts
    features: Float[Array, "N K"]
    log_weights: Float[Array, " N"]
    tilt: Float[Array, " K"] | None
    min_effective: Float[Array, ""]
    groups: int = eqx.field(static=True)

    def __init__(
        self,
        policy: PolicyLike,
        env: World,
        features: Features,
        horizon: int,
        *,
        key: PRNGKeyArray,
        n_samples: int = 4096,
        proposal: PolicyLike | None = None,
        min_effective: ArrayLike = 20.0,
    ) -> None:
        horizon, n_samples = require_sampling(env, horizon, n_samples, least=4)
        if proposal is not None and n_samples % 2:
            raise ValueError(f"n_samples must be even with a proposal, not {n_samples}")
        require_within("min_effective", min_effective, 0, math.inf)
        features = as_features(features, env)
        stage = Stage(env)
        self.policy, proposal = (
            snapshot(remembering(p, features), stage.observation) for p in (policy, proposal)
        )
        if proposal is not None:
            _require_same_actions("proposal", proposal, self.policy, env, stage.observation)
        env = stage.world(self.policy)
        measure = of_episodes("features", features, stage, self.policy, horizon)
        self.rollouts, self.features, self.log_weights = _draw(
            self.policy, proposal, env, measure, horizon, n_samples, require_key(key)
        )
        self.env = env if isinstance(env, Environment) else None
        self.tilt, self.min_effective = None, as_float(as_setting(min_effective))
        self.groups = 1 if proposal is None else 2
        self.valid()

    @property
    def n_features(self) -> int:
        return self.features.shape[-1]

    @property
    def samples(self) -> FiniteExperiences:
        """The episodes' normalized weights and features."""
        samples = FiniteExperiences(log_normalize(self.log_weights), self.features)
        return samples if self.tilt is None else samples.tilted(self.tilt)

    def reweighted(self, policy: PolicyLike) -> "SampledExperiences":
        """The same episodes, weighted for a nearby policy of the same kind.

        Unlike new samples these vary smoothly with the policy, as line searches and finite differences need.
        """
        if isinstance(self.policy, AbstractConditionedPolicy) and _has_contexts(policy):
            policy = eqx.tree_at(lambda outer: outer.policy, self.policy, policy)
        return _reweighted(self, snapshot(policy, _observation(self.rollouts)))

    def log_partition(self, multipliers: Float[Array, " K"]) -> Float[Array, ""]:
        return self.samples.log_partition(multipliers)

    def standardized(self) -> Standard:
        return self.samples.standardized()

    def divergence(self, other: "SampledExperiences") -> Float[Array, ""]:
        """`KL(self || other)`, estimated on these episodes. Both need the same environment and features."""
        if not isinstance(other, SampledExperiences):
            raise ValueError("other must be SampledExperiences in the same environment")
        return _divergence(self, other)

    def reliability(self, multipliers: Float[Array, " K"], status: Int[Array, ""]) -> Reliability:
        before = self.samples
        after = before.tilted(multipliers).probs
        shift = jnp.where(jnp.any(multipliers != 0), after - before.probs, 0)
        # A small shift onto a rare event leaves the weights even, yet rests on the few samples that gain.
        gains = jnp.maximum(shift, 0)
        effective = jnp.minimum(_effective(after), jnp.where(gains.any(), _effective(gains), jnp.inf))
        parts = shift.reshape(self.groups, -1)
        # The first-order error vanishes on the state's edge. Five times the second covers a mean that is off
        # by 4.5 of its own errors there, or failures so rare that ten were expected and none was seen.
        variance = jnp.sum((parts - parts.mean(1, keepdims=True)) ** 2) + 4 * self.n_features / effective**2
        unseen, invalid = status == Status.INFEASIBLE, status == Status.INVALID_INPUT
        few = unseen | (~invalid & ~(effective >= self.min_effective * (1 - 1e-4)))
        return Reliability(
            jnp.where(few, Status.TOO_FEW_SAMPLES, status).astype(jnp.int32),
            jnp.where(unseen, jnp.inf, jnp.sqrt(variance)),
            jnp.where(unseen, 0, effective),
        )

    def valid(self) -> Valid:
        message = "policy or env gave NaN, an observation outside its inputs, or no legal action"
        return require(
            lambda xp, w: xp.all(w < xp.inf) & xp.any(w > -xp.inf), self.log_weights, message=message
        ) & require_finite("features", self.features)


def as_features(features: Features, env: World) -> Callable[[Rollouts], ArrayLike]:
    """A function of one episode, from any of the forms that `SampledExperiences` takes."""
    if is_goals(features):
        return Automaton(cast(Goals, features), env)
    if callable(features):
        return features
    if not isinstance(env, Environment):
        raise ValueError("features must be a function of an episode or a temporal goal in a Simulator")
    table, (states, actions) = as_float(features), env.legal.shape
    require_shape("features", table, (states, "K"), (states, actions, "K"), (states, actions, states, "K"))
    require_finite("features", table)
    return eqx.Partial(_summed_over_steps, table)


def of_episodes(name: str, function: PyTree, stage: Stage, policy: PolicyLike, horizon: int) -> PyTree:
    """A function of one episode as compiled code takes it."""
    if not runs_users_code(function):
        return function

    def numbers(episode: Rollouts) -> Array:
        if (values := function(episode)) is None or isinstance(values, dict):
            raise ValueError(f"{name} must return a number or a list of them, not {type(values).__name__}")
        return jnp.asarray(values)

    return traced(numbers, stage.episode(policy, horizon), name=f"{name}(episode)")


def remembering(policy: PyTree, features: Features) -> PyTree:
    """A table with one more axis has the memory of the goals' automaton, as in `TemporalExperiences`."""
    if _has_contexts(policy) and isinstance(features, Automaton):
        return AutomatonPolicy(policy, features)  # pyright: ignore[reportCallIssue]
    return policy


def _has_contexts(policy: PolicyLike) -> bool:
    return isinstance(policy, TabularPolicy) and policy.logits.ndim == 3


def _observation(rollouts: Rollouts) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), rollouts.observations)


def _require_same_actions(
    name: str, other: PolicyLike, policy: PolicyLike, env: World | None, observation: PyTree
) -> None:
    found, wanted = (action_space(p, env, observation) for p in (other, policy))
    require_actions(name, found, wanted, "the policy that is sampled")


def _summed_over_steps(table: Array, episode: Rollouts) -> Array:
    transition = episode.states[:-1], episode.actions, episode.states[1:]
    index = transition[2:] if table.ndim == 2 else transition[: table.ndim - 1]
    return jnp.where(episode.mask[:, None], table[index], 0).sum(0)


def _effective(weights: Array) -> Array:
    return 1 / jnp.sum(safe_divide(weights, weights.sum()) ** 2)


@jit
def _draw(
    policy: PolicyLike,
    proposal: PolicyLike | None,
    env: World,
    features: Callable,
    horizon: int,
    size: int,
    key: PRNGKeyArray,
) -> tuple[Rollouts, Array, Array]:
    if proposal is None:
        rollouts = simulate(policy, env, horizon, size, key)
        own = rollouts.log_probs
    else:
        pairs = zip((policy, proposal), jax.random.split(threefry_key(key)), strict=True)
        ours, theirs = (simulate(actor, env, horizon, size // 2, key) for actor, key in pairs)
        own = jnp.append(ours.log_probs, log_probability(*detach((policy, env)), theirs))
        other = jnp.append(log_probability(*detach((proposal, env)), ours), theirs.log_probs)
        rollouts = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), ours, theirs)
        rollouts = eqx.tree_at(lambda r: r.log_probs, rollouts, jnp.logaddexp(own, other) - math.log(2))
    log_weights = (
        own - rollouts.log_probs + policy_score(policy, env, rollouts) + environment_score(env, rollouts)
    )
    values = jax.vmap(lambda episode: jnp.atleast_1d(jnp.asarray(features(episode))))(rollouts)
    if values.ndim != 2:
        raise ValueError(
            f"features must give one number or a list of them per episode, not shape {values.shape[1:]}"
        )
    if isinstance(features, Automaton):
        log_weights = jnp.where(features.valid(), log_weights, jnp.nan)
    floating = jnp.issubdtype(values.dtype, jnp.floating)
    return rollouts, values if floating else values.astype(log_weights.dtype), log_weights


@jit
def _reweighted(experiences: SampledExperiences, policy: PolicyLike) -> SampledExperiences:
    old, env, rollouts = experiences.policy, experiences.env, experiences.rollouts
    _require_same_actions("policy", policy, old, env, _observation(rollouts))
    log_weights = (
        log_probability(policy, env, rollouts) - rollouts.log_probs + environment_score(env, rollouts)
    )
    return eqx.tree_at(lambda e: (e.policy, e.log_weights), experiences, (policy, log_weights))


@jit
def _divergence(ours: SampledExperiences, theirs: SampledExperiences) -> Array:
    def step(action: Array, mine: Distribution, other: Distribution) -> Array:
        # Averaging over the action exactly is less noisy, but a tilt changes how actions are distributed.
        return mine.divergence(other) if ours.tilt is None else mine.log_prob(action) - other.log_prob(action)

    def log_tilt(experiences: SampledExperiences) -> Array | float:
        if experiences.tilt is None:
            return 0.0
        centre = jax.lax.stop_gradient(ours.features.mean(0))
        mine, own = (matmul(e.features - centre[None], experiences.tilt) for e in (ours, experiences))
        return mine - logsumexp(log_normalize(experiences.log_weights) + own)

    _require_same_actions("other", theirs.policy, ours.policy, ours.env, _observation(ours.rollouts))
    ratios = replay(step, [ours.policy, theirs.policy], ours.env, ours.rollouts)
    value = jnp.sum(weighted(ours.samples.probs, ratios + log_tilt(ours) - log_tilt(theirs)))
    return jnp.where(eqx.tree_equal(ours.env, theirs.env), value, jnp.nan)
