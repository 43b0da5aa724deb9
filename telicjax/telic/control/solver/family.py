"""A policy family as a function of one flat vector."""

from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.core.checks import Valid, require
from telicjax.core.logspace import safe_divide
from telicjax.core.tracing import Traced, behavior_of, is_users, traced
from telicjax.numerics.implicit import detach
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.parameters import flatten
from telicjax.telic.control.solver.fisher import Measured, count_probes, measure
from telicjax.telic.control.solver.softening import Line, scaled, tables_of, trace_lines, with_tables
from telicjax.telic.experiences.base import AbstractExperiences, precision_of
from telicjax.telic.goals import Goal, as_experiences
from telicjax.telic.projection.project import telic_distance
from telicjax.telic.state import TelicState


class CurrentExperiences(eqx.Module):
    """A user's `experiences_of` as it behaves now. Build it outside the search's `jit`."""

    function: Traced
    methods: Hashable = eqx.field(static=True, repr=False)

    def __init__(self, experiences_of: Callable, policy: PyTree, n_features: int) -> None:
        if not callable(experiences_of):
            kind = type(experiences_of).__name__
            raise TypeError(f"experiences_of must be a function of a policy, not {kind}")
        for leaf in filter(eqx.is_inexact_array, jax.tree.leaves(policy)):
            require(lambda xp, x: ~xp.isnan(x), leaf, message="policy holds NaN")
        self.function = traced(experiences_of, policy)
        output = self.function.output
        if not (hasattr(output, "log_partition") and hasattr(output, "divergence")):
            raise TypeError(f"experiences_of must return experiences, not {type(output).__name__}")

        def methods(given: Any) -> tuple:
            zeros = jnp.zeros(n_features, precision_of(given))
            return given.log_partition(zeros), given.divergence(given)

        foreign = is_users(output) or not isinstance(output, AbstractExperiences)
        self.methods = behavior_of(methods, output) if foreign else None

    def __call__(self, policy: PyTree) -> Any:
        return self.function(policy)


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

    def __init__(self, experiences_of: Callable, policy: PyTree, n_features: int, per_step: bool) -> None:
        origin, rebuild = flatten(policy)
        self.experiences_at = eqx.filter_closure_convert(
            lambda x: as_experiences(experiences_of(rebuild(x)), n_features), origin
        )
        self.origin, experiences = origin, self.experiences_at(origin)
        if experiences.n_features != n_features:
            raise ValueError(
                f"the goal or state has {n_features} features; the experiences have {experiences.n_features}"
            )
        zeros = jnp.zeros(n_features, precision_of(experiences))
        self.offset, self.scale = (zeros + unit for unit in detach(detach(experiences).standardized()[1:3]))
        self.lines, self.gap = trace_lines(self.experiences_at, origin)
        self.softness = jnp.ones((), origin.dtype)
        self.horizon = _horizon(experiences) if per_step else 1
        self.probes = count_probes(policy)

    def softened(self, share: Array) -> "Family":
        """The family whose origin has this share of the parameters."""
        return eqx.tree_at(lambda f: (f.origin, f.softness), self, (scaled(self.origin, share), share))

    def complexity(self, x: Array, other: Any = 0.0, from_origin: ArrayLike = True) -> Float[Array, ""]:
        """`KL(P_x || P_origin)`, or from another vector."""
        theirs = self.experiences_at(jnp.where(from_origin, self.origin, other))
        tables = [
            jnp.where(from_origin, line.fill(table, self.softness), table)
            for line, table in zip(self.lines, tables_of(theirs), strict=True)
        ]
        theirs = with_tables(theirs, tables)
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

    def score(self, x: Array, goal: Goal | TelicState) -> Float[Array, ""]:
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


def _horizon(experiences: Any) -> int:
    """The steps in an experience, looking through wrappers. A kind that states none has one."""
    if hasattr(experiences, "rollouts"):
        return experiences.rollouts.mask.shape[-1]
    inner = getattr(experiences, "base", None)
    return max(getattr(experiences, "horizon", 1 if inner is None else _horizon(inner)), 1)
