"""The dual-goal walk of B.2, with its own split: a region M, and states that each beat the other regions."""

from typing import Annotated

import equinox as eqx
import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array
from matplotlib.figure import Figure

from telicjax.core.information import bits
from telicjax.core.status import Status
from telicjax.plots.control import REGION_COLOURS, plot_policy_plane, plot_solved_curve, plot_walks
from telicjax.policies.gaussian import GaussianPolicy
from telicjax.studies.runtime.display import Figures, Tables, panels, with_status_names
from telicjax.studies.runtime.study import BudgetBits, Fraction, Positive, Run, Several, StudyConfig
from telicjax.telic.control.policy_search import best_policy, nearest_policy
from telicjax.telic.experiences.closed_form import WalkExperiences
from telicjax.telic.goals import Goal, MappedExperiences
from telicjax.telic.state import TelicState
from telicjax.worlds.gaussian_walk import GaussianWalk, gaussian_log_mass

_STAGES = ("before", "shifted", "split", "from M")
_REGIONS = ("L", "R", "M")
# The regions that each one must beat, before and after the split.
_RIVALS = np.array([[[1, 1], [0, 0], [0, 1]]] * 2 + [[[1, 2], [0, 2], [0, 1]]] * 2)


class Setting(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[\w-]{1,40}\Z")]
    horizon: Annotated[int, msgspec.Meta(ge=1, le=10_000)]
    radius: Positive
    delta_bits: BudgetBits
    middle: tuple[float, Positive] | None = None


class Config(StudyConfig, frozen=True, kw_only=True):
    left: float
    right: float
    shifted: float
    epsilon: Fraction
    margins: Annotated[int, msgspec.Meta(ge=2, le=1000)]
    settings: Several[Setting]

    def __post_init__(self) -> None:
        if len({setting.name for setting in self.settings}) < len(self.settings):
            raise ValueError("settings must have different names")


class Margins(eqx.Module):
    """A policy's walks, whose features are how much likelier one region is than each of its two rivals."""

    walk: GaussianWalk
    matrix: Array

    def __call__(self, policy: GaussianPolicy) -> MappedExperiences:
        return MappedExperiences(WalkExperiences(policy, self.walk), self.matrix)


def compute(config: Config, run: Run) -> xr.Dataset:
    parts = [_compute_setting(config, setting, run) for setting in config.settings]
    results = xr.concat(parts, pd.Index([setting.name for setting in config.settings], name="setting"))
    return results.assign(epsilon=config.epsilon, walk_seed=config.seed)


def _compute_setting(config: Config, setting: Setting, run: Run) -> xr.Dataset:
    run.say(f"setting {setting.name}")
    matrices = jnp.eye(3)[None, :, None] - jnp.eye(3)[_RIVALS]

    def margins(centres: Array, matrix: Array) -> Margins:
        return Margins(GaussianWalk.around(centres, radius=setting.radius, horizon=setting.horizon), matrix)

    middle, status = setting.middle, Status.CONVERGED
    if middle is None:
        toward = margins(jnp.array([config.left, config.shifted, 0.0], float), matrices[1, 1])
        goal, delta = Goal(np.array([1.0, 0.0])), setting.delta_bits / bits(1.0)
        best = best_policy(toward, GaussianPolicy(), goal, delta=delta, per_step=True)
        middle, status = (float(best.policy.mean), float(best.policy.scale)), best.status
    rights = [config.right, *[config.shifted] * 3]
    centres = jnp.array([[config.left, right, setting.horizon * middle[0]] for right in rights])
    defaults = jnp.array([(0.0, 1.0)] * 3 + [middle])

    # There is no M before the split.
    exists = _RIVALS.max((1, 2))[:, None] >= np.arange(3)

    def nearest(stage: Array, region: Array, margin: Array) -> dict[str, Array]:
        margin = jnp.where(jnp.asarray(exists)[stage, region], margin, -jnp.inf)
        family, state = margins(centres[stage], matrices[stage, region]), TelicState(jnp.full(2, margin))
        found = nearest_policy(family, GaussianPolicy(*defaults[stage]), state, per_step=True)
        policy = jnp.stack([found.policy.mean, found.policy.scale])
        return {"bits": bits(found.complexity), "policy": policy, "status": found.status}

    levels = np.union1d(np.geomspace(0.011, 0.9, config.margins), config.epsilon)
    axes = {"stage": np.arange(4), "region": np.arange(3), "margin": levels}
    results = run.sweep(setting.name, nearest, axes, dims={"policy": ["parameter"]})
    results = results.assign_coords(stage=list(_STAGES), region=list(_REGIONS), parameter=["mean", "scale"])
    listed = xr.DataArray(exists, dims=("stage", "region"))
    return results.assign(
        bits=results.bits.where(listed),
        policy=results.policy.where(listed),
        centres=(("stage", "region"), np.asarray(centres)),
        default=(("stage", "parameter"), np.asarray(defaults)),
        middle_status=int(status),
        **{name: getattr(setting, name) for name in ("horizon", "radius", "delta_bits")},
    )


def _at_epsilon(results: xr.Dataset) -> xr.Dataset:
    point = results.sel(margin=float(results.epsilon), method="nearest")
    return point.assign(bits=point.bits.where(point.status.isin([Status.CONVERGED, Status.INFEASIBLE])))


def tables(results: xr.Dataset) -> Tables:
    columns = ["bits", "mean", "scale", "status"]
    flat = results.assign(results.policy.to_dataset("parameter").data_vars)[columns]
    curves = flat.to_dataframe().dropna(how="all", subset=["bits"]).join(results.delta_bits.to_series())
    costs = _at_epsilon(flat.assign(epsilon=results.epsilon)).drop_vars(["epsilon", "margin"]).to_dataframe()
    costs = costs.loc[costs.bits.notna() | (costs.status != Status.CONVERGED)]
    return {"costs": with_status_names(costs), "curves": with_status_names(curves)}


def figures(results: xr.Dataset) -> Figures:
    drawn = {}
    for name in results.setting.values:
        for kind, draw in (("walks", _walks), ("states", _states), ("curves", _curves)):
            drawn[f"{name}-{kind}"] = figure = draw(results.sel(setting=name))
            figure.suptitle(f"Setting '{name}': {_describe(results.sel(setting=name))}")
    return drawn


def _describe(one: xr.Dataset) -> str:
    return f"horizon {int(one.horizon)}, radius {float(one.radius):g}, capacity {float(one.delta_bits):g} bit"


def _walks(one: xr.Dataset) -> Figure:
    (figure, axes), horizon = panels((9, 6), 3, 3, sharex=True, sharey=True), int(one.horizon)
    noise = np.random.default_rng(int(one.walk_seed)).normal(size=(150, horizon))
    regions = one.centres.values[0, :2, None] + float(one.radius) * np.array([[-1, 1]])
    drift = float(one.centres[0, 1]) / horizon
    for row, scale in zip(axes, (1.5, 1, 0.5), strict=True):
        for ax, mean in zip(row, (-drift, 0, drift), strict=True):
            plot_walks(ax, np.pad(np.cumsum(mean + scale * noise, 1), ((0, 0), (1, 0))), regions)
            ax.set_title(f"mean {mean:.2g}, deviation {scale:g}", fontsize=9)
    figure.supxlabel("position")
    figure.supylabel("time")
    return figure


def _states(one: xr.Dataset) -> Figure:
    (figure, axes), horizon = panels((10, 7.5), 2, 2, sharex=True, sharey=True), int(one.horizon)
    reach = 1.5 + abs(float(one.default[-1, 0]))
    means, scales = np.linspace(-reach, reach, 300), np.linspace(0.05, 2.5, 120)
    mean, scale = np.meshgrid(means, scales)
    costs = jax.vmap(lambda m, s, default: GaussianPolicy(m, s).divergence(default), (0, 0, None))
    for i, ax in enumerate(axes.flat):
        stage = _at_epsilon(one.isel(stage=i))
        low, high = (stage.centres.values[:, None, None] + side * float(one.radius) for side in (-1, 1))
        probs = np.exp(gaussian_log_mass(low, high, horizon * mean[None], horizon**0.5 * scale[None]))
        margins = (probs - probs[_RIVALS[i]].max(1))[: _RIVALS[i].max() + 1]
        cost = bits(costs(mean.ravel(), scale.ravel(), GaussianPolicy(*stage.default.values)))
        epsilon, delta = float(one.epsilon), float(one.delta_bits)
        plot_policy_plane(ax, means, scales, margins, cost.reshape(mean.shape), epsilon=epsilon, delta=delta)
        for colour, region in zip(REGION_COLOURS, _REGIONS[: len(margins)], strict=False):
            point = stage.sel(region=region)
            label = f"{region}: {float(point.bits):.3f} bit"
            ax.plot(*point.policy.values, "o", color=colour, mec="k", label=label)
        ax.plot(*stage.default.values, "k+", markersize=10)
        ax.set_title(f"{_STAGES[i]} (+ default policy, bold line: capacity)", fontsize=10)
        ax.legend(loc="upper left", fontsize=8)
        ax.label_outer()
    return figure


def _curves(one: xr.Dataset) -> Figure:
    figure, (granularity, *goals) = panels((12, 3.8), 1, 3)
    delta, epsilon, guide = float(one.delta_bits), float(one.epsilon), {"color": "0.5", "linestyle": "--"}
    for colour, region in zip(REGION_COLOURS, _REGIONS, strict=False):
        curves = [one.sel(stage=stage, region=region) for stage in _STAGES[2:]]
        style = {"color": colour, "label": region, "linewidth": 3.5 if region == "L" else 1.5}
        plot_solved_curve(granularity, -np.log(one.margin), curves[0].bits, curves[0].status == 0, **style)
        for ax, curve in zip(goals, curves, strict=True):
            plot_solved_curve(ax, curve.bits, one.margin, curve.status == 0, **style)
    granularity.axhline(delta, **guide)
    granularity.axvline(-np.log(epsilon), **guide)
    granularity.set(xlabel="granularity, −log ε", ylabel="complexity (bits a step)", title="after the split")
    granularity.legend()
    for ax, title in zip(goals, ("from the default policy", "from M's policy"), strict=True):
        ax.axvline(delta, **guide)
        ax.axhline(epsilon, **guide)
        ax.set(xlabel="complexity (bits a step)", ylabel="best margin over the other regions", title=title)
    return figure


def summary(results: xr.Dataset) -> list[str]:
    lines = []
    for name in results.setting.values:
        one = _at_epsilon(results.sel(setting=name))
        before, shifted, middle, onward = (float(one.bits[i, j]) for i, j in ((0, 1), (1, 1), (2, 2), (3, 1)))
        delta = float(one.delta_bits)
        lines.append(
            f"Setting '{name}' ({_describe(one)}): R costs {before:.3f} bit a step, and {shifted:.3f} once "
            f"shifted. After the split, M costs {middle:.3f}, and R from M's policy {onward:.3f}. The story "
            f"{'holds' if max(before, middle, onward) <= delta < shifted else 'does not hold'}."
        )
    infeasible = int((results.status == Status.INFEASIBLE).sum())
    unsolved = int((results.status != 0).sum() + (results.middle_status != 0).sum()) - infeasible
    last = f"On the curves, no policy was found for {infeasible} margins, and {unsolved} were not solved."
    return [*lines, last]
