"""Learning curves of the subjects, beside those of a learner that plays their task."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from telicjax.behavior.learners.likelihood import task_size
from telicjax.behavior.learners.models import AbstractLearner
from telicjax.behavior.learners.simulation import Schedule, Task, play_task, task_of
from telicjax.behavior.learners.traced import as_traced
from telicjax.core.checks import Valid, as_float, require_count, require_key, require_shape, require_within
from telicjax.core.printing import AbstractSummary
from telicjax.core.sharding import jit
from telicjax.io.tables.cells import Table
from telicjax.worlds.episodes import Episodes

_DRAWS = 200
# Draws are simulated together until they hold about this many numbers in each array.
_BATCH_ENTRIES = 2**21


class PredictiveCurves(AbstractSummary):
    """Means over the trials in each condition and window, of the subjects and of each simulated experiment.

    The measures are `reward`; `repeat`, the share of choices that are the last one made in that state;
    `best`, the share that pay most, on trials where the payoffs are known and differ; and `chose ACTION`.
    A window without such trials is NaN.

    Attributes:
        observed: the subjects' curves, by measure.
        simulated: the learner's curves.
        n_trials: how many answered trials each window holds.
        window: how many steps each point spans.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 1]], rewards=[[1, 1, 1, 0]])
        >>> curves = tx.predictive_curves(tx.QLearner(), episodes, key=jax.random.key(0), window=2)
        >>> curves.table().query("measure == 'reward'")[["first", "last", "observed"]].to_numpy().tolist()
        [[1.0, 2.0, 1.0], [3.0, 4.0, 0.5]]
    """

    observed: dict[str, Float[Array, "conditions windows"]]
    simulated: dict[str, Float[Array, "draws conditions windows"]]
    n_trials: Int[Array, "conditions windows"]
    window: int = eqx.field(static=True)
    conditions: tuple = eqx.field(static=True)
    _steps: int = eqx.field(static=True)

    def _shown(self) -> dict[str, PyTree]:
        covered: Any = self.table().groupby("measure", sort=False)["covered"].mean()
        return {f"share of {name} in its 95% band": share for name, share in covered.items()}

    def table(self, level: float = 0.95) -> Table:
        """One row for each point: the subjects' mean, and the learner's in a band of its draws."""
        import pandas as pd

        require_within("level", level, 0, 1)
        parts = []
        for measure, observed in self.observed.items():
            condition, window = np.nonzero(~np.isnan(np.asarray(observed)))
            draws = np.asarray(self.simulated[measure], float)[:, condition, window]
            seen = np.asarray(observed, float)[condition, window]
            lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
            columns = {"measure": measure, "condition": [self.conditions[code] for code in condition]}
            columns |= {"first": window * self.window + 1}
            columns |= {"last": np.minimum((window + 1) * self.window, self._steps)}
            columns |= {"n_trials": np.asarray(self.n_trials)[condition, window], "observed": seen}
            columns |= {"predicted": draws.mean(0), "lower": lower, "upper": upper}
            parts.append(pd.DataFrame(columns | {"covered": (lower <= seen) & (seen <= upper)}))
        return pd.concat(parts, ignore_index=True).sort_values("measure", kind="stable", ignore_index=True)


def predictive_curves(
    model: AbstractLearner,
    episodes: Episodes,
    *,
    key: PRNGKeyArray,
    draws: int | None = None,
    window: int = 1,
    by_presentation: bool = False,
    payoffs: Schedule = None,
    win_probs: Schedule = None,
    reward_range: Float[ArrayLike, "*subjects 2"] | None = None,
    n_states: int | None = None,
    n_actions: int | None = None,
) -> PredictiveCurves:
    """Let the model play the whole experiment many times, as in `replay_task`, and take its learning curves.

    Args:
        model: each parameter is one number, one for each subject, or `[draws, subjects]` from a posterior,
            whose uncertainty the curves then carry.
        draws: how many experiments to simulate: by default 200, or one for each posterior draw. Another
            number takes posterior draws evenly.
        window: how many consecutive steps of an episode are pooled into one point.
        by_presentation: whether steps count the answered trials of each state apart, as is usual with several
            stimuli.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 1]], rewards=[[1, 1, 1, 0]])
        >>> model = tx.WinStayLoseShift(win_stay=[[0.6], [0.7], [0.8]])  # three draws for one subject
        >>> tx.predictive_curves(model, episodes, key=jax.random.key(0)).simulated["reward"].shape
        (3, 1, 4)
    """
    sizes = task_size(episodes, n_states, n_actions)
    values = (
        {name: getattr(model, name) for name in model.bounds} if isinstance(model, AbstractLearner) else {}
    )
    drawn = {name: as_float(value) for name, value in values.items() if np.ndim(value) > 1}
    count, valid = max(map(len, drawn.values()), default=0), True
    draws = (count or _DRAWS) if draws is None else require_count("draws", draws)
    for name, value in drawn.items():
        require_shape(name, value, (count, episodes.n_subjects))
        valid &= require_within(name, value, *model.bounds[name])
    model = model.replace(**{name: value[0] for name, value in drawn.items()}) if drawn else model
    drawn = {name: value[np.arange(draws) * count // draws] for name, value in drawn.items()}
    task = task_of(model, episodes, payoffs, win_probs, reward_range, *sizes)
    steps, conditions = episodes.states.shape[1], episodes.count("condition")
    layout = (conditions, min(require_count("window", window), steps), bool(by_presentation))
    keys, learner = jax.random.split(require_key(key), draws), as_traced(model, task.sizes)
    observed, simulated, counts = _curves(learner, drawn, task, episodes.condition, keys, layout, valid)
    known = payoffs is not None or win_probs is not None
    names = ["reward", "repeat", *["best"] * known, *_choices(episodes.labels.action, task.sizes[1])]
    return PredictiveCurves(
        {name: observed[..., i] for i, name in enumerate(names)},
        {name: simulated[..., i] for i, name in enumerate(names)},
        counts,
        layout[1],
        episodes.labels.condition or tuple(range(conditions)),
        steps,
    )


def _choices(labels: Sequence | None, arms: int) -> list[str]:
    return [f"chose {label}" for label in (labels if labels and len(labels) == arms else range(arms))]


def _history(states: Int[Array, " T"]) -> tuple[Int[Array, " T"], Int[Array, " T"]]:
    """For each step, how many earlier ones had its state, and the last of those if there is one."""
    order, steps = jnp.argsort(states, stable=True), jnp.arange(len(states))
    starts = jnp.searchsorted(states[order], states[order])
    back = jnp.argsort(order)
    return (steps - starts)[back], jnp.roll(order, 1)[back]


@jit
def _curves(
    model: AbstractLearner,
    drawn: dict[str, Array],
    task: Task,
    condition: Array,
    keys: Array,
    layout: tuple[int, int, bool],
    valid: Valid,
) -> tuple[Array, Array, Array]:
    (conditions, window, by_presentation), (states, actions, rewards, _) = layout, task.trials
    taken, arms, windows = actions >= 0, task.sizes[1], -(-actions.shape[1] // window)
    earlier, previous = jax.vmap(_history)(jnp.where(taken, states, -1))
    step = earlier if by_presentation else jnp.arange(actions.shape[1])[None]
    points = (condition.reshape(len(actions), -1) * windows + step // window).ravel()
    order = jnp.argsort(points)
    worth = task.win_probs if task.payoffs is None else task.payoffs
    counted = [taken, taken & (earlier > 0)]
    counted += [] if worth is None else [taken & (worth.max(-1) > worth.min(-1))]
    counted = jnp.stack([*counted, *[taken] * arms], -1)

    def total(values: Float[Array, "E T measures"]) -> Float[Array, "conditions windows measures"]:
        listed = jnp.where(counted, values, 0).reshape(len(order), -1)[order]
        sums = jax.ops.segment_sum(listed, points[order], conditions * windows, indices_are_sorted=True)
        return sums.reshape(conditions, windows, -1)

    counts = total(jnp.ones(counted.shape, jnp.int32))

    def curves(actions: Array, rewards: Array) -> Array:
        chose = actions[..., None] == jnp.arange(arms)[None, None]
        measures = [rewards, actions == jnp.take_along_axis(actions, previous, 1)]
        measures += [] if worth is None else [jnp.any(chose & (worth == worth.max(-1, keepdims=True)), -1)]
        means = total(jnp.concatenate([jnp.stack(measures, -1), chose], -1)) / jnp.maximum(counts, 1)
        return jnp.where(counts > 0, means, jnp.nan)

    def experiment(draw: tuple[dict[str, Array], Array]) -> Array:
        return curves(*play_task(model.replace(**draw[0]), task, draw[1]))

    most = max(1, _BATCH_ENTRIES // (len(actions) * arms * max(actions.shape[1], task.sizes[0])))
    # A batch that divides the draws spares compiling the remainder.
    batch = max(size for size in range(1, min(most, len(keys)) + 1) if len(keys) % size == 0)
    simulated = jax.lax.map(experiment, (drawn, keys), batch_size=batch)
    return curves(actions, rewards), jnp.where(valid & task.valid, simulated, jnp.nan), counts[..., 0]
