"""Reproduce Gershman and Lai's policy complexities for the trials of Collins et al. (2014).

python -m experiments.collins_complexity FOLDER, where the folder holds trials.csv and
published_subject_points.csv; docs/behavior.md describes them.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import telicjax as tx

COLUMNS = {
    "subject": "subno",
    "condition": "ns",
    "block": "block",
    "state": "stimseq",
    "action": "choice",
    "reward": "rew",
}


def main(folder):
    jax.config.update("jax_enable_x64", True)
    trials, published = (
        Path(folder, "trials.csv"),
        tx.read_table(Path(folder, "published_subject_points.csv")),
    )
    # The authors kept missed trials, as a fourth action that earns -1.
    kept = tx.Episodes.from_table(trials, **COLUMNS, action_labels=[-1, 1, 2, 3])
    theirs = tx.policy_complexity(kept, method="hutter")
    errors = [
        np.abs(published.pivot(index="subno", columns="ns", values=name).to_numpy() - ours).max()
        for name, ours in (("R_data", np.asarray(theirs.complexity)), ("V_data", np.asarray(theirs.reward)))
    ]
    print(
        f"{len(published)} points; largest error {errors[0]:.1e} in complexity and {errors[1]:.1e} in reward"
    )

    table = tx.TrialTable(trials, **COLUMNS, missing=-1)
    episodes, ours = table.episodes, tx.policy_complexity(table.episodes)
    print(f"{episodes.dropped.sum()} missed trials dropped; {np.sum(~ours.converged)} frontiers unsolved")
    columns = {"published": theirs.complexity, "jackknife": ours.complexity, "gap": ours.gap}
    intervals = {name: tx.mean_interval(values) for name, values in columns.items()}
    for i, size in enumerate(episodes.labels.condition):
        shown = (
            f"{name} {mean[i]:.3f} ({low[i]:.3f} to {high[i]:.3f})"
            for name, (mean, low, high) in intervals.items()
        )
        print(f"  set size {size}:", ", ".join(shown))
    groups = tx.Cohort(table, group="condition (HC=0,SZ=1)").policy_complexity()
    print(*groups.sentences("complexity", 3), *groups.sentences("gap", 3), sep="\n")
    return int(not np.max(errors) <= 1e-6)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
