"""Trial tables, one row a step, as padded arrays with one row an episode."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from telicjax.io.tables.cells import SPACE_BAR, Table, as_number, numbers, refuse
from telicjax.io.tables.delimited import find_columns, read_cells
from telicjax.io.tables.labels import Given, Label, as_labels, encode, is_among, show
from telicjax.io.tables.missing import Missing, check_groups, check_labels, check_rewards, missing_codes
from telicjax.io.tables.ragged import require_size
from telicjax.io.text import naming

Where = Mapping[str, Label | Sequence[Label]] | None
Columns = Mapping[str, str]
"""The name of each role's column."""

_GROUPS = ("subject", "condition", "block", "episode")
_STEPS = ("state", "action", "reward")


class Trials(NamedTuple):
    """Arrays and labels by the role of their column, and the missed trials of each episode.

    `rows` holds each step's row in the table, counted from 0, or -1 where it has none.
    """

    arrays: dict[str, np.ndarray]
    labels: dict[str, tuple[Label, ...]]
    dropped: np.ndarray
    rows: np.ndarray


def read_trials(
    source: str | Path | Table,
    columns: Columns,
    missing: Missing,
    labels: Mapping[str, Given],
    where: Where = None,
) -> Trials:
    """Read the columns, given by role; `Episodes.from_table` describes the roles and the options."""
    if "state" not in columns and "action" not in columns:
        raise ValueError("name the action column, the state column or both")
    for role, name in columns.items():
        if not isinstance(name, Hashable):
            raise ValueError(f"{role} must name one column, not {name!r}; join them into one first")
    table, kept = read_rows(source, columns.values(), where)
    with naming(source):
        skipped, used = _skipped_numbers(table, columns, where, kept), kept & ~_is_break(table, columns)
        trials = _arrange(table.loc[used], columns, missing, labels, skipped[used])
    return trials._replace(rows=np.append(np.flatnonzero(used), -1)[trials.rows])


def read_rows(source: str | Path | Table, columns: Iterable[str], where: Where) -> tuple[Table, np.ndarray]:
    """The named columns of a file or DataFrame, and which rows hold one of the values in `where`."""
    import pandas as pd

    if not isinstance(where, Mapping | None):
        raise ValueError(f'where must map columns to values, as in {{"task": "choice"}}, not {where!r}')
    names: list[str] = list(dict.fromkeys([*columns, *(where or ())]))
    if isinstance(source, pd.DataFrame):
        table = source.iloc[:, find_columns(list(source.columns), names)].set_axis(names, axis=1)
    elif isinstance(source, str | Path):
        table = read_cells(source, names)
    else:
        raise ValueError(
            f"table must be one file or a DataFrame, not a {type(source).__name__}; "
            "pandas.concat(map(tx.read_table, files)) joins several files"
        )
    kept = np.ones(len(table), bool)
    with naming(source):
        for column, values in (where or {}).items():
            wanted, found = as_labels(values), encode(table, column)[1]
            if absent := sorted(wanted - {None, *found}, key=str):
                raise ValueError(f"where asks for {absent[0]!r}, but column {column!r} holds {show(found)}")
            kept &= is_among(table, column, wanted)
    return table, kept


def _is_break(table: Table, columns: Columns) -> np.ndarray:
    """Rows such as instructions and pauses, which have neither a step nor a place in an episode."""
    blank = table.isna() | table.isin([SPACE_BAR])
    no_step = np.all([blank[name] for role, name in columns.items() if role in _STEPS], axis=0)
    return no_step & np.any([blank[name] for role, name in columns.items() if role not in _STEPS], axis=0)


def _skipped_numbers(table: Table, columns: Columns, where: Where, kept: np.ndarray) -> np.ndarray:
    """For each row, a running count of the trial numbers that went to rows which `where` leaves out.

    Rows of one kind that share any number with the kept ones are counted apart, as another session is, and
    so explain no gap.
    """
    rows = np.arange(len(table))
    if "trial" not in columns or kept.all():
        return 0 * rows
    # A screen between trials often lacks their block, and then belongs with the row before it.
    named = [columns[role] for role in ("subject", "block", "episode") if role in columns]
    groups = (encode(table, name, missing=[SPACE_BAR])[0] + 1 for name in named)
    run = _combine((codes[np.maximum.accumulate(rows * (codes > 0))] for codes in groups), len(table))
    kind = _combine([run, *(encode(table, name)[0] + 1 for name in where or ())], len(table))
    codes, labels = encode(table, columns["trial"])
    trial = np.array([as_number(str(label)) for label in (*labels, None)], float)[codes]
    slot = _combine([run, np.unique(trial, return_inverse=True)[1]], len(table))
    whole = trial % 1 == 0
    between = whole & ~np.isin(kind, kind[whole & np.isin(slot, slot[kept])])
    return np.searchsorted(np.unique(slot[between]), slot)


def _steps(
    table: Table, columns: Columns, missing: Missing, given: Mapping
) -> tuple[dict[str, np.ndarray], dict[str, tuple], np.ndarray]:
    """Each row's state, action and reward, the labels of the first two, and whether the row has them all."""
    codes, steps, labels = missing_codes(missing, columns), {}, {}
    for role in (role for role in ("state", "action") if role in columns):
        blanks = codes[role] | ({SPACE_BAR} if role == "state" and given.get(role) is None else set())
        steps[role], labels[role] = encode(table, columns[role], missing=blanks, labels=given.get(role))
        if given.get(role) is None:
            check_labels(table, columns[role], role, steps[role], labels[role])
    answered = np.logical_and.reduce([values >= 0 for values in steps.values()])
    if (column := columns.get("reward")) is not None:
        known = answered & ~is_among(table, column, codes["reward"])
        steps["reward"] = np.full(len(table), np.nan)
        steps["reward"][known] = numbers(table.loc[known], column)
        if not isinstance(missing, Mapping) or column not in missing:
            check_rewards(table, column, steps["reward"], set().union(*codes.values()))
        answered &= ~np.isnan(steps["reward"])
    if not answered.any():
        empty = [columns[role] for role, values in steps.items() if np.all(np.isnan(values) | (values < 0))]
        raise ValueError("every trial is missed" + (f": column {empty[0]!r} has no values" if empty else ""))
    if "action" in columns and given.get("action") is None:
        # The key that ends an instruction screen must not become one more action for a learner to avoid.
        taken, steps["action"][answered] = np.unique(steps["action"][answered], return_inverse=True)
        labels["action"] = tuple(labels["action"][code] for code in taken)
    return steps, labels, answered


def _arrange(table: Table, columns: Columns, missing: Missing, given: Mapping, skipped: np.ndarray) -> Trials:
    if table.empty:
        raise ValueError("the table has no rows that are trials")
    groups, labels = {}, {}
    blank = "the cell is blank, but every trial needs a value; if this row is no trial"
    for role in (role for role in _GROUPS if role in columns):
        groups[role], labels[role] = encode(table, columns[role], missing=[SPACE_BAR], labels=given.get(role))
        refuse(table, groups[role] < 0, columns[role], f"{blank}, pick those that are with where")
        if given.get(role) is None:
            check_groups(table, columns[role], role, groups[role], labels[role])
    steps, step_labels, answered = _steps(table, columns, missing, given)
    column = columns.get("trial")
    trial = np.arange(len(table)) if column is None else numbers(table, column)
    whole = (trial % 1 == 0) & (np.abs(trial) < 2**53)
    refuse(table, ~whole, column, "a trial number must be a whole number")
    cuts = dict(groups)
    if "condition" in groups:
        cuts["condition"] = np.where(_interleaved(table, columns, groups, trial), 0, groups["condition"])
    episode = _combine(cuts.values(), len(table))
    first = np.unique(episode, return_index=True)[1]
    position = _positions(table, column, trial, skipped, episode)
    lengths = np.zeros(len(first), np.int64)
    np.maximum.at(lengths, episode, position + 1)
    require_size(len(first), int(lengths.max()))
    arrays = {role: values[first] for role, values in groups.items()}
    if "condition" in groups and np.any(arrays["condition"][episode] != groups["condition"]):
        least = np.full(len(first), len(labels["condition"]), np.int32)
        np.minimum.at(least, episode, groups["condition"])
        arrays["condition"] = np.repeat(least[:, None], lengths.max(), axis=1)
        arrays["condition"][episode, position] = groups["condition"]
    for role, values in steps.items():
        none = 0 if role == "reward" else -1
        arrays[role] = np.full((len(first), lengths.max()), none, values.dtype)
        arrays[role][episode, position] = values if role == "state" else np.where(answered, values, none)
    dropped = lengths - np.bincount(episode[answered], minlength=len(first))
    rows = np.full((len(first), lengths.max()), -1, np.int32)
    rows[episode, position] = np.arange(len(table))
    return Trials(arrays, labels | step_labels, dropped, rows)


def _combine(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """One code from 0 for each combination of the columns' codes, in sorted order."""
    combined = np.zeros(rows, np.int64)
    for codes in columns:
        combined = np.unique(combined * (codes.max() + 1) + codes, return_inverse=True)[1]
    return combined


def _interleaved(
    table: Table, columns: Columns, groups: Mapping[str, np.ndarray], trial: np.ndarray
) -> np.ndarray:
    """The rows of the subjects for whom a condition comes back after another, within one run of trials."""
    rows, subject = np.arange(len(table)), groups.get("subject", np.zeros(len(table), int))
    run = _combine((codes for role, codes in groups.items() if role != "condition"), len(table))
    part = _combine((run, groups["condition"]), len(table))

    def of_subjects(marked: np.ndarray) -> np.ndarray:
        return np.isin(subject, subject[marked])

    def returns(time: np.ndarray) -> np.ndarray:
        order = np.lexsort((time, run))
        entered = order[np.diff(part[order], prepend=-1) != 0]
        return of_subjects(np.bincount(part[entered])[part] > 1)

    if "trial" not in columns:
        return returns(rows)
    slot = _combine((run, np.unique(trial, return_inverse=True)[1]), len(table))
    repeated = np.bincount(slot)[slot] > 1
    # Numbers that start again in each condition make it a run of its own, unless the rows say otherwise.
    order = np.argsort(part, stable=True)
    shuffled = of_subjects(order[1:][(np.diff(part[order]) == 0) & (np.diff(trial[order]) <= 0)])
    doubtful = repeated & returns(rows) & ~shuffled
    reason = (
        f"trial {trial[np.argmax(doubtful)]:g} comes in several conditions, whose rows alternate. If they "
        "are one history in the table's order, leave out trial; if they are separate, name "
        f"{columns['condition']!r} as the block or episode too"
    )
    refuse(table, doubtful, columns["trial"], reason)
    return returns(trial) & ~of_subjects(repeated)


def _positions(
    table: Table, column: Hashable, trial: np.ndarray, skipped: np.ndarray, episode: np.ndarray
) -> np.ndarray:
    """Each row's step within its episode: by the trial numbers, gaps included, or else in file order."""
    order, time = np.lexsort((trial, episode)), trial - skipped
    starts = np.searchsorted(episode[order], np.arange(episode.max() + 1))
    if column is None:
        return np.argsort(order) - starts[episode]
    position = (time - time[order][starts][episode]).astype(np.int64)
    same = np.diff(episode[order]) == 0
    jumps = np.ones(len(table), np.int64)
    jumps[order[1:][same]] = np.diff(position[order])[same]
    advice = "name the subject, block or episode column that tells them apart"
    refuse(table, jumps == 0, column, f"trial {trial[jumps.argmin()]:g} comes twice in one episode; {advice}")
    if jumps.sum(dtype=float) > 10 * len(table) + 100:
        reason = f"{jumps.max() - 1:,} trial numbers are skipped; the column must count trials in steps of 1"
        refuse(table, jumps == jumps.max(), column, reason)
    return position
