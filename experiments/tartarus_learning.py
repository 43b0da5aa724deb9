"""Do the goal and its cost sharpen with experience in the Tartarus maze (de Cothi et al. 2022)?

python -m experiments.tartarus_learning FOLDER FIGURE.png, with the folder of experiments.tartarus.

Layouts and starting cells change over time, and so does the number of moves behind each estimate. Each
subject therefore has a simulated twin who meets the same layouts and starts, but whose goal never changes.
"""

import sys

import numpy as np

import telicjax as tx
from experiments.tartarus import DISCOUNT, GOAL, load
from telicjax.plots.cohorts import plot_means
from telicjax.studies.runtime.display import panels

SPECIES = ("humans", "rats")
CLOCKS = ("layout", "trial")
MEASURES = {
    "goal_weight": "weight of the goal cell (nats)",
    "cost_bits": "cost (bits a move)",
    "path_bits": "cost (bits a path)",
}


def twins(episodes, layouts, random):
    """Paths under the one goal that fits all of these, which time out as the median failure did."""
    probs = np.asarray(tx.infer_goal(episodes, layouts, discount=DISCOUNT).policy.probs)
    successors = np.stack([env.successors[..., 0] for env in layouts])
    states, layout = np.asarray(episodes.states), np.asarray(episodes.condition)
    limit = int(np.median(np.sum(episodes.mask, 1)[~np.any(states == GOAL - 1, 1)]))
    paths = np.full_like(states, -1)
    paths[:, 0] = states[:, 0]
    for step in range(limit):
        edges = probs[layout, paths[:, step]].cumsum(1)
        actions = np.sum(edges < edges[:, -1:] * random.random((len(paths), 1)), 1)
        paths[:, step + 1] = successors[layout, paths[:, step], actions]
    return paths


def measure(folder):
    """Estimates over the 25 layouts, and over the 10 trials in each, in five periods."""
    random, parts, groups = np.random.default_rng(0), [], []
    for species in SPECIES:
        layouts, table = load(folder, species)
        real, trial = table.episodes, table.trial_numbers("trial")[:, 0]
        for name, states in ((species, real.states), (f"{species}' twins", twins(real, layouts, random))):
            states = np.pad(states, ((0, 0), (0, 100 - states.shape[1])), constant_values=-1)
            parts.append((states, np.asarray(real.subject) + len(groups), real.condition, trial))
            groups += [name] * real.n_subjects
    states, subject, layout, trial = map(np.concatenate, zip(*parts, strict=True))
    episodes = tx.Episodes(states, subject=subject, condition=layout).until(GOAL - 1)
    mask = np.asarray(episodes.mask)
    for period in (layout + 1, trial):
        cohort = tx.Cohort(episodes, group=groups, period=period, n_periods=5)
        found = cohort.infer_goal(layouts, discount=DISCOUNT).in_bits()
        lengths = np.where(np.arange(mask.shape[1]) == 0, mask.sum(1, keepdims=True), np.nan)
        by_path = tx.Cohort(episodes, group=groups, condition=0 * layout, period=period, n_periods=5)
        moves, weights = by_path.average(moves=lengths).values("moves"), found.values("weights")
        yield found.assign(
            goal_weight=weights[..., GOAL - 1],
            goal_is_heaviest=weights.argmax(-1) == GOAL - 1,
            moves=moves,
            path_bits=found.values("cost_bits") * moves,
        )


def report(results, path):
    figure, axes = panels((11, 6.4), 2, len(MEASURES))
    for clock, found, row in zip(CLOCKS, results, axes, strict=True):
        first, *_, last = found.labels("period")
        print(f"\n{clock}s {first} and {last}", *found.notes, sep="\n")
        for name in (*MEASURES, "held_out_bits", "goal_is_heaviest", "moves"):
            for species in SPECIES:
                ends = [found.interval(name, group=species, period=period).mean for period in (first, last)]
                change = f"{last} minus {first}"
                own = found.interval(name, group=species, period=change)
                mean, lower, upper = found.interval(
                    name, group=f"{species}' twins minus {species}", period=change
                )
                shown = "{:.2f} to {:.2f}; change {:+.2f} ({:.2f} to {:.2f})".format(*ends, *own)
                print(
                    f"  {name}, {species}: {shown}; less twins' {-mean:+.2f} ({-upper:.2f} to {-lower:.2f})"
                )
            for period in ("mean", f"{last} minus {first}"):
                gap = found.interval(name, group="rats minus humans", period=period)
                print("  {}, rats minus humans, {}: {:+.2f} ({:.2f} to {:.2f})".format(name, period, *gap))
        for ax, (name, title) in zip(row, MEASURES.items(), strict=True):
            plot_means(ax, found, name, legend=False)
            ax.set(xlabel=f"{clock}s", ylabel=title)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    sys.exit(report(list(measure(sys.argv[1])), sys.argv[2]) if len(sys.argv) == 3 else __doc__)
