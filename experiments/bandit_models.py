"""Compare the learners on 97 people who played a two-armed bandit (Dan and Loewenstein 2019).

python -m experiments.bandit_models FOLDER [--time], where the folder holds trials.csv; docs/learners.md
describes it. The report goes to results/bandit-models. With --time, the fits are also timed beside a SciPy
loop over subjects.
"""

import sys
from pathlib import Path

import telicjax as tx
from experiments.benchmarks.behavior import fitting_rows
from telicjax.studies.runtime.runner import run_study
from telicjax.studies.your_data.fit import summary

COLUMNS = {
    "subject": "subject",
    "trial": "trial_number",
    "action": "is_biased_choice",
    "reward": "observed_reward",
}


def main(folder, timed):
    data, sticky = Path(folder, "trials.csv"), Path(__file__).with_name("sticky_telic.py")
    settings = {
        "data": data,
        "payoffs": ["unbiased_reward", "biased_reward"],
        "learner": f"{sticky}:StickyTelic",
    }
    print(*summary(run_study("fit", settings | COLUMNS, out="results/bandit-models")), sep="\n")
    for row in fitting_rows(tx.Episodes.from_table(data, **COLUMNS)) if timed else ():
        ours, theirs = row.ours.seconds, row.theirs.seconds
        print(f"{row.job}: {ours:.3f} s against {theirs:.1f} s, {theirs / ours:.0f} times; {row.accuracy}")


if __name__ == "__main__":
    usable = len(sys.argv) > 1 and sys.argv[2:] in ([], ["--time"])
    sys.exit(main(sys.argv[1], timed=len(sys.argv) > 2) if usable else __doc__)
