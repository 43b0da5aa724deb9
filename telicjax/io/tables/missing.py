"""The codes of missed trials: those that the user names, and doubtful values, which are never guessed at."""

import difflib
import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from jaxtyping import Int

from telicjax.io.tables.cells import Table, as_number, refuse
from telicjax.io.tables.labels import Label, as_labels, is_total

Missing = Label | Sequence[Label] | Mapping[str, Label | Sequence[Label]] | None

# A named missing code that is a reward this rarely could as well be missing as real.
_RARE_SHARE = 0.05
_SENTINELS = frozenset({99, 999, 9999, 99999})
# A word this many times rarer than one that it resembles is taken for a slip.
_TYPO_RARITY = 50
_NO_ANSWER = re.compile(
    r"none|null|nil|miss(ed|ing)?|time[ _-]?out|too[ _-]?(slow|late)|no[ _-]?(resp(onse)?|answer|choice)"
    r"|[-–—.?]+|\[\]|#.*[!?]|[+-]?inf(inity)?",
    re.IGNORECASE,
)


def missing_codes(missing: Missing, columns: Mapping[str, str]) -> dict[str, set]:
    """The missing codes of each role that can have any."""
    roles = [role for role in ("state", "action", "reward") if role in columns]
    if not isinstance(missing, Mapping):
        return {role: set() if role == "reward" else as_labels(missing) - {None} for role in roles}
    names = [columns[role] for role in roles]
    if unknown := [name for name in missing if name not in names]:
        raise ValueError(f"missing names the column {unknown[0]!r}, which is not one of {names}")
    return {role: as_labels(missing.get(columns[role])) - {None} for role in roles}


def check_labels(table: Table, column: Hashable, role: str, codes: np.ndarray, labels: tuple) -> None:
    """Name a state or action that may be a missing code or a slip of the pen."""
    if labels and (doubt := _suspect(labels, np.bincount(codes[codes >= 0]))):
        code, reason = doubt
        advice = f"missing={labels[code]!r} to drop such trials, or list every real {role} in {role}_labels"
        refuse(table, codes == code, column, f"{labels[code]!r} {reason}. Correct it, set {advice}")


def check_groups(table: Table, column: Hashable, role: str, codes: np.ndarray, labels: tuple) -> None:
    """Name a row of sums, or a subject or condition that would be split in two by the way it was typed."""
    if is_total(last := labels[codes[-1]]) and np.sum(codes == codes[-1]) == 1:
        refuse(table, codes == codes[-1], column, f"{last!r} looks like a row of sums; remove it")
    spellings: dict[str, int] = {}
    counts = np.bincount(codes)
    for code, label in enumerate(labels if role in ("subject", "condition", "group") else ()):
        twin = spellings.setdefault(_plain(label), code)
        rare, common = sorted((code, twin), key=lambda i: counts[i])
        # Single letters in both cases are a way to number subjects, and Aa and AA may both be conditions.
        doubtful = len(str(label)) > 1 if role == "subject" else 10 * counts[rare] <= counts[common]
        if twin != code and doubtful:
            doubt = f"{labels[rare]!r} may be another spelling of {labels[common]!r}; correct it"
            refuse(table, codes == rare, column, f"{doubt} or, if they are two {role}s, rename one")


def check_rewards(table: Table, column: Hashable, rewards: np.ndarray, missing: set) -> None:
    """Name a reward that may be a missing code: a rare one that is such a code elsewhere, or -999."""
    values, counts = np.unique(rewards[~np.isnan(rewards)], return_counts=True)
    rare = counts < _RARE_SHARE * counts.sum()
    doubtful = rare & np.isin(values, [code for code in missing if not isinstance(code, str)])
    if (far := _sentinel(values)) is not None:
        doubtful[far] = True
    if doubtful.any():
        value = values[np.argmax(doubtful)]
        doubt = f"{value:g} may be a reward or a missing code. Give missing by column"
        advice = f"{{{column!r}: {value:g}}} drops such trials; {{{column!r}: []}} keeps them"
        refuse(table, rewards == value, column, f"{doubt}: {advice}")


def _suspect(labels: Sequence[Label], counts: Int[np.ndarray, " labels"]) -> tuple[int, str] | None:
    """The first label that may be a missing code or a slip of the pen, and why it seems so."""
    values = np.array([as_number(str(label)) for label in labels], float)
    numeric = ~np.isnan(values)
    spellings: dict[str, int] = {}
    for i, label in enumerate(labels):
        if _NO_ANSWER.fullmatch(str(label)):
            return i, "may mark a missed trial"
        twin = spellings.setdefault(_plain(label) if np.isnan(values[i]) else str(values[i]), i)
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
    far = _sentinel(values)
    return None if far is None else (far, "may mark a missed trial")


def _plain(label: Label) -> str:
    return unicodedata.normalize("NFKC", str(label)).casefold().strip(" .,;'*_") or str(label)


def _sentinel(values: np.ndarray) -> int | None:
    """Which of the distinct values is a 99, -999 or the like, far from all the others."""
    for i in np.flatnonzero(np.isin(np.abs(values), list(_SENTINELS))):
        others = np.delete(values, i)
        if others.size and np.all(np.abs(values[i] - others) > np.abs(values[i]) / 2):
            return int(i)
    return None
