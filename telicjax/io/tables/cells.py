"""What the cells of a table hold: blanks, numbers as people write them, or text."""

import re
import unicodedata
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

if TYPE_CHECKING:
    import pandas as pd

type Table = pd.DataFrame
"""Evaluated lazily, so that pandas is only imported to read a table."""

SPACE_BAR = " "
"""A cell of one space, which a file must quote. It is a label, but among numbers a blank."""

_BLANKS = frozenset({"", "nan", "na", "n/a", "#n/a", "<na>"})
_TRUTHS = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def numbers(table: Table, column: Hashable) -> Float[np.ndarray, " rows"]:
    """A column as finite numbers, with NaN for blanks. Any other cell is named in a `ValueError`."""
    codes, distinct = table[column].factorize()
    texts = [clean(str(value).strip()) for value in distinct]
    commas = [text for text in texts if text and _DECIMAL_COMMA.fullmatch(text)]
    # 1,234 could be either; one 0,5 in a column without points settles it.
    if not all(map(_THOUSANDS.fullmatch, commas)) and not any("." in text for text in texts if text):
        texts = [text and text.replace(",", ".") for text in texts]
    values = [np.nan if text is None else as_number(text) for text in texts]
    if None in values:
        code = values.index(None)
        hint = "; write it with a decimal point and no comma" if texts[code] in commas else ""
        refuse(table, codes == code, column, f"{str(distinct[code])[:60]!r} is not a finite number{hint}")
    return np.array([*values, np.nan], float)[codes]


def clean(value: object) -> str | None:
    """A cell's text without stray spacing, or `None` if it is blank."""
    if str(value) == SPACE_BAR:
        return SPACE_BAR
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    return None if text.lower() in _BLANKS else text


def as_number(text: str) -> float | None:
    """The finite number that the text spells, with `true` as 1 and `false` as 0, if there is one."""
    text = text.replace("\N{MINUS SIGN}", "-")
    value = float(text) if _NUMBER.fullmatch(text) else _TRUTHS.get(text.lower())
    return value if value is not None and np.isfinite(value) else None


def refuse(table: Table, rows: np.ndarray, column: Hashable, reason: str) -> None:
    """If any row is marked, raise a `ValueError` that says where the first one is."""
    if rows.any():
        unit = "line" if table.index.name == "line" else "row"
        raise ValueError(f"{unit} {table.index[np.argmax(rows)]}, column {column!r}: {reason}")
