import itertools

import chex
import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads
from scipy.special import rel_entr

import telicjax as tx
from telicjax.mdp.moments import quick_cumulants

STATES, ACTIONS, HORIZON = 3, 2, 3
DONE = np.array([False, False, True])


def random_model(seed):
    rng = np.random.default_rng(seed)
    return (
        rng.normal(size=(STATES, ACTIONS)),
        rng.dirichlet(np.ones(STATES), (STATES, ACTIONS)),
        rng.normal(size=(STATES, ACTIONS, STATES, 2)),
    )


def markov(logits, transitions, features):
    env = tx.Environment.from_dense(transitions, np.array([0.6, 0.4, 0]), done=DONE)
    return tx.MarkovExperiences(tx.TabularPolicy(logits), env, features, HORIZON)


def listed(logits, transitions, features):
    """Every trajectory, counted as the steps that it takes up to its end."""
    episodes = set()
    for start, *steps in itertools.product(range(2), *[range(ACTIONS * STATES)] * HORIZON):
        path, state = [], start
        for action, successor in (divmod(step, STATES) for step in steps):
            path.append((state, action, successor))
            state = successor
            if DONE[state]:
                break
        episodes.add(tuple(path))
    counts = np.zeros((len(episodes), STATES, ACTIONS, STATES))
    for row, path in enumerate(sorted(episodes)):
        np.add.at(counts[row], tuple(zip(*path, strict=True)), 1)
    first = np.log([[0.6, 0.4][path[0][0]] for path in sorted(episodes)])
    step = jax.nn.log_softmax(logits)[..., None] + jnp.log(transitions / transitions.sum(-1, keepdims=True))
    return tx.FiniteExperiences(first + jnp.tensordot(counts, step, 3), jnp.tensordot(counts, features, 3))


STATE = ([0.8, -np.inf], [0.8, -0.5])


def test_values_and_gradients_match_the_listed_trajectories(dtype):
    def route(kind):
        def outputs(*model):
            result = tx.project(kind(*model), tx.TelicState(*STATE))
            other = kind(*random_model(9))
            values = jnp.array([result.distance, *result.multipliers, result.experiences.divergence(other)])
            return values, values

        return jax.jit(jax.jacrev(outputs, (0, 1, 2), has_aux=True))

    ours, brute = route(markov), route(listed)
    for seed in range(4):
        for a, b in zip(*(jax.tree.leaves(f(*random_model(seed))) for f in (ours, brute)), strict=True):
            assert np.isfinite(a).all()
            np.testing.assert_allclose(a, b, atol=np.abs(b).max() * (1e-8 if dtype is np.float64 else 1e-3))


@pytest.mark.long
def test_second_derivatives_match_finite_differences():
    distance = jax.jit(lambda *model: tx.telic_distance(markov(*model), tx.TelicState(*STATE)))
    check_grads(jax.jit(jax.grad(distance, (0, 1, 2))), random_model(0), 1, eps=1e-6)


def bandit(theta, pulls=20):
    """State 1 is a win."""
    transitions = np.tile([[0.2, 0.8], [0.7, 0.3]], (2, 1, 1))
    env = tx.Environment.from_dense(transitions, [1, 0])
    policy = tx.TabularPolicy.from_probs(jnp.tile(jnp.array([theta, 1 - theta]), (2, 1)))
    return tx.MarkovExperiences(policy, env, [[0], [1]], pulls)


@pytest.mark.long
def test_bandit(dtype):
    rel = 1e-6 if dtype is np.float64 else 1e-3
    assert tx.telic_distance(bandit(0.5), tx.TelicState(14, 14)) == pytest.approx(0.94347815, rel)
    assert tx.telic_distance(bandit(0.5), tx.TelicState(20, 20)) == pytest.approx(11.95674002, rel)
    assert tx.telic_distance(bandit(0.5), tx.TelicState(20.1)) == np.inf
    # The gradient is N (θ - θ') / (θ (1 - θ)), where θ' is the share of left pulls under the projection.
    slope = jax.jit(jax.grad(lambda theta: tx.telic_distance(bandit(theta), tx.TelicState(20, 20))))(0.5)
    assert 0.5 - slope / 80 == pytest.approx(0.72727273, rel)


@pytest.mark.parametrize("optimizer", [optax.sgd(1.0), optax.lbfgs()], ids=["sgd", "lbfgs"])
@pytest.mark.long
def test_learning_finds_the_best_arm_probability(optimizer):
    state = tx.TelicState(14, 14)
    result = tx.learn_policy(
        lambda z: bandit(jax.nn.sigmoid(z)), jnp.zeros(()), state, optimizer, steps=900, tolerance=1e-13
    )
    assert result.converged and result.steps < 900
    assert jax.nn.sigmoid(result.policy) == pytest.approx(0.8, abs=1e-6)
    assert result.distances[0] == pytest.approx(0.94347815)


@pytest.mark.long
def test_learning_reports_inner_failures_per_lane():
    def learn(wins):
        return tx.learn_policy(
            lambda z: bandit(jax.nn.sigmoid(z)), jnp.zeros(()), tx.TelicState(wins), optax.sgd(0.1), steps=3
        )

    result = jax.vmap(learn)(jnp.array([5.0, 19, 21]))
    assert result.status.tolist() == [tx.Status.CONVERGED, tx.Status.STEP_LIMIT, tx.Status.INFEASIBLE]
    assert result.steps.tolist() == [0, 3, 0]


@pytest.mark.parametrize("share", [0.56, 0.7])
def test_a_horizon_of_10000(dtype, share):
    exact = 10_000 * (rel_entr(share, 0.55) + rel_entr(1 - share, 0.45))
    distance = tx.telic_distance(bandit(0.5, 10_000), tx.TelicState(10_000 * share))
    assert distance == pytest.approx(exact, 1e-6 if dtype is np.float64 else 1e-3)


def test_frozen_lake(dtype):
    env = tx.Environment.from_gymnasium(gymnasium.make("FrozenLake8x8-v1"))
    experiences = tx.MarkovExperiences(tx.TabularPolicy.uniform(64, 4), env, np.eye(64)[:, 63:], 200)
    rel = 1e-6 if dtype is np.float64 else 1e-3
    assert experiences.moments[0] == pytest.approx(0.0019013955, rel)
    assert tx.telic_distance(experiences, tx.TelicState(0.9)) == pytest.approx(5.31375782, rel)


def test_an_event_too_rare_for_float32(dtype):
    world = tx.GridWorld.from_text("S" + "." * 99 + "H")
    arrival = np.eye(101)[:, 100:]
    experiences = tx.MarkovExperiences(tx.TabularPolicy.uniform(101, 4), world.environment, arrival, 100)
    assert tx.telic_distance(experiences, tx.TelicState(0.5)) == pytest.approx(
        50 * np.log(4) - np.log(2), 1e-4
    )


def test_a_transition_of_probability_zero_has_its_one_sided_derivative():
    @jax.jit
    @jax.value_and_grad
    def distance(leak):
        env = tx.Environment.from_dense(jnp.array([[[0.5 - leak, 0.5, leak]]] * 3), [1, 0, 0])
        experiences = tx.MarkovExperiences(tx.TabularPolicy.uniform(3, 1), env, [[0], [1], [2]], 2)
        return tx.telic_distance(experiences, tx.TelicState(1.5))

    assert distance(0.0)[1] == pytest.approx(float(distance(1e-7)[0] - distance(0.0)[0]) / 1e-7, 1e-4)


def test_divergence_is_infinite_only_if_a_forbidden_action_can_occur():
    env = tx.GridWorld.from_text("S..").environment
    forbids = tx.TabularPolicy(np.array([[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, -np.inf]]))

    def divergence(horizon):
        ours, theirs = (
            tx.MarkovExperiences(p, env, np.ones((3, 1)), horizon)
            for p in (tx.TabularPolicy.uniform(3, 4), forbids)
        )
        return ours.divergence(theirs)

    assert (divergence(2), divergence(3)) == (0, np.inf)


@pytest.mark.parametrize("size", [2, 7])
@pytest.mark.long
def test_offset_repeated_and_constant_features_change_nothing(dtype, size):
    wins = bandit(0.5)
    repeated = np.c_[np.tile([[1e4], [1e4 + 1]], size - 1), [0.1, 0.1]]
    bounds = [2e5 + 14] * (size - 1) + [2]
    result = tx.project(
        tx.MarkovExperiences(wins.policy, wins.env, repeated, 20), tx.TelicState(bounds, bounds)
    )
    assert result.converged and result.distance == pytest.approx(
        0.94347815, 1e-6 if dtype is np.float64 else 1e-3
    )


@pytest.mark.parametrize("horizon", [0, 1, 29])
@pytest.mark.long
def test_the_quick_recursion_matches_derivatives_of_the_path_sum(dtype, horizon):
    rng = np.random.default_rng(horizon)
    env = tx.GridWorld.from_text("S..\n.H.\n...", slip=0.3).environment
    policy, by_state = tx.TabularPolicy(rng.normal(size=(9, 4))), rng.normal(1, 1, size=(9, 2))
    multipliers = jnp.array([0.4, -0.7])

    @jax.jit
    def cumulants(experiences):
        paths = experiences._paths(experiences.features @ multipliers)
        features = experiences.features
        on_arrival = features.T if features.ndim == 2 else None
        return quick_cumulants(paths, experiences._on_edges(features, paths), on_arrival, horizon)

    spelled_out = tx.MarkovExperiences(policy, env, by_state[env.successors], horizon, per_successor=True)
    exact = jax.jit(tx.AbstractExperiences.cumulants)(spelled_out, multipliers)
    for experiences in spelled_out, tx.MarkovExperiences(policy, env, by_state, horizon):
        quick, right = cumulants(experiences)
        assert right
        for ours, theirs in zip(quick, exact, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-10 if dtype is np.float64 else 2e-3)


@pytest.mark.long
def test_merging_a_slippery_worlds_actions_changes_no_derivative():
    rng = np.random.default_rng(0)
    by_state = rng.normal(size=(6, 1))

    def gradient(merged):
        def distance(logits, slip):
            env = tx.GridWorld.from_text("S..\n.H.", slip=slip).environment
            features = by_state if merged else by_state[world.environment.successors]
            env = eqx.tree_at(lambda e: e.probs, world.environment, env.probs)
            experiences = tx.MarkovExperiences(
                tx.TabularPolicy(logits), env, features, 6, per_successor=not merged
            )
            assert experiences._same_outcomes == merged
            return tx.telic_distance(experiences, tx.TelicState(0.5, 0.5))

        return jax.jit(jax.value_and_grad(distance, (0, 1)))

    world, logits = tx.GridWorld.from_text("S..\n.H.", slip=0.1), rng.normal(size=(6, 4))
    ours, plain = gradient(True), gradient(False)
    for slip in 0.0, 0.2:
        chex.assert_trees_all_close(ours(logits, slip), plain(logits, slip), atol=1e-9)
