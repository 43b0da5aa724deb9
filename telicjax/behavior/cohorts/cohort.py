"""Subjects in groups, whose steps are split by condition and by period."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from telicjax.behavior.cohorts.design import Design, group_factor, own_conditions, step_factor, whole
from telicjax.behavior.cohorts.estimates import CohortEstimates
from telicjax.behavior.cohorts.goals import fit_goals
from telicjax.behavior.cohorts.levels import outline
from telicjax.behavior.cohorts.trade_offs import fit_trade_offs
from telicjax.behavior.goals import inference, trade_off
from telicjax.behavior.measures.complexity import policy_complexity
from telicjax.behavior.measures.progress import telic_progress
from telicjax.core.checks import require_shape
from telicjax.io.tables.labels import Label
from telicjax.io.tables.ragged import split_rows
from telicjax.numerics.settings import Settings
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.representation import Representation
from telicjax.telic.state import TelicState
from telicjax.worlds.episodes import Episodes, Group
from telicjax.worlds.layouts import Layouts
from telicjax.worlds.tasks import TaskFamily
from telicjax.worlds.trial_table import TrialTable


class Cohort:
    """Measures goals and their costs by subject, condition and period, and compares groups.

    Each method returns `CohortEstimates`, whose intervals are those of `mean_interval` over subjects. It runs
    on the host, around compiled solvers. With a `TrialTable`, each factor may be the name of a column.

    Args:
        group: a label for each subject.
        condition: a label for each episode or step; by default the episodes' own conditions.
        period: when each episode or step happened, such as a session or a trial's number. Labels with digits
            are sorted, and others are in the order in which they first appear.
        n_periods: joins the values of `period` into so many consecutive runs.
        level: the intervals' coverage.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0]] * 3, rewards=[[0, 1], [1, 3], [2, 5]], subject=range(3))
        >>> estimates = tx.Cohort(episodes, period=[[1, 2]]).average(reward=episodes.rewards)
        >>> [round(float(end), 2) for end in estimates.interval("reward", period="2 minus 1")]
        [2.0, -0.48, 4.48]
    """

    def __init__(
        self,
        data: Episodes | TrialTable,
        *,
        group: str | Sequence[Label] | np.ndarray | None = None,
        condition: str | Group = None,
        period: str | Group = None,
        n_periods: int | None = None,
        level: float = 0.95,
        seed: int = 0,
    ) -> None:
        if not isinstance(data, Episodes | TrialTable):
            raise ValueError(f"data must be Episodes or a TrialTable, not {type(data).__name__}")
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level}")
        if period is None and n_periods is not None:
            raise ValueError("n_periods needs period, which says when each step happened")
        self.episodes = episodes = data.episodes if isinstance(data, TrialTable) else data
        if not np.any(episodes.mask):
            raise ValueError("episodes holds no step")
        conditions = (
            own_conditions(episodes) if condition is None else step_factor("condition", data, condition)
        )
        periods = (
            whole(episodes.states.shape) if period is None else step_factor("period", data, period, n_periods)
        )
        names = tuple(map(str, episodes.labels.subject or range(episodes.n_subjects)))
        steps = np.asarray(episodes.subject), np.asarray(episodes.mask)
        self._design = Design(names, *steps, group_factor(data, group), conditions, periods)
        self._own_conditions, self._level, self._seed = condition is None, level, seed
        self._notes = [
            f"There is only one {name}, {labels[0]!r}, so none are compared."
            for name, given in (("group", group), ("period", period))
            if given is not None and len(labels := getattr(self._design, name).labels) == 1
        ]

    def __repr__(self) -> str:
        subjects, conditions, periods = self._design.shape
        groups = len(self._design.group.labels)
        return f"Cohort({subjects=}, {groups=}, {conditions=}, {periods=})"

    def infer_goal(
        self,
        env: Layouts,
        features: Float[ArrayLike, "*L S K"] | None = None,
        *,
        discount: float,
        regularization: float = 1e-3,
        default_policy: TabularPolicy | None = None,
        pooled: bool = False,
        max_steps: int = 5000,
    ) -> CohortEstimates:
        """The `weights` of `tx.infer_goal`, and what the goal costs in nats a step.

        `cost` estimates `KL(π ‖ π₀)` by the mean of `log π(a|s) / π₀(a|s)` over the steps, less the gain from
        fitting their noise, which a jackknife measures. `held_out` is that mean on steps that the fit did not
        see, so it errs low. Conditions that only pick one of several layouts do not split the results.

        Args:
            pooled: fit one goal to each group, and again without each subject, in place of one to each
                subject and to each half of their paths. A subject's `cost` and `weights` are then jackknife
                pseudo-values, and `held_out` scores them by the others' goal. It runs in float64.
        """
        settings = Settings.of(None, max_steps)
        problem, steps = inference.pose(
            self.episodes, env, features, discount, regularization, default_policy, settings
        )
        design = self._design
        if self._own_conditions and len(problem.planning.stack.legal) > 1:
            design = design._replace(condition=whole(design.mask.shape))
        measures, notes = fit_goals(design, problem, steps, pooled=pooled)
        return self._estimate(design, measures, notes)

    def fit_trade_off(
        self,
        tasks: TaskFamily,
        goals: Int[ArrayLike, " E"],
        *,
        alpha: float | None = None,
        lapse: float | None = None,
        max_steps: int = 200,
    ) -> CohortEstimates:
        """`log_beta`, `alpha` and `lapse` from `tx.fit_trade_off`, and the information in the fitted choices.

        `state_information` is `I(S;A|G)` and `goal_information` is `I(G;A|S)`, under `tasks.weights` and with
        the lapses. Parameters that are held fixed are left out, as are those that most fits cannot identify.
        """
        posed = trade_off.pose(self.episodes, tasks, goals, alpha, lapse, Settings.of(None, max_steps))
        measures, notes = fit_trade_offs(self._design, *posed)
        return self._estimate(self._design, measures, notes)

    def policy_complexity(self, **options: Any) -> CohortEstimates:
        """`complexity`, `reward` and `gap` from `tx.policy_complexity`, which takes the options."""
        design = self._design
        cells = range(design.shape[1] * design.shape[2])
        pieces, (episode, _, _) = self._pieces(design.cells % len(cells), len(cells))
        if np.ndim(values := options.get("action_values", 0)) == 3:
            require_shape("action_values", values, (len(self.episodes), "S", "A"))
            options["action_values"] = np.asarray(values)[episode]
        found = policy_complexity(pieces, **options)
        solved = np.asarray(found.converged)
        measures = {name: np.asarray(getattr(found, name)) for name in ("complexity", "reward", "gap")}
        measures["gap"] = np.where(solved, measures["gap"], np.nan)
        note = f"{np.sum(~solved)} frontiers did not converge, so their gaps are left out."
        measures = {name: values.reshape(design.shape) for name, values in measures.items()}
        return self._estimate(design, measures, [note] * (not solved.all()))

    def telic_progress(
        self,
        states: Representation | TelicState,
        *,
        features: Float[ArrayLike, "E T *K"] | None = None,
        **options: Any,
    ) -> CohortEstimates:
        """The mean `distance` and `state` from `tx.telic_progress`, which takes the options.

        A window holds trials of one condition, and may reach back into the period before.
        """
        pieces, (_, places, slots) = self._pieces(self._design.condition.codes, self._design.shape[1])
        if features is not None:
            given, shape = np.asarray(features), self.episodes.states.shape
            require_shape("features", given, shape, (*shape, "K"))
            features = np.zeros((*pieces.states.shape, *given.shape[2:]), given.dtype)
            features[slots] = given[places]
        progress = telic_progress(pieces, states, features=features, **options)
        solved, values = np.asarray(progress.converged), {}
        for name in ("distance", "state"):
            values[name] = np.full(self.episodes.states.shape, np.nan)
            values[name][places] = np.where(solved, np.asarray(getattr(progress, name)), np.nan)[slots]
        note = f"{np.sum(~solved):,} trials without a finite distance are left out; check feature_range."
        return self._average(values, [note] * (not solved.all()))

    def average(self, **values: Float[ArrayLike, "E T"]) -> CohortEstimates:
        """The means of any values of each step, such as response times. NaN values are left out."""
        if not values:
            raise ValueError("give at least one value by name, as in average(reward=episodes.rewards)")
        return self._average(values, [])

    def _estimate(self, design: Design, measures: dict[str, np.ndarray], notes: list[str]) -> CohortEstimates:
        return CohortEstimates(outline(design, self._notes + notes, self._level, self._seed)).assign(
            **measures
        )

    def _average(self, values: dict, notes: list[str]) -> CohortEstimates:
        measures = {}
        for name, given in values.items():
            require_shape(name, given := np.asarray(given, float), self.episodes.states.shape)
            if np.isinf(given[self._design.mask]).any():
                raise ValueError(f"{name} holds an infinite value")
            counts = self._design.totals(~np.isnan(given))
            measures[name] = self._design.totals(np.nan_to_num(given)) / np.where(counts > 0, counts, np.nan)
        return self._estimate(self._design, measures, notes)

    def _pieces(self, codes: np.ndarray, count: int) -> tuple[Episodes, tuple]:
        """The episodes cut by their steps' codes; each piece's episode; where the steps were and are."""
        mask = self._design.mask
        # A missed trial may have no label, and keeps its place beside the answered one before it.
        latest = np.maximum.accumulate(np.where(mask, np.arange(mask.shape[1]), -1), 1)
        codes = np.take_along_axis(codes, np.where(latest < 0, mask.argmax(1)[:, None], latest), 1)
        labels = self.episodes.labels._replace(condition=tuple(range(count)))
        episodes = dataclasses.replace(self.episodes, condition=codes, labels=labels)
        episode, _, places, slots = split_rows(codes, np.asarray(episodes.states) >= 0)
        return episodes.by_condition(), (episode, places, slots)
