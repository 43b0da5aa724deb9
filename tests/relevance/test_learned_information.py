"""Learning from samples, against exact values and closed forms. The quick tests share one compilation."""

import functools
import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special

import telicjax as tx

KEY = jax.random.key(0)
learn = functools.partial(tx.learn_relevant_information, key=KEY, n_samples=16)


@pytest.fixture(autouse=True)
def single_precision():
    with jax.enable_x64(False):
        yield


def corridor(**options):
    return tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2], **options)


def objective_of_logits(family, beta, alpha=0.0):
    """For deterministic navigation, in NumPy, which compiles nothing."""
    moves = np.eye(family.weights.shape[1])[np.asarray(family.environment.successors)[..., 0]]
    live, starts, discount = ~np.asarray(family.terminal), np.asarray(family.weights), float(family.discount)

    def objective(logits):
        policy = scipy.special.softmax(np.asarray(logits, float).reshape(*live.shape, -1), -1)
        flow = discount * np.einsum("gsa,sat,gt->gts", policy, moves, live)
        pairs = np.linalg.solve(np.eye(live.shape[1]) - flow, (starts * live)[..., None]) * policy
        usual = [
            (total := pairs.sum(axis, keepdims=True) + 1e-300) / total.sum(-1, keepdims=True)
            for axis in (0, 1)
        ]
        return np.sum(pairs * (np.log(policy / usual[0] ** (1 - alpha) / usual[1] ** alpha) + beta))

    return objective


def guessing(goals=jax.random.normal, reward=lambda goal, x, a, y: -((a[0] - goal) ** 2)):
    """One continuous action, which pays for being near the goal."""
    once = tx.Simulator(lambda key: 0.0, lambda key, x, a: (x, True), action_space=(1,))
    return tx.SimulatedTasks(once, goals, reward, 1)


@pytest.mark.parametrize(
    ("beta", "alpha", "discount"), [(1.0, 0.0, 1.0), (3.0, 1.0, 1.0), (2.0, 0.5, 1.0), (2.0, 0.0, 0.7)]
)
def test_the_objective_is_near_the_exact_minimum_and_its_error_covers_it(beta, alpha, discount):
    family, prices = corridor(discount=discount), {"beta": beta, "alpha": alpha}
    learned = learn(family.simulated(20), **prices, steps=100)
    objective = objective_of_logits(family, **prices)
    exact = objective(tx.tabulate(learned.policy, 2, 3).logits)
    assert learned.converged and exact < 1.03 * scipy.optimize.minimize(objective, np.zeros(24)).fun
    assert abs(learned.objective - exact) < 4 * learned.objective_error < 0.1 * exact
    assert np.isclose(learned.objective, learned.information - beta * learned.utility, rtol=1e-5)
    assert learned.objectives.shape == learned.env_steps.shape == (100,)


def test_a_short_run_is_not_called_converged_but_still_prints_its_numbers():
    learned = learn(corridor().simulated(20), beta=1.0, steps=5)
    assert learned.status == tx.Status.STEP_LIMIT and learned.residual > 0.05
    assert "objective = " in str(learned) and "Raise steps" in str(learned)


def test_a_policy_that_has_given_up_a_goal_is_not_called_converged():
    tasks = corridor().simulated(20)
    start = learn(tasks, beta=1.0, steps=1).policy
    always_west = eqx.tree_at(lambda p: p.layers[-1].bias, start, jnp.array([0.0, 0.0, 0.0, 1e4]))
    learned = learn(tasks, beta=1.0, steps=100, policy=always_west)
    assert learned.status == tx.Status.STEP_LIMIT and learned.cut > 0.3 and learned.residual > 0.5


def test_the_policy_and_its_default_are_saved_and_loaded(tmp_path):
    tasks = corridor().simulated(20)
    learned = learn(tasks, beta=1.0, steps=20)
    tx.save_policy(learned.policy, tmp_path / "policy.npz")
    tx.save_policy(learned.default, tmp_path / "default.npz")
    like = tx.MLPPolicy(tasks.input_sizes(), 4, key=KEY, width=64)
    policy, default = tx.load_policy(tmp_path / "policy.npz", like), tx.load_policy(tmp_path / "default.npz")
    assert eqx.tree_equal((policy, default), (learned.policy, learned.default))
    again = learn(tasks, beta=1.0, steps=1, policy=policy, default=default)
    assert abs(again.objective - learned.objective) < 0.2


def test_a_reward_that_is_nan_is_named():
    tasks = corridor().simulated(20)
    broken = eqx.tree_at(lambda t: t.reward.args[0], tasks, replace_fn=lambda rewards: rewards * jnp.nan)
    with pytest.raises(ValueError, match=r"reward\(goal, state, action, next state\) gave NaN"):
        learn(broken, beta=1.0)


def test_rewards_that_never_differ_are_reported():
    tasks = corridor().simulated(20)
    flat = eqx.tree_at(lambda t: t.reward.args[0], tasks, replace_fn=lambda rewards: rewards * 0)
    learned = learn(flat, beta=1.0, steps=10)
    assert learned.status == tx.Status.TOO_FEW_SAMPLES


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"tasks": corridor()}, r"tasks\.simulated\(horizon\)"),
        (lambda: {"tasks": guessing(jnp.zeros((3, 2)))}, "is the goal's shape right"),
        (lambda: {"beta": np.inf}, "beta must be finite"),
        (lambda: {"beta": [0.1, 1.0]}, "beta"),
        (lambda: {"alpha": 2.0}, "alpha"),
        (lambda: {"policy": tx.MLPPolicy(3, 4, key=KEY)}, r"policy must take \(goal, observation\)"),
        (lambda: {"policy": tx.TabularPolicy.uniform(3, 4)}, r"policy must take \(goal, observation\)"),
        (lambda: {"policy": tx.MLPPolicy((1, 3), 4, key=KEY)}, "too few inputs"),
        (lambda: {"policy": tx.MLPPolicy((2, 3), 5, key=KEY)}, "5 numbered actions"),
        (lambda: {"policy": lambda seen: jnp.zeros(4)}, "no floating-point array to learn"),
        (lambda: {"default": tx.MLPPolicy((2, 3), 4, key=KEY)}, "default must take the observation alone"),
        (lambda: {"default": tx.RecurrentPolicy(3, 4, key=KEY)}, "default must have no memory"),
        (lambda: {"bonus": lambda goal, seen: jnp.ones(2)}, "what bonus returns"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        usual = {"tasks": corridor().simulated(20), "beta": 1.0}
        learn(**usual | options())


@pytest.mark.long
def test_sampled_goals_and_continuous_actions_meet_the_gaussian_rate_distortion_curve():
    def one(beta, key):
        return tx.learn_relevant_information(guessing(), beta=beta, key=key, steps=200)

    betas, keys = jnp.array([1.0, 4.0, -1.0]), jax.random.split(KEY)
    with jax.enable_x64(True):
        learned = jax.device_get(jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))(betas, keys))
    assert learned.converged[:2].all() and (learned.status[2] == tx.Status.INVALID_INPUT).all()
    # The distortion is 1 / 2β, and the rate half the logarithm of its inverse.
    rates = np.log(2 * np.asarray(betas[:2, None])) / 2
    assert np.all(np.abs(learned.objective[:2] - (rates + 0.5)) < 4 * learned.objective_error[:2])
    assert np.allclose(learned.information[:2], rates, atol=0.05) and np.isnan(learned.objective[2]).all()


@pytest.mark.long
def test_a_fixed_default_tilts_a_table_within_the_legal_actions():
    rewards, prior = jnp.array([[1.0, 0.0, 9.0], [0.0, 1.0, 0.5]]), np.array([0.2, 0.3, 0.5])
    once = tx.Simulator(lambda key: 0, lambda key, x, a: (x, True), action_space=3)
    legal, default = rewards < 9, tx.TabularPolicy.from_probs(prior[None])
    tasks = tx.SimulatedTasks(
        once, 2, lambda g, x, a, y: rewards[g, a], 1, legal=lambda g, x: legal[g], n_observations=1
    )
    policy = tx.TabularPolicy.uniform(2, 1, 3)
    learned = tx.learn_relevant_information(
        tasks, beta=1.0, key=KEY, steps=200, policy=policy, default=default, learn_default=False
    )
    odds = np.where(legal, prior * np.exp(rewards), 0)
    found = np.exp(learned.policy.log_probs_within(legal[:, None]))[:, 0]
    assert np.allclose(found, odds / odds.sum(1, keepdims=True), atol=0.01)
    assert learned.converged and eqx.tree_equal(learned.default, default)


@pytest.mark.long
def test_a_bonus_draws_training_to_where_it_is_paid_and_is_left_out_of_the_result():
    turn = tx.Simulator(lambda key: 0, lambda key, x, a: (a, False), action_space=2)
    tasks = tx.SimulatedTasks(turn, 1, lambda g, x, a, y: 0.0, 4, n_observations=2)
    learned = tx.learn_relevant_information(
        tasks, beta=1.0, key=KEY, steps=50, learn_default=False, bonus=lambda goal, x: 1000.0 * x
    )
    assert tx.tabulate(learned.policy, 1, 2).probs[0, 0, 1] > 0.8 and learned.utility == 0


@pytest.mark.long
@pytest.mark.parametrize(("beta", "best"), [(0.1, 1.778), (1.0, 9.225)])
def test_four_rooms_come_within_five_percent_of_the_best_known(beta, best):
    family = tx.TaskFamily.navigation(tx.GridWorld.rooms(2, 2, 3).environment)
    learned = tx.learn_relevant_information(family.simulated(100), beta=beta, key=jax.random.key(11))
    table = tx.tabulate(learned.policy, 40, 40)
    exact = objective_of_logits(family, beta)(table.logits)
    assert (
        learned.converged
        and exact < 1.05 * best
        and abs(learned.objective - exact) < 4 * learned.objective_error
    )
    assert np.isclose(tx.lagrangian(table, family, beta=beta, weighting="visits"), exact, rtol=1e-3)


@pytest.mark.long
def test_the_slow_examples_of_the_manual_run():
    page = (Path(__file__).parents[2] / "docs/learned-relevance.md").read_text(encoding="utf-8")
    names = {}
    with jax.numpy_rank_promotion("allow"):
        exec("\n".join(re.findall(r"^```(?:py|python)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), names)
    assert names["curve"].converged.all() and names["onward"].cut < 0.05
