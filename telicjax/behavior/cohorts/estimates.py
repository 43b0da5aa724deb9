"""Subjects' values in each condition and period, as means and differences with intervals."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from jaxtyping import ArrayLike, Float

from telicjax.behavior.cohorts.intervals import mean_interval
from telicjax.behavior.cohorts.levels import CELLS, FACTORS, LEVELS, Kind, extend, group_pairs
from telicjax.behavior.measures.estimates import Interval
from telicjax.core.checks import require_shape
from telicjax.core.information import bits
from telicjax.io.tables.cells import Table
from telicjax.io.tables.labels import show

if TYPE_CHECKING:
    import xarray as xr

_IN_NATS = ("cost", "held_out", "complexity", "distance", "state_information", "goal_information")


class Finding(NamedTuple):
    """One estimate, and what it is of."""

    label: str
    is_difference: bool
    interval: Interval


class CohortEstimates:
    """What a `Cohort` measured: each subject's values, their means by group, and differences.

    Besides its own labels, a factor has levels such as `"b minus a"`: for each pair of groups, for each
    condition against the first, and for the last period against the first. Conditions and periods also have a
    `"mean"`, and three or more periods a `"slope"`, the least-squares change from one to the next. They are
    combined within each subject first, so their differences are paired.

    Attributes:
        dataset: all of it as an `xarray.Dataset`, from which this can be made again.

    Examples:
        >>> cohort = tx.Cohort(tx.Episodes(None, [[0]] * 4, subject=range(4)), group=["a", "a", "b", "b"])
        >>> estimates = cohort.average(score=[[1.0], [2.0], [5.0], [7.0]])
        >>> estimates.differences()[["group", "estimate"]].to_numpy().tolist()
        [['b minus a', 4.5]]
    """

    def __init__(self, dataset: "xr.Dataset") -> None:
        self.dataset = dataset

    def __repr__(self) -> str:
        first = [line for name in self._scalars()[:1] for line in self.sentences(name)]
        lines = [f"CohortEstimates of {', '.join(self.names)}", *first, *self.notes]
        return "\n  ".join(textwrap.fill(line, 100, subsequent_indent="    ") for line in lines)

    def __or__(self, other: Self) -> Self:
        """The measures of both, which must be of one cohort."""
        if not all(
            self.dataset[key].equals(other.dataset[key]) for key in ("subject_group", "level", *LEVELS)
        ):
            raise ValueError("these estimates have different subjects, groups, conditions, periods or levels")
        notes = "\n".join(dict.fromkeys(self.notes + other.notes))
        return type(self)(self.dataset.assign(other.dataset.data_vars).assign(notes=notes))

    @property
    def names(self) -> list[str]:
        """The measures."""
        return [name[:-9] for name in map(str, self.dataset) if name.endswith("_estimate")]

    @property
    def notes(self) -> list[str]:
        """What could not be estimated, and why."""
        return self.dataset["notes"].item().splitlines()

    def labels(self, factor: str) -> list[str]:
        """The labels of the groups, conditions or periods, without their mean and differences."""
        own = self.dataset[f"{factor}_kind"].values == Kind.LABEL
        return self.dataset[f"{factor}_level"].values[own].tolist()

    def assign(self, **measures: Float[ArrayLike, "subjects conditions periods *K"]) -> Self:
        """With more measures, given by each subject's values: one state's weight, say, or a product."""
        dataset, shape = self.dataset.copy(), self.dataset["n_steps"].shape
        members = [dataset["subject_group"].values == label for label in self.labels("group")]
        options = {"level": dataset["level"].item(), "seed": dataset["resampling_seed"].item()}
        for name, given in measures.items():
            require_shape(name, values := np.asarray(given, float), shape, (*shape, "K"))
            extended, rest = extend(values), ("feature",) * (values.ndim - 3)
            samples = [[extended[chosen]] for chosen in members]
            samples += [samples[second] + samples[first] for second, first in group_pairs(len(members))]
            ends = [mean_interval(*sample, **options) for sample in samples]
            counts = [np.sum(~np.isnan(np.concatenate(sample)), 0) for sample in samples]
            dataset[f"{name}_values"] = (*CELLS, *rest), values
            dataset[f"{name}_estimate"] = ("statistic", *LEVELS, *rest), np.stack(ends, 1)
            dataset[f"{name}_subjects"] = (*LEVELS, *rest), np.stack(counts)
        return type(self)(dataset)

    def in_bits(self) -> Self:
        """The same, with each amount of information in bits and named `NAME_bits`."""
        names = [name for name in self.names if name in _IN_NATS]
        parts = list(itertools.product(names, ("values", "estimate", "subjects")))
        dataset = self.dataset.rename({f"{name}_{part}": f"{name}_bits_{part}" for name, part in parts})
        scaled = [f"{name}_bits_{part}" for name, part in parts if part != "subjects"]
        return type(self)(dataset.assign({name: bits(dataset[name]) for name in scaled}))

    def values(self, name: str) -> Float[np.ndarray, "subjects conditions periods *K"]:
        """Each subject's values, with NaN where there are none."""
        return self._variable(name, "values").values

    def interval(
        self, name: str, *, group: object = None, condition: object = None, period: object = None
    ) -> Interval:
        """One estimate and its interval. A condition or period that is left out is the mean over them."""
        chosen = {}
        for factor, label in zip(FACTORS, (group, condition, period), strict=True):
            levels = self.dataset[f"{factor}_level"].values.tolist()
            if label is None and (len(levels) == 1 or factor != "group"):
                chosen[f"{factor}_level"] = self._overall(factor)
            elif str(label) in levels:
                chosen[f"{factor}_level"] = levels.index(str(label))
            else:
                raise ValueError(f"{factor} must be one of {show(levels)}, not {label!r}")
        return Interval(*self._variable(name, "estimate").isel(chosen).values)

    def subjects(self, *names: str) -> Table:
        """A row for each subject, condition and period with data, and a column for each measure.

        This and the other tables hold the named measures, or else all that are single numbers.
        """
        columns = {name: self._variable(name, "values") for name in names or self._scalars()}
        table = self.dataset[["subject_group", "n_steps"]].assign(columns)
        table = table.to_dataframe([dim for dim in (*CELLS, "feature") if dim in table.dims]).reset_index()
        table = table.rename(columns={"own_condition": "condition", "own_period": "period"})
        table.insert(1, "group", table.pop("subject_group"))
        return table.loc[table["n_steps"] > 0].reset_index(drop=True)

    def means(self, *names: str) -> Table:
        """A row for each measure, group, condition and period: `estimate`, `lower`, `upper`, `subjects`."""
        return self._table(names, differences=False)

    def differences(self, *names: str) -> Table:
        """The same for the differences, and for the differences of differences."""
        return self._table(names, differences=True)

    def findings(self, name: str) -> Iterator[Finding]:
        """A measure's main estimates by group and pair of groups: overall, over time and by condition.

        Where periods are compared, conditions are averaged, and the other way round.
        """
        ends = self._variable(name, "estimate").values
        if ends.ndim > 4:
            raise ValueError(f"{name} is no single number; pick one with assign, or use the tables")
        kinds = {factor: self.dataset[f"{factor}_kind"].values for factor in FACTORS}
        condition, period = self._overall("condition"), self._overall("period")
        within = [(condition, period)]
        within += [(condition, i) for i in np.flatnonzero(kinds["period"] == Kind.DIFFERENCE)]
        within += [(i, period) for i in np.flatnonzero(kinds["condition"] == Kind.DIFFERENCE)]
        for (condition, period), group in itertools.product(within, range(len(kinds["group"]))):
            index = dict(zip(FACTORS, (group, condition, period), strict=True))
            shown = [
                f"{factor} {self.dataset[f'{factor}_level'].values[i]}"
                for factor, i in index.items()
                if len(kinds[factor]) > 1 and kinds[factor][i] != Kind.MEAN
            ]
            if not np.isnan(ends[0, group, condition, period]):
                differs = any(kinds[factor][i] == Kind.DIFFERENCE for factor, i in index.items())
                yield Finding(", ".join(shown), differs, Interval(*ends[:, group, condition, period]))

    def sentences(self, name: str, most: int = 10) -> list[str]:
        """The first `findings`, in words."""
        lines, level = [], f"{100 * self.dataset['level'].item():g}%"
        for label, _, (mean, lower, upper) in itertools.islice(self.findings(name), most):
            ends = "no interval" if math.isnan(lower) else f"{level} interval {lower:.3g} to {upper:.3g}"
            lines.append(f"{name}{', ' if label else ''}{label}: {mean:.3g} ({ends}).")
        return lines

    def _overall(self, factor: str) -> int:
        return int(np.argmax(self.dataset[f"{factor}_kind"].values == Kind.MEAN))

    def _scalars(self) -> list[str]:
        return [name for name in self.names if self.values(name).ndim == 3]

    def _variable(self, name: str, part: str) -> "xr.DataArray":
        if name not in self.names:
            raise ValueError(f"there is no measure {name!r}; the measures are {show(self.names)}")
        return self.dataset[f"{name}_{part}"]

    def _table(self, names: Iterable[str], *, differences: bool) -> Table:
        import pandas as pd

        kinds = [self.dataset[f"{factor}_kind"] == Kind.DIFFERENCE for factor in FACTORS]
        wanted, tables = (kinds[0] | kinds[1] | kinds[2]) == differences, []
        for name in names or self._scalars():
            ends = self._variable(name, "estimate").to_dataset("statistic").rename(mean="estimate")
            ends = ends.assign(subjects=self._variable(name, "subjects"), wanted=wanted)
            table = ends.to_dataframe(ends["estimate"].dims).reset_index()
            table.insert(0, "measure", name)
            tables.append(table.loc[table.pop("wanted") & table["estimate"].notna()])
        return pd.concat(tables, ignore_index=True).rename(columns=dict(zip(LEVELS, FACTORS, strict=True)))
