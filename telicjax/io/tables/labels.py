"""Columns of labels as codes from 0."""

import decimal
import re
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Int

from telicjax.io.tables.cells import Table, as_number, clean, refuse

Label = int | float | str
Given = Sequence[object] | None
"""The labels that a user lists, if any."""


def as_label(value: object) -> Label | None:
    """One spelling for each label, so that 2, 2.0 and "2" are the same; `None` for a blank."""
    text = None if value is None else clean(value)
    if text is None:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    number = as_number(text)
    # Programs write a sign in an exponent; without one, 612e45 is a hexadecimal identifier.
    if number is None or re.search(r"e\d", text, re.IGNORECASE):
        return text
    if number % 1 or re.match(r"0\d", text):
        # Subjects 1.1 and 1.10 are two people, and 011 and 11 two stimuli.
        return number if str(number) == text else text
    # Long identifiers keep all their digits.
    return int(number) if abs(number) < 2**53 else int(decimal.Decimal(text.replace("\N{MINUS SIGN}", "-")))


def as_labels(values: object) -> set[Label | None]:
    """One value, or a collection of them, as labels."""
    if isinstance(values, Iterable) and not isinstance(values, str) and getattr(values, "ndim", 1):
        return set(map(as_label, values))
    return {as_label(values)}


def is_among(table: Table, column: Hashable, labels: Collection[Label | None]) -> Bool[np.ndarray, " rows"]:
    """Which rows hold one of the labels, of which `None` stands for a blank."""
    codes, distinct = table[column].factorize()
    return np.array([as_label(value) in labels for value in (*distinct, None)])[codes]


def encode(
    table: Table, column: Hashable, *, missing: Collection[Label | None] = (), labels: Given = None
) -> tuple[Int[np.ndarray, " rows"], tuple[Label, ...]]:
    """Each row's index among the labels, or -1 if it is missing; and the labels, by default sorted."""
    codes, distinct = table[column].factorize()
    found = [None if label in missing else label for label in map(as_label, distinct)]
    if labels is None:
        order = sorted({label for label in found if label is not None}, key=natural_order)
    else:
        order = [as_label(label) for label in labels]
        if None in order or len(set(order)) < len(order):
            raise ValueError(f"the labels given for column {column!r} hold a blank or a repeat")
    index = {label: i for i, label in enumerate(order)} | {None: -1}
    for code, label in enumerate(found):
        if label not in index:
            hint = "if it marks a missed trial, name it as missing"
            refuse(table, codes == code, column, f"{label!r} is not among {show(order)}; {hint}")
    return np.array([*(index[label] for label in found), -1], np.int32)[codes], tuple(order)  # pyright: ignore[reportReturnType]


def is_total(label: object) -> bool:
    """Whether this is what a spreadsheet calls its row of sums."""
    return str(label).lower() in ("total", "grand total")


def show(labels: Sequence[object]) -> str:
    """A few labels, for a message."""
    shown = [repr(label)[:40] for label in labels[:8]]
    return ", ".join(shown + ([f"... {labels[-1]!r}"] if len(labels) > 8 else []))


def natural_order(label: Label) -> tuple:
    """Numbers first, then text in which s2 comes before s10."""
    number = label if not isinstance(label, str) else as_number(label)
    if number is not None:
        return (0, number, str(label))
    return (1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(label)).casefold(), label)
