"""Goals by subject with their intervals, and the intervals alone."""

import numpy as np
import scipy.stats

import telicjax as tx
from experiments.benchmarks import behavior_baselines as baselines
from experiments.benchmarks.behavior import maze_paths
from experiments.benchmarks.harness import Row, measure, measure_once


def goals():
    """The baseline makes the same three fits a subject: to all paths, and to alternate ones."""
    layouts, paths = maze_paths(2, 10)
    subject, condition = np.arange(len(paths)) % 20, np.asarray(paths.condition)
    states, actions = np.asarray(paths.states), np.asarray(paths.actions)
    cohort = tx.Cohort(tx.Episodes(states, actions, subject=subject, condition=condition))

    def fit(chosen):
        counts = np.zeros((len(layouts), layouts[0].n_states, 4))
        np.add.at(counts, (condition[chosen, None], states[chosen], actions[chosen]), 1)
        return baselines.infer_weights(layouts, counts, 0.95, 1e-3)[0]

    def baseline():
        own = (np.flatnonzero(subject == who) for who in range(20))
        return np.array([[fit(chosen) for chosen in (both, both[::2], both[1::2])] for both in own])[:, 0]

    ours, theirs = measure(lambda: cohort.infer_goal(layouts, discount=0.95)), measure_once(baseline)
    apart = np.abs(ours.result.values("weights")[:, 0, 0] - theirs.result).max()
    job = "goals and costs of 20 subjects, 2 layouts of 100 states"
    yield Row(job, "eager", ours, "SciPy L-BFGS-B on sparse LU", theirs, f"weights within {apart:.0e}")


def intervals():
    first, second = np.random.default_rng(0).normal(size=(2, 50, 200))

    def gap(first, second, axis):
        return first.mean(axis) - second.mean(axis)

    ours = measure(tx.mean_interval, first, second)
    theirs = measure(
        lambda: scipy.stats.bootstrap((first, second), gap, n_resamples=2000, method="percentile", rng=0)
    )
    apart = np.abs(np.subtract(ours.result[1:], theirs.result.confidence_interval)).mean()
    accuracy = f"ends {apart:.2f} apart on average; the standard error is 0.2"
    yield Row(
        "200 differences of two groups of 50", "eager", ours, "SciPy percentile bootstrap", theirs, accuracy
    )


JOBS = {job.__name__: job for job in (goals, intervals)}
