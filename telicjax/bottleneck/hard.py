"""Hard clusters by moves that are judged with the item taken out of its own cluster (sequential bottleneck).

Many restarts move all items at once on a smaller table, a few go on to the whole table, and the best one is
finished with exact moves.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from telicjax.bottleneck.seeding import merge_contexts, seed_partitions
from telicjax.bottleneck.source import Source, floored
from telicjax.core.linear import matmul
from telicjax.core.logspace import safe_divide
from telicjax.core.loop import Outcome, converge
from telicjax.core.status import verdict

_RESTARTS_PER_FINALIST = 6
_TRIAL_ROUNDS = 6
_FINAL_ROUNDS = 40
_SHORTLIST = 32
_BLOCK_ELEMENTS = 2**20


def _xlogx(x: Array) -> Array:
    return x * jnp.log(floored(x))


class _Table(NamedTuple):
    """Relevance as `sum(signs * xlogx(sums)) / scale` plus a constant, for each cluster's sums of `rows`."""

    rows: Float[Array, "X J"]
    signs: Float[Array, " J"]
    open: Bool[Array, " T"]
    scale: int

    @classmethod
    def of(cls, source: Source, width: int, size: ArrayLike) -> Self:
        items, contexts, _ = source.joint.shape
        # Entries near 1 have the smallest logarithms, and so the smallest rounding errors.
        joint = source.joint * (items * contexts)
        blocks = [(joint.reshape(items, -1), 1), (joint.sum(2), -1)]
        if source.synergy:
            blocks += [(joint.sum(1), -1), (joint.sum((1, 2))[:, None], 1)]
        rows = jnp.concatenate([block for block, _ in blocks], axis=1)
        signs = jnp.concatenate([jnp.full(block.shape[1], sign, rows.dtype) for block, sign in blocks])
        return cls(rows, signs, jnp.arange(width) < size, items * contexts)

    def members(self, labels: Int[Array, "*R X"]) -> Bool[Array, "*R T X"]:
        return jax.nn.one_hot(labels, len(self.open), dtype=bool, axis=labels.ndim - 1)

    def sums(self, labels: Int[Array, "*R X"]) -> Float[Array, "*R T J"]:
        return matmul(self.members(labels).astype(self.rows.dtype), self.rows)


def find_partition(
    source: Source,
    width: int,
    size: ArrayLike,
    key: PRNGKeyArray,
    *,
    restarts: int,
    max_steps: ArrayLike,
    valid: ArrayLike = True,
) -> Outcome[Int[Array, " X"]]:
    """The most relevant partition found into `size <= width` clusters; `size` may be traced.

    The residual is the most relevance that moving one item would add.
    """
    merge_key, seed_key = jax.random.split(key)
    table, coarse = _Table.of(source, width, size), merge_contexts(source, width, merge_key)
    labels = seed_partitions(coarse, width, size, restarts, seed_key)
    if coarse is not source:
        labels, scores, _ = _move_together(_Table.of(coarse, width, size), labels, _TRIAL_ROUNDS)
        labels = labels[_best_distinct(table.members(labels).astype(scores.dtype), scores, size)]
    labels, scores, margins = _move_together(table, labels, _FINAL_ROUNDS)
    best = jnp.argmax(scores)
    outcome = _move_exactly(table, labels[best], margins[best], max_steps, valid)
    return outcome._replace(state=_in_order_of_appearance(outcome.state, width))


def _margins(gains: Float[Array, "... T X"], own: Bool[Array, "... T X"]) -> Float[Array, "... X"]:
    """What each item's best other cluster offers beyond its own."""
    return jnp.where(own, -jnp.inf, gains).max(-2) - jnp.where(own, gains, 0).sum(-2)


def _move_together(table: _Table, labels: Int[Array, "R X"], rounds: int) -> tuple[Array, Array, Array]:
    """The best labels that each restart visits, their exact scores and their items' rough margins.

    Taking the gain of adding `x` to a sum as linear in `x`, and exact at the column's typical entry, turns
    the gains of all moves of all restarts into two matrix products.
    """
    rows, signs = table.rows, table.signs[None, None]
    typical = floored(safe_divide(jnp.sum(rows**2, 0), rows.sum(0)))[None, None]
    noise = 8 * jnp.finfo(rows.dtype).eps * table.scale

    def one_round(carry: tuple) -> tuple:
        labels, (best, scores, margins), idle, count = carry
        own, sums = table.members(labels), table.sums(labels)
        present = _xlogx(sums)
        part = jnp.minimum(typical, floored(sums))
        joining = (_xlogx(sums + typical) - present) * (signs / typical)
        staying = (present - _xlogx(jnp.maximum(sums - part, 0))) * signs / part
        gains = jnp.where(own, matmul(staying, rows.T), matmul(joining, rows.T))
        gains = jnp.where(table.open[None, :, None], gains, -jnp.inf)
        score = matmul(present, table.signs).sum(1)
        better = score > scores + noise
        record = (
            jnp.where(better[:, None], labels, best),
            jnp.where(better, score, scores),
            jnp.where(better[:, None], _margins(gains, own), margins),
        )
        # Items that all move at once can swap places for ever, so after a setback only every other one does.
        moves = better[:, None] | ((jnp.arange(len(rows)) + count) % 2 == 0)[None]
        labels = jnp.where(moves, jnp.argmax(gains, axis=1).astype(jnp.int32), labels)
        return labels, record, jnp.where(better.any(), 0, idle + 1), count + 1

    record = (labels, jnp.full(len(labels), -jnp.inf, rows.dtype), jnp.zeros(labels.shape, rows.dtype))
    return jax.lax.while_loop(lambda c: (c[2] < 2) & (c[3] < rounds), one_round, (labels, record, 0, 0))[1]


def _best_distinct(members: Float[Array, "R T X"], scores: Float[Array, " R"], size: ArrayLike) -> Array:
    """The best restarts that are not near copies of a better one, and then the best of the rest.

    The smaller table can rank two close rivals wrongly, and many restarts end at each of them.
    """

    def pick(ranks: Array, _: None) -> tuple[Array, Array]:
        best = jnp.argmin(ranks)
        agreement = matmul(members, members[best].T).max(2).sum(1) / members.shape[2]
        copies = (agreement > 1 - jnp.minimum(0.1, 0.5 / size)) & (ranks < len(scores))
        return (ranks + len(scores) * copies).at[best].set(2 * len(scores)), best

    ranks = jnp.sum(scores[None] > scores[:, None], axis=1)
    return jax.lax.scan(pick, ranks, length=-(-len(scores) // _RESTARTS_PER_FINALIST))[1]


def _move_exactly(
    table: _Table,
    labels: Int[Array, " X"],
    margins: Float[Array, " X"],
    max_steps: ArrayLike,
    valid: ArrayLike,
) -> Outcome[Int[Array, " X"]]:
    """Move the most doubtful items one by one, then check every move, until none gains."""
    items, width = len(labels), len(table.open)
    clusters = jnp.arange(width)

    def gains_of(row: Array, label: Array, sums: Array, present: Array) -> Array:
        direction = jnp.where(clusters == label, -1, 1).astype(row.dtype)
        moved = jnp.maximum(sums + direction[:, None] * row[None], 0)
        gains = direction * jnp.sum((_xlogx(moved) - present) * table.signs[None], axis=1)
        return jnp.where(table.open, gains, -jnp.inf)

    def step(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array, Array]:
        labels, margins = state
        shortlist = jax.lax.top_k(margins, min(items, max(_SHORTLIST, items // 32)))[1]
        sums = table.sums(labels)
        # The rounding errors of a gain's terms are independent, so they add in quadrature.
        noise = (
            8 * jnp.finfo(sums.dtype).eps * jnp.sqrt(jnp.sum((sums + jnp.abs(_xlogx(sums))) ** 2, 1).max())
        )

        def move(carry: tuple, item: Array) -> tuple[tuple, None]:
            labels, sums, _ = carry
            row, old = table.rows[item], labels[item]
            gains = gains_of(row, old, sums, _xlogx(sums))
            new = jnp.where(gains.max() - gains[old] > noise / 2, jnp.argmax(gains).astype(jnp.int32), old)
            shift = (clusters == new).astype(row.dtype) - (clusters == old)
            sums = jnp.maximum(sums + shift[:, None] * row[None], 0)
            return (labels.at[item].set(new), sums, carry[2] | (new != old)), None

        def sweep(carry: tuple) -> tuple:
            return jax.lax.scan(move, (*carry[:2], jnp.array(False)), shortlist)[0] + (carry[3] + 1,)

        start = (labels, sums, jnp.array(True), 0)
        labels, sums, *_ = jax.lax.while_loop(lambda c: c[2] & (c[3] < 8), sweep, start)
        present = _xlogx(sums)
        block = max(1, min(items, _BLOCK_ELEMENTS // sums.size))
        blocks = (jnp.arange(-(-items // block) * block) % items).reshape(-1, block)
        gains = jax.lax.map(
            jax.vmap(lambda item: gains_of(table.rows[item], labels[item], sums, present)), blocks
        )
        margins = _margins(gains.reshape(-1, width)[:items].T, table.members(labels))
        best = jnp.maximum(margins.max(), 0)
        return (labels, margins), best / table.scale, verdict(best <= noise)

    outcome = converge(step, (labels, margins), max_steps=max_steps, valid=valid)
    return outcome._replace(state=outcome.state[0])


def _in_order_of_appearance(labels: Int[Array, " X"], width: int) -> Int[Array, " X"]:
    """Labels renumbered so that the same partition always reads the same."""
    own = labels[None] == jnp.arange(width)[:, None]
    first = jnp.where(own, jnp.arange(len(labels))[None], len(labels)).min(1)
    return jnp.sum(first[None] < first[:, None], axis=1, dtype=jnp.int32)[labels]
