"""The stronger learners that a new model of choice has to beat."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from telicjax.behavior.learners.models import AbstractLearner, parameter, row_of, value_latents, with_row


class KalmanLearner(AbstractLearner):
    """Tracks arms whose means drift, and is drawn to or put off by those that it knows least.

    It believes that each arm's mean is normal, at first around 1/2, with variances `v` in units of a reward's
    noise. A pull has the gain `k = v / (v + 1)` and sets `m ← m + k (reward - m)` and `v ← (1 - k) v`; then
    every arm of that state gets `v ← v + drift`. The logits are `inverse_temperature · m + bonus · √v`.

    Attributes:
        drift: the variance of each step of the means' random walk.
        prior_variance: `v` before the first trial.
        inverse_temperature: the weight of the means.
        bonus: the weight of the standard deviations; below 0, uncertain arms are avoided.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0]], rewards=[[1, 1]])
        >>> latents = tx.trial_latents(tx.KalmanLearner(drift=0.5), episodes, n_actions=2)
        >>> latents["gain"].tolist(), latents["value"][0, 1].tolist()
        ([[0.5, 0.5]], [0.75, 0.5])
    """

    unit_rewards: ClassVar[bool] = True
    drift: Float[Array, ""] = parameter(0.1, 0.0, 10.0)
    prior_variance: Float[Array, ""] = parameter(1.0, 0.01, 10.0)
    inverse_temperature: Float[Array, ""] = parameter(3.0, 0.0, 50.0)
    bonus: Float[Array, ""] = parameter(0.0, -10.0, 10.0)

    def initial(self, n_states: int, n_actions: int) -> PyTree:
        means = jnp.full((n_states, n_actions), 0.5)
        return means, jnp.zeros_like(means) + self.prior_variance

    def logits(self, memory: PyTree, state: Array) -> Array:
        means, variances = (row_of(table, state) for table in memory)
        return self.inverse_temperature * means + self.bonus * jnp.sqrt(variances)

    def update(self, memory: PyTree, state: Array, action: Array, reward: Array) -> PyTree:
        means, variances = (row_of(table, state) for table in memory)
        gains = jnp.where(jnp.arange(len(means)) == action, variances / (variances + 1), 0)
        means, variances = means + gains * (reward - means), (1 - gains) * variances + self.drift
        return with_row(memory[0], state, means), with_row(memory[1], state, variances)

    def latents(self, memory: PyTree, state: Array, action: Array, reward: Array) -> dict[str, Array]:
        means, variances = (row_of(table, state) for table in memory)
        own = {"uncertainty": jnp.sqrt(variances), "gain": variances[action] / (variances[action] + 1)}
        return value_latents(means, action, reward) | own


class DualRateQLearner(AbstractLearner):
    """Q-learning from 1/2 with one rate for good surprises and one for bad, and a pull to repeat itself.

    With `δ = reward - Q(a)`, it sets `Q(a) ← Q(a) + rate · δ`. The logits are `inverse_temperature · Q`, plus
    `perseveration` for the action last taken in the same state.

    Attributes:
        positive_rate: the learning rate where `δ > 0`.
        negative_rate: the learning rate elsewhere.
        inverse_temperature: the weight of the values.
        perseveration: the pull of the last choice; below 0, a tendency to alternate.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 1]], rewards=[[1, 0, 0]])
        >>> tx.trial_latents(tx.DualRateQLearner(0.5, 0.25), episodes)["value"][0, :, 0].tolist()
        [0.5, 0.75, 0.5625]
    """

    unit_rewards: ClassVar[bool] = True
    positive_rate: Float[Array, ""] = parameter(0.3, 0.0, 1.0)
    negative_rate: Float[Array, ""] = parameter(0.3, 0.0, 1.0)
    inverse_temperature: Float[Array, ""] = parameter(3.0, 0.0, 50.0)
    perseveration: Float[Array, ""] = parameter(0.0, -5.0, 5.0)

    def initial(self, n_states: int, n_actions: int) -> PyTree:
        return jnp.full((n_states, n_actions), 0.5), jnp.zeros((n_states, n_actions))

    def logits(self, memory: PyTree, state: Array) -> Array:
        values, last = (row_of(table, state) for table in memory)
        return self.inverse_temperature * values + self.perseveration * last

    def update(self, memory: PyTree, state: Array, action: Array, reward: Array) -> PyTree:
        values = row_of(memory[0], state)
        pulled, errors = (jnp.arange(len(values)) == action).astype(values.dtype), reward - values
        values += pulled * jnp.where(errors > 0, self.positive_rate, self.negative_rate) * errors
        return with_row(memory[0], state, values), with_row(memory[1], state, pulled)

    def latents(self, memory: PyTree, state: Array, action: Array, reward: Array) -> dict[str, Array]:
        return value_latents(row_of(memory[0], state), action, reward)
