"""Grid maps from ASCII text and MovingAI files."""

import enum
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Int

from telicjax.io.text import naming, read_text

MAX_CELLS = 4096 * 4096
_MAX_BYTES = 2 * MAX_CELLS
Legend = Mapping[str, str] | None
"""Symbols to add or override, as in `{"~": "wall"}`."""


class Cell(enum.IntEnum):
    """What a map symbol stands for. Arriving in a hole ends the episode."""

    WALL = 0
    FREE = 1
    START = 2
    GOAL = 3
    HOLE = 4


def _legend(**symbols: str) -> dict[str, Cell]:
    return {symbol: Cell[kind.upper()] for kind, group in symbols.items() for symbol in group}


_ASCII = _legend(wall="#XxWw@", free=".-F", start="SsAa", goal="Gg", hole="H")
# G is ground and S is swamp, both passable; water cannot be entered from land.
_MOVINGAI = _legend(wall="@OTW", free=".GS")


def read_map(path: str | Path, legend: Legend = None) -> Int[np.ndarray, "rows columns"]:
    """The `Cell` codes of a UTF-8 map file; see `parse_map`. Errors name the file."""
    with naming(path):
        return parse_map(read_text(path, "map", _MAX_BYTES), legend)


def read_maps(path: str | Path, legend: Legend = None) -> Int[np.ndarray, "layouts rows columns"]:
    """`read_map` for a file of several maps of one size, with empty lines between them."""
    grids = []
    with naming(path):
        text = re.sub(r"\A\s*\n", "", read_text(path, "map", _MAX_BYTES).rstrip())
        for number, layout in enumerate(re.split(r"\n\s*\n", text), 1):
            with naming(f"layout {number}"):
                grids.append(parse_map(layout, legend))
                if grids[-1].shape != grids[0].shape:
                    raise ValueError("all layouts must have the same rows and columns")
    return np.stack(grids)


def parse_map(text: str, legend: Legend = None) -> Int[np.ndarray, "rows columns"]:
    """The `Cell` codes of a map."""
    own = _user_legend(legend or {})
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    lines = original = text.split("\n")
    if " " not in own:
        # Space around the map is layout, unless the legend gives it a meaning.
        lines = [line.rstrip() for line in textwrap.dedent(text).split("\n")]
    filled = [number for number, line in enumerate(lines) if line]
    if not filled:
        raise ValueError("the map is empty")
    first, declared, symbols = _header(lines, filled)
    rows = lines[first : filled[-1] + 1]
    if not rows:
        raise ValueError("the map has a header but no rows")
    symbols = symbols | own
    if not any(symbols.get(symbol) == Cell.FREE for symbol in set().union(*rows)):
        symbols = {" ": Cell.FREE} | symbols
    width = declared[1] if declared else len(rows[0])
    if len(rows) * width > MAX_CELLS:
        raise ValueError(f"the map has {len(rows) * width:,} cells; the limit is {MAX_CELLS:,}")
    for index, row in enumerate(rows, first):
        _check_row(row, width, symbols, line=index + 1, indent=original[index].find(row))
    if declared and len(rows) != declared[0]:
        raise ValueError(f"the header declares {declared[0]} rows, but the map has {len(rows)}")
    codes = "".join(rows).translate({ord(symbol): int(kind) for symbol, kind in symbols.items()})
    grid = np.frombuffer(codes.encode("ascii"), np.int8).reshape(len(rows), width).copy()
    if np.all(grid == Cell.WALL):
        raise ValueError("the map has no free cell")
    return grid


def _user_legend(legend: Mapping[str, str]) -> dict[str, Cell]:
    kinds = {kind.name.lower(): kind for kind in Cell}
    for symbol, kind in legend.items():
        if len(symbol) != 1 or kind not in kinds:
            raise ValueError(
                f"legend must map single characters to one of {', '.join(kinds)}, not {symbol!r} to {kind!r}"
            )
    return {symbol: kinds[kind] for symbol, kind in legend.items()}


def _header(lines: list[str], filled: list[int]) -> tuple[int, tuple[int, int] | None, dict[str, Cell]]:
    """The index of the first row, the declared (rows, columns) if any, and the dialect's symbols."""
    top = lines[filled[0]]
    if size := re.fullmatch(r"(\d{1,9})\s*,\s*(\d{1,9})", top):
        return filled[1] if filled[1:] else len(lines), (int(size[1]), int(size[2])), _ASCII
    if not re.match(r"type\s", top, re.IGNORECASE):
        return filled[0], None, _ASCII
    header = "\n".join(lines[number] for number in filled[1:4]).lower()
    sizes = dict(re.findall(r"^(height|width)\s+(\d{1,9})$", header, re.MULTILINE))
    if len(sizes) != 2 or not header.endswith("\nmap"):
        raise ValueError(
            f'line {filled[0] + 1}: "type" must be followed by lines "height H", "width W" and "map"'
        )
    return filled[4] if filled[4:] else len(lines), (int(sizes["height"]), int(sizes["width"])), _MOVINGAI


def _check_row(row: str, width: int, symbols: dict[str, Cell], *, line: int, indent: int) -> None:
    column, fault = min(len(row), width), f"the row has {len(row)} cells where {width} are expected"
    if unknown := [symbol for symbol in dict.fromkeys(row) if symbol not in symbols]:
        column, symbol = row.index(unknown[0]), unknown[0]
        fault = f'unknown symbol {symbol!r}; a legend such as {{{symbol!r}: "wall"}} gives it a meaning'
    if unknown or len(row) != width:
        raise ValueError(f"line {line}, column {indent + column + 1}: {fault}")
