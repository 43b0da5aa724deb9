"""What the `train` study learns: a gymnax environment, the user's own, or a small example."""

import difflib
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from telicjax.policies.networks import MLPPolicy, RecurrentPolicy
from telicjax.policies.rollouts import Stage, World
from telicjax.studies.runtime.user_code import load_code, names_code
from telicjax.telic.experiences.sampled import Features
from telicjax.telic.learning.actor_critic.scaling import is_index
from telicjax.telic.learning.setting import Progress
from telicjax.telic.state import TelicState
from telicjax.worlds.environment import Environment
from telicjax.worlds.rollouts import Rollouts
from telicjax.worlds.simulator import Simulator


def total_reward(episode: Rollouts) -> Array:
    """The return."""
    return episode.rewards.sum()


class Task(NamedTuple):
    """The keys of the dict that a user's function may return."""

    env: World
    features: Features = total_reward
    names: Sequence[str] = ()
    horizon: int = 0
    state: TelicState | None = None
    progress: Progress | None = None
    policy: Callable[[PRNGKeyArray], PyTree] | None = None


def load_task(source: str) -> Task:
    """From a gymnax name or `FILE.py:FUNCTION`; the example if it is empty."""
    if not source:
        return _parking()
    if not names_code(source):
        return _from_gymnax(source)
    made = load_code(source)()
    given: dict[str, Any] = made if isinstance(made, dict) else {"env": made}
    if unknown := sorted(map(str, set(given) - set(Task._fields))):
        raise ValueError(
            f"{source} returned the key {unknown[0]!r}; the choices are {', '.join(Task._fields)}"
        )
    if not isinstance(given.get("env"), World):
        raise ValueError(f"{source} must return a Simulator or an Environment, or a dict with one as `env`")
    return Task(**given)


def network(env: World, key: PRNGKeyArray, width: int, recurrent: bool) -> MLPPolicy | RecurrentPolicy:
    """A new policy that fits the environment's observations and actions."""
    if isinstance(env, Environment):
        inputs, actions = [env.n_states], env.n_actions
    else:
        parts, actions = jax.tree.leaves(Stage(env).observation), env.action_space
        if actions is None or any(map(is_index, parts)):
            raise ValueError(
                "return a `policy` too, since the Simulator has no action_space or observes an index"
            )
        inputs = [part.size for part in parts]
    size = math.prod(actions) if isinstance(actions, tuple) else actions
    kind = RecurrentPolicy if recurrent else MLPPolicy
    return kind(inputs, size, key=key, width=width, gaussian=isinstance(actions, tuple))


def _from_gymnax(name: str) -> Task:
    if name.endswith(".py"):
        raise ValueError(f"environment must also name a function in that file, as in {name}:make")
    try:
        gymnax = importlib.import_module("gymnax")
    except ModuleNotFoundError:
        raise ValueError(f"{name!r} is taken for a gymnax name, which needs `pip install gymnax`") from None
    if name not in gymnax.registered_envs:
        (nearest,) = difflib.get_close_matches(name, gymnax.registered_envs, n=1, cutoff=0)
        raise ValueError(f"gymnax has no environment named {name!r}; the nearest is {nearest!r}")
    env, params = gymnax.make(name)
    return Task(Simulator.from_gymnax(env, params), horizon=int(params.max_steps_in_episode))


def _parking() -> Task:
    """A cart starts at rest within 2 of the origin, and is pushed 40 times."""

    def reset(key: PRNGKeyArray) -> Array:
        return jnp.array([jax.random.uniform(key, minval=-2, maxval=2), 0])

    def step(key: PRNGKeyArray, state: Array, push: Array) -> tuple[Array, bool]:
        speed = state[1] + 0.1 * push[0]
        return jnp.array([state[0] + 0.1 * speed, speed]), False

    def features(episode: Rollouts) -> Array:
        return jnp.stack([jnp.abs(episode.states[-1, 0]), jnp.sum(episode.actions**2)])

    env, state = Simulator(reset, step, action_space=(1,)), TelicState(upper=jnp.array([0.2, 10.0]))
    return Task(env, features, ["final distance", "effort"], 40, state)
