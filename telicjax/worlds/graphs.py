"""Environments from a table of edges or of transitions."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from telicjax.io.tables.cells import Table, numbers, refuse
from telicjax.io.tables.delimited import find_columns, read_cells
from telicjax.io.tables.labels import Label, encode, natural_order, show
from telicjax.io.text import naming
from telicjax.worlds.environment import Environment

MAX_OUTCOMES = 10**7
_ENDS = (("state", "next_state"), ("from", "to"), ("source", "target"))
_OPTIONAL = {"action": ("action",), "probability": ("probability", "prob", "p"), "layout": ("layout",)}
# Enough for thirds written as 0.33.
_ROUNDING = 0.0101


class StateGraph(NamedTuple):
    """What `read_graph` found.

    Attributes:
        layouts: an environment for each layout, with the same states.
        states: the states' labels in order, to give as `state_labels`.
        actions: the actions' labels, or `None` if each edge is an action of its own.
        layout_labels: to give as `condition_labels`, or `None` without a `layout` column.
        default_probs: the chance of each edge, if the table has probabilities but no actions.

    Examples:
        >>> np.savetxt("edges.csv", ["from,to", "hall,den", "den,hall"], "%s")
        >>> tx.read_graph("edges.csv").states
        ('den', 'hall')
    """

    layouts: list[Environment]
    states: tuple[Label, ...]
    actions: tuple[Label, ...] | None
    layout_labels: tuple[Label, ...] | None
    default_probs: Float[np.ndarray, "L S A"] | None

    @property
    def ends(self) -> tuple[Label, ...]:
        """The states that have no way out in any layout. A misspelt name shows up here."""
        closed = np.all([np.asarray(env.initial) == 0 for env in self.layouts], 0)
        return tuple(self.states[state] for state in np.flatnonzero(closed))

    def __repr__(self) -> str:
        actions = "one for each edge" if self.actions is None else show(self.actions)
        shown = {"layouts": len(self.layouts), "states": show(self.states), "actions": actions}
        shown["ends"] = show(self.ends) or "none"
        return "\n  ".join(["StateGraph", *(f"{name}: {value}" for name, value in shown.items())])


def read_graph(table: str | Path | Table, *, undirected: bool = False) -> StateGraph:
    """Read a file or DataFrame with one row for each edge, or for each outcome of an action.

    Its columns are `state` and `next_state`, or `from` and `to`, or `source` and `target`; and optionally
    `action`, `probability` and `layout`. Without `action`, each edge is an action that surely follows it.
    Arriving in a state with no way out ends the episode. The first state is uniform over the others.

    Args:
        undirected: each edge can also be taken backward. The table must have no actions or probabilities.

    Examples:
        >>> np.savetxt("edges.csv", ["from,to", "a,b", "b,c"], "%s")
        >>> tx.read_graph("edges.csv", undirected=True).layouts[0].legal.sum(1).tolist()
        [1, 2, 1]
    """
    cells, columns = _read(table)
    with naming(table):
        if undirected and (extra := {"action", "probability"} & set(columns)):
            raise ValueError(f"an undirected graph has no {min(extra)} column; list both directions instead")
        ends = {label for role in ("from", "to") for label in encode(cells, columns[role])[1]}
        states = tuple(sorted(ends, key=natural_order))
        codes, labels = {}, {}
        for role in ("layout", "from", "action", "to"):
            codes[role], labels[role] = np.zeros(len(cells), int), None
            if role in columns:
                given = states if role in ("from", "to") else None
                codes[role], labels[role] = encode(cells, columns[role], labels=given)
                refuse(cells, codes[role] < 0, columns[role], "the cell is blank")
        edges = np.stack(list(codes.values()), 1)
        if "probability" in columns:
            chances = _chances(cells, columns, edges)
            edges, chances = edges[chances > 0], chances[chances > 0]
        else:
            if "action" in columns:
                reason = "this action has several outcomes, so the table needs a probability column"
                distinct = np.unique(edges, axis=0, return_inverse=True)
                refuse(cells, _ranks(distinct[0][:, :3])[distinct[1]] > 0, columns["action"], reason)
            edges = np.unique(
                np.concatenate([edges, edges[:, [0, 3, 2, 1]]]) if undirected else edges, axis=0
            )
            chances = np.ones(len(edges))
        layouts, default = _build(edges, chances, len(states), labels)
    return StateGraph(
        layouts, states, labels["action"], labels["layout"], default if "probability" in columns else None
    )


def _read(source: str | Path | Table) -> tuple[Table, dict[str, str]]:
    """The table, and the name of each role's column."""
    tables, failure = [], None
    for ends in _ENDS:
        try:
            table = read_cells(source, ends, verbatim=True) if isinstance(source, str | Path) else source
        except ValueError as error:
            failure = failure or error
            continue
        tables.append(table)
        names = list(table.columns)
        with contextlib.suppress(ValueError):
            found: dict[str, int] = dict(zip(("from", "to"), find_columns(names, ends), strict=True))
            for role, spellings in _OPTIONAL.items():
                for spelling in reversed(spellings):
                    with contextlib.suppress(ValueError):
                        found[role] = find_columns(names, [spelling])[0]
            return table.iloc[:, list(found.values())], {role: names[i] for role, i in found.items()}
    if failure is not None:
        raise failure
    with naming(source):
        wanted = ", or ".join(" and ".join(map(repr, ends)) for ends in _ENDS)
        raise ValueError(
            f"a graph needs the columns {wanted}; the columns are {show(list(tables[0].columns))}"
        )


def _chances(cells: Table, columns: dict[str, str], edges: np.ndarray) -> np.ndarray:
    column = columns["probability"]
    chances = numbers(cells, column)
    refuse(cells, ~((chances >= 0) & (chances <= 1)), column, "a probability must lie from 0 to 1")
    choice = np.unique(edges[:, :3], axis=0, return_inverse=True)[1]
    totals = np.bincount(choice, chances)[choice]
    wrong, unit = np.abs(totals - 1) > _ROUNDING, "state and action" if "action" in columns else "state"
    refuse(
        cells, wrong, column, f"the probabilities of this {unit} add up to {totals[wrong.argmax()]:g}, not 1"
    )
    return chances / totals


def _ranks(keys: np.ndarray) -> np.ndarray:
    """Each of the sorted rows' place among those that equal it."""
    _, first, kind = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return np.arange(len(keys)) - first[kind]


def _build(
    edges: np.ndarray, chances: np.ndarray, states: int, labels: dict
) -> tuple[list[Environment], np.ndarray | None]:
    edges, kind = np.unique(edges, axis=0, return_inverse=True)
    (layout, state, action, following), chances = edges.T, np.bincount(kind, chances)
    slot, own = _ranks(edges[:, :3]), labels["action"] is None
    action, slot = (slot, action) if own else (action, slot)
    shape = layout.max() + 1, states, len(labels["action"] or range(action.max() + 1)), slot.max() + 1
    if np.prod(shape, dtype=float) > MAX_OUTCOMES:
        sizes = " × ".join(f"{size:,}" for size in shape)
        raise ValueError(
            f"layouts × states × actions × outcomes is {sizes}, but may be at most {MAX_OUTCOMES:,}"
        )
    successors, probs = np.broadcast_to(np.arange(states)[:, None, None], shape).copy(), np.zeros(shape)
    successors[layout, state, action, slot], probs[layout, state, action, slot] = following, chances
    legal = probs.any(-1)
    dead = ~legal.any(-1)
    legal[dead, 0], probs[dead, 0, 0] = True, 1
    default = probs[..., 0] if own else None
    probs = legal[..., None] * 1.0 if own else probs
    return [
        Environment(to, chance, ~ended / np.sum(~ended), done=ended[to] & (chance > 0), legal=allowed)
        for to, chance, ended, allowed in zip(successors, probs, dead, legal, strict=True)
    ], default
