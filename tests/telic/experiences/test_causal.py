import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import telicjax as tx
from telicjax.telic.control.solver.bound import least_complexity
from telicjax.telic.control.solver.family import Family, trace_family
from tests.telic.experiences.causal_oracles import evaluate, occupancy_program, soft_bellman, tables

TARGETS = [0.05, 0.1, 0.2, 0.3, 0.5]
CAUSAL = [0.399666, 1.995345, 7.899576, 17.791785, np.inf]
HORIZON = 5


def frozen_lake():
    env = tx.Environment.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    return tx.MarkovExperiences(tx.TabularPolicy.uniform(16, 4), env, np.eye(16)[:, 15:], 30)


def random_world(rng):
    """A default policy, an environment in which episodes may end, and two features for each outcome."""
    probs = rng.dirichlet(np.full(2, rng.choice([0.3, 3])), (4, 3))
    done = rng.random((4, 3, 2)) < rng.choice([0, 0.2])
    env = tx.Environment(rng.integers(4, size=(4, 3, 2)), probs, rng.dirichlet(np.ones(4)), done=done)
    return tx.TabularPolicy(rng.normal(size=(4, 3))), env, rng.normal(size=(4, 3, 2, 2))


def markov(policy, env, features):
    return tx.MarkovExperiences(policy, env, features, HORIZON, per_successor=True)


def test_frozen_lake_has_the_reference_distances_and_policies_that_attain_them(dtype, tmp_path):
    lake = frozen_lake()
    for target, expected in zip(TARGETS, CAUSAL, strict=True):
        found = tx.project(lake.causal(), tx.TelicState(target))
        assert found.distance == pytest.approx(expected, 2e-5 if dtype == np.float32 else 2e-6)
        if expected < np.inf:
            policy = found.experiences.policy
            arrivals = lake.features[lake.env.successors]
            (chance,), cost = evaluate(policy.probs, lake.policy.probs, lake.env, arrivals)
            np.testing.assert_allclose([chance, cost], [target, expected], 3e-5)
    assert found.status == tx.Status.INFEASIBLE and policy.probs.shape == (30, 16, 4)
    assert tx.project(lake.causal(), tx.TelicState(0.3479)).status == tx.Status.INFEASIBLE
    assert tx.project(lake.causal(), tx.TelicState(0.3478)).converged

    tx.save_policy(policy, tmp_path / "policy.npz")
    loaded = tx.load_policy(tmp_path / "policy.npz")
    episodes = tx.rollout(loaded, lake.env, 30, key=jax.random.key(0), n_samples=20_000)
    assert np.mean(episodes.states[:, -1] == 15) == pytest.approx(0.3, abs=0.013)


def test_random_worlds_agree_with_an_occupancy_program():
    outcomes = set()
    for seed in range(12):
        rng = np.random.default_rng(seed)
        policy, env, features = world = random_world(rng)
        centre = np.asarray(markov(*world).causal().moments) + rng.normal(size=2)
        lower, upper = centre - rng.choice([0, 0.2, np.inf], 2), centre
        found = tx.project(markov(*world).causal(), tx.TelicState(lower, upper))
        expected = occupancy_program(policy.probs, env, features, HORIZON, lower, upper)
        assert found.distance == pytest.approx(expected, abs=2e-6)
        outcomes.add(tx.Status(found.status))
    assert outcomes == {tx.Status.CONVERGED, tx.Status.INFEASIBLE}


@pytest.mark.awkward
def test_the_policy_meets_the_bounds_at_the_least_cost_in_any_units(dtype, cases):
    eps, solved = np.finfo(dtype).eps, 0
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        policy, env, features = random_world(rng)
        policy = tx.TabularPolicy(policy.logits * rng.choice([1, 1, 10]))
        features[..., 1] = features[..., 0] + rng.choice([1, 1, 1e-2, 0]) * features[..., 1]
        features[0, 0, :, 0] -= rng.choice([0, 0, 1e5])
        features += rng.choice([0, 1000]) * (not env.done.any())
        features = np.asarray(features * 10.0 ** rng.integers(-10, 11, 2), dtype).astype(float)
        other = scipy.special.softmax(rng.normal(size=(HORIZON, 4, 3)) * rng.choice([1, 3]), -1)
        target, cost = evaluate(other, policy.probs, env, features)
        lower = np.where(rng.random(2) < 0.5, target, -np.inf)
        found = tx.project(markov(policy, env, features).causal(), tx.TelicState(lower, target))
        assert found.status != tx.Status.INFEASIBLE, seed
        if not found.converged:
            continue
        solved += 1
        probs, multipliers = found.experiences.policy.probs, np.asarray(found.multipliers, float)
        moments, divergence = evaluate(probs, policy.probs, env, features)
        size, deviation = (
            evaluate(probs, policy.probs, env, np.abs(features - centre))[0]
            for centre in (0, np.median(features, (0, 1, 2)))
        )
        rounding = 64 * eps * size + (2e-4 if dtype == np.float32 else 4e-7) * deviation
        assert np.all((moments <= target + rounding) & (moments >= lower - rounding)), seed
        log_default, initial = np.asarray(policy.log_probs, float), np.asarray(env.initial, float)
        value = soft_bellman(log_default, *tables(env, features), multipliers, initial, HORIZON)[0]
        # The policy bounds the least cost from above, and any multipliers do from below.
        slack = (1000 * eps + 1e-9) * (1 + cost)
        assert abs(found.distance - divergence) <= slack + np.abs(multipliers) @ np.abs(moments - target), (
            seed
        )
        assert divergence - (multipliers @ target - value) <= slack + np.abs(multipliers) @ rounding, seed
    print(f"{solved} of {cases} converged")
    assert solved >= 0.99 * cases


@pytest.mark.long
def test_two_derivatives_in_the_policy_the_environment_and_the_bounds_match_differences():
    rng = np.random.default_rng(1)
    policy, env, features = random_world(rng)
    start = markov(policy, env, features).causal().moments + 0.3
    ways = [rng.normal(size=x.shape) for x in (policy.logits, env.probs, env.initial, start)]

    def distance(t):
        probs, initial = (
            jax.nn.softmax(jnp.log(p) + t * way)
            for p, way in zip((env.probs, env.initial), ways[1:3], strict=True)
        )
        moved = tx.Environment(env.successors, probs, initial, done=env.done)
        experiences = markov(tx.TabularPolicy(policy.logits + t * ways[0]), moved, features)
        return tx.telic_distance(experiences.causal(), tx.TelicState(start + t * ways[3]))

    step = 1e-4
    lanes = jax.jit(jax.vmap(lambda t: jax.jvp(jax.value_and_grad(distance), (t,), (1.0,))))
    (values, slopes), (_, curvatures) = lanes(jnp.array([-step, 0, step]))
    assert values[1] > 0
    np.testing.assert_allclose(slopes[1], (values[2] - values[0]) / (2 * step), 1e-5)
    np.testing.assert_allclose(curvatures[1], (slopes[2] - slopes[0]) / (2 * step), 1e-5)


def test_a_free_distance_splits_as_the_listed_trajectories_do():
    policy, env, features = random_world(np.random.default_rng(2))
    short = tx.MarkovExperiences(policy, env, features, 2, per_successor=True)
    found = tx.project(short, tx.TelicState(short.moments + 1))
    pi, probs, done, successors = map(np.asarray, (policy.probs, env.probs, env.done, env.successors))
    weight = pi[..., None] * probs * np.exp(features @ np.asarray(found.multipliers))
    # Axes: first state, action and outcome, then the second action and outcome.
    later = np.where(done[..., None, None], (pi[..., None] * probs)[successors], weight[successors])
    joint = np.asarray(env.initial)[:, None, None, None, None] * weight[..., None, None] * later
    joint /= joint.sum()
    first, second = joint.sum((2, 3, 4)), joint.sum(4)
    expected = scipy.special.rel_entr(first, first.sum(1, keepdims=True) * pi).sum()
    expected += scipy.special.rel_entr(second, second.sum(3, keepdims=True) * pi[successors]).sum()
    np.testing.assert_allclose(
        [found.policy_share, found.environment_share], [expected, found.distance - expected]
    )
    with pytest.raises(ValueError, match="are a projection"):
        found.experiences.causal()


@pytest.mark.long
def test_a_bandit_has_the_closed_form_on_its_edge_and_in_a_batch():
    pulls = tx.BanditExperiences([0.5, 0.5], tx.Bandit([0.75, 0.25], horizon=1000))
    wins = np.array([400, 625, 750, 751])
    found = jax.vmap(lambda bound: tx.project(pulls.causal(), tx.TelicState(bound)))(wins)
    expected = [0, 1000 * float(tx.kl([0.75, 0.25], [0.5, 0.5])), 1000 * np.log(2), np.inf]
    np.testing.assert_allclose(found.distance, expected, 1e-8)
    np.testing.assert_allclose(found.policy_share[:3], expected[:3], 1e-8, 1e-9)
    # Winning every pull tilts the choice to 3:1, and takes the rest from the arms.
    assert tx.project(pulls, tx.TelicState(1000)).policy_share == pytest.approx(expected[1])


@pytest.mark.long
def test_temporal_goals_count_the_start_and_give_a_policy_that_remembers():
    world = tx.GridWorld.from_text("...", slip=0.3)
    env, goals = (
        world.environment.starting_from([0.5, 0.3, 0.2]),
        [tx.reach(2).then(tx.reach(1)), tx.avoid(0)],
    )
    experiences = tx.TemporalExperiences(tx.TabularPolicy.uniform(3, 4), env, goals, 4)
    np.testing.assert_allclose(experiences.causal().moments, experiences.moments)
    state = tx.TelicState([0.5, 0.4])
    found, free = (tx.project(kind, state) for kind in (experiences.causal(), experiences))
    assert free.policy_share < free.distance < found.distance
    policy = found.experiences.policy
    assert policy.probs.shape == (4, experiences.automaton.n_states, 3, 4)
    sampled, default = (
        tx.SampledExperiences(actor, env, experiences.automaton, 4, key=jax.random.key(0), n_samples=40_000)
        for actor in (policy, experiences.policy)
    )
    np.testing.assert_allclose(sampled.moments, found.moments, atol=0.01)
    assert sampled.divergence(default) == pytest.approx(float(found.distance), 0.02)


@pytest.mark.long
def test_arrivals_cost_the_sum_over_goals_and_starts_and_can_be_rolled_out():
    tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("..", slip=0.4).environment)
    experiences = tx.arrival_experiences(tx.TabularPolicy.uniform(2, 2, 4), tasks, 1)
    # Half of all pairs start at their goal. The others arrive with 0.1, and 0.6 more after the right action.
    found = tx.project(experiences.causal(), tx.TelicState(0.5 + (0.1 + 0.6 * 0.8) / 2))
    assert found.distance == pytest.approx(float(tx.kl([0.8, 0.2], [0.25, 0.75])) / 2)
    episodes = tx.rollout(found.experiences.policy, tasks, 1, key=jax.random.key(0), n_samples=10_000, goal=1)
    assert episodes.done.mean() == pytest.approx(0.58, abs=0.02)
    # Certain arrival weights the right action 0.7 to the others' 0.3, in the fifth of episodes that move.
    free = tx.project(experiences, tx.TelicState(1))
    assert free.policy_share == pytest.approx(float(tx.kl([0.7, 0.3], [0.25, 0.75])) / 5)


@pytest.mark.long
def test_many_features_in_a_deterministic_world_cost_what_they_do_freely():
    rng, env = np.random.default_rng(0), tx.GridWorld.from_text("S..\n...\n...").environment
    experiences = tx.MarkovExperiences(
        tx.TabularPolicy(rng.normal(size=(9, 4))), env, rng.normal(size=(9, 6)), 8
    )
    state = tx.TelicState(experiences.causal().moments + 0.2)
    free = tx.project(experiences, state)
    np.testing.assert_allclose(
        [tx.telic_distance(experiences.causal(), state), free.policy_share], free.distance
    )


def test_divergence_counts_the_environment_and_is_infinite_off_the_support():
    worlds = [random_world(np.random.default_rng(seed)) for seed in (3, 4)]
    (policy, env, features), (other, elsewhere, _) = worlds
    changed = tx.Environment(env.successors, elsewhere.probs, elsewhere.initial, done=env.done)
    ours, theirs = markov(policy, env, features), markov(other, changed, features)
    np.testing.assert_allclose(ours.causal().divergence(theirs), ours.divergence(theirs))
    narrow = markov(tx.TabularPolicy(other.logits.at[:, 0].set(-jnp.inf)), env, features)
    assert ours.causal().divergence(narrow) == np.inf


@pytest.mark.long
def test_learning_goal_design_and_sweeps_take_causal_experiences():
    bandit = tx.Bandit([0.75, 0.25], horizon=2)

    def pulls(logits):
        return tx.BanditExperiences(jax.nn.softmax(logits), bandit).causal()

    learned = tx.learn_policy(pulls, jnp.zeros(2), tx.TelicState(1.25), optax.sgd(1.0), steps=50)
    assert learned.converged and jax.nn.softmax(learned.policy)[0] == pytest.approx(0.75, abs=2e-3)

    def distance(wins):
        return tx.telic_distance(pulls(jnp.zeros(2)), tx.TelicState(wins))

    budget = 2 * float(tx.kl([0.75, 0.25], [0.5, 0.5]))
    goal = tx.learn_goal(lambda wins: (-wins, distance(wins)), 1.1, optax.sgd(0.05), steps=300, budget=budget)
    assert goal.converged and goal.goal == pytest.approx(1.25, abs=1e-3)
    np.testing.assert_allclose(
        tx.sweep(distance, {"wins": [1, 1.25, 1.6]}).value, [0, budget, np.inf], atol=1e-9
    )


@pytest.mark.long
def test_searches_are_bounded_by_the_causal_distance_unless_they_can_change_the_world():
    def pulls(logits, arms=(0.75, 0.25)):
        return tx.BanditExperiences(jax.nn.softmax(logits), tx.Bandit(arms, horizon=2))

    def rigged(logits):
        return pulls(logits, jax.nn.sigmoid(logits))

    states = [tx.TelicState(1.25), tx.TelicState(1.8)]
    near, impossible = (tx.nearest_policy(pulls, jnp.zeros(2), state) for state in states)
    np.testing.assert_allclose([near.lower_bound, near.complexity], 2 * tx.kl([0.75, 0.25], [0.5, 0.5]), 1e-6)
    assert impossible.lower_bound == np.inf and impossible.shortfall < 1
    found = tx.reachable_states(pulls, jnp.zeros(2), states, delta=0.2)
    assert found.reasons == [tx.Reason.TOO_FAR, tx.Reason.INFEASIBLE]
    family = Family(trace_family(rigged, jnp.zeros(2), states[1], False))
    assert least_complexity(family, states[1]) == 0
