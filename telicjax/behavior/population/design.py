"""Groups, covariates and conditions as the two matrices of a mixed model, and the contrasts to report.

A subject has one coefficient for each parameter, and one more for each contrast between conditions that acts
on it. The mean of each coefficient is linear in the columns that describe the subject.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from telicjax.behavior.population.priors import require_names
from telicjax.worlds.episodes import Episodes

CONDITION = "condition"
# The work of a step is cubic in a subject's coefficients, and the time to compile it linear.
_MOST_COEFFICIENTS = 40
# With more levels than this, each is compared with the first only.
_ALL_PAIRS = 6

Columns = Mapping[str, Any]
"""One value for each subject, by name: in the order of their labels, or as a mapping from those."""


class Contrast(NamedTuple):
    """A difference between two rows of a design matrix, and the row halfway between them."""

    predictor: str
    label: str
    step: np.ndarray
    middle: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """A factor with its `levels`, or a covariate with none. The arrays have a row for each subject."""

    name: str
    values: np.ndarray
    columns: np.ndarray
    levels: tuple = ()

    def contrasts(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Each comparison's label, and the two rows that it compares."""
        if not self.levels:
            yield f"per SD of {np.std(self.values, ddof=1):.3g}", np.array([-0.5]), np.array([0.5])
        rows = level_rows(len(self.levels))
        for i, j in itertools.combinations(range(len(self.levels)), 2):
            if i == 0 or len(self.levels) <= _ALL_PAIRS:
                yield f"{self.levels[j]} - {self.levels[i]}", rows[i], rows[j]


def level_rows(count: int) -> np.ndarray:
    """Rows that sum to zero and lie 1 apart, so that the prior treats every pair of levels alike."""
    level, column = np.arange(count)[:, None], np.arange(1, max(count, 1))[None]
    return ((level == column) * column - (level < column)) / np.sqrt(2 * column * (column + 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Design:
    """Who the subjects are, and what acts on which parameter.

    Attributes:
        conditions: the conditions that vary within subjects and act on a parameter; else empty.
        condition_rows: for each condition code of the episodes, its place among those.
        acts_on: the parameters of each predictor.
    """

    parameters: tuple[str, ...]
    subjects: tuple
    predictors: tuple[Predictor, ...]
    conditions: tuple
    condition_rows: np.ndarray
    acts_on: dict[str, tuple[str, ...]]

    @property
    def between(self) -> np.ndarray:
        """`[subjects, columns]`, of which the first is 1."""
        return np.column_stack([np.ones(len(self.subjects)), *(p.columns for p in self.predictors)])

    @property
    def within(self) -> np.ndarray:
        """`[conditions, contrasts]`, of which the first is 1."""
        count = max(len(self.conditions), 1)
        return np.column_stack([np.ones(count), level_rows(count)])

    def by_condition(self, parameter: str) -> bool:
        """Whether the parameter differs between a subject's conditions."""
        return bool(self.conditions) and parameter in self.acts_on[CONDITION]

    @property
    def coefficients(self) -> list[tuple[str, int]]:
        """A subject's coefficients, as the parameter and the column of `within`."""
        counts = {name: len(self.conditions) if self.by_condition(name) else 1 for name in self.parameters}
        return [(name, j) for name, count in counts.items() for j in range(count)]

    def columns_of(self, parameter: str) -> list[int]:
        """The columns of `between` that act on the parameter."""
        acting = [[parameter in self.acts_on[p.name]] * p.columns.shape[1] for p in self.predictors]
        return np.flatnonzero([True, *itertools.chain(*acting)]).tolist()

    def place(self, predictor: Predictor, row: np.ndarray) -> np.ndarray:
        """The row of `between` for a subject who has these columns, and is average in all others."""
        parts = [row if p is predictor else np.zeros(p.columns.shape[1]) for p in self.predictors]
        return np.concatenate([[1], *parts])

    def cells(self, parameter: str) -> dict[str, np.ndarray]:
        """Each factor's levels crossed with the conditions, as weights on `[contrasts, columns]`."""
        factors = [p for p in self.predictors if p.levels and parameter in self.acts_on[p.name]]
        between = {
            f"{p.name} = {level}": self.place(p, row)
            for p in factors
            for level, row in zip(p.levels, level_rows(len(p.levels)), strict=True)
        } or {"": np.eye(self.between.shape[1])[0]}
        within = {"": np.eye(len(self.within))[0]}
        if self.by_condition(parameter):
            within = {f"{CONDITION} = {c}": row for c, row in zip(self.conditions, self.within, strict=True)}
        pairs = itertools.product(between.items(), within.items())
        return {", ".join(filter(None, (b, w))): np.outer(column, row) for (b, row), (w, column) in pairs}

    def contrasts(self, parameter: str) -> list[Contrast]:
        """Main effects and their interactions with conditions, as weights on `[contrasts, columns]`."""

        def compared(predictor: str, label: str, one: np.ndarray, other: np.ndarray) -> Contrast:
            return Contrast(predictor, label, other - one, (one + other) / 2)

        def average(width: int) -> Contrast:
            return Contrast("", "", *[np.eye(width)[0]] * 2)

        between, within = [average(self.between.shape[1])], [average(len(self.within))]
        for p in (p for p in self.predictors if parameter in self.acts_on[p.name]):
            between += [
                compared(p.name, label, self.place(p, a), self.place(p, b)) for label, a, b in p.contrasts()
            ]
        if self.by_condition(parameter):
            factor = Predictor(CONDITION, np.zeros(0), np.zeros(0), self.conditions)
            within += [
                compared(CONDITION, label, np.r_[1, a], np.r_[1, b]) for label, a, b in factor.contrasts()
            ]
        crossed = []
        for w, b in list(itertools.product(within, between))[1:]:
            both = bool(w.predictor and b.predictor)
            names = (f"{b.predictor} × {w.predictor}", f"({b.label}) × ({w.label})")
            names = names if both else (b.predictor + w.predictor, b.label + w.label)
            crossed.append(Contrast(*names, np.outer(w.step, b.step), np.outer(w.middle, b.middle)))
        return crossed


def make_design(
    episodes: Episodes,
    parameters: tuple[str, ...],
    groups: Columns | Sequence | None,
    covariates: Columns | None,
    effects: Mapping[str, Sequence[str]] | None,
) -> Design:
    """The design of `fit_population`'s arguments, checked."""
    subjects = episodes.labels.subject or tuple(range(episodes.n_subjects))
    labels = episodes.labels.condition or tuple(range(episodes.count("condition")))
    seen, (rows, steps) = np.zeros((len(subjects), len(labels)), bool), np.nonzero(np.asarray(episodes.mask))
    condition = np.broadcast_to(
        np.asarray(episodes.condition).reshape(len(episodes), -1), episodes.mask.shape
    )
    seen[np.asarray(episodes.subject)[rows], condition[rows, steps]] = True
    answered, used = seen.any(1), seen.any(0)
    if answered.sum() < 2:
        raise ValueError("a population needs two or more subjects with trials; fit_model fits a single one")
    groups = {} if groups is None else _named(groups, "group", subjects)
    covariates = {} if covariates is None else _named(covariates, "covariate", subjects)
    names = [*groups, *covariates, *[CONDITION] * int(used.sum() > 1)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{twice[0]!r} names two of the groups, covariates and conditions; rename one")
    if not isinstance(effects, Mapping | None):
        raise ValueError("effects must map a predictor to its parameters, as in {'group': ['learning_rate']}")
    require_names("effects", effects or {}, names, "predictors")
    acts_on = dict.fromkeys(names, parameters)
    for name, own in (effects or {}).items():
        acts_on[name] = (own,) if isinstance(own, str) else tuple(own)
        require_names(f"the effect of {name}", acts_on[name], parameters, "fitted parameters")
    conditions = ()
    if used.sum() > 1 and acts_on[CONDITION]:
        if seen.sum(1).max() > 1:
            conditions = tuple(itertools.compress(labels, used))
            for label, count in zip(conditions, seen.sum(0)[used], strict=True):
                if count == 1:
                    raise ValueError(f"only one subject has trials in condition {label!r}; {_TOO_FEW}")
        else:  # Nobody met two conditions, so they are groups.
            groups[CONDITION] = [labels[i] for i in np.where(answered, seen.argmax(1), used.argmax())]
    predictors = [_factor(name, values, subjects, answered) for name, values in groups.items()]
    predictors += [_covariate(name, values, subjects, answered) for name, values in covariates.items()]
    rows = np.maximum(np.cumsum(used) - 1, 0) * bool(conditions)
    design = Design(parameters, subjects, tuple(predictors), conditions, rows, acts_on)
    _require_separable(design, answered)
    if (count := len(design.coefficients)) > _MOST_COEFFICIENTS:
        raise ValueError(
            f"each subject would have {count} values over {len(design.within)} conditions, and the limit is "
            f"{_MOST_COEFFICIENTS}; name fewer parameters in effects for 'condition', or merge conditions"
        )
    return design


_TOO_FEW = (
    "its effect cannot be told from that subject's own difference. Merge it with another, or leave it out"
)


def _named(given: Any, kind: str, subjects: tuple) -> dict[str, list]:
    """Each column as a list in the subjects' order. A column given alone is called `kind`."""
    if hasattr(given, "columns"):
        given = {name: given[name] for name in given.columns}
    elif not isinstance(given, Mapping) or not all(map(_is_column, given.values())):
        given = {kind: given}
    return {str(name): _ordered(f"{kind} {name!r}", values, subjects) for name, values in given.items()}


def _is_column(values: Any) -> bool:
    return isinstance(values, Mapping) or np.ndim(values) > 0


def _ordered(name: str, values: Any, subjects: tuple) -> list:
    if hasattr(values, "index") and hasattr(values, "to_dict"):
        # A Series goes by its index, unless that only counts its rows.
        counts = list(values.index) == list(range(len(subjects))) and set(subjects) != set(values.index)
        if not values.index.is_unique:
            raise ValueError(f"{name} has a repeated index, but needs one value for each subject")
        values = values.to_list() if counts else values.to_dict()
    if isinstance(values, Mapping):
        return [values.get(subject) for subject in subjects]
    if np.shape(values) != (len(subjects),):
        raise ValueError(
            f"{name} needs one value for each of the {len(subjects)} subjects, not {np.size(values)}"
        )
    return [value.item() if hasattr(value, "item") else value for value in np.asarray(values, object)]


def _require_present(name: str, values: list, subjects: tuple) -> None:
    import pandas as pd

    lacking = [s for s, v in zip(subjects, values, strict=True) if pd.isna(v) or not str(v).strip()]
    if lacking:
        others = f" and {len(lacking) - 1} more" * (len(lacking) > 1)
        raise ValueError(
            f"{name} is missing for subject {lacking[0]!r}{others}; fill it in, or leave them out"
        )


def _factor(name: str, values: list, subjects: tuple, answered: np.ndarray) -> Predictor:
    _require_present(f"group {name!r}", values, subjects)
    levels = tuple(sorted(set(values), key=lambda level: (isinstance(level, str), level)))
    if len(levels) < 2:
        raise ValueError(f"every subject has {values[0]!r} for {name!r}, so there are no groups to compare")
    places = {level: code for code, level in enumerate(levels)}
    codes = np.array([places[value] for value in values])
    for level, count in zip(levels, np.bincount(codes[answered], minlength=len(levels)), strict=True):
        if count == 0:
            raise ValueError(f"no subject with {name} = {level!r} has an answered trial; leave them out")
        if count == 1:
            who = subjects[np.argmax(answered & (codes == places[level]))]
            raise ValueError(f"the group with {name} = {level!r} has only one subject, {who!r}; {_TOO_FEW}")
    return Predictor(name, codes, level_rows(len(levels))[codes], levels)


def _covariate(name: str, values: list, subjects: tuple, answered: np.ndarray) -> Predictor:
    _require_present(f"covariate {name!r}", values, subjects)
    for subject, value in zip(subjects, values, strict=True):
        if not isinstance(value, int | float | np.number) or not np.isfinite(value):
            raise ValueError(
                f"covariate {name!r} must be a finite number, but subject {subject!r} has {value!r}; "
                "labels go in groups"
            )
    numbers = np.array(values, float)
    if np.ptp(numbers[answered]) <= 1e-12 * np.abs(numbers).max():
        raise ValueError(
            f"covariate {name!r} is constant, {numbers[answered][0]:g} for every subject, so it can have no "
            "effect; leave it out"
        )
    return Predictor(name, numbers, ((numbers - numbers.mean()) / numbers.std(ddof=1))[:, None])


def _require_separable(design: Design, answered: np.ndarray) -> None:
    for parameter in design.parameters:
        matrix, earlier = np.ones((answered.sum(), 1)), []
        for predictor in (p for p in design.predictors if parameter in design.acts_on[p.name]):
            matrix = np.column_stack([matrix, predictor.columns[answered]])
            if np.linalg.matrix_rank(matrix, rtol=1e-6) < matrix.shape[1]:
                raise ValueError(
                    f"{predictor.name!r} follows from {' and '.join(earlier)} in these subjects, so their "
                    "effects cannot be told apart; leave one out"
                )
            earlier.append(repr(predictor.name))
