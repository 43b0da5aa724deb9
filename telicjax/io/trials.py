"""Trial tables, one row a step, as padded arrays with one row an episode."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from telicjax.io.labels import Label, as_label, encode, sentinel, suspect
from telicjax.io.tables import find_columns, numbers, place, read_cells

if TYPE_CHECKING:
    import pandas as pd

MAX_STEPS = 100_000_000
"""The most that episodes times the longest episode's steps may be."""

GROUPS = ("subject", "condition", "block", "episode")
Missing = Label | Sequence[Label] | Mapping[str, Label | Sequence[Label]] | None

# A named missing code that is a reward this rarely could as well be missing as real.
_RARE_SHARE = 0.05


class Trials(NamedTuple):
    """Arrays and labels by the role of their column, and the missed trials of each episode."""

    arrays: dict[str, np.ndarray]
    labels: dict[str, tuple[Label, ...]]
    dropped: np.ndarray


def read_trials(
    source: "str | Path | pd.DataFrame",
    columns: Mapping[str, Any],
    *,
    missing: Missing,
    labels: Mapping[str, Sequence[Any] | None],
) -> Trials:
    """Read the columns, given by role; `Episodes.from_table` describes the roles and the options."""
    if "state" not in columns and "action" not in columns:
        raise ValueError("name the action column, the state column or both")
    names = list(dict.fromkeys(columns.values()))
    if not isinstance(source, str | Path):
        table = source.iloc[:, find_columns(list(source.columns), names)].set_axis(names, axis=1)
        return _arrange(table, columns, missing, labels)
    table = read_cells(source, names)
    try:
        return _arrange(table, columns, missing, labels)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def require_size(episodes: int, steps: int) -> None:
    """Refuse episodes whose padded arrays would be too large."""
    if episodes * steps > MAX_STEPS:
        raise ValueError(
            f"{episodes:,} episodes padded to {steps:,} steps are more than the limit of {MAX_STEPS:,} steps"
        )


def _arrange(table: "pd.DataFrame", columns: Mapping[str, Any], missing: Missing, given: Mapping) -> Trials:
    if table.empty:
        raise ValueError("the table has no rows")
    codes = missing_codes(missing, columns)
    steps, groups, labels = {}, {}, {}
    for role in (role for role in GROUPS if role in columns):
        groups[role], labels[role] = _groups(table, columns[role], given.get(role))
    for role in (role for role in ("state", "action") if role in columns):
        steps[role], labels[role] = _choices(table, columns[role], role, codes[role], given.get(role))
    answered = np.all([values >= 0 for values in steps.values()], axis=0)
    if "reward" in columns:
        steps["reward"] = _rewards(table, columns["reward"], answered, codes["reward"])
        if not isinstance(missing, Mapping) or columns["reward"] not in missing:
            _check_rewards(table, columns["reward"], steps["reward"], set().union(*codes.values()))
        answered &= ~np.isnan(steps["reward"])
    if not answered.any():
        empty = [columns[role] for role, values in steps.items() if np.all(np.isnan(values) | (values < 0))]
        raise ValueError("every trial is missed" + (f": column {empty[0]!r} has no values" if empty else ""))

    episode = np.zeros(len(table), np.int64)
    for values in groups.values():
        episode = np.unique(episode * (values.max() + 1) + values, return_inverse=True)[1]
    first = np.unique(episode, return_index=True)[1]
    position = _positions(table, columns.get("trial"), episode)
    lengths = np.zeros(len(first), np.int64)
    np.maximum.at(lengths, episode, position + 1)
    require_size(len(first), int(lengths.max()))
    arrays = {role: values[first] for role, values in groups.items()}
    for role, values in steps.items():
        blank = 0 if role == "reward" else -1
        arrays[role] = np.full((len(first), lengths.max()), blank, values.dtype)
        arrays[role][episode, position] = values if role == "state" else np.where(answered, values, blank)
    return Trials(arrays, labels, lengths - np.bincount(episode[answered], minlength=len(first)))


def missing_codes(missing: Missing, columns: Mapping[str, Any]) -> dict[str, set]:
    """The missing codes of each role that can have any."""

    def listed(codes: Any) -> set:
        return {as_label(code) for code in (codes if np.ndim(codes) else [codes])} - {None}

    roles = [role for role in ("state", "action", "reward") if role in columns]
    if not isinstance(missing, Mapping):
        return {role: set() if role == "reward" else listed(missing) for role in roles}
    names = [columns[role] for role in roles]
    if unknown := [name for name in missing if name not in names]:
        raise ValueError(f"missing names the column {unknown[0]!r}, which is not one of {names}")
    return {role: listed(missing.get(columns[role])) for role in roles}


def _groups(table: "pd.DataFrame", column: Any, given: Sequence | None) -> tuple[np.ndarray, tuple]:
    codes, labels = encode(table, column, labels=given)
    if np.any(codes < 0):
        raise ValueError(f"{place(table, codes < 0, column)}: the cell is blank, but every row needs a value")
    return codes, labels


def _choices(
    table: "pd.DataFrame", column: Any, role: str, missing: set, given: Sequence | None
) -> tuple[np.ndarray, tuple]:
    codes, labels = encode(table, column, missing=missing, labels=given)
    if given is None and labels and (doubt := suspect(labels, np.bincount(codes[codes >= 0]))):
        code, reason = doubt
        raise ValueError(
            f"{place(table, codes == code, column)}: {labels[code]!r} {reason}. Correct it, set "
            f"missing={labels[code]!r} to drop such trials, or list every real {role} in {role}_labels"
        )
    return codes, labels


def _rewards(table: "pd.DataFrame", column: Any, answered: np.ndarray, missing: set) -> np.ndarray:
    codes, distinct = table[column].factorize()
    known = answered & ~np.array([*(as_label(value) in missing for value in distinct), True])[codes]
    rewards = np.full(len(table), np.nan)
    rewards[known] = numbers(table.loc[known], column)
    return rewards


def _check_rewards(table: "pd.DataFrame", column: Any, rewards: np.ndarray, missing: set) -> None:
    """Name a reward that may be a missing code: a rare one that is such a code elsewhere, or -999."""
    values, counts = np.unique(rewards[~np.isnan(rewards)], return_counts=True)
    rare = counts < _RARE_SHARE * counts.sum()
    doubtful = rare & np.isin(values, [code for code in missing if not isinstance(code, str)])
    if (far := sentinel(values)) is not None:
        doubtful[far] = True
    if doubtful.any():
        value = values[np.argmax(doubtful)]
        raise ValueError(
            f"{place(table, rewards == value, column)}: {value:g} may be a reward or a missing code. Give "
            f"missing by column: {{{column!r}: {value:g}}} drops such trials; {{{column!r}: []}} keeps them"
        )


def _positions(table: "pd.DataFrame", column: Any, episode: np.ndarray) -> np.ndarray:
    """Each row's step within its episode: by the trial numbers, gaps included, or else in file order."""
    trial = np.arange(len(table)) if column is None else numbers(table, column)
    if np.any(bad := ~(trial % 1 == 0) | (np.abs(trial) >= 2**53)):
        raise ValueError(f"{place(table, bad, column)}: a trial number must be a whole number")
    order = np.lexsort((trial, episode))
    starts = np.searchsorted(episode[order], np.arange(episode.max() + 1))
    if column is None:
        return np.argsort(order) - starts[episode]
    position = (trial - trial[order][starts][episode]).astype(np.int64)
    same = np.diff(episode[order]) == 0
    jumps = np.zeros(len(table), np.int64) + 1
    jumps[order[1:][same]] = np.diff(position[order])[same]
    if np.any(jumps == 0):
        raise ValueError(
            f"{place(table, jumps == 0, column)}: trial {trial[np.argmin(jumps)]:g} comes twice in one "
            "episode; name the subject, block or episode column that tells them apart"
        )
    if jumps.sum(dtype=float) > 10 * len(table) + 100:
        raise ValueError(
            f"{place(table, jumps == jumps.max(), column)}: {jumps.max() - 1:,} trial numbers are skipped; "
            "the column must count trials in steps of 1"
        )
    return position
