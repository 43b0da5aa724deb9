"""Results that print as a few lines of their main numbers."""

import dataclasses
import textwrap
from typing import Any

import equinox as eqx
import jax
import numpy as np

from telicjax.core.checks import is_traced

# An array with more entries than this is named with its shape.
_SHOWN_ENTRIES = 6
_WIDTH = 100


class AbstractSummary(eqx.Module):
    """A module that prints its numbers and short arrays, and only names its other fields."""

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        # A tree of shapes or of `vmap` axes has no numbers to show.
        if is_traced(leaves) or not any(map(eqx.is_array, leaves)):
            return f"{type(self).__name__}(...)"
        title, *rest = self._lines()
        return "\n".join(
            [
                title,
                *(textwrap.fill(line, _WIDTH, initial_indent="  ", subsequent_indent="  ") for line in rest),
            ]
        ).replace("\N{NO-BREAK SPACE}", " ")

    def _shown(self) -> dict[str, Any]:
        """What to print, by name. A subclass may add a property or leave out a field."""
        fields = (field.name for field in dataclasses.fields(self) if field.repr)
        return {name: getattr(self, name) for name in fields if not name.startswith("_")}

    def _lines(self) -> list[str]:
        return [type(self).__name__, *describe(self._shown(), np.array(True))]


def describe(values: dict[str, Any], lanes: np.ndarray) -> list[str]:
    """A line of the values in the marked lanes, as ranges if they are many, and one that names the rest."""
    numbers, others = [], []
    for name, value in values.items():
        if not eqx.is_array_like(value):
            others += [] if value is None else [name]
            continue
        value = np.asarray(value)
        if value.size <= _SHOWN_ENTRIES and lanes.all():
            numbers.append(f"{name} = {_text(value)}")
        elif value.shape == lanes.shape:
            low, high = _text(value[lanes].min()), _text(value[lanes].max())
            numbers.append(f"{name} = {low}" + f" to {high}" * (low != high))
        else:
            others.append(f"{name} {list(value.shape)}")
    numbers, others = (
        ", ".join(x.replace(" ", "\N{NO-BREAK SPACE}") for x in xs) for xs in (numbers, others)
    )
    return [line for line in (numbers, others and f"also: {others}") if line]


def _text(value: np.ndarray) -> str:
    if value.ndim:
        return f"[{', '.join(map(_text, value))}]"
    return str(value) if value.dtype.kind in "biu" else f"{float(value):.4g}"
