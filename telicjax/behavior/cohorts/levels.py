"""What is estimated for each factor: its own labels, their mean, and differences."""

import enum
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from telicjax.behavior.cohorts.design import Design
from telicjax.behavior.measures.estimates import Interval
from telicjax.io.tables.labels import show

if TYPE_CHECKING:
    import xarray as xr

FACTORS = ("group", "condition", "period")
LEVELS = tuple(f"{factor}_level" for factor in FACTORS)
CELLS = ("subject", "own_condition", "own_period")


class Kind(enum.IntEnum):
    """What a level of a factor is."""

    LABEL = 0
    MEAN = 1
    DIFFERENCE = 2


def group_pairs(count: int) -> list[tuple[int, int]]:
    """Each group, with each earlier one to subtract."""
    return [(second, first) for first, second in itertools.combinations(range(count), 2)]


def outline(design: Design, notes: Iterable[str], level: float, seed: int) -> "xr.Dataset":
    """The dataset of a `CohortEstimates` that has no measure yet."""
    import xarray as xr

    groups, conditions, periods = design.group.labels, design.condition.labels, design.period.labels
    # A word, since a spreadsheet reads "5 - 1" as a date.
    minus = "{} minus {}".format
    differences = (
        [minus(groups[second], groups[first]) for second, first in group_pairs(len(groups))],
        [minus(label, conditions[0]) for label in conditions[1:]],
        [minus(periods[-1], periods[0]), "slope"][: len(periods) - 1],
    )
    own = dict(zip(CELLS, map(list, (design.subjects, conditions, periods)), strict=True))
    dataset = xr.Dataset(coords=own | {"statistic": list(Interval._fields)})
    for factor, labels, contrasts in zip(FACTORS, (groups, conditions, periods), differences, strict=True):
        mean = ["mean"] * (factor != "group" and len(labels) > 1)
        added = [f"({name})" if name in labels else name for name in (*mean, *contrasts)]
        dataset[f"{factor}_level"] = [*labels, *added]
        kinds = np.repeat(list(Kind), [len(labels), len(mean), len(contrasts)])
        dataset[f"{factor}_kind"] = f"{factor}_level", kinds
    steps = design.totals(1).astype(int)
    return dataset.assign(
        subject_group=("subject", np.array(groups)[design.group.codes]),
        n_steps=(CELLS, steps),
        level=level,
        resampling_seed=seed,
        notes="\n".join([*_too_few(design, steps > 0), *notes]),
    )


def extend(values: Float[np.ndarray, "subjects conditions periods *K"]) -> np.ndarray:
    """Each subject's values for all the levels of condition and period, in `outline`'s order."""
    if (count := values.shape[2]) > 1:
        time = np.arange(count).reshape(count, *[1] * (values.ndim - 3)) + 0 * values
        time -= _mean(time, 2)
        spread = _mean(time**2, 2)
        slope = _mean(time * values, 2) / np.where(spread > 0, spread, np.nan)
        changes = [values[:, :, -1:] - values[:, :, :1], slope][: count - 1]
        values = np.concatenate([values, _mean(values, 2), *changes], 2)
    if values.shape[1] > 1:
        values = np.concatenate([values, _mean(values, 1), values[:, 1:] - values[:, :1]], 1)
    return values


def _mean(values: np.ndarray, axis: int) -> np.ndarray:
    known = np.sum(~np.isnan(values), axis, keepdims=True)
    return np.nansum(values, axis, keepdims=True) / np.where(known > 0, known, np.nan)


def _too_few(design: Design, present: np.ndarray) -> Iterator[str]:
    groups, lone = design.group.labels, 0
    for code, label in enumerate(groups):
        members = np.flatnonzero((design.group.codes == code) & present.any((1, 2)))
        if len(members) > 1:
            lone += np.sum(present[members].sum(0) == 1)
        elif len(groups) == 1:
            yield "There is only one subject, so there are no intervals."
        else:
            has = (
                f"only one subject, {design.subjects[members[0]]!r}"
                if len(members)
                else "no subject with data"
            )
            yield f"Group {label!r} has {has}, so neither it nor a difference from it has an interval."
    if lone:
        yield f"{lone} combinations of group, condition and period have only one subject, and so no interval."
    paired = np.any(present & present[:, :1], (0, 2))
    if unpaired := [
        label for label, seen in zip(design.condition.labels[1:], paired[1:], strict=True) if not seen
    ]:
        yield (
            f"No subject has both condition {design.condition.labels[0]!r} and {show(unpaired)} in one "
            "period, so those are not compared. To compare subjects, name the column as the group."
        )
    if not np.any(present[..., 0] & present[..., -1]):
        yield "No subject has both the first period and the last in one condition, so those are not compared."
