"""Hard clusters by moves that are judged with the item taken out of its own cluster (sequential bottleneck).

Many restarts move all items at once on a smaller table, a few go on to the whole table, and the best one is
finished with exact moves. For a few items, the best of all partitions takes its place.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from telicjax.bottleneck.solver.exact import best_partition, is_enumerable
from telicjax.bottleneck.solver.moves import Moves
from telicjax.bottleneck.solver.seeding import merge_contexts, seed_partitions, shuffle_half
from telicjax.bottleneck.solver.source import Source
from telicjax.core.logspace import normalize
from telicjax.core.status import verdict
from telicjax.numerics.linear.dense import matmul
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
    merge_key, seed_key = jax.random.split(key)
    moves, coarse = Moves.of(source, width, size, price), merge_contexts(source, width, merge_key)
    labels = seed_partitions(coarse, width, size, restarts, seed_key)
    if source.joint.size * width <= _SMALL_TABLE:
        labels = shuffle_half(labels, size, seed_key)
        labels = jax.vmap(lambda start: _move_exactly(moves, start, _FINAL_ROUNDS, settings.valid).state)(
            labels
        )
        scores = jax.vmap(moves.score)(jax.vmap(moves.sums)(labels))
    else:
        rounds = _FINAL_ROUNDS if coarse is source else _TRIAL_ROUNDS
        labels, scores = _move_together(Moves.of(coarse, width, size, price), labels, rounds)
    finalists = labels[_best_distinct(jax.vmap(moves.members)(labels), scores, size)]
    best = finalists[0]
    if is_enumerable(source, width):
        best = best_partition(source, width, size, 0 if price is None else price)
    elif coarse is not source:
        finalists, scores = _move_together(moves, finalists, _FINAL_ROUNDS)
        best = finalists[jnp.argmax(scores)]
    outcome = _move_exactly(moves, best, settings.max_steps, settings.valid)
    labels = _first_copies(moves.sums(outcome.state))[outcome.state]
    return outcome._replace(state=_in_order_of_appearance(moves.members(labels))), finalists


def _move_together(moves: Moves, labels: Int[Array, "R X"], rounds: int) -> tuple[Array, Float[Array, " R"]]:
    """Each restart's best labels and score, as all its items make their roughly best moves."""
    noise = 8 * jnp.finfo(moves.rows.dtype).eps * moves.scale
    items = jnp.arange(labels.shape[1])

    def advance(labels: Array, sums: Array, better: Array, count: Array) -> Array:
        # Items that all move at once can swap places for ever, so after a setback only every other one does.
        wanted = jnp.argmax(moves.rough_gains(labels, sums), axis=0).astype(jnp.int32)
        return jnp.where(better | ((items + count) % 2 == 0), wanted, labels)

    def one_round(carry: tuple) -> tuple:
        labels, best, scores, idle, count = carry
        sums = jax.vmap(moves.sums)(labels)
        score = jax.vmap(moves.score)(sums)
        better = score > scores + noise
        contends = better & (score + _PATIENCE * (score - scores) >= scores.max())
        best, scores = jnp.where(better[:, None], labels, best), jnp.where(better, score, scores)
        idle = jnp.where(contends.any(), 0, idle + 1)
        labels = jax.lax.cond(
            going_on(idle, count + 1),
            lambda: jax.vmap(advance, (0, 0, 0, None))(labels, sums, better, count),
            lambda: labels,
        )
        return labels, best, scores, idle, count + 1

    def going_on(idle: Array, count: Array) -> Array:
        return (idle < 2) & (count <= rounds)

    start = (labels, labels, jnp.full(len(labels), -jnp.inf, moves.rows.dtype), jnp.int32(0), jnp.int32(0))
    return jax.lax.while_loop(lambda carry: going_on(*carry[3:]), one_round, start)[1:3]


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


def _move_exactly(moves: Moves, labels: Int[Array, " X"], max_steps: ArrayLike, valid: Array) -> Outcome:
    """Visit, one by one, the items that a bound leaves in doubt, until none of them gains by moving."""

    def sweep(labels: Array) -> tuple[Array, Array, Array]:
        sums = moves.sums(labels)
        noise = moves.noise(sums)

        def visit(carry: tuple) -> tuple:
            labels, sums, bounds, most = carry
            item = jnp.argmax(bounds)
            old = labels[item]
            gains = moves.exact_gains(item, old, sums)
            gain = gains.max() - gains[old]
            new = jnp.where(gain > noise, jnp.argmax(gains).astype(jnp.int32), old)
            shift = moves.members(new[None]) - moves.members(old[None])
            sums = jnp.maximum(sums + shift[..., None] * moves.rows[item][None], 0)
            return labels.at[item].set(new), sums, bounds.at[item].set(-jnp.inf), jnp.maximum(most, gain)

        start = (labels, sums, moves.regret_bounds(labels, sums), jnp.zeros_like(noise))
        labels, *_, most = jax.lax.while_loop(lambda carry: carry[2].max() > 0, visit, start)
        return labels, most / moves.scale, verdict(most <= noise)

    return converge(sweep, labels, max_steps=max_steps, valid=valid)


def _first_copies(sums: Float[Array, "T Y Z"]) -> Int[Array, " T"]:
    """For each cluster the first that is the same but for its weight, so that rounding splits none."""
    roots = jnp.sqrt(normalize(sums.reshape(len(sums), -1)))
    same = jnp.sum((roots[:, None] - roots[None]) ** 2, 2) <= (64 * jnp.finfo(sums.dtype).eps) ** 2
    return jnp.argmax(same, axis=1).astype(jnp.int32)


def _in_order_of_appearance(members: Float[Array, "T X"]) -> Int[Array, " X"]:
    """Labels numbered so that the same partition always reads the same."""
    items = members.shape[1]
    first = jnp.where(members > 0, jnp.arange(items)[None], items).min(1)
    return jnp.sum(first[None] < first[:, None], axis=1, dtype=jnp.int32)[jnp.argmax(members, axis=0)]
