"""Delimited text files as DataFrames, whose index is each row's line in the file."""

import collections
import csv
import difflib
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from telicjax.io.tables.cells import SPACE_BAR, Table, clean, numbers
from telicjax.io.text import naming, read_text

MAX_BYTES = 256 * 2**20

_SEPARATORS = "\t;,"
# Excel's way to name the separator. Saving the file again may quote the line or pad it with empty cells.
_DECLARATION = re.compile(r'\A"?sep=(.)"?[\t;, ]*$', re.IGNORECASE | re.MULTILINE)
# The header is sought in this many rows and characters.
_HEADER_ROWS, _HEADER_SIZE = 30, 2**20


def read_table(path: str | Path, columns: Sequence[str] | None = None, *, header: bool = True) -> Table:
    """A UTF-8 table separated by commas, semicolons or tabs, indexed by line number. Errors name the file.

    A column of numbers or of `true` and `false` is numeric, and any other is text. Blank, `NaN`, `NA` and
    `N/A` cells are NaN. Empty rows are skipped, and a first line such as `sep=;` names the separator.

    Args:
        columns: the columns to read, matched whatever their case and spacing. Lines above the header that
            holds them are skipped. By default all are read, and the header is the first line.
        header: whether the file names its columns. If not, they are numbered from 0.

    Examples:
        >>> np.savetxt("trials.csv", ["trial;reward", "1;0,5", "2;1"], "%s")
        >>> tx.read_table("trials.csv").to_dict("list")
        {'trial': [1, 2], 'reward': [0.5, 1.0]}
    """
    table = read_cells(path, columns, header=header)
    for name in table.columns:
        try:
            values = numbers(table, name)
        except ValueError:
            continue
        if np.all(values % 1 == 0) and np.all(np.abs(values) < 2**53):
            table[name] = values.astype(np.int64)
        elif not np.any((values % 1 == 0) & (np.abs(values) >= 2**53)):
            # Longer whole numbers are identifiers, which rounding would merge.
            table[name] = values
    return table


def read_cells(
    path: str | Path, columns: Sequence[str] | None = None, *, header: bool = True, verbatim: bool = False
) -> Table:
    """`read_table`, with every cell left as text.

    With `verbatim`, all columns are kept, with their cells as typed, and `columns` only finds the header.
    """
    # The csv module refuses a cell as long as a recorded mouse path, even in a column that is not read.
    usual_limit = csv.field_size_limit(MAX_BYTES)
    with naming(path):
        try:
            return _parse(read_text(path, "CSV table", MAX_BYTES), columns, header, verbatim)
        except OSError as error:
            raise ValueError(error.strerror) from None
        finally:
            csv.field_size_limit(usual_limit)


def find_columns(names: Sequence[object], wanted: Iterable[object]) -> list[int]:
    """The position of each wanted column, by its exact name or else whatever its case and spacing."""
    positions = []
    for name in wanted:
        found = [i for i, other in enumerate(names) if other == name]
        found = found or [i for i, other in enumerate(names) if _folded(other) == _folded(name)]
        if len(found) > 1:
            raise ValueError(f"{len(found)} columns are named {name!r}; rename all but one")
        if not found:
            shown = [str(other)[:40] for other in names if other != ""]
            near = difflib.get_close_matches(str(name), shown, 1)
            hint = f" (is it {near[0]!r}?)" if near else ""
            listed = f"the columns are {str(shown[:30])[1:-1]}"
            if len(names) == 1:
                listed = "there is just one, and columns must be separated by commas, semicolons or tabs"
            raise ValueError(f"there is no column {name!r}{hint}; {listed}")
        positions += found
    return positions


def _folded(name: object) -> str:
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFC", str(name))).casefold()


def _rows(text: str, separator: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            if "".join(row).strip() or row == [SPACE_BAR]:
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; check the quotation marks from there on") from None


def _find_header(text: str, columns: Sequence[str] | None, separators: str) -> tuple[str, int, list[str]]:
    """The separator, and the first row's line and cells."""
    wanted = set(map(_folded, columns or ()))
    candidates = []
    for separator in separators:
        rows = list(itertools.islice(_rows(text[:_HEADER_SIZE], separator, strict=False), _HEADER_ROWS))
        for line, row in rows if wanted else rows[:1]:
            matches = len(wanted & set(map(_folded, row)))
            splits = len(row) > 1
            regular = splits and all(len(other) == len(row) for later, other in rows[:-1] if later > line)
            candidates.append(((matches, regular, splits, -line), separator, line, row))
    if not candidates:
        raise ValueError("the file is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _parse(text: str, columns: Sequence[str] | None, header: bool, verbatim: bool) -> Table:
    import pandas as pd

    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a NUL character; save the file as CSV in UTF-8")
    declared = _DECLARATION.match(text)
    text = text[declared.end() :] if declared else text
    separator, top, first = _find_header(text, columns, declared[1] if declared else _SEPARATORS)
    names: list[int | str] = [name.strip() for name in first] if header else list(range(len(first)))
    kept = list(range(len(names))) if columns is None or verbatim else find_columns(names, columns)
    lines, cells = [], []
    for line, row in _rows(text, separator, strict=True):
        if line < top + header:
            continue
        if len(row) != len(names) and any(map(str.strip, map(str, row[len(names) :] or names[len(row) :]))):
            row_names = header and not lines and len(row) == len(names) + 1
            hint = "; if the first column holds row names, give it a name too" if row_names else ""
            raise ValueError(f"line {line} has {len(row)} cells, but line {top} has {len(names)}{hint}")
        lines.append(line)
        cells += [row[i] if i < len(row) else "" for i in kept]
    if not lines:
        raise ValueError("the table has a header but no rows")
    index = pd.Index(lines, name="line")
    if verbatim:
        return pd.DataFrame(np.array(cells, object).reshape(len(lines), -1), index, names, dtype=object)
    codes, distinct = pd.factorize(np.array(cells, object))
    grid = np.array([clean(cell) for cell in distinct], object)[codes].reshape(len(lines), len(kept))
    table = pd.DataFrame(grid, index, list(columns or names), dtype=object)
    if columns is not None:
        return table
    unnamed = np.array([name == "" or not header for name in names])
    table = table.loc[:, ~(unnamed & table.isna().all().to_numpy())]
    for name, count in collections.Counter(table.columns).items():
        if count > 1:
            problem = f"are named {name!r}" if name else "have no name; the header must be the first line"
            raise ValueError(f"line {top}: {count} columns {problem}")
    return table
