"""Environments given as pure functions, whose states can be any arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from telicjax.core.arrays import entry
from telicjax.core.checks import require_count
from telicjax.core.random import pick, thresholds
from telicjax.numerics.loop import choose
from telicjax.worlds.environment import Environment


class Simulator(eqx.Module):
    """An environment that can only be sampled. Its functions handle one episode and must be traceable.

    Attributes:
        reset: `key -> state`.
        step: `(key, state, action) -> (next state, done)`.
        observe: `state -> observation`, which is what policies see; by default the state itself.
        action_space: the number of actions, or the shape of a continuous one. If it is given, a policy that
            acts otherwise is refused.

    Examples:
        >>> walk = tx.Simulator(lambda key: 0.0, lambda key, x, move: (x + move, False))
        >>> ends = tx.rollout(tx.GaussianPolicy(1.0), walk, 4, key=jax.random.key(0)).states[:, -1]
        >>> print(round(ends.mean()), round(ends.std()))
        4 2
    """

    reset: Callable[[PRNGKeyArray], PyTree]
    step: Callable[[PRNGKeyArray, PyTree, Array], tuple[PyTree, ArrayLike]]
    observe: Callable[[PyTree], PyTree] | None = None
    action_space: int | tuple[int, ...] | None = eqx.field(default=None, static=True)

    def __check_init__(self) -> None:
        for name in ("reset", "step", *(() if self.observe is None else ("observe",))):
            if not callable(getattr(self, name)):
                raise ValueError(f"{name} must be a function, not {type(getattr(self, name)).__name__}")
        if self.action_space is not None and not isinstance(self.action_space, tuple):
            require_count("action_space", self.action_space)

    @classmethod
    def from_environment(cls, env: Environment) -> Self:
        """A finite environment that can only be sampled. Its state is the state's index."""
        reset = eqx.Partial(draw_row, thresholds(env.initial), row=0)
        step = eqx.Partial(_finite_step, thresholds(env.probs), env.successors, env.done)
        return cls(reset, step, None, env.n_actions)

    @classmethod
    def from_gymnax(cls, env: Any, params: Any) -> Self:
        """From what `gymnax.make` returns. States have the fields `observation`, `reward` and `inner`.

        Episodes end at the time limit in `params`. A gymnax wrapper hides the inner state in which an
        episode ends, so with one the last `inner` repeats the one before.
        """
        params = env.default_params if params is None else params
        space = env.action_space(params)
        actions = int(space.n) if hasattr(space, "n") else getattr(space, "shape", None)
        actions = actions if actions is None or isinstance(actions, int) else tuple(map(int, actions))
        step = eqx.Partial(_gymnax_step, env, params, actions)
        return cls(eqx.Partial(_gymnax_reset, env, params), step, _gymnax_observe, actions)


def checked_step(step: Callable, key: PRNGKeyArray, state: PyTree, action: Array) -> tuple[PyTree, Array]:
    """A user's `step`, refused unless it returns a state like the one it was given and one flag."""
    outcome = step(key, state, action)
    if not isinstance(outcome, tuple) or len(outcome) != 2 or jnp.size(outcome[1]) != 1:
        raise ValueError("step must return (next state, done), where done is one boolean")
    arrival = jax.tree.map(jnp.asarray, outcome[0])
    if _layout(arrival) != _layout(state):
        raise ValueError(f"step returns a state of {_layout(arrival)}, but reset one of {_layout(state)}")
    return arrival, jnp.reshape(outcome[1], ()).astype(bool)


def _layout(state: PyTree) -> PyTree:
    """Shapes, and whether numbers are whole: a step's fractions would be lost in a whole first state."""
    return jax.tree.map(
        lambda x: f"{'floats' if eqx.is_inexact_array(x) else 'integers'}{list(x.shape)}", state
    )


def draw_row(edges: Float[Array, "*R A"], key: PRNGKeyArray, row: ArrayLike) -> Array:
    """An index from one row of a table of `thresholds`."""
    return pick(edges, row, jax.random.uniform(key, dtype=edges.dtype))


def _finite_step(
    edges: Array, successors: Array, done: Array, key: PRNGKeyArray, state: Array, action: Array
) -> tuple[Array, Array]:
    _, actions, slots = edges.shape
    pair = state * actions + action
    outcome = pair * slots + draw_row(edges, key, pair)
    return entry(successors, outcome), entry(done, outcome)


class GymnaxState(NamedTuple):
    """What a gymnax environment last showed and paid, and its own state."""

    observation: Array
    reward: Float[Array, ""]
    inner: PyTree


def _gymnax_reset(env: Any, params: Any, key: PRNGKeyArray) -> GymnaxState:
    observation, inner = (env.reset if _is_wrapper(env) else env.reset_env)(key, params)
    return GymnaxState(observation, jnp.zeros(()), inner)


def _gymnax_step(
    env: Any,
    params: Any,
    actions: int | tuple[int, ...] | None,
    key: PRNGKeyArray,
    state: GymnaxState,
    action: Array,
) -> tuple:
    action = action.reshape(actions) if isinstance(actions, tuple) else action
    # `env.step` replaces the last state of an episode with the first of the next, but wrappers need it.
    if _is_wrapper(env):
        observation, inner, reward, *ends, info = env.step(key, state.inner, action, params)
        done = jnp.any(jnp.stack(ends))
        observation, inner = choose(done, (info["final_observation"], state.inner), (observation, inner))
    else:
        observation, inner, reward, done, _ = env.step_env(key, state.inner, action, params)
        done = jnp.logical_or(done, env.is_truncated(inner, params))
    return GymnaxState(observation, jnp.reshape(reward, ()).astype(state.reward.dtype), inner), done


def _is_wrapper(env: Any) -> bool:
    return env.step_env.__self__ is not env


def _gymnax_observe(state: GymnaxState) -> Array:
    return state.observation
