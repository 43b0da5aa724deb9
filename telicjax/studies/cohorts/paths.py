"""The settings and set-up that studies of paths through a grid or a graph share."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from telicjax.io.maps import Cell, read_map, read_maps
from telicjax.io.tables.cells import Table
from telicjax.io.tables.labels import Label, as_label, encode, show
from telicjax.io.tables.missing import missing_codes
from telicjax.io.tables.trials import read_rows
from telicjax.io.text import naming
from telicjax.policies.tabular import TabularPolicy
from telicjax.studies.cohorts.comparisons import Column, Periods
from telicjax.studies.runtime.study import File
from telicjax.studies.your_data.trials import TableConfig, given_settings
from telicjax.worlds.environment import Environment
from telicjax.worlds.graphs import read_graph
from telicjax.worlds.grid import GridWorld
from telicjax.worlds.layouts import grid_layouts
from telicjax.worlds.trial_table import TrialTable


class PathConfig(TableConfig, frozen=True, kw_only=True):
    """A table with one row for each state visited, in the grid or the graph `map`."""

    map: File
    legend: dict[str, str]
    episode: str
    cell: str
    row: str
    column: str
    origin: Literal[0, 1]
    bump: bool
    undirected: bool | msgspec.UnsetType = msgspec.UNSET
    state: Column = msgspec.UNSET
    action: Column = msgspec.UNSET
    layout: Column = msgspec.UNSET
    group: Column = msgspec.UNSET
    period: Column = msgspec.UNSET
    periods: Periods = msgspec.UNSET

    def __post_init__(self) -> None:
        if bool(self.row) != bool(self.column) or not (self.row or self.cell or self.state):
            raise ValueError("name the cell or state column, or both the row and column columns")


class Maze(NamedTuple):
    """The layouts, what the table calls their states, actions and selves, and a grid's free cells.

    `remark` is for the report.
    """

    layouts: list[Environment]
    states: tuple[Label, ...]
    actions: tuple[Label, ...] | None
    names: tuple[Label, ...] | None = None
    default_policy: TabularPolicy | None = None
    free: np.ndarray | None = None
    remark: str = ""

    def codes(self, labels: Iterable[object], setting: str) -> np.ndarray:
        """The states that have these labels."""
        index: dict[Label | None, int] = {label: i for i, label in enumerate(self.states)}
        try:
            return np.array([index[as_label(label)] for label in labels], int)
        except KeyError as error:
            raise ValueError(f"{setting} holds {error}, but the states are {show(self.states)}") from None


def load_maze(config: PathConfig) -> Maze:
    """The graph in a CSV or TSV file, the grids in any other, or without a map four rooms."""
    if Path(config.map).suffix.lower() in (".csv", ".tsv"):
        if config.row:
            raise ValueError("a graph has no rows and columns; name the state column instead")
        graph = read_graph(config.map, undirected=bool(config.undirected))
        default = None if graph.default_probs is None else TabularPolicy.from_probs(graph.default_probs)
        remark = f" The graph has no way out of {show(graph.ends)}, so paths end there." * bool(graph.ends)
        return Maze(graph.layouts, graph.states, graph.actions, graph.layout_labels, default, remark=remark)
    if not config.map:
        grids = np.asarray(GridWorld.rooms(2, 2).grid)[None]
    else:
        try:
            several = config.condition or config.layout
            grids = (
                read_maps(config.map, config.legend) if several else read_map(config.map, config.legend)[None]
            )
        except ValueError as error:
            raise ValueError(f"{error} (a graph's file name must end in .csv or .tsv)") from None
    free = grids != Cell.WALL
    cells = tuple(range(config.origin, config.origin + free[0].size))
    return Maze(grid_layouts(free, bump=config.bump), cells, tuple("NESW"), free=free)


def layout_column(config: PathConfig, maze: Maze) -> str:
    """The column that picks a path's layout, if any."""
    return config.layout or (config.condition if len(maze.layouts) > 1 else "")


def load_paths(config: PathConfig, maze: Maze, *others: str) -> TrialTable:
    """The table's paths, with the columns of their groups and periods and the `others` at hand."""
    layout, count = layout_column(config, maze), len(maze.layouts)
    if count > 1 and not layout:
        raise ValueError(f"the map holds {count} layouts, so the setting layout must name their column")
    if config.action and maze.actions is None:
        raise ValueError("the graph has no action column, so leave out the setting action")
    columns = given_settings(config, "subject", "episode", "trial", "action")
    if layout or config.condition:
        columns["condition"] = layout or config.condition
    places = [config.row, config.column] if config.row else [config.state or config.cell]
    factors = given_settings(config, "condition", "period", "group")
    options = given_settings(config, "where")
    names = [*columns.values(), *places, *factors.values(), *filter(None, others)]
    table, kept = read_rows(config.data, names, options.get("where"))
    # Paths' numbers may start again in each condition and period.
    apart = [name for role, name in factors.items() if role != "group" and name not in columns.values()]
    with naming(config.data):
        if len(apart) > 1:
            first, second = (encode(table, name)[0] for name in apart)
            both = np.where((first < 0) | (second < 0), np.nan, first * (second.max() + 1) + second)
            table[" and ".join(apart)] = both
        columns |= {"block": " and ".join(apart)} if apart else {}
        if config.row:
            columns["state"] = ", ".join(places)
            table.loc[kept, columns["state"]] = _cells(config, maze, table.loc[kept])
        else:
            columns["state"], options["missing"] = places[0], config.missing
        labels = {"state_labels": maze.states, "action_labels": maze.actions if config.action else None}
        paths = TrialTable(
            table, **columns, **options, **labels, condition_labels=maze.names if layout else None
        )
    episodes = paths.episodes
    if layout and episodes.count("condition") != count:
        raise ValueError(
            f"the map file holds {count} layouts, so the column {layout!r} must have {count} values, "
            f"not {episodes.count('condition')}"
        )
    if apart and not np.any(episodes.mask):
        raise ValueError(f"no move is left, since a path is cut wherever {' or '.join(apart)} changes")
    if config.action:
        # A path's last state needs no action, so that is no missed trial.
        last = np.arange(len(episodes)), paths.rows.shape[1] - 1 - np.argmax(paths.rows[:, ::-1] >= 0, 1)
        arrived = (np.asarray(episodes.states)[last] >= 0) & ~np.asarray(episodes.mask)[last]
        paths.episodes = dataclasses.replace(episodes, dropped=np.asarray(episodes.dropped) - arrived)
    return paths


def _cells(config: PathConfig, maze: Maze, table: Table) -> np.ndarray:
    """Each row's cell, `row · columns + column`, or NaN where that is missing."""
    missing = missing_codes(config.missing, {"state": config.row, "action": config.column})
    _, height, width = np.asarray(maze.free).shape
    try:
        row = encode(table, config.row, missing=missing["state"], labels=maze.states[:height])[0]
        column = encode(table, config.column, missing=missing["action"], labels=maze.states[:width])[0]
    except ValueError as error:
        raise ValueError(f"{error}, or else check the settings row, column and origin") from None
    return np.where((row < 0) | (column < 0), np.nan, row * width + column + config.origin)


def path_hint(maze: Maze) -> str:
    """What to check when a path makes a move that cannot be."""
    settings = "episode and undirected" if maze.free is None else "origin, row, column, episode and bump"
    return f"check the settings {settings}"
