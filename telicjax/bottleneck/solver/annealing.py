"""The best soft encoder for each beta, from fresh starts and from annealing in both directions.

One loop works through a list of jobs, each of which relaxes some encoder at some beta and keeps the better.
A single beta is the shortest curve, and the iteration is compiled once.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from telicjax.bottleneck.solver.derivatives import read
from telicjax.bottleneck.solver.exact import best_partition, is_enumerable
from telicjax.bottleneck.solver.hard import find_partition
from telicjax.bottleneck.solver.narrowing import WIDE
from telicjax.bottleneck.solver.reseeding import BLUR, reseed, tidy
from telicjax.bottleneck.solver.seeding import draw_once, redraw
from telicjax.bottleneck.solver.soft import finite_beta, relax, tolerance_of
from telicjax.bottleneck.solver.source import Source
from telicjax.core.arrays import gather
from telicjax.core.status import RUNNING, Status, verdict
from telicjax.numerics.implicit import detach
from telicjax.numerics.loop import converge, when
from telicjax.numerics.settings import Settings

_JOBS_PER_POINT = 16
# Up to this many items, the search for hard clusters is run again for each beta.
_FEW_ITEMS = 64
# In place of a fresh partition: the job starts one of the clusters again.
_REPLACE = -2


class _Curve(NamedTuple):
    """The best so far at each beta. Its status is `RUNNING` until it has been taken to the tolerance.

    A job that loses writes its encoder to a spare place at the end. `used` counts each point's clusters.
    """

    encoders: Float[Array, "B+1 T X"]
    relevance: Float[Array, " B"]
    complexity: Float[Array, " B"]
    status: Int[Array, " B"]
    residual: Float[Array, " B"]
    steps: Int[Array, " B"]
    used: Int[Array, " B"] | None


def solve_soft(
    source: Source, betas: Array, width: int, key: PRNGKeyArray, restarts: int, settings: Settings
) -> list[Array]:
    """The fields of `Bottleneck` for any source, at one beta or a vector of them."""
    flat, fixed, used = betas.reshape(-1), detach(source), min(width, len(source.joint))
    order = jnp.argsort(flat) if len(flat) > 1 else np.zeros(1, np.int32)
    curve = _anneal(fixed, detach(finite_beta(gather(flat, order))), used, key, restarts, settings)

    def finish(beta: Array, rank: ArrayLike) -> tuple[Array, ...]:
        point = jax.tree.map(lambda leaf: gather(leaf, rank), curve)
        known = point.relevance, point.complexity
        encoder, *informations = read(
            source, beta, point.encoders.T, point.status, settings.on_failure, known
        )
        return jnp.pad(encoder, ((0, 0), (0, width - used))), *informations

    if len(flat) == 1:
        ranks, reading = 0, finish(flat[0], 0)
    else:
        ranks = jnp.argsort(order)
        reading = jax.lax.map(lambda point: jax.checkpoint(finish)(*point), (flat, ranks))
    fields = *(gather(field, ranks) for field in (curve.status, curve.residual, curve.steps)), *reading
    return [field.reshape(betas.shape + field.shape[np.ndim(ranks) :]) for field in fields]


def _anneal(
    source: Source, betas: Array, width: int, key: PRNGKeyArray, restarts: int, settings: Settings
) -> _Curve:
    """An encoder into `width` clusters for each finite beta, in rising order, with one status for each.

    No point ends worse, at its own beta, than the encoder of any other, so the curve is concave.
    """
    count, items, dtype = len(betas), len(source.joint), source.joint.dtype
    partitions, hard = _hard_starts(source, betas, width, restarts, key, settings)
    starts, (draws,) = jnp.concatenate([partitions, hard]), draw_once(key, [(items,)], dtype)
    # With a cluster for each item the problem is convex, and annealing upward only finds what a jump hid.
    sparing, points = width >= items >= WIDE and count > 1, np.arange(count, dtype=np.int32)
    replacements = restarts if 1 < width < items else 0
    jobs = _schedule(count, len(partitions), len(hard), replacements, sparing)
    planned = len(jobs) - count

    def step(state: tuple[_Curve, Array]) -> tuple[tuple[_Curve, Array], Array, Array]:
        curve, (place, point, origin, fresh) = state
        searching, beta = place < planned, gather(betas, point)
        partition = np.arange(width, dtype=np.int32)[:, None] == gather(starts, jnp.maximum(fresh, 0))[None]
        start = jnp.where(fresh >= 0, partition, gather(curve.encoders, origin))
        # A hard rival is relaxed as it is, since a blurred one can slide to a minimum above it.
        perturbed = searching & (fresh < len(partitions))
        dropped = jnp.where(fresh == _REPLACE, place % width, -1) if replacements else None
        pooled = reseed(source, start, beta, redraw(draws, place), perturbed, dropped)
        goal = tolerance_of(settings, beta, searching=searching)
        limit = jnp.where(searching & (beta <= 1), 0, settings.max_steps)

        def ceiling() -> Array:
            return source.lagrangian(start.T, beta) + BLUR * perturbed

        found = relax(source, beta, pooled, ceiling, Settings(goal, limit, jnp.array(True)))
        relevance, complexity = source.relevance(found.state), source.complexity(found.state)
        encoder, used, merged = tidy(source.mass, found.state.T, goal)
        if source.synergy:
            # Clusters that are all but copies can still hold synergy, which merging them would lose.
            keep = source.lagrangian(encoder.T, beta) - complexity + beta * relevance > 4 * _margin(beta)
            by_weight = jnp.argsort(-jnp.sum(source.mass[:, None] * found.state, axis=0))
            encoder, merged = jnp.where(keep, found.state.T[by_weight], encoder), merged & ~keep
        goes_on = merged | (searching & (found.residual > tolerance_of(settings, beta)))
        goes_on &= searching | (found.status == Status.CONVERGED)
        gain = (
            gather(curve.complexity, point) - complexity - beta * (gather(curve.relevance, point) - relevance)
        )
        won = ~searching | (gain > _margin(beta)) & (beta > 1)
        slot, status = jax.lax.optimization_barrier(
            (jnp.where(won, point, count), jnp.where(goes_on, RUNNING, found.status))
        )

        def store(new: Array, old: Array) -> Array:
            return jnp.where(points == slot, new, old)

        curve = _Curve(
            jax.lax.dynamic_update_index_in_dim(curve.encoders, encoder, slot, 0),
            store(relevance, curve.relevance),
            store(complexity, curve.complexity),
            store(status, curve.status),
            store(found.residual, curve.residual),
            curve.steps + found.steps * (points == point),
            None if curve.used is None else store(used, curve.used),
        )
        job = _next_job(jobs, curve, betas, place, slot < count)
        return (curve, job), jnp.zeros((), dtype), verdict(job[0] < 0)

    one_cluster = jnp.broadcast_to(np.eye(width, 1, dtype=dtype), (count + 1, width, items))
    zeros, steps = jnp.zeros(count, dtype), jnp.zeros(count, jnp.int32)
    trivial = zeros + (source.relevance(one_cluster[0, :1].T) if source.synergy else 0)
    first = _Curve(one_cluster, trivial, zeros, steps + RUNNING, zeros, steps, steps + 1 if sparing else None)
    done = converge(step, (first, jobs[0]), max_steps=planned + _JOBS_PER_POINT * count, valid=settings.valid)
    return done.state[0]._replace(status=jnp.maximum(done.state[0].status, done.status))


def _margin(beta: Array) -> Array:
    """Rounding in a Lagrangian; a rival must win by more than this."""
    return 8 * jnp.finfo(beta.dtype).eps * (1 + beta)


def _next_job(jobs: Int[np.ndarray, "J 4"], curve: _Curve, betas: Array, place: Array, won: Array) -> Array:
    """The schedule's next job, or an unfinished point's, or a beaten one's; or else a place of -1."""
    places, points, origins, fresh = jobs.T
    finishing = places == places[-1]
    # Relevance never exceeds complexity, so up to beta = 1 nothing beats one cluster.
    due = (places > place) & (gather(betas, points) > 1)
    if curve.used is not None:
        jumps = 4 * gather(curve.used, origins) < 3 * gather(curve.used, points)
        due &= (points <= origins) | (fresh >= 0) | jumps | won & (places == place + 1)
    due = jnp.where(finishing, gather(curve.status, points) == RUNNING, due)
    first = jnp.argmax(due)
    job = jnp.where(due[first], gather(jnp.asarray(jobs), first), -1)

    def repair(_: Array) -> Array:
        rivals = jnp.min(curve.complexity[None] - betas[:, None] * curve.relevance[None], axis=1)
        beaten = rivals < curve.complexity - betas * curve.relevance - _margin(betas) * (1 + curve.relevance)
        point = jnp.argmax(beaten)
        best = jnp.argmin(curve.complexity - betas[point] * curve.relevance)
        return jnp.stack([jnp.where(beaten[point], places[-1], -1), point, best, -1]).astype(jnp.int32)

    return job if len(betas) == 1 else when(job[0] < 0, repair, job)


def _hard_starts(
    source: Source, betas: Array, width: int, restarts: int, key: PRNGKeyArray, settings: Settings
) -> tuple[Int[Array, "N X"], Int[Array, "B X"]]:
    """Good partitions for infinite beta, the best first, and the rival that each beta's answer must beat."""
    items, prices = len(source.joint), 1 / jnp.maximum(betas, 1)
    if width >= items:
        own = jnp.arange(items, dtype=jnp.int32)[None]
        if not is_enumerable(source, width):
            return own, own[:0]
        return own, jax.lax.map(lambda price: best_partition(source, width, width, price), prices)

    def search(price: Array | None) -> Array:
        brief = dataclasses.replace(settings, max_steps=100)
        best, others = find_partition(source, width, width, key, restarts, brief, price)
        return jnp.concatenate([best.state[None], others])

    if items > _FEW_ITEMS:
        found = search(None)
        return found, jnp.repeat(found[:1], len(betas), axis=0)
    found = jax.lax.map(search, jnp.pad(prices, (1, 0)))
    return found[0], found[1:, 0]


def _schedule(
    points: int, partitions: int, rivals: int, replacements: int, sparing: bool
) -> Int[np.ndarray, "J 4"]:
    """Each job's place, its point, the point it starts from, and its fresh partition if that is not negative.

    The last jobs, which take each point to the final tolerance, share one place.
    """
    top = points - 1
    # Every point starts with one cluster, so the first job grows clusters from nothing.
    jobs = [(0, 0, -1), (top, top, 0)]
    if partitions > 1:
        tries = max(partitions - 1, 2 * points)
        jobs += [(job % points, 0, 1 + job % (partitions - 1)) for job in range(tries)]
    jobs += [(rank, 0, partitions + rank) for rank in range(rivals)]
    jobs += [(top - job % points,) * 2 + (_REPLACE,) for job in range(replacements)]
    upward = [(rank, rank - 1, -1) for rank in range(1, points)]
    downward = [(rank, min(rank + 1, top), -1) for rank in reversed(range(points))]
    jobs += downward + upward if sparing else upward + downward
    finishing = [(len(jobs), rank, rank, -1) for rank in range(points)]
    return np.array([(place, *job) for place, job in enumerate(jobs)] + finishing, np.int32)
