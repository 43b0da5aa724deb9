"""Episodes in a fixed number of lanes, each of which starts another as it ends, so that none is stored."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from telicjax.core.random import pick, thresholds, uniforms
from telicjax.core.status import verdict
from telicjax.numerics.loop import choose, converge
from telicjax.relevance.sampled.setting import Faults, Move, Setting, like

_UNLIMITED = 2**31 - 1


class Budget(NamedTuple):
    """No episode starts once this many have, or after this many turns. Those that have started all finish."""

    episodes: Int[np.ndarray, ""]
    turns: Int[np.ndarray, ""]

    @classmethod
    def of(cls, episodes: int = _UNLIMITED, turns: int = _UNLIMITED) -> Self:
        """As arrays, which never recompile."""
        return cls(*(np.asarray(min(limit, _UNLIMITED), np.int32) for limit in (episodes, turns)))


class Lane(NamedTuple):
    """An episode before a decision.

    Attributes:
        index: its goal's.
        time: the decisions so far.
        notes: what its watcher carries from one decision to the next.
    """

    index: Int[Array, ""]  # pyright: ignore[reportIncompatibleMethodOverride]
    state: PyTree
    time: Int[Array, ""]
    notes: PyTree


class Turn(NamedTuple):
    """What all the lanes did at once.

    Attributes:
        readings: what the watcher read in each.
        counted: those that made a decision.
        started: those that started an episode.
        cut: those whose episode the horizon ended.
        key: for any chance in recording it.
    """

    lanes: Lane
    readings: PyTree
    counted: Bool[Array, " N"]
    started: Bool[Array, " N"]
    cut: Bool[Array, " N"]
    key: PRNGKeyArray


class Watcher(NamedTuple):
    """What is made of the episodes.

    Attributes:
        begin: `(goal's index, state) -> notes`.
        decide: `(lane, keys) -> (move, notes, reading)`, by way of `Setting.move`.
        record: `(totals, turn) -> totals`.
    """

    begin: Callable[[Array, PyTree], PyTree]
    decide: Callable[[Lane, PRNGKeyArray], tuple[Move, PyTree, PyTree]]
    record: Callable[[PyTree, Turn], PyTree]


class Run[Totals](NamedTuple):
    """The totals so far, and what it takes to go on."""

    totals: Totals
    faults: Faults
    turns: Int[Array, ""]
    started: Int[Array, ""]
    lanes: Lane
    live: Bool[Array, " N"]


def stream[Totals](
    setting: Setting,
    watcher: Watcher,
    totals: Totals,
    width: int,
    budget: Budget,
    starts_only: bool,
    key: PRNGKeyArray,
) -> Run[Totals]:
    """Run `width` lanes through the budget. A discount is a chance `1 - γ` of stopping after each step.

    With `starts_only`, an episode is one decision, which counts even in a terminal state.
    """
    edges, dtype = thresholds(setting.probs), setting.probs.dtype

    def fresh(key: PRNGKeyArray, uniform: Array) -> Lane:
        state = setting.begin(key, index := pick(edges, 0, uniform))
        return Lane(index, state, jnp.int32(0), watcher.begin(index, state))

    def advance(lane: Lane, restart: Array, keys: PRNGKeyArray, draws: Array) -> tuple:
        new = fresh(keys[2], draws[0])
        lane = choose(restart, new, lane)
        over = restart & setting.is_over(new.index, new.state)
        move, notes, reading = watcher.decide(lane, keys[:2])
        onward = Lane(lane.index, move.arrival, lane.time + 1, like(notes, shapes.notes))
        faults = move.faults & (~over | jnp.array([starts_only, starts_only, False, starts_only]))
        return lane, onward, reading, over, move.ended | (draws[1] >= setting.discount), faults

    def turn(run: Run) -> tuple[Run, Array, Array]:
        lane_key, draw_key, record_key = jax.random.split(jax.random.fold_in(key, run.turns), 3)
        ranks = run.started + jnp.cumsum(~run.live, dtype=jnp.int32)
        restart = ~run.live & (ranks <= budget.episodes) & (run.turns < budget.turns)
        noise = jax.random.split(lane_key, (width, 3)), uniforms(draw_key, (width, 2), dtype)
        lanes, onward, readings, over, ended, faults = jax.vmap(advance)(run.lanes, restart, *noise)
        running = run.live | restart
        going = running & ~over & ~ended & (not starts_only)
        cut = going & (onward.time >= setting.horizon)
        counted = running & (~over | starts_only)
        totals = watcher.record(run.totals, Turn(lanes, readings, counted, restart, cut, record_key))
        faults = run.faults | jnp.any(faults & running[:, None], 0)
        started, live = run.started + restart.sum(dtype=jnp.int32), going & ~cut
        spent = (started >= budget.episodes) | (run.turns + 1 >= budget.turns)
        run = Run(totals, faults, run.turns + 1, started, onward, live)
        return run, jnp.zeros((), dtype), verdict(faults.any() | (spent & ~live.any()))

    shapes = jax.eval_shape(fresh, key, setting.discount)
    first = Run(
        totals, jnp.zeros(4, bool), jnp.int32(0), jnp.int32(0), blank(shapes, width), jnp.zeros(width, bool)
    )
    return converge(turn, first, max_steps=_UNLIMITED, vectorized=True).state


def blank(shapes: PyTree, *axes: int) -> PyTree:
    """Zeros of these shapes, after some leading axes."""
    return jax.tree.map(lambda leaf: jnp.zeros((*axes, *leaf.shape), leaf.dtype), shapes)


def where_lanes[Tree](chosen: Bool[Array, " N"], new: Tree, old: Tree) -> Tree:
    """`choose`, lane by lane."""
    return jax.vmap(choose)(chosen, new, old)
