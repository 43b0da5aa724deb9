"""Eq. 18 is a fixed-point condition: what one iteration of it gives, and where it ends (A.3)."""

from typing import Annotated

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array

from telicjax.core.information import bits
from telicjax.core.status import Status
from telicjax.studies.runtime.display import Figures, Tables, panels, status_names, tally
from telicjax.studies.runtime.study import Count, Fraction, Probability, Run, Several, StudyConfig
from telicjax.telic.experiences.closed_form import BanditExperiences
from telicjax.telic.projection.project import project
from telicjax.telic.state import TelicState
from telicjax.worlds.bandit import Bandit


class Config(StudyConfig, frozen=True, kw_only=True):
    win_probs: tuple[Probability, Probability]
    pulls: Count
    wins: Several[float]
    start: Fraction
    iterations: Annotated[int, msgspec.Meta(ge=1, le=100_000)]

    def __post_init__(self) -> None:
        if self.win_probs[0] == self.win_probs[1]:
            raise ValueError("win_probs must differ, or every policy is in the same telic state")
        if not all(0 <= wins <= self.pulls for wins in self.wins):
            raise ValueError("wins must lie between 0 and pulls")


def compute(config: Config, run: Run) -> xr.Dataset:
    bandit = Bandit(jnp.array(config.win_probs), config.pulls)

    def iterate(wins: Array) -> dict[str, Array]:
        def once(choice: Array, _: None) -> tuple[Array, tuple]:
            found = project(BanditExperiences(choice, bandit), TelicState(wins, wins))
            return found.experiences.choice_probs, (choice[0], found.distance, found.status)

        start = jnp.array([config.start, 1 - config.start])
        left, distance, status = jax.lax.scan(once, start, length=config.iterations + 1)[1]
        return {"left": left, "distance": distance, "status": status[jnp.argmax(status != Status.CONVERGED)]}

    dims = {"left": ["iteration"], "distance": ["iteration"]}
    results = run.sweep("iterations", iterate, {"wins": np.array(config.wins, float)}, dims=dims)
    left, right = config.win_probs
    fixed_point = ((results.wins / config.pulls - right) / (left - right)).clip(0, 1)
    results = results.assign_coords(iteration=np.arange(config.iterations + 1))
    return results.assign(fixed_point=fixed_point, matching=left / (left + right), pulls=config.pulls)


def tables(results: xr.Dataset) -> Tables:
    columns = {
        "left after one iteration": results.left[:, 1],
        "left at the end": results.left[:, -1],
        "fixed point": results.fixed_point,
        "last distance (bits)": bits(results.distance[:, -1]),
        "status": status_names(results.status),
    }
    return {"targets": pd.DataFrame(columns, pd.Index(results.wins.values, name="wins"))}


def figures(results: xr.Dataset) -> Figures:
    figure, (choice, distance) = panels((10, 4), 1, 2, sharex=True)
    for i, wins in enumerate(results.wins.values):
        choice.plot(results.left[i], color=f"C{i}", label=f"{wins:g} wins")
        choice.axhline(float(results.fixed_point[i]), color=f"C{i}", linestyle=":", linewidth=0.8)
        distance.plot(bits(results.distance[i]), color=f"C{i}")
    choice.plot(1, float(results.matching), "k*", markersize=10, label="matching")
    choice.set_xscale("symlog", linthresh=1, linscale=0.5)
    choice.set(xlabel="iteration", ylabel="probability of left (dotted: fixed point)", xlim=(0, None))
    distance.set(xlabel="iteration", ylabel="telic distance (bits)")
    figure.legend(loc="outside right center")
    return {"iterations": figure}


def summary(results: xr.Dataset) -> list[str]:
    top = results.isel(wins=int(np.argmax(results.wins.values)))
    error = float(np.abs(results.left[:, -1] - results.fixed_point).max())
    return [
        f"Toward {float(top.wins):g} wins in {int(results.pulls)}, one iteration chooses left with "
        f"probability {float(top.left[1]):.4f}, and the last with {float(top.left[-1]):.4f}. "
        f"Probability matching is {float(results.matching):.4f}.",
        f"The last policies are within {error:.1g} of their fixed points.",
        tally(results.status, "targets' projections"),
    ]
