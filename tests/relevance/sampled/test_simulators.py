"""Simulators that no table describes, against closed forms and quadrature."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import telicjax as tx

KEY, GOALS = jax.random.key(0), np.array([-1.0, 0.0, 2.0])
NOISE = tx.Simulator(lambda key: jax.random.normal(key), lambda key, x, a: (x, False), action_space=())
CLOCK = tx.Simulator(lambda key: jnp.int32(0), lambda key, time, a: (time + 1, False))


def free(goal, state, action, arrival):
    return 0.0


def shifted(seen):
    return tx.Normal(seen[0] + 0.8 * seen[1], jnp.zeros(()))


def told(scale, groups=((0,), (1,), (2,))):
    """What a goal plus Gaussian noise says of the goal's group."""
    grid = np.linspace(-15, 15, 6001)
    densities = stats.norm.pdf(grid[None], GOALS[:, None], scale) * (grid[1] - grid[0])
    joint = np.array([densities[list(group)].sum(0) / 3 for group in groups])
    return special.entr(joint.sum(0)).sum() + special.entr(joint.sum(1)).sum() - special.entr(joint).sum()


def covers(found, name, exact, widest=0.02):
    value, error = getattr(found, name), getattr(found, f"{name}_error")
    return np.all(np.abs(value - exact) < 4 * error) and np.all(error < widest)


@pytest.mark.long
@pytest.mark.parametrize("weighting", ["fixed", "visits"])
def test_gaussian_information_is_that_of_quadrature(weighting):
    tasks, steps = tx.SimulatedTasks(NOISE, GOALS, free, 2), 1 + (weighting == "visits")
    found = tx.policy_information(shifted, tasks, weighting=weighting, key=KEY, states=[0.0, 1.0])
    assert covers(found, "goal_information", steps * told(1)) and covers(found, "by_state", told(1), 0.06)
    assert covers(found, "state_information", steps * np.log(1.64) / 2)
    assert covers(found, "synergy", steps * (told(1) - told(1.64**0.5)))
    assert found.kinds["goal_information"] == {"fixed": "estimate", "visits": "upper bound"}[weighting]
    assert found.kinds["state_information"] == "lower bound" and "only a lower bound" in repr(found)


@pytest.mark.long
@pytest.mark.parametrize("synergy", [False, True])
def test_gaussian_clusters_have_the_relevance_of_quadrature(synergy):
    found = tx.cluster_goals(shifted, tx.SimulatedTasks(NOISE, GOALS, free, 2), 2, key=KEY, synergy=synergy)
    groups, spread = ((0, 1), (2,)), 1.64**0.5
    exact = told(1, groups) + synergy * (np.log(spread) + told(spread) - told(1) - told(spread, groups))
    assert found.labels.tolist() == [0, 0, 1] and covers(found, "relevance", exact)


@pytest.mark.long
def test_a_second_gaussian_action_adds_what_halving_the_variance_does():
    tasks = tx.SimulatedTasks(CLOCK, GOALS, free, 2)
    found = tx.goal_transitions(lambda seen: tx.Normal(seen[0], jnp.zeros(())), tasks, key=KEY)
    more, order = told(0.5**0.5) - told(1), np.asarray(found.states)
    assert sorted(order) == [0, 1] and set(found.kinds.values()) == {"estimate"} and found.cut == 1
    assert covers(found, "new", np.array([told(1), more])[order]) and covers(found, "old", more * order)


class Habit(tx.AbstractPolicy):
    """It names its goal four times in five, and then repeats itself."""

    def __call__(self, observation, memory=None):
        first = jnp.where(jnp.arange(2) == observation[0], 0.8, 0.2)
        return tx.Categorical(jnp.log(jnp.where(memory < 0, first, jnp.arange(2) == memory)))

    def start(self, observation):
        return jnp.int32(-1)

    def update(self, memory, observation, action, next_observation):
        return action


@pytest.mark.long
def test_a_policy_that_remembers_needs_nothing_new():
    found = tx.goal_transitions(Habit(), tx.SimulatedTasks(CLOCK, 2, free, 2), key=KEY, states=[0, 1, 7, 0])
    first = np.log(2) - stats.entropy([0.8, 0.2])
    assert covers(found, "new", np.array([first, 0, 0, first]), 1) and found.visits.tolist() == [1, 1, 0, 1]
    assert found.new_error[0] < 1e-3 < 0.5 < found.new_error[2]
    assert (found.kinds["new"], found.kinds["old"]) == ("estimate", "approximation")


@pytest.mark.long
def test_drawn_goals_give_a_lower_bound_whose_error_covers_the_drawing():
    tasks = tx.SimulatedTasks(NOISE, lambda key: jax.random.normal(key), free, 1)
    results = [
        tx.policy_information(shifted, tasks, key=key, episodes=4096) for key in jax.random.split(KEY, 12)
    ]
    misses = np.array([(x.goal_information - np.log(2) / 2) / x.goal_information_error for x in results])
    assert 0.4 < np.sqrt(np.mean(misses**2)) < 1.5 and results[0].kinds["goal_information"] == "lower bound"
    assert results[0].goals.shape == (256,)


@pytest.mark.long
def test_starts_that_depend_on_the_goal_are_counted_if_their_chance_is_unknown():
    def start(key, goal):
        return jax.random.bernoulli(key, 0.1 + 0.8 * goal).astype(jnp.int32)

    def names(seen):
        return jnp.log(jnp.arange(2) == seen[0])

    tasks = tx.SimulatedTasks(CLOCK, 2, free, 1, start=start)
    found, exact = tx.policy_information(names, tasks, key=KEY), stats.entropy([0.1, 0.9])
    assert covers(found, "goal_information", exact) and found.kinds["goal_information"] == "estimate"
    found = tx.goal_transitions(names, tasks, key=KEY)
    assert np.all(found.new > exact) and found.kinds["new"] == "upper bound"


@pytest.mark.long
def test_memory_does_not_grow_with_the_states():
    def needs(states):
        ring = tx.Simulator(
            lambda key: jax.random.randint(key, (), 0, states), lambda key, s, a: ((s + a) % states, False)
        )
        tasks = tx.SimulatedTasks(ring, 3, free, 5, n_observations=states)

        def verbs(key):
            def policy(seen):
                return jnp.sin(jnp.arange(2.0) * (seen[0] + seen[1] % 7))

            along = tx.policy_information(policy, tasks, weighting="visits", key=key)
            return (
                along,
                tx.goal_transitions(policy, tasks, key=key),
                tx.cluster_goals(policy, tasks, 2, key=key),
            )

        return jax.jit(verbs).lower(KEY).compile().memory_analysis().temp_size_in_bytes

    assert needs(10**9) <= 1.01 * needs(10**4) < 1e8


def line(goals=GOALS, drift=0.0, **changes):
    """One compiled program serves every value of these."""
    walk = tx.Simulator(lambda key: jnp.zeros(()) + drift, lambda key, x, a: (x + a, False), action_space=2)
    tasks = tx.SimulatedTasks(walk, goals, lambda goal, x, a, y: jnp.log(goal + 2), 3)
    return dataclasses.replace(tasks, **changes)


NETWORK = tx.MLPPolicy((1, 1), 2, key=KEY, depth=0)
BROKEN = eqx.tree_at(lambda p: p.layers[0].bias, NETWORK, replace_fn=lambda bias: bias * np.nan)
VERBS = [
    tx.policy_information,
    pytest.param(tx.goal_transitions, marks=pytest.mark.long),
    pytest.param(lambda *args, key: tx.cluster_goals(*args, 2, key=key), marks=pytest.mark.long),
]


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize(
    ("policy", "changes", "cause"),
    [
        (NETWORK, {"goals": GOALS - 2}, r"reward\(goal, state, action, next state\) gave NaN"),
        (NETWORK, {"drift": np.nan}, "an observation holds NaN"),
        (BROKEN, {}, "policy gave NaN"),
        (NETWORK, {"goals": np.ones((3, 2))}, r"must take \(goal, observation\).*floats of shape \[2\]"),
        (lambda seen: jnp.zeros(2), {"goals": np.ones((3, 2))}, "is the goal's shape right"),
        (lambda x: jnp.array([x, -x]), {}, r"policy must take \(goal, observation\)"),
        (shifted, {}, "policy has continuous actions"),
    ],
)
def test_the_cause_of_a_failure_is_named(verb, policy, changes, cause):
    with pytest.raises(ValueError, match=cause):
        verb(policy, line(**changes), key=KEY)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": None}, "give a key"),
        ({"states": np.zeros((4, 2))}, r"One is one float, but they are floats of shape \[4, 2\]"),
        ({"states": [np.nan]}, "states holds NaN"),
        ({"episodes": 3}, "at least 64"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        tx.policy_information(NETWORK, line(), **{"key": KEY} | options)


def test_tables_and_simulators_refuse_what_is_for_the_other():
    tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
    with pytest.raises(ValueError, match="states is only for SimulatedTasks"):
        tx.policy_information(tx.TabularPolicy.uniform(2, 3, 4), tasks, states=[0])
    with pytest.raises(ValueError, match="learn_relevant_information"):
        tx.relevant_information(line(), beta=1.0)
