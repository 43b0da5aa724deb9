"""Work shaped for a GPU, run on any device, and plans that other walls do not recompile."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx
from telicjax.core import widths
from telicjax.numerics.linear.elimination_plan import elimination_plan
from telicjax.numerics.linear.graph import Graph
from telicjax.numerics.linear.pattern import Pattern, pattern_of, plan_of
from tests.relevance.oracles import dense_values


def scattered(side, cells, seed, **options):
    free = np.random.default_rng(seed).permutation(side * side).reshape(side, side) < cells
    return tx.GridWorld.from_text("\n".join("".join(row) for row in np.where(free, ".", "#")), **options)


def test_only_one_file_asks_for_the_kind_of_device():
    sources = Path(tx.__file__).parent.rglob("*.py")
    asking = [p.name for p in sources if any(w in p.read_text() for w in ("default_backend", '"cpu"'))]
    assert asking == ["widths.py"]


@pytest.mark.parametrize("wide", [False, True])
def test_other_walls_share_one_program_and_map_together(wide):
    with widths.forced(wide=wide):
        worlds = [scattered(side, 36, side) for side in (6, 7, 12)] + [tx.GridWorld.from_text("." * 36)]
        families = [tx.TaskFamily.navigation(world.environment, [0, 20], discount=0.9) for world in worlds]
        policy, traces = tx.TabularPolicy(np.random.default_rng(0).normal(size=(2, 36, 4))), []
        values = jax.jit(lambda tasks: traces.append(1) or tx.policy_values(policy, tasks))
        expected = [dense_values(policy.probs, tasks) for tasks in families]
        np.testing.assert_allclose([values(tasks) for tasks in families], expected, 1e-9)
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *families)
        np.testing.assert_allclose(jax.vmap(values)(stacked), expected, 1e-9)
    assert len(traces) == 1


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("neighbours", [4, 8])
def test_every_small_map_fits_the_room_reserved_for_its_size(wide, neighbours):
    with widths.forced(wide=wide):
        for side, share in [(2, 1), (3, 1), (5, 1), (8, 1), (9, 0.95), (13, 1), (14, 0.9), (18, 0.97)]:
            world = scattered(side, int(share * side * side), 0, neighbours=neighbours)
            assert isinstance(pattern_of(world.environment.successors, 4), Pattern), side


def test_a_wide_evaluation_is_hardly_longer_than_its_depth():
    graph = Graph(tx.GridWorld.rooms(6, 6, 7).environment.successors)
    depth = sum(program.code.shape[1] for program in elimination_plan(graph, 2**13))
    with widths.forced(wide=True):
        assert sum(program.code.shape[1] for program in plan_of(graph, 64)) <= 1.25 * depth
    with widths.forced(wide=False):
        assert sum(program.code.shape[1] for program in plan_of(graph, 64)) > 2 * depth


@pytest.mark.long
def test_wide_and_narrow_pools_find_the_same_minima():
    def lagrangians(wide):
        with widths.forced(wide=wide):
            tasks = tx.TaskFamily.navigation(scattered(3, 8, 1).environment)
            solve = jax.vmap(lambda beta: tx.relevant_information(tasks, beta=beta, alpha=0.5, restarts=1))
            return solve(jnp.array([0.1, 1, 10])).lagrangian

    np.testing.assert_allclose(lagrangians(True), lagrangians(False), 1e-8)
