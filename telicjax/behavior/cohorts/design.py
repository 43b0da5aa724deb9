"""Which group each subject is in, and which condition and period each step."""

import re
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from telicjax.core.checks import require_count, require_shape
from telicjax.io.tables.labels import as_label, natural_order, show
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.trial_table import TrialTable

ALL = "all"
"""The one level of a factor that is not given."""

MAX_LEVELS = {"group": 12, "condition": 100, "period": 100}


class Factor(NamedTuple):
    """Codes from 0, for each subject or for each step, and their labels."""

    codes: Int[np.ndarray, "..."]
    labels: tuple[str, ...]


class Design(NamedTuple):
    """The subjects' names, whose each episode is, the steps that count, and how they are split."""

    subjects: tuple[str, ...]
    subject: Int[np.ndarray, " E"]
    mask: Bool[np.ndarray, "E T"]
    group: Factor
    condition: Factor
    period: Factor

    @property
    def shape(self) -> tuple[int, int, int]:
        """How many subjects, conditions and periods there are."""
        return len(self.subjects), len(self.condition.labels), len(self.period.labels)

    @property
    def cells(self) -> Int[np.ndarray, "E T"]:
        """Each step's flat index into `shape`."""
        codes = self.subject[:, None], self.condition.codes, self.period.codes
        return np.ravel_multi_index(codes, self.shape)

    def totals(self, values: Any) -> np.ndarray:
        """The sum of `[E, T]` values over the steps of each subject, condition and period."""
        weights = np.broadcast_to(values, self.mask.shape)[self.mask]
        return np.bincount(self.cells[self.mask], weights, np.prod(self.shape)).reshape(self.shape)


def whole(shape: tuple[int, ...]) -> Factor:
    """A factor that splits nothing."""
    return Factor(np.zeros(shape, int), (ALL,))


def group_factor(data: Episodes | TrialTable, given: Any) -> Factor:
    """From a label for each subject, or the name of their column."""
    size = (data.episodes if isinstance(data, TrialTable) else data).n_subjects
    if given is None:
        return whole((size,))
    given = _table(data, "group").subject_labels(given) if isinstance(given, str) else given
    require_shape("group", np.asarray(given, object), (size,))
    return _ordered("group", *_encode(np.asarray(given, object)), np.ones(size, bool))


def step_factor(name: str, data: Episodes | TrialTable, given: Any, runs: int | None = None) -> Factor:
    """From labels for each episode or step, or the name of their column; joined into `runs` if given."""
    episodes = data.episodes if isinstance(data, TrialTable) else data
    mask = np.asarray(episodes.mask)
    if isinstance(given, str):
        codes, labels = _table(data, name).trial_labels(given)
    else:
        given = np.asarray(given)
        require_shape(name, given, mask.shape[:1], mask.shape, (1, mask.shape[1]))
        codes, labels = _encode(given.reshape(len(given), -1))
    seen_at = data.rows if isinstance(data, TrialTable) else np.arange(mask.size).reshape(mask.shape)
    return _ordered(name, np.broadcast_to(codes, mask.shape), labels, mask, seen_at, runs)


def own_conditions(episodes: Episodes) -> Factor:
    """The conditions that the episodes hold."""
    labels = episodes.labels.condition or range(episodes.count("condition"))
    codes = np.broadcast_to(np.asarray(episodes.condition).reshape(len(episodes), -1), episodes.states.shape)
    return whole(codes.shape) if tuple(labels) == (0,) else Factor(codes, tuple(map(str, labels)))


def _table(data: Episodes | TrialTable, name: str) -> TrialTable:
    if not isinstance(data, TrialTable):
        raise ValueError(f"{name} names a column, so give the cohort a TrialTable in place of Episodes")
    return data


def _encode(values: np.ndarray) -> tuple[np.ndarray, tuple]:
    distinct, codes = np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)
    found = [None if value == "None" else as_label(value) for value in distinct.tolist()]
    labels = sorted({label for label in found if label is not None}, key=natural_order)
    index = {label: i for i, label in enumerate(labels)} | {None: -1}
    return np.array([index[label] for label in found])[codes], tuple(labels)


def _ordered(
    name: str,
    codes: np.ndarray,
    labels: tuple,
    used: np.ndarray,
    seen_at: Any = None,
    runs: int | None = None,
) -> Factor:
    if (codes[used] < 0).any():
        place = np.argwhere(used & (codes < 0))[0].tolist()
        raise ValueError(f"{name} has no value at index {place}")
    order = np.unique(codes[used])
    if name == "period" and not all(re.search(r"\d", str(labels[code])) for code in order):
        # The alphabet would put "post" before "pre".
        in_time = codes[used][np.argsort(seen_at[used])]
        order = in_time[np.sort(np.unique(in_time, return_index=True)[1])]
    if runs is not None and require_count("n_periods", runs) > len(order):
        raise ValueError(f"{runs} periods were asked for, but period has only {len(order)} values")
    parts = np.array_split(order, runs or len(order))
    if len(parts) > MAX_LEVELS[name]:
        hint = "; set n_periods to join them" if name == "period" else ""
        listed = f"{len(parts):,} values ({show([labels[code] for code in order])})"
        raise ValueError(f"{name} has {listed}, but at most {MAX_LEVELS[name]} are compared{hint}")
    recoded = np.zeros(len(labels) + 1, int)
    for i, part in enumerate(parts):
        recoded[part] = i
    names = (" to ".join(str(labels[code]) for code in dict.fromkeys(part[[0, -1]])) for part in parts)
    return Factor(recoded[codes], tuple(names))
