"""XLand-MiniGrid's rulesets as a family of goals. The `xminigrid` package is needed only on calling it."""

import importlib
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from telicjax.core.checks import as_float, require_count, require_finite
from telicjax.worlds.simulated_tasks import SimulatedTasks
from telicjax.worlds.simulator import Simulator

_COLORS = ("RED", "GREEN", "BLUE", "PURPLE", "YELLOW", "GREY", "ORANGE", "WHITE", "BROWN", "PINK")


def xland_tasks(
    env: Any,
    params: Any,
    rulesets: Any,
    *,
    horizon: int | None = None,
    step_cost: ArrayLike = 0.0,
    discount: ArrayLike = 1.0,
) -> SimulatedTasks:
    """A task for each ruleset of an XLand-MiniGrid environment (Nikulin et al., 2024).

    A policy observes the ruleset's index and the agent's view, as a one-hot tile and colour for each cell.
    A state is the environment's `TimeStep`, and a step pays its reward less `step_cost`.

    Args:
        env: with `params`, what `xminigrid.make("XLand-MiniGrid-R1-9x9")` or the like returns.
        params: see `env`.
        rulesets: a `RuleSet` whose arrays have a first axis over goals, as from
            `jax.vmap(benchmark.get_ruleset)(indices)`. A number up to 10 stands for that many balls of
            different colours, each of which it is one goal to step next to.
        horizon: by default the environment's `max_steps`.
        step_cost: what each step costs.
        discount: from 0 to 1.

    Examples:
        >>> import xminigrid  # doctest: +SKIP
        >>> tx.xland_tasks(*xminigrid.make("XLand-MiniGrid-R1-9x9"), 3).input_sizes()  # doctest: +SKIP
        (3, 625)
    """
    if not hasattr(params, "ruleset"):
        raise ValueError("env and params must come from xminigrid.make, for one of the XLand-MiniGrid names")
    constants = importlib.import_module("xminigrid.core.constants")
    if isinstance(rulesets, int | np.integer):
        rulesets = _balls(params.ruleset, require_count("rulesets", rulesets), constants)
    if np.ndim(getattr(rulesets, "goal", ())) != 2:
        raise ValueError("rulesets must be a number, or a RuleSet whose arrays have a first axis over goals")
    require_finite("step_cost", step_cost)
    start = eqx.Partial(_start, env, params, rulesets)
    observe = eqx.Partial(_one_hot, constants.NUM_TILES, constants.NUM_COLORS)
    step, tiles = eqx.Partial(_step, env, params), np.asarray(rulesets.init_tiles)
    return SimulatedTasks(
        Simulator(eqx.Partial(start, goal=0), step, observe, env.num_actions(params)),
        len(tiles),
        eqx.Partial(_reward, as_float(step_cost)),
        params.max_steps if horizon is None else horizon,
        start=start,
        # With the same objects for every goal, a first view says nothing of which it is.
        start_prob=_alike if np.all(tiles == tiles[0]) else None,
        discount=discount,
    )


def _balls(empty: Any, count: int, constants: Any) -> Any:
    if count > len(_COLORS):
        raise ValueError(f"rulesets can stand for at most {len(_COLORS)} balls, not {count}")
    near = importlib.import_module("xminigrid.core.goals").AgentNearGoal
    balls = jnp.array(
        [(constants.Tiles.BALL, getattr(constants.Colors, c)) for c in _COLORS[:count]], jnp.uint8
    )
    return jax.vmap(lambda ball: empty.replace(goal=near(tile=ball).encode(), init_tiles=balls))(balls)


def _start(env: Any, params: Any, rulesets: Any, key: PRNGKeyArray, goal: ArrayLike) -> Any:
    return env.reset(
        params.replace(ruleset=jax.tree.map(lambda leaf: jnp.asarray(leaf)[goal], rulesets)), key
    )


def _step(env: Any, params: Any, key: PRNGKeyArray, state: Any, action: Array) -> tuple[Any, Array]:
    arrival = env.step(params, state, action)
    return arrival, arrival.last()


def _one_hot(tiles: int, colors: int, state: Any) -> Array:
    view = state.observation
    return jnp.concatenate([jax.nn.one_hot(view[..., 0], tiles), jax.nn.one_hot(view[..., 1], colors)], -1)


def _reward(step_cost: Array, goal: Array, state: Any, action: Array, arrival: Any) -> Array:
    return arrival.reward - step_cost


def _alike(goal: Array, state: Any) -> float:
    return 1.0
