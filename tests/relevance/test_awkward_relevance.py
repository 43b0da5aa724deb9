import jax
import numpy as np
import pytest
import scipy.special

import telicjax as tx
from tests.relevance.oracles import dense_information


def family(transitions, rewards, weights, discount):
    """With every successor listed, so that all cases compile once."""
    successors = np.broadcast_to(np.arange(5), transitions.shape)
    environment = tx.Environment(successors, transitions, np.full(5, 0.2))
    return tx.TaskFamily(environment, rewards, weights=weights, discount=discount)


def corridor(size, slip=0.0):
    free = np.zeros((size, size), bool)
    free[::2], free[1::4, -1], free[3::4, 0] = True, True, True
    return tx.GridWorld(free, slip=slip).environment


def ways_to_ask(environment, goals, discount):
    """Pay for each step, be paid on arriving, or be paid for staying, with 100 added to every reward."""
    there = np.eye(environment.n_states)[goals]
    arriving = np.sum(there[:, np.asarray(environment.successors)] * np.asarray(environment.probs), -1)
    yield tx.TaskFamily.navigation(environment, goals, discount=discount)
    yield tx.TaskFamily(environment, arriving, discount=discount, goals=goals)
    yield tx.TaskFamily(environment, there[..., None] + np.full(4, 100), discount=discount)


def test_the_information_of_a_winding_corridor_does_not_depend_on_the_discount(dtype):
    environment = corridor(21)
    # Each state's goals lie one way or the other, and its own goal takes whichever is chosen.
    goals = np.array([0, 50, 130, 240])
    distance = -np.asarray(tx.optimal_values(tx.TaskFamily.navigation(environment, [0])).values[0])
    sides = np.array([np.mean(side(distance[goals, None], distance), 0) for side in (np.less, np.greater)])
    expected = np.mean(scipy.special.entr(sides).sum(0) - scipy.special.entr(sides.sum(0)))
    for discount in 1, 0.9, 0.8, 0.5:
        result = tx.relevant_information(
            tx.TaskFamily.navigation(environment, goals, discount=discount), beta=np.inf
        )
        assert result.converged
        np.testing.assert_allclose(result.goal_information, expected, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
def test_the_way_along_a_long_slippery_corridor_is_the_shortest_however_it_is_asked(dtype):
    environment, goals = corridor(29, slip=0.2), np.array([0, 200])
    away = np.eye(environment.n_states)[goals] == 0
    shortest = tx.optimal_values(tx.TaskFamily.navigation(environment, goals)).optimal[away]
    assert np.all(shortest.sum(1) == 1)
    for discount in 0.01, 0.9, 0.999999:
        for tasks in ways_to_ask(environment, goals, discount):
            result = tx.optimal_values(tasks)
            assert result.converged and np.array_equal(result.optimal[away], shortest)


def test_true_ties_survive_and_distant_ones_are_broken_in_every_lane():
    ring = np.pad(np.zeros((78, 78), bool), 1, constant_values=True)
    with jax.enable_x64(False):
        environment = tx.GridWorld(ring, slip=0.1).environment

        def optimal(discount):
            tasks = tx.TaskFamily.navigation(environment, [0], discount=discount)
            return tx.optimal_values(tasks).optimal[0].sum(1)

        counts = jax.jit(jax.vmap(optimal))(np.array([1, 0.99, 0.3]))
    assert counts.tolist() == 3 * [[4] + 314 * [1] + [2]]


def awkward_arrays(rng):
    """The arguments of `family`. Rewards are multiples of 1/64, so that shifts are exact."""
    transitions = rng.dirichlet(np.full(5, rng.choice([0.1, 1])), (5, 3))
    if rng.random() < 0.3:
        transitions = np.eye(5)[rng.integers(5, size=(5, 3))]
    rewards = np.round(rng.normal(size=(3, 5, 3)) * 64) / 64
    if rng.random() < 0.3:
        rewards = np.round(rewards)
    if rng.random() < 0.3:
        transitions[:, 1], rewards[..., 1] = transitions[:, 0], rewards[..., 0]
    if rng.random() < 0.2:
        rewards[:, rng.integers(5), 2] = -1e5
    weights = rng.dirichlet(np.full(15, rng.choice([0.5, 5]))).reshape(3, 5)
    return transitions, rewards, weights, rng.choice([0, 0.1, 0.9, 0.99, 0.999, 0.9999])


def disguised(rng, transitions, rewards, weights, discount):
    """The same tasks in other units, shifted and reordered, with the unit and the order."""
    unit, shift = 2.0 ** rng.integers(-33, 34), rng.choice([0, 100, -100, 1e4])
    g, s, a = (rng.permutation(size) for size in rewards.shape)
    order = np.ix_(g, s, a)
    arrays = transitions[np.ix_(s, a, s)], unit * (rewards[order] + shift), weights[np.ix_(g, s)]
    return family(*arrays, discount), unit, shift, order


class Exact:
    """Dense evaluation in extended precision, of a family without terminal states."""

    def __init__(self, tasks):
        self.discount, self.rewards = float(tasks.discount), np.asarray(tasks.rewards, np.longdouble)
        moves = np.asarray(tasks.environment.probs, np.longdouble)
        moves = np.einsum("sam,samt->sat", moves, np.eye(5)[np.asarray(tasks.environment.successors)])
        self.moves = self.discount * moves / moves.sum(2, keepdims=True)

    def evaluate(self, probs):
        """A policy's values and its action values."""
        probs = np.asarray(probs, np.longdouble)
        probs = probs / probs.sum(2, keepdims=True)
        matrix, values = (
            np.eye(5) - np.einsum("gsa,sat->gst", probs, self.moves),
            np.zeros((3, 5), np.longdouble),
        )
        for _ in range(3):
            left = np.sum(probs * self.rewards, 2) - np.einsum("gst,gt->gs", matrix, values)
            values = values + np.linalg.solve(matrix.astype(float), left.astype(float)[..., None])[..., 0]
        return values, self.rewards + np.einsum("sat,gt->gsa", self.moves, values)

    def optimum(self):
        """`V*` and each action's shortfall, by policy iteration."""
        action_values = self.rewards
        for _ in range(12):
            values, action_values = self.evaluate(np.eye(3)[action_values.argmax(2)])
        return values.astype(float), (action_values.max(2, keepdims=True) - action_values).astype(float)


def least_goal_information(weights, optimal):
    """Bounds on it from Blahut–Arimoto's iteration and its duality gap."""
    marginal = np.full((1, 5, 3), 1 / 3)
    for _ in range(100):
        mass = np.sum(optimal * marginal, 2, keepdims=True)
        growth = np.sum(weights[..., None] * optimal / mass, 0, keepdims=True) / weights.sum(0)[None, :, None]
        marginal = marginal * growth
    upper = -np.sum(weights * np.log(mass[..., 0]))
    return upper - weights.sum(0) @ np.log(growth[0].max(1)), upper


@pytest.mark.awkward
def test_optimal_actions_and_the_limit_ignore_units_shifts_and_order(dtype, cases):
    eps, solved = np.finfo(dtype).eps, 0
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        tasks, unit, shift, _ = disguised(rng, *awkward_arrays(rng))
        best, limit = tx.optimal_values(tasks), tx.relevant_information(tasks, beta=np.inf)
        if not (best.converged and limit.converged):
            continue
        solved += 1
        exact = Exact(tasks)
        exact.rewards = exact.rewards / unit - shift
        (values, lacking), horizon = exact.optimum(), 1 / (1 - exact.discount)
        found, optimal = np.asarray(best.values, float) / unit, np.asarray(best.optimal)
        assert np.abs(found - values - shift * horizon).max() < 200 * eps * horizon * (4 + abs(shift)), seed
        # States that never meet again can differ by the whole horizon's rewards, and so can their rounding.
        rounding = eps * max(2000, 100 * np.ptp(values, axis=1).max())
        assert lacking[optimal].max() < rounding and np.all(optimal[lacking == 0]), seed
        low, high = least_goal_information(np.asarray(tasks.weights, float), optimal)
        assert low - 100 * eps - 1e-11 <= limit.goal_information <= high + 100 * eps + 1e-11, seed
    print(f"{solved} of {cases} converged")
    assert solved >= 0.99 * cases


@pytest.mark.awkward
def test_finite_beta_gives_a_minimum_whatever_the_units_and_shift(dtype, cases):
    tolerance, solved = 2e-4 if dtype == np.float32 else 1e-7, 0
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        transitions, rewards, weights, discount = awkward_arrays(rng)
        beta, alpha = 10 ** rng.uniform(-1, 2) * rng.choice([1, 1 - discount]), rng.choice([0, 0.3, 1])
        tasks, unit = family(transitions, rewards, weights, discount), 2.0 ** rng.integers(-33, 34)
        other = family(transitions, unit * (rewards + rng.choice([100, -1e4])), weights, discount)
        plain = tx.relevant_information(tasks, beta=beta, alpha=alpha)
        result = tx.relevant_information(other, beta=beta / unit, alpha=alpha)
        if not (plain.converged and result.converged):
            continue
        exact = Exact(tasks)
        best, slack = exact.optimum()[0], tolerance * (float(result.excess) + 0.01)
        # Rounding can tip a descent toward another local minimum, which counts against the 99%.
        solved += abs(plain.excess - result.excess) <= slack

        def excess(probs, exact=exact, tasks=tasks, best=best, alpha=alpha, beta=beta):
            state, goal = dense_information(probs, tasks)
            lost = np.sum(np.asarray(tasks.weights) * (best - exact.evaluate(probs)[0]))
            return float(alpha * state + (1 - alpha) * goal + beta * lost)

        probs = np.asarray(result.policy.probs, float)
        probs = probs / probs.sum(2, keepdims=True)
        reached = excess(probs)
        # No small step lowers it: towards any one action in any one pair, state or goal, or overall.
        places = [np.s_[g, s] for g in (0, 1, 2, slice(None)) for s in (*range(5), slice(None))]
        gain = 0
        for place in places[seed % 3 :: 3]:
            for action in np.eye(3):
                moved = probs.copy()
                moved[place] += 0.01 * (action - moved[place])
                gain = max(gain, reached - excess(moved))
        assert max(abs(reached - result.excess), gain) <= slack, seed
    print(f"{solved} of {cases} converged, to one minimum")
    assert solved >= 0.99 * cases


@pytest.mark.long
def test_frontiers_and_their_inverse_ignore_units_and_shifts():
    transitions, rewards, weights, _ = awkward_arrays(np.random.default_rng(3))
    betas, found = np.array([0.01, 0.1, 1, np.inf]), []
    with jax.enable_x64(False):
        for unit, shift in (1, 0), (1, 100), (2.0**-50, 0), (2.0**33, -100):
            tasks = family(transitions, unit * (rewards + shift), weights, 0.999)
            curve = tx.frontier(tasks, betas / unit, alpha=0.5)
            point = tx.best_utility(tasks, information=curve.information[2], alpha=0.5)
            one_step = tx.one_step_frontier(weights.sum(0), unit * (rewards[0] + shift), 10 * betas / unit)
            assert curve.converged.all() and point.converged and one_step.converged.all()
            found.append([*curve.information, *curve.excess, *one_step.information, point.beta * unit])
    np.testing.assert_allclose(found, 4 * found[:1], 1e-2, 1e-5)
    assert found[0][-1] == pytest.approx(1, 0.05)
