"""Several layouts of one set of states, and what they imply about observed episodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.core.checks import is_traced, require_shape
from telicjax.worlds.environment import Environment
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.grid import GridWorld

Layouts = Environment | Sequence[Environment]


def grid_layouts(free: Bool[ArrayLike, "L rows columns"], *, bump: bool = False) -> list[Environment]:
    """One environment for each arrangement of walls. In all, a cell is state `row · columns + column`.

    Actions are N, E, S and W. A move into a wall is illegal or, with `bump`, stays in place.

    >>> grid_layouts([[[True, True, False]]])[0].legal[1].tolist()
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


def implied_actions(episodes: Episodes, env: Layouts) -> Episodes:
    """The episodes with the action that each move implies. A move that several can make is refused."""
    bare = eqx.tree_at(lambda e: e.actions, episodes, None) if episodes.actions is not None else episodes
    steps = observe(bare, stack_layouts(env))
    possible = np.asarray(steps.chances) > 0
    mask = np.asarray(bare.mask)
    _refuse(bare, mask & (possible.sum(-1) > 1), "several actions can make this move; give the actions")
    actions = jnp.asarray(np.where(mask, possible.argmax(-1), -1), jnp.int32)
    rewards = None if bare.rewards is None else jnp.where(mask, bare.rewards, 0)
    return eqx.tree_at(
        lambda e: (e.actions, e.rewards), bare, (actions, rewards), is_leaf=lambda x: x is None
    )


class Stack(NamedTuple):
    """Layouts along a first axis, and whether they are all valid."""

    successors: Int[Array, "L S A M"]
    probs: Float[Array, "L S A M"]
    done: Bool[Array, "L S A M"]
    legal: Bool[Array, "L S A"]
    valid: Any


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

    def stacked(name: str) -> Any:
        tables = [getattr(layout, name) for layout in layouts]
        return xp.stack([xp.pad(table, ((0, 0), (0, 0), (0, width - table.shape[-1]))) for table in tables])

    valid = jnp.stack([jnp.asarray(layout.valid()) for layout in layouts]).all() if traced else np.True_
    legal = xp.stack([layout.legal for layout in layouts])
    return Stack(stacked("successors"), stacked("probs"), stacked("done"), legal, valid)


class Steps(NamedTuple):
    """What was seen at each step.

    Attributes:
        places: `layout · S + state`.
        outcomes: the action, or without actions the first `action · M + slot` that leads to the next state.
        chances: how likely each action makes that outcome; all 0 outside the mask.
        valid: whether the layouts allow every step.
    """

    places: Int[Array, "E T"]
    outcomes: Int[Array, "E T"]
    chances: Float[Array, "E T A"]
    valid: Any


def observe(episodes: Episodes, stack: Stack) -> Steps:
    """Match episodes with their layouts. A concrete step that its layout rules out is named in an error."""
    if not isinstance(episodes, Episodes):
        raise ValueError(f"episodes must be Episodes, not {type(episodes).__name__}; see Episodes.from_lists")
    layouts, states, actions = stack.legal.shape
    for role, size in (
        ("state", states),
        ("action", actions),
        ("condition", layouts if layouts > 1 else None),
    ):
        labels = getattr(episodes.labels, role)
        if labels is not None and size is not None and len(labels) != size:
            raise ValueError(
                f"episodes has {len(labels)} {role} labels, but env has {size}; "
                f"list all of them, in env's order, in {role}_labels"
            )
    steps, faults = _match(episodes.states, episodes.actions, episodes.next_states, episodes.condition, stack)
    reasons = (
        f"its condition is not one of env's {layouts} layouts",
        f"env has only {states} states",
        "env has no such legal action there"
        if episodes.actions is not None
        else "no legal action makes this move",
    )
    if not is_traced(faults):
        for fault, reason in zip(faults, reasons, strict=False):
            _refuse(episodes, np.asarray(fault), reason)
        # Sorted labels need not be in env's order, and then the moves do not follow from the actions.
        if episodes.labels.action is not None:
            _refuse(episodes, np.asarray(faults[3]), "the action cannot make this move; check action_labels")
    return steps


@jax.jit
def _match(states: Array, actions: Array | None, following: Array, condition: Array, stack: Stack) -> tuple:
    layouts, size, arms = stack.legal.shape
    # Episodes that a jitted function closes over are constants, which the compiler folds very slowly.
    states, actions, following = jax.lax.optimization_barrier((states, actions, following))
    layout = jnp.broadcast_to(condition[:, None] * (layouts > 1), states.shape)
    pairs = jnp.clip(layout, 0, layouts - 1), jnp.clip(states, 0, size - 1)
    legal = stack.legal[pairs]
    leads = (stack.successors[pairs] == following[..., None, None]) & legal[..., None]
    moves = jnp.where(leads, stack.probs[pairs], 0)
    if actions is None:
        mask, chances = (states >= 0) & (following >= 0), moves.sum(-1)
        outcomes = jnp.argmax(moves.reshape(*states.shape, -1) > 0, axis=-1).astype(jnp.int32)
    else:
        mask, outcomes = actions >= 0, jnp.clip(actions, 0, arms - 1)
        chances = (legal & (actions[..., None] == jnp.arange(arms)[None, None])).astype(moves.dtype)
    faults = (
        (states >= 0) & (layout >= layouts),
        states >= size,
        mask & ~jnp.any(chances > 0, axis=-1),
        mask & (following >= 0) & ~jnp.any(chances * moves.sum(-1) > 0, axis=-1),
    )
    valid = stack.valid & ~jnp.any(faults[0] | faults[1] | faults[2])
    return Steps(pairs[0] * size + pairs[1], outcomes, jnp.where(mask[..., None], chances, 0), valid), faults


def _refuse(episodes: Episodes, faulty: Bool[np.ndarray, "E T"], reason: str) -> None:
    if not faulty.any():
        return
    episode, step = np.argwhere(faulty)[0]

    def named(role: str, code: Any) -> str:
        labels = getattr(episodes.labels, role)
        return repr(labels[code] if labels and code < len(labels) else int(code))

    states = np.asarray(episodes.states)[episode, step : step + 2]
    seen = "state " + " to ".join(named("state", state) for state in states if state >= 0)
    if episodes.actions is not None and (action := np.asarray(episodes.actions)[episode, step]) >= 0:
        seen += f", action {named('action', action)}"
    who = named("subject", np.asarray(episodes.subject)[episode])
    raise ValueError(
        f"episodes: episode {episode} (subject {who}), step {step}, {seen}: {reason} "
        f"({faulty.sum():,} such steps in all)"
    )
