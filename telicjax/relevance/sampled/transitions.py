"""Goal information transitions from a simulator's episodes."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.core.checks import as_setting, is_traced, require_count, require_shape, require_within
from telicjax.core.memory import require_memory
from telicjax.core.sharding import jit
from telicjax.policies.acting import PolicyLike
from telicjax.relevance.sampled.estimates import (
    AbstractEstimates,
    bias_of,
    combined,
    ratio,
    status_of,
    unless_invalid,
)
from telicjax.relevance.sampled.evidence import GROUPS
from telicjax.relevance.sampled.observer import Tally, regions_of, visited_states, watch
from telicjax.relevance.sampled.regions import Regions
from telicjax.relevance.sampled.setting import Faults, Setting, every_state, like, prepare
from telicjax.relevance.transitions.pooling import without_derivative
from telicjax.worlds.simulated_tasks import SimulatedTasks


class SampledTransitions(AbstractEstimates):
    """`GoalTransitions` of `SimulatedTasks`, in nats, pooled over the decisions nearest to each of `states`.

    `kinds` says which are only bounds. Where no decision was seen they are 0, with an error as wide as their
    range. The residual is the largest error, and steps count the decisions.

    Attributes:
        new: `I(G; A | E, s)`.
        old: `I(G; E | A, s)`.
        visits: the decisions in an episode.
        new_error: a standard error, as the next two are.
        states: the simulator's.
        links: whether a decision at one of them was followed by one at another.
        cut: the share of episodes that the horizon ended.
        biases: `kinds` as arrays, from 0 to 3 in the order given there.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2]).simulated(9)
        >>> policy = tx.TabularPolicy.from_probs(np.eye(4)[[[3, 3, 3], [1, 1, 1]]])  # west, east
        >>> found = tx.goal_transitions(policy, tasks, key=jax.random.key(0))
        >>> print(f"{found.new[1] / np.log(2):.1f}", found.kinds["new"], tx.subgoals(found, tasks, 1))
        0.5 estimate [1]
    """

    new: Float[Array, " K"]
    old: Float[Array, " K"]
    visits: Float[Array, " K"]
    new_error: Float[Array, " K"]
    old_error: Float[Array, " K"]
    visits_error: Float[Array, " K"]
    states: PyTree
    links: Bool[Array, "K K"]
    cut: Float[Array, ""]

    def _shown(self) -> dict[str, Any]:
        peaks = {"largest new": self.new.max(-1), "at index": self.new.argmax(-1)}
        return {**peaks, "largest old": self.old.max(-1), **super()._shown()}


def sampled_transitions(
    policy: PolicyLike,
    tasks: SimulatedTasks,
    key: PRNGKeyArray,
    episodes: ArrayLike | None,
    states: PyTree,
    radius: ArrayLike,
) -> SampledTransitions:
    """`goal_transitions` for these tasks."""
    episodes = None if episodes is None else require_count("episodes", episodes, GROUPS)
    require_shape("radius", radius, ())
    valid = require_within("radius", radius, 0, math.inf)
    setting, key = prepare(policy, tasks, key)
    state_key, key = jax.random.split(key)
    states = every_state(setting) if states is None else like(tasks.as_states(states), setting.state)
    chosen = states is None
    states = visited_states(setting, False, state_key) if chosen else states
    regions = regions_of(setting, states, as_setting(radius))
    require_memory("goal_transitions", 3 * regions.size + 64 * setting.n_goals + 4096, regions.size, "states")
    tally, faults = watch(setting, regions, episodes, "transitions", key)
    found, own = _report(setting, regions, tally, faults, as_setting(valid, bool))
    found = dataclasses.replace(found, states=states)
    if not chosen or is_traced(own):
        return found
    count = int(np.sum(np.asarray(own) == np.arange(regions.size)))
    listed = "new", "old", "visits", "new_error", "old_error", "visits_error", "states"
    kept = {name: jax.tree.map(lambda leaf: leaf[:count], getattr(found, name)) for name in listed}
    return dataclasses.replace(found, links=found.links[:count, :count], **kept)


@jit
def _report(
    setting: Setting, regions: Regions, tally: Tally, faults: Faults, valid: Array
) -> tuple[SampledTransitions, Int[Array, " K"]]:
    """The result without its states, and the first of them that equals each."""
    own, status = jax.vmap(regions.locate)(regions.anchors)[0], status_of(faults, valid)
    (counts, merged, *_), goals = tally.fields, setting.n_goals
    episodes = tally.episodes.astype(counts.dtype)
    new = tally.pooled(2, math.log(min(goals, setting.actions or goals)), biased=False)
    old = tally.pooled(3, math.log(goals), biased=True)
    visits, error = ratio(counts, episodes[:, None])
    pairs = zip(new, old, (visits, combined(error, 1 / episodes.sum())), strict=True)
    numbers = unless_invalid(status, jnp.stack([x[own] for kind in pairs for x in kind]))
    numbers = without_derivative(numbers, setting)
    guessed, drawn, either = not setting.knows_episodes, setting.drawn, setting.drawn or setting.remembers
    biases = {
        "new": bias_of(over=guessed or drawn, under=drawn),
        "old": bias_of(over=merged[:, :-1].any() | either, under=guessed or either),
        "visits": bias_of(over=drawn, under=drawn),
    }
    links, cut = jnp.asarray(tally.links)[own][:, own], tally.cut / episodes.sum()
    steps = counts.sum().astype(jnp.int32)
    return SampledTransitions(
        status, numbers[3:5].max(), steps, *numbers, states=None, links=links, cut=cut, biases=biases
    ), own
