import numpy as np
import pytest

import telicjax as tx
from tests.relevance.oracles import dense_information, dense_lagrangian, dense_visits, family, random_arrays

ENDS = np.eye(3, 5, dtype=bool)


def test_any_policy_is_measured_as_the_dense_definitions_say():
    tasks = family(*random_arrays(0), terminal=ENDS)
    probs = np.random.default_rng(1).dirichlet(np.ones(3), (3, 5))
    policy = tx.TabularPolicy.from_probs(probs)
    visits, found = dense_visits(probs, tasks), tx.policy_information(policy, tasks, weighting="visits")
    np.testing.assert_allclose(tx.policy_visits(policy, tasks), visits, atol=1e-12)
    expected = dense_information(probs, tasks, "visits")
    np.testing.assert_allclose([found.state_information, found.goal_information], expected)
    np.testing.assert_allclose([found.by_goal @ visits.sum(1), found.by_state @ visits.sum(0)], expected)
    total = tx.lagrangian(policy, tasks, beta=0.7, alpha=0.3, weighting="visits")
    assert total == pytest.approx(dense_lagrangian(probs, tasks, 0.7, 0.3, "visits"))
