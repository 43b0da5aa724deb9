"""A goal and its cost for each part of a cohort."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from telicjax.behavior.cohorts.design import Design
from telicjax.behavior.cohorts.parts import (
    Measures,
    Parts,
    batch_width,
    count_steps,
    in_batches,
    split_steps,
    unsolved_notes,
)
from telicjax.behavior.goals import inference
from telicjax.core.logspace import log_normalize
from telicjax.core.sharding import jit
from telicjax.core.widths import batch_size
from telicjax.worlds.observed import Steps


class _Goals(NamedTuple):
    """Each fit, with its mean of `log π / π₀` on the steps that it saw and on those left out."""

    converged: np.ndarray
    weights: np.ndarray
    fitted: np.ndarray
    held_out: np.ndarray


@jit
def _fit_goals(
    problem: inference.GoalProblem, counts: Array, left_out: Array, near: Float[Array, "lanes K"]
) -> _Goals:
    legal, seen = problem.planning.stack.legal, problem.seen
    default = log_normalize(jnp.where(legal, problem.planning.log_default, -jnp.inf))

    def fit(lane: tuple[Array, Array, Array]) -> tuple:
        counts, left_out, near = lane
        goal = inference.solve(problem._replace(seen=seen._replace(counts=counts - left_out)), near)

        def gain(counts: Array) -> Array:
            policies = (table.reshape(-1, legal.shape[-1]).T for table in (goal.policy.logits, default))
            return jnp.subtract(*map(seen._replace(counts=counts).per_step, policies))

        return goal.converged, goal.weights, gain(counts - left_out), gain(left_out)

    return _Goals(*jax.lax.map(fit, (counts, left_out, near), batch_size=batch_size(len(near))))


def _units(parts: Parts, pool: Sequence[int]) -> list[np.ndarray]:
    """What the jackknife leaves out in turn: subjects, alternate episodes, or a lone episode's halves."""
    if len(pool) > 1:
        return [parts.keys[part] for part in pool]
    keys, rank = parts.keys[pool[0]], np.unique(parts.episodes[pool[0]], return_inverse=True)[1]
    second = rank % 2 == 1 if rank.any() else np.arange(len(rank)) >= len(rank) / 2
    return [keys[~second], keys[second]]


def _jackknife(problem: inference.GoalProblem, units: list[list[np.ndarray]]) -> Iterator[tuple[_Goals, ...]]:
    """For each list of units, the fit to all of them, and the fits without each."""
    seen, features = problem.seen, problem.features
    size = problem.planning.stack.legal.shape[1] if features is None else features.shape[-1]
    fit, width = functools.partial(_fit_goals, problem), batch_width(len(units), seen)
    total = functools.lru_cache(1)(lambda pool: count_steps(np.concatenate(units[pool]), seen))
    origin = np.zeros(size, problem.penalty.dtype)
    whole = in_batches(fit, lambda pool: (total(pool), 0 * total(pool), origin), len(units), width)
    pairs = [(pool, unit) for pool, own in enumerate(units) for unit in own]

    def without(lane: int) -> tuple:
        pool, unit = pairs[lane]
        return total(pool), count_steps(unit, seen), np.nan_to_num(whole.weights[pool]).astype(origin.dtype)

    rest, ends = in_batches(fit, without, len(pairs), width), np.cumsum([len(own) for own in units])
    for pool, end in enumerate(ends):
        own = slice(end - len(units[pool]), end)
        yield _Goals(*(field[pool] for field in whole)), _Goals(*(field[own] for field in rest))


def fit_goals(design: Design, problem: inference.GoalProblem, steps: Steps, *, pooled: bool) -> Measures:
    """`Cohort.infer_goal`'s measures, by a jackknife over a group's subjects or a subject's two halves."""
    parts, members = split_steps(design, problem.seen, steps), {}
    for part, (subject, *cell) in enumerate(zip(*parts.cells, strict=True)):
        members.setdefault((design.group.codes[subject] if pooled else subject, *cell), []).append(part)
    pools = [pool for pool in members.values() if sum(len(parts.keys[part]) for part in pool) > 1]
    if not pools:
        raise ValueError("no goal would rest on more than one step; pool the subjects, or use fewer periods")
    units = [_units(parts, pool) for pool in pools]
    if pooled:
        # Pseudo-values multiply the solver's error by the number of subjects, which is too much in float32.
        with jax.enable_x64(True):
            wide = jax.tree.map(lambda x: np.asarray(x, float) if eqx.is_inexact_array(x) else x, problem)
            fits = list(_jackknife(wide, units))
    else:
        fits = list(_jackknife(problem, units))
    cost, held_out = np.full((2, *design.shape), np.nan)
    weights, failed = np.full((*design.shape, len(fits[0][0].weights)), np.nan), 0
    for pool, own, (whole, rest) in zip(pools, units, fits, strict=True):
        cells, others = tuple(axis[pool] for axis in parts.cells), len(own) - 1
        if not (whole.converged and rest.converged.all()):
            failed += 1
        elif len(pool) > 1:
            # Tukey's pseudo-values, whose spread is that of subjects and whose mean is free of the 1/n bias.
            cost[cells], held_out[cells] = whole.fitted + others * (whole.fitted - rest.fitted), rest.held_out
            weights[cells] = whole.weights + others * (rest.weights.mean(0) - rest.weights)
        else:
            shares = np.array([len(unit) for unit in own]) / len(parts.keys[pool[0]])
            cost[cells], held_out[cells] = (
                2 * whole.fitted - (1 - shares) @ rest.fitted,
                shares @ rest.held_out,
            )
            weights[cells] = whole.weights
    single = len(members) - len(pools)
    notes = [f"{single} of {len(members)} goals rest on one step, and are left out."] * bool(single)
    notes += unsolved_notes(failed, len(members), "goals")
    return {"cost": cost, "held_out": held_out, "weights": weights}, notes
