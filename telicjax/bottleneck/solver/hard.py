"""Hard clusters by moves that are judged with the item taken out of its own cluster (sequential bottleneck).

Many restarts move all items at once on a smaller table, a few go on to the whole table, and the best one is
finished with exact moves. For a few items, the best of all partitions takes its place.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from telicjax.bottleneck.solver.exact import best_partition, is_enumerable
from telicjax.bottleneck.solver.moves import Moves, Table
from telicjax.bottleneck.solver.seeding import CANDIDATES, draw_once, merge_contexts, seed_partitions
from telicjax.bottleneck.solver.source import Source, floored
from telicjax.core.arrays import gather
from telicjax.core.status import verdict
from telicjax.numerics.linear.dense import einsum
from telicjax.numerics.loop import Outcome, converge
from telicjax.numerics.settings import Settings

_RESTARTS_PER_FINALIST = 6
_TRIAL_ROUNDS = 6
_FINAL_ROUNDS = 40
# A restart is waited for if this many rounds at its present pace would put it ahead.
_PATIENCE = 6
# Clusters of a few items overshoot when all move at once; up to this size, every restart moves exactly.
_SMALL_TABLE = 2**12


def find_partition(
    source: Source,
    width: int,
    size: ArrayLike,
    key: PRNGKeyArray,
    restarts: int,
    settings: Settings,
    price: Array | None = None,
) -> tuple[Outcome[Int[Array, " X"]], Int[Array, "finalists X"]]:
    """The most relevant partition found into `size <= width` clusters, and good ones that differ.

    `size` may be traced. The residual is the most relevance that moving one item would add. With a `price`,
    relevance is net of that much for each nat of complexity.
    """
    (items, contexts, _), small = source.joint.shape, source.joint.size * width <= _SMALL_TABLE
    draws = draw_once(key, [(contexts,), (CANDIDATES, restarts, items)], source.joint.dtype)
    table, coarse = Table.of(source.joint), None if small else merge_contexts(source.joint, width, draws[0])
    moves = Moves.of(table, source.synergy, width, size, price)
    labels = seed_partitions(coarse or table, size, draws[1], shuffled=small)
    if coarse:
        trials = Moves.of(coarse, source.synergy, width, size, price)
        labels, scores = _move_together(trials, labels, _TRIAL_ROUNDS)
    else:
        labels, scores = (
            _move_in_turn(moves, labels) if small else _move_together(moves, labels, _FINAL_ROUNDS)
        )
    finalists = gather(labels, _best_distinct(labels, scores, width, size))
    best = finalists[0]
    if is_enumerable(source, width):
        best = best_partition(source, width, size, 0 if price is None else price)
    elif coarse:
        finalists, scores = _move_together(moves, finalists, _FINAL_ROUNDS)
        best = finalists[jnp.argmax(scores)]
    outcome = _move_exactly(moves, best, settings.max_steps, settings.valid)
    return outcome._replace(state=_renumbered(outcome.state, moves.sums(outcome.state))), finalists


def _move_together(moves: Moves, labels: Int[Array, "R X"], rounds: int) -> tuple[Array, Float[Array, " R"]]:
    """Each restart's best labels and score, as all its items make their roughly best moves."""
    noise = 8 * jnp.finfo(moves.rows.dtype).eps * moves.scale
    items = jnp.arange(labels.shape[1])

    def advance(labels: Array, sums: Array, better: Array, count: Array) -> Array:
        # Items that all move at once can swap places for ever, so after a setback only every other one does.
        wanted = jnp.argmax(moves.rough_gains(labels, sums), axis=0).astype(jnp.int32)
        return jnp.where(better | ((items + count) & 1 == 0), wanted, labels)

    def one_round(carry: tuple) -> tuple:
        labels, best, scores, count, last = carry
        sums = jax.vmap(moves.sums)(labels)
        score = jax.vmap(moves.score)(sums)
        better = score > scores + noise
        if rounds > _TRIAL_ROUNDS:
            contends = better & (score + _PATIENCE * (score - scores) >= scores.max())
            last = jnp.where(contends.any(), jnp.minimum(count + 2, rounds), last)
        best, scores = jnp.where(better[:, None], labels, best), jnp.where(better, score, scores)
        labels = jax.lax.cond(
            count < last,
            lambda: jax.vmap(advance, (0, 0, 0, None))(labels, sums, better, count),
            lambda: labels,
        )
        return labels, best, scores, count + 1, last

    start = (labels, labels, jnp.full(len(labels), -jnp.inf, moves.rows.dtype), np.int32(0), np.int32(rounds))
    return jax.lax.while_loop(lambda carry: carry[3] <= carry[4], one_round, start)[1:3]


def _move_in_turn(moves: Moves, labels: Int[Array, "R X"]) -> tuple[Array, Float[Array, " R"]]:
    """Each restart's labels and score once a whole round of the items has made no exact move."""
    items, noise = labels.shape[1], 8 * jnp.finfo(moves.rows.dtype).eps * moves.scale

    def visit(carry: tuple) -> tuple:
        labels, sums, count, last = carry
        move = functools.partial(_visit, moves, item=count % items, noise=noise)
        labels, sums, gains = jax.vmap(move)(labels, sums)
        last = jnp.where(gains.max() > noise, jnp.minimum(count + items, items * _FINAL_ROUNDS), last)
        return labels, sums, count + 1, last

    start = (labels, jax.vmap(moves.sums)(labels), np.int32(0), np.int32(items))
    labels, sums, *_ = jax.lax.while_loop(lambda carry: carry[2] < carry[3], visit, start)
    return labels, jax.vmap(moves.score)(sums)


def _visit(moves: Moves, labels: Array, sums: Array, item: Array, noise: ArrayLike) -> tuple[Array, ...]:
    """The labels and sums after an item's best move, if that gains more than noise, and the gain."""
    old, clusters = labels[item], np.arange(len(sums), dtype=np.int32)
    gains = moves.exact_gains(item, old, sums)
    best = jnp.argmax(gains).astype(jnp.int32)
    gain = gather(gains, best) - gather(gains, old)
    new = jnp.where(gain > noise, best, old)
    shift = (clusters == new).astype(sums.dtype) - (clusters == old)
    sums = jnp.maximum(sums + shift[:, None] * moves.rows[item][None], 0)
    return jnp.where(jnp.arange(len(labels)) == item, new, labels), sums, gain


def _best_distinct(
    labels: Int[Array, "R X"], scores: Float[Array, " R"], width: int, size: ArrayLike
) -> Array:
    """The best restarts that are not near copies of a better one, and then the best of the rest.

    The smaller table can rank two close rivals wrongly, and many restarts end at each of them. Partitions are
    compared by which pairs of a sample of the items they put together.
    """
    count, items = labels.shape
    first, second = (labels[:, :: -(-items // most)] for most in (min(max(48, 2 * width), 256), 512))
    pairs = (first[:, :, None] == second[:, None]).astype(scores.dtype).reshape(count, -1)
    shared, own = einsum("rp,sp->rs", pairs, pairs), pairs.sum(1)
    alike = 2 * shared > (own[:, None] + own[None]) * (1 - jnp.minimum(0.1, 0.5 / size))
    # The argument of a maximum compiles to one kernel where `any` takes three. Each restart is like itself.
    copies = jnp.argmax(jnp.where(alike, scores[None], -jnp.inf), axis=1) != np.arange(count)
    return jnp.lexsort((-scores, copies))[: -(-count // _RESTARTS_PER_FINALIST)]


def _move_exactly(moves: Moves, labels: Int[Array, " X"], max_steps: ArrayLike, valid: Array) -> Outcome:
    """Visit, one by one, the items that a bound leaves in doubt, until none of them gains by moving."""

    def sweep(labels: Array) -> tuple[Array, Array, Array]:
        sums = moves.sums(labels)
        noise = moves.noise(sums)
        bounds, queue = jax.lax.top_k(moves.regret_bounds(labels, sums), len(labels))

        def visit(carry: tuple) -> tuple:
            labels, sums, most, count = carry
            labels, sums, gain = _visit(moves, labels, sums, queue[count], noise)
            return labels, sums, jnp.maximum(most, gain), count + 1

        def in_doubt(carry: tuple) -> Array:
            return (carry[3] < len(bounds)) & (bounds[carry[3]] > 0)

        start = (labels, sums, jnp.zeros_like(noise), np.int32(0))
        labels, _, most, _ = jax.lax.while_loop(in_doubt, visit, start)
        return labels, most / moves.scale, verdict(most <= noise)

    return converge(sweep, labels, max_steps=max_steps, valid=valid)


def _renumbered(labels: Int[Array, " X"], sums: Float[Array, "T F"]) -> Int[Array, " X"]:
    """Labels in order of appearance, and one for clusters that are the same but for their weight."""
    roots = jnp.sqrt(sums / floored(sums.sum(1, keepdims=True)))
    same = jnp.sum((roots[:, None] - roots[None]) ** 2, 2) <= (64 * jnp.finfo(sums.dtype).eps) ** 2
    first = jnp.argmax(gather(same, labels), axis=0)
    leads = gather(labels, first) == np.arange(len(sums))
    return gather(jnp.sum(leads[None] & (first[None] < first[:, None]), axis=1, dtype=jnp.int32), labels)
