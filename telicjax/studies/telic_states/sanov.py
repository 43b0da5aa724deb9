"""Sanov's theorem: a set of N episodes lands in a telic state with a probability that falls as exp(-N D)."""

import math
from typing import Annotated

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import xarray as xr
from jaxtyping import Array, PRNGKeyArray
from scipy.special import logsumexp
from scipy.stats import binom

from telicjax.plots.sampling import landing_interval, plot_landing_frequency
from telicjax.policies.rollouts import rollout
from telicjax.policies.tabular import TabularPolicy
from telicjax.studies.runtime.display import Figures, Tables, panels
from telicjax.studies.runtime.maps import MapConfig, load_world, world_dataset
from telicjax.studies.runtime.study import Count, Run, Several
from telicjax.telic.experiences.temporal import TemporalExperiences
from telicjax.telic.projection.project import telic_distance
from telicjax.telic.state import TelicState
from telicjax.telic.temporal.automaton import Automaton
from telicjax.telic.temporal.goals import reach

_EPISODES_AT_ONCE = 2**13
_LONG_SIZES = [10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000]


class Config(MapConfig, frozen=True, kw_only=True):
    """See configs/sanov.toml."""

    horizon: Count
    margins: Several[Annotated[float, msgspec.Meta(gt=0, le=1)]]
    sizes: Several[Annotated[int, msgspec.Meta(ge=1, le=100_000)]]
    sets: Count


def compute(config: Config, run: Run) -> xr.Dataset:
    """Count the sets that land in each state, and find the states' exact distances."""
    world = load_world(config)
    env, sizes, margins = world.environment, np.unique(config.sizes), np.unique(config.margins)
    event = Automaton(reach(world.goals if len(world.goals) else env.n_states - 1), env)
    policy = TabularPolicy.uniform(env.n_states, env.n_actions)
    outcomes = TemporalExperiences(policy, env, event, config.horizon).outcomes
    chance = float(outcomes.moments[0])
    if not 0 < chance < 1 - 1e-6:
        raise ValueError(
            f"within horizon = {config.horizon} the event has probability {chance:.0f}; change it"
        )
    bounds = chance + margins * (1 - chance)
    distances = jax.vmap(lambda bound: telic_distance(outcomes, TelicState(bound)))(jnp.asarray(bounds))
    needed = np.ceil(bounds[:, None] * sizes[None] - 1e-9)
    per_batch = min(config.sets, max(1, _EPISODES_AT_ONCE // int(sizes[-1])))

    def landings(batch: Array, key: PRNGKeyArray) -> dict[str, Array]:
        episodes = rollout(policy, env, config.horizon, key=key, n_samples=per_batch * int(sizes[-1]))
        hits = jnp.cumsum(jax.vmap(event)(episodes).reshape(per_batch, -1), axis=1)[:, sizes - 1]
        wanted = batch * per_batch + jnp.arange(per_batch) < config.sets
        return {"landed": jnp.sum((hits[:, None] >= needed[None]) & wanted[:, None, None], axis=0)}

    batches = {"batch": np.arange(math.ceil(config.sets / per_batch))}
    dims = {"landed": ["margin", "size"]}
    counts = run.sweep("sets", landings, batches, key=run.key, dims=dims, chunk_size=4)
    return world_dataset(config, world).assign(
        landed=counts["landed"].sum("batch"),
        bound=("margin", bounds),
        distance=("margin", np.asarray(distances), {"units": "nats"}),
        log_exact=(("margin", "size"), _log_tails(chance, bounds, sizes)),
        long_log_exact=(("margin", "long_size"), _log_tails(chance, bounds, np.array(_LONG_SIZES))),
        probability=chance,
        sets=config.sets,
    ).assign_coords(margin=margins, size=sizes, long_size=_LONG_SIZES)  # fmt: skip


def tables(results: xr.Dataset) -> Tables:
    """Each state and size: the sampled frequency with its interval, the exact one, and Sanov's bound."""
    table = results[["landed", "bound", "distance", "log_exact"]].to_dataframe(["margin", "size"])
    sets = int(results["sets"])
    table["frequency"] = table["landed"] / sets
    table["low"], table["high"] = landing_interval(table["landed"].to_numpy(), sets)
    table["exact"] = np.exp(table.pop("log_exact"))
    table["sanov"] = np.exp(-table["distance"] * table.index.get_level_values("size"))
    return {"landings": table}


def figures(results: xr.Dataset) -> Figures:
    """The frequencies, and the approach of their decay rate to the distance."""
    figure, (sampled, rates) = panels((10, 4), 1, 2)
    sets = int(results["sets"])
    for _, state in results.groupby("margin"):
        state = state.squeeze("margin")
        distance = float(state["distance"])
        label = f"P ≥ {float(state['bound']):.2f}, D = {distance:.3g} nats"
        plot_landing_frequency(sampled, state["size"].values, state.landed, sets, distance, label=label)
        sampled.plot(state["size"], np.exp(state["log_exact"]), color="0.5", linewidth=0.7)
        rates.semilogx(state["long_size"], _rate_ratio(state), "o-", markersize=4)
    sampled.set(ylim=(0.1 / sets, 1.5), title="Sampled (dots), exact (grey) and exp(−N D) (dashed)")
    sampled.legend(loc="lower left")
    rates.axhline(1, color="0.5", linestyle="--")
    rates.set(xlabel="episodes in a set, N", ylabel="−log P / (N D)", title="The exact decay rate tends to D")
    return {"sanov": figure}


def summary(results: xr.Dataset) -> list[str]:
    """How the frequencies compare with the exact ones and with the bound."""
    table = tables(results)["landings"]
    covered = ((table["low"] <= table["exact"]) & (table["exact"] <= table["high"])).sum()
    above = (table["sanov"] < table["low"]).sum()
    shares = (table["frequency"] / table["sanov"])[table["landed"] >= 10]
    ratios = _rate_ratio(results).isel(long_size=-1)
    lines = [
        f"{results['world'].item()} The event has probability {float(results['probability']):.3g}.",
        f"The exact frequency is inside the 95% interval of {int(results['sets']):,} sampled sets at "
        f"{covered} of {len(table)} points, and exp(−N D) is below that interval at {above}.",
        f"At N = {_LONG_SIZES[-1]:,} the exact decay rate is "
        f"{ratios.min():.4f} to {ratios.max():.4f} times D.",
    ]
    if len(shares):
        span = f"{shares.min():.2g} to {shares.max():.2g}"
        lines.append(f"Where ten or more sets landed, the frequency is {span} of exp(−N D).")
    return lines


def _rate_ratio(results: xr.Dataset) -> xr.DataArray:
    return -results["long_log_exact"] / results["long_size"] / results["distance"]


def _log_tails(chance: float, bounds: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The binomial tail, summed in logarithms because SciPy's own underflows."""

    def tail(bound: float, size: int) -> object:
        return logsumexp(binom.logpmf(np.arange(math.ceil(bound * size - 1e-9), size + 1), size, chance))

    return np.array([[tail(bound, size) for size in sizes] for bound in bounds])
