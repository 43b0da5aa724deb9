"""Columns of labels as codes from 0, with every doubtful label named rather than guessed at."""

import decimal
import difflib
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from telicjax.io.tables import as_number, clean, place

if TYPE_CHECKING:
    import pandas as pd

Label = int | float | str

_SENTINELS = frozenset({99, 999, 9999, 99999})
# A word this many times rarer than one that it resembles is taken for a slip.
_TYPO_RARITY = 50
_NO_ANSWER = re.compile(
    r"none|null|nil|miss(ed|ing)?|time[ _-]?out|too[ _-]?(slow|late)|no[ _-]?(resp(onse)?|answer|choice)"
    r"|[-–—.?]+|\[\]|#.*[!?]|[+-]?inf(inity)?",
    re.IGNORECASE,
)


def as_label(value: Any) -> Label | None:
    """One spelling for each label, so that 2, 2.0 and "2" are the same; `None` for a blank."""
    text = None if value is None else clean(value)
    if text is None:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    number = as_number(text)
    if number is None:
        return text
    if number % 1 or re.match(r"0\d", text):
        # Subjects 1.1 and 1.10 are two people, and 011 and 11 two stimuli.
        return number if str(number) == text else text
    # Long identifiers keep all their digits.
    return int(number) if abs(number) < 2**53 else int(decimal.Decimal(text.replace("\N{MINUS SIGN}", "-")))


def encode(
    table: "pd.DataFrame",
    column: Any,
    *,
    missing: Collection[Label | None] = (),
    labels: Sequence[Any] | None = None,
) -> tuple[Int[np.ndarray, " rows"], tuple[Label, ...]]:
    """Each row's index among the labels, or -1 if it is missing; and the labels, by default sorted."""
    codes, distinct = table[column].factorize()
    found = [None if label in missing else label for label in map(as_label, distinct)]
    if labels is None:
        order = sorted({label for label in found if label is not None}, key=_natural_order)
    else:
        order = [as_label(label) for label in labels]
        if None in order or len(set(order)) < len(order):
            raise ValueError(f"the labels given for column {column!r} hold a blank or a repeat")
    index = {label: i for i, label in enumerate(order)} | {None: -1}
    for code, label in enumerate(found):
        if label not in index:
            raise ValueError(
                f"{place(table, codes == code, column)}: {label!r} is not among {show(order)}; "
                "if it marks a missed trial, name it as missing"
            )
    return np.array([*(index[label] for label in found), -1], np.int32)[codes], tuple(order)  # pyright: ignore[reportReturnType]


def suspect(labels: Sequence[Label], counts: Int[np.ndarray, " labels"]) -> tuple[int, str] | None:
    """The first label that may be a missing code or a slip of the pen, and why it seems so."""
    numeric = np.array([as_number(str(label)) is not None for label in labels])
    values = np.array([as_number(str(label)) for label in labels], float)
    spellings: dict[str, int] = {}
    for i, label in enumerate(labels):
        if _NO_ANSWER.fullmatch(str(label)):
            return i, "may mark a missed trial"
        plain = unicodedata.normalize("NFKC", str(label)).casefold().strip(" .,;'*_")
        twin = spellings.setdefault(plain if np.isnan(values[i]) else str(values[i]), i)
        if twin != i:
            rare, common = sorted((i, twin), key=lambda j: counts[j])
            return rare, f"may be another spelling of {labels[common]!r}"
    usual = [str(labels[i]) for i in np.argsort(-counts)[:20] if counts[i] >= _TYPO_RARITY * counts.min()]
    rarest = str(labels[int(np.argmin(counts))])
    if rarest.isalpha() and (near := difflib.get_close_matches(rarest, usual, 1, 0.7)):
        return int(np.argmin(counts)), f"may be another spelling of {near[0]!r}"
    if numeric.any() and not numeric.all():
        odd = ~numeric if counts[numeric].sum() >= counts[~numeric].sum() else numeric
        return int(np.argmax(odd)), f"is {'a number among text' if numeric[odd][0] else 'text among numbers'}"
    # One negative label among others is the usual missing code, unless the two labels are -x and x.
    if np.sum(values < 0) == 1 and not (len(values) == 2 and values.sum() == 0):
        return int(np.argmax(values < 0)), "may mark a missed trial"
    far = sentinel(values)
    return None if far is None else (far, "may mark a missed trial")


def sentinel(values: np.ndarray) -> int | None:
    """Which of the distinct values is a 99, -999 or the like, far from all the others."""
    for i in np.flatnonzero(np.isin(np.abs(values), list(_SENTINELS))):
        others = np.delete(values, i)
        if others.size and np.all(np.abs(values[i] - others) > np.abs(values[i]) / 2):
            return int(i)
    return None


def show(labels: Sequence[Any]) -> str:
    """A few labels, for a message."""
    shown = [repr(label)[:40] for label in labels[:8]]
    return ", ".join(shown + ([f"... {labels[-1]!r}"] if len(labels) > 8 else []))


def _natural_order(label: Label) -> tuple:
    """Numbers first, then text in which s2 comes before s10."""
    number = label if not isinstance(label, str) else as_number(label)
    if number is not None:
        return (0, number, str(label))
    return (1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(label)).casefold(), label)
