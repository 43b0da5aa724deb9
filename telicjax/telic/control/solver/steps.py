"""The compiled part of the search for reachable states: batches of steps, called from the host."""

import functools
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
from telicjax.telic.control.solver.family import Family, TracedFamily
from telicjax.telic.control.solver.programs import spend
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
    """Solves steps within `delta`, with no fallback compiled until one is needed.

    A small step takes less time than flattening its arguments would, so that is done once.
    """

    def __init__(self, given: TracedFamily, settings: Settings, delta: np.ndarray) -> None:
        self._given, self._limits, self._lanes = given, (settings, delta), batch_size(_LANES) or 1
        self._prepare(lean(given))

    def __call__(self, steps: list[tuple[np.ndarray, ...]]) -> list[Step]:
        """Each step is an origin, the `[2, K]` bounds to aim at, and perhaps bounds to stay in."""
        if not steps:
            return []
        size, features, lanes = len(steps[0][0]), self._given.n_features, self._lanes
        rows = np.array([np.concatenate(step, None) for step in steps], self._limits[1].dtype)
        if spare := -len(steps) % lanes:
            rows = np.pad(rows, ((0, spare), (0, 0)), constant_values=np.nan)  # which take no step
        batches = [self._solve(self._arrays, rows[i : i + lanes]) for i in range(0, len(rows), lanes)]
        found = np.concatenate(batches)[: len(steps)]
        if not (self._thorough or settled(found[:, -1])):
            self._prepare(self._given)
            return self(steps)
        return [
            Step(row[:size], *row[size:-4].reshape(2, features), *row[-4:-1].tolist(), Status(int(row[-1])))
            for row in found
        ]

    def _prepare(self, given: TracedFamily) -> None:
        arrays, rest = eqx.partition((given, *self._limits), eqx.is_array)
        (leaves, structure), (others, frame) = jax.tree.flatten(arrays), jax.tree.flatten(rest)
        self._solve, self._thorough = _solver(structure, tuple(others), frame), given.thorough
        self._arrays = jax.device_put(leaves)


@functools.lru_cache(maxsize=256)
def _solver(structure: PyTree, others: tuple, frame: PyTree) -> PyTree:
    @jax.jit
    @auto_sharded
    def steps(leaves: list[Array], rows: Array) -> Array:
        fixed = eqx.combine(structure.unflatten(leaves), frame.unflatten(others))
        return jax.lax.map(functools.partial(_step, *fixed), rows, batch_size=batch_size(_LANES))

    return steps


def _step(given: TracedFamily, settings: Settings, delta: Array, row: Array) -> Array:
    size = len(flatten(given.policy)[0])
    family, states = Family(given, row[:size]), row[size:].reshape(-1, 2, given.n_features)
    aim, *home = (TelicState(*bounds) for bounds in states)
    outcome = spend(family, aim, delta, settings.only_if(~jnp.isnan(row[0])), *home)
    x, values = outcome.state.point[:2]
    ending = jnp.stack([outcome.state.initial, outcome.status.astype(x.dtype)])
    return jnp.concatenate([*_point(family, x), values[:2], ending]).astype(x.dtype)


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
