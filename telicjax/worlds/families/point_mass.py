"""A point that moves freely among a map's walls."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from telicjax.core.checks import as_float, require, require_shape, require_within
from telicjax.io.maps import Cell
from telicjax.worlds.grid import GridWorld
from telicjax.worlds.simulated_tasks import SimulatedTasks
from telicjax.worlds.simulator import Simulator

# How near its cell's edge the point can come, which on the largest map is still far above rounding.
_REACH = 0.49


def point_mass(
    world: GridWorld,
    horizon: int,
    goals: Float[ArrayLike, "G 2"] | Literal["anywhere"] | None = None,
    *,
    speed: float = 1.0,
    inertia: float = 0.0,
    noise: float = 0.0,
    radius: float = 0.5,
    discount: ArrayLike = 1.0,
) -> SimulatedTasks:
    """Steer a point to within `radius` of a goal, paying 1 for each step. States and actions are continuous.

    Positions are (row, column), with each cell's centre at whole numbers. An action `a` of shape `[2]` sets
    the velocity to `inertia · v + (1 - inertia) · speed · u / max(1, |u|)`, where `u = a + noise · ε`. The
    point slides along walls and cannot pass them; holes count as walls. Episodes start at rest, anywhere.

    Args:
        world: the map.
        horizon: the most steps in an episode.
        goals: positions, by default the centre of every cell, or "anywhere" to draw them uniformly.
        speed: the most cells moved in a step, up to 1.
        inertia: from 0 to 1. Above 0 the state, which is what policies observe, is the position and then
            the velocity, `[4]`; at 0 it is the position alone.
        noise: the standard deviation added to each component of an action.
        radius: up to 1, so that no goal is reached across a wall.
        discount: from 0 to 1.

    Examples:
        >>> tasks = tx.point_mass(tx.GridWorld.from_text("..#."), 10)
        >>> print(tasks.simulator.step(jax.random.key(0), jnp.array([0.0, 1.0]), jnp.array([0.0, 9.0]))[0])
        [0.   1.49]
    """
    if not isinstance(world, GridWorld):
        raise ValueError(f"world must be a GridWorld, not {type(world).__name__}")
    for name, value in {"speed": speed, "inertia": inertia, "radius": radius}.items():
        require_within(name, value, 0, 1)
    require_within("noise", noise, 0, np.inf)
    free = ~np.isin(np.asarray(world.grid), (Cell.WALL, Cell.HOLE))
    centres, walled = as_float(np.argwhere(free)), jnp.asarray(np.pad(free, 1))
    if isinstance(goals, str):
        if goals != "anywhere":
            raise ValueError(f'goals must be positions, "anywhere" or None, not {goals!r}')
        targets = eqx.Partial(_anywhere, centres, 2)
    else:
        targets = centres if goals is None else as_float(goals)
        require_shape("goals", targets, ("G", 2))
        require(_is_free, np.pad(free, 1), targets, message="goals must lie in the map's free cells")
    reset = eqx.Partial(_anywhere, centres, 4 if inertia else 2)
    step = eqx.Partial(_step, walled, *map(as_float, (speed, inertia)), as_float(noise) if noise else None)
    simulator, arrived = Simulator(reset, step, None, (2,)), eqx.Partial(_arrived, as_float(radius))
    return SimulatedTasks(simulator, targets, _cost, horizon, terminal=arrived, discount=discount)


def _is_free(xp: Any, walled: Array, positions: Array) -> Bool[Array, " G"]:
    cells = xp.clip(xp.nan_to_num(xp.round(positions), nan=-1) + 1, 0, xp.array([walled.shape]) - 1)
    return walled[tuple(cells.astype(int).T)]


def _anywhere(centres: Array, size: int, key: PRNGKeyArray) -> Array:
    cell_key, offset_key = jax.random.split(key)
    offset = jax.random.uniform(offset_key, (2,), centres.dtype, -_REACH, _REACH)
    return jnp.pad(centres[jax.random.randint(cell_key, (), 0, len(centres))] + offset, (0, size - 2))


def _step(
    walled: Array,
    speed: Array,
    inertia: Array,
    noise: Array | None,
    key: PRNGKeyArray,
    state: Array,
    push: Array,
) -> tuple[Array, bool]:
    push = push.astype(state.dtype)
    push = push if noise is None else push + noise * jax.random.normal(key, (2,), state.dtype)
    velocity = speed * push / jnp.maximum(jnp.hypot(*push), 1)
    if len(state) == 4:
        velocity = inertia * state[2:] + (1 - inertia) * velocity
    position = list(state[:2])
    # One axis at a time, and at most into the next cell, so the path crosses only free cells.
    for axis, along in enumerate(np.eye(2, dtype=np.int32)):
        cell = jnp.round(jnp.stack(position)).astype(jnp.int32)
        before, after = (walled[tuple(cell + 1 + sign * along)] for sign in (-1, 1))
        low, high = cell[axis] - _REACH - before, cell[axis] + _REACH + after
        position[axis] = jnp.clip(position[axis] + velocity[axis], low, high).astype(state.dtype)
    arrival = jnp.stack(position)
    return jnp.concatenate([arrival, arrival - state[:2]])[: len(state)], False


def _arrived(radius: Array, goal: Array, state: Array) -> Bool[Array, ""]:
    return jnp.sum((state[:2] - goal) ** 2) <= radius**2


def _cost(goal: Array, state: Array, action: Array, arrival: Array) -> float:
    return -1.0
