import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx
from telicjax.bottleneck.solver.moves import Moves, Table
from tests.bottleneck.oracles import all_partitions, goal_relevance, goal_update

KEY = jax.random.key(0)
SIX_ROOMS_BITS = [0.1293, 0.21154, 0.27446, 0.3127, 0.34713, 0.36162, 0.37566, 0.38539, 0.39347]
float32 = pytest.mark.parametrize("dtype", [np.float32], indirect=True)


def random_problem(seed):
    """Seven goals that are correlated with five states, some pairs of which never occur."""
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.ones(35)).reshape(7, 5) * (np.arange(7)[:, None] != np.arange(5)[None])
    weights /= weights.sum()
    probs = rng.dirichlet(np.full(4, 0.5), (7, 5))
    environment = tx.GridWorld.from_text(".....").environment
    tasks = tx.TaskFamily(environment, np.zeros((7, 5, 4)), weights=weights, discount=0.5)
    return tx.TabularPolicy.from_probs(probs), tasks, weights[..., None] * probs


@float32
@pytest.mark.long
def test_six_rooms_reach_the_best_known_scores_and_their_natural_clusters_are_the_rooms(dtype):
    world = tx.GridWorld.rooms(2, 3)
    tasks = tx.TaskFamily.navigation(world.environment)
    policy = tx.relevant_information(tasks, beta=np.inf).policy
    inside = np.all(np.asarray(world.cells) % 6 > 0, axis=1)
    rooms = (np.asarray(world.cells) // 6 @ [3, 1])[inside]
    for seed in range(3):
        curve = tx.efficiency_curve(policy, tasks, key=jax.random.key(seed))
        shares = tx.bits(np.asarray(curve.relevance)) / SIX_ROOMS_BITS
        assert curve.converged.all()
        assert shares.min() > 0.997 and shares[4] > 0.999
        assert curve.natural == 6 and "natural = 6" in str(curve)
        labels = np.asarray(curve.labels[4])[inside]
        np.testing.assert_array_equal(labels[:, None] == labels, rooms[:, None] == rooms)
        assert np.all(curve.relevance < curve.complexity) and np.all(curve.efficiency <= 1)


@float32
@pytest.mark.long
def test_nine_rooms_reach_the_best_known_synergy(dtype):
    tasks = tx.TaskFamily.navigation(tx.GridWorld.rooms(3, 3).environment)
    policy = tx.relevant_information(tasks, beta=np.inf).policy
    curve = tx.efficiency_curve(policy, tasks, [4, 9], key=KEY, synergy=True, restarts=48)
    assert np.all(tx.bits(np.asarray(curve.relevance)) > 0.997 * np.array([1.371, 1.48171]))


def test_hard_clusters_are_the_best_of_all_partitions_and_have_their_gradient():
    def relevance(policy, tasks):
        clusters = tx.cluster_goals(policy, tasks, 3, key=KEY)
        return clusters.relevance, clusters

    solve = jax.jit(jax.grad(relevance, has_aux=True))
    for seed in range(10):
        policy, tasks, joint = random_problem(seed)
        gradient, clusters = solve(policy, tasks)
        assert clusters.converged
        best = goal_relevance(joint, all_partitions(7, 3), False).max()
        np.testing.assert_allclose(clusters.relevance, best, atol=1e-9)
    step = 1e-6 * np.random.default_rng(0).normal(size=joint.shape)
    moved = solve(tx.TabularPolicy(policy.logits + step), tasks)[1]
    np.testing.assert_allclose(np.sum(gradient.logits * step), moved.relevance - best, rtol=1e-4)

    alike = solve(tx.TabularPolicy.uniform(7, 5, 4), tasks)[1]
    assert alike.converged and abs(alike.relevance) < 1e-12
    invalid = solve(jax.tree.map(lambda logits: logits.at[0, 0, 0].set(np.nan), policy), tasks)[1]
    assert invalid.status == tx.Status.INVALID_INPUT and np.isnan(invalid.relevance)


@pytest.mark.parametrize("synergy", [False, True])
def test_exact_gains_are_changes_in_relevance_and_their_bounds_hold(synergy):
    @jax.jit
    def regrets(joint, labels):
        moves = Moves.of(Table.of(joint), synergy, 3, 3)
        sums = moves.sums(labels)
        gains = jax.vmap(moves.exact_gains, (0, 0, None))(jnp.arange(7), labels, sums)
        own = jnp.take_along_axis(gains, labels[:, None], 1)
        return (gains - own) / moves.scale, moves.regret_bounds(labels, sums) / moves.scale

    for seed in range(20):
        joint, labels = random_problem(seed)[2], np.random.default_rng(seed).integers(3, size=7)
        gains, bounds = regrets(joint, labels)
        moved = np.where(np.eye(7, dtype=bool)[:, None], np.arange(3)[None, :, None], labels)
        before, after = (goal_relevance(joint, np.eye(3)[choice], synergy) for choice in (labels, moved))
        np.testing.assert_allclose(gains, after - before, atol=1e-12)
        assert np.all(bounds >= np.where(np.eye(3)[labels], -np.inf, gains).max(1) - 1e-12)


@pytest.mark.long
def test_soft_synergy_clusters_are_self_consistent_and_have_a_derivative_in_beta():
    @jax.jit
    def solve(policy, tasks, beta):
        def read(beta):
            clusters = tx.cluster_goals(policy, tasks, 3, key=KEY, synergy=True, beta=beta)
            return clusters.relevance, clusters

        return jax.jvp(read, (beta,), (1.0,), has_aux=True)

    for seed in range(5):
        policy, tasks, joint = random_problem(seed)
        relevance, slope, clusters = solve(policy, tasks, 12.0)
        used = np.asarray(clusters.encoder)[:, clusters.encoder.any(0)]
        assert clusters.converged and clusters.complexity > 0.01
        np.testing.assert_allclose(goal_update(joint + 1e-30, used, 12.0, synergy=True), used, atol=1e-6)
        np.testing.assert_allclose(relevance, goal_relevance(joint, used, True), atol=1e-12)
        above, below = (solve(policy, tasks, 12.0 + step)[0] for step in (1e-3, -1e-3))
        np.testing.assert_allclose(slope, (above - below) / 2e-3, rtol=1e-3, atol=1e-7)


@float32
def test_clusters_of_a_disconnected_map_span_its_regions_for_every_key(dtype):
    tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...#..\n...#..").environment)
    policy = tx.relevant_information(tasks, beta=np.inf).policy
    found = jax.vmap(lambda key: tx.cluster_goals(policy, tasks, 2, key=key))(jax.random.split(KEY, 20))
    joint = np.asarray(tasks.weights[..., None] * policy.probs, float)
    assert found.converged.all()
    np.testing.assert_allclose(
        found.relevance, goal_relevance(joint, all_partitions(10, 2), False).max(), rtol=1e-4
    )


def test_bad_requests_are_named():
    policy, tasks, _ = random_problem(0)
    for size in (0, 8, 2.5):
        with pytest.raises(ValueError, match="n_clusters"):
            tx.cluster_goals(policy, tasks, size, key=KEY)
    with pytest.raises(ValueError, match="sizes"):
        tx.efficiency_curve(policy, tasks, [], key=KEY)
    with pytest.raises(ValueError, match="policy must have shape"):
        tx.cluster_goals(tx.TabularPolicy.uniform(5, 4), tasks, 2, key=KEY)
    with pytest.raises(ValueError, match="beta"):
        tx.cluster_goals(policy, tasks, 2, key=KEY, beta=-1)
