"""Observed steps reduced to counts, which are all that the likelihood of a Markov policy needs."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from telicjax.core.logspace import logsumexp, safe_log, weighted
from telicjax.core.sharding import jit
from telicjax.worlds.observed import Steps


class Tally(NamedTuple):
    """How often each of `J` outcomes was seen in each of `N` places.

    Attributes:
        counts: by action or, where only states were recorded, by move.
        chances: for moves, how likely each action makes them.
    """

    counts: Int[Array, "J N"]
    chances: Float[Array, "J A N"] | None

    def per_step(self, log_probs: Float[Array, "A N"]) -> Float[Array, ""]:
        """The mean log-likelihood of a step under a policy."""
        if self.chances is not None:
            log_probs = logsumexp(log_probs[None] + safe_log(self.chances).astype(log_probs.dtype), 1)
        shares = self.counts.astype(log_probs.dtype) / jnp.maximum(self.counts.sum(), 1)
        return weighted(shares, log_probs).sum()


@jit
def tally(steps: Steps, shape: tuple[int, ...], *, by_move: bool) -> Tally:
    """Count steps whose places lie in `L` layouts of shape `[S, A, M]`."""
    layouts, states, actions, slots = shape
    size = (actions * slots if by_move else actions, layouts * states)
    index, chances = (steps.outcomes.ravel(), steps.places.ravel()), steps.chances.reshape(-1, actions)
    counts = jnp.zeros(size, jnp.int32).at[index].add(chances.any(-1).astype(jnp.int32))
    if not by_move:
        return Tally(counts, None)
    # All steps that make one move have the same chances, so the last of them stands for the rest.
    numbers = jnp.where(chances.any(-1), jnp.arange(len(chances), dtype=jnp.int32), 0)
    last = jnp.zeros(size, jnp.int32).at[index].max(numbers)
    return Tally(counts, jnp.where(counts[..., None] > 0, chances[last], 0).swapaxes(1, 2))
