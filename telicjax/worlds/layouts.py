"""Several layouts of one set of states."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.core.checks import is_traced, require_shape
from telicjax.worlds.environment import Environment
from telicjax.worlds.grid import GridWorld

Layouts = Environment | Sequence[Environment]


def grid_layouts(free: Bool[ArrayLike, "L rows columns"], *, bump: bool = False) -> list[Environment]:
    """One environment for each arrangement of walls. In all, a cell is state `row · columns + column`.

    Actions are N, E, S and W. A move into a wall is illegal or, with `bump`, stays in place.

    Examples:
        >>> tx.grid_layouts([[[True, True, False]]])[0].legal[1].tolist()
        [False, False, False, True]
    """
    require_shape("free", free, ("L", "rows", "columns"))
    free = np.asarray(free, bool)
    if not free.any((1, 2)).all():
        raise ValueError("free has a layout with no free cell")
    targets = np.asarray(GridWorld(np.ones(free.shape[1:], bool)).environment.successors)[..., 0]
    own = np.arange(len(targets))[:, None]
    layouts = []
    for cells in free.reshape(len(free), -1):
        moves = cells[targets] & (targets != own)
        successors = np.where(moves, targets, own)[..., None]
        legal = moves | bump | ~moves.any(1, keepdims=True)
        layouts.append(Environment(successors, np.ones(successors.shape), cells / cells.sum(), legal=legal))
    return layouts


class Stack(NamedTuple):
    """Layouts along a first axis, and whether they are all valid."""

    successors: Int[Array, "L S A M"]
    probs: Float[Array, "L S A M"]
    done: Bool[Array, "L S A M"]
    legal: Bool[Array, "L S A"]
    valid: Bool[Array, ""] | np.bool


def stack_layouts(env: Layouts) -> Stack:
    """One environment, or several with the same states and actions."""
    layouts = list(env) if isinstance(env, Sequence) else [env]
    if not layouts or not all(isinstance(layout, Environment) for layout in layouts):
        raise ValueError("env must be an Environment, such as world.environment, or a list of them")
    if len({layout.legal.shape for layout in layouts}) > 1:
        raise ValueError("the layouts in env must share their states and actions; see grid_layouts")
    traced = is_traced(layouts)
    xp: Any = jnp if traced else np
    width = max(layout.probs.shape[-1] for layout in layouts)

    def stacked(name: str) -> Array:
        tables = [getattr(layout, name) for layout in layouts]
        return xp.stack([xp.pad(table, ((0, 0), (0, 0), (0, width - table.shape[-1]))) for table in tables])

    valid = jnp.stack([jnp.asarray(layout.valid()) for layout in layouts]).all() if traced else np.True_
    legal = xp.stack([layout.legal for layout in layouts])
    return Stack(stacked("successors"), stacked("probs"), stacked("done"), legal, valid)
