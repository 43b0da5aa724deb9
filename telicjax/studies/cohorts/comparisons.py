"""What the studies that compare groups, conditions and periods share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import xarray as xr

from telicjax.behavior.cohorts.cohort import Cohort
from telicjax.behavior.cohorts.estimates import CohortEstimates
from telicjax.plots.cohorts import plot_differences, plot_means
from telicjax.studies.runtime.display import Figures, Tables, panels
from telicjax.studies.your_data.trials import TableConfig, given_settings
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.trial_table import TrialTable

Column = str | msgspec.UnsetType
"""A column's name. Left unset, it is no part of the run's identity."""
Periods = Annotated[int, msgspec.Meta(ge=1, le=100)] | msgspec.UnsetType


def cohort_of(config: TableConfig, data: TrialTable | Episodes, **others: Any) -> Cohort:
    """The cohort for a config with the settings `group`, `period` and `periods`, and `Cohort`'s `others`."""
    factors = given_settings(config, "group", "period", "periods")
    if factors and not config.data:
        raise ValueError(f"the setting {min(factors)} is for a table of your own; give data=FILE")
    if "periods" in factors and "period" not in factors:
        raise ValueError("periods joins the values of a column, which the setting period must name")
    count = factors.pop("periods", None)
    try:
        return Cohort(data, **factors, **others, n_periods=count, seed=config.seed)
    except ValueError as error:
        raise ValueError(str(error).replace("set n_periods", "set periods")) from None


def estimates_of(results: xr.Dataset) -> CohortEstimates | None:
    """The stored estimates in bits. Results of earlier releases have none."""
    return CohortEstimates(results).in_bits() if "subject_group" in results else None


def cohort_tables(results: xr.Dataset) -> Tables:
    """The means, any differences, and each subject's values."""
    if (estimates := estimates_of(results)) is None:
        return {}
    tables = {"differences": estimates.differences(), "means": estimates.means()}
    tables["subject_values"] = estimates.subjects()
    return {name: table for name, table in tables.items() if len(table)}


def cohort_figures(results: xr.Dataset, titles: Mapping[str, str]) -> Figures:
    """The measures that have a title, along each factor that varies, and their differences."""
    if (estimates := estimates_of(results)) is None:
        return {}
    names = [name for name in titles if name in estimates.names]
    factors: list = [factor for factor in ("period", "condition") if len(estimates.labels(factor)) > 1]
    factors = factors or ["group"]
    means, axes = panels((3.9 * len(names), 3.4 * len(factors)), len(factors), len(names), squeeze=False)
    for row, factor in zip(axes, factors, strict=True):
        for ax, name in zip(row, names, strict=True):
            plot_means(ax, estimates, name, along=factor, legend=ax is axes[0, 0])
            ax.set_ylabel(titles[name])
    note = " (simulated data)" if "SIMULATED" in results["source"].item() else ""
    means.suptitle(f"Subjects, and means with 95% intervals{note}")
    rows = {name: sum(found.is_difference for found in estimates.findings(name)) for name in names}
    rows = {name: min(count, 20) for name, count in rows.items() if count}
    if not rows:
        return {"means": means}
    heights = [0.8 + 0.27 * count for count in rows.values()]
    differences, axes = panels((9, 0.4 + sum(heights)), len(rows), squeeze=False, height_ratios=heights)
    for ax, (name, count) in zip(axes.flat, rows.items(), strict=True):
        plot_differences(ax, estimates, name, most=count)
        ax.set_xlabel(titles[name])
    differences.suptitle(f"Differences, with 95% intervals{note}")
    return {"means": means, "differences": differences}


def cohort_lines(results: xr.Dataset, names: Sequence[str]) -> list[str]:
    """What could not be estimated, and then the main findings on those measures that there are."""
    if (estimates := estimates_of(results)) is None:
        return []
    found = [line for name in names if name in estimates.names for line in estimates.sentences(name, 12)]
    return estimates.notes + found
