"""Compare the three learners on 97 people who played a two-armed bandit (Dan and Loewenstein 2019).

python -m experiments.bandit_models FOLDER [--time], where the folder holds trials.csv; docs/learners.md
describes it. With --time, the fits are also timed beside a SciPy loop over subjects.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import telicjax as tx
from experiments.benchmarks.behavior import fitting_rows


def main(folder, timed):
    episodes = tx.Episodes.from_table(
        Path(folder, "trials.csv"),
        subject="subject",
        trial="trial_number",
        action="is_biased_choice",
        reward="observed_reward",
    )
    trials = int(episodes.mask.sum())
    print(f"{episodes.n_subjects} people, {trials} trials; guessing scores {-trials * np.log(2):.1f}")
    comparison = tx.compare_models(episodes, key=jax.random.key(0))
    print(comparison.summary().round(1).to_string())
    for name, fit in comparison.fits.items():
        recovery = tx.recover_parameters(fit, episodes, key=jax.random.key(1))
        for parameter, r in recovery.correlations.items():
            values, edge = np.asarray(fit.parameters[parameter]), fit.on_bound[parameter].sum()
            print(
                f"{name} {parameter}: median {np.median(values):.2f}, {edge} on a bound, recovery r = {r:.2f}"
            )
    for row in fitting_rows(episodes) if timed else ():
        ours, theirs = row.ours.seconds, row.theirs.seconds
        print(f"{row.job}: {ours:.3f} s against {theirs:.1f} s, {theirs / ours:.0f} times; {row.accuracy}")


if __name__ == "__main__":
    usable = len(sys.argv) > 1 and sys.argv[2:] in ([], ["--time"])
    sys.exit(main(sys.argv[1], timed=len(sys.argv) > 2) if usable else __doc__)
