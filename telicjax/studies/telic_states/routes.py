"""The same routes fall into one telic state or two, as the goal changes (Fig. 1)."""

import itertools
import math
from typing import Annotated

import msgspec
import numpy as np
import xarray as xr

from telicjax.core.information import bits
from telicjax.studies.runtime.display import Figures, Tables, panels
from telicjax.studies.runtime.study import Count, Run, StudyConfig
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.telic.projection.project import project
from telicjax.telic.representation import Representation

_GOALS = ("park", "park and coffee")
_MAX_ROUTES = 1000


class Config(StudyConfig, frozen=True, kw_only=True):
    blocks: tuple[Count, Count]
    cafe: tuple[int, int]
    epsilon: Annotated[float, msgspec.Meta(ge=1e-3, lt=1)]

    def __post_init__(self) -> None:
        if sum(self.blocks) > 100 or math.comb(sum(self.blocks), self.blocks[0]) > _MAX_ROUTES:
            raise ValueError(f"blocks may make at most {_MAX_ROUTES:,} routes of at most 100 blocks")
        if not all(0 <= place <= size for place, size in zip(self.cafe, self.blocks, strict=True)):
            raise ValueError("cafe must lie between home, [0, 0], and the park, at blocks")


def compute(config: Config, run: Run) -> xr.Dataset:
    length = sum(config.blocks)
    turns = itertools.combinations(range(length), config.blocks[0])
    south = np.array([np.isin(np.arange(length), chosen) for chosen in turns])
    corners = np.pad(np.stack([south, ~south], -1).cumsum(1), ((0, 0), (1, 0), (0, 0)))
    arrives, passes = (np.all(corners == place, -1).any(1) for place in (config.blocks, config.cafe))
    events = np.array([arrives, arrives & passes], float)
    bins = Representation.bins(config.epsilon)
    uniform = np.full(len(corners), -math.log(len(corners)))
    found = [project(FiniteExperiences(uniform, event), bins.best) for event in events]
    variables = {
        "corners": (("route", "time", "axis"), corners),
        "state": (("goal", "route"), np.asarray(bins.index(events[..., None]))),
        "projected": (("goal", "route"), np.array([one.experiences.probs for one in found])),
        "distance": ("goal", np.array([one.distance for one in found])),
        "status": ("goal", np.array([one.status for one in found])),
        "cafe": ("axis", list(config.cafe)),
    }
    return xr.Dataset(variables, {"goal": list(_GOALS), "route": np.arange(len(corners))})


def tables(results: xr.Dataset) -> Tables:
    return {"routes": results[["state", "projected"]].to_dataframe()}


def figures(results: xr.Dataset) -> Figures:
    figure, axes = panels((9, 4.5), 1, 2)
    corners = results.corners.values
    places = {"home": (0, 0), "park": corners[0, -1], "café": results.cafe.values}
    for ax, goal in zip(axes, _GOALS, strict=True):
        distinct, labels = np.unique(results.state.sel(goal=goal), return_inverse=True)
        for route, shift, label in zip(corners, np.linspace(-0.05, 0.05, len(corners)), labels, strict=True):
            ax.plot(route[:, 1] + shift, route[:, 0] - shift, color=f"C{label}")
        for name, (row, column) in places.items():
            ax.text(column, row, name, ha="center", va="center", bbox={"boxstyle": "round", "fc": "white"})
        ax.set(title=f"Goal: {goal}. Telic states: {len(distinct)}", aspect="equal")
        ax.invert_yaxis()
        ax.set_axis_off()
    return {"routes": figure}


def summary(results: xr.Dataset) -> list[str]:
    lines = []
    for goal in _GOALS:
        one = results.sel(goal=goal)
        sizes = " and ".join(map(str, np.unique(one.state, return_counts=True)[1]))
        cost = f"is {bits(float(one.distance)):.3f} bits away" if one.status == 0 else "was not reached"
        lines.append(
            f"Goal '{goal}': telic states of {sizes} routes. From a random route, the best state {cost}."
        )
    return lines
