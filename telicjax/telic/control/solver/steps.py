"""The compiled part of the search for reachable states: batches of steps, called from the host."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from telicjax.core.sharding import auto_sharded, jit
from telicjax.core.status import Status
from telicjax.core.widths import batch_size
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.parameters import finite, flatten
from telicjax.numerics.settings import Settings
from telicjax.numerics.sqp.model import precision
from telicjax.telic.control.solver.family import Family, TracedFamily
from telicjax.telic.control.solver.programs import bounds_of, enter, spend
from telicjax.telic.control.solver.stages import lean, settled
from telicjax.telic.state import TelicState

# On an accelerator every batch has this many lanes, so that its size never recompiles.
_LANES = 8


class Step(NamedTuple):
    """Where a step ended, with the telic distance to its aim `after` and `before` it."""

    x: np.ndarray
    moments: np.ndarray
    deviations: np.ndarray
    after: float
    divergence: float
    before: float
    status: Status


class Stepper:
    """Solves steps by `search`, which is `toward` or `into`, compiling no fallback until one is needed.

    A small step takes less time than flattening its arguments would, so that is done once.
    """

    def __init__(self, search: Callable, given: TracedFamily, settings: Settings, delta: np.ndarray) -> None:
        self._search, self._given, self._limits = search, given, (settings, delta)
        self._lanes, self._thorough, self._solve = batch_size(_LANES) or 1, False, None

    def __call__(self, steps: list[tuple[np.ndarray, ...]]) -> list[Step]:
        """Each step is an origin, the `[2, K]` bounds to aim at, and perhaps bounds to stay in."""
        if not steps:
            return []
        solve = self._solve or self._prepare(lean(self._given))
        size, features, lanes = len(steps[0][0]), self._given.n_features, self._lanes
        rows = np.array([np.concatenate(step, None) for step in steps], self._limits[1].dtype)
        if spare := -len(steps) % lanes:
            rows = np.pad(rows, ((0, spare), (0, 0)), constant_values=np.nan)  # which take no step
        batches = [solve(rows[i : i + lanes]) for i in range(0, len(rows), lanes)]
        found = np.concatenate(batches)[: len(steps)]
        if not (self._thorough or settled(found[:, -1])):
            self._prepare(self._given)
            return self(steps)
        x, moments, deviations = (
            found[:, :size],
            found[:, size : size + features],
            found[:, size + features : -4],
        )
        after, divergences, before, codes = found[:, -4:].T.tolist()
        return list(map(Step, x, moments, deviations, after, divergences, before, map(Status, codes)))

    def _prepare(self, given: TracedFamily) -> Callable:
        arrays, rest = eqx.partition((given, *self._limits), eqx.is_array)
        (leaves, structure), (others, frame) = jax.tree.flatten(arrays), jax.tree.flatten(rest)
        solver = _solver(self._search, structure, tuple(others), frame)
        self._solve, self._thorough = functools.partial(solver, jax.device_put(leaves)), given.thorough
        return self._solve


@functools.lru_cache(maxsize=256)
def _solver(search: Callable, structure: PyTree, others: tuple, frame: PyTree) -> Callable:
    @jax.jit
    @auto_sharded
    def steps(leaves: list[Array], rows: Array) -> Array:
        given, settings, delta = eqx.combine(structure.unflatten(leaves), frame.unflatten(others))
        size = len(flatten(given.policy)[0])

        def step(row: Array) -> Array:
            family, bounds = Family(given, row[:size]), row[size:].reshape(-1, 2, given.n_features)
            states = [TelicState(*pair) for pair in bounds]
            x, *ending = search(family, delta, settings.only_if(~jnp.isnan(row[0])), *states)
            return jnp.concatenate([*_point(family, x), jnp.array(ending, x.dtype)]).astype(x.dtype)

        return jax.lax.map(step, rows, batch_size=batch_size(_LANES))

    return steps


def toward(family: Family, delta: Array, settings: Settings, aim: TelicState, *home: TelicState) -> tuple:
    """The policy within `delta` that is nearest to the aim, then the last four fields of its `Step`."""
    found, status, *_ = spend(family, aim, delta, settings, *home)
    return found.point.x, *found.point.values[:2], found.initial, status


def into(family: Family, _delta: Array, settings: Settings, aim: TelicState) -> tuple:
    """The same for the nearest policy in the aim, whose divergence is rounded up but may be over budget."""
    (found, status, *_), shortfall = enter(family, bounds_of(family, aim), family.origin, settings)
    cost = found.point.values[0]
    return found.point.x, shortfall, cost + precision(cost.dtype) * (cost + 0.1), jnp.nan, status


@jit
def describe(given: TracedFamily) -> tuple[ArrayLike, ...]:
    """The default policy as a step gives it; each feature's spread, offset and one-sidedness; validity."""
    family, n_features = Family(given), given.n_features
    model, _, scale, *_ = family.experiences_at(family.origin).standardized()
    _, mean, covariance = model.cumulants(jnp.zeros(n_features, family.origin.dtype))
    spread = scale * jnp.sqrt(jnp.maximum(jnp.diagonal(covariance), 0))
    signs = jnp.kron(jnp.eye(n_features, dtype=mean.dtype), jnp.array([[1], [-1]], mean.dtype))
    one_sided = (jax.lax.map(model.log_partition, 1e18 * signs) <= 1).reshape(-1, 2).any(1)
    return *_point(family, family.origin), spread, family.offset, one_sided, family.valid()


def _point(family: Family, x: Array) -> tuple[Array, Array, Array]:
    moments, jacobian = family.sensitivities(x)
    sizes = jnp.maximum(jnp.abs(finite(x)) / 8, 1)
    return x, family.to_user(moments), family.scale * matmul(jnp.abs(jacobian), sizes)
