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
