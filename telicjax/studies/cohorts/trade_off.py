"""How much do subjects' choices tell of their state and of their goal, and at what price?"""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import xarray as xr
from scipy.special import fdtrc

from telicjax.io.tables.trials import read_rows
from telicjax.io.text import naming
from telicjax.relevance.relevant_information import relevant_information
from telicjax.studies.cohorts.comparisons import cohort_figures, cohort_lines, cohort_of, cohort_tables
from telicjax.studies.cohorts.paths import PathConfig, load_maze, load_paths, path_hint
from telicjax.studies.runtime.display import Figures, Tables
from telicjax.studies.runtime.study import AtLeastTwo, Count, Probability, Run
from telicjax.studies.your_data.trials import by_subject, describe, given_settings
from telicjax.worlds.environment import Environment
from telicjax.worlds.episodes import Episodes, cut_at
from telicjax.worlds.tasks import TaskFamily
from telicjax.worlds.trial_table import TrialTable

_TITLES = {
    "state_information_bits": "information on the state (bits)",
    "goal_information_bits": "information on the goal (bits)",
    "log_beta": "log beta",
}
_SIMULATED_BETAS = {"careful": 3.0, "hasty": 1.5}


class Config(PathConfig, frozen=True, kw_only=True):
    goal: str
    reward: str
    discount: Annotated[float, msgspec.Meta(gt=0, le=1)]
    simulated: tuple[AtLeastTwo, Count]
    alpha: Probability | msgspec.UnsetType = msgspec.UNSET
    lapse: Probability | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.map and not (self.data and self.goal):
            raise ValueError(
                "a map needs data=FILE, whose goal column says which state each path is to reach"
            )


def single_choices(rewards: np.ndarray, weights: np.ndarray | None = None) -> TaskFamily:
    """Tasks of one step, from rewards by goal, state and action."""
    _, states, actions = rewards.shape
    staying = np.broadcast_to(np.arange(states)[:, None, None], (states, actions, 1))
    env = Environment(staying, np.ones(staying.shape), np.full(states, 1 / states))
    return TaskFamily(env, rewards, weights=weights, discount=0.0)


def simulate(config: Config) -> tuple[Episodes, TaskFamily, np.ndarray, list[str]]:
    """Two groups who are cued to report the sign of one or the other feature, and are paid by its size."""
    (size, trials), random = config.simulated, np.random.default_rng(config.seed)
    features = np.reshape(np.meshgrid(*[[-1, -0.2, 0.2, 1]] * 2), (2, -1))
    tasks = single_choices(np.stack([-features, features], -1) / 2)
    betas = np.repeat(list(_SIMULATED_BETAS.values()), size) * random.lognormal(0, 0.2, 2 * size)
    probs = [
        relevant_information(tasks, beta=beta, alpha=0.7).policy.probs[..., 1] for beta in betas.tolist()
    ]
    subject = np.arange(2 * size).repeat(trials)
    goals, states = random.integers(0, [[2], [16]], (2, len(subject)))
    actions = random.random(len(subject)) < np.array(probs)[subject, goals, states]
    episodes = Episodes(states[:, None], actions[:, None], subject=subject + 1)
    return episodes, tasks, goals, np.repeat(list(_SIMULATED_BETAS), size).tolist()


def load_trials(config: Config) -> tuple[TrialTable, TaskFamily, np.ndarray]:
    """Each row as an episode, in the tasks whose rewards and frequencies are those of the whole table."""
    columns = given_settings(config, "subject", "condition", "reward")
    columns |= {"state": config.state or "state", "action": config.action or "action"}
    if "reward" not in columns:
        raise ValueError("without a map, the setting reward must name a column")
    others, where = given_settings(config, "goal", "group", "period").values(), config.where or None
    rows = read_rows(config.data, [*columns.values(), *others], where)[0]
    rows["row of the table"] = np.arange(len(rows))
    with naming(config.data):
        table = TrialTable(rows, **columns, episode="row of the table", where=where, missing=config.missing)
        episodes = table.episodes
        goals = table.trial_labels(config.goal)[0][:, 0] if config.goal else np.zeros(len(episodes), int)
    used = np.asarray(episodes.mask)[:, 0]
    goals = np.where(used, np.unique(goals[used]).searchsorted(goals), 0)
    shape = int(goals.max()) + 1, episodes.count("state"), episodes.count("action")
    if np.prod(shape, dtype=float) > max(used.sum(), 1000):
        raise ValueError(f"{' × '.join(map(str, shape))} goals, states and actions are more than the trials")
    states, actions, rewards = (
        np.asarray(x)[used, 0] for x in (episodes.states, episodes.actions, episodes.rewards)
    )
    if rewards.min() == rewards.max():
        raise ValueError(f"every reward is {rewards[0]:g}, so there is nothing to trade against information")
    choices = np.ravel_multi_index((goals[used], states, actions), shape)
    counts = np.bincount(choices, minlength=np.prod(shape))
    values = np.bincount(choices, rewards, len(counts)) / np.maximum(counts, 1)
    _require_one_task(values[choices], rewards, choices, np.asarray(episodes.subject)[used])
    values = np.where(counts > 0, values, values[counts > 0].min()).reshape(shape)
    return table, single_choices(values, counts.reshape(shape).sum(-1) / counts.sum()), goals


def _require_one_task(
    expected: np.ndarray, rewards: np.ndarray, choices: np.ndarray, subjects: np.ndarray
) -> None:
    """Refuse rewards that depend on the subject, as a counterbalanced rule makes them."""
    own = np.unique(subjects.astype(np.int64) * (choices.max() + 1) + choices, return_inverse=True)[1]
    means = (np.bincount(own, rewards) / np.bincount(own))[own]
    between, within = np.sum((means - expected) ** 2), np.sum((rewards - means) ** 2)
    extra, rest = own.max() + 1 - len(np.unique(choices)), len(own) - own.max() - 1
    if not extra or not rest:
        return
    # The dependence must be both large, beside what the task itself explains, and beyond chance.
    large = between - extra * within / rest > len(own) * np.var(expected) / 2
    if large and (not within or fdtrc(extra, rest, between / extra / (within / rest)) < 1e-3):
        raise ValueError(
            "what an action earns in a goal and a state differs between subjects, so they share no task; "
            "put the rule into the state or goal column, or run the complexity study"
        )


def load_routes(config: Config) -> tuple[TrialTable, TaskFamily, np.ndarray]:
    """Paths that end on first reaching their goals, and navigation to those."""
    maze = load_maze(config)
    if len(maze.layouts) > 1:
        raise ValueError(f"the map holds {len(maze.layouts)} layouts, but a trade-off is fitted in one")
    table, env = load_paths(config, maze, config.goal), maze.layouts[0]
    with naming(config.data):
        codes, labels = table.trial_labels(config.goal)
        episodes, mask = table.episodes, np.asarray(table.episodes.mask)
        own = np.append(maze.codes(labels, f"column {config.goal!r}"), -1)[codes]
        goals = np.where(mask, own, -1).max(1)
        if (changes := mask & (own != goals[:, None])).any():
            line = table.cells.index[table.rows[changes][0]]
            raise ValueError(f"line {line}: a path has two goals; give each its own episode number")
    known = np.unique(goals[goals >= 0])
    goals = np.where(goals >= 0, goals, known[0])
    table.episodes = cut_at(episodes, episodes.states == goals[:, None])
    weights = np.outer(np.full(len(known), 1 / len(known)), env.initial)
    return table, TaskFamily.navigation(env, known, weights=weights, discount=config.discount), goals


def compute(config: Config, run: Run) -> xr.Dataset:
    if config.data:
        table, tasks, goals = load_routes(config) if config.map else load_trials(config)
        cohort, source = cohort_of(config, table), Path(config.data).name
    else:
        episodes, tasks, goals, groups = simulate(config)
        cohort = cohort_of(config, episodes, group=groups)
        betas = " and ".join(f"{beta:g} ({name})" for name, beta in _SIMULATED_BETAS.items())
        source = f"SIMULATED choices at betas near {betas} (set data=FILE for your own)"
    run.say(f"fitting the trade-offs of {cohort.episodes.n_subjects:,} subjects")
    fixed = {
        name: value for name, value in config.pick("alpha", "lapse").items() if value is not msgspec.UNSET
    }
    try:
        estimates = cohort.fit_trade_off(tasks, goals, **fixed)
    except ValueError as error:
        hint = f"; {path_hint(load_maze(config))}" if config.map else ""
        raise ValueError(f"{error}{hint}") from None
    sentence = describe(cohort.episodes, source, "moves" if config.map else "trials")
    sizes = f"Goals: {tasks.n_goals:,}; states: {tasks.environment.n_states:,}."
    return by_subject(cohort.episodes, f"{sentence} {sizes}").assign(estimates.dataset.variables)


def tables(results: xr.Dataset) -> Tables:
    return cohort_tables(results) | {"dropped": results[["dropped"]].to_dataframe()}


def figures(results: xr.Dataset) -> Figures:
    return cohort_figures(results, _TITLES)


def summary(results: xr.Dataset) -> list[str]:
    return [results["source"].item(), *cohort_lines(results, list(_TITLES))]
