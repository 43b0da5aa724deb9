"""How often do a cohort's 95% intervals hold the truth? python -m experiments.cohort_coverage [MEASURE ...]

Two groups of 300 simulated subjects are measured in two periods. Their skills are log-normal and their true
values are computed here. Samples of subjects are then drawn, and each interval is checked against the
population's true mean, so a measure's bias counts against it.
"""

import sys

import jax
import numpy as np
from scipy.special import rel_entr, softmax
from scipy.stats import binom

import telicjax as tx
from telicjax.studies.cohorts.trade_off import single_choices

POOL, SAMPLES, SIZES = 300, 1000, (3, 5, 10, 30)
CELLS = 2 * POOL * 2


def skills(random):
    """For each subject and period, flattened. The second group and the second period are stronger."""
    own = random.lognormal(0, 0.3, (2, POOL, 1)) * random.lognormal(0, 0.1, (2, POOL, 2))
    return (own * np.array([1, 1.3])[:, None, None] * np.array([1, 1.2])).ravel()


def choose(probs, random):
    return np.sum(probs.cumsum(-1)[..., :-1] < random.random((*probs.shape[:-1], 1)), -1)


def cohort(states, actions, rewards=None):
    """From equally many episodes for each subject and period, in that order."""
    subject, period = np.divmod(np.arange(len(actions)) * CELLS // len(actions), 2)
    return tx.Cohort(tx.Episodes(states, actions, rewards=rewards, subject=subject), period=period)


def complexity(random):
    probs = softmax(1.5 * skills(random)[:, None, None] * np.eye(3), -1)
    states = random.integers(0, 3, (CELLS, 60))
    actions = choose(probs[np.arange(CELLS)[:, None], states], random)
    found = cohort(states, actions, 1.0 * (states == actions)).policy_complexity()
    yield "complexity, 60 trials", found.values("complexity"), rel_entr(probs, 1 / 3).sum(-1).mean(-1)


def distance(random):
    rate, seen, wins = (
        1 - np.exp(-0.7 * skills(random)),
        np.minimum(np.arange(1, 31), 10)[:, None],
        np.arange(11),
    )
    rewards = 1.0 * (random.random((CELLS, 30)) < rate[:, None])
    found = cohort(None, 0 * rewards, rewards).telic_progress(
        tx.TelicState(0.8), window=10, feature_range=np.array([0, 1])
    )
    recent = np.minimum((wins + 0.5) / (seen + 1), 0.8)
    each = binom.pmf(wins, seen, rate[:, None, None]) * (rel_entr(0.8, recent) + rel_entr(0.2, 1 - recent))
    yield "telic distance, 30 trials", found.values("distance"), each.sum(-1).mean(-1)


def trade_off(random):
    features = np.reshape(np.meshgrid(*[[-1, -0.2, 0.2, 1]] * 2), (2, -1))
    rewards, beta = np.stack([-features, features], -1) / 2, 2 * skills(random)
    probs = np.full((CELLS, *rewards.shape), 0.5)
    for _ in range(500):
        prior = 0.7 * np.log(probs.mean(2, keepdims=True)) + 0.3 * np.log(probs.mean(1, keepdims=True))
        probs = softmax(prior + beta[:, None, None, None] * rewards, -1)
    probs, (goals, states) = 0.95 * probs + 0.025, random.integers(0, [[2], [16]], (2, CELLS * 400))
    actions = choose(probs[np.arange(CELLS).repeat(400), goals, states], random)
    found = cohort(states[:, None], actions[:, None]).fit_trade_off(single_choices(rewards), goals)
    print(*found.notes, sep="\n", file=sys.stderr)
    information = rel_entr(probs, probs.mean(2, keepdims=True)).sum(-1).mean((1, 2))
    yield "state information, 400 trials", found.values("state_information"), information
    yield "log beta, 400 trials", found.values("log_beta"), np.log(beta)


def walks(env, heights, paths, random):
    """Paths of 20 moves under each height of reward on cell 5, and the mean true `KL(π ‖ π₀)` along them."""
    successors, legal = np.asarray(env.successors)[..., 0], np.asarray(env.legal)
    default, values = legal / legal.sum(1, keepdims=True), np.zeros((len(heights), 16))
    for _ in range(200):
        tilted = default * np.exp(0.9 * values[:, successors])
        values = heights[:, None] * (np.arange(16) == 5) + np.log(tilted.sum(-1))
    probs, owner = tilted / tilted.sum(-1, keepdims=True), np.arange(len(heights)).repeat(paths)
    states, actions = [random.integers(0, 16, len(owner))], []
    for _ in range(20):
        actions.append(choose(probs[owner, states[-1]], random))
        states.append(successors[states[-1], actions[-1]])
    states = np.stack(states[:-1], 1)
    costs = rel_entr(probs, default).sum(-1)[owner[:, None], states].reshape(len(heights), -1).mean(1)
    return states, np.stack(actions, 1), costs


def goal(random):
    env = tx.grid_layouts(np.ones((1, 4, 4), bool))[0]
    for paths in (20, 4):
        states, actions, costs = walks(env, heights := skills(random), paths, random)
        found = cohort(states, actions).infer_goal(env, discount=0.9)
        print(*found.notes, sep="\n", file=sys.stderr)
        yield f"goal's cost, {20 * paths} moves", found.values("cost"), costs
        # A constant changes no choice, so the weights have a mean of 0.
        yield f"goal's weight, {20 * paths} moves", found.values("weights")[..., 5], heights * 15 / 16


def pooled(random):
    """Pooled fits depend on the whole sample, so 100 samples of 5 a group are fitted as conditions."""
    env, population = tx.grid_layouts(np.ones((1, 4, 4), bool))[0], skills(random).reshape(2, POOL, 2)
    heights = population[np.arange(2)[:, None, None], random.integers(0, POOL, (2, 5, 100))]
    states, actions, _ = walks(env, heights.ravel(), 4, random)
    subject, sample, period, _ = np.unravel_index(np.arange(len(states)), (10, 100, 2, 4))
    episodes = tx.Episodes(states, actions, subject=subject, condition=sample)
    found = tx.Cohort(episodes, group=np.arange(10) // 5, period=period).infer_goal(
        env, discount=0.9, pooled=True
    )
    truth = np.reshape(walks(env, population.ravel(), 20, random)[2], (2, POOL, 2)).mean(1)
    truth = np.vstack([truth, truth[1] - truth[0]])
    truth = np.column_stack([truth, truth.mean(1), truth[:, 1] - truth[:, 0]])[:, None]
    _, lower, upper = found.dataset["cost_estimate"].values[:, :, :100]
    held = (lower <= truth) & (truth <= upper)
    shares = " / ".join(
        f"{100 * part.mean():.0f}" for part in (held[:2, :, :2], held[2, :, :2], held[:2, :, 3])
    )
    print(f"| goal's cost, 80 moves, pooled | | | {shares} | | |", *found.notes)
    return ()


def coverage(values, truth, size, random, interval=tx.mean_interval):
    """Of the first group's mean, of the difference between the groups, and of the first group's change."""
    first, second = (own[random.integers(0, POOL, (size, SAMPLES))] for own in values)
    claims = [(interval(first[..., 0]), truth[0, 0])]
    if interval is tx.mean_interval:
        claims.append((interval(second[..., 0], first[..., 0]), truth[1, 0] - truth[0, 0]))
        claims.append((interval(first[..., 1] - first[..., 0]), truth[0, 1] - truth[0, 0]))
    return " / ".join(
        f"{100 * np.mean((low <= true) & (true <= high)):.0f}" for (_, low, high), true in claims
    )


def main(names):
    print("| measure | bias |", " | ".join(f"{size} subjects" for size in SIZES), "|")
    for measure in (complexity, distance, trade_off, goal, pooled):
        random = np.random.default_rng(0)
        for name, values, truth in (
            measure(random) if measure.__name__ in (names or [measure.__name__]) else ()
        ):
            values, truth = values.reshape(2, POOL, 2), truth.reshape(2, POOL, 2).mean(1)
            bias = f"{np.nanmean(values) - truth.mean():+.3f} on {truth.mean():.3f}"
            cells = [coverage(values, truth, size, random) for size in SIZES]
            print(f"| {name} | {bias} |", " | ".join(cells), "|")
            if measure is complexity:
                cells = [coverage(values, truth, size, random, percentile) for size in SIZES]
                print("| the same by `bootstrap_interval` | |", " | ".join(cells), "|")


def percentile(values):
    return map(np.asarray, tx.bootstrap_interval(values, key=jax.random.key(0), n_resamples=1000))


if __name__ == "__main__":
    main(sys.argv[1:])
