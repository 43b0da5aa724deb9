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
from telicjax.core.sharding import jit
from telicjax.mdp.moments import quick_cumulants
from telicjax.mdp.paths import Paths, Weights, edges_first, policy_paths
from telicjax.mdp.recursions import backward, log_path_sum, path_cumulants
from telicjax.mdp.semirings import Reachable
from telicjax.numerics.linear.compensated import Pair
from telicjax.numerics.linear.dense import matmul, square_root
from telicjax.numerics.loop import when
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.experiences.base import (
    AbstractTilted,
    Precise,
    Refined,
    Standard,
    accumulated,
    exponents,
    feature_units,
    precision_of,
    resolution_of,
)
from telicjax.worlds.environment import Environment

# Beyond this, differentiating the recursion twice is cheaper than carrying a covariance through it.
_ONE_PASS_FEATURES = 5


class MarkovExperiences(AbstractTilted):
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
        self._same_outcomes = self.features.ndim == 2 and _actions_share_outcomes(env)
        self.valid()

    @property
    def n_features(self) -> int:
        return self.features.shape[-1]

    @property
    def refinable(self) -> bool:
        return True

    def log_partition(self, multipliers: Float[Array, " K"] | Refined) -> Float[Array, ""]:
        return log_path_sum(self._paths(multipliers), self.horizon) - self._log_normalizer()

    def divergence(self, other: "MarkovExperiences") -> Float[Array, ""]:
        shape = self.env.probs.shape
        if not isinstance(other, MarkovExperiences) or (other.env.probs.shape, other.horizon) != (
            shape,
            self.horizon,
        ):
            raise ValueError("other must be MarkovExperiences with the same horizon and layout of successors")
        return _divergence(self, other)

    def tilted(self, multipliers: Float[Array, " K"] | Refined) -> "MarkovExperiences":
        bonus = exponents(self._shifted(self._units()[0]), multipliers)
        tilted = super().tilted(multipliers.high if isinstance(multipliers, Refined) else multipliers)
        return accumulated(lambda e: e._bonus, tilted, bonus)

    def standardized(self) -> Standard:
        offset, scale = self._units()
        features = self._shifted(offset) / jnp.broadcast_to(scale, self.features.shape)
        standard = eqx.tree_at(lambda e: e.features, self, features)
        paths = jax.lax.stop_gradient(standard._paths(None))
        # No path is less likely than the least weight at every step, out of a total of at most the greatest.
        edges, start = paths.edges.exact_log, paths.start.exact_log
        step = jnp.maximum(edges.max() + np.log(len(edges)), 0) - jnp.where(edges > -jnp.inf, edges, 0).min()
        surprise = self.horizon * step - jnp.where(start > -jnp.inf, start, 0).min()
        resolution = resolution_of(features.reshape(-1, self.n_features))
        return Standard(standard, offset * self.horizon, scale, surprise + 1, resolution)

    def cumulants(self, multipliers: Float[Array, " K"]) -> Cumulants:
        if self.n_features > _ONE_PASS_FEATURES:
            return super().cumulants(multipliers)
        paths = self._paths(multipliers)
        features = self.features.astype(paths.edges.log.dtype)
        on_edges, on_arrival = self._on_edges(features, paths), features.T if features.ndim == 2 else None
        quick, right = quick_cumulants(paths, on_edges, on_arrival, self.horizon)
        value, mean, covariance = when(~right, lambda _: path_cumulants(paths, on_edges, self.horizon), quick)
        return Cumulants(value - self._log_normalizer(), mean, covariance)

    def precisely(self, multipliers: Pair) -> Precise:
        bonus, size = exponents(self.features, Refined(*multipliers)), self.n_features
        paths = self._paths(None, bonus)
        table = self.features.reshape(-1, size).astype(bonus.dtype)

        def measure(tables: Array, index: Array) -> tuple[Array, tuple]:
            # The mean of the bonus, as one more feature, is `λ·E[f]` with no cancellation.
            features = jnp.column_stack([tables[index], bonus.reshape(-1)]).reshape(*bonus.shape, size + 1)
            value, mean, covariance = path_cumulants(paths, self._on_edges(features, paths), self.horizon)
            root = square_root(covariance[:size, :size])
            unit = root / jnp.diagonal(root)[:, None]
            apart = jax.scipy.linalg.solve_triangular(unit, table.T, trans=1).T
            return tables.at[1].set(apart), (value, mean, root, unit)

        # A covariance loses half the digits, but its root gives uncorrelated features, whose own loses none.
        tables = jnp.stack([table, table, jnp.abs(table)])
        _, (values, means, roots, units) = jax.lax.scan(measure, tables, jnp.arange(3))
        value, root = values[0] - self._log_normalizer(), matmul(roots[1], units[0])
        return Precise(Pair(value, 0 * value), means[0, size] - value, means[0, :size], means[2, :size], root)

    def valid(self) -> Valid:
        return (
            self.policy.valid(self.env.legal) & self.env.valid() & require_finite("features", self.features)
        )

    def _by_outcome(self, values: Array) -> Array:
        return values[self.env.successors] if values.ndim == 1 else values

    def _units(self) -> tuple[Array, Array]:
        features = jax.lax.stop_gradient(self.features).reshape(-1, self.n_features)
        low, high = features.min(0), features.max(0)
        # An offset per step is an offset per episode only if every episode has the same length.
        ends = self.env.done.any()
        return feature_units(
            jnp.where(ends, jnp.minimum(low, 0), low), jnp.where(ends, jnp.maximum(high, 0), high)
        )

    def _shifted(self, offset: Array) -> Array:
        return self.features - jnp.broadcast_to(offset, self.features.shape)

    def _on_edges(self, features: Array, paths: Paths) -> Float[Array, "K J S"]:
        on_edges = jax.vmap(lambda feature: edges_first(self._by_outcome(feature), self.env), -1)(features)
        return on_edges[:, : len(paths.successors)]

    def _episodes(self, multipliers: Array | Refined | None, bonus: Array | None = None) -> Paths:
        """The graph with an edge for each action and outcome."""
        bonus = bonus if multipliers is None else exponents(self.features, multipliers)
        terms = [self._by_outcome(term) for term in (self._bonus, bonus) if term is not None]
        total = sum(terms[1:], terms[0]) if terms else jnp.zeros((), precision_of(self))
        return policy_paths(self.policy, self.env, total)

    def _paths(self, multipliers: Array | Refined | None, bonus: Array | None = None) -> Paths:
        """The same with one edge for each outcome, if the features cannot tell the actions apart."""
        paths = self._episodes(multipliers, bonus)
        if not self._same_outcomes:
            return paths
        states, actions, slots = self.env.probs.shape
        edges = Weights(*(part.reshape(actions, slots, states) for part in paths.edges)).total()
        # An environment swapped in later may not share outcomes, and must not give a plausible answer.
        still = jnp.all(paths.successors.reshape(actions, slots, states) == paths.successors[None, :slots])
        return Paths(
            paths.successors[:slots], edges._replace(log=jnp.where(still, edges.log, jnp.nan)), paths.start
        )

    def _log_normalizer(self) -> Array | float:
        return 0.0 if self.tilt is None else log_path_sum(self._paths(None), self.horizon)


def _actions_share_outcomes(env: Environment) -> bool:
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
    p, q = ours._episodes(None), theirs._episodes(None)

    def log_ratio(mine: Weights, other: Weights, differs: ArrayLike = False) -> tuple[Array, Array]:
        """The ratio where it is finite, and the weights with those where it is not removed."""
        escapes = (other.exact_log == -jnp.inf) | differs
        usable = (mine.exact_log > -jnp.inf) & ~escapes
        return jnp.where(usable, mine.log, 0) - jnp.where(usable, other.log, 0), escapes

    edge_ratio, edge_escapes = log_ratio(p.edges, q.edges, p.successors != q.successors)
    start_ratio, start_escapes = log_ratio(p.start, q.start)

    def total(edges: Array, start: Array) -> Array:
        moved = Paths(p.successors, p.edges._replace(log=edges), p.start._replace(log=start))
        return log_path_sum(moved, ours.horizon)

    log_total, expected = jax.jvp(total, (p.edges.log, p.start.log), (edge_ratio, start_ratio))
    value = expected - (0.0 if ours.tilt is None else log_total) + theirs._log_normalizer()
    return jnp.where(backward(Reachable(p, edge_escapes, start_escapes), ours.horizon), jnp.inf, value)
