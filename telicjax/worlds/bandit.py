"""Bandits whose arms pay 1 or 0."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import Valid, as_float, require_count, require_shape, require_within
from telicjax.worlds.environment import Environment


class Bandit(eqx.Module):
    """`A` arms, each with its probability of a win, pulled `horizon` times.

    Examples:
        >>> tx.Bandit([0.75, 0.25]).outcome_probs.tolist()
        [[0.25, 0.75], [0.75, 0.25]]
    """

    win_probs: Float[Array, " A"]
    horizon: int = eqx.field(static=True)

    def __init__(self, win_probs: Float[ArrayLike, " A"], horizon: int = 1) -> None:
        self.win_probs, self.horizon = as_float(win_probs), require_count("horizon", horizon)
        require_shape("win_probs", self.win_probs, ("A",))
        self.valid()

    @property
    def outcome_probs(self) -> Float[Array, "A 2"]:
        """Each arm's probability of a loss and of a win."""
        return jnp.stack([1 - self.win_probs, self.win_probs], -1)

    @property
    def environment(self) -> Environment:
        """For policies that depend on the last outcome: state 1 follows a win; play starts in state 0."""
        shape = (2, *self.outcome_probs.shape)
        probs = jnp.broadcast_to(self.outcome_probs, shape)
        return Environment(np.broadcast_to(np.arange(2), shape), probs, jnp.array([1, 0], probs.dtype))

    def valid(self) -> Valid:
        """Whether traced probabilities pass the check that concrete ones passed on construction."""
        return require_within("win_probs", self.win_probs, 0, 1)
