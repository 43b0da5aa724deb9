"""Searches from policies that all but never take the best action, against exponential tilts in NumPy."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr

import telicjax as tx

LANES, ARMS = 300, 4


def tilted(log_probs, wins, strength):
    """The mean chance of winning under each lane's tilt, and the tilt's divergence."""
    log_tilt = log_softmax(log_probs + strength[:, None] * (wins - wins.max(1, keepdims=True)), 1)
    return np.sum(np.exp(log_tilt) * [wins, log_tilt - log_probs], 2)


def tilted_until(log_probs, wins, which, target):
    low, high = np.full(LANES, -25.0), np.full(LANES, 25.0)
    for _ in range(60):
        middle = (low + high) / 2
        short = tilted(log_probs, wins, np.exp(middle))[which] < target
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return tilted(log_probs, wins, np.exp(low))


@pytest.mark.parametrize(
    ("search", "dtype"),
    [("distance", np.float32), ("nearest", np.float32), ("value", np.float64)],
    indirect=["dtype"],
)
@pytest.mark.long
def test_no_bandit_lane_is_wrong_and_converged(search, dtype):
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(LANES, ARMS)) * rng.choice([1, 5, 8, 12], (LANES, 1))).astype(dtype)
    wins = rng.uniform(0.02, 0.98, (LANES, ARMS)).astype(dtype)
    log_probs = log_softmax(logits.astype(float), 1)
    start = np.sum(np.exp(log_probs) * wins, 1)
    lower = (start + rng.uniform(0.01, 0.99, LANES) * (wins.max(1) - start)).astype(dtype)
    needed = tilted_until(log_probs, wins, 0, lower)[1]
    deltas = (np.maximum(needed, 0.01) * 10 ** rng.uniform(-1, 1, LANES)).astype(dtype)
    reached = tilted_until(log_probs, wins, 1, deltas)[0]

    def solve(logits, wins, lower, delta):
        def pulls(logits):
            return tx.BanditExperiences(jax.nn.softmax(logits), tx.Bandit(wins))

        if search == "nearest":
            found = tx.nearest_policy(pulls, logits, tx.TelicState(lower))
            return found.complexity, found.status
        found = tx.best_policy(
            pulls, logits, tx.Goal() if search == "value" else tx.TelicState(lower), delta=delta
        )
        return found.value, found.status

    found, status = jax.jit(lambda *lanes: jax.lax.map(lambda lane: solve(*lane), lanes))(
        logits, wins, lower, deltas
    )
    met = np.maximum(lower, reached)
    distance = rel_entr(met, reached) + rel_entr(1 - met, 1 - reached)
    expected = {"value": reached, "distance": distance, "nearest": needed}[search]
    error = 1e-5 if dtype is np.float32 else 1e-9
    allowed = error * (1 + 10 * expected)
    if search == "nearest":  # The bound itself is met only to rounding error.
        allowed += tilted_until(log_probs, wins, 0, lower + error)[1] - needed
    solved = np.asarray(status) == tx.Status.CONVERGED
    assert solved.mean() >= 0.99 and tx.Status.INFEASIBLE not in status.tolist()
    assert np.all((np.abs(np.asarray(found) - expected) <= allowed)[solved])


@pytest.mark.long
def test_a_branch_is_entered_that_is_the_worse_one_until_its_last_choice_improves():
    successors = np.array([[1, 2], [3, 4], [3, 4], *[[5, 6]] * 4])[:, None].repeat(3, 1)
    odds = np.zeros((7, 3))
    odds[:5] = [[1, 1, 0], [0, 0, 1], [0, 0, 0], [0.3415, 0.38085, 0.40486], [0.71688, 0.09791, 0.32339]]
    env = tx.Environment(successors, np.stack([1 - odds, odds], -1), np.eye(7)[0])
    logits = np.zeros((7, 3))
    logits[:3] = [[2.07531, 4.74215, 1.42106], [0.69395, 4.60839, 8.80548], [5.71619, 6.62512, 2.66103]]
    logits[3:5] = [[7.97871, 7.99738, 7.57455], [7.58516, 8.96286, 7.11477]]

    def episodes(logits):
        return tx.MarkovExperiences(tx.TabularPolicy(logits), env, np.eye(7)[:, 6:], 3)

    found = tx.nearest_policy(episodes, logits, tx.TelicState(0.6129536))
    assert found.converged and found.complexity == pytest.approx(2.971315, abs=1e-3)  # by soft Bellman


@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
@pytest.mark.long
def test_a_rare_action_is_found_that_pays_only_after_another_rare_action(dtype):
    successors = np.array([[1, 2], [1, 1], [2, 2]])[..., None]
    done = np.broadcast_to(np.arange(3)[:, None, None] > 0, successors.shape)
    env = tx.Environment(successors, np.ones(successors.shape), [1.0, 0, 0], done=done)
    rewards, logits = np.array([[0, 0], [0.5, 0.5], [0, 1]]), np.array([[0, -16.0], [0, 0], [0, -12]])

    def episodes(logits):
        return tx.MarkovExperiences(tx.TabularPolicy(logits), env, rewards[..., None], 2)

    log_probs = log_softmax(logits, 1)
    log_paths = (log_probs[0][:, None] + log_probs[1:]).ravel()
    log_best = log_softmax(log_paths + 58 * rewards[1:].ravel())
    found = tx.best_policy(episodes, logits, tx.Goal(), delta=np.exp(log_best) @ (log_best - log_paths))
    assert found.converged
    assert float(found.value) == pytest.approx(np.exp(log_best) @ rewards[1:].ravel(), abs=1e-4)
