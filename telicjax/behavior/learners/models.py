"""Trial-by-trial models of choice: the telic learner, its usual rivals, and the class that yours extends."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.core.checks import as_float
from telicjax.core.information import non_negative
from telicjax.core.logspace import xlogy


def parameter(default: float, low: float, high: float) -> Any:
    """Declare a learner's field as a number that `fit_model` estimates, from `low` to `high` inclusive.

    Examples:
        >>> class Cautious(tx.QLearner):
        ...     learning_rate: jax.Array = tx.parameter(0.1, 0.0, 0.5)
        >>> Cautious().bounds["learning_rate"]
        (0.0, 0.5)
    """
    if not (-math.inf < low <= default <= high < math.inf and low < high):
        raise ValueError(f"a parameter needs finite bounds around its default, not {low}, {default}, {high}")
    return eqx.field(default=default, converter=as_float, metadata={"bounds": (low, high)})


class AbstractLearner(eqx.Module):
    """A model of one subject. Declare its parameters with `parameter` and write the three methods.

    The memory is any pytree of arrays. It starts afresh with each episode, and missed trials leave it as it
    is. A learner that sets `unit_rewards` is given rewards from 0 to 1: if any of a subject's lie outside, or
    if they are all 0 or one other amount, they are scaled so that this subject's least is 0 and greatest 1.

    Examples:
        >>> tx.QLearner().replace(learning_rate=[0.25, 0.5]).learning_rate.tolist()  # for two subjects
        [0.25, 0.5]
    """

    unit_rewards: ClassVar[bool] = False

    @abc.abstractmethod
    def initial(self, n_states: int, n_actions: int) -> PyTree:
        """The memory before the first trial."""

    @abc.abstractmethod
    def logits(self, memory: PyTree, state: Int[Array, ""]) -> Float[Array, " A"]:
        """The log-probability of each action, up to a constant."""

    @abc.abstractmethod
    def update(
        self, memory: PyTree, state: Int[Array, ""], action: Int[Array, ""], reward: Float[Array, ""]
    ) -> PyTree:
        """The memory after a trial."""

    def latents(
        self, memory: PyTree, state: Int[Array, ""], action: Int[Array, ""], reward: Float[Array, ""]
    ) -> dict[str, Float[Array, "*A"]]:
        """Optional: what `trial_latents` reports before `update`, each a number or one for each action."""
        return {}

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """The range of each parameter, by name."""
        return {f.name: f.metadata["bounds"] for f in dataclasses.fields(self) if "bounds" in f.metadata}

    def replace(self, **values: ArrayLike) -> Self:
        """The same learner with other values, such as one for each subject."""
        if not values:
            return self
        return eqx.tree_at(lambda m: [getattr(m, n) for n in values], self, [*map(as_float, values.values())])


class TelicLearner(AbstractLearner):
    """Descends the telic distance to a target rate of wins, one step after each trial (Amir et al., Eq. 8).

    The learner believes that arm `a` wins with `p(a) = (wins + 1) / (pulls + 2)`, so that its softmax policy
    wins with `w = Σ π(a) p(a)`, and its telic distance is `kl(aspiration ‖ w)`. The gradient in the logits is
    `π - P*`, where `P*` is how often each arm is pulled in the projection. Each state has its own policy.

    Attributes:
        step_size: `η` in `logits ← logits - η ∇ distance`.
        aspiration: the rate of wins that defines the telic state.
        forgetting: the share of a state's wins and pulls that fades with each trial there.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> round(float(jnp.exp(tx.choice_log_probs(tx.TelicLearner(), episodes)[0, 1])), 3)  # after a win
        0.519
    """

    unit_rewards: ClassVar[bool] = True
    step_size: Float[Array, ""] = parameter(1.0, 0.0, 10.0)
    aspiration: Float[Array, ""] = parameter(0.8, 0.0, 1.0)
    forgetting: Float[Array, ""] = parameter(0.1, 0.0, 1.0)

    def initial(self, n_states: int, n_actions: int) -> PyTree:
        return (jnp.zeros((n_states, n_actions)),) * 3

    def logits(self, memory: PyTree, state: Array) -> Array:
        return row_of(memory[0], state)

    def update(self, memory: PyTree, state: Array, action: Array, reward: Array) -> PyTree:
        logits, wins, pulls = (row_of(table, state) for table in memory)
        pulled = jnp.arange(len(logits)) == action
        wins = (1 - self.forgetting) * wins + pulled * reward
        pulls = (1 - self.forgetting) * pulls + pulled
        policy, odds = jax.nn.softmax(logits), (wins + 1) / (pulls + 2)
        rate = jnp.sum(policy * odds)
        logits += self.step_size * (self.aspiration - rate) / (rate * (1 - rate)) * policy * (odds - rate)
        return jax.tree.map(lambda old, new: with_row(old, state, new), memory, (logits, wins, pulls))

    def latents(self, memory: PyTree, state: Array, action: Array, reward: Array) -> dict[str, Array]:
        logits, wins, pulls = (row_of(table, state) for table in memory)
        odds = (wins + 1) / (pulls + 2)
        rate, aim = jnp.sum(jax.nn.softmax(logits) * odds), self.aspiration
        distance = non_negative(xlogy(aim, aim / rate) + xlogy(1 - aim, (1 - aim) / (1 - rate)))
        return value_latents(odds, action, reward) | {"win_rate": rate, "telic_distance": distance}


class QLearner(AbstractLearner):
    """Learns `Q(a) ← Q(a) + learning_rate · (reward - Q(a))` from 1/2, and chooses by softmax.

    Attributes:
        learning_rate: the share of the prediction error that is learned.
        inverse_temperature: the logits are this times the values.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> round(float(jnp.exp(tx.choice_log_probs(tx.QLearner(), episodes)[0, 1])), 3)  # sigmoid(3 · 0.15)
        0.611
    """

    unit_rewards: ClassVar[bool] = True
    learning_rate: Float[Array, ""] = parameter(0.3, 0.0, 1.0)
    inverse_temperature: Float[Array, ""] = parameter(3.0, 0.0, 50.0)

    def initial(self, n_states: int, n_actions: int) -> PyTree:
        return jnp.full((n_states, n_actions), 0.5)

    def logits(self, memory: PyTree, state: Array) -> Array:
        return self.inverse_temperature * row_of(memory, state)

    def update(self, memory: PyTree, state: Array, action: Array, reward: Array) -> PyTree:
        values = row_of(memory, state)
        pulled = jnp.arange(len(values)) == action
        return with_row(memory, state, values + pulled * self.learning_rate * (reward - values))

    def latents(self, memory: PyTree, state: Array, action: Array, reward: Array) -> dict[str, Array]:
        return value_latents(row_of(memory, state), action, reward)


class WinStayLoseShift(AbstractLearner):
    """Repeats or leaves the last choice in the same state, by its outcome. A graded reward mixes the two.

    Attributes:
        win_stay: the chance of repeating after a win.
        lose_shift: the chance of changing after a loss, to any other action alike.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> round(float(jnp.exp(tx.choice_log_probs(tx.WinStayLoseShift(), episodes)[0, 1])), 3)
        0.8
    """

    unit_rewards: ClassVar[bool] = True
    win_stay: Float[Array, ""] = parameter(0.8, 0.001, 0.999)
    lose_shift: Float[Array, ""] = parameter(0.5, 0.001, 0.999)

    def initial(self, n_states: int, n_actions: int) -> PyTree:
        return jnp.full((n_states, n_actions), 1 / n_actions)

    def logits(self, memory: PyTree, state: Array) -> Array:
        return jnp.log(row_of(memory, state))

    def update(self, memory: PyTree, state: Array, action: Array, reward: Array) -> PyTree:
        arms = memory.shape[1]
        stay = reward * self.win_stay + (1 - reward) * (1 - self.lose_shift)
        row = jnp.where(jnp.arange(arms) == action, stay, (1 - stay) / max(arms - 1, 1))
        return with_row(memory, state, row)

    def latents(self, memory: PyTree, state: Array, action: Array, reward: Array) -> dict[str, Array]:
        return {"probability": row_of(memory, state)}


def value_latents(values: Float[Array, " A"], action: Array, reward: Array) -> dict[str, Array]:
    """The latent quantities of any learner that expects a reward of each action."""
    return {"value": values, "chosen_value": values[action], "prediction_error": reward - values[action]}


def row_of(table: Float[Array, "S A"], state: Array) -> Float[Array, " A"]:
    """One state's row."""
    return table[0] if len(table) == 1 else table[state]


def with_row(table: Float[Array, "S A"], state: Array, row: Float[Array, " A"]) -> Float[Array, "S A"]:
    """The table with one state's row replaced."""
    # A select fuses with its neighbours in a batch, where an indexed update would be a scatter.
    if len(table) == 1:
        return row[None]
    return jnp.where(jnp.arange(len(table))[:, None] == state, row[None], table)
