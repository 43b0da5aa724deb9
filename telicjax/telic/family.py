"""A policy family as a function of one flat vector."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.core.checks import Valid
from telicjax.core.linear import matmul
from telicjax.telic.experiences import AbstractExperiences, precision_of
from telicjax.telic.fisher import Measured, count_probes, measure
from telicjax.telic.goals import Goal, as_experiences
from telicjax.telic.parameters import flatten
from telicjax.telic.projection import telic_distance
from telicjax.telic.state import TelicState


class Family(eqx.Module):
    """The experiences of every parameter vector, and the `origin` that complexity is measured from.

    Whatever `experiences_of` closes over is among the leaves, so that derivatives reach it.
    """

    experiences_at: Callable[[Array], AbstractExperiences]
    origin: Float[Array, " N"]
    horizon: int = eqx.field(static=True)
    probes: int = eqx.field(static=True)

    def __init__(self, experiences_of: Callable, policy: PyTree, n_features: int, per_step: bool) -> None:
        origin, rebuild = flatten(policy)
        self.experiences_at = eqx.filter_closure_convert(
            lambda x: as_experiences(experiences_of(rebuild(x)), n_features), origin
        )
        self.origin, experiences = origin, eqx.filter_eval_shape(self.experiences_at, origin)
        if experiences.n_features != n_features:
            raise ValueError(
                f"the goal or state has {n_features} features; the experiences have {experiences.n_features}"
            )
        self.horizon = _horizon(experiences) if per_step else 1
        self.probes = count_probes(policy)

    def complexity(self, x: Array, other: Array | None = None) -> Float[Array, ""]:
        """`KL(P_x || P_origin)`, or from another vector."""
        theirs = self.experiences_at(self.origin if other is None else other)
        return (self.experiences_at(x).divergence(theirs) / self.horizon).astype(x.dtype)

    def moments(self, x: Array) -> Float[Array, " K"]:
        """`E[f]`, in forward mode so that its gradient does not reverse a reverse pass."""
        experiences = self.experiences_at(x)
        model, offset, scale, _ = experiences.standardized()
        zeros = jnp.zeros(experiences.n_features, precision_of(experiences))
        return (offset + scale * jax.jacfwd(model.log_partition)(zeros)).astype(x.dtype)

    def score(self, x: Array, goal: Goal | TelicState) -> Float[Array, ""]:
        """What is minimized: the telic distance to a state, or minus a goal's value."""
        if isinstance(goal, TelicState):
            return telic_distance(self.experiences_at(x), goal).astype(x.dtype)
        return -matmul(self.moments(x), goal.weights).astype(x.dtype)

    def measure(self, x: Array, with_metric: ArrayLike) -> Measured:
        """The complexity with its gradient and, if asked for, the Fisher metric."""
        return measure(self.complexity, x, self.origin, self.probes, with_metric)

    def valid(self) -> Valid:
        """Whether the origin's experiences pass their checks."""
        return self.experiences_at(self.origin).valid()


def _horizon(experiences: Any) -> int:
    """The steps in an experience, looking through wrappers. A kind that states none has one."""
    if hasattr(experiences, "rollouts"):
        return experiences.rollouts.mask.shape[-1]
    inner = getattr(experiences, "base", getattr(experiences, "given", None))
    return max(getattr(experiences, "horizon", 1 if inner is None else _horizon(inner)), 1)
