import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse.csgraph import dijkstra

import telicjax as tx
from telicjax.core import memory
from telicjax.worlds.reachability import surely_ending

CORRIDOR = tx.GridWorld.from_text("..#.").environment


def test_unreachable_pairs_get_no_weight_and_are_counted():
    tasks = tx.TaskFamily.navigation(CORRIDOR)
    np.testing.assert_allclose(tasks.weights, np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1]]) / 5)
    assert tasks.unreachable == 4
    assert tx.optimal_values(tasks).values.tolist() == [
        [0, -1, -np.inf],
        [-1, 0, -np.inf],
        [-np.inf, -np.inf, 0],
    ]


def test_a_slow_exit_two_endings_and_a_trap_under_jit_and_vmap(dtype):
    # By state, then action: (probability, successor, reward, done) of two outcomes.
    slow, endings = [(0.9, 0, -10, 0), (0.1, 0, -10, 1)], [(0.25, 1, 8, 1), (0.75, 1, -4, 1)]
    risky, safe, trap = [(0.99, 2, 0, 1), (0.01, 3, 0, 0)], [(0.5, 1, -2, 0)] * 2, [(0.5, 3, -1, 0)] * 2
    table = np.array([[slow, slow], [endings, endings], [risky, safe], [trap, trap]])
    probs, successors, rewards, done = np.moveaxis(table, -1, 0)
    environment = tx.Environment(successors.astype(int), probs, np.full(4, 0.25), done=done)

    def solve(scale):
        tasks = tx.TaskFamily(environment, scale * rewards[None], by_outcome=True)
        return tx.optimal_values(tasks), tasks.weights, tasks.unreachable

    result, weights, unreachable = jax.jit(jax.vmap(solve))(np.array([1, 2], dtype))
    assert result.converged.all() and result.values.dtype == dtype and unreachable.tolist() == [1, 1]
    np.testing.assert_allclose(result.values[:, 0], np.outer([1, 2], [-100, -1, -3, -np.inf]), 1e-5)
    np.testing.assert_allclose(result.utility, [-104 / 3, -208 / 3], 1e-5)
    np.testing.assert_allclose(weights[0, 0], [1 / 3, 1 / 3, 1 / 3, 0], 1e-6)
    assert result.optimal[0, 0, 2].tolist() == [False, True]


def test_eight_neighbours_give_the_octile_lengths_of_movingai_scenarios(dtype):
    symbols = np.random.default_rng(0).choice(list("..GS@T"), (6, 7))
    symbols[:, 5] = "T"
    text = "type octile\nheight 6\nwidth 7\nmap\n" + "\n".join(map("".join, symbols))
    free = np.isin(symbols, list(".GS"))
    row, column = np.nonzero(free)
    lengths = np.hypot(row[:, None] - row[None], column[:, None] - column[None])
    corner = free[row[:, None], column[None]]
    expected = dijkstra(lengths * ((lengths < 1.5) & corner & corner.T))
    world = tx.GridWorld.from_text(text, neighbours=8)
    tasks = tx.TaskFamily.navigation(world.environment, step_costs=world.step_lengths)
    np.testing.assert_allclose(-tx.optimal_values(tasks).values, expected, 1e-6)
    assert tasks.unreachable == np.isinf(expected).sum() > 0


def test_a_family_is_built_inside_jit_from_arrays_known_outside():
    slip, discount = jnp.asarray(0.1), jnp.asarray(0.5)
    holed = tx.GridWorld.from_text(".H.").environment

    def build():
        slipping = tx.GridWorld.from_text("..", slip=slip).environment
        return tx.TaskFamily.navigation(holed, discount=discount).rewards, slipping.probs

    for traced, eager in zip(jax.jit(build)(), build(), strict=True):
        np.testing.assert_allclose(traced, eager)


def test_with_a_discount_every_pair_keeps_its_weight():
    tasks = tx.TaskFamily.navigation(CORRIDOR, discount=0.5)
    assert tasks.unreachable == 0
    np.testing.assert_allclose(tx.optimal_values(tasks).values[0], [0, -1, -2])


def test_a_hole_is_no_shortcut_under_a_discount():
    tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text(".H.").environment, discount=0.5)
    np.testing.assert_allclose(tx.optimal_values(tasks).values[:2], [[0, -2, -2], [-1, 0, -1]])


def test_surely_ending_agrees_with_trying_every_policy():
    rng, states = np.random.default_rng(0), np.arange(5)
    for _ in range(20):
        successors, terminal = rng.integers(5, size=(5, 2, 2)), np.eye(5, dtype=bool)
        environment = tx.Environment(successors, np.full((5, 2, 2), 0.5), np.full(5, 0.2))
        expected = np.zeros((5, 5), bool)
        for goal, policy in itertools.product(states, itertools.product(range(2), repeat=5)):
            chain = np.eye(5)[successors[states, policy]].mean(1)
            chain[goal] = terminal[goal]
            expected[goal] |= np.linalg.matrix_power(chain, 4096)[:, goal] > 1 - 1e-9
        solvable, safe = surely_ending(environment, terminal, np.array(False))
        np.testing.assert_array_equal(solvable, expected)
        np.testing.assert_array_equal(safe, expected[:, successors].all(-1))


def test_rewards_on_next_states_are_averaged():
    rng = np.random.default_rng(0)
    dense, rewards = rng.dirichlet(np.ones(3), (3, 4)) * [1, 0, 1], rng.normal(size=(3, 3, 4, 3))
    dense /= dense.sum(-1, keepdims=True)
    tasks = tx.TaskFamily(
        tx.Environment.from_dense(dense, [1, 0, 0]), rewards, discount=0.5, weights=[0.2, 0.3, 0.5]
    )
    np.testing.assert_allclose(tasks.rewards, (dense[None] * rewards).sum(-1))
    np.testing.assert_allclose(tasks.weights.sum(1), [0.2, 0.3, 0.5])


def test_no_sure_end_and_no_discount_says_to_set_one():
    with pytest.raises(ValueError, match="set a discount"):
        tx.TaskFamily(CORRIDOR, -np.ones((3, 3, 4)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("goals", {"goals": [3]}),
        ("goals", {"goals": []}),
        ("goals", {"goals": [0.5]}),
        ("weights", {"weights": [0.5, 0.2, 0.2]}),
        ("weights", {"weights": np.ones((2, 3)) / 6}),
        ("discount", {"discount": 1.1}),
        ("step_costs", {"step_costs": 0}),
    ],
)
def test_bad_input_is_named(name, options):
    with pytest.raises(ValueError, match=name):
        tx.TaskFamily.navigation(CORRIDOR, **options)


@pytest.mark.parametrize("rewards", [np.zeros((2, 3, 5)), np.full((3, 4), np.nan), np.zeros(3)])
def test_bad_rewards_are_named(rewards):
    with pytest.raises(ValueError, match="rewards"):
        tx.TaskFamily(CORRIDOR, rewards, discount=0.9)


def test_traced_bad_input_is_flagged():
    valid = jax.vmap(lambda discount: tx.TaskFamily.navigation(CORRIDOR, discount=discount).valid())
    assert valid(np.array([1.0, 1.5])).tolist() == [True, False]


def test_a_request_that_cannot_fit_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(memory, "device_memory", lambda: 1e9)
    environment = tx.GridWorld(np.ones((100, 100), bool)).environment
    with pytest.raises(ValueError, match=r"needs about 16\.0 GB for 10,000 goals.*at most 625 goals"):
        tx.TaskFamily.navigation(environment)
    with pytest.raises(ValueError, match=r"needs about .* GB for 100 goals.*at most"):
        tx.relevant_information(tx.TaskFamily.navigation(environment, np.arange(100)), beta=1)
