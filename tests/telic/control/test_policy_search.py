import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, logit, rel_entr

import telicjax as tx

# Radius, centre of R, mean, scale and bits a step, by horizon.
NAVIGATION = {
    30: [
        (1, 2, 0.13994, 0.76634, 0.10035),
        (1, 2.5, 0.15389, 0.80875, 0.073786),
        (0.5, 2, 0.10308, 0.52283, 0.419084),
    ],
    1: [(0.5, 2, 0.43496, 1.02553, 0.137405), (0.5, 2.5, 0.80999, 1.10291, 0.488059)],
}


def coin(log_odds):
    return tx.FiniteExperiences(jax.nn.log_sigmoid(jnp.stack([-log_odds, log_odds])), [0, 1])


def binary_kl(q, p):
    return rel_entr(q, p) + rel_entr(1 - q, 1 - p)


class Margin(eqx.Module):
    walk: tx.GaussianWalk

    def __call__(self, policy):
        return tx.Goal([-1, 1])(tx.WalkExperiences(policy, self.walk))


class Outcomes(eqx.Module):
    """Every distribution is a policy, so the answers must be those of the information projection."""

    features: jax.Array

    def __call__(self, logits):
        return tx.FiniteExperiences(jax.nn.log_softmax(logits), self.features)


@pytest.mark.parametrize(("horizon", "dtype"), [(30, np.float32), (1, np.float64)], indirect=["dtype"])
@pytest.mark.long
def test_the_navigation_reference(horizon, dtype):
    for radius, centre, mean, scale, bits in NAVIGATION[horizon]:
        margin = Margin(tx.GaussianWalk.around([-2, centre], radius=radius, horizon=horizon))
        found = tx.nearest_policy(margin, tx.GaussianPolicy(), tx.TelicState(lower=0.1), per_step=True)
        assert found.converged and found.complexity.dtype == dtype
        assert tx.bits(float(found.complexity)) == pytest.approx(bits, abs=3e-6)
        np.testing.assert_allclose([found.policy.mean, found.policy.scale], [mean, scale], atol=5e-5)


@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
@pytest.mark.long
def test_random_problems_agree_with_the_information_projection(dtype):
    rng = np.random.default_rng(0)
    logits, features = rng.normal(size=(24, 12)) * 4, rng.normal(size=(24, 12, 3)) * [1, 1e-2, 1e3]
    centres = np.einsum("bn,bnk->bk", rng.dirichlet(np.ones(12), 24), features)
    widths = rng.choice([0, 0.1, np.inf], (2, 24, 3)) * [1, 1e-2, 1e3]

    def solve(logits, features, lower, upper):
        family, state = Outcomes(features), tx.TelicState(lower, upper)
        exact = tx.project(family(logits), state)
        return exact.distance, exact.experiences.probs, tx.nearest_policy(family, logits, state)

    distance, probs, found = jax.jit(jax.vmap(solve))(
        logits, features, centres - widths[0], centres + widths[1]
    )
    assert found.converged.all()
    np.testing.assert_allclose(found.complexity, distance, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(jax.nn.softmax(found.policy), probs, atol=1e-3)


@pytest.mark.long
def test_derivatives_of_the_nearest_policy_and_failed_lanes_in_float32():
    def summary(log_odds, lower):
        found = tx.nearest_policy(coin, log_odds, tx.TelicState(lower))
        values = jnp.stack([found.complexity, found.policy])
        return values, (values, found.status)

    with jax.enable_x64(False):
        starts, lower = logit(np.array([0.1, 1e-20, 0.7, 0.1, 0.1])), np.array([0.6, 0.6, 0.6, 1.5, np.nan])
        both = jax.jit(jax.vmap(jax.jacrev(summary, (0, 1), has_aux=True)))
        (by_start, by_bound), (values, status) = jax.device_get(both(starts, lower))
    assert status.tolist() == [0, 0, 0, tx.Status.INFEASIBLE, tx.Status.INVALID_INPUT]
    np.testing.assert_allclose(values[:4, 0], [*binary_kl(0.6, expit(starts[:2])), 0, np.inf], rtol=1e-5)
    np.testing.assert_allclose(by_start[:4], [[-0.5, 0], [-0.6, 0], [0, 1], [0, 0]], atol=1e-4)
    slopes = [[logit(0.6) - start, 1 / 0.24] for start in starts[:2]]
    np.testing.assert_allclose(by_bound[:4], [*slopes, [0, 0], [0, 0]], rtol=1e-4, atol=1e-5)
    assert np.isnan(values[4]).all() and np.isnan(by_start[4]).all()


@pytest.mark.long
def test_a_state_that_no_policy_reaches_is_infeasible_though_its_telic_distance_is_finite():
    def pulls(logits):
        return tx.BanditExperiences(jax.nn.softmax(logits), tx.Bandit([0.8, 0.3]))

    curve = tx.granularity_complexity_curve(pulls, jnp.zeros(2), lambda e: tx.TelicState(1 - e), [0.3, 0.1])
    assert curve.status.tolist() == [tx.Status.CONVERGED, tx.Status.INFEASIBLE]
    np.testing.assert_allclose(curve.complexity, [binary_kl(0.8, 0.5), np.inf])
    np.testing.assert_allclose(curve.shortfall, [0, binary_kl(0.9, 0.8)], atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
def test_the_best_policy_is_a_tilt_and_its_curve_is_concave(dtype):
    rng = np.random.default_rng(1)
    logits, family = rng.normal(size=12), Outcomes(jnp.asarray(rng.normal(size=(12, 1))))
    prior, rewards = jax.nn.softmax(logits), np.asarray(family.features[:, 0], float)
    tilts = np.array([np.exp(logits + t * rewards) for t in (0, 0.1, 0.5, 1, 3, 6)])
    tilts /= tilts.sum(1, keepdims=True)
    deltas = np.append([0, *rel_entr(tilts[1:], np.asarray(prior, float)).sum(1)], np.inf)
    curve = tx.goal_complexity_curve(family, logits, tx.Goal(), deltas)
    assert curve.converged.all() and np.all(np.asarray(curve.complexity) <= deltas + (deltas == 0) * 1e-7)
    expected = np.append(tilts @ rewards, rewards.max())
    np.testing.assert_allclose(curve.value, expected, atol=1e-4)
    assert np.all(np.diff(np.diff(curve.value[:-1]) / np.diff(deltas[:-1])) < 0)


BANDIT = tx.Bandit([0.8, 0.3])


def pulls(logits):
    return tx.BanditExperiences(jax.nn.softmax(logits), BANDIT)


@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
@pytest.mark.long
def test_a_rebound_global_and_an_arm_that_softmax_rounds_to_zero(dtype, monkeypatch):
    for wins, share in (([0.8, 0.3], 0.8), ([0.3, 0.95], 0.25 / 0.65)):
        monkeypatch.setitem(globals(), "BANDIT", tx.Bandit(wins))
        found = tx.nearest_policy(pulls, jnp.zeros(2), tx.TelicState(0.7))
        assert found.converged and found.complexity == pytest.approx(binary_kl(share, 0.5), rel=1e-4)
    for gap in (20, 50, 100, 1000):
        found = tx.nearest_policy(pulls, jnp.array([gap, 0.0]), tx.TelicState(0.7))
        expected = binary_kl(share, 0.5) - np.log(2) + (1 - share) * gap
        assert found.converged and found.complexity == pytest.approx(expected, rel=1e-5)
    unsolved = tx.nearest_policy(pulls, jnp.zeros(2), tx.TelicState(0.7), max_steps=1)
    assert np.isnan(unsolved.complexity) and "STEP_LIMIT" in str(unsolved) and "=" not in str(unsolved)


def central_difference(function, x, direction, step=1e-4):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


@pytest.mark.long
def test_derivatives_of_a_large_table_match_finite_differences():
    rng = np.random.default_rng(2)
    logits, features = rng.normal(size=60), jnp.asarray(rng.normal(size=(60, 2)))

    @jax.jit
    def value_and_gradient(numbers):
        def value(numbers):
            family = Outcomes(features * numbers[0])
            state = tx.TelicState(jnp.array([numbers[1], -0.9]), [np.inf, -0.9])
            best = tx.best_policy(family, logits * numbers[2], state, delta=numbers[3])
            return best.value + best.moments[0] + jax.nn.softmax(best.policy)[0]

        return jax.value_and_grad(value)(numbers)

    for delta, moved in ((0.2, np.eye(4)), (0.0, np.eye(4)[:3])):
        numbers = np.array([1.0, 1.2, 1.0, delta])
        expected = [central_difference(lambda n: value_and_gradient(n)[0], numbers, unit) for unit in moved]
        np.testing.assert_allclose(value_and_gradient(numbers)[1][: len(moved)], expected, rtol=2e-3)


@pytest.mark.long
def test_the_second_derivative_in_the_budget():
    def value(delta):
        return tx.best_policy(coin, logit(0.1), tx.Goal(), delta=delta).value

    slope, curvature = jax.jit(lambda d: jax.jvp(jax.grad(value), (d,), (1.0,)))(binary_kl(0.4, 0.1))
    price = logit(0.4) - logit(0.1)
    np.testing.assert_allclose([slope, curvature], [1 / price, -1 / (0.24 * price**3)], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: tx.best_policy(coin, 0.0, tx.Goal(), delta=-1), "delta"),
        (lambda: tx.best_policy(coin, lambda x: x, tx.Goal(), delta=1), "closes over"),
        (lambda: tx.best_policy(jnp.exp, 0.0, tx.Goal(), delta=1), "must return experiences"),
        (lambda: tx.best_policy(lambda x: None, 0.0, tx.Goal(), delta=1), "must return experiences"),
        (lambda: tx.best_policy(lambda x: (coin(x), x), 0.0, tx.Goal(), delta=1), "not tuple"),
        (
            lambda: tx.best_policy(pulls, np.zeros(3), tx.Goal(), delta=1),
            r"shape \[3\], failed: choice_probs",
        ),
        (
            lambda: tx.best_policy(lambda x: coin(x @ np.ones(2)), np.zeros(3), tx.Goal(), delta=1),
            r"shape \[3\], failed",
        ),
        (lambda: tx.best_policy(lambda x: coin(np.exp(x)), 0.0, tx.Goal(), delta=1), "jax.numpy in place"),
        (lambda: tx.best_policy(0.0, coin, tx.Goal(), delta=1), "must be a function of a policy"),
        (lambda: tx.place_waypoints(coin, 0.0, tx.Goal(), 1), "must be a TelicState"),
        (lambda: tx.best_policy(coin, np.nan, tx.Goal(), delta=1), "policy"),
        (lambda: tx.best_policy(coin, 0.0, tx.Goal([1, 1]), delta=1), "features"),
        (lambda: tx.nearest_policy(coin, 0.0, tx.TelicState(0.7), initial=np.zeros(2)), "initial"),
        (lambda: tx.goal_complexity_curve(coin, 0.0, tx.Goal(), [0.1, -0.1]), "deltas"),
    ],
)
def test_bad_input_is_named(call, named):
    with pytest.raises((ValueError, TypeError), match=named):
        call()
