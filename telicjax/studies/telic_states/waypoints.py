"""Waypoints that share the way evenly, against the same number of states inserted by Algorithm 1."""

from typing import Annotated

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import xarray as xr
from jaxtyping import Array
from scipy.special import expit, logit

from telicjax.plots.control import plot_chain
from telicjax.studies.runtime.display import Figures, Tables, along, panels, table_of, tally
from telicjax.studies.runtime.study import Fraction, Positive, Probability, Run, Steps, StudyConfig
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
    steps: Steps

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
    options = {"max_splits": _MAX_WAYPOINTS, "epsilon": config.epsilon}
    splits = [make_controllable(choice, default, [state], delta=delta, **options) for delta in deltas]
    if not all(split.controllable for split in splits):
        raise ValueError(f"deltas holds a capacity so small that {_MAX_WAYPOINTS} waypoints are too few")
    counts = np.array([sum(split.inserted) for split in splits])
    slots = max(int(counts.max()), 1)

    def place(case: Array) -> dict[str, Array]:
        count = jnp.asarray(counts)[case]
        found = place_waypoints(choice, default, state, count, steps=config.steps, max_waypoints=slots)
        return {"log_odds": found.policies, "divergences": found.divergences, "status": found.status}

    placed = run.sweep("waypoints", place, {"case": np.arange(len(deltas))})
    moments, sizes = np.full((2, len(deltas), len(_METHODS), slots + 2), np.nan)
    for i, (split, count) in enumerate(zip(splits, counts, strict=True)):
        kept = [*range(count), -1]
        moments[i, :, : count + 2] = expit([split.chains[-1], [default, *placed.log_odds.values[i, kept]]])
        sizes[i, :, 1 : count + 2] = [split.divergences[-1], placed.divergences.values[i, kept]]
    dims = ("delta", "placement", "step")
    variables = {"probability": (dims, moments), "divergence": (dims, sizes), "epsilon": config.epsilon}
    variables |= {"count": ("delta", counts), **along("delta", placed, "status"), "target": config.target}
    return xr.Dataset(variables, {"delta": deltas, "placement": list(_METHODS), "step": np.arange(slots + 2)})


def tables(results: xr.Dataset) -> Tables:
    largest = results.assign(results.divergence.max("step").to_dataset("placement").data_vars)
    chains = results[["probability", "divergence"]].to_dataframe().dropna(subset=["probability"])
    return {"largest-step": table_of(largest, *_METHODS, "count", "status"), "chains": chains}


def figures(results: xr.Dataset) -> Figures:
    count = results.sizes["delta"]
    figure, axes = panels((1 + 2.8 * count, 5.5), 2, count, sharex="col", squeeze=False)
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
    rows = zip(results.delta.values, results["count"].values, largest, strict=True)
    lines = [
        f"With δ = {delta:g}, Algorithm 1 inserts {count} states and its largest step is "
        f"{theirs:.4f} nat; as many waypoints need {ours:.4f}."
        for delta, count, (theirs, ours) in rows
    ]
    return [*lines, tally(results.status, "placements")]
