"""Several chains: a warm-up in which they learn their coordinates together, and then draws."""

import concurrent.futures
import os
from typing import cast

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from telicjax.behavior.population.coordinates import Position, whitened, with_stand_ins
from telicjax.behavior.population.density import SOFTNESS
from telicjax.behavior.population.kernels import RUN, SETTLING, Draws, State, Target, advance, begin, relocate

# The runs before each new estimate of the coordinates, and the draws of each chain that one uses.
_ROUNDS, _USED = (1, 1, 2), 80


def joined(parts: PyTree, axis: int = 1) -> PyTree:
    """Trees of `[chains, draws, ...]` arrays as one."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *parts)


class Chains:
    """They run on a thread each or, if `vectorize`, as one batch."""

    def __init__(self, target: Target, key: PRNGKeyArray, count: int, vectorize: bool) -> None:
        self._hierarchy, self._target, self._key = target.hierarchy, _on_device(target), key
        self._batches = np.split(np.arange(count), 1 if vectorize else count)
        random = np.random.default_rng(np.asarray(jax.random.bits(self._split(), (4,))))
        # Starts lie well apart, or R-hat would mean little.
        population = random.normal(0, 0.5, (count, target.hierarchy.size))
        population[:, len(target.hierarchy.weight_scales) :] += 1 / SOFTNESS
        self._step_size = 0.1
        self._restart(Position(population, random.normal(size=(count, *target.coordinates.pull.shape))))  # pyright: ignore[reportArgumentType]

    def warm_up(self) -> Draws:
        """Find the posterior, and return the draws to `tune` on, or the first if a chain cannot move."""
        draws = self.draw(_ROUNDS[0])
        if draws.usable:
            for runs in _ROUNDS[1:]:
                self._learn(draws)
                draws = self.draw(runs)
        return draws

    def tune(self, draws: Draws, accept: float) -> None:
        """Learn the coordinates from these draws, and go on from their last with a new step size."""
        self._target = self._target._replace(accept=_on_device(np.array(accept)))
        self._learn(draws)
        self.draw(SETTLING)

    def draw(self, runs: int, *, until_divergence: bool = False) -> Draws:
        """The next `runs · RUN` draws of every chain or, if asked, those until a run diverges."""
        # JAX's settings belong to a thread, so the others get the compiled function.
        compiled = advance.lower(self._target, self._states[0]).compile()  # pyright: ignore[reportFunctionMemberAccess]
        precise, parts = jax.config.read("jax_enable_x64"), []

        def run(state: State) -> tuple[State, Draws]:
            with jax.enable_x64(precise):
                state, draws = compiled(self._target, state)
            return state, jax.tree.map(np.asarray, draws)

        with concurrent.futures.ThreadPoolExecutor(min(len(self._states), os.cpu_count() or 1)) as pool:
            while len(parts) < runs and not (
                until_divergence and parts and parts[-1].stats["diverging"].any()
            ):
                self._states, batches = zip(*pool.map(run, self._states), strict=True)
                parts.append(joined(batches, 0))
        self._step_size = float(np.median(parts[-1].stats["step_size"][:, RUN // 2 :]))
        return joined(parts)

    def _split(self) -> PRNGKeyArray:
        self._key, key = jax.random.split(self._key)
        return key

    def _learn(self, draws: Draws) -> None:
        count = draws.slopes.shape[1]
        kept = np.linspace(count // 5, count - 1, _USED).round().astype(int)
        position, slopes = jax.tree.map(lambda x: np.concatenate(x[:, kept], dtype=float), draws[:2])
        slopes = np.nan_to_num(slopes, posinf=0, neginf=0)
        coordinates = with_stand_ins(self._hierarchy, position, slopes)
        moved = relocate(self._target.hierarchy, *_on_device((coordinates, position, slopes)))
        coordinates = whitened(coordinates, *(np.asarray(x, float) for x in moved))
        self._target = self._target._replace(coordinates=_on_device(coordinates))
        self._restart(jax.tree.map(lambda x: x[:, -1], draws.position))

    def _restart(self, position: Position) -> None:
        starts = [Position(*(x[batch] for x in position)) for batch in self._batches]
        step_size = cast(jax.Array, _on_device(np.array(self._step_size)))
        self._states = [begin(self._target, _on_device(start), self._split(), step_size) for start in starts]


def _on_device[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree)
