"""Policies given as a table."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from telicjax.core.boundary import log_of_probs
from telicjax.core.checks import Valid, as_float, require, require_distribution, require_index, require_shape
from telicjax.core.logspace import log_normalize
from telicjax.core.random import thresholds
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import TableRow


class TabularPolicy(AbstractPolicy):
    """A softmax over actions for each state, `[S, A]`, or for each goal and state, `[G, S, A]`.

    A logit of `-inf` is an action never taken. It observes the state, or the pair `(goal, state)`.

    Examples:
        >>> policy = tx.TabularPolicy.from_probs([[0.25, 0.75], [1.0, 0.0]])
        >>> print(policy.probs[1], policy(0).probs.round(2))
        [1. 0.] [0.25 0.75]
    """

    logits: Float[Array, "*G S A"]

    def __init__(self, logits: Float[ArrayLike, "*G S A"]) -> None:
        require_shape("logits", logits, ("S", "A"), ("G", "S", "A"))
        self.logits = as_float(logits)
        self.valid()

    @classmethod
    def uniform(cls, *shape: int) -> Self:
        """The policy that picks every action equally, of shape `S, A` or `G, S, A`."""
        return cls(jnp.zeros(shape))

    @classmethod
    def from_probs(cls, probs: Float[ArrayLike, "*G S A"]) -> Self:
        """From action probabilities; zeros stay zero, and a derivative in one of them is NaN."""
        probs = as_float(probs)
        return cls(jnp.where(require_distribution("probs", probs), log_of_probs(probs), jnp.nan))

    @property
    def log_probs(self) -> Float[Array, "*G S A"]:
        """`log π(a|s)` or `log π(a|s, g)`."""
        return log_normalize(self.logits)

    @property
    def probs(self) -> Float[Array, "*G S A"]:
        """`π(a|s)` or `π(a|s, g)`."""
        return jnp.exp(self.log_probs)

    def __call__(self, observation: PyTree, memory: PyTree = None) -> TableRow:
        return Table(self.log_probs)(observation)

    def for_goal(self, goal: ArrayLike) -> Self:
        """One goal's table, `[S, A]`, by the goal's index."""
        require_shape("policy", self.logits, ("G", "S", "A"))
        require_index("goal", goal, len(self.logits))
        return type(self)(self.logits.at[goal].get(mode="fill", wrap_negative_indices=False))

    def log_probs_within(self, legal: Bool[Array, "*G S A"]) -> Float[Array, "*G S A"]:
        """`log_probs`, renormalized over the legal actions."""
        return log_normalize(jnp.where(jnp.broadcast_to(legal, self.logits.shape), self.logits, -jnp.inf))

    def valid(self, legal: Bool[Array, "S A"] | None = None) -> Valid:
        """Whether traced logits pass the check that concrete ones passed, and leave a legal action."""
        acts = legal is None or require(
            lambda xp, logits, legal: xp.any(xp.broadcast_to(legal, logits.shape) & (logits > -xp.inf), -1),
            self.logits,
            legal,
            message="policy gives probability 0 to every legal action of some state",
        )
        return acts & require(
            lambda xp, logits: xp.all(logits < xp.inf) & xp.any(logits > -xp.inf, axis=-1),
            self.logits,
            message="logits holds NaN or +inf, or a state whose every action is -inf",
        )


class Table(AbstractPolicy):
    """A table that is ready to be sampled many times."""

    log_probs: Float[Array, "*C S A"]
    edges: Float[Array, "*C S A"]

    def __init__(self, log_probs: Float[Array, "*C S A"]) -> None:
        self.log_probs, self.edges = log_probs, thresholds(jnp.exp(jax.lax.stop_gradient(log_probs)))

    def __call__(self, observation: PyTree, memory: PyTree = None) -> TableRow:
        index, (*shape, size) = list(map(jnp.asarray, jax.tree.leaves(observation))), self.log_probs.shape
        if len(index) != len(shape) or any(i.ndim or i.dtype.kind not in "iu" for i in index):
            raise ValueError(f"policy is a table of shape {[*shape, size]}, which the observation must index")
        row, inside = jnp.int32(0), True
        for i, length in zip(index, shape, strict=True):
            row, inside = row * length + i.astype(jnp.int32), inside & (i >= 0) & (i < length)
        return TableRow(  # pyright: ignore[reportCallIssue]
            self.log_probs.reshape(-1, size), self.edges.reshape(-1, size), jnp.where(inside, row, -1)
        )
