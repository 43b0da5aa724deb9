"""A learner whose parameters differ between a subject's conditions, as one that the other verbs can run."""

import dataclasses
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.behavior.learners.models import AbstractLearner
from telicjax.worlds.episodes import Episodes


class Switching(AbstractLearner):
    """One memory under parameters that change from trial to trial. Its state is `state · C + condition`.

    The memory starts from each parameter's mean over the conditions.
    """

    _learner: AbstractLearner
    _values: dict[str, Array]
    _switched: tuple[str, ...] = eqx.field(static=True)
    _count: int = eqx.field(static=True)

    @staticmethod
    def of(learner: AbstractLearner, values: dict[str, Float[ArrayLike, "... C"]], count: int) -> "Switching":
        """The learner with some parameters by condition."""
        own = {name: getattr(learner, name) for name in learner.bounds if name not in values}
        own |= {f"{name} {c}": jnp.asarray(x)[..., c] for name, x in values.items() for c in range(count)}
        return Switching(learner.replace(**dict.fromkeys(learner.bounds, 0.0)), own, tuple(values), count)

    @property
    def unit_rewards(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._learner.unit_rewards

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        return {name: self._learner.bounds[name.split()[0]] for name in self._values}

    def __getattr__(self, name: str) -> Array:
        if name not in self.__dict__.get("_values", ()):
            raise AttributeError(name)
        return self._values[name]

    def _weighted(self, weights: Float[Array, " C"]) -> AbstractLearner:
        values = {name: value for name, value in self._values.items() if " " not in name}
        for name in self._switched:
            values[name] = cast(
                Array, sum(weights[c] * self._values[f"{name} {c}"] for c in range(self._count))
            )
        return self._learner.replace(**values)

    def _at(self, state: Array) -> tuple[AbstractLearner, Array]:
        return self._weighted(jnp.arange(self._count) == state % self._count), state // self._count

    def initial(self, n_states: int, n_actions: int) -> PyTree:
        return self._weighted(jnp.full(self._count, 1 / self._count)).initial(
            n_states // self._count, n_actions
        )

    def logits(self, memory: PyTree, state: Array) -> Array:
        learner, state = self._at(state)
        return learner.logits(memory, state)

    def update(self, memory: PyTree, state: Array, action: Array, reward: Array) -> PyTree:
        learner, state = self._at(state)
        return learner.update(memory, state, action, reward)

    def latents(self, memory: PyTree, state: Array, action: Array, reward: Array) -> dict[str, Array]:
        learner, state = self._at(state)
        return learner.latents(memory, state, action, reward)


class Recoded(NamedTuple):
    """Episodes in which a subject's conditions are subjects of their own or, if they alternate, states."""

    episodes: Episodes
    sizes: tuple[int, int]
    ends: Float[Array, "subjects 2"]
    n_conditions: int
    alternating: bool

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that go with these episodes."""
        return {"reward_range": self.ends, "n_states": self.sizes[0], "n_actions": self.sizes[1]}


def recode(
    episodes: Episodes, sizes: tuple[int, int], ends: Array, rows: Int[np.ndarray, " codes"]
) -> Recoded:
    """`rows` gives each condition code's place among the conditions that have parameters of their own."""
    count, condition = int(rows.max()) + 1, rows[np.maximum(np.asarray(episodes.condition), 0)]
    if count == 1:
        return Recoded(episodes, sizes, ends, 1, False)
    if condition.ndim == 2:
        states, sizes = np.asarray(episodes.states), (sizes[0] * count, sizes[1])
        states = np.where(states < 0, -1, states * count + condition)
        labels = episodes.labels._replace(state=tuple(range(sizes[0])))
        return Recoded(dataclasses.replace(episodes, states=states, labels=labels), sizes, ends, count, True)
    labels = episodes.labels._replace(subject=tuple(range(episodes.n_subjects * count)))
    episodes = dataclasses.replace(
        episodes, subject=np.asarray(episodes.subject) * count + condition, labels=labels
    )
    return Recoded(episodes, sizes, jnp.repeat(ends, count, axis=0), count, False)


def with_values(
    model: AbstractLearner,
    values: dict[str, Float[ArrayLike, "*draws subjects C"]],
    count: int,
    alternating: bool,
) -> AbstractLearner:
    """The learner for `Recoded` episodes. A value that is the same in all conditions has `C = 1`."""
    arrays = {name: jnp.asarray(value) for name, value in values.items()}
    model = model.replace(**{name: x[..., 0] for name, x in arrays.items()})
    varying = {name: x for name, x in arrays.items() if x.shape[-1] > 1}
    if alternating:
        return Switching.of(model, dict(varying), count)
    shared = {name: getattr(model, name) for name in model.bounds if name not in varying}
    repeated = {name: jnp.repeat(x, count, axis=-1) for name, x in shared.items() if jnp.ndim(x)}
    return model.replace(**repeated, **{name: x.reshape(*x.shape[:-2], -1) for name, x in varying.items()})
