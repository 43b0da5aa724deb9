"""Fitting learners, inferring goals, and the measures of behavior."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import scipy.optimize

import telicjax as tx
from experiments.benchmarks import behavior_baselines as baselines
from experiments.benchmarks.harness import Row, measure, measure_once
from telicjax.behavior.learners.comparison import LEARNERS

KEY = jax.random.key(0)


def fitting_rows(episodes, losses=baselines.LOSSES):
    """Each learner beside the SciPy loop, on two arms and one episode a subject."""
    actions, rewards, mask = map(np.asarray, (episodes.actions, episodes.rewards, episodes.mask))
    subjects = [(a[m], r[m].astype(float)) for a, r, m in zip(actions, rewards, mask, strict=True)]
    for name, loss in losses.items():
        model = LEARNERS[name]()
        ours = measure(lambda model: tx.fit_model(model, episodes, key=KEY, n_starts=10), model)
        theirs = measure_once(baselines.fit_each_subject, loss, list(model.bounds.values()), subjects, 10)
        # Both answers are scored by the baseline's likelihood, in float64.
        fitted = np.array([ours.result.parameters[parameter] for parameter in model.bounds], float).T
        gain = (
            np.array([-loss(x, *subject) for x, subject in zip(fitted, subjects, strict=True)])
            - theirs.result
        )
        yield Row(
            f"fit {name}, {len(subjects)} subjects × 10 starts",
            "eager",
            ours,
            "SciPy L-BFGS-B for each subject",
            theirs,
            f"log-likelihood {gain.sum():+.2f} in all; {np.sum(gain > 0.01)} subjects better and "
            f"{np.sum(gain < -0.01)} worse by 0.01",
        )


def bandit_players(subjects, trials):
    """Q-learners of all kinds, on arms that pay a sixth and a third of the time."""
    learner = tx.QLearner(*np.random.default_rng(0).uniform([0, 0], [1, 10], (subjects, 2)).T)
    return tx.simulate_choices(learner, [1 / 6, 1 / 3], trials, key=KEY)


def fit():
    yield from fitting_rows(bandit_players(97, 100))


def fit_rivals():
    yield from fitting_rows(bandit_players(97, 100), baselines.RIVAL_LOSSES)


def curves():
    episodes, odds = bandit_players(97, 100), np.repeat(np.float32([[0.2, 0.8], [0.8, 0.2]]), 50, 0)
    values = np.random.default_rng(0).uniform([0, 0], [1, 10], (97, 2)).T.astype(np.float32)
    model = tx.QLearner(*values)
    ours = measure(lambda: tx.predictive_curves(model, episodes, key=KEY, draws=1000, win_probs=odds))
    theirs = measure(baselines.q_learning_curves, *values, odds, 1000)
    apart = np.abs(ours.result.simulated["reward"][:, 0].mean(0) - theirs.result[:, 0].mean(1)).max()
    job = "predictive curves, 97 subjects × 1,000 draws"
    yield Row(job, "eager", ours, "NumPy, all draws at once", theirs, f"mean rewards within {apart:.3f}")


def fit_large():
    episodes = bandit_players(1000, 100)
    ours = measure(jax.jit(lambda key: tx.fit_model(tx.QLearner(), episodes, key=key)), KEY)
    yield Row("fit q-learning, 1,000 subjects × 10 starts", "jit", ours, accuracy=solved(ours.result))


def solved(result):
    return f"{np.sum(result.converged):,} of {np.size(result.converged):,} converged"


def maze_paths(count, side):
    """Layouts with random walls, and paths through them toward one cell."""
    free = np.random.default_rng(0).random((count, side, side)) > 0.2
    free[:, side // 3, side // 3] = True
    layouts, rewards = tx.grid_layouts(free), 2.0 * (np.arange(side**2) == side // 3 * (side + 1))
    logits = tx.goal_policy(rewards, layouts, discount=0.95).logits
    paths = [
        tx.rollout(tx.TabularPolicy(z), env, 20, key=KEY, n_samples=side**2)
        for z, env in zip(logits, layouts, strict=True)
    ]
    states, actions = (
        np.concatenate([p.states[:, :-1] for p in paths]),
        np.concatenate([p.actions for p in paths]),
    )
    return layouts, tx.Episodes(states, actions, condition=np.arange(count).repeat(side**2))


def inference_row(layouts, episodes):
    def baseline():
        counts = np.zeros((len(layouts), layouts[0].n_states, 4))
        np.add.at(counts, (np.asarray(episodes.condition)[:, None], episodes.states, episodes.actions), 1)
        return baselines.infer_weights(layouts, counts, 0.95, 1e-3)

    ours, theirs = (
        measure(lambda: tx.infer_goal(episodes, layouts, discount=0.95)),
        measure(baseline, repeats=3),
    )
    loss = 1e-3 * np.sum(ours.result.weights**2) - ours.result.log_likelihood_per_step
    apart = np.abs(ours.result.weights - theirs.result[0]).max()
    accuracy = f"loss {loss - theirs.result[1]:+.0e}, weights within {apart:.0e}"
    job = f"infer a goal, {len(layouts)} layouts of {layouts[0].n_states:,} states"
    return Row(job, "eager", ours, "SciPy L-BFGS-B on sparse LU", theirs, accuracy)


def inference():
    layouts, episodes = maze_paths(25, 10)
    yield inference_row(layouts, episodes)
    yield inference_row(*maze_paths(10, 50))

    def weight(discount):
        return tx.infer_goal(episodes, layouts, discount=discount).weights[33]

    job = "infer a goal, 25 layouts of 100 states"
    yield Row(job, "jit", measure(jax.jit(weight), 0.95))
    yield Row(job, "grad", measure(jax.jit(jax.grad(weight)), 0.95))
    yield Row(f"{job}, 8 discounts", "vmap", measure(jax.jit(jax.vmap(weight)), np.linspace(0.8, 0.95, 8)))


def trade_off_choices(count):
    """Episodes, tasks and goals, with choices made at beta 0.3 and alpha 0.6."""
    env, random = tx.GridWorld.rooms(2, 2).environment, np.random.default_rng(0)
    tasks = tx.TaskFamily.navigation(env, np.arange(0, env.n_states, 8))
    edges = np.cumsum(tx.relevant_information(tasks, beta=0.3, alpha=0.6).policy.probs, -1)[..., :-1]
    aims, states = random.integers(0, tasks.n_goals, count), random.integers(0, env.n_states, (count, 20))
    actions = np.sum(edges[aims[:, None], states] < random.random((count, 20, 1)), -1)
    return tx.Episodes(states.reshape(-1, 1), actions.reshape(-1, 1)), tasks, tasks.goals[aims.repeat(20)]


def trade_off():
    ours = measure(tx.fit_trade_off, *trade_off_choices(1000))
    accuracy = f"beta {ours.result.beta:.3f} and alpha {ours.result.alpha:.3f}, simulated at 0.3 and 0.6"
    yield Row("fit beta and alpha, 104 states, 13 goals", "eager", ours, accuracy=accuracy)


def measures():
    random = np.random.default_rng(0)
    states, (subject, block) = random.integers(0, 6, (1000, 60)), np.divmod(np.arange(1000), 10)
    design = tx.Episodes(states, 0 * states, subject=subject, block=block)
    episodes = tx.simulate_choices(
        tx.QLearner(), np.eye(3)[random.integers(0, 3, (1000, 6))], design, key=KEY
    )
    ours = measure(tx.policy_complexity, episodes)
    yield Row("policy complexity and frontiers, 1,000 blocks", "eager", ours, accuracy=solved(ours.result))
    ours = measure(tx.telic_progress, episodes, tx.Representation.bins(0.2))
    yield Row("telic distance by trial, 60,000 trials", "eager", ours, accuracy=solved(ours.result))


def minimizer():
    targets = np.random.default_rng(0).uniform(0.5, 1.5, 1000)

    def valley(x, target):
        return 100 * (x[1] - x[0] ** 2) ** 2 + (target - x[0]) ** 2

    def with_gradient(x, target):
        bend = x[1] - x[0] ** 2
        return valley(x, target), np.array([-400 * x[0] * bend - 2 * (target - x[0]), 200 * bend])

    start = np.array([-1.2, 1.0])
    ours = measure(jax.jit(jax.vmap(lambda target: tx.minimize(valley, start, target).params[0])), targets)
    theirs = measure_once(
        lambda: [
            scipy.optimize.minimize(with_gradient, start, (t,), "L-BFGS-B", jac=True).x[0] for t in targets
        ]
    )
    errors = [np.abs(np.asarray(timing.result) - targets).max() for timing in (ours, theirs)]
    accuracy = "largest error {:.0e}, against {:.0e}".format(*errors)
    yield Row("minimize 1,000 Rosenbrock valleys", "vmap", ours, "SciPy L-BFGS-B", theirs, accuracy)


def table():
    rows = np.arange(1_000_000)
    state, action, reward = np.random.default_rng(0).integers(0, [[32], [4], [2]], (3, len(rows)))
    columns = {
        "subject": rows // 1000,
        "trial": rows % 1000,
        "state": state,
        "action": action,
        "reward": reward,
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trials.csv")
        pd.DataFrame(columns).to_csv(path, index=False)
        ours = measure(lambda: tx.Episodes.from_table(path, **{name: name for name in columns}))
    yield Row("read and check a table of 1,000,000 trials", "eager", ours)


JOBS = {
    job.__name__: job
    for job in (fit, fit_rivals, curves, fit_large, inference, trade_off, measures, minimizer, table)
}
