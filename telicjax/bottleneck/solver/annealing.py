"""The best soft encoder for each beta, from fresh starts and from annealing in both directions.

One loop works through a list of jobs, each of which relaxes some encoder at some beta and keeps the better.
A single beta is the shortest curve, and the iteration is compiled once.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from telicjax.bottleneck.solver.derivatives import read
from telicjax.bottleneck.solver.exact import best_partition, is_enumerable
from telicjax.bottleneck.solver.hard import find_partition
from telicjax.bottleneck.solver.narrowing import relax_in_use, room_for_seeds
from telicjax.bottleneck.solver.reseeding import reseed, tidy
from telicjax.bottleneck.solver.soft import finite_beta, tolerance_of
from telicjax.bottleneck.solver.source import Source
from telicjax.core.status import RUNNING, Status, verdict
from telicjax.numerics.implicit import detach
from telicjax.numerics.loop import Outcome, converge, when
from telicjax.numerics.settings import Settings

_JOBS_PER_POINT = 16
# Up to this many items, the search for hard clusters is run again for each beta.
_FEW_ITEMS = 64


class _Curve(NamedTuple):
    """The best so far at each beta. Its status is `RUNNING` until it has been taken to the tolerance."""

    encoders: Float[Array, "B X T"]
    complexity: Float[Array, " B"]
    relevance: Float[Array, " B"]
    status: Int[Array, " B"]
    residual: Float[Array, " B"]
    steps: Int[Array, " B"]


def solve_soft(
    source: Source, betas: Array, width: int, key: PRNGKeyArray, restarts: int, settings: Settings
) -> list[Array]:
    """The fields of `Bottleneck` for any source, at one beta or a vector of them."""
    flat, fixed, used = betas.reshape(-1), detach(source), min(width, len(source.joint))
    found = _anneal(fixed, detach(finite_beta(flat)), used, key, restarts, settings)

    def finish(point: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        beta, encoder, status = point
        encoder = encoder[:, jnp.argsort(-jnp.sum(fixed.mass[:, None] * encoder, axis=0))]
        encoder, *informations = read(source, beta, encoder, status, settings.on_failure)
        return jnp.pad(encoder, ((0, 0), (0, width - used))), *informations

    reading = jax.lax.map(jax.checkpoint(finish), (flat, found.state, found.status))
    return [field.reshape(betas.shape + field.shape[1:]) for field in (*found[1:], *reading)]


def _anneal(
    source: Source, betas: Array, width: int, key: PRNGKeyArray, restarts: int, settings: Settings
) -> Outcome[Float[Array, "B X T"]]:
    """An encoder into `width` clusters for each finite beta, in any order, with one status for each.

    No point ends worse, at its own beta, than the encoder of any other, so the curve is concave.
    """
    count, items, dtype = len(betas), len(source.joint), source.joint.dtype
    start_key, job_key = jax.random.split(key)
    order = jnp.argsort(betas)
    partitions, hard = _hard_starts(source, betas[order], width, restarts, start_key, settings)
    schedule = jnp.asarray(_schedule(count, len(partitions), len(hard)))
    starts = jnp.concatenate([partitions, hard])
    # Rounding in a Lagrangian; a rival must win by more than this.
    margins = 8 * jnp.finfo(dtype).eps * (1 + betas)

    def repair(curve: _Curve) -> tuple[Array, Array, Array]:
        """Whether a point is unfinished or else beaten by another's encoder, which, and its best start."""

        def find_beaten(_: tuple) -> tuple[Array, Array, Array]:
            rivals = curve.complexity[None] - betas[:, None] * curve.relevance[None]
            beaten = rivals.min(1) < jnp.diagonal(rivals) - margins * (1 + curve.relevance)
            return beaten.any(), jnp.argmax(beaten), jnp.argmin(rivals[jnp.argmax(beaten)])

        unfinished = curve.status == RUNNING
        first = jnp.argmax(unfinished)
        return when(~unfinished.any(), find_beaten, (jnp.array(True), first, first))

    def step(state: tuple[_Curve, Array]) -> tuple[tuple[_Curve, Array], Array, Array]:
        curve, job = state
        searching = job < len(schedule)
        rank, neighbour, fresh = schedule[jnp.minimum(job, len(schedule) - 1)]
        # Relevance never exceeds complexity, so up to beta = 1 nothing beats one cluster.
        planned = (betas[order[rank]] > 1, order[rank], order[neighbour])
        wanted, point, origin = when(~searching, lambda _: repair(curve), planned)
        beta = betas[point]

        def perturb(start: Array) -> Array:
            start = jnp.where(fresh >= 0, jax.nn.one_hot(starts[fresh], width, dtype=dtype), start)
            seeded = reseed(source.mass, start, beta, jax.random.fold_in(job_key, job), room_for_seeds(start))
            # A hard rival is relaxed as it is, since a blurred one can slide to a minimum above it.
            return jnp.where(fresh >= len(partitions), start, seeded)

        start = when(searching, perturb, curve.encoders[origin])
        goal, limit = tolerance_of(settings, beta, searching=searching), wanted * settings.max_steps
        found = relax_in_use(source, beta, start, Settings(goal, limit, jnp.array(True)))
        complexity, relevance = source.complexity(found.state), source.relevance(found.state)
        gain = curve.complexity[point] - complexity - beta * (curve.relevance[point] - relevance)

        def replace(entry: _Curve) -> _Curve:
            encoder, merged = tidy(source.mass, found.state, goal)
            if source.synergy:
                # Clusters that are all but copies can still hold synergy, which merging them would lose.
                lost = (
                    source.complexity(encoder) - complexity - beta * (source.relevance(encoder) - relevance)
                )
                keep = lost > 4 * margins[point]
                encoder, merged = jnp.where(keep, found.state, encoder), merged & ~keep
            goes_on = merged | (searching & (found.residual > tolerance_of(settings, beta)))
            goes_on &= searching | (found.status == Status.CONVERGED)
            status = jnp.where(goes_on, RUNNING, found.status)
            return _Curve(encoder, complexity, relevance, status, found.residual, entry.steps)

        entry = jax.tree.map(lambda leaf: leaf[point], curve)
        entry = when(wanted & (~searching | (gain > margins[point])), replace, entry)
        entry = entry._replace(steps=entry.steps + found.steps)
        curve = jax.tree.map(
            lambda leaf, new: jax.lax.dynamic_update_index_in_dim(leaf, new, point, 0), curve, entry
        )
        return (curve, job + 1), jnp.zeros((), dtype), verdict(~searching & ~wanted)

    one_cluster = jax.nn.one_hot(jnp.zeros((count, items), int), width, dtype=dtype)
    zeros = jnp.zeros(count, dtype)
    trivial = zeros + source.relevance(one_cluster[0, :, :1])
    steps, most = jnp.zeros(count, jnp.int32), len(schedule) + _JOBS_PER_POINT * count
    first = _Curve(one_cluster, zeros, trivial, steps + RUNNING, zeros, steps)
    jobs = converge(step, (first, jnp.int32(0)), max_steps=most, valid=settings.valid)
    curve = jobs.state[0]
    return Outcome(curve.encoders, jnp.maximum(curve.status, jobs.status), curve.residual, curve.steps)


def _hard_starts(
    source: Source, betas: Array, width: int, restarts: int, key: PRNGKeyArray, settings: Settings
) -> tuple[Int[Array, "N X"], Int[Array, "B X"]]:
    """Good partitions for infinite beta, the best first, and the rival that each beta's answer must beat."""
    items, prices = len(source.joint), 1 / jnp.maximum(betas, 1)
    if width >= items:
        own = jnp.arange(items)[None]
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


def _schedule(points: int, partitions: int, rivals: int) -> Int[np.ndarray, "jobs 3"]:
    """Each job's beta and the beta it starts from, as ranks, and its fresh partition or else -1."""
    top = points - 1
    # Every point starts with one cluster, so the first job grows clusters from nothing.
    jobs = [(0, 0, -1), (top, top, 0)]
    if partitions > 1:
        tries = max(partitions - 1, 2 * points)
        jobs += [(job % points, 0, 1 + job % (partitions - 1)) for job in range(tries)]
    jobs += [(rank, 0, partitions + rank) for rank in range(rivals)]
    jobs += [(rank, rank - 1, -1) for rank in range(1, points)]
    jobs += [(rank, min(rank + 1, top), -1) for rank in reversed(range(points))]
    return np.array(jobs, np.int32)
