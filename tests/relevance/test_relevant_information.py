import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special

import telicjax as tx
from tests.relevance import reference
from tests.relevance.oracles import (
    dense_information,
    dense_lagrangian,
    dense_values,
    family,
    navigation,
    random_arrays,
)


@pytest.mark.parametrize(
    ("rooms", "information", "utility", "dtype"),
    [*((*case, np.float64) for case in reference.LIMITS), (*reference.LIMITS[1], np.float32)],
    indirect=["dtype"],
)
def test_limit_has_the_reference_values(rooms, information, utility, dtype):
    result = tx.relevant_information(navigation(*rooms), beta=np.inf)
    assert result.converged
    found = [result.goal_information, result.lagrangian, result.utility]
    np.testing.assert_allclose(
        found, [information, information, utility], 1e-5 if dtype == np.float32 else 0, 1e-7
    )


@pytest.mark.parametrize(
    ("rooms", "dtype"),
    [((2, 2, 3), np.float64), ((2, 2, 3), np.float32), ((2, 3, 5), np.float32)],
    indirect=["dtype"],
)
@pytest.mark.long
def test_descent_reaches_the_best_known_lagrangians(rooms, dtype):
    tasks = navigation(*rooms)
    for alpha, lagrangians in reference.BEST_KNOWN[rooms].items():
        for beta, best in zip(reference.BETAS, lagrangians, strict=True):
            result = tx.relevant_information(tasks, beta=beta, alpha=alpha)
            assert result.converged and result.lagrangian <= best + 0.01 * result.excess
    np.testing.assert_allclose(
        result.lagrangian, dense_lagrangian(result.policy.probs, tasks, beta, alpha), 1e-5
    )


@pytest.mark.parametrize("rooms", reference.SELF_CONSISTENT)
@pytest.mark.long
def test_the_papers_iteration_has_the_reference_values(rooms):
    tasks = navigation(*rooms)
    for beta, (*expected, utility) in zip(reference.BETAS, reference.SELF_CONSISTENT[rooms], strict=True):
        result = tx.relevant_information(tasks, beta=beta, alpha=0.5, method="self_consistent")
        assert result.converged
        np.testing.assert_allclose(
            [result.lagrangian, result.state_information, result.goal_information], expected, 0, 6e-6
        )
        np.testing.assert_allclose(result.utility, utility, 0, 6e-5)


def test_extreme_betas_give_the_limits(dtype):
    tasks = navigation(2, 2, 3)
    blind, nearly_blind, nearly_best = (tx.relevant_information(tasks, beta=beta) for beta in (0, 1e-6, 1e5))
    assert blind.converged & nearly_blind.converged & nearly_best.converged
    assert blind.information < 1e-6 and nearly_blind.information < 1e-5
    assert nearly_blind.utility > blind.utility / 3
    np.testing.assert_allclose([nearly_best.information, nearly_best.utility], [0.441885, -5.15], 1e-4)


def test_the_step_limit_is_not_convergence_and_a_warm_start_saves_steps():
    with jax.enable_x64(False):
        tasks = navigation(2, 3, 5)
        assert tx.relevant_information(tasks, beta=0.1, max_steps=3).status == tx.Status.STEP_LIMIT
        cold = tx.relevant_information(tasks, beta=0.1, alpha=0.5)
        warm = tx.relevant_information(tasks, beta=0.1, alpha=0.5, initial=cold.policy)
        assert warm.converged and warm.steps < cold.steps / 2
        np.testing.assert_allclose(warm.excess, cold.excess, 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_no_general_optimizer_improves_on_the_solution(seed):
    legal = np.arange(15).reshape(5, 3) != 4
    tasks = family(*random_arrays(seed), legal=legal, terminal=np.eye(3, 5, dtype=bool))
    result = tx.relevant_information(tasks, beta=1.0, alpha=0.3)
    assert result.converged and np.all(result.policy.probs[:, 1, 1] == 0)

    def cost(logits):
        probs = scipy.special.softmax(np.where(legal, logits.reshape(3, 5, 3), -np.inf), -1)
        return dense_lagrangian(probs, tasks, 1.0, 0.3)

    assert result.lagrangian <= scipy.optimize.minimize(cost, np.zeros(45), options={"maxiter": 15}).fun
    found = np.nan_to_num(result.policy.logits, neginf=0).ravel()
    assert np.abs(scipy.optimize.approx_fprime(found, cost)).max() < 1e-6
    np.testing.assert_allclose(result.values, dense_values(result.policy.probs, tasks), atol=1e-10)
    np.testing.assert_allclose(
        [result.state_information, result.goal_information], dense_information(result.policy.probs, tasks)
    )


@pytest.mark.parametrize("seed", range(3))
def test_relabelling_and_rescaling_change_nothing(seed):
    transitions, rewards, weights = random_arrays(seed)
    g, s, a = (np.random.default_rng(seed).permutation(size) for size in rewards.shape)
    plain = tx.relevant_information(family(transitions, rewards, weights), beta=2.0, alpha=0.4)
    tasks = family(transitions[np.ix_(s, a, s)], 1e4 * rewards[np.ix_(g, s, a)] + 1e5, weights[np.ix_(g, s)])
    relabelled = tx.relevant_information(tasks, beta=2e-4, alpha=0.4)
    np.testing.assert_allclose(relabelled.policy.probs, plain.policy.probs[np.ix_(g, s, a)], atol=1e-6)


@pytest.mark.long
def test_pairs_of_no_weight_are_greedy_even_if_never_visited(dtype):
    weights = np.zeros((40, 40))
    weights[[0, 12, 39], [5, 5, 5]] = 1 / 3
    tasks = tx.TaskFamily.navigation(tx.GridWorld.rooms(2, 2, 3).environment, weights=weights)
    result = tx.relevant_information(tasks, beta=0.3, alpha=0.5)
    assert result.converged and np.isfinite(result.policy.probs).all()
    best = np.asarray(result.values)[:, np.asarray(tasks.environment.successors)[..., 0]].max(-1) - 1
    free = (weights == 0) & ~np.eye(40, dtype=bool)
    np.testing.assert_allclose(np.asarray(result.values)[free], best[free], 1e-4)


def test_a_trap_is_avoided():
    transitions = np.broadcast_to(np.eye(5)[:, None], (5, 3, 5)).copy()
    transitions[0, :2] = [[0, 0.99, 0.01, 0, 0], [0.5, 0.5, 0, 0, 0]]
    tasks = tx.TaskFamily.navigation(tx.Environment.from_dense(transitions, np.eye(5)[0]), [1])
    result = tx.relevant_information(tasks, beta=100, alpha=1)
    assert result.converged and result.policy.probs[0, 0, 0] == 0
    np.testing.assert_allclose(result.values[0, :3], [-2, 0, -np.inf], 1e-6)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("beta", {"beta": -1}),
        ("beta", {"beta": np.nan}),
        ("beta", {"beta": [1, 2]}),
        ("alpha", {"beta": 1, "alpha": 2}),
        ("method", {"beta": 1, "method": "newton"}),
        ("initial", {"beta": 1, "initial": tx.TabularPolicy.uniform(2, 2)}),
    ],
)
def test_bad_input_is_named(message, options):
    with pytest.raises(ValueError, match=message):
        tx.relevant_information(family(*random_arrays(0)), **options)


def test_one_goal_at_alpha_0_points_to_alpha_1():
    transitions, rewards, _ = random_arrays(0)
    with pytest.raises(ValueError, match="alpha=1"):
        tx.relevant_information(family(transitions, rewards[0], None), beta=1)


@pytest.mark.long
def test_derivatives_agree_with_finite_differences_in_every_lane():
    transitions, rewards, weights = random_arrays(1)
    other_transitions, other_rewards, other_weights = random_arrays(2)
    betas = jnp.array([0.7, 3.0, jnp.inf, -1.0])

    def outputs(x, beta):
        mixed = transitions + x[2] * (other_transitions - transitions), rewards + x[3] * other_rewards
        tasks = family(*mixed, weights + x[4] * (other_weights - weights), 0.8 + x[5])
        options = {"restarts": 1, "on_failure": "zero"}
        result = tx.relevant_information(tasks, beta=beta + x[0], alpha=0.4 + x[1], **options)
        values = jnp.stack(
            [result.goal_information, result.utility, result.lagrangian, result.policy.probs[0, 1, 2]]
        )
        return values, (values, result.status)

    @jax.jit
    def lanes(x):
        return jax.vmap(jax.jacrev(outputs, has_aux=True), (None, 0))(x, betas)

    x = np.full(6, 0.05)
    slopes, (_, status) = lanes(x)
    assert status.tolist() == [0, 0, 0, tx.Status.INVALID_INPUT] and np.all(slopes[3] == 0)
    differences = [(lanes(x + step)[1][0] - lanes(x - step)[1][0]) / 2e-4 for step in 1e-4 * np.eye(6)]
    np.testing.assert_allclose(slopes[:3], np.stack(differences, -1)[:3], 1e-4, 1e-4)


@pytest.mark.long
def test_the_papers_iteration_has_its_own_derivative():
    tasks = family(*random_arrays(1))

    def utility(beta):
        return tx.relevant_information(tasks, beta=beta, alpha=0.4, method="self_consistent").utility

    slope = jax.jit(lambda beta: jax.jvp(utility, (beta,), (1.0,)))
    np.testing.assert_allclose(slope(1.0)[1], (slope(1.001)[0] - slope(0.999)[0]) / 0.002, 1e-4)


@pytest.mark.long
def test_derivatives_hold_where_actions_are_rare_and_the_minimum_is_flat():
    tasks = tx.TaskFamily.navigation(tx.GridWorld.rooms(1, 2, 3).environment, [0, 7, 18])

    def outputs(beta, alpha):
        result = tx.relevant_information(tasks, beta=beta, alpha=alpha)
        values = jnp.stack([result.goal_information, result.policy.probs[0, 5, 0]])
        return values, values

    forward, reverse = (jax.jit(jacobian(outputs, has_aux=True)) for jacobian in (jax.jacfwd, jax.jacrev))
    for beta, alpha in (2.0, 0.1), (10.0, 0.1), (10.0, 0.0), (30.0, 0.5), (300.0, 0.0):
        difference = (forward(beta + 0.01, alpha)[1] - forward(beta - 0.01, alpha)[1]) / 0.02
        for slopes in forward, reverse:
            information, probability = slopes(beta, alpha)[0]
            np.testing.assert_allclose(information, difference[0], 1e-2, 2e-10)
            np.testing.assert_allclose(probability, difference[1], 1e-2, 2e-10)


@pytest.mark.long
def test_second_derivatives_agree_with_differences_of_the_first():
    tasks = family(*random_arrays(1))

    def slopes(beta):
        def outputs(beta):
            result = tx.relevant_information(tasks, beta=beta, alpha=0.4, restarts=1)
            return jnp.stack([result.lagrangian, result.utility])

        return jax.jvp(outputs, (beta,), (1.0,))[1]

    both = jax.jit(lambda beta: jax.jvp(slopes, (beta,), (1.0,)))
    first, second = both(1.5)
    np.testing.assert_allclose(second, (both(1.501)[0] - both(1.499)[0]) / 0.002, 1e-4)
    assert second[0] == pytest.approx(-float(first[1]), 1e-6)


def test_a_result_prints_its_information_only_if_solved():
    tasks = family(*random_arrays(0))
    solved, stopped = (tx.relevant_information(tasks, beta=2.0, alpha=0.4, max_steps=n) for n in (3000, 1))
    assert f"information = {float(solved.information):.4g}, state_information" in str(solved)
    assert "STEP_LIMIT" in str(stopped) and "max_steps" in str(stopped) and "utility" not in str(stopped)
