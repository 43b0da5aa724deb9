import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import telicjax as tx


def test_against_scipy(dtype):
    p, q = np.random.default_rng(0).dirichlet(np.ones(6), (2, 5))
    np.testing.assert_allclose(tx.entropy(p), stats.entropy(p, axis=1), rtol=1e-5)
    np.testing.assert_allclose(tx.kl(p, q), stats.entropy(p, q, axis=1), rtol=1e-5)
    independent = np.outer(p.sum(1), p.sum(0))
    assert tx.mutual_information(p) == pytest.approx(stats.entropy(p.ravel(), independent.ravel()), 1e-5)


def test_kl_from_a_distribution_that_misses_an_outcome_is_infinite(dtype):
    assert jax.jit(tx.kl)(jnp.array([0.6, 0.4, 0, 0]), jnp.array([0, 0.5, 0.5, 0])) == np.inf


@pytest.mark.parametrize("measure", [tx.entropy, lambda p: tx.kl(p, jnp.array([0.5, 0, 0.5]))])
def test_a_logit_of_minus_infinity_has_a_finite_gradient(dtype, measure):
    gradient = jax.jit(jax.grad(lambda logits: measure(jax.nn.softmax(logits))))
    slope = np.e / (1 + np.e) ** 2
    np.testing.assert_allclose(np.abs(gradient(jnp.array([0, -np.inf, 1]))), [slope, 0, slope], rtol=1e-5)


def test_counts_with_an_empty_row_and_column(dtype):
    counts = np.array([[3, 0, 1], [0, 0, 0], [1, 0, 5]])
    assert tx.mutual_information(counts) == pytest.approx(
        float(tx.mutual_information([[0.3, 0.1], [0.1, 0.5]])), 1e-5
    )
    assert np.isfinite(jax.grad(tx.mutual_information)(counts / 10)).all()


def test_data_processing():
    rng = np.random.default_rng(1)
    joints, channels = rng.dirichlet(np.ones(12), 100).reshape(100, 3, 4), rng.dirichlet(np.ones(4), (100, 4))
    information = jax.vmap(tx.mutual_information)
    assert np.all(information(joints @ channels) <= information(joints))


def test_bad_input_raises_when_concrete_and_is_nan_in_its_lane_when_traced():
    with pytest.raises(ValueError, match="in p do not sum to 1"):
        tx.entropy([0.5, 0.6])
    with pytest.raises(ValueError, match="joint"):
        tx.mutual_information([[1, -1]])
    np.testing.assert_allclose(jax.vmap(tx.entropy)(jnp.array([[0.5, 0.5], [0.5, 0.6]])), [np.log(2), np.nan])


def test_counts_of_any_size_give_the_information_of_their_shares(dtype):
    counts = np.array([[5, 1], [1, 5]])
    expected = np.log(2) - stats.entropy([5, 1])
    tables = [counts * 10**9, (counts.astype(object) * 10**30).tolist(), counts * 3e307, counts * 1e-310]
    for table in *tables, jnp.asarray(counts, dtype) * (np.finfo(dtype).max / 6):
        np.testing.assert_allclose(tx.mutual_information(table), expected, 1e-5)


def test_rounding_makes_nothing_negative_and_leaves_the_curvature(dtype):
    p, q = np.random.default_rng(0).dirichlet(np.ones(5), (2, 200))
    independent = p[:, :, None] * q[:, None]
    assert jax.vmap(tx.mutual_information)(independent).min() >= 0
    assert tx.kl(p, p * (1 + np.finfo(dtype).eps * np.arange(5))).min() >= 0

    change = np.outer([1, -1, 0, 0, 0], [1, -1, 0, 0, 0])
    curvature = jax.grad(jax.grad(lambda x, joint: tx.mutual_information(joint + x * change)))
    expected = np.sum(1 / independent[:, :2, :2], (1, 2))
    np.testing.assert_allclose(jax.jit(jax.vmap(curvature, (None, 0)))(0.0, independent), expected, 1e-3)
