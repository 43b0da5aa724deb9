"""The trajectories of a tabular policy in a finite environment, handled exactly without listing them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import (
    Valid,
    as_float,
    is_traced,
    require_count,
    require_finite,
    require_shape,
)
from telicjax.core.information import Cumulants
from telicjax.core.logspace import normalize
from telicjax.core.sharding import jit
from telicjax.mdp.moments import quick_cumulants
from telicjax.mdp.paths import Paths, Weights, edges_first, policy_paths
from telicjax.mdp.recursions import action_divergence, escapes, log_path_sum, path_cumulants
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import when
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.experiences.additive import AbstractAdditive
from telicjax.telic.experiences.base import (
    require_untilted,
)
from telicjax.telic.experiences.causal import CausalExperiences
from telicjax.telic.temporal.automaton import Automaton
from telicjax.worlds.environment import Environment


class MarkovExperiences(AbstractAdditive):
    """Episodes of up to `horizon` actions (Amir et al., Eq. 4), whose features are sums over their steps.

    `features` is `[S, K]` for the state arrived at, `[S, A, K]` for the state and action, or `[S, A, S, K]`
    for the transition. With `per_successor=True` it is `[S, A, M, K]`, laid out like `env.successors`.
    The cost is proportional to `horizon × S × A × M`.

    Attributes:
        tilt: the multipliers by which the episodes have been reweighted, if they are a projection.

    Examples:
        >>> env, policy = tx.GridWorld.from_text("S.").environment, tx.TabularPolicy.uniform(2, 4)
        >>> print(tx.MarkovExperiences(policy, env, [[0], [1]], horizon=2).moments)  # 1/4 + 3/8
        [0.625]
    """

    policy: TabularPolicy
    env: Environment
    features: Float[Array, "S K"] | Float[Array, "S A #M K"]
    tilt: Float[Array, " K"] | None
    horizon: int = eqx.field(static=True)
    _bonus: Float[Array, " S"] | Float[Array, "S A #M"] | None = eqx.field(repr=False)
    _same_outcomes: bool = eqx.field(static=True, repr=False)

    def __init__(
        self,
        policy: TabularPolicy,
        env: Environment,
        features: Float[ArrayLike, "S ... K"],
        horizon: int,
        *,
        per_successor: bool = False,
    ) -> None:
        if not isinstance(policy, TabularPolicy):
            raise TypeError(f"policy must be a TabularPolicy, not {type(policy).__name__}; see tabulate")
        require_shape("policy", policy.logits, env.legal.shape)
        self.policy, self.env, self.tilt, self._bonus = policy, env, None, None
        self.features = _outcome_features(as_float(features), env, per_successor)
        self.horizon = require_count("horizon", horizon, least=0)
        self._same_outcomes = self.features.ndim == 2 and actions_share_outcomes(env)
        self.valid()

    def divergence(self, other: "MarkovExperiences") -> Float[Array, ""]:
        shape = self.env.probs.shape
        if not isinstance(other, MarkovExperiences) or (other.env.probs.shape, other.horizon) != (
            shape,
            self.horizon,
        ):
            raise ValueError("other must be MarkovExperiences with the same horizon and layout of successors")
        return _divergence(self, other)

    def causal(self) -> CausalExperiences:
        require_untilted(self)
        return CausalExperiences(
            self.policy, self.env, self.features, self.horizon, actions_share_outcomes(self.env)
        )

    def policy_divergence(self) -> Float[Array, ""]:
        log_policy = self.policy.log_probs_within(self.env.legal)
        return action_divergence(self._episodes(self._plus()), log_policy.T, self.horizon)

    def valid(self) -> Valid:
        return (
            self.policy.valid(self.env.legal) & self.env.valid() & require_finite("features", self.features)
        )

    def _log_total(self, bonus: Array) -> Float[Array, ""]:
        return log_path_sum(self._paths(bonus), self.horizon)

    def _carried(self, bonus: Array, features: Array, quickly: bool) -> Cumulants:
        paths = self._paths(bonus)
        on_edges, on_arrival = self._on_edges(features, paths), features.T if features.ndim == 2 else None
        if not quickly:
            return path_cumulants(paths, on_edges, self.horizon)
        quick, right = quick_cumulants(paths, on_edges, on_arrival, self.horizon)
        return when(~right, lambda _: path_cumulants(paths, on_edges, self.horizon), quick)

    def _max_distance(self, bonus: Array) -> Float[Array, ""]:
        paths = self._paths(bonus)
        # No path is less likely than the least weight at every step, out of a total of at most the greatest.
        edges, start = paths.edges.exact_log, paths.start.exact_log
        step = jnp.maximum(edges.max() + np.log(len(edges)), 0) - jnp.where(edges > -jnp.inf, edges, 0).min()
        return self.horizon * step - jnp.where(start > -jnp.inf, start, 0).min()

    def _on_edges(self, features: Array, paths: Paths) -> Float[Array, "K J S"]:
        on_edges = jax.vmap(lambda feature: edges_first(self._by_outcome(feature), self.env), -1)(features)
        return on_edges[:, : len(paths.successors)]

    def _episodes(self, bonus: Array) -> Paths:
        """The graph with an edge for each action and outcome."""
        return policy_paths(self.policy, self.env, self._by_outcome(bonus))

    def _paths(self, bonus: Array) -> Paths:
        """The same with one edge for each outcome, if the features cannot tell the actions apart."""
        paths = self._episodes(bonus)
        if not self._same_outcomes:
            return paths
        states, actions, slots = self.env.probs.shape
        edges = Weights(*(part.reshape(actions, slots, states) for part in paths.edges)).total()
        # An environment swapped in later may not share outcomes, and must not give a plausible answer.
        still = jnp.all(paths.successors.reshape(actions, slots, states) == paths.successors[None, :slots])
        return Paths(
            paths.successors[:slots], edges._replace(log=jnp.where(still, edges.log, jnp.nan)), paths.start
        )


def by_changes(
    policy: TabularPolicy, env: Environment, final: Float[Array, "S K"], horizon: int, tilt: Array | None
) -> MarkovExperiences:
    """Episodes whose features are those of their last state less those of their first: sums of changes.

    `tilt` applies to the last state's own, and so reweights the first state too.
    """
    if tilt is not None:
        bonus = matmul(final, tilt)
        bonus -= jax.lax.stop_gradient(jnp.where(env.initial > 0, bonus, -jnp.inf).max())
        env = env.starting_from(normalize(env.initial * jnp.exp(jnp.minimum(bonus, 0))))
    changes = final[env.successors] - final[:, None, None]
    markov = MarkovExperiences(policy, env, changes, horizon, per_successor=True)
    return markov if tilt is None else markov.tilted(tilt)


def causal_by_changes(
    policy: TabularPolicy,
    env: Environment,
    final: Array,
    horizon: int,
    shared: bool,
    contexts: Automaton | Array,
) -> CausalExperiences:
    """The causal experiences whose features are those of the last state."""
    changes = by_changes(policy, env, final, horizon, None).features
    return CausalExperiences(
        policy, env, changes, horizon, shared, matmul(normalize(env.initial), final), contexts
    )


def actions_share_outcomes(env: Environment) -> bool:
    """Whether all actions in a state differ only in their odds, as they do in a slippery grid."""
    if env.probs.shape[-1] == 1 or is_traced((env.successors, env.done)):
        return False
    return all(np.all(part == part[:, :1]) for part in map(np.asarray, (env.successors, env.done)))


def _outcome_features(features: Array, env: Environment, per_successor: bool) -> Array:
    states, actions, slots = env.probs.shape
    if per_successor:
        require_shape("features", features, (states, actions, slots, "K"))
        return features
    require_shape("features", features, (states, "K"), (states, actions, "K"), (states, actions, states, "K"))
    if features.ndim == 2:
        return features
    if features.ndim == 3:
        return features[:, :, None]
    return jnp.take_along_axis(features, env.successors[..., None], axis=2)


@jit
def _divergence(ours: MarkovExperiences, theirs: MarkovExperiences) -> Array:
    """The expected log-ratio of weights along a path, which is a directional derivative of the path sum."""
    p, q = (experiences._episodes(experiences._plus()) for experiences in (ours, theirs))

    def total(edges: Array, start: Array) -> Array:
        moved = Paths(p.successors, p.edges._replace(log=edges), p.start._replace(log=start))
        return log_path_sum(moved, ours.horizon)

    ratios = p.edges.log_ratio(q.edges), p.start.log_ratio(q.start)
    log_total, expected = jax.jvp(total, (p.edges.log, p.start.log), ratios)
    value = expected - (0.0 if ours.tilt is None else log_total) + theirs._log_normalizer()
    return jnp.where(escapes(p, q, ours.horizon), jnp.inf, value)
