import collections

import jax
import numpy as np
import pytest

import telicjax as tx
from telicjax.transfer.centrality import betweenness

KEY = jax.random.key(0)


def test_options_go_to_their_subgoals_by_shortest_paths_and_only_where_they_can():
    world = tx.GridWorld.from_text("....#.\n....#.")
    cells, successors = np.asarray(world.cells), np.asarray(world.environment.successors)[..., 0]
    options = tx.subgoal_options(world.environment, [0, 8], nearest=2)
    actions, initiation, termination = map(
        np.asarray, (options.actions, options.initiation, options.termination)
    )
    for option, subgoal in enumerate([0, 8]):
        np.testing.assert_array_equal(initiation[option], (cells[:, 1] < 4) & (np.arange(10) != subgoal))
        for start in np.flatnonzero(initiation[option]):
            state, steps = start, 0
            while not termination[option, state]:
                state, steps = successors[state, actions[option, state]], steps + 1
            assert (state, steps) == (subgoal, np.abs(cells[start] - cells[subgoal]).sum())


def test_a_clusters_policy_is_the_weighted_mean_of_its_goals():
    probs = np.random.default_rng(0).dirichlet(np.ones(4), (3, 3))
    tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, weights=[0.1, 0.3, 0.6])
    clusters = tx.GoalClusters(0, 0, 0, np.eye(3)[[0, 0, 1]], 0, 0, 3)
    shared = tx.cluster_policies(tx.TabularPolicy.from_probs(probs), tasks, clusters).probs
    np.testing.assert_allclose(shared, [0.25 * probs[0] + 0.75 * probs[1], probs[2], np.full((3, 4), 0.25)])


def test_a_learner_nears_the_optimal_pace_and_an_option_or_a_start_gets_it_there_sooner():
    environment = tx.GridWorld.from_text("." * 12).environment
    tasks = tx.TaskFamily.navigation(environment, [11] * 32)
    east = tx.TabularPolicy.from_probs(np.tile([0.0, 1, 0, 0], (12, 1)))
    option = tx.Options(np.ones((1, 12), int), np.arange(12)[None] < 11, np.arange(12)[None] == 11)
    never = tx.Options(option.actions, np.zeros((1, 12), bool), option.termination)

    def pace(options, start):
        arrivals = tx.learn_to_arrive(
            tasks, key=KEY, options=options, start=start, checkpoints=20, steps_between=300, exploration=0.0
        )
        # Starts are 6 steps from the goal on average.
        return np.diff(arrivals.mean(0), prepend=0) * 6 / 300

    uniform = tx.TabularPolicy.uniform(12, 4)
    alone, with_option, with_start = pace(never, uniform), pace(option, uniform), pace(never, east)
    assert alone[0] < 0.3 and with_option[0] > 0.8
    np.testing.assert_allclose([alone[-1], with_option[-1], with_start[0]], 1, atol=0.05)
    with pytest.raises(ValueError, match="rate"):
        tx.learn_to_arrive(tasks, key=KEY, rate=2)


def test_betweenness_matches_listing_every_shortest_path():
    environment = tx.GridWorld.from_text("...#.\n.#.#.\n...##\n...#.").environment
    successors, goals = np.asarray(environment.successors)[..., 0], [0, 3, 8]
    expected = collections.Counter()
    for goal in goals:
        paths, seen = [[goal]], {goal}
        while paths := [[*path, s] for path in paths for s in set(successors[path[-1]]) - seen]:
            ends = collections.Counter(path[-1] for path in paths)
            seen |= ends.keys()
            for path in paths:
                expected.update(dict.fromkeys(path[1:-1], 1 / ends[path[-1]]))
    np.testing.assert_allclose(betweenness(environment, goals), [expected[s] for s in range(len(successors))])
