"""Waypoints placed by gradient, against the same number of states inserted by Algorithm 1."""

from typing import Annotated

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array
from matplotlib.figure import Figure
from scipy.special import expit, logit

from telicjax.plots.control import plot_chain
from telicjax.studies.runtime.display import tally, with_status_names
from telicjax.studies.runtime.study import Fraction, Positive, Probability, Run, StudyConfig
from telicjax.telic.control.controllability import make_controllable
from telicjax.telic.control.waypoints import place_waypoints
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.telic.state import TelicState

_METHODS = ("Algorithm 1", "waypoints")
_MAX_WAYPOINTS = 100


class Config(StudyConfig, frozen=True, kw_only=True):
    start: Fraction
    target: Fraction
    deltas: Annotated[list[Positive], msgspec.Meta(min_length=1, max_length=12)]
    epsilon: Probability
    steps: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]

    def __post_init__(self) -> None:
        if self.start >= self.target:
            raise ValueError("start must be below target")


def choice(log_odds: Array) -> FiniteExperiences:
    """One choice, whose feature is whether the better option was taken."""
    return FiniteExperiences(jax.nn.log_sigmoid(jnp.stack([-log_odds, log_odds])), np.arange(2))


def compute(config: Config, run: Run) -> xr.Dataset:
    default, state = float(logit(config.start)), TelicState(config.target)
    deltas = np.unique(np.array(config.deltas, float))
    run.say("splitting states")
    splits = [
        make_controllable(
            choice, default, [state], delta=d, max_splits=_MAX_WAYPOINTS, epsilon=config.epsilon
        )
        for d in deltas
    ]
    if not all(split.controllable for split in splits):
        raise ValueError(f"deltas holds a capacity so small that {_MAX_WAYPOINTS} waypoints are too few")
    counts = np.array([sum(split.inserted) for split in splits])
    slots = max(int(counts.max()), 1)

    def place(case: Array) -> dict[str, Array]:
        found = place_waypoints(
            choice, default, state, jnp.asarray(counts)[case], steps=config.steps, max_waypoints=slots
        )
        return {"log_odds": found.policies, "divergences": found.divergences, "status": found.status}

    placed = run.sweep("waypoints", place, {"case": np.arange(len(deltas))})
    moments, sizes = np.full((2, len(deltas), len(_METHODS), slots + 2), np.nan)
    for i, (split, count) in enumerate(zip(splits, counts, strict=True)):
        kept = [*range(count), -1]
        moments[i, :, : count + 2] = expit([split.chains[-1], [default, *placed.log_odds.values[i, kept]]])
        sizes[i, :, 1 : count + 2] = [split.divergences[-1], placed.divergences.values[i, kept]]
    dims = ("delta", "placement", "step")
    variables = {"probability": (dims, moments), "divergence": (dims, sizes), "epsilon": config.epsilon}
    variables |= {
        "count": ("delta", counts),
        "status": ("delta", placed.status.values),
        "target": config.target,
    }
    return xr.Dataset(variables, {"delta": deltas, "placement": list(_METHODS), "step": np.arange(slots + 2)})


def tables(results: xr.Dataset) -> dict[str, pd.DataFrame]:
    largest = results.divergence.max("step").to_dataset("placement")
    chains = results[["probability", "divergence"]].to_dataframe().dropna(subset=["probability"])
    return {
        "largest-step": with_status_names(
            largest.assign(results[["count", "status"]].data_vars).to_dataframe()
        ),
        "chains": chains,
    }


def figures(results: xr.Dataset) -> dict[str, Figure]:
    count = results.sizes["delta"]
    figure = Figure(figsize=(1 + 2.8 * count, 5.5), layout="constrained")
    axes = figure.subplots(2, count, sharex="col", squeeze=False)
    for i, (chain, sizes) in enumerate(axes.T):
        one = results.isel(delta=i).dropna("step", subset=["probability"], how="all")
        for j, method in enumerate(_METHODS):
            plot_chain(chain, one.probability[j], epsilon=float(results.epsilon), label=method)
            sizes.bar(one.step + 0.4 * j - 0.2, one.divergence[j], width=0.4)
        chain.axhspan(float(results.target), 1, color="tab:green", alpha=0.2)
        chain.set(title=f"δ = {float(one.delta):g}{' (not converged)' if one.status else ''}", xlabel="")
        sizes.set_xlabel("step")
    axes[0, 0].set_ylabel("probability of the better option")
    axes[1, 0].set_ylabel("size of the step (nats)")
    axes[0, 0].legend(loc="lower right")
    return {"chains": figure}


def summary(results: xr.Dataset) -> list[str]:
    largest = results.divergence.max("step").values
    lines = [
        f"With δ = {delta:g}, Algorithm 1 inserts {count} states and its largest step is "
        f"{theirs:.4f} nat; as many waypoints need {ours:.4f}."
        for delta, count, (theirs, ours) in zip(
            results.delta.values, results["count"].values, largest, strict=True
        )
    ]
    return [*lines, tally(results.status, "placements")]
