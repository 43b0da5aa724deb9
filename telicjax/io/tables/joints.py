"""Two-way tables of counts or probabilities, from delimited text files."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from telicjax.io.tables.cells import SPACE_BAR, Table, as_number, numbers, refuse
from telicjax.io.tables.delimited import find_columns, read_cells
from telicjax.io.tables.labels import as_label, encode, is_total
from telicjax.io.text import naming

Layout = Literal["auto", "long", "wide", "matrix"]

MAX_CELLS = 10**8


class Joint(NamedTuple):
    """A table as it was written, not normalized, and the labels of its rows `x` and columns `y`.

    Examples:
        >>> np.savetxt("odds.csv", [[0.5, 0.25], [0, 0.25]], delimiter=",")
        >>> tx.read_joint("odds.csv").table.sum(1).tolist()
        [0.75, 0.25]
    """

    table: Float[np.ndarray, "X Y"]
    x: tuple[str, ...]
    y: tuple[str, ...]


def read_joint(
    path: str | Path, *, layout: Layout = "auto", columns: Sequence[str] = ("x", "y", "p")
) -> Joint:
    """Read a joint distribution. Errors name the file, and the line and column where there is one.

    Args:
        layout: `"long"` has a line for each pair, `"wide"` is a matrix with labels on its top and left, and
            `"matrix"` holds numbers only. `"auto"` takes the one that the file must be, or else asks.
        columns: in the long layout, the columns of x, y and their weight. With only two, each line counts
            once. Pairs that repeat are added up. Labels that differ in case are different labels.

    Examples:
        >>> np.savetxt("pairs.csv", ["x,y,p", "a,u,3", "b,v,1", "a,u,1"], "%s")
        >>> joint = tx.read_joint("pairs.csv")
        >>> joint.table.tolist(), joint.x
        ([[4.0, 0.0], [0.0, 1.0]], ('a', 'b'))
    """
    if layout not in ("auto", "long", "wide", "matrix"):
        raise ValueError(f'layout must be "auto", "long", "wide" or "matrix", not {layout!r}')
    if len(columns) not in (2, 3):
        raise ValueError(f"columns must name x, y and perhaps their weight, not {list(columns)}")
    cells, named = None, ""
    if layout in ("auto", "long"):
        try:
            cells, layout = read_cells(path, columns), "long"
        except ValueError as error:
            if layout == "long" or "there is no column" not in str(error):
                raise
            named = str(error)
    try:
        cells = read_cells(path, header=False) if cells is None else cells
    except ValueError as error:
        raise ValueError(f"{named}; nor is it a matrix: {error}" if named else str(error)) from None
    if layout == "auto" and (layout := _evident_layout(cells, columns)) == "auto":
        raise ValueError(f'{named}; name yours in columns, or set layout to "wide" or "matrix"')
    with naming(path):
        joint = _long(cells) if layout == "long" else _grid(cells, labelled=layout == "wide")
        if not joint.table.any():
            raise ValueError("the table has no positive entry")
    return joint


def _evident_layout(cells: Table, columns: Sequence[str]) -> Layout:
    def is_text(cell: object) -> bool:
        return isinstance(cell, str) and as_number(cell.replace(",", ".")) is None

    top, left = cells.iloc[0].tolist(), cells.iloc[1:, 0].tolist()
    # A long table whose weights have another name must not be taken for a wide one.
    with contextlib.suppress(ValueError):
        find_columns(top, columns[:2])
        return "auto"
    if not isinstance(top[0], str) or top[0] == SPACE_BAR:
        return "wide"
    if not any(map(is_text, top)):
        found = [as_number(str(cell)) for cell in top]
        return "auto" if found in ([*range(len(top))], [*range(1, len(top) + 1)]) else "matrix"
    labelled = all(map(is_text, left)) and len(set(left)) == len(left)
    return "wide" if labelled and not any(map(is_text, cells.iloc[1:, 1:2].stack())) else "auto"


def _weights(cells: Table, column: int | str) -> Float[np.ndarray, " rows"]:
    values = numbers(cells, column)
    refuse(cells, ~(values >= 0), column, "a count or probability cannot be blank or negative")
    return values


def _long(cells: Table) -> Joint:
    (rows, x), (columns, y) = (encode(cells, name) for name in cells.columns[:2])
    for name, codes in zip(cells.columns, (rows, columns), strict=False):
        refuse(cells, codes < 0, name, "the label is blank")
    if len(x) * len(y) > MAX_CELLS:
        raise ValueError(f"the labels make {len(x):,} × {len(y):,} pairs; the limit is {MAX_CELLS:,}")
    table = np.zeros((len(x), len(y)))
    np.add.at(table, (rows, columns), _weights(cells, cells.columns[2]) if cells.shape[1] == 3 else 1)
    return Joint(table, tuple(map(str, x)), tuple(map(str, y)))


def _grid(cells: Table, *, labelled: bool) -> Joint:
    cells = cells.set_axis(range(1, cells.shape[1] + 1), axis=1)
    body = cells.iloc[1:, 1:] if labelled else cells
    if not body.size:
        raise ValueError("the table has labels but no numbers; a matrix must start on the first line")
    marks = "".join(body.fillna("").to_numpy().ravel())
    if "," in marks and "." in marks:
        raise ValueError("the numbers hold both commas and points; write them without thousands separators")
    table = np.stack([_weights(body, column) for column in body.columns], axis=1)
    x, y = (cells.iloc[1:, 0], cells.iloc[0, 1:]) if labelled else map(range, table.shape)
    for axis, labels in (("row", x), ("column", y)):
        found = [as_label(label) for label in labels]
        if None in found or len(set(found)) < len(found):
            raise ValueError(f"every {axis} of a wide table needs a label of its own")
        if margin := [label for label in found if is_total(label)]:
            raise ValueError(f"the {axis} {margin[0]!r} looks like a sum of the others; remove or rename it")
    return Joint(table, tuple(map(str, x)), tuple(map(str, y)))
