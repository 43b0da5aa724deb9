import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.optimize import minimize
from scipy.special import log_softmax, rel_entr

import telicjax as tx

INF = np.inf
FACES = np.arange(1.0, 7)
FAIR = np.log(np.full(6, 1 / 6))


def close(dtype):
    return {"rel": 1e-6 if dtype is np.float64 else 1e-3}


def die(features, lower, upper, log_probs=FAIR, **options):
    return tx.project(tx.FiniteExperiences(log_probs, features), tx.TelicState(lower, upper), **options)


@pytest.mark.parametrize(
    ("features", "lower", "upper", "distance"),
    [
        (FACES, 4.5, 4.5, 0.17817837),
        (FACES, 6, 6, np.log(6)),
        (FACES, 3, INF, 0),
        (FACES + 1e4, 1e4 + 4.5, 1e4 + 4.5, 0.17817837),
        (np.c_[FACES, FACES**2], [4, -INF], [5, 17], 0.37812894),
        (np.c_[FACES * 1e-4, FACES**2 * 1e5], [4e-4, -INF], [5e-4, 17e5], 0.37812894),
        (np.c_[FACES, FACES], [4.5, 4.5], [4.5, 4.5], 0.17817837),
        (np.c_[FACES, FACES], [4.5, 4], [5, 5], 0.17817837),
        (np.c_[FACES, FACES * 0 + 0.1], [4.5, 0.1], [4.5, 0.1], 0.17817837),
        (np.c_[FACES, FACES * 0 + 3], [4.5, 2], [4.5, 4], 0.17817837),
    ],
)
def test_die(dtype, features, lower, upper, distance):
    result = die(features, lower, upper)
    assert result.converged
    assert result.distance.dtype == dtype
    assert result.distance == pytest.approx(distance, **close(dtype))
    assert result.experiences.probs.sum() == pytest.approx(1, abs=1e-6)
    np.testing.assert_allclose(result.experiences.moments, result.moments, rtol=1e-4)
    gradient = jax.grad(lambda log_probs: die(features, lower, upper, log_probs).distance)(jnp.asarray(FAIR))
    np.testing.assert_allclose(gradient, 1 / 6 - result.experiences.probs, atol=1e-5)


def test_multiplier(dtype):
    assert die(FACES, 4.5, 4.5).multipliers[0] == pytest.approx(0.371049, abs=2e-6)


@pytest.mark.parametrize(
    ("features", "lower", "upper"),
    [
        (FACES, 7, 7),
        (FACES, 6.001, INF),
        (np.c_[FACES, FACES], [4, -INF], [INF, 3]),
        (np.c_[FACES, FACES**2], [4, -INF], [5, 15.9]),
        (np.c_[FACES, FACES * 0], [4, 1], [5, 2]),
        (np.c_[FACES, FACES * 0], [5.5, 1e-9], [6, 2e-9]),
    ],
)
def test_infeasible(dtype, features, lower, upper):
    result = die(features, lower, upper)
    assert result.status == tx.Status.INFEASIBLE
    assert result.distance == INF


def test_a_prior_keeps_its_zeros(dtype):
    log_probs = jnp.log(jnp.array([0.25, 0, 0.25, 0.25, 0.25, 0]))
    result = die(FACES, 4.5, INF, log_probs)
    assert result.converged and result.experiences.probs[1] == result.experiences.probs[5] == 0
    assert np.isfinite(jax.grad(lambda q: die(FACES, 4.5, INF, q).distance)(log_probs)).all()
    assert die(FACES, 5.5, INF, log_probs).status == tx.Status.INFEASIBLE


@pytest.mark.parametrize("log_p", [np.log(1e-30), -500.0])
@pytest.mark.parametrize("target", [1e-3, 0.9, 1.0])
def test_rare_event(dtype, log_p, target):
    result = die(np.array([0.0, 1]), target, INF, np.array([0, log_p]))
    exact = target * (np.log(target) - log_p) + rel_entr(1 - target, 1)
    assert result.converged
    assert result.distance == pytest.approx(exact, **close(dtype))


def test_500_nearly_collinear_features(dtype):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1500, 1)) + 1e-2 * rng.normal(size=(1500, 500))
    log_probs = np.full(1500, -np.log(1500))
    tilted = log_softmax(features @ rng.normal(size=500) * 0.1)
    target = np.exp(tilted) @ features
    result = die(features, target, target, log_probs)
    assert result.converged
    assert result.distance == pytest.approx(np.exp(tilted) @ (tilted - log_probs), **close(dtype))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: tx.TelicState(2, 1), "lower is above upper"),
        (lambda: tx.TelicState(np.nan, 1), "lower"),
        (lambda: tx.FiniteExperiences(FAIR + 1, FACES), "log_probs"),
        (lambda: tx.FiniteExperiences(FAIR, FACES * np.nan), "features"),
        (lambda: tx.FiniteExperiences(FAIR, FACES[:5]), "features"),
        (lambda: die(FACES, [1, 2], [3, 4]), "state"),
        (lambda: die(FACES, 1, 2, on_failure="raise"), "on_failure"),
    ],
)
def test_concrete_bad_input_is_named(make, named):
    with pytest.raises(ValueError, match=named):
        make()


@pytest.mark.long
def test_bad_lanes_leave_the_others_alone(dtype):
    lower, upper = jnp.array([4.5, 7, 5, jnp.nan, 5.9]), jnp.array([4.5, 7, 4, 5, 6])
    limits = jnp.array([50, 50, 50, 50, 1])

    def lanes(logits, on_failure, count=5):
        experiences = tx.FiniteExperiences(jax.nn.log_softmax(logits), FACES)

        def lane(low, high, limit):
            return tx.telic_distance(
                experiences, tx.TelicState(low, high), max_steps=limit, on_failure=on_failure
            )

        return jax.vmap(lane)(lower[:count], upper[:count], limits[:count])

    status = jax.vmap(lambda low, high, limit: die(FACES, low, high, max_steps=limit).status)(
        lower, upper, limits
    )
    assert [tx.Status(int(s)).name for s in status] == [
        "CONVERGED",
        "INFEASIBLE",
        "INVALID_INPUT",
        "INVALID_INPUT",
        "STEP_LIMIT",
    ]
    np.testing.assert_allclose(
        lanes(jnp.zeros(6), "nan"), [0.17817837, INF, np.nan, np.nan, np.nan], rtol=1e-5
    )
    gradient = jax.jit(jax.grad(lambda *args: lanes(*args).sum()), static_argnums=(1, 2))
    alone = 1 / 6 - die(FACES, 4.5, 4.5).experiences.probs
    np.testing.assert_allclose(gradient(jnp.zeros(6), "nan", 2), alone, atol=1e-6)
    np.testing.assert_allclose(gradient(jnp.zeros(6), "zero", 5), alone, atol=1e-6)
    assert np.isnan(gradient(jnp.zeros(6), "nan", 5)).all()


@pytest.mark.long
def test_derivatives_match_finite_differences_to_second_order():
    rng = np.random.default_rng(1)

    @jax.jit
    def outputs(logits, features, lower):
        result = die(features, lower, lower + jnp.array([0, 1, 9]), jax.nn.log_softmax(logits))
        return result.distance, result.multipliers, result.moments, result.experiences.probs

    check_grads(
        outputs, (rng.normal(size=12), rng.normal(size=(12, 3)), np.array([0.3, 0.4, -4])), 2, eps=1e-5
    )


def test_the_hessian_in_the_bound_is_the_inverse_variance():
    probs = die(FACES, 4.5, 4.5).experiences.probs
    curvature = jax.jit(jax.hessian(lambda mean: die(FACES, mean, mean).distance))(4.5)
    assert curvature == pytest.approx(1 / (probs @ (FACES - 4.5) ** 2))


def random_problems(count):
    rng = np.random.default_rng(2)
    features = rng.normal(size=(30, 4))
    log_probs = log_softmax(rng.normal(size=(count, 30)), axis=1)
    inside = rng.dirichlet(np.full(30, 0.5), count)
    widths = rng.choice([0, 0.1, INF], size=(2, count, 4))
    return features, log_probs, inside, inside @ features - widths[0], inside @ features + widths[1]


def test_random_bounds_against_a_primal_solver_and_the_pythagorean_inequality(dtype):
    features, log_probs, inside, lower, upper = random_problems(200)
    result = jax.vmap(lambda q, low, high: die(features, low, high, q))(log_probs, lower, upper)
    assert result.converged.all()
    to_prior = rel_entr(inside, np.exp(log_probs)).sum(1)
    to_projection = rel_entr(inside, np.asarray(jax.vmap(lambda e: e.probs)(result.experiences), float)).sum(
        1
    )
    assert np.all(to_prior >= to_projection + result.distance - 1e-4)
    for i in range(5):
        low, high = np.maximum(lower[i], -99), np.minimum(upper[i], 99)
        primal = minimize(
            lambda p, i=i: p @ (np.log(p) - log_probs[i]),
            inside[i] / 2 + 1 / 60,
            jac=lambda p, i=i: np.log(p) - log_probs[i] + 1,
            bounds=[(1e-12, 1)] * 30,
            constraints=[
                {"type": "eq", "fun": lambda p: p.sum() - 1},
                {"type": "ineq", "fun": lambda p, a=low, b=high: np.r_[p @ features - a, b - p @ features]},
            ],
            options={"ftol": 1e-14, "maxiter": 500},
        )
        assert result.distance[i] == pytest.approx(primal.fun, abs=1e-9, **close(dtype))


@pytest.mark.long
def test_relabelling_scaling_and_duplicating_change_nothing(dtype):
    features, log_probs, _, lower, upper = random_problems(200)
    plain = jax.vmap(lambda q, low, high: die(features, low, high, q))(log_probs, lower, upper)
    order, columns, scales = (
        np.random.default_rng(3).permutation(30),
        [2, 0, 1, 3, 0],
        np.array([1e-3, 5, 1e4, 1, 3]),
    )
    changed = jax.vmap(lambda q, low, high: die(features[order][:, columns] * scales, low, high, q))(
        log_probs[:, order], lower[:, columns] * scales, upper[:, columns] * scales
    )
    assert changed.converged.all()
    np.testing.assert_allclose(changed.distance, plain.distance, rtol=close(dtype)["rel"], atol=1e-6)


def test_a_users_own_kind_compiles_once(caplog):
    class Gaussian(eqx.Module):
        mean: jax.Array

        def log_partition(self, multipliers):
            return multipliers @ self.mean + multipliers @ multipliers / 2

    for target in np.linspace(3, 4, 13):
        with jax.log_compiles():
            result = tx.project(Gaussian(jnp.ones(1)), tx.TelicState(float(target)))
        assert result.distance == pytest.approx((target - 1) ** 2 / 2)
    assert caplog.text.count("Compiling jit(project_in_stages)") == 1
    assert result.experiences.divergence(Gaussian(jnp.ones(1))) == pytest.approx(4.5)


def test_a_state_contains_its_projection_and_not_the_prior():
    state, result = tx.TelicState(4.5, 5), die(FACES, 4.5, 5)
    assert state.contains(result.moments, 1e-9) and not state.contains(jnp.array([3.5]), 0.9)
