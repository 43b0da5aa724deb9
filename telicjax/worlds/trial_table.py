"""A trial table kept beside its episodes, for its other columns and to write results into its rows."""

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import ArrayLike, Float, Int, Shaped

from telicjax.core.checks import require_shape
from telicjax.io.tables.cells import SPACE_BAR, Table, numbers, refuse
from telicjax.io.tables.delimited import find_columns, read_cells
from telicjax.io.tables.labels import Given, Label, encode
from telicjax.io.tables.missing import Missing, check_groups
from telicjax.io.tables.trials import Where
from telicjax.io.text import naming
from telicjax.worlds.episodes import ROLES, Episodes, read_episodes

_OPTIONS = (*ROLES, "state_labels", "action_labels", "condition_labels")


class TrialTable:
    """A file or DataFrame, read with the arguments of `Episodes.from_table`.

    Attributes:
        episodes: what `Episodes.from_table` returns.
        rows: each step's row in `cells`, counted from 0, or -1 where it has none.

    Examples:
        >>> np.savetxt("trials.csv", ["who,age,side", "bob,41,left", "ann,35,right"], "%s")
        >>> table = tx.TrialTable("trials.csv", subject="who", action="side")
        >>> table.subject_numbers("age").tolist(), table.rows.tolist()
        ([35.0, 41.0], [[1], [0]])
    """

    episodes: Episodes
    rows: Int[np.ndarray, "E T"]

    def __init__(
        self, table: str | Path | Table, *, where: Where = None, missing: Missing = None, **columns: Given
    ) -> None:
        if unknown := sorted(set(columns) - set(_OPTIONS)):
            raise TypeError(f"{unknown[0]!r} is no role of a column; choose among {', '.join(_OPTIONS)}")
        self.episodes, self.rows = read_episodes(Episodes, table, columns, missing, where)
        self._source = table
        self._named = [str(columns[role]) for role in ROLES if columns.get(role) is not None]

    def __repr__(self) -> str:
        return repr(self.episodes).replace("Episodes", "TrialTable", 1)

    @functools.cached_property
    def cells(self) -> Table:
        """The DataFrame given, or every row and column of the file as typed, indexed by line number."""
        if isinstance(self._source, str | Path):
            return read_cells(self._source, self._named, verbatim=True)
        return self._source

    def subject_labels(self, column: str) -> tuple[Label, ...]:
        """Each subject's label in the column, such as a group, in the order of `episodes.labels.subject`."""
        with naming(self._source):
            table = self._column(column)
            codes, labels = encode(table, column, missing=[SPACE_BAR])
            own = self._of_subjects(table, column, np.where(codes < 0, np.nan, codes)).astype(int)
            check_groups(table, column, "group", codes, labels)
        return tuple(labels[code] for code in own)

    def subject_numbers(self, column: str) -> Float[np.ndarray, " subjects"]:
        """Each subject's number in the column, such as an age, in the order of `episodes.labels.subject`."""
        with naming(self._source):
            table = self._column(column)
            return self._of_subjects(table, column, numbers(table, column))

    def trial_numbers(self, column: str) -> Float[np.ndarray, "E T"]:
        """Each step's number in the column. It is NaN only in padding, and in missed trials without one."""
        with naming(self._source):
            table = self._column(column)
            values = np.full(self.rows.shape, np.nan)
            values[self.rows >= 0] = numbers(table, column)
            self._require_known(table, column, np.isnan(values))
        return values

    def trial_labels(self, column: str) -> tuple[Int[np.ndarray, "E T"], tuple[Label, ...]]:
        """Each step's code in the column, or -1 where `trial_numbers` has NaN; and the labels, sorted."""
        with naming(self._source):
            table = self._column(column)
            codes = np.full(self.rows.shape, -1)
            codes[self.rows >= 0], labels = encode(table, column, missing=[SPACE_BAR])
            self._require_known(table, column, codes < 0)
        return codes, labels

    def with_columns(self, columns: Mapping[str, Shaped[ArrayLike, "E T"]]) -> Table:
        """`cells`, followed by these values of each step. A row that is no trial gets NaN."""
        import pandas as pd

        table, placed = self.cells.copy(), self.rows >= 0
        for name, values in columns.items():
            require_shape(name, values, self.rows.shape)
            if name in table.columns:
                raise ValueError(f"the table already has a column {name!r}; choose another name")
            by_row = pd.Series(np.asarray(values)[placed], self.rows[placed])
            table[name] = by_row.reindex(range(len(table))).to_numpy()
        return table

    def _column(self, column: str) -> Table:
        """The column's cells in the steps that have a row, episode by episode."""
        position = find_columns(list(self.cells.columns), [column])
        return self.cells.iloc[self.rows[self.rows >= 0], position].set_axis([column], axis=1)

    def _require_known(self, table: Table, column: str, blank: np.ndarray) -> None:
        blank = blank & np.asarray(self.episodes.mask)
        refuse(table, blank[self.rows >= 0], column, "the cell is blank, but the trial was answered")

    def _of_subjects(self, table: Table, column: str, values: np.ndarray) -> np.ndarray:
        subject = np.asarray(self.episodes.subject)[np.nonzero(self.rows >= 0)[0]]
        first = np.unique(subject, return_index=True)[1]
        names = self.episodes.labels.subject or (0,)
        if (blank := np.isnan(values)).any():
            who = names[subject[np.argmax(blank)]]
            refuse(table, blank, column, f"subject {who!r} has no value; fill it in, or leave them out")
        if (other := values != values[first][subject]).any():
            row = np.argmax(other)
            both = " and ".join(repr(str(table[column].iloc[i])[:40]) for i in (first[subject[row]], row))
            refuse(
                table, other, column, f"subject {names[subject[row]]!r} has both {both}, but must have one"
            )
        return values[first]
