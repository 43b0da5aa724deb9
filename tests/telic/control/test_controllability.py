import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit, logit, rel_entr

import telicjax as tx
from telicjax.core import widths
from telicjax.telic.control.solver import steps

CENTRES = [0.2568664, 0.46482323, 0.68645574, 0.87722297]
TARGET = [tx.TelicState(0.9, 1.0)]


def coin(log_odds):
    return tx.FiniteExperiences(jax.nn.log_sigmoid(jnp.stack([-log_odds, log_odds])), [0, 1])


def binary_kl(q, p):
    return rel_entr(q, p) + rel_entr(1 - q, 1 - p)


def furthest(p, delta):
    return brentq(lambda q: binary_kl(q, p) - delta, p, 1)


def recheck(result, delta, divergence=None, moments=None, tolerance=0.0):
    """Verify every chain in NumPy, by default for the coin."""
    divergence = divergence or (lambda new, old: binary_kl(expit(np.float64(new)), expit(np.float64(old))))
    moments = moments or (lambda log_odds: expit(np.float64(log_odds)))
    for state, chain, reached in zip(result.states, result.chains, result.reachable, strict=True):
        assert bool(chain) == reached
        assert all(divergence(new, old) <= delta for old, new in itertools.pairwise(chain))
        if chain:
            assert np.all(np.asarray(state.lower) - tolerance <= moments(chain[-1]))
            assert np.all(moments(chain[-1]) <= np.asarray(state.upper) + tolerance)


def test_the_reference_splits(dtype):
    result = tx.make_controllable(coin, jnp.asarray(logit(0.1)), TARGET, delta=0.1, epsilon=0.02)
    assert result.controllable and result.converged and result.inserted == [True] * 4 + [False]
    bounds = np.array([(state.lower[0], state.upper[0]) for state in result.states[:4]])
    expected = np.add.outer(CENTRES, [-0.02, 0.02])
    np.testing.assert_allclose(bounds, expected, atol=2e-5 if dtype is np.float32 else 1e-7)
    assert [len(chain) for chain in result.chains] == [2, 3, 4, 5, 6]
    recheck(result, 0.1)


def test_a_split_representation_is_reachable_and_the_bare_target_is_not():
    alone = tx.reachable_states(coin, logit(0.1), TARGET, delta=0.1)
    assert alone.reachable == [False] and alone.reasons == [tx.Reason.NOT_FOUND] and alone.converged
    assert alone.distances[0] == pytest.approx(binary_kl(0.9, CENTRES[0]), rel=1e-6)
    states = tx.make_controllable(coin, logit(0.1), TARGET, delta=0.1, epsilon=0.02).states
    result = tx.reachable_states(coin, logit(0.1), states, delta=0.1)
    assert result.controllable
    recheck(result, 0.1)


def test_a_result_prints_its_counts_and_why_a_state_was_missed():
    result = tx.make_controllable(coin, logit(0.1), [*TARGET, tx.TelicState(2, 3)], delta=0.1, epsilon=0.02)
    title, counts, missed, *_, advice = str(result).splitlines()
    assert title.startswith("Reachability: INFEASIBLE") and "Check delta" in advice
    assert counts == "  states reached: 5 of 6, inserted: 4, steps in the longest chain: 5"
    assert missed.startswith("  states [5], least distance inf: infeasible")


def test_the_last_step_leaves_an_inserted_state_that_overlaps_the_target():
    result = tx.make_controllable(coin, logit(0.1), TARGET, delta=0.1, epsilon=0.05)
    assert [int(result.representation.index(coin(chain[-1]))) for chain in result.chains] == [0, 1, 2, 3, 4]


@pytest.mark.long
def test_a_state_is_left_from_its_far_edge():
    states = [tx.TelicState(0.2, 0.24), tx.TelicState(0.43, 0.44), tx.TelicState(0.8, 1.0)]
    assert furthest(0.2, 0.1) < 0.43 < furthest(0.24, 0.1) and furthest(0.1, 0.1) > 0.24
    result = tx.reachable_states(coin, logit(0.1), states, delta=0.1)
    assert result.reachable == [True, True, False]
    recheck(result, 0.1)


@pytest.mark.parametrize("seed", range(6))
def test_reachability_of_random_intervals_matches_the_exact_answer(seed):
    rng = np.random.default_rng(seed)
    intervals, delta = np.sort(rng.uniform(0.1, 0.85, 12)).reshape(6, 2), rng.uniform(0.02, 0.12)
    expected, front = [], 0.08
    for low, high in intervals:
        expected.append(furthest(front, delta) >= low)
        front = min(furthest(front, delta), high) if expected[-1] else front
    result = tx.reachable_states(coin, logit(0.08), [tx.TelicState(*pair) for pair in intervals], delta=delta)
    assert result.reachable == expected
    recheck(result, delta)


def test_bins_are_made_controllable_in_both_directions_without_recompiling(monkeypatch):
    states = [tx.TelicState(0.0, 0.05), tx.TelicState(0.51, 0.54), tx.TelicState(0.9, 0.9)]
    tx.make_controllable(coin, 0.0, TARGET, delta=0.2, epsilon=0.01)
    monkeypatch.setattr(steps, "Family", None)  # which any new compilation would call
    result = tx.make_controllable(coin, 0.1, states, delta=0.005, epsilon=0.01)
    assert result.controllable and sum(result.inserted) > 15
    assert np.all(np.diff([state.lower[0] for state in result.states]) > 0)
    recheck(result, 0.005, tolerance=1e-8)


@pytest.mark.long
def test_lanes_run_side_by_side_as_on_an_accelerator_find_the_same_chains():
    states = [tx.TelicState(0.0, 0.05), tx.TelicState(0.2, 0.24), tx.TelicState(0.9, 1), tx.TelicState(2, 3)]
    with widths.forced(wide=True):
        result = tx.make_controllable(coin, logit(0.1), states, delta=0.1, epsilon=0.02)
    assert result.reasons[-1] == tx.Reason.INFEASIBLE and all(result.reachable[:-1])
    with widths.forced(wide=False):
        in_turn = tx.make_controllable(coin, logit(0.1), states, delta=0.1, epsilon=0.02)
    assert result.inserted == in_turn.inserted
    np.testing.assert_allclose(*(np.concatenate(r.chains[:-1]) for r in (result, in_turn)), atol=1e-6)
    recheck(result, 0.1)


def pulls(left):
    return tx.BanditExperiences(jnp.stack([left, 1 - left]), tx.Bandit([0.8, 0.3], horizon=10))


@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
@pytest.mark.long
def test_the_papers_bandit_with_a_bare_probability_as_policy(dtype):
    options = {"delta": 0.02, "epsilon": 0.2, "per_step": True}
    result = tx.make_controllable(pulls, 0.5, [tx.TelicState(lower=7.8)], **options)
    assert result.controllable and sum(result.inserted) == 5
    recheck(result, 0.02, lambda new, old: binary_kl(float(new), float(old)), lambda p: 3 + 5 * float(p))

    beyond = tx.make_controllable(pulls, 0.5, [tx.TelicState(lower=9.0)], **options)
    assert beyond.reasons == [tx.Reason.INFEASIBLE] and beyond.lower_bounds == [np.inf]
    # A mere list of one pull's outcomes has no causal form to prove that with.
    beyond = tx.make_controllable(
        lambda p: pulls(p).pull, 0.5, [tx.TelicState(0.9)], delta=0.02, epsilon=0.02
    )
    assert beyond.reasons == [tx.Reason.NO_PROGRESS] and beyond.steps < 20
    assert beyond.distances[0] == pytest.approx(binary_kl(0.9, 0.8), rel=1e-3)


@pytest.mark.long
def test_a_dictionary_of_arrays_with_two_features():
    def coins(policy):
        first, second = (jax.nn.log_softmax(policy[name]) for name in ("first", "second"))
        return tx.FiniteExperiences((first[:, None] + second[None]).ravel(), [[0, 0], [0, 1], [1, 0], [1, 1]])

    def heads(policy):
        return expit([np.diff(policy[name])[0] for name in ("first", "second")])

    policy = {"first": np.zeros(2), "second": np.array([0, -np.log(4)])}
    states = [tx.TelicState([0, 0.9], [0.05, np.inf])]
    result = tx.make_controllable(coins, policy, states, delta=0.1, epsilon=[0.01, 0.02])
    assert result.controllable and any(result.inserted)
    np.testing.assert_allclose(result.states[0].upper - result.states[0].lower, [0.02, 0.04])
    recheck(result, 0.1, lambda new, old: binary_kl(heads(new), heads(old)).sum(), heads)


@pytest.mark.parametrize(
    ("state", "options", "reason", "status"),
    [
        ((1.5, 2), {}, tx.Reason.INFEASIBLE, tx.Status.INFEASIBLE),
        ((0.9, 1), {"delta": 0}, tx.Reason.NO_BUDGET, tx.Status.INFEASIBLE),
        ((0.9, 1), {"max_splits": 0}, tx.Reason.SPLIT_LIMIT, tx.Status.STEP_LIMIT),
        ((0.9, 1), {"max_steps": 1}, tx.Reason.UNSOLVED, tx.Status.STEP_LIMIT),
        ((0.0, 0.2), {"delta": 0}, tx.Reason.REACHED, tx.Status.CONVERGED),
        ((1, 1), {"delta": np.inf}, tx.Reason.REACHED, tx.Status.CONVERGED),
    ],
)
def test_a_search_ends_at_once_with_its_reason(state, options, reason, status, dtype):
    options = {"delta": 0.1, "epsilon": 0.02} | options
    result = tx.make_controllable(coin, jnp.asarray(logit(0.1)), [tx.TelicState(*state)], **options)
    assert result.reasons == [reason] and result.steps <= 2
    assert result.status == status or (reason == tx.Reason.UNSOLVED and not result.converged)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"delta": -1}, "delta"),
        ({"delta": np.nan}, "delta"),
        ({"epsilon": -0.1}, "epsilon"),
        ({"states": []}, "states"),
        ({"states": TARGET[0]}, "states"),
        ({"states": TARGET * 1001}, "states"),
        ({"states": [tx.TelicState([0, 0])]}, "features"),
        ({"policy": np.nan}, "policy"),
        ({"policy": 1}, "policy"),
        ({"experiences_of": pulls, "policy": 1.5}, "experiences_of"),
    ],
)
def test_bad_input_is_named(changes, named):
    arguments = {"experiences_of": coin, "policy": 0.0, "states": TARGET, "delta": 0.1, "epsilon": 0.02}
    with pytest.raises(ValueError, match=named):
        tx.make_controllable(**arguments | changes)
