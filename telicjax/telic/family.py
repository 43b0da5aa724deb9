"""A policy family as a function of one flat vector."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from telicjax.core.checks import Valid, as_float, is_traced
from telicjax.core.linear import matmul
from telicjax.telic.experiences import AbstractExperiences, precision_of
from telicjax.telic.goals import Goal, as_experiences
from telicjax.telic.projection import telic_distance
from telicjax.telic.state import TelicState

_PROBES = 8


def as_policy(policy: PyTree, name: str = "policy") -> PyTree:
    """The policy with Python floats as arrays. Those inside a module are its settings, and stay."""
    policy = jax.tree.map(
        lambda leaf: as_float(leaf) if isinstance(leaf, float | np.floating) else leaf,
        policy,
        is_leaf=lambda node: isinstance(node, eqx.Module),
    )
    if not any(eqx.is_inexact_array(leaf) and leaf.size for leaf in jax.tree.leaves(policy)):
        raise ValueError(f"{name} holds no floating-point array to optimize")
    # A weakly typed array would compile apart from the same values once they have been through a solver.
    return jax.tree.map(
        lambda leaf: leaf.astype(leaf.dtype) if getattr(leaf, "weak_type", False) else leaf, policy
    )


def as_setting(value: Any, kind: type = float) -> Any:
    """A number as an array of one type, so that `1` and `1.0` share a compilation."""
    return jnp.asarray(value).astype(kind) if is_traced(value) else np.asarray(value, jnp.result_type(kind))


def flatten(policy: PyTree) -> tuple[Float[Array, " N"], Callable[[Array], PyTree]]:
    """A policy's floating-point arrays as one vector, and the way back."""
    parameters, rest = eqx.partition(policy, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(parameters)
    return flat, lambda x: eqx.combine(unravel(x.astype(flat.dtype)), rest)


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
        arrays = [leaf for leaf in jax.tree.leaves(policy) if eqx.is_inexact_array(leaf)]
        row = max(leaf.shape[-1] if leaf.ndim else 1 for leaf in arrays)
        self.probes = len(origin) if len(origin) <= _PROBES else row if 1 < row <= _PROBES else _PROBES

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

    def metric(self, x: Array) -> Float[Array, " N"]:
        """The size of each row of the Fisher information, from a few products with it.

        It is the diagonal for a few parameters, and exact for a table, whose information is block diagonal.
        """
        size, info = len(x), jnp.finfo(x.dtype)
        signs = np.random.default_rng(0).choice([-1, 1], size)
        probes = (np.arange(size)[None] % self.probes == np.arange(self.probes)[:, None]) * signs[None]
        gradient = jax.grad(self.complexity)
        products = jax.vmap(lambda z: jax.jvp(lambda y: gradient(y, x), (x,), (z,))[1])(
            probes.astype(x.dtype)
        )
        rows = jnp.abs(jnp.diagonal(products)) if size <= _PROBES else jnp.abs(products).sum(0)
        # However small a row is, it counts: an action that is all but never taken may yet be the best.
        rows = jnp.where(jnp.isfinite(rows) & (rows > info.tiny / info.eps), rows, 0)
        return jnp.where(rows > 0, rows, jnp.where(rows.max() > 0, rows.max(), 1))

    def valid(self) -> Valid:
        """Whether the origin's experiences pass their checks."""
        return self.experiences_at(self.origin).valid()


def _horizon(experiences: Any) -> int:
    """The steps in an experience, looking through wrappers. A kind that states none has one."""
    if hasattr(experiences, "rollouts"):
        return experiences.rollouts.mask.shape[-1]
    inner = getattr(experiences, "base", getattr(experiences, "given", None))
    return max(getattr(experiences, "horizon", 1 if inner is None else _horizon(inner)), 1)
