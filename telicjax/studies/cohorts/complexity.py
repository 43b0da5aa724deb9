"""How complex is each subject's policy, what does it earn, and how does learning close in on the goal?"""

from typing import Annotated

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pandas as pd
import xarray as xr

from telicjax.behavior.cohorts.intervals import mean_interval
from telicjax.behavior.learners.models import QLearner
from telicjax.behavior.learners.simulation import simulate_choices
from telicjax.behavior.measures.complexity import policy_complexity
from telicjax.behavior.measures.estimates import Estimator, Interval
from telicjax.behavior.measures.progress import subject_means, telic_progress
from telicjax.core.information import bits
from telicjax.plots.behavior import condition_colours, legend, plot_reward_complexity, plot_trial_curve
from telicjax.studies.cohorts.comparisons import (
    Column,
    Periods,
    cohort_figures,
    cohort_lines,
    cohort_of,
    cohort_tables,
)
from telicjax.studies.runtime.display import Figures, Tables, along, panels
from telicjax.studies.runtime.study import Count, Run
from telicjax.studies.your_data.trials import ChoiceConfig, by_subject, describe, label_names, load_table
from telicjax.telic.representation import Representation
from telicjax.worlds.episodes import Episodes

_MEASURES = ("complexity", "reward", "gap")
_CURVES = {"distance": "telic distance to the best state (bits)", "state": "telic state (0 is the worst)"}

_TITLES = {
    "complexity_bits": "policy complexity (bits)",
    "gap": "reward below the frontier",
    "distance_bits": "telic distance (bits)",
}


class Config(ChoiceConfig, frozen=True, kw_only=True):
    estimator: Estimator
    epsilon: Annotated[float, msgspec.Meta(ge=0.001, lt=1)]
    window: Annotated[int, msgspec.Meta(ge=1, le=1000)]
    simulated: tuple[Count, Count, Count]
    best_reward: float | msgspec.UnsetType = msgspec.UNSET
    episode: Column = msgspec.UNSET
    group: Column = msgspec.UNSET
    period: Column = msgspec.UNSET
    periods: Periods = msgspec.UNSET

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.state:
            raise ValueError(
                "the setting state must name a column: with one state, every policy has complexity 0"
            )


def simulate(config: Config, key: jax.Array) -> tuple[Episodes, str]:
    """Q-learners who learn which of three actions pays for each of 2, 4 or 6 stimuli, new in each block."""
    subjects, blocks, trials = config.simulated
    random = np.random.default_rng(config.seed)
    subject, block = np.divmod(np.arange(subjects * blocks), blocks)
    size = 2 + 2 * (block % 3)
    states = random.integers(0, size[:, None], (len(size), trials))
    design = Episodes(states, 0 * states, subject=subject + 1, block=block, condition=size.astype(str))
    odds = np.eye(3)[(np.arange(6)[None] + random.integers(0, 3, (len(size), 1))) % 3]
    model = QLearner(*jnp.asarray(random.uniform([0.1, 1], [0.8, 8], (subjects, 2)).T))
    episodes = simulate_choices(model, odds, design, key=key)
    return episodes, describe(episodes, "SIMULATED Q-learners (set data=FILE for your own)")


def _reward_scale(episodes: Episodes, frontier: np.ndarray) -> tuple[float, float, float]:
    """The least reward, the most that a policy can earn on average in every condition, and the greatest.

    They are medians over subjects, so that one subject's chance wins do not move everyone's goal.
    """
    mask = np.asarray(episodes.mask)
    owner = np.broadcast_to(np.asarray(episodes.subject)[:, None], mask.shape)[mask]
    own = pd.Series(np.asarray(episodes.rewards)[mask]).groupby(owner).agg(["min", "max"]).to_numpy()
    tops = pd.DataFrame(frontier[..., -1])
    low, best, high = np.median(own[:, 0]), np.nanmin(tops.median()), np.median(own[:, 1])
    if not low < best:
        low, best, high = own.min(), np.nanmax(tops), own.max()
    return float(low), float(best), float(high)


def compute(config: Config, run: Run) -> xr.Dataset:
    data, source = (
        load_table(config, "episode") if config.data else simulate(config, jax.random.split(run.key)[0])
    )
    cohort = cohort_of(config, data)
    episodes = cohort.episodes
    rewards = np.asarray(episodes.rewards)[np.asarray(episodes.mask)]
    if rewards.min() == rewards.max():
        raise ValueError(f"every reward is {rewards[0]:g}, so there is nothing to trade against complexity")
    run.say(f"measuring the policies of {episodes.n_subjects:,} subjects")
    measures, cells = policy_complexity(episodes, method=config.estimator), ("subject", "condition")
    names = (*_MEASURES, "n_trials", "converged", "frontier_complexity", "frontier_reward")
    results = by_subject(episodes, source).assign_coords(condition=label_names(episodes, "condition"))
    results = results.assign(along("subject condition point", measures, *names))
    run.say("following the telic state trial by trial")
    low, best, high = _reward_scale(episodes, results.frontier_reward.values)
    best = best if config.best_reward is msgspec.UNSET else config.best_reward
    if config.best_reward is not msgspec.UNSET and not low < best <= high:
        raise ValueError(f"best_reward must be above {low:g} and at most {high:g}, as the rewards are")
    bins = Representation.bins(config.epsilon * (best - low), low=low, high=best)
    episodes = episodes.by_condition()
    recent: dict = {"window": config.window, "feature_range": np.array([low, high])}
    progress = telic_progress(episodes, bins, **recent)
    usable = np.asarray(episodes.mask & progress.converged)
    conditions = [np.asarray(episodes.condition)[:, None] == i for i in range(results.sizes["condition"])]
    for name in _CURVES:
        values = np.where(usable, np.asarray(getattr(progress, name)), np.nan)
        means = [subject_means(np.where(chosen, values, np.nan), episodes) for chosen in conditions]
        results[name] = ((*cells, "trial"), np.stack(means, axis=1))
    for name in (*_MEASURES, *_CURVES):
        interval = mean_interval(results[name].values, seed=config.seed)
        results[f"{name}_interval"] = (("statistic", *results[name].dims[1:]), np.array(interval))
    run.say("comparing groups, conditions and periods")
    estimates = cohort.policy_complexity(method=config.estimator) | cohort.telic_progress(bins, **recent)
    return (
        results.assign(estimates.dataset.variables)
        .assign(
            unsolved=int(np.sum(~progress.converged)),
            condition_name=(config.condition or "condition") if config.data else "set size",
            method=(
                f"Complexity is the {config.estimator.replace('_', '-')} estimate of I(S;A) in each block. "
                f"The best telic state is a mean reward of at least {float(bins.best.lower[0]):.3g} "
                f"over {config.window} trials, where the best policy earns {best:.3g}."
            ),
        )
        .assign_coords(statistic=list(Interval._fields), trial=np.arange(results.sizes["trial"]) + 1)
    )


def _in_bits(results: xr.Dataset) -> xr.Dataset:
    names = [name for name in results if str(name).startswith(("complexity", "distance"))]
    return results.assign({name: bits(results[name]) for name in names})


def tables(results: xr.Dataset) -> Tables:
    compared = cohort_tables(results)
    results, units = _in_bits(results), {"complexity": "complexity_bits", "distance": "distance_bits"}

    def intervals(names: tuple[str, ...]) -> pd.DataFrame:
        columns = {
            f"{units.get(name, name)}_{part}": results[f"{name}_interval"].sel(statistic=part, drop=True)
            for name in names
            for part in Interval._fields
        }
        return xr.Dataset(columns).to_dataframe().dropna(how="all")

    subjects = results[[*_MEASURES, "n_trials", "converged"]].to_dataframe(["subject", "condition"])
    return compared | {
        "conditions": intervals(_MEASURES),
        "subjects": subjects.loc[subjects["n_trials"] > 0].rename(columns=units),
        "trials": intervals(tuple(_CURVES)),
        "dropped": results[["dropped"]].to_dataframe(),
    }


def figures(results: xr.Dataset) -> Figures:
    conditions, title = results["condition"].values.tolist(), results["condition_name"].item()
    note = " (simulated data)" if "SIMULATED" in results["source"].item() else ""
    frontier, ax = panels((6, 4.5))
    plot_reward_complexity(ax, results, conditions=conditions, title=title)
    ax.set_title(f"Subjects and the frontier{note}")
    (learning, axes), shown = panels((10, 4), 1, 2), _in_bits(results)
    for ax, (name, label) in zip(axes, _CURVES.items(), strict=True):
        for i, colour in enumerate(condition_colours(len(conditions))):
            interval = Interval(*shown[f"{name}_interval"].values[:, i])
            plot_trial_curve(ax, interval, color=colour, label=conditions[i])
        ax.set_ylabel(label)
    if 1 < len(conditions) <= 12:
        legend(ax, title)
    learning.suptitle(f"Means over subjects, with 95% intervals{note}")
    return {"frontier": frontier, "learning": learning} | cohort_figures(results, _TITLES)


def summary(results: xr.Dataset) -> list[str]:
    lines, table = [results["source"].item(), results["method"].item()], tables(results)["conditions"]
    for condition, row in table.head(12).iterrows():
        name = f"{results['condition_name'].item()} {condition}" if len(table) > 1 else "All trials"
        mean, lower, upper = row.iloc[:3]
        interval = "" if np.isnan(lower) else f" (95% interval {lower:.3f} to {upper:.3f})"
        lines.append(
            f"{name}: complexity {mean:.3f} bits{interval}, reward {row['reward_mean']:.3f}, "
            f"{row['gap_mean']:.3f} below the frontier."
        )
    # With neither groups nor periods, the lines above have said what matters.
    split = any(results.sizes.get(f"{factor}_level", 1) > 1 for factor in ("group", "period"))
    lines += cohort_lines(results, ["complexity_bits", "distance_bits"] * split)
    failed = int(np.sum(results["converged"].values == 0))
    return [*lines, f"{failed} frontiers and {results['unsolved'].item()} telic distances did not converge."]
