"""Episodes matched with their layouts: which actions could have made each step, and which steps cannot be."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from telicjax.core.checks import is_traced
from telicjax.core.sharding import auto_sharded
from telicjax.worlds.episodes import Episodes, with_steps
from telicjax.worlds.layouts import Layouts, Stack, stack_layouts


def implied_actions(episodes: Episodes, env: Layouts) -> Episodes:
    """The episodes with the action that each move implies. A move that several can make is refused.

    Examples:
        >>> env = tx.GridWorld.from_text("...").environment
        >>> tx.implied_actions(tx.Episodes([[0, 1, 2, 1]]), env).actions.tolist()  # east, east, west
        [[1, 1, 3, -1]]
    """
    bare = with_steps(episodes, episodes.states, None, True)
    possible, mask = np.asarray(observe(bare, stack_layouts(env)).chances) > 0, np.asarray(bare.mask)
    _refuse(bare, mask & (possible.sum(-1) > 1), "several actions can make this move; give the actions")
    actions = jnp.asarray(np.where(mask, possible.argmax(-1), -1), jnp.int32)
    return with_steps(bare, bare.states, actions, mask)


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
    valid: Bool[Array, ""]


def observe(episodes: Episodes, stack: Stack) -> Steps:
    """Match episodes with their layouts. A concrete step that its layout rules out is named in an error."""
    if not isinstance(episodes, Episodes):
        raise ValueError(f"episodes must be Episodes, not {type(episodes).__name__}; see Episodes.from_lists")
    layouts, states, actions = stack.legal.shape
    sizes = {"state": states, "action": actions} | ({"condition": layouts} if layouts > 1 else {})
    for role, size in sizes.items():
        labels = getattr(episodes.labels, role)
        if labels is not None and len(labels) != size:
            raise ValueError(
                f"episodes has {len(labels)} {role} labels, but env has {size}; "
                f"list all of them, in env's order, in {role}_labels"
            )
    steps, faults = _match(episodes.states, episodes.actions, episodes.next_states, episodes.condition, stack)
    illegal, unmade = "env has no such legal action there", "no legal action makes this move"
    # Sorted labels need not be in env's order, and then the moves do not follow from the actions.
    relabel, split = "check action_labels", "choices that form no path need an episode each"
    reasons = (
        f"its condition is not one of env's {layouts} layouts",
        f"env has only {states} states",
        unmade if episodes.actions is None else illegal,
        f"the action cannot make this move; {split if episodes.labels.action is None else relabel}",
    )
    if not is_traced(faults):
        for fault, reason in zip(faults, reasons, strict=True):
            _refuse(episodes, np.asarray(fault), reason)
    return steps


@jax.jit
@auto_sharded
def _match(states: Array, actions: Array | None, following: Array, condition: Array, stack: Stack) -> tuple:
    layouts, size, arms = stack.legal.shape
    layout = jnp.broadcast_to(condition.reshape(len(states), -1) * (layouts > 1), states.shape)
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
    valid = ~jnp.any(faults[0] | faults[1] | faults[2] | faults[3]) & stack.valid
    return Steps(pairs[0] * size + pairs[1], outcomes, jnp.where(mask[..., None], chances, 0), valid), faults


def _refuse(episodes: Episodes, faulty: Bool[np.ndarray, "E T"], reason: str) -> None:
    if not faulty.any():
        return
    episode, step = np.argwhere(faulty)[0]

    def named(role: str, code: int) -> str:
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
