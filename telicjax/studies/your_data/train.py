"""Policies trained into a telic state, over several seeds."""

import math
from typing import Annotated, Any, cast

import jax
import msgspec
import numpy as np
import xarray as xr
from jaxtyping import Array, PyTree
from matplotlib.ticker import EngFormatter

from telicjax.core.status import Status
from telicjax.numerics.parameters import flatten
from telicjax.studies.runtime.display import (
    Figures,
    Tables,
    panels,
    seed_margin,
    status_names,
    table_of,
    tally,
)
from telicjax.studies.runtime.study import Count, Run, Several, Source, Steps, StudyConfig, Whole
from telicjax.studies.your_data.train_tasks import Task, load_task, network, total_reward
from telicjax.telic.learning.actor_critic.report import TrainedPolicy
from telicjax.telic.learning.from_rollouts import learn_from_rollouts
from telicjax.telic.state import TelicState

_KEPT = "status", "steps", "means", "env_steps", "test_steps", "moments", "divergence", "divergence_error"
_ADVICE = {
    Status.STEP_LIMIT: "ran out of updates",
    Status.NO_PROGRESS: "stopped nearing the bounds, which may be out of reach",
    Status.TOO_FEW_SAMPLES: "saw a feature be the same in every episode",
    Status.INVALID_INPUT: "met NaN or an infinite value",
}


class Config(StudyConfig, frozen=True, kw_only=True):
    """See configs/train.toml."""

    environment: Source
    lower: list[float]
    upper: list[float]
    horizon: Whole
    seeds: Several[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
    updates: Steps
    n_samples: Count
    test_episodes: Whole
    nearest: bool
    width: Count
    recurrent: bool

    def __post_init__(self) -> None:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds must all differ")


def compute(config: Config, run: Run) -> xr.Dataset:
    """Each seed's curves and last test, and its policy."""
    task = load_task(config.environment)
    state, horizon = _bounds(config, task), config.horizon or task.horizon
    if not horizon:
        raise ValueError("set horizon, the most steps in an episode")
    names = list(task.names) or [f"feature {k + 1}" for k in range(len(state.lower))]
    names = ["return"] if task.features is total_reward and not task.names else names

    def first_policy(key: Array) -> PyTree:
        return task.policy(key) if task.policy else network(task.env, key, config.width, config.recurrent)

    def one(seed: Array) -> dict[str, Array]:
        first, second = jax.random.split(jax.random.fold_in(run.key, seed))
        options: dict[str, Any] = config.pick("n_samples", "test_episodes", "nearest") | {
            "progress": task.progress
        }
        problem = first_policy(first), task.env, task.features, horizon, state
        learned = cast(
            TrainedPolicy, learn_from_rollouts(*problem, key=second, steps=config.updates, **options)
        )
        return {name: getattr(learned, name) for name in _KEPT} | {"parameters": flatten(learned.policy)[0]}

    if len(names) != len(state.lower):
        raise ValueError(
            f"there are bounds for {len(state.lower)} features, but the task has {', '.join(names)}"
        )
    dims = {
        "means": ["update", "feature"],
        "env_steps": ["update"],
        "moments": ["feature"],
        "parameters": ["weight"],
    }
    try:
        results = run.sweep("seeds", one, {"seed": np.array(config.seeds)}, dims=dims, chunk_size=1)
    except TypeError as error:  # which names the function of the user's that failed
        raise ValueError(str(error)) from error
    for seed, parameters in zip(config.seeds, results["parameters"].values, strict=True):
        like = first_policy(jax.random.split(jax.random.fold_in(run.key, seed))[0])
        run.policies[f"seed-{seed}"] = flatten(like)[1](parameters)
    results = results.drop_vars("parameters").isel(update=slice(max(int(results["steps"].max()), 1)))
    return results.assign_coords(feature=names, update=1 + np.arange(results.sizes["update"])).assign(
        lower=("feature", np.asarray(state.lower)),
        upper=("feature", np.asarray(state.upper)),
        source=f"{config.environment or 'The parking example'}, in episodes of up to {horizon:,} steps",
        tested=int(config.test_episodes > 0),
    )


def _bounds(config: Config, task: Task) -> TelicState:
    if config.lower or config.upper:
        return TelicState(np.array(config.lower or -math.inf), np.array(config.upper or math.inf))
    if task.state is None:
        raise ValueError("set lower or upper, the bounds on the features' means, as in --set lower=475")
    return task.state


def _curves(results: xr.Dataset) -> xr.Dataset:
    """Means over seeds with 95% margins, from when every seed has finished an episode."""
    means = results["means"]
    mean = means.mean("seed", skipna=False)
    margin = seed_margin(means.fillna(0)).where(mean.notnull()) if means.sizes["seed"] > 1 else mean * np.nan
    return xr.Dataset({"env_steps": results["env_steps"].max("seed"), "mean": mean, "margin": margin})


def tables(results: xr.Dataset) -> Tables:
    """How each seed ended, and the curves."""
    ends = results.assign(
        updates=results["steps"], training_steps=results["env_steps"].isel(update=-1, drop=True)
    )
    seeds = table_of(
        ends, "status", "updates", "training_steps", "test_steps", "divergence", "divergence_error"
    )
    moments = results["moments"].transpose("seed", "feature").to_pandas()
    return {
        "seeds": seeds.join(moments.add_prefix("mean of ")),
        "curves": _curves(results).to_dataframe(["feature", "update"]),
    }


def figures(results: xr.Dataset) -> Figures:
    """Each feature's mean against the steps of training, by seed and with its interval over seeds."""
    curves, count = _curves(results), results.sizes["feature"]
    figure, axes = panels((7.5, 0.8 + 2.6 * count), count, sharex=True, squeeze=False)
    for k, ax in enumerate(axes[:, 0]):
        part, curve = results.isel(feature=k), curves.isel(feature=k)
        lines = ax.plot(
            *(part[name].transpose("update", "seed") for name in ("env_steps", "means")), color="0.75", lw=0.7
        )
        lines[0].set_label("each seed")
        ax.plot(curve["env_steps"], curve["mean"], color="C0", label="mean, 95% interval")
        band = curve["mean"] - curve["margin"], curve["mean"] + curve["margin"]
        ax.fill_between(curve["env_steps"], *band, color="C0", alpha=0.2, linewidth=0)
        for i, bound in enumerate(filter(math.isfinite, (float(part["lower"]), float(part["upper"])))):
            ax.axhline(bound, color="C3", linestyle="--", linewidth=1, label=None if i else "bound")
        ax.set_ylabel(str(part["feature"].item()), parse_math=False)
    axes[0, 0].legend()
    axes[-1, 0].set_xlabel("environment steps of training; a seed that has stopped keeps its last mean")
    axes[-1, 0].xaxis.set_major_formatter(EngFormatter(sep=""))
    return {"curves": figure}


def summary(results: xr.Dataset) -> list[str]:
    """How many seeds met the bounds, at what cost, and where each feature ended."""
    status, used = results["status"], results["env_steps"].isel(update=-1)
    verdict = tally(status, "seeds") if results["tested"] else "No policy was tested."
    lines = [
        f"{results['source'].item()}. {verdict} Training took a median of {float(used.median()):,.0f} "
        f"environment steps, and testing {float(results['test_steps'].median()):,.0f}."
    ]
    for k, name in enumerate(results["feature"].values):
        part = results.isel(feature=k)
        lower, upper, means = part["lower"].item(), part["upper"].item(), part["moments"]
        bounds = [f"at least {lower:g}"] * (lower > -math.inf) + [f"at most {upper:g}"] * (upper < math.inf)
        lines.append(
            f"The mean of {name}, to be {' and '.join(bounds) or 'anything'}, ended at "
            f"{float(means.min()):.4g} to {float(means.max()):.4g}."
        )
    for code, words in _ADVICE.items():
        if count := int((status == code).sum()):
            lines.append(f"{count} of {status.size} {words} ({status_names(code)[0]}).")
    return lines
