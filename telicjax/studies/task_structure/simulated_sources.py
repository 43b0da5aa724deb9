"""What the `simulated` study examines, and where its states and goals are drawn."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from telicjax.core.tracing import blaming
from telicjax.relevance.sampled.setting import MOST_NUMBERED
from telicjax.studies.runtime.maps import open_states
from telicjax.studies.runtime.user_code import load_code
from telicjax.worlds.families.point_mass import point_mass
from telicjax.worlds.grid import GridWorld
from telicjax.worlds.simulated_tasks import SimulatedTasks
from telicjax.worlds.tasks import TaskFamily

Position = Callable[[PyTree], ArrayLike]


class Subject(NamedTuple):
    """The keys of the dict that a user's function may return."""

    tasks: SimulatedTasks
    policy: Callable[[PRNGKeyArray], PyTree] | None = None
    trained: PyTree = None
    states: PyTree = None
    position: Position | None = None
    goal_position: Position | None = None


def from_code(source: str, horizon: int) -> Subject:
    """From `FILE.py:FUNCTION`. A horizon of 0 keeps the tasks' own."""
    made = load_code(source)()
    given: dict[str, Any] = dict(made) if isinstance(made, dict) else {"tasks": made}
    for name in given:
        if name not in Subject._fields:
            raise ValueError(f"{source} returned {name!r}, which is none of {', '.join(Subject._fields)}")
    tasks = given.pop("tasks", None)
    if isinstance(tasks, TaskFamily):
        if not horizon:
            raise ValueError(f"{source} returned a TaskFamily, so set horizon, the most steps in an episode")
        tasks = tasks.simulated(horizon)
    if not isinstance(tasks, SimulatedTasks):
        raise ValueError(f"{source} must return SimulatedTasks, or a dict that has them as `tasks`")
    if given.get("policy") is not None and given.get("trained") is not None:
        raise ValueError(f"{source} returned both a `policy` to train and one that is `trained`; keep one")
    for name in "policy", "position", "goal_position":
        if given.get(name) is not None and not callable(given[name]):
            raise ValueError(f"`{name}` from {source} must be a function")
    return Subject(dataclasses.replace(tasks, horizon=horizon or tasks.horizon), **given)


def from_map(world: GridWorld, family: TaskFamily, horizon: int, continuous: bool) -> Subject:
    """Navigation to a family's goals, with cells as positions."""
    cells, horizon = jnp.asarray(world.cells, float), horizon or min(10 * world.diameter, 2000)
    goals = cells[family.goals]
    if not continuous:
        return Subject(family.simulated(horizon), position=cells.__getitem__, goal_position=goals.__getitem__)
    centres = cells[open_states(world)]
    return Subject(
        point_mass(world, horizon, goals), states=centres if len(centres) <= MOST_NUMBERED else None
    )


def positions(name: str, position: Position | None, items: PyTree) -> tuple[Float[np.ndarray, "N 2"], str]:
    """Two numbers for each item, and what they are. By default its own, or its principal components."""
    if position is not None:
        with blaming(name):
            found = np.asarray(jax.vmap(lambda item: jnp.asarray(position(item), float))(items))
        if found.shape[1:] != (2,):
            raise ValueError(f"{name} must return two numbers, not an array of shape {list(found.shape[1:])}")
        return found, name.replace("_", " ")
    found = np.concatenate(
        [np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(items)], 1, dtype=float
    )
    wide = found.shape[1] > 2
    if wide:
        left, sizes, _ = np.linalg.svd(found - found.mean(0)[None], full_matrices=False)
        found = (left * sizes[None])[:, :2]
    return np.pad(found, ((0, 0), (0, 2 - found.shape[1]))), "principal component" if wide else "component"


def state_positions(subject: Subject, states: PyTree) -> tuple[Float[np.ndarray, "N 2"], str]:
    """Without a `position`, those of what the policy sees."""
    observe: Callable[[PyTree], Array] | None = subject.tasks.simulator.observe
    if subject.position is None and observe is not None:
        states = jax.vmap(observe)(states)
    return positions("position", subject.position, states)
