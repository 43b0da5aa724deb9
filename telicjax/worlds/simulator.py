"""Environments given as pure functions, whose states can be any arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree


class Simulator(eqx.Module):
    """An environment that can only be sampled. Its functions handle one episode and must be traceable.

    A function made with `equinox.Partial` keeps its arrays as data, so that changing them does not recompile.

    Attributes:
        reset: `key -> state`.
        step: `(key, state, action) -> (next state, done)`.
        observe: `state -> observation`, which is what policies see; by default the state itself.

    >>> walk = Simulator(lambda key: jnp.zeros(1), lambda key, x, move: (x + move, False))
    """

    reset: Callable[[PRNGKeyArray], PyTree]
    step: Callable[[PRNGKeyArray, PyTree, Array], tuple[PyTree, Any]]
    observe: Callable[[PyTree], PyTree] | None = None

    def __check_init__(self) -> None:
        for name in ("reset", "step", *(() if self.observe is None else ("observe",))):
            if not callable(getattr(self, name)):
                raise ValueError(f"{name} must be a function, not {type(getattr(self, name)).__name__}")

    @classmethod
    def from_gymnax(cls, env: Any, params: Any) -> Self:
        """From what `gymnax.make` returns. States have the fields `observation`, `reward` and `inner`."""
        return cls(
            eqx.Partial(_gymnax_reset, env, params), eqx.Partial(_gymnax_step, env, params), _gymnax_observe
        )


class GymnaxState(NamedTuple):
    """What a gymnax environment last showed and paid, and its own state."""

    observation: Array
    reward: Float[Array, ""]
    inner: PyTree


def _gymnax_reset(env: Any, params: Any, key: PRNGKeyArray) -> GymnaxState:
    observation, inner = env.reset_env(key, params)
    return GymnaxState(observation, jnp.zeros(()), inner)


def _gymnax_step(env: Any, params: Any, key: PRNGKeyArray, state: GymnaxState, action: Array) -> tuple:
    # `env.step` would replace the last state of an episode with the first of the next.
    observation, inner, reward, done, *_ = env.step_env(key, state.inner, action, params)
    return GymnaxState(observation, jnp.reshape(reward, ()), inner), done


def _gymnax_observe(state: GymnaxState) -> Array:
    return state.observation
