"""Do telic learners beat reward learners on sparse ordered visits, and adapt faster when a location moves?"""

import itertools
from typing import Annotated

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array

from telicjax.plots.sampling import plot_updates_needed
from telicjax.studies.runtime.display import Figures, Tables, panels, seed_margin
from telicjax.studies.runtime.maps import MapConfig, load_world, steps_from, world_dataset
from telicjax.studies.runtime.sizing import part_of
from telicjax.studies.runtime.study import AtLeastTwo, Count, Positive, Probability, Run, Several
from telicjax.studies.telic_states.sequence_learners import (
    LEARNERS,
    OPTIMIZERS,
    VARIANTS,
    draw_locations,
    timed_visits,
    train,
    train_actor_critic,
)

KINDS, PHASES = ["exact", "sampled"], ["learning", "adapting"]


class Config(MapConfig, frozen=True, kw_only=True):
    """See configs/sequence.toml."""

    locations: AtLeastTwo
    spacing: tuple[Count, Count]
    window: Count
    seeds: AtLeastTwo
    criterion: Probability
    shift: Count
    updates: Count
    target: Probability
    episodes: Annotated[int, msgspec.Meta(ge=4)]
    sgd_rates: Several[Positive]
    adam_rates: Several[Positive]

    def __post_init__(self) -> None:
        if len(self.sgd_rates) != len(self.adam_rates):
            raise ValueError("sgd_rates and adam_rates must be equally long, so that tuning effort is equal")
        if not self.spacing[0] <= self.spacing[1] <= self.window:
            raise ValueError("spacing must be [least, most], with most no more than window")
        if self.criterion >= self.target:
            raise ValueError("criterion must be below target, where the telic gradient vanishes")


def compute(config: Config, run: Run) -> xr.Dataset:
    """Train every learner, with both optimizers and at every rate, on every seed's task."""
    world = load_world(config)
    start = int(np.argmax(world.environment.initial))
    # No episode gets any further, so leaving out the rest of a large map changes nothing.
    near = np.flatnonzero(steps_from(world, start) <= config.locations * config.window + config.shift)
    env = part_of(world, near, config).environment.starting_from(int(np.searchsorted(near, start)))
    rng = np.random.default_rng(config.seed)
    locations = np.stack([draw_locations(env, config, rng) for _ in range(config.seeds)])
    automata = [timed_visits(env, row, config.window) for row in locations.reshape(-1, config.locations)]
    tasks = jax.tree.map(lambda *x: jnp.asarray(np.stack(x).reshape(config.seeds, 2, *x[0].shape)), *automata)
    rates = np.array([config.sgd_rates, config.adam_rates])
    axes = {"learner": len(LEARNERS), "optimizer": 2, "rate": rates.shape[1], "seed": config.seeds}

    def results_of(kind: str) -> xr.Dataset:
        def one(learner: Array, optimizer: Array, rate: Array, seed: Array) -> dict[str, Array]:
            # Learners of one seed share their random numbers, which sharpens the paired comparison.
            task, key = jax.tree.map(lambda leaf: leaf[seed], tasks), jax.random.fold_in(run.key, seed)
            size = jnp.asarray(rates)[optimizer, rate]
            return train(env, task, config, kind == "sampled", learner, optimizer == 1, size, key)

        def seeds(seed: Array, **setting: Array) -> dict[str, Array]:
            return jax.lax.map(lambda seed: one(seed=seed, **setting), seed)

        # Runs differ a hundredfold in length, so stepping them together would be mostly waiting.
        grid = {name: np.arange(size) for name, size in axes.items()}
        dims = {"updates": ["phase"], "first_chance": ["phase"]}
        return run.sweep(kind, seeds, grid, whole="seed", dims=dims, chunk_size=1)

    def actor_critic(guided: bool) -> xr.DataArray:
        def one(seed: Array) -> dict[str, Array]:
            task, key = jax.tree.map(lambda leaf: leaf[seed], tasks), jax.random.fold_in(run.key, seed)
            return {"updates": train_actor_critic(env, task, config, guided, key)}

        name, grid = "guided" if guided else "unguided", {"seed": np.arange(config.seeds)}
        return run.sweep(name, one, grid, dims={"updates": ["phase"]}, chunk_size=1)["updates"]

    results = xr.concat([results_of(kind) for kind in KINDS], "kind")
    results["actor_critic"] = xr.concat([actor_critic(True), actor_critic(False)], "variant").assign_coords(
        variant=VARIANTS
    )
    results = results.assign_coords(kind=KINDS, phase=PHASES, learner=LEARNERS, optimizer=OPTIMIZERS)
    return results.merge(world_dataset(config, world)).assign(
        learning_rate=(("optimizer", "rate"), rates),
        locations=(("seed", "phase", "stage"), near[locations]),
        budget=config.updates,
        criterion=config.criterion,
    )


def tables(results: xr.Dataset) -> Tables:
    """Mean updates with 95% margins over seeds, and the paired differences from the telic learner."""
    updates = _tuned(results, ["rate"])
    best = results["updates"].sum(["phase", "seed"]).argmin("rate")
    columns = {
        "updates": updates.mean("seed"),
        "margin": seed_margin(updates),
        "failures": (updates >= results["budget"]).sum("seed"),
        "best_rate": results["learning_rate"].isel(rate=best).drop_vars("rate"),
    }
    either = _tuned(results, ["optimizer", "rate"])
    extra = (either - either.sel(learner="telic", drop=True)).drop_sel(learner="telic")
    differences = {"extra_updates": extra.mean("seed"), "margin": seed_margin(extra)}
    return {
        "updates": xr.Dataset(columns).to_dataframe(["kind", "phase", "optimizer", "learner"]),
        "differences": xr.Dataset(differences).to_dataframe(["kind", "phase", "learner"]),
    } | ({"actor-critic": _against_reward(results)} if "actor_critic" in results else {})


def _against_reward(results: xr.Dataset) -> pd.DataFrame:
    """The actor-critic's updates, and its paired differences from the best sampled reward learner."""
    rivals = _tuned(results, ["optimizer", "rate"]).sel(kind="sampled", drop=True).drop_sel(learner="telic")
    updates = results["actor_critic"]
    extra = updates - rivals.isel(learner=rivals.mean("seed").argmin(["learner"])["learner"]).drop_vars(
        "learner"
    )
    columns = {
        "updates": updates.mean("seed"),
        "failures": (updates >= results["budget"]).sum("seed"),
        "extra_updates": extra.mean("seed"),
        "margin": seed_margin(extra),
    }
    return xr.Dataset(columns).to_dataframe(["phase", "variant"])


def figures(results: xr.Dataset) -> Figures:
    """Updates needed at the tuned rates, and at every rate."""
    tuned = _tuned(results, ["rate"]).stack(row=["optimizer", "learner"])
    names = [f"{learner}, {optimizer}" for optimizer, learner in tuned["row"].values]
    (needed, by_phase), (rates, by_optimizer) = (panels((10, 6.5), 2, 2, sharey=True) for _ in range(2))
    for kind, axes in zip(KINDS, by_phase, strict=True):
        for phase, ax in zip(PHASES, axes, strict=True):
            updates = tuned.sel(kind=kind, phase=phase).transpose("row", "seed")
            plot_updates_needed(ax, names, updates.values, seed_margin(updates).values, int(results.budget))
            ax.set_title(f"{kind} gradients, {phase}")
    for kind, axes in zip(KINDS, by_optimizer, strict=True):
        for optimizer, ax in zip(OPTIMIZERS, axes, strict=True):
            part = results.sel(kind=kind, optimizer=optimizer)
            totals = part["updates"].sum("phase").mean("seed").transpose("rate", "learner")
            ax.loglog(part["learning_rate"], totals, "o-", markersize=4, label=LEARNERS)
            ax.set(xlabel="learning rate", ylabel="updates, both phases")
            ax.set_title(f"{kind} gradients, {optimizer}")
    rates.axes[1].legend()
    return {"updates": needed, "rates": rates}


def summary(results: xr.Dataset) -> list[str]:
    """Who needed fewer updates, with the optimizer tuned as well as the rate."""
    first = results["first_chance"].sel(kind="exact", phase="learning")
    either, differences = _tuned(results, ["optimizer", "rate"]), tables(results)["differences"]
    lines = [
        f"{results['world'].item()} Success starts at a median probability of {float(first.median()):.2g}. "
        f"Figures are mean updates to reach {float(results['criterion'])} over "
        f"{results.sizes['seed']} seeds, with 95% margins; a failure counts as {int(results['budget'])}."
    ]
    for kind, phase in itertools.product(KINDS, PHASES):
        rows = differences.xs(kind).xs(phase)
        updates = either.sel(kind=kind, phase=phase)
        others = ", ".join(
            f"{name} {extra:+.1f} ± {margin:.1f} ({_verdict(extra, margin)})"
            for name, extra, margin in rows.itertuples()
        )
        failures = int((updates >= results["budget"]).sum())
        lines.append(
            f"{kind.capitalize()}, {phase}: telic {float(updates.sel(learner='telic').mean()):.1f}; "
            f"{others}; {failures} of {updates.size} runs failed."
        )
    # Results from before the actor-critic can still be drawn.
    rows = _against_reward(results).reset_index().to_numpy() if "actor_critic" in results else ()
    return lines + [
        f"Untuned {variant}, {phase}: the environment steps of {updates:.1f} updates, "
        f"{extra:+.1f} ± {margin:.1f} beside the best sampled reward learner ({_verdict(extra, margin)}); "
        f"{failures} runs failed."
        for phase, variant, updates, failures, extra, margin in rows
    ]


def _tuned(results: xr.Dataset, settings: list[str]) -> xr.DataArray:
    """Each seed's updates at the settings that took the fewest, over both phases, on the other seeds."""
    totals = results["updates"].sum("phase")
    best = (totals.sum("seed") - totals).argmin(settings)
    return results["updates"].isel(best).drop_vars(settings)


def _verdict(extra: float, margin: float) -> str:
    return "slower" if extra > margin else "faster" if extra < -margin else "no clear difference"
