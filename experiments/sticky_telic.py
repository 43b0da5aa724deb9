"""The telic learner with the perseveration that its strongest rivals have, as a user would write it."""

import jax
import jax.numpy as jnp

import telicjax as tx


class StickyTelic(tx.TelicLearner):
    """Adds `perseveration` to the logit of the action last taken in the same state."""

    perseveration: jax.Array = tx.parameter(0.0, -5.0, 5.0)

    def initial(self, n_states, n_actions):
        return super().initial(n_states, n_actions), jnp.zeros((n_states, n_actions))

    def logits(self, memory, state):
        return super().logits(memory[0], state) + self.perseveration * memory[1][state]

    def update(self, memory, state, action, reward):
        here = jnp.arange(len(memory[1]))[:, None] == state
        last = jnp.where(here, jax.nn.one_hot(action, memory[1].shape[1])[None], memory[1])
        return super().update(memory[0], state, action, reward), last

    def latents(self, memory, state, action, reward):
        return super().latents(memory[0], state, action, reward)
