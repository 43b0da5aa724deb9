"""Fitting learners, inferring goals, and the measures of behavior."""

import jax
import numpy as np

import telicjax as tx
from experiments.benchmarks import behavior_baselines as baselines
from experiments.benchmarks.harness import Row, measure, measure_once
from telicjax.behavior.comparison import LEARNERS

KEY = jax.random.key(0)


def fitting_rows(episodes):
    """Each learner beside the SciPy loop, on two arms and one episode a subject."""
    actions, rewards, mask = map(np.asarray, (episodes.actions, episodes.rewards, episodes.mask))
    subjects = [(a[m], r[m].astype(float)) for a, r, m in zip(actions, rewards, mask, strict=True)]
    for name, learner in LEARNERS.items():
        model, loss = learner(), baselines.LOSSES[name]
        ours = measure(lambda model: tx.fit_model(model, episodes, key=KEY), model)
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
