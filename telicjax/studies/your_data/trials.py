"""The settings and set-up that studies of a trial table share."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xarray as xr

from telicjax.io.tables.labels import show
from telicjax.studies.runtime.study import File, StudyConfig
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.trial_table import TrialTable

Label = bool | int | float | str


class TableConfig(StudyConfig, frozen=True, kw_only=True):
    """A study of the trial table `data`, or of a simulation without one. An empty name is no column."""

    data: File = ""
    subject: str = "subject"
    condition: str = ""
    trial: str = ""
    # Left unset, it is no part of the run's identity.
    where: dict[str, Label | list[Label]] | msgspec.UnsetType = msgspec.UNSET
    missing: list[Label] | dict[str, Label | list[Label]] = msgspec.field(default_factory=list)


class ChoiceConfig(TableConfig, frozen=True, kw_only=True):
    """A table of choices and their rewards."""

    state: str = ""
    action: str = "action"
    reward: str = "reward"
    block: str = ""
    state_labels: list[Label] = msgspec.field(default_factory=list)
    action_labels: list[Label] = msgspec.field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.action or not self.reward:
            raise ValueError("the settings action and reward must each name a column")


def given_settings(config: TableConfig, *names: str) -> dict[str, Any]:
    """Those of the settings that are not empty."""
    return {name: value for name, value in config.pick(*names).items() if value}


def load_choices(config: ChoiceConfig) -> tuple[Episodes, str]:
    """The config's episodes, and a few sentences that say how they were read."""
    table, source = load_table(config)
    return table.episodes, source


def load_table(config: ChoiceConfig, *more: str) -> tuple[TrialTable, str]:
    """`load_choices`, with the table's other columns at hand. The config may name `more` roles' columns."""
    roles = "subject", "condition", "block", *more, "trial", "state", "action", "reward"
    columns = given_settings(config, *roles)
    options = given_settings(config, "where", "state_labels", "action_labels")
    table = TrialTable(config.data, **columns, **options, missing=config.missing)
    episodes = table.episodes
    rewards = np.asarray(episodes.rewards)[np.asarray(episodes.mask)]
    used = ", ".join(f"{role} = {name!r}" for role, name in columns.items())
    return table, (
        f"{describe(episodes, Path(config.data).name)} Columns used: {used}. "
        f"Actions: {show(episodes.labels.action or ())}. Rewards from {rewards.min():g} to {rewards.max():g}."
    )


def describe(episodes: Episodes, source: str, unit: str = "trials") -> str:
    """One sentence on how much data there is, and how much was dropped."""
    return (
        f"Data: {source}; {episodes.n_subjects:,} subjects, {len(episodes):,} episodes, "
        f"{int(np.sum(episodes.mask)):,} {unit} used and {int(np.sum(episodes.dropped)):,} dropped as missed."
    )


def by_subject(episodes: Episodes, source: str) -> xr.Dataset:
    """What each such study's results hold: the subjects, their missed trials, and the `source` sentence."""
    dropped = np.bincount(episodes.subject, episodes.dropped, episodes.n_subjects).astype(int)
    subjects = label_names(episodes, "subject")
    return xr.Dataset({"dropped": ("subject", dropped), "source": source}, {"subject": subjects})


def label_names(episodes: Episodes, role: str) -> list[str]:
    """The labels of a role as text, which a results file can hold whatever their kinds."""
    return [str(label) for label in getattr(episodes.labels, role) or range(episodes.count(role))]
