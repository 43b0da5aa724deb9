"""Networks trained in a simulator at several betas, and the task structure that one of them shows."""

import functools
import math
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, PyTree

from telicjax.bottleneck.clusters import SampledClusters
from telicjax.bottleneck.goals import efficiency_curve
from telicjax.core.status import Status
from telicjax.core.widths import batch_size
from telicjax.numerics.parameters import flatten
from telicjax.relevance.goal_transitions import goal_transitions, subgoals
from telicjax.relevance.learned.learning import learn_relevant_information
from telicjax.relevance.measures import policy_information
from telicjax.relevance.sampled.setting import DRAWN_GOALS
from telicjax.studies.runtime.display import along
from telicjax.studies.runtime.maps import MapConfig, load_world, navigation_tasks, world_dataset
from telicjax.studies.runtime.study import (
    AtLeastTwo,
    Count,
    Positive,
    Probability,
    Run,
    Several,
    Source,
    Whole,
)
from telicjax.studies.task_structure.simulated_report import figures, summary, tables
from telicjax.studies.task_structure.simulated_sources import (
    Subject,
    from_code,
    from_map,
    positions,
    state_positions,
)

__all__ = ["Config", "compute", "figures", "summary", "tables"]

_MEASURED = "objective", "utility", "goal_information", "state_information"
_KEPT = (
    "status",
    "residual",
    "information",
    "cut",
    "objectives",
    *_MEASURED,
    *(f"{x}_error" for x in _MEASURED),
)


class Config(MapConfig, frozen=True, kw_only=True):
    """See configs/simulated.toml."""

    continuous: bool
    max_goals: AtLeastTwo
    tasks: Source
    horizon: Whole
    betas: Several[Positive]
    alpha: Probability
    updates: Whole
    n_samples: Count
    episodes: Whole
    subgoals: Count
    sizes: Several[Count]
    synergy: bool

    def __post_init__(self) -> None:
        if math.inf in self.betas:
            raise ValueError("betas must be finite, since the policies are learned")
        if self.tasks and (self.map or self.continuous):
            raise ValueError("tasks takes the place of a map, so give neither map nor continuous with it")
        if (self.tasks or self.continuous) and (self.slip or self.neighbours != 4):
            raise ValueError("slip and neighbours are only for moves between a map's cells")
        if 0 < self.episodes < 64:
            raise ValueError("episodes must be at least 64, or 0 for the default")


def compute(config: Config, run: Run) -> xr.Dataset:
    """The frontier, unless a trained policy was given, and then the structure."""
    try:
        subject, results = _load(config, run)
        goals, policy = subject.tasks.n_goals or DRAWN_GOALS, subject.trained
        sizes = sorted({size for size in config.sizes if size <= goals})
        if goals < 2 or not sizes:
            raise ValueError(
                f"there must be at least two goals, and as many as one of sizes, but there are {goals}"
            )
        if policy is None:
            frontier, policy = _train(config, run, subject)
            results = results.merge(frontier)
        return results.merge(_examine(config, run, subject, policy, sizes))
    except TypeError as error:  # which names the function of the user's that failed
        raise ValueError(str(error)) from error


def _load(config: Config, run: Run) -> tuple[Subject, xr.Dataset]:
    if config.tasks:
        subject = from_code(config.tasks, config.horizon)
        _try_out(subject)
        goals = (
            "goals from a sampler" if subject.tasks.n_goals is None else f"{subject.tasks.n_goals:,} goals"
        )
        results = xr.Dataset({"world": f"Tasks: {config.tasks}; {goals}."})
    else:
        family = navigation_tasks(world := load_world(config), config.max_goals, run)
        subject = from_map(world, family, config.horizon, config.continuous)
        results = world_dataset(config, world, family).drop_vars("goal")
    return subject, results.assign(horizon=subject.tasks.horizon, continuous=int(config.continuous))


def _try_out(subject: Subject) -> None:
    """Refuse now what would otherwise fail only after training."""
    episodes = jax.vmap(subject.tasks.world().reset)(jax.random.split(jax.random.key(0), 2))
    state_positions(subject, episodes.inner)
    positions("goal_position", subject.goal_position, episodes.goal)
    if subject.states is not None:
        subject.tasks.as_states(subject.states)


def _train(config: Config, run: Run, subject: Subject) -> tuple[xr.Dataset, PyTree]:
    """Each beta's numbers, and the highest one's policy. All policies and their defaults are saved."""
    (policy_key, key), betas = jax.random.split(jax.random.fold_in(run.key, 0)), sorted(set(config.betas))
    first = subject.policy and subject.policy(policy_key)
    options: dict[str, Any] = config.pick("alpha", "n_samples") | {"steps": config.updates or None}
    learn = functools.partial(learn_relevant_information, subject.tasks, key=key, policy=first, **options)

    def one(beta: Array) -> dict[str, Array]:
        learned = learn(beta=beta)
        weights = flatten((learned.policy, learned.default))[0]
        return {name: getattr(learned, name) for name in _KEPT} | {"parameters": weights}

    shapes = eqx.filter_eval_shape(learn, beta=1.0)
    like = jax.tree.map(lambda x: jnp.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else x, shapes)
    rebuild = flatten((like.policy if first is None else first, like.default))[1]
    run.say(f"training {len(betas)} policies")
    dims, width = {"objectives": ["update"], "parameters": ["weight"]}, batch_size(len(betas)) or 1
    results = run.sweep("training", one, {"beta": np.array(betas)}, dims=dims, chunk_size=width)
    for beta, status, weights in zip(
        betas, results["status"].values, results["parameters"].values, strict=True
    ):
        if status == Status.INVALID_INPUT:
            learn(beta=beta)  # Untraced, it raises with the cause.
            raise ValueError(f"training at beta {beta:g} met NaN or an infinite value")
        run.policies[f"beta-{beta}"], run.policies[f"default-{beta}"] = rebuild(weights)
    steps = 1 + np.arange(results.sizes["update"])
    results = results.drop_vars("parameters").assign_coords(update=steps).assign(alpha=config.alpha)
    return results.dropna("update", how="all"), run.policies[f"beta-{betas[-1]}"]


def _examine(config: Config, run: Run, subject: Subject, policy: PyTree, sizes: list[int]) -> xr.Dataset:
    tasks, episodes, key = subject.tasks, config.episodes or None, jax.random.fold_in(run.key, 1)
    run.say("estimating goal information along the way")
    moves = goal_transitions(policy, tasks, key=key, episodes=episodes, states=subject.states)
    along_way = policy_information(
        policy, tasks, weighting="visits", key=key, episodes=episodes, states=moves.states
    )
    peaks = subgoals(moves, tasks, min(config.subgoals, len(moves.new)))
    run.say("finding goal clusters")
    curve = cast(SampledClusters, efficiency_curve(policy, tasks, sizes, key=key, synergy=config.synergy))
    (places, axis), (goals, goal_axis) = (
        state_positions(subject, moves.states),
        positions("goal_position", subject.goal_position, curve.goals),
    )
    kinds = along_way.kinds | moves.kinds | curve.kinds
    variables = {
        **along("state", along_way, "by_state", "by_state_error"),
        **along("state", moves, "new", "new_error", "old", "old_error", "visits", "visits_error"),
        **along("n_clusters", curve, "relevance", "relevance_error", "complexity", "efficiency"),
        "position": (("state", "axis"), places),
        "goal_position": (("goal", "axis"), goals),
        "subgoals": ("rank", peaks),
        "labels": (("n_clusters", "goal"), curve.labels),
        "cluster_status": ("n_clusters", curve.status),
        "natural": int(curve.natural),
        "episode_information": along_way.goal_information,
        "episode_information_error": along_way.goal_information_error,
        "examined_cut": moves.cut,
    }
    words = {"kind": ("estimate", list(kinds.values())), "axis_name": axis, "goal_axis_name": goal_axis}
    return xr.Dataset(jax.device_get(variables) | words, {"n_clusters": sizes, "estimate": list(kinds)})
