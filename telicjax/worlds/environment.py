"""Finite environments, stored as each state and action's list of successors."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.core.checks import (
    Valid,
    as_float,
    is_traced,
    require,
    require_count,
    require_distribution,
    require_shape,
)
from telicjax.worlds.gymnasium_tables import gymnasium_table


class Environment(eqx.Module):
    """`S` states and `A` actions, each pair with up to `M` outcomes; unused slots have probability 0.

    Attributes:
        successors: the state that each outcome leads to.
        probs: the probability of each outcome.
        initial: the distribution of the first state.
        done: whether the outcome ends the episode. Features and rewards are zero afterwards.
        legal: the actions available in each state. Policies are renormalized over them.

    Examples:
        >>> swap = tx.Environment.from_dense([[[0, 1]], [[1, 0]]], initial=[1, 0])
        >>> swap.successors.tolist()
        [[[1]], [[0]]]
    """

    successors: Int[Array, "S A M"]
    probs: Float[Array, "S A M"]
    initial: Float[Array, " S"]
    done: Bool[Array, "S A M"]
    legal: Bool[Array, "S A"]

    def __init__(
        self,
        successors: Int[ArrayLike, "S A M"],
        probs: Float[ArrayLike, "S A M"],
        initial: Float[ArrayLike, " S"],
        *,
        done: Bool[ArrayLike, "S A M"] | None = None,
        legal: Bool[ArrayLike, "S A"] | None = None,
    ) -> None:
        require_shape("probs", probs, ("S", "A", "M"))
        shape = np.shape(probs)
        done = np.zeros(shape, bool) if done is None else done
        legal = np.ones(shape[:2], bool) if legal is None else legal
        require_shape("successors", successors, shape)
        require_shape("initial", initial, shape[:1])
        require_shape("done", done, shape)
        require_shape("legal", legal, shape[:2])
        _require_dynamics(successors, probs, initial, legal)
        self.successors = jnp.asarray(successors, jnp.int32)
        self.probs, self.initial = as_float(probs), as_float(initial)
        self.done, self.legal = jnp.asarray(done, bool), jnp.asarray(legal, bool)

    @classmethod
    def from_dense(
        cls,
        transitions: Float[ArrayLike, "S A S"],
        initial: Float[ArrayLike, " S"],
        *,
        done: Bool[ArrayLike, "..."] | None = None,
        legal: Bool[ArrayLike, "S A"] | None = None,
        max_successors: int | None = None,
    ) -> Self:
        """From `p(s'|s, a)`. `done` is `[S]`, for states that end the episode, `[S, A]` or `[S, A, S]`.

        Concrete transitions are stored sparse. Traced ones keep all `S` successors, or the `max_successors`
        likeliest; if that drops probability, solvers report invalid input.
        """
        xp: Any = jnp if is_traced((transitions, done, legal)) else np
        dense = xp.asarray(transitions)
        size = len(dense) if dense.ndim else "S"
        require_shape("transitions", dense, (size, "A", size))
        states, actions, _ = dense.shape
        legal = np.ones((states, actions), bool) if legal is None else legal
        require_shape("legal", legal, (states, actions))
        _require_outcomes("transitions", dense, legal)
        if max_successors is not None:
            width = min(states, require_count("max_successors", max_successors))
            message = f"transitions has a state and action with more than max_successors={width} successors"
            fits = require(lambda _, p: (p != 0).sum(-1) <= width, dense, message=message)
            dense = dense if xp is np else jnp.where(fits, dense, jnp.nan)
        else:
            width = states if xp is jnp else int((dense != 0).sum(-1).max())
        successors = xp.broadcast_to(xp.arange(states), dense.shape)
        if width < states:
            successors = xp.argsort(dense == 0, axis=-1, stable=True)[..., :width]
        if done is not None:
            require_shape("done", done, (states,), (states, actions), dense.shape)
            ends = xp.asarray(done, bool)
            ends = xp.broadcast_to(ends[..., None] if ends.ndim == 2 else ends, dense.shape)
            done = xp.take_along_axis(ends, successors, axis=-1)
        probs = xp.take_along_axis(dense, successors, axis=-1)
        return cls(successors, probs, initial, done=done, legal=legal)

    @classmethod
    def from_gymnasium(cls, gym_env: object) -> Self:
        """From anything with a transition table `P`, such as FrozenLake, Taxi or CliffWalking."""
        table = gymnasium_table(gym_env)
        legal = table.probs.sum(-1) > 0
        return cls(table.successors, table.probs, table.initial, done=table.done, legal=legal)

    @property
    def n_states(self) -> int:
        """`S`."""
        return self.probs.shape[-3]

    @property
    def n_actions(self) -> int:
        """`A`."""
        return self.probs.shape[-2]

    def starting_from(self, start: int | Float[ArrayLike, " S"]) -> Self:
        """The same dynamics from one state, or from another initial distribution."""
        if np.ndim(start) == 0:
            require_states(start, self.n_states, f"start must be a state from 0 to {self.n_states - 1}")
            start = jax.nn.one_hot(start, self.n_states, dtype=self.initial.dtype)
        return type(self)(self.successors, self.probs, start, done=self.done, legal=self.legal)

    def valid(self) -> Valid:
        """Whether traced values pass the checks that concrete ones passed on construction."""
        return _require_dynamics(self.successors, self.probs, self.initial, self.legal)


def require_states(values: ArrayLike, states: int, message: str) -> Valid:
    """`require` whole numbers from 0 to `states - 1`."""
    return require(lambda _, s: (s >= 0) & (s < states) & (s % 1 == 0), values, message=message)


def _require_outcomes(name: str, probs: ArrayLike, legal: ArrayLike) -> Valid:
    """Rows of illegal actions may be all zero."""
    xp: Any = jnp if is_traced((probs, legal)) else np
    table = xp.asarray(probs)
    unused = ~xp.asarray(legal, bool)[..., None] & xp.all(table == 0, axis=-1, keepdims=True)
    return require_distribution(name, xp.where(unused, 1 / table.shape[-1], table))


def _require_dynamics(successors: ArrayLike, probs: ArrayLike, initial: ArrayLike, legal: ArrayLike) -> Valid:
    states = np.shape(initial)[0]
    valid = require_states(successors, states, f"successors must be states from 0 to {states - 1}")
    valid &= require(lambda _, ok: ok.any(-1), legal, message="legal leaves a state with no action")
    return valid & _require_outcomes("probs", probs, legal) & require_distribution("initial", initial)
