"""Tables that change from step to step."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.core.checks import as_float, require_index, require_shape
from telicjax.core.logspace import log_normalize
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import Categorical


class StepPolicy(AbstractPolicy):
    """`π_t(a|s)`: a softmax for each step and state, `[T, S, A]`. Its memory counts the steps.

    With logits `[T, C, S, A]` it observes `(context, state)`, where a context is a goal or an automaton's
    state. After `T` steps it keeps to its last table.

    Examples:
        >>> policy = tx.StepPolicy(jnp.log(jnp.array([[[1.0, 0.0]], [[0.0, 1.0]]])))
        >>> print(policy(0).probs, policy(0, memory=1).probs)
        [1. 0.] [0. 1.]
    """

    logits: Float[Array, "T *C S A"]

    def __init__(self, logits: Float[ArrayLike, "T *C S A"]) -> None:
        require_shape("logits", logits, ("T", "S", "A"), ("T", "C", "S", "A"))
        self.logits = as_float(logits)

    @property
    def probs(self) -> Float[Array, "T *C S A"]:
        """`π_t(a|s)`."""
        return jnp.exp(log_normalize(self.logits))

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Categorical:
        index = jax.tree.leaves(observation)
        if len(index) != self.logits.ndim - 2:
            shape = list(self.logits.shape)
            raise ValueError(f"policy has shape {shape}, which the observation must index; see for_goal")
        step = jnp.minimum(0 if memory is None else memory, len(self.logits) - 1)
        return Categorical.from_logits(
            self.logits.at[step, *index].get(mode="fill", wrap_negative_indices=False)
        )

    def start(self, observation: PyTree) -> Int[Array, ""]:
        return jnp.int32(0)

    def update(self, memory: PyTree, observation: PyTree, action: Array, next_observation: PyTree) -> PyTree:
        return memory + 1

    def for_goal(self, goal: ArrayLike) -> Self:
        """One goal's tables, `[T, S, A]`, by the goal's index."""
        require_shape("policy", self.logits, ("T", "G", "S", "A"))
        require_index("goal", goal, self.logits.shape[1])
        return type(self)(self.logits.at[:, goal].get(mode="fill", wrap_negative_indices=False))
