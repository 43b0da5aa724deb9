import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr

import telicjax as tx
from tests.bottleneck.oracles import all_partitions, best_lagrangian, information

KEY = jax.random.key(0)
REFERENCE = np.array([[0.2, 0.05], [0.15, 0.1], [0.1, 0.15], [0.05, 0.2]])


def padded(table):
    """Every table gets one shape, and so one compilation, from rows and columns of zeros."""
    return np.pad(table, [(0, 8 - len(table)), (0, 4 - len(table[0]))])


def random_table(seed, concentration=0.5):
    return np.random.default_rng(seed).dirichlet(np.full(32, concentration)).reshape(8, 4)


def solve(table, beta, **options):
    result = tx.information_bottleneck(table, beta=beta, key=KEY, **options)
    assert result.converged
    return np.array([result.complexity, result.relevance])


def atol(dtype):
    return 1e-6 if dtype is np.float64 else 1e-4


def test_reference_is_not_the_trivial_solution_and_zero_rows_and_columns_change_nothing(dtype):
    found = tx.bits(solve(padded(REFERENCE), 10))
    np.testing.assert_allclose(found, [0.611403, 0.093725], atol=atol(dtype))


def test_integer_counts_are_normalized_and_left_untouched(dtype):
    counts = np.rint(padded(REFERENCE) * 20).astype(int)
    before = counts.copy()
    result = tx.information_bottleneck(counts, beta=10.0, key=KEY)
    np.testing.assert_allclose(tx.bits(result.complexity), 0.611403, atol=atol(dtype))
    np.testing.assert_allclose(result.encoder.sum(1), 1, rtol=1e-6)
    np.testing.assert_array_equal(counts, before)
    assert result.encoder.dtype == dtype
    assert np.count_nonzero(result.encoder.sum(0)) == 2


@pytest.mark.parametrize("beta", [0, 1e-6, 1, 1e5, np.inf])
def test_extreme_betas_give_the_limits(dtype, beta):
    table = random_table(0)
    limits = [entr(table.sum(1)).sum(), information(table)] if beta > 1 else [0, 0]
    np.testing.assert_allclose(solve(table, beta), limits, atol=atol(dtype))


@pytest.mark.parametrize("beta", [1e3, np.inf])
def test_items_that_predict_alike_share_a_cluster(dtype, beta):
    profiles = np.array([[7, 2, 1, 0], [1, 1, 3, 5], [0, 9, 0, 1]])
    kinds, sizes = np.array([0, 0, 0, 1, 1, 2, 2, 2]), np.array([1, 3, 7, 2, 2, 11, 1, 5])
    table = profiles[kinds] * sizes[:, None] / 320
    limits = [entr(np.bincount(kinds, sizes) / 32).sum(), information(table)]
    np.testing.assert_allclose(solve(table, beta), limits, atol=atol(dtype))
    np.testing.assert_allclose(solve(np.outer(sizes, profiles[0]), beta), 0, atol=atol(dtype))


def test_a_cluster_that_appears_by_a_jump_beside_zeros(dtype):
    table = padded(np.array([[1, 0, 1], [0, 0, 1], [0, 1, 1]]))
    np.testing.assert_allclose(tx.bits(solve(table, 2.5)), [0.8, 0.4], atol=atol(dtype))


@pytest.mark.parametrize("seed", range(3))
def test_no_worse_than_the_plain_iteration_from_many_starts(dtype, seed):
    table = random_table(seed, 1.0)
    for beta in (4, 7, 20):
        assert solve(table, beta) @ [1, -beta] <= best_lagrangian(table, beta, 4) + atol(dtype)


@pytest.mark.parametrize("seed", range(10))
def test_relabelling_changes_nothing_and_processing_loses_information(dtype, seed):
    table, rng = random_table(seed), np.random.default_rng(seed)
    beta = rng.uniform(2, 20)
    complexity, relevance = found = solve(table, beta)
    shuffled = table[rng.permutation(8)][:, rng.permutation(4)]
    np.testing.assert_allclose(solve(shuffled, beta), found, atol=20 * atol(dtype))
    assert -1e-6 <= relevance <= min(complexity, information(table)) + 1e-6
    assert complexity <= entr(table.sum(1)).sum() + 1e-6
    noisier = table @ rng.dirichlet(np.ones(4), 4)
    assert solve(noisier, beta) @ [1, -beta] >= found @ [1, -beta] - atol(dtype)


def test_the_step_limit_is_not_convergence(dtype):
    result = tx.information_bottleneck(padded(REFERENCE), beta=10, key=KEY, max_steps=1)
    assert result.status == tx.Status.STEP_LIMIT


@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
def test_a_curve_is_monotone_and_concave_and_agrees_with_single_points(dtype):
    betas = np.random.default_rng(0).permutation([0, *np.geomspace(1, 300, 38), np.inf])
    order = np.argsort(betas)
    for seed in range(5):
        curve = tx.bottleneck_curve(random_table(seed), betas, key=KEY)
        points = np.array([curve.complexity, curve.relevance], float).T
        assert curve.converged.all()
        assert np.diff(points[order], axis=0).min() > -1e-5
        for beta, point in zip(betas[order[1:-1]], points[order[1:-1]], strict=True):
            assert np.max((points - point) @ [-1 / beta, 1]) < 1e-5
        for index in order[::6]:
            np.testing.assert_allclose(points[index], solve(random_table(seed), betas[index]), atol=2e-3)


def test_few_hard_clusters_are_the_best_of_all_partitions():
    partitions = all_partitions(8, 3)
    for seed in range(20):
        table = random_table(seed, 0.2)
        best = information(np.einsum("pxt,xy->pty", partitions, table)).max()
        np.testing.assert_allclose(solve(table, np.inf, n_clusters=3)[1], best, atol=1e-9)


def test_one_cluster_holds_nothing_and_spare_ones_stay_empty():
    np.testing.assert_allclose(solve(REFERENCE, 10, n_clusters=1), 0, atol=1e-12)
    result = tx.information_bottleneck(REFERENCE, beta=10, key=KEY, n_clusters=7)
    assert result.encoder.shape == (4, 7)
    np.testing.assert_allclose(tx.bits(result.relevance), 0.093725, atol=1e-6)


@pytest.mark.long
def test_batched_derivatives_of_two_orders_match_differences_and_bad_lanes_stay_apart():
    table = random_table(1)
    table[7], table[0, 0] = 0, 0
    direction = table * np.random.default_rng(0).normal(size=table.shape)

    def read(point, max_steps):
        result = tx.information_bottleneck(
            table + point[0] * direction, beta=point[1], key=KEY, max_steps=max_steps
        )
        value = result.relevance + 0.3 * result.complexity + result.encoder[:, 0].mean()
        return value, (value, result.status)

    def with_gradient(point, max_steps):
        gradient, (value, status) = jax.grad(read, has_aux=True)(point, max_steps)
        return gradient, (gradient, value, status)

    step = 1e-4
    points = np.array([0, 5.0]) + step * np.array(
        [[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1], [0, 0], [0, -1e9]]
    )
    limits = jnp.array([5000] * 5 + [1, 5000])
    hessian, (gradient, value, status) = jax.jit(jax.vmap(jax.jacfwd(with_gradient, has_aux=True)))(
        points, limits
    )
    assert status.tolist() == [0] * 5 + [tx.Status.STEP_LIMIT, tx.Status.INVALID_INPUT]
    assert np.isnan(gradient[5]).all() and np.isnan(value[6])
    np.testing.assert_allclose(gradient[0], (value[1:3] - value[3:5]) / (2 * step), rtol=1e-3)
    np.testing.assert_allclose(hessian[0], (gradient[1:3] - gradient[3:5]) / (2 * step), rtol=5e-3)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"joint": [[0.5, -0.1], [0.3, 0.3]]}, "joint"),
        ({"joint": [[np.nan, 1], [1, 1]]}, "joint"),
        ({"joint": np.zeros((2, 2))}, "joint"),
        ({"joint": [0.5, 0.5]}, "joint"),
        ({"beta": -1.0}, "beta"),
        ({"beta": np.nan}, "beta"),
        ({"beta": [1, 2]}, "beta"),
        ({"n_clusters": 0}, "n_clusters"),
        ({"key": 0}, "key"),
        ({"joint": np.ones((10**6, 2))}, "use at most .* clusters"),
    ],
)
def test_bad_input_is_named(change, named):
    with pytest.raises(ValueError, match=named):
        tx.information_bottleneck(**{"joint": REFERENCE, "beta": 1.0, "key": KEY} | change)


@pytest.mark.long
def test_a_wide_encoder_does_as_well_as_a_narrow_one_on_repeated_rows():
    rng = np.random.default_rng(0)
    joint, betas = rng.dirichlet(np.full(12, 0.3), 40), np.array([1.5, 2.0, 3.0, 30.0])
    narrow = tx.bottleneck_curve(joint, betas, key=KEY)
    wide = jax.vmap(lambda beta: tx.information_bottleneck(np.tile(joint, (4, 1)), beta=beta, key=KEY))(betas)
    assert wide.converged.all()
    np.testing.assert_allclose(
        *(result.complexity - betas * result.relevance for result in (wide, narrow)), atol=1e-4
    )


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
def test_few_clusters_of_unrelated_rows_depend_little_on_the_key_and_never_cycle(dtype):
    joint = np.random.default_rng(3).dirichlet(np.full(24, 0.5), 120)
    for beta in (10, np.inf):
        found = [
            tx.information_bottleneck(joint, beta=beta, n_clusters=4, key=key)
            for key in jax.random.split(KEY, 10)
        ]
        scores = np.array([result.relevance - result.complexity / beta for result in found])
        assert all(result.converged and result.steps < 5000 for result in found)
        assert np.median(scores) > 0.99 * scores.max()
