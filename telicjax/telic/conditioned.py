"""A policy whose memory is the telic state that it seems to be in."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.core.checks import as_float
from telicjax.policies.acting import AbstractConditionedPolicy, PolicyLike
from telicjax.telic.representation import Representation


class TelicStatePolicy(AbstractConditionedPolicy):
    """A policy that observes `(estimated telic state, observation)`, as in Amir et al., Eq. 20.

    The estimate (Eq. 19) is the state of the features summed so far. There are `len(representation) + 1`
    contexts, the last being the default state, so the inner policy may be a `TabularPolicy` of shape
    `[len(representation) + 1, S, A]`, or a network with `inputs=(len(representation) + 1, size)`.

    Attributes:
        step_features: `(observation, action, next observation) -> [K]`.

    Examples:
        >>> bins, won = tx.Representation.bins(0.25), lambda seen, action, next_seen: next_seen
        >>> policy = tx.TelicStatePolicy(tx.TabularPolicy.uniform(5, 2, 2), bins, won)
        >>> policy.n_contexts, int(policy.context(jnp.array([0.6])))
        (5, 2)
    """

    policy: PolicyLike
    representation: Representation
    step_features: Callable[[PyTree, Array, PyTree], Float[ArrayLike, "*K"]] = eqx.field(static=True)

    @property
    def n_contexts(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return len(self.representation) + 1

    def first_record(self, observation: PyTree) -> Float[Array, " K"]:
        return jnp.zeros_like(self.representation.lower[0])

    def next_record(self, record: Array, observation: PyTree, action: Array, arrival: PyTree) -> Array:
        features = as_float(self.step_features(observation, action, arrival))
        if features.size != record.size:
            raise ValueError(f"step_features must give {record.size} features, not {features.size}")
        return record + features.reshape(-1).astype(record.dtype)

    def context(self, record: Array) -> Int[Array, ""]:
        return self.representation.index(record) % self.n_contexts
