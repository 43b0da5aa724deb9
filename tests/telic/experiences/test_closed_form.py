import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import telicjax as tx


def binary_kl(q, p):
    return special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p)


def test_gaussian_mass_and_its_gradient_are_right_far_out(dtype):
    intervals = [
        (10, 11),
        (-41, -40),
        (15, np.inf),
        (300, 301),
        (-1, 2),
        (-np.inf, 0),
        (12, 12 + 2**-10),
        (-6, 7),
    ]
    low, high = np.array(intervals).T
    near, far = np.where(low > 0, -low, high), np.where(low > 0, -high, low)
    expected = special.log_ndtr(near) + np.log(-np.expm1(special.log_ndtr(far) - special.log_ndtr(near)))
    at_low, at_high = (np.exp(stats.norm.logpdf(end) - expected) for end in (low, high))
    by_scale = np.nan_to_num(low) * at_low - np.nan_to_num(high) * at_high

    both = jax.vmap(jax.value_and_grad(tx.gaussian_log_mass, range(4)), (0, 0, None, None))
    value, gradient = jax.jit(both)(low, high, 0.0, 1.0)
    tolerance = 2e-5 if dtype is np.float32 else 1e-9
    assert value.dtype == dtype
    np.testing.assert_allclose(value, expected, rtol=tolerance, atol=tolerance)
    wanted = np.array([-at_low, at_high, at_low - at_high, by_scale])
    assert np.all(
        np.abs(np.array(gradient) - wanted) <= tolerance * (1 + np.abs(wanted).max(0, keepdims=True))
    )


def test_the_distance_to_a_region_forty_deviations_out(dtype):
    def distance(mean):
        experiences = tx.WalkExperiences(tx.GaussianPolicy(mean), tx.GaussianWalk([[80, np.inf]], 4))
        return tx.telic_distance(experiences, tx.TelicState(lower=0.5))

    value, gradient = jax.jit(jax.value_and_grad(distance))(0.0)
    assert float(value) == pytest.approx(-np.log(2) - special.log_ndtr(-40) / 2, rel=1e-5)
    assert float(gradient) == pytest.approx(-np.exp(stats.norm.logpdf(40) - special.log_ndtr(-40)), rel=1e-3)


@pytest.mark.parametrize("regions", [[[-1, 2], [1, 3], [-np.inf, 0]], [[0, 1], [1, 2], [0, 1]]])
def test_overlapping_and_touching_regions(regions):
    regions = np.array(regions, float)
    end = stats.norm(0.8, 1.4)
    moments, jacobian = walk_moments(regions)
    np.testing.assert_allclose(moments, np.diff(end.cdf(regions))[:, 0], rtol=1e-12)
    expected = np.eye(3)[:, :, None] * end.pdf(regions) * [-1, 1]
    np.testing.assert_allclose(jacobian, expected, atol=1e-12)


@jax.jit
def walk_moments(regions):
    def moments(regions):
        return tx.WalkExperiences(tx.GaussianPolicy(0.2, 0.7), tx.GaussianWalk(regions, 4)).moments

    return moments(regions), jax.jacfwd(moments)(regions)


def test_the_bandit_matches_its_closed_form_and_its_environment():
    bandit = tx.Bandit([0.8, 0.3], horizon=10)
    even, keen = (tx.BanditExperiences([p, 1 - p], bandit) for p in (0.5, 0.9))
    assert tx.telic_distance(even, tx.TelicState(7, 7)) == pytest.approx(10 * binary_kl(0.7, 0.55))
    assert keen.divergence(even) == pytest.approx(10 * binary_kl(0.9, 0.5))
    markov = tx.MarkovExperiences(tx.TabularPolicy.uniform(2, 2), bandit.environment, [[0], [1]], 10)
    assert markov.log_partition(jnp.array([0.7])) == pytest.approx(
        float(even.log_partition(jnp.array([0.7])))
    )
    all_wins = tx.project(even, tx.TelicState(10, 10)).experiences
    assert all_wins.choice_probs[0] == pytest.approx(0.8 / 1.1)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: tx.GaussianPolicy(0.0, -1.0), "scale"),
        (lambda: tx.GaussianPolicy(np.nan), "mean"),
        (lambda: tx.GaussianWalk([[1, 0]], 3), "regions"),
        (lambda: tx.Bandit([1.2, 0.1]), "win_probs"),
        (lambda: tx.BanditExperiences([0.5, 0.6], tx.Bandit([0.2, 0.1])), "choice_probs"),
    ],
)
def test_bad_input_is_named(call, named):
    with pytest.raises(ValueError, match=named):
        call()


def test_a_bandit_has_the_one_sided_derivative_in_a_probability_of_zero():
    def wins(win_probs):
        return tx.BanditExperiences([0.25, 0.75], tx.Bandit(win_probs, horizon=4)).moments[0]

    np.testing.assert_allclose(jax.grad(wins)(np.array([0.0, 1.0])), [1, 3])
