import jax
import numpy as np
import pytest

import telicjax as tx
from tests.bottleneck.oracles import information

KEY = jax.random.key(0)
PARALLEL = {"inputs": {"T1": ["A"], "T2": ["A"], "B": ["A"]}, "outputs": {"B": ["T1", "T2"]}}


def test_the_parallel_bottleneck_finds_two_independent_bits_and_has_their_derivatives():
    @jax.jit
    def solve(point):
        def read(point):
            channels = [np.eye(2) + flip * (1 - 2 * np.eye(2)) for flip in (point[0], 0.2)]
            joint = jax.numpy.kron(*channels)
            result = tx.multivariate_bottleneck(joint, "AB", **PARALLEL, n_clusters=2, beta=point[1], key=KEY)
            return result.relevance, result

        return jax.grad(read, has_aux=True)(point)

    def one_bit(flip, beta):
        """The best binary symmetric encoder for a bit seen through a binary symmetric channel."""
        error = 0.1
        for _ in range(500):
            both = error * (1 - flip) + flip * (1 - error)
            error = 1 / (1 + ((1 - both) / both) ** (beta * (1 - 2 * flip)))
        return np.array([information(np.array([[1 - p, p], [p, 1 - p]]) / 2) for p in (error, both)])

    def expected(point):
        return one_bit(*point) + one_bit(0.2, point[1])

    for point in np.array([[0.1, 0.5], [0.1, 2.0], [0.1, 4.0], [0.15, 9.0]]):
        gradient, result = solve(point)
        assert result.converged
        np.testing.assert_allclose([result.complexity, result.relevance], expected(point), atol=1e-6)
        differences = [
            (expected(point + step) - expected(point - step))[1] / 2e-6 for step in 1e-6 * np.eye(2)
        ]
        np.testing.assert_allclose(gradient, differences, atol=1e-5)
    bits = {tuple(np.argmax(e, 1) != np.argmax(e[0])) for e in map(np.asarray, result.encoders.values())}
    assert bits == {(False, False, True, True), (False, True, False, True)}


@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
def test_the_symmetric_bottleneck_finds_the_blocks_of_rows_and_columns(dtype):
    blocks = np.array([[8, 1], [1, 8], [4, 4]])
    rows, columns = np.array([0, 1, 2, 0, 1, 2, 2]), np.array([0, 0, 1, 1, 0])
    joint = blocks[rows][:, columns]
    for beta in (200, np.inf):
        result = tx.multivariate_bottleneck(
            joint,
            ["word", "topic"],
            inputs={"W": "word", "T": "topic"},
            outputs={"T": "W"},
            n_clusters={"W": 3, "T": 2},
            beta=beta,
            key=KEY,
        )
        assert result.converged
        assert result.encoders["W"].shape == (7, 3)
        np.testing.assert_allclose(result.relevance, information(joint / joint.sum()), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variables": "AA"}, "different names"),
        ({"inputs": {"B": ["A"]}, "outputs": {"B": ["A"]}}, "at least one bottleneck"),
        ({"inputs": {"T1": ["A"], "T2": ["T1"]}}, "parents of 'T2'"),
        ({"outputs": {"C": ["T1"]}}, "outputs names 'C'"),
        ({"outputs": {"B": ["T1"], "T1": ["B"]}}, "cycle"),
        ({"outputs": {}}, "outputs must"),
        ({"n_clusters": {"T1": 2}}, "n_clusters"),
        ({"joint": -np.ones((2, 2))}, "joint"),
    ],
)
def test_bad_networks_are_named(change, message):
    arguments = {"joint": np.ones((2, 2)), "variables": "AB", "n_clusters": 2, "beta": 1, "key": KEY}
    with pytest.raises(ValueError, match=message):
        tx.multivariate_bottleneck(**arguments | PARALLEL | change)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
def test_kinds_of_rows_get_one_code_each_when_there_are_just_enough(dtype):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        joint = rng.dirichlet(np.full(20, 0.2), 12)[rng.permutation(60) % 12] / 60
        found = tx.multivariate_bottleneck(
            joint, "AB", **PARALLEL, n_clusters={"T1": 3, "T2": 4}, beta=50, key=jax.random.key(seed)
        )
        assert found.converged
        np.testing.assert_allclose(
            [found.relevance, found.complexity], [information(joint), np.log(12)], 1e-3
        )


@pytest.mark.long
def test_three_bottlenecks_with_shared_and_joint_parents_are_stationary():
    joint, beta = np.random.default_rng(0).dirichlet(np.full(60, 0.3)).reshape(5, 4, 3), 8
    found = tx.multivariate_bottleneck(
        joint,
        "ABC",
        inputs={"T": ["B", "A"], "U": "A", "V": "A"},
        outputs={"C": ["V", "T"], "B": ["U", "V"]},
        n_clusters={"T": 3, "U": 2, "V": 2},
        beta=beta,
        key=KEY,
    )

    def informations(t, u, v):
        def of(table):
            return information(table.reshape(-1, table.shape[-1]))

        full = np.einsum("abc,bat,au,av->abctuv", joint, t, u, v)
        parts = [of(np.einsum(f"abctuv->{axes}", full)) for axes in ("abt", "au", "av", "vtc", "uvb")]
        return np.array([sum(parts[:3]), sum(parts[3:])])

    encoders = [np.asarray(found.encoders[name]) for name in "TUV"]
    assert found.converged and found.relevance > 0.1
    np.testing.assert_allclose([found.complexity, found.relevance], informations(*encoders), atol=1e-9)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        nudged = [each * np.exp(1e-3 * rng.normal(size=each.shape)) for each in encoders]
        change = informations(*(each / each.sum(-1, keepdims=True) for each in nudged)) - informations(
            *encoders
        )
        assert change @ [1, -beta] > -1e-10
