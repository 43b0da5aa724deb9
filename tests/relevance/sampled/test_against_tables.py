"""Tables offered only as simulators, whose exact values are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx
from tests.relevance.oracles import listed_transitions
from tests.relevance.transitions.test_awkward_transitions import STATES, layered

KEY = jax.random.key(0)


def corridor(seed, goals=(0, 2), discount=0.8):
    """The shapes of the docstrings' examples, which so share their compiled code."""
    rng, env = np.random.default_rng(seed), tx.GridWorld.from_text("...").environment
    weights = rng.dirichlet(np.full(3 * len(goals), 2.0)).reshape(-1, 3)
    tasks = tx.TaskFamily.navigation(env, goals, weights=weights, discount=discount)
    return tx.TabularPolicy(1.5 * rng.normal(size=(len(goals), 3, 4))), tasks


def scores(found, exact, names=None):
    """How many of its errors each estimate lies from the exact value."""
    names = names or found.biases
    misses = [(getattr(found, x) - getattr(exact, x)) / getattr(found, f"{x}_error") for x in names]
    return np.abs(np.concatenate(list(map(np.ravel, misses))))


@pytest.mark.parametrize("weighting", ["fixed", pytest.param("visits", marks=pytest.mark.long)])
def test_information_is_within_its_errors_of_the_exact(weighting, dtype):
    policy, tasks = corridor(0)
    found = tx.policy_information(policy, tasks.simulated(200), weighting=weighting, key=KEY)
    assert scores(found, tx.policy_information(policy, tasks, weighting=weighting)).max() < 4
    assert found.converged and found.residual < 0.02 and set(found.kinds.values()) == {"estimate"}
    assert "goal_information = " in repr(found) and "±" in repr(found)


def test_transitions_are_within_their_errors_of_those_of_every_history(dtype):
    policy, tasks = corridor(1, discount=0.3)
    found = tx.goal_transitions(policy, tasks.simulated(6), key=KEY)
    exact = np.array(listed_transitions(policy.probs, tasks, 6))
    assert np.all(np.abs([found.new, found.old] - exact) < 4 * np.array([found.new_error, found.old_error]))
    assert found.residual < 0.01 and exact.max(1).min() > 0.02 and set(found.kinds.values()) == {"estimate"}
    assert found.links[1].all() and not found.links[0, 2]


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param(x, marks=pytest.mark.long) for x in ({"synergy": True}, {"beta": 30.0}))],
)
def test_clusters_have_the_relevance_of_the_table(options, dtype):
    policy, tasks = corridor(2, (0, 1, 2))
    found = tx.cluster_goals(policy, tasks.simulated(9), 2, key=KEY, **options)
    joint = np.einsum("gs,gsa,gc->csa", tasks.weights, policy.probs, found.encoder)
    exact = sum(x.sum() * mutual(x) for x in (joint if options.get("synergy") else joint.swapaxes(0, 1)))
    assert found.converged and abs(found.relevance - exact) < 4 * found.relevance_error < 0.05
    assert np.isclose(found.complexity, mutual(np.asarray(tasks.weights.sum(1)[:, None] * found.encoder)))
    with pytest.raises(ValueError, match="efficiency_curve"):
        _ = found.natural


def mutual(table):
    table = table / table.sum()
    apart = table.sum(0, keepdims=True) * table.sum(1, keepdims=True)
    return np.sum(table[table > 0] * np.log(table[table > 0] / apart[table > 0]))


@pytest.mark.long
def test_six_rooms_are_recovered_from_a_simulator():
    with jax.enable_x64(False):
        world = tx.GridWorld.rooms(2, 3)
        tasks = tx.TaskFamily.navigation(world.environment)
        policy = tx.relevant_information(tasks, beta=np.inf).policy
        curve = tx.efficiency_curve(policy, tasks.simulated(100), key=KEY)
    cells = np.asarray(world.cells)
    inside = np.all(cells % 6 > 0, 1)
    pairs = set(zip(map(tuple, cells[inside] // 6), np.asarray(curve.labels[4])[inside], strict=True))
    assert curve.natural == 6 and len(pairs) == len({label for _, label in pairs}) == 6


@pytest.mark.long
def test_the_gradient_under_fixed_weights_is_the_exact_one_and_along_episodes_there_is_none():
    policy, tasks = corridor(3)

    def slope(tasks, **options):
        def total(policy):
            found = tx.policy_information(policy, tasks, **options)
            return found.goal_information + found.state_information

        return jax.grad(total)(policy).logits

    exact = slope(tasks)
    np.testing.assert_allclose(slope(tasks.simulated(9), key=KEY), exact, atol=0.05 * np.abs(exact).max())
    assert np.isnan(slope(tasks.simulated(9), key=KEY, weighting="visits")).all()


@pytest.mark.long
def test_lanes_are_independent_and_a_bad_one_is_marked():
    policy, tasks = corridor(4)
    simulated, logits = tasks.simulated(50), jnp.stack([policy.logits, policy.logits.at[0, 1].set(jnp.nan)])
    for verb in tx.policy_information, tx.goal_transitions:

        def one(logits, verb=verb):
            return verb(tx.TabularPolicy(logits), simulated, key=KEY, episodes=500)

        lanes, alone = jax.jit(jax.vmap(one))(logits), one(policy.logits)
        assert lanes.status.tolist() == [tx.Status.CONVERGED, tx.Status.INVALID_INPUT]
        assert "INVALID_INPUT" in repr(lanes)
        for name in alone.biases:
            np.testing.assert_allclose(getattr(lanes, name)[0], getattr(alone, name), atol=1e-9)
            assert np.isnan(getattr(lanes, name)[1]).all()


@pytest.mark.long
@pytest.mark.awkward
def test_errors_cover_the_exact_values_however_seldom_a_state_is_visited(cases):
    found = []
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        (policy, tasks), key = layered(rng), jax.random.key(seed)
        options, simulated = {"key": key, "episodes": rng.choice([64, 2000, 30_000])}, tasks.simulated(STATES)
        for weighting in "fixed", "visits":
            sampled = tx.policy_information(policy, simulated, weighting=weighting, **options)
            found += list(scores(sampled, tx.policy_information(policy, tasks, weighting=weighting)))
        sampled = tx.goal_transitions(policy, simulated, **options)
        with np.errstate(invalid="ignore"):
            exact = np.nan_to_num(listed_transitions(policy.probs, tasks, STATES))
        found += list(
            (np.abs([sampled.new, sampled.old] - exact) / [sampled.new_error, sampled.old_error]).flat
        )
    beyond = [np.mean(np.array(found) > count) for count in (1, 2, 3, 5)]
    print(f"of {len(found)}, beyond 1, 2, 3 and 5 errors: {np.round(beyond, 4)}; at most {max(found):.1f}")
    assert beyond[0] > 0.03 and beyond[1] < 0.055 and beyond[2] < 0.01 and beyond[3] < 0.002
