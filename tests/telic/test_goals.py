import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import rel_entr

import telicjax as tx


def coin(p):
    return tx.FiniteExperiences(jnp.log(jnp.stack([1 - p, p])), [0, 1])


def test_a_goal_orders_policies_and_epsilon_equivalence_is_not_transitive():
    low, middle, high = (coin(jnp.asarray(p)) for p in (0.3, 0.38, 0.46))
    goal = tx.Goal()
    assert [int(goal.compare(a, b)) for a, b in ((low, high), (high, low), (low, low))] == [-1, 1, 0]
    assert goal.equivalent(low, middle, epsilon=0.1) and goal.equivalent(middle, high, epsilon=0.1)
    assert not goal.equivalent(low, high, epsilon=0.1)
    assert goal.compare(low, middle, epsilon=0.1) == 0


def test_a_goal_makes_its_value_the_one_feature(dtype):
    rng = np.random.default_rng(0)
    log_probs, features = np.log(rng.dirichlet(np.ones(20))), rng.normal(size=(20, 2)) * [1, 100] + [0, 1000]
    weights = np.array([2.0, -0.01])
    state = tx.TelicState(lower=-8.0)

    def mapped(weights):
        return tx.telic_distance(tx.Goal(weights)(tx.FiniteExperiences(log_probs, features)), state)

    def direct(weights):
        return tx.telic_distance(tx.FiniteExperiences(log_probs, features @ weights), state)

    ours, theirs = jax.jit(lambda w: [jax.value_and_grad(f)(w) for f in (mapped, direct)])(weights)
    assert theirs[0] > 0.1
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3 if dtype is np.float32 else 1e-8)


def test_a_kind_with_only_a_log_partition_has_a_value_and_a_state():
    class Normal(eqx.Module):
        mean: jax.Array

        def log_partition(self, multipliers):
            return multipliers[0] * self.mean + multipliers[0] ** 2 / 2

    normal = Normal(jnp.asarray(0.6))
    assert tx.Goal(2.0).value(normal) == pytest.approx(1.2)
    assert tx.Representation.bins(0.25).index(normal) == 2


def test_bins_sweep_over_epsilon(dtype):
    epsilons = np.array([0.05, 0.1, 0.3, 1.0, 0.01])

    def point(epsilon):
        bins, experiences = tx.Representation.bins(epsilon, max_states=20), coin(jnp.asarray(0.42))
        return bins.n_states, bins.index(experiences), tx.project(experiences, bins.best)

    counts, index, projection = jax.jit(jax.vmap(point))(epsilons)
    assert counts[:4].tolist() == [20, 10, 4, 1]
    assert index.tolist() == [8, 4, 2, 0, -1]
    target = np.maximum(1 - epsilons[:4], 0.42)
    expected = rel_entr(target, 0.42) + rel_entr(1 - target, 0.58)
    np.testing.assert_allclose(projection.distance[:4], expected, rtol=1e-4, atol=1e-12)
    assert projection.status[4] == tx.Status.INVALID_INPUT


def test_an_edge_belongs_to_the_better_bin(dtype):
    edges = np.arange(11) / 10
    assert tx.Representation.bins(0.1).index(edges).tolist() == [*range(10), 9]


def test_overlap_default_state_and_mask():
    states = [tx.TelicState([0, 0], [2, 2]), tx.TelicState([1, 1], [3, 3])]
    points = [[0.5, 0.5], [1.5, 1.5], [0.5, 2.5]]
    assert tx.Representation(states).index(points).tolist() == [0, 1, -1]
    assert tx.Representation(states, precedence=[1, 0]).index(points).tolist() == [0, 0, -1]
    masked = tx.Representation(states, mask=[True, False])
    assert masked.index([2.5, 2.5]) == -1
    assert masked.best.upper.tolist() == [2, 2] and len(masked.states) == 1


def test_the_state_of_episodes_and_of_a_running_history():
    wins = np.array([[1, 0, 1, 1], [0, 0, 0, 1]])[..., None]
    bins = tx.Representation.bins(1, low=0, high=5)
    assert bins.index_of_episodes(wins) == bins.index_of_episodes(wins.sum(1)) == 2
    assert bins.index_of_history(wins).tolist() == [[1, 1, 2, 3], [0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: tx.Representation.bins(0.0), "epsilon"),
        (lambda: tx.Representation.bins(1e-9), "epsilon"),
        (lambda: tx.Representation.bins(0.1, max_states=5), "max_states"),
        (lambda: jax.jit(tx.Representation.bins)(0.1), "max_states"),
        (lambda: tx.Representation.bins(0.1, low=2.0), "low"),
        (lambda: tx.Representation([]), "states"),
        (lambda: tx.Representation([tx.TelicState(0), tx.TelicState([0, 0])]), "states"),
        (lambda: tx.Goal([1, np.nan]), "weights"),
        (lambda: tx.Goal([1, 1]).value([1, 2, 3]), "experiences"),
        (lambda: tx.Goal().compare(0.1, 0.2, epsilon=-1), "epsilon"),
    ],
)
def test_bad_input_is_named(call, named):
    with pytest.raises(ValueError, match=named):
        call()
