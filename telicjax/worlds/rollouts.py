"""Sampled episodes, as policies make them and features read them."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from telicjax.core.printing import AbstractSummary
from telicjax.worlds.episodes import Episodes


class Rollouts(AbstractSummary):
    """`N` episodes of up to `T` actions. A function of one episode gets them without the first axis.

    Attributes:
        states: the first state and the one after each action. The last repeats once the episode has ended.
        observations: what the policy saw in each of them.
        actions: 0 once the episode has ended.
        mask: the actions that were taken.
        done: whether the environment ended the episode, rather than the horizon.
        log_probs: the log-probability of each episode's actions; NaN if traced input was invalid.

    Examples:
        >>> env, policy = tx.GridWorld.from_text("S..").environment, tx.TabularPolicy.uniform(3, 4)
        >>> episodes = tx.rollout(policy, env, 2, key=jax.random.key(0))
        >>> print(episodes.states.shape, f"{jnp.exp(episodes.log_probs[0]):.4f}")
        (1024, 3) 0.0625
    """

    states: PyTree[Shaped[Array, "N T+1 ..."]]
    observations: PyTree[Shaped[Array, "N T+1 ..."]]
    actions: PyTree[Shaped[Array, "N T ..."]]
    mask: Bool[Array, "N T"]
    done: Bool[Array, " N"]
    log_probs: Float[Array, " N"]

    @property
    def lengths(self) -> Int[Array, " N"]:
        """How many actions each episode has."""
        return self.mask.sum(-1)

    @property
    def rewards(self) -> Float[Array, "N T"]:
        """What each action paid, and 0 once the episode has ended.

        It is the field or key `reward` of the state that the action led to, which gymnax's states have here.
        """
        states = self.states
        paid = states.get("reward") if isinstance(states, dict) else getattr(states, "reward", None)
        if paid is None or paid.ndim != self.mask.ndim:
            raise ValueError("rewards needs a Simulator whose states hold one number named `reward`")
        return jnp.where(self.mask, paid[..., 1:], 0)

    def to_episodes(self, **groups: Any) -> Episodes:
        """As data to fit, with optional `subject`, `condition` and `block`. States must be numbered."""
        if not all(
            eqx.is_array(x) and x.ndim == 2 and x.dtype.kind == "i" for x in (self.states, self.actions)
        ):
            raise ValueError("only rollouts with numbered states and actions can become Episodes")
        actions = jnp.pad(jnp.where(self.mask, self.actions, -1), ((0, 0), (0, 1)), constant_values=-1)
        visited = jnp.pad(self.mask, ((0, 0), (1, 0)), constant_values=True)
        return Episodes(self.states, actions, mask=visited, **groups)
