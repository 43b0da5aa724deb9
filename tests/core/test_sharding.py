"""Every solver family on inputs that are sharded over `jax.make_mesh`'s explicit axes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import telicjax as tx

VALUES = np.array([0.2, 0.3, 0.4, 0.5])
WORLD = tx.GridWorld.rooms(1, 2, size=2)
ENV = WORLD.environment
COUNTS = np.array([[4.0, 1.0], [3.0, 2.0], [2.0, 3.0], [1.0, 4.0]])


def tilted(x):
    return tx.TabularPolicy(x * np.tile(np.arange(ENV.n_actions), (ENV.n_states, 1)))


def pulls(x):
    """A user's function that closes over the mapped value."""
    return lambda policy: tx.BanditExperiences(policy.probs[0], tx.Bandit(jnp.array([x, 0.8]), horizon=3))


def listed(x):
    faces = jnp.arange(1.0, 7)
    die = tx.FiniteExperiences(jax.nn.log_softmax(x * faces), faces)
    return tx.telic_distance(die, tx.TelicState(5 + x))


def markov(x):
    experiences = tx.MarkovExperiences(tilted(x), ENV, WORLD.cells[:, 1:] > 3, horizon=6)
    return tx.telic_distance(experiences, tx.TelicState(5))


def temporal(x):
    experiences = tx.TemporalExperiences(tilted(x), ENV, tx.reach(3), horizon=6)
    return tx.telic_distance(experiences, tx.TelicState(0.9))


def sampled(x):
    experiences = tx.SampledExperiences(
        tilted(x),
        ENV,
        lambda episode: jnp.mean(episode.states * 1.0),
        4,
        key=jax.random.key(0),
        n_samples=256,
    )
    return tx.telic_distance(experiences, tx.TelicState(4.5))


def relevance(x):
    return tx.relevant_information(tx.TaskFamily.navigation(ENV, discount=0.5 + x), beta=x).goal_information


def bottleneck(x):
    return tx.information_bottleneck(COUNTS + x, beta=50 * x, key=jax.random.key(0), restarts=4).relevance


def search(x):
    return tx.nearest_policy(pulls(x), tx.TabularPolicy.uniform(1, 2), tx.TelicState(2.2)).complexity


def learning(x):
    start = tx.TabularPolicy.uniform(1, 2)
    return tx.learn_policy(pulls(x), start, tx.TelicState(2.2), optax.adam(0.1), steps=5).distances[4]


def fit(x):
    with jax.ensure_compile_time_eval():
        episodes = tx.simulate_choices(tx.QLearner([0.3]), [0.7, 0.3], 30, key=jax.random.key(0))
    model, key = tx.QLearner(learning_rate=x), jax.random.key(0)
    found = tx.fit_model(model, episodes, key=key, n_starts=2, fixed=["learning_rate"])
    return found.log_likelihood.sum()


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((2,), ("lanes",), devices=jax.devices("cpu")[:2])


def split(values, mesh):
    return jax.device_put(values, jax.NamedSharding(mesh, jax.P("lanes")))


@pytest.mark.parametrize("solve", [markov, temporal, sampled, relevance, bottleneck, search, fit])
def test_a_map_over_sharded_inputs_keeps_their_sharding(mesh, solve):
    # JAX checks shardings as it traces, so this spares the compilation.
    (output,) = jax.make_jaxpr(jax.vmap(solve))(split(VALUES, mesh)).out_avals
    assert output.sharding.spec == jax.P("lanes")


@pytest.mark.parametrize("solve", [listed, learning])
@pytest.mark.long
def test_a_map_over_sharded_inputs_agrees_with_a_plain_one(mesh, solve):
    expected = jax.vmap(solve)(VALUES)
    assert np.all(np.isfinite(expected)) and np.ptp(expected) > 0
    np.testing.assert_allclose(jax.vmap(solve)(split(VALUES, mesh)), expected, rtol=1e-6)


@pytest.mark.long
def test_gradients_under_jit_with_the_mesh_set(mesh):
    with jax.set_mesh(mesh):
        found = jax.jit(jax.vmap(jax.grad(listed)))(split(VALUES, mesh))
    assert found.sharding.spec == jax.P("lanes")
    plain = jax.vmap(listed)
    np.testing.assert_allclose(found, (plain(VALUES + 1e-4) - plain(VALUES - 1e-4)) / 2e-4, rtol=1e-3)


@pytest.mark.parametrize("current", [False, True])
@pytest.mark.long
def test_a_sweep_of_a_solver_that_reads_sharded_outcomes(mesh, current):
    faces = np.arange(1.0, 7)

    def distance(features):
        return lambda mean: tx.telic_distance(
            tx.FiniteExperiences(np.log(np.full(6, 1 / 6)), features), tx.TelicState(mean, mean)
        )

    with jax.set_mesh(mesh) if current else contextlib.nullcontext():
        results = tx.sweep(distance(split(faces, mesh)), {"mean": [3.5, 4.5, 6]})
    np.testing.assert_allclose(results.value, [0, 0.17817837, np.log(6)], atol=1e-6)
