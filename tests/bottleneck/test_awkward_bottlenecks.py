import functools

import jax
import numpy as np
import pytest

import telicjax as tx
from tests.bottleneck.oracles import all_partitions, goal_relevance, information

partitions = functools.cache(all_partitions)


def awkward_joint(rng, shape):
    """Probabilities with, by turns, zeros, copies of a row, a rare row and a dominant one."""
    joint = rng.gamma(rng.choice([0.1, 0.5, 3]), size=shape) + 1e-30
    if rng.random() < 0.3:
        joint[1:] *= rng.random(joint[1:].shape) < 0.6
    if rng.random() < 0.3:
        joint[1] = 3 * joint[2]
    joint[3] *= rng.choice([1, 1, 1e-8, 100])
    return joint / joint.sum()


def scores(joint, encoders, synergy=False):
    """The complexity and relevance of `p(x, z, y)` under each encoder."""
    encoders = np.asarray(encoders, float)
    return information(joint.sum((1, 2))[:, None] * encoders), goal_relevance(joint, encoders, synergy)


def assert_beats_every_partition(result, joint, betas, dtype, synergy=False):
    complexity, relevance = scores(joint, result.encoder, synergy)
    np.testing.assert_allclose([result.complexity, result.relevance], [complexity, relevance], atol=1e-5)
    assert np.all(result.complexity >= 0) and np.all(result.relevance >= 0)
    hard = scores(joint, partitions(len(joint), 3)[: 3 ** (len(joint) - 1)], synergy)
    best = np.min(hard[0] - np.multiply.outer(betas, hard[1]), -1)
    assert np.all(complexity - betas * relevance <= best + (1 + betas) * 30 * np.finfo(dtype).eps + 1e-9)


@pytest.mark.awkward
def test_no_partition_beats_a_bottleneck_in_any_units(dtype, cases):
    solved = 0
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        joint, betas = awkward_joint(rng, (7, 4)), np.array([5, 10 ** rng.uniform(0, 4)])
        counts = joint * 10.0 ** rng.integers(-200, 200)
        result = tx.bottleneck_curve(counts, betas, n_clusters=3, key=jax.random.key(seed))
        if result.converged.all():
            solved += 1
            assert_beats_every_partition(result, joint[:, None], betas, dtype)
    print(f"{solved} of {cases} converged")
    assert solved >= 0.99 * cases


def goal_problem(joint):
    _, states, actions = joint.shape
    successors = np.zeros((states, actions, 1), int)
    environment = tx.Environment(successors, np.ones(successors.shape), np.eye(states)[0])
    tasks = tx.TaskFamily(environment, np.zeros(joint.shape), weights=joint.sum(2), discount=0.5)
    probs = joint + (joint.sum(2, keepdims=True) == 0)
    return tx.TabularPolicy.from_probs(probs / probs.sum(2, keepdims=True)), tasks


@pytest.mark.awkward
@pytest.mark.parametrize(("dtype", "synergy"), [(np.float32, False), (np.float64, True)], indirect=["dtype"])
def test_no_partition_beats_the_goal_clusters(dtype, synergy, cases):
    solved = 0
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        joint, beta = awkward_joint(rng, (6, 3, 3)), 10 ** rng.uniform(0, 3)
        cluster = functools.partial(
            tx.cluster_goals, *goal_problem(joint), 3, key=jax.random.key(seed), synergy=synergy
        )
        hard, soft = cluster(), cluster(beta=beta)
        if hard.converged and soft.converged:
            solved += 1
            best = scores(joint, partitions(6, 3), synergy)[1].max()
            assert scores(joint, hard.encoder, synergy)[1] >= best - 30 * np.finfo(dtype).eps, seed
            assert_beats_every_partition(soft, joint, beta, dtype, synergy)
    print(f"{solved} of {cases} converged")
    assert solved >= 0.99 * cases


@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
def test_the_natural_number_is_that_of_the_planted_groups_even_or_not(dtype):
    rng = np.random.default_rng(0)
    for groups in range(2, 11):
        for labels in np.arange(24) % groups, np.minimum(np.arange(24), groups - 1):
            joint = rng.dirichlet(np.ones(3), (groups, 5))[rng.permutation(labels)] / 120
            curve = tx.efficiency_curve(*goal_problem(joint), key=jax.random.key(groups))
            assert curve.natural == groups
            assert np.all(np.sum(curve.encoder.sum(1) > 0, 1) == np.minimum(curve.n_clusters, groups))
