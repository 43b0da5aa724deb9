"""A policy family as a function of one flat vector."""

from collections.abc import Callable, Hashable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.core.checks import Valid, require, require_shape
from telicjax.core.logspace import safe_divide
from telicjax.core.tracing import behavior_of, is_users, traced
from telicjax.numerics.implicit import detach
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.parameters import as_parameters, flatten
from telicjax.telic.control.solver.fisher import Measured, count_probes, measure
from telicjax.telic.control.solver.softening import Line, saturation, scaled, tables_of, trace_lines
from telicjax.telic.experiences.base import AbstractExperiences, precision_of
from telicjax.telic.goals import Goal, as_experiences
from telicjax.telic.projection.project import telic_distance
from telicjax.telic.state import TelicState

type Target = Goal | TelicState
type ExperiencesOf = Callable[[PyTree], PyTree]
"""From a policy to experiences of any kind with `log_partition` and `divergence`."""


class TracedFamily(eqx.Module):
    """A user's policy family as compiled searches take it.

    Attributes:
        methods: tells a user's own kinds apart.
        thorough: whether searches compile their fallbacks. If not, they fail where they would need one.
    """

    experiences_of: ExperiencesOf
    policy: PyTree
    n_features: int = eqx.field(static=True)
    per_step: bool = eqx.field(static=True)
    methods: Hashable = eqx.field(static=True)
    thorough: bool = eqx.field(static=True, default=True)


def trace_family(experiences_of: ExperiencesOf, policy: PyTree, goal: Target, per_step: bool) -> TracedFamily:
    """Check a search's arguments, and trace `experiences_of` as it behaves now. Call this outside `jit`."""
    if not callable(experiences_of):
        raise TypeError(f"experiences_of must be a function of a policy, not {type(experiences_of).__name__}")
    if not isinstance(goal, Goal | TelicState):
        raise TypeError(f"goal must be a Goal or a TelicState, not {type(goal).__name__}")
    policy, by_feature = as_parameters(policy), goal.weights if isinstance(goal, Goal) else goal.lower
    require_shape("goal", by_feature, ("K",))
    for leaf in filter(eqx.is_inexact_array, jax.tree.leaves(policy)):
        require(lambda xp, x: ~xp.isnan(x), leaf, message="policy holds NaN")
    shapes = [list(leaf.shape) for leaf in jax.tree.leaves(policy) if eqx.is_array(leaf)]
    name = f"experiences_of, on a policy whose arrays have shape {' and '.join(map(str, shapes))},"
    try:
        function = traced(experiences_of, policy, name=name)
    except (ValueError, KeyError) as error:
        raise ValueError(f"{name} failed: {error}") from error
    output, size = function.output, len(by_feature)
    if not (hasattr(output, "log_partition") and hasattr(output, "divergence")):
        kind = "an array" if isinstance(output, jax.ShapeDtypeStruct) else type(output).__name__
        raise TypeError(f"experiences_of must return experiences, such as MarkovExperiences, not {kind}")
    if (found := getattr(output, "n_features", None)) not in (None, size):
        raise ValueError(f"the goal or state has {size} features; the experiences have {found}")

    def methods(given: PyTree) -> tuple:
        return given.log_partition(jnp.zeros(size, precision_of(given))), given.divergence(given)

    foreign = is_users(output) or not isinstance(output, AbstractExperiences)
    behavior = behavior_of(methods, output) if foreign else None
    return TracedFamily(function, policy, size, bool(per_step), behavior)


class Family(eqx.Module):
    """The experiences of every parameter vector, and the `origin` that complexity is measured from.

    Whatever `experiences_of` closes over is among the leaves, so that derivatives reach it.

    Attributes:
        offset, scale: the features' units at the origin. Searches work in `(f - offset) / scale`.
        lines, gap: as `trace_lines` gives them.
        softness: the share of the default policy's parameters that `origin` is.
    """

    experiences_at: Callable[[Array], AbstractExperiences]
    origin: Float[Array, " N"]
    offset: Float[Array, " K"]
    scale: Float[Array, " K"]
    lines: list[Line]
    gap: Float[Array, ""]
    softness: Float[Array, ""]
    horizon: int = eqx.field(static=True)
    probes: int = eqx.field(static=True)
    thorough: bool = eqx.field(static=True)

    def __init__(self, given: TracedFamily, origin: Array | None = None) -> None:
        default, rebuild = flatten(given.policy)
        self.origin = origin = default if origin is None else origin.astype(default.dtype)
        self.experiences_at = eqx.filter_closure_convert(
            lambda x: as_experiences(given.experiences_of(rebuild(x)), given.n_features), origin
        )
        experiences = self.experiences_at(origin)
        zeros = jnp.zeros(given.n_features, precision_of(experiences))
        self.offset, self.scale = (zeros + unit for unit in detach(detach(experiences).standardized()[1:3]))
        self.thorough = given.thorough
        self.lines, self.gap = self._lines_at(origin)
        self.softness = jnp.ones((), origin.dtype)
        self.horizon = _horizon(experiences) if given.per_step else 1
        self.probes = count_probes(given.policy)

    def around(self, origin: Array) -> "Family":
        """The family with another origin, in the same units."""
        lines, gap = self._lines_at(origin)
        leaves = (origin, gap, *jax.tree.leaves(lines))
        return eqx.tree_at(lambda f: (f.origin, f.gap, *jax.tree.leaves(f.lines)), self, leaves)

    def softened(self, share: Array) -> "Family":
        """The family whose origin has this share of the parameters."""
        return eqx.tree_at(lambda f: (f.origin, f.softness), self, (scaled(self.origin, share), share))

    def complexity(self, x: Array, other: ArrayLike = 0.0, from_origin: ArrayLike = True) -> Float[Array, ""]:
        """`KL(P_x || P_origin)`, or from another vector."""
        theirs = self.experiences_at(jnp.where(from_origin, self.origin, other))
        if self.lines:
            tables = [
                jnp.where(from_origin, line.fill(table, self.softness), table)
                for line, table in zip(self.lines, tables_of(theirs), strict=True)
            ]
            theirs = eqx.tree_at(tables_of, theirs, tables)
        return (self.experiences_at(x).divergence(theirs) / self.horizon).astype(x.dtype)

    def moments(self, x: Array) -> Float[Array, " K"]:
        """`E[f]` in the search's units. Forward mode keeps its gradient from reversing a reverse pass."""
        model, offset, scale, *_ = self.experiences_at(x).standardized()
        mean = jax.jacfwd(model.log_partition)(jnp.zeros_like(self.offset))
        return ((offset - self.offset) / self.scale + scale / self.scale * mean).astype(x.dtype)

    def sensitivities(self, x: Array) -> tuple[Float[Array, " K"], Float[Array, "K N"]]:
        """Those moments and their Jacobian."""
        return jax.jacrev(lambda x: (self.moments(x),) * 2, has_aux=True)(x)[::-1]

    def to_search(self, features: Array) -> Array:
        """Bounds or moments in the search's units."""
        return ((features - self.offset) / self.scale).astype(self.origin.dtype)

    def to_user(self, moments: Array) -> Array:
        """The way back from `to_search`."""
        return (self.offset + self.scale * moments).astype(self.origin.dtype)

    def weigh(self, goal: Goal) -> tuple[Float[Array, " K"], Float[Array, ""]]:
        """A goal's weights on the search's moments, and the unit of their sum."""
        weights = (goal.weights * self.scale).astype(self.origin.dtype)
        unit = jax.lax.stop_gradient(jnp.max(jnp.abs(weights)))
        return safe_divide(weights, unit), unit

    def score(self, x: Array, goal: Target) -> Float[Array, ""]:
        """What is minimized, in the user's units: the telic distance to a state, or minus a goal's value."""
        if isinstance(goal, TelicState):
            return telic_distance(self.experiences_at(x), goal).astype(x.dtype)
        return -matmul(self.to_user(self.moments(x)), goal.weights).astype(x.dtype)

    def measure(self, x: Array, with_metric: ArrayLike) -> Measured:
        """The complexity with its gradient and, if asked for, the Fisher metric."""
        return measure(self.complexity, x, self.probes, with_metric)

    def valid(self) -> Valid:
        """Whether the origin's experiences pass their checks."""
        return self.experiences_at(self.origin).valid()

    def _lines_at(self, origin: Array) -> tuple[list[Line], Array]:
        if self.thorough:
            return trace_lines(self.experiences_at, origin)
        return [], saturation(self.experiences_at, origin)


def _horizon(experiences: PyTree) -> int:
    """The steps in an experience, looking through wrappers. A kind that states none has one."""
    if hasattr(experiences, "rollouts"):
        return experiences.rollouts.mask.shape[-1]
    inner = getattr(experiences, "base", None)
    return max(getattr(experiences, "horizon", 1 if inner is None else _horizon(inner)), 1)
