import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import telicjax as tx

KEY, ADAM = jax.random.key(0), optax.adam(0.1)
# A sure 0.6, a lottery of mean 0.3, and an arm that the policy never pulls.
ODDS = np.array([[0, 1, 0, 0], [0, 0, 0.01, 0.99], [0, 0, 0, 1]])
ENV = tx.Environment.from_dense(np.tile(ODDS, (4, 1, 1)), [1, 0, 0, 0])
PRIZES = np.array([[0], [0.6], [30], [0]])
START = tx.TabularPolicy(np.tile([0, 0, -np.inf], (4, 1)))


def mean(policy):
    return policy.probs[..., 0, :] @ ODDS @ PRIZES[:, 0]


def sampled(policy, key=KEY):
    return tx.SampledExperiences(policy, ENV, PRIZES, 1, key=key, n_samples=512)


def from_rollouts(state, key, optimizer=ADAM, **options):
    return tx.learn_from_rollouts(START, ENV, PRIZES, 1, state, optimizer, key=key, steps=200, **options)


def by_learn_policy(state, key):
    return tx.learn_policy(sampled, START, state, ADAM, key=key, steps=200)


@pytest.mark.parametrize("learn", [from_rollouts, by_learn_policy])
@pytest.mark.long
def test_a_lucky_batch_is_not_convergence(learn):
    goals = np.append(np.full(10, 0.58), 0.61)
    result = jax.vmap(lambda goal, key: learn(tx.TelicState(goal), key))(goals, jax.random.split(KEY, 11))
    assert result.converged.tolist() == [True] * 10 + [False]
    assert np.all(mean(result.policy)[:10] >= 0.58) and np.all(result.residual[:10] == 0)


@pytest.mark.long
def test_a_tolerance_bounds_the_true_distance():
    exact = functools.partial(tx.MarkovExperiences, env=ENV, features=PRIZES > 0, horizon=1)
    state = tx.TelicState(1.0)
    loose, strict = (
        tx.learn_from_rollouts(START, ENV, PRIZES > 0, 1, state, ADAM, key=KEY, steps=60, tolerance=tolerance)
        for tolerance in (0.1, 1e-5)
    )
    assert loose.converged and 0.01 < -np.log(exact(loose.policy).moments[0]) <= loose.residual <= 0.1
    assert strict.status == tx.Status.STEP_LIMIT and strict.residual > 1e-5


def test_one_fixed_sample_is_no_evidence():
    result = tx.learn_policy(sampled(START).reweighted, START, tx.TelicState(0.1), ADAM, steps=2)
    assert result.status == tx.Status.TOO_FEW_SAMPLES and result.distances[-1] == 0


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.chain(optax.polyak_sgd(10.0), optax.contrib.reduce_on_plateau(patience=20)),
    ],
    ids=["lbfgs", "polyak on a plateau"],
)
@pytest.mark.long
def test_optimizers_that_need_the_loss_learn_policies_and_proposals(optimizer):
    """A mean of 10 after four steps is 12.5 nats away, and a step of mean 2.5 makes it common."""
    learned = from_rollouts(tx.TelicState(0.58), KEY, optimizer)
    assert learned.converged and mean(learned.policy) >= 0.58
    walk = tx.Simulator(lambda key: jnp.zeros(()), lambda key, x, move: (x + move, False))
    task = tx.GaussianPolicy(), walk, lambda episode: episode.states[-1], 4, tx.TelicState(10.0)
    adapted = tx.adapt_proposal(*task, optimizer, key=KEY, steps=200, n_samples=1024)
    assert adapted.converged and float(adapted.proposal.mean) == pytest.approx(2.5, abs=0.3)


@pytest.mark.long
def test_a_proposal_that_works_only_in_lucky_batches_has_not_converged():
    """The prize comes 20 times in 4,000 episodes on average, so about every other batch is enough."""
    task = START, ENV, PRIZES > 1, 1, tx.TelicState(1.0), ADAM

    def adapt(key):
        return tx.adapt_proposal(*task, key=key, steps=0, n_samples=4000)

    assert not jax.vmap(adapt)(jax.random.split(KEY, 20)).converged.any()


@pytest.mark.parametrize("learn", [tx.learn_from_rollouts, tx.adapt_proposal])
def test_a_policy_with_no_arrays_of_its_own_is_refused(learn):
    logits = jnp.zeros(3)
    bins = tx.Representation([tx.TelicState(1.0)])
    for policy in (
        lambda state: logits,
        functools.partial(lambda logits, state: logits, logits),
        tx.TelicStatePolicy(lambda seen: logits, bins, lambda state, action, arrival: action),
    ):
        with pytest.raises(ValueError, match="no floating-point array"):
            learn(policy, ENV, PRIZES, 1, tx.TelicState(0.58), ADAM, key=KEY, steps=1)


@pytest.mark.long
def test_learning_sees_todays_features_progress_policy_and_schedule_without_recompiling(caplog):
    """No episode meets the state, so one step of descent moves toward the arm that `progress` likes."""
    today = {"liked": 0, "rate": 1.0, "bias": np.zeros(3), "prize": 0.0}
    policy = eqx.Partial(lambda logits, state: logits + today["bias"], jnp.zeros(3))
    optimizer = optax.sgd(lambda step: today["rate"])

    def features(episode):
        return today["prize"] + 0.0 * episode.actions.sum()

    def progress(episode):
        return episode.actions[0] == today["liked"]

    def learn():
        task = policy, ENV, features, 1, tx.TelicState(1.0), optimizer
        return tx.learn_from_rollouts(*task, key=KEY, steps=1, progress=progress)

    np.testing.assert_allclose(learn().policy.args[0], [2 / 3, -1 / 3, -1 / 3], atol=0.07)
    today |= {"liked": 1, "rate": 2.0}
    today["bias"][2] = -50
    with jax.log_compiles():
        moved = learn().policy.args[0]
        today["prize"] = 2.0
        assert learn().converged
    np.testing.assert_allclose(moved, [-1, 1, 0], atol=0.14)
    assert "_descend" not in "".join(line for line in caplog.messages if line.startswith("Compiling"))
