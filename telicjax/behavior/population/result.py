"""A population's posterior: its tables, its draws for ArviZ, and the learner that it describes."""

from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from telicjax.behavior.checks.latents import trial_latents
from telicjax.behavior.checks.predictions import PredictiveCurves, predictive_curves
from telicjax.behavior.learners.models import AbstractLearner
from telicjax.behavior.population.conditions import Recoded, recode, with_values
from telicjax.behavior.population.design import Design
from telicjax.behavior.population.diagnostics import LEAST_ESS, MOST_R_HAT, Mixing
from telicjax.behavior.population.priors import Prior
from telicjax.behavior.population.quantities import UNIDENTIFIED, reliability
from telicjax.core.checks import require_count, require_within
from telicjax.core.status import AbstractResult, Status
from telicjax.io.tables.cells import Table
from telicjax.worlds.episodes import Episodes

if TYPE_CHECKING:
    import xarray as xr

_SUMMARY = ["mean", "sd", "lower", "upper"]
_LOGIT = ["logit_mean", "logit_sd", "logit_lower", "logit_upper"]
_SHOWN_EFFECTS = 8


class PopulationFit(AbstractResult):
    """The posterior of a population.

    It has converged if every quantity in `posterior` has an R-hat below 1.01 and at least 400 effective draws
    in its bulk and in its tails, and no transition diverged. `residual` is the greatest R-hat less 1, and
    `steps` the draws of each chain.

    Attributes:
        model: the learner with each subject's posterior mean, averaged over any conditions.
        r_hat: the greatest of any quantity.
        ess: the least number of effective draws of any quantity, in its bulk or its tails.
        divergences: how many transitions diverged.
        reward_range: the rewards that count as 0 and 1 for a learner with `unit_rewards`.
        priors: the prior of each fitted parameter.
        unidentified: the parameters whose estimates mostly repeat their prior.
        notes: sentences on what the data cannot tell, and on where the chains did not mix.

    Examples:
        >>> truth, key = tx.QLearner([0.1] * 4 + [0.8] * 4, 8.0), jax.random.key(0)
        >>> episodes = tx.simulate_choices(truth, [0.7, 0.3], 60, key=key)
        >>> options = {"groups": [*"aaaabbbb"], "fixed": "inverse_temperature", "draws": 50, "max_draws": 50}
        >>> fit = tx.fit_population(truth, episodes, key=key, **options)  # too few draws
        >>> bool(fit.converged), fit.posterior["posterior"]["learning_rate"].shape
        (False, (4, 50, 8))
    """

    model: AbstractLearner
    r_hat: Float[Array, ""]
    ess: Float[Array, ""]
    divergences: Array
    reward_range: Float[Array, "subjects 2"]
    priors: dict[str, Prior]
    unidentified: tuple[str, ...] = eqx.field(static=True)
    notes: tuple[str, ...] = eqx.field(static=True)
    _draws: dict[tuple[str, str], np.ndarray]
    _mixing: dict[tuple[str, str], Mixing]
    _stats: dict[str, np.ndarray]
    _dims: tuple[tuple[tuple[str, str], tuple[str, ...]], ...] = eqx.field(static=True)
    _design: Design = eqx.field(static=True)
    _sizes: tuple[int, int] = eqx.field(static=True)
    _advice: ClassVar = {
        Status.STEP_LIMIT: f"R-hat must be below {MOST_R_HAT}, with {LEAST_ESS} effective draws. Raise "
        "max_draws, hold a parameter with fixed, or narrow the priors.",
        Status.NO_PROGRESS: "Transitions diverged even with the smallest steps, so the likelihood has cliffs "
        "or kinks. Narrow the priors or the bounds, or hold a parameter with fixed.",
    }

    def _shown(self) -> dict[str, PyTree]:
        return {}

    def _lines(self) -> list[str]:
        title, *advice = super()._lines()
        lines = [
            f"{len(self._design.subjects)} subjects; R-hat at most {self.r_hat:.3f}, at least "
            f"{self.ess:,.0f} effective draws, {self.divergences} divergences"
        ]
        if self.converged:
            shown = [(f"typical {name}", self._draws[name, "typical"]) for name in self._design.parameters]
            effects = [
                (f"{name} by {contrast.predictor}, {contrast.label}", self._draws[name, "effect"][..., i])
                for name in self._design.parameters
                for i, contrast in enumerate(self._design.contrasts(name))
            ]
            for label, draws in shown + effects[:_SHOWN_EFFECTS]:
                mean, _, lower, upper = _summary(draws, 0.95)
                lines.append(f"{label}: {mean:.3g} (95% interval {lower:.3g} to {upper:.3g})")
            lines += [f"effects() has all {len(effects)} effects"] * (len(effects) > _SHOWN_EFFECTS)
        return [title, *lines, *self.notes, *advice]

    @property
    def parameters(self) -> dict[str, Float[Array, " subjects"]]:
        """Each subject's posterior mean of the fitted parameters, by name."""
        return {name: getattr(self.model, name) for name in self._design.parameters}

    @property
    def posterior(self) -> "xr.DataTree":
        """The draws as ArviZ takes them, in the groups `posterior` and `sample_stats`.

        For each parameter `NAME`, the first holds `NAME` by subject, `NAME_typical` and `NAME_spread`. Where
        they apply it also holds `NAME_by_condition`, `NAME_condition_spread`, `NAME_effect`,
        `NAME_logit_effect`, and `NAME_by_cell`, the typical value in each group and condition.
        """
        import xarray as xr

        design, first = self._design, ("chain", "draw")
        labels = {"subject": design.subjects, "condition": design.conditions}
        for name in design.parameters:
            labels[f"{name}_contrast"] = tuple(f"{c.predictor}: {c.label}" for c in design.contrasts(name))
            labels[f"{name}_cell"] = tuple(design.cells(name))
        variables = {
            "_".join(filter(None, key)): (first + dims, self._draws[key]) for key, dims in self._dims
        }
        counts = dict(zip(first, map(np.arange, self._stats["diverging"].shape), strict=True))
        coords = {dim: np.array(labels[dim]) for _, dims in self._dims for dim in dims}
        stats = {name: (first, values) for name, values in self._stats.items()}
        groups = {
            "posterior": xr.Dataset(variables, counts | coords),
            "sample_stats": xr.Dataset(stats, counts),
        }
        return xr.DataTree.from_dict(groups)

    def effects(self, level: float = 0.95) -> Table:
        """Each parameter's contrasts, in its own units and in logits, with their central intervals.

        `identified` is false where the effect keeps 40% of its prior variance or more.
        """
        rows = []
        for name in self._design.parameters:
            for i, contrast in enumerate(self._design.contrasts(name)):
                own, logit = (self._draws[name, kind][..., i] for kind in ("effect", "logit_effect"))
                identified = logit.var() < UNIDENTIFIED * self.priors[name].effect ** 2
                numbers = [*_summary(own, level), np.mean(logit > 0), *_summary(logit, level), identified]
                rows.append(
                    [name, contrast.predictor, contrast.label, *numbers, *self._mixed(name, "effect", i)]
                )
        columns = ["parameter", "predictor", "contrast", *_SUMMARY, "prob_positive", *_LOGIT, "identified"]
        return _table(rows, columns)

    def population(self, level: float = 0.95) -> Table:
        """Each parameter's typical value, overall and in each group and condition, and its spreads in logits.

        The typical value is that of the median subject, with groups and conditions weighted equally and
        covariates at their means. `reliability` is the share of the subjects' variance that their means hold.
        """
        rows = []
        for (name, kind), _ in self._dims:
            share = reliability(self._draws[name, ""]) if kind == "spread" else np.nan
            if kind in ("typical", "spread", "condition_spread"):
                summary = _summary(self._draws[name, kind], level)
                rows.append([name, kind, "all", *summary, share, *self._mixed(name, kind, ())])
            for i, cell in enumerate(self._design.cells(name) if kind == "by_cell" else ()):
                summary = _summary(self._draws[name, kind][..., i], level)
                rows.append([name, "typical", cell, *summary, share, *self._mixed(name, kind, i)])
        return _table(rows, ["parameter", "quantity", "among", *_SUMMARY, "reliability"])

    def subjects(self, level: float = 0.95) -> Table:
        """One row for each subject and parameter, and for each condition where it acts on the parameter."""
        design, rows = self._design, []
        for name in design.parameters:
            kind, conditions = (
                ("by_condition", design.conditions) if design.by_condition(name) else ("", ["all"])
            )
            numbers = np.stack([*_summary(self._draws[name, kind], level), *self._mixing[name, kind]], -1)
            for subject, own in zip(
                design.subjects, numbers.reshape(len(numbers), len(conditions), -1), strict=True
            ):
                rows += [[subject, name, c, *row] for c, row in zip(conditions, own, strict=True)]
        table = _table(rows, ["subject", "parameter", "condition", *_SUMMARY])
        return table if design.conditions else table.drop(columns="condition")

    def predictive_curves(
        self, episodes: Episodes, *, key: PRNGKeyArray, draws: int = 200, **options: Any
    ) -> PredictiveCurves:
        """`predictive_curves` from posterior draws, with each condition's own parameters."""
        learner, recoded = as_learner(self, episodes, require_count("draws", draws))
        return predictive_curves(learner, recoded.episodes, key=key, **recoded.options, **options)

    def trial_latents(self, episodes: Episodes) -> dict[str, Float[Array, "E T *A"]]:
        """`trial_latents` at the posterior means, with each condition's own parameters."""
        learner, recoded = as_learner(self, episodes)
        return trial_latents(learner, recoded.episodes, **recoded.options)

    def _mixed(self, name: str, kind: str, index: int | tuple) -> list[float]:
        return [float(values[index]) for values in self._mixing[name, kind]]


def as_learner(fit: PopulationFit, episodes: Episodes, draws: int = 0) -> tuple[AbstractLearner, Recoded]:
    """The learner at evenly spaced draws, or at the posterior means for 0, and its episodes."""
    design = fit._design
    same = isinstance(episodes, Episodes) and episodes.n_subjects == len(design.subjects)
    if not same or (design.conditions and episodes.count("condition") != len(design.condition_rows)):
        raise ValueError("episodes must have the subjects and conditions of those that were fitted")
    rows = design.condition_rows if design.conditions else np.zeros(episodes.count("condition"), int)
    recoded, values = recode(episodes, fit._sizes, fit.reward_range, rows), {}
    for name in design.parameters:
        own = (
            fit._draws[name, "by_condition"] if design.by_condition(name) else fit._draws[name, ""][..., None]
        )
        own = own.reshape(-1, *own.shape[2:])
        values[name] = own[np.arange(draws) * len(own) // draws] if draws else own.mean(0)
    return with_values(fit.model, values, recoded.n_conditions, recoded.alternating), recoded


def _summary(draws: Float[np.ndarray, "chains draws ..."], level: float) -> list[np.ndarray]:
    require_within("level", level, 0, 1)
    ends = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=(0, 1))
    return [draws.mean((0, 1)), draws.std((0, 1), ddof=1), *ends]


def _table(rows: list[list], columns: list[str]) -> Table:
    import pandas as pd

    return pd.DataFrame(rows, columns=[*columns, *Mixing._fields])
