"""Fit Q-learning to the 97 people of Dan and Loewenstein (2019) as a population, here and in Stan.

python -m experiments.bandit_population FOLDER [SEED], where the folder holds trials.csv, as docs/learners.md
describes it. The variable CMDSTAN names CmdStan's folder.
"""

import sys
from pathlib import Path

import telicjax as tx
from experiments.benchmarks.population import COLUMNS, against_stan


def main(folder, seed=1):
    columns = {"trial": "trial_number", "action": "is_biased_choice", "reward": "observed_reward"}
    episodes = tx.Episodes.from_table(Path(folder, "trials.csv"), subject="subject", **columns)
    print(*COLUMNS, sep=" | ")
    for line in against_stan(episodes, int(seed)):
        print(*line.cells, sep=" | ", flush=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else __doc__)
