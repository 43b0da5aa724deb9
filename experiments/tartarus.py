"""Infer the unmarked goal of rats and people in the Tartarus maze (de Cothi et al. 2022).

python -m experiments.tartarus FOLDER, where the folder holds mazes.csv, rats_steps.csv and
humans_steps.csv; docs/goal-inference.md describes them.
"""

import sys
from pathlib import Path

import numpy as np

import telicjax as tx

GOAL, SIDE, DISCOUNT = 34, 10, 0.95
PUBLISHED_RANDOM_WALK = {"rats": -55451.58, "humans": -87581.31}
LEAST_HELD_OUT = {"rats": -0.91, "humans": -0.69}


def load(folder, species):
    """The layouts, and the table of trials cut at their first arrival at the goal."""
    cells = tx.read_table(Path(folder, "mazes.csv")).pivot(index="config", columns="state", values="code")
    layouts = tx.grid_layouts(cells.to_numpy().reshape(-1, SIDE, SIDE) >= 0)
    table = tx.TrialTable(
        Path(folder, f"{species}_steps.csv"),
        subject="subject",
        condition="config",
        episode="trial",
        trial="step",
        state="state",
        state_labels=cells.columns,
        condition_labels=cells.index,
    )
    table.episodes = table.episodes.until(GOAL - 1)
    return layouts, table


def total(policy, episodes, layouts):
    return np.asarray(tx.policy_log_probs(policy, episodes, layouts), np.float64).sum()


def main(folder):
    walk, met = tx.TabularPolicy.uniform(SIDE**2, 4), True
    for species, published in PUBLISHED_RANDOM_WALK.items():
        layouts, table = load(folder, species)
        episodes = table.episodes
        odd = np.array(episodes.labels.subject)[episodes.subject] % 2 == 1
        fit = tx.infer_goal(episodes.select(odd), layouts, discount=DISCOUNT)
        unseen = episodes.select(~odd)
        held_out, chance = (
            total(policy, unseen, layouts) / int(unseen.mask.sum()) for policy in (fit.policy, walk)
        )
        random_walk, (best, second) = total(walk, episodes, layouts), np.argsort(-fit.weights)[:2] + 1
        print(
            f"{species}: random-walk log-likelihood {random_walk:.2f} (published {published})\n"
            f"  {tx.Status(int(fit.status)).name} in {fit.steps} steps\n"
            f"  largest weight {fit.weights[best - 1]:.2f} on cell {best}, "
            f"then {fit.weights[second - 1]:.2f} on cell {second}\n"
            f"  held-out log-likelihood per step {held_out:.4f}, against {chance:.4f} for a random walk"
        )
        met &= bool(fit.converged) and best == GOAL and abs(random_walk - published) < 0.01
        met &= held_out >= LEAST_HELD_OUT[species]
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
