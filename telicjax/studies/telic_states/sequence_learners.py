"""The tasks and the learners that the `sequence` study compares."""

import functools
import itertools
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PRNGKeyArray
from scipy.sparse.csgraph import shortest_path

from telicjax.core.logspace import logsumexp, safe_divide
from telicjax.core.status import verdict
from telicjax.numerics import training
from telicjax.numerics.training import Assessment, Optimizer
from telicjax.policies.tabular import TabularPolicy
from telicjax.studies.runtime.maps import move_graph
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.telic.experiences.sampled import SampledExperiences
from telicjax.telic.experiences.temporal import TemporalExperiences
from telicjax.telic.learning.actor_critic.learner import ENVIRONMENTS, SEGMENT
from telicjax.telic.learning.actor_critic.loop import Checkpoint
from telicjax.telic.learning.actor_critic.report import TrainedPolicy
from telicjax.telic.learning.from_rollouts import learn_from_rollouts
from telicjax.telic.projection.project import telic_distance
from telicjax.telic.state import TelicState
from telicjax.telic.temporal.automaton import Automaton
from telicjax.telic.temporal.goals import reach
from telicjax.telic.temporal.policy import AutomatonPolicy
from telicjax.worlds.environment import Environment

LEARNERS = ["telic", "reward", "normalized reward", "log-probability"]
VARIANTS = ["actor-critic", "actor-critic, unguided"]
OPTIMIZERS = ["SGD", "Adam"]
_ATTEMPTS = 200


def draw_locations(env: Environment, config: Any, rng: np.random.Generator) -> Int[np.ndarray, "2 locations"]:
    """Distinct locations, and the same with the middle one moved. Both can be visited in time."""
    graph, start = move_graph(env), int(np.argmax(env.initial))
    steps_from = functools.cache(lambda state: shortest_path(graph, unweighted=True, indices=state))

    def near(state: int, least: int, most: int) -> int:
        found = np.flatnonzero((steps_from(state) >= least) & (steps_from(state) <= most))
        return int(rng.choice(found)) if len(found) else state

    for _ in range(_ATTEMPTS):
        route = [start]
        for _ in range(config.locations):
            route.append(near(route[-1], *config.spacing))
        moved, middle = list(route), 1 + config.locations // 2
        moved[middle] = near(route[middle], 1, config.shift)
        legs = [steps_from(a)[b] for a, b in itertools.pairwise(moved)]
        if len({*route, moved[middle]}) == len(route) + 1 and max(legs) <= config.window:
            return np.array([route[1:], moved[1:]])
    raise ValueError("found no distinct locations at this spacing on the map; change spacing or locations")


def timed_visits(env: Environment, locations: Int[np.ndarray, " locations"], window: int) -> Automaton:
    """The first location, and then each of the others within the window."""
    first, *later = map(reach, locations.tolist())
    return Automaton(functools.reduce(lambda goal, stage: goal.then(stage.within(window)), later, first), env)


def train(
    env: Environment,
    phases: Automaton,
    config: Any,
    sampled: bool,
    learner: Array,
    adam: Array,
    rate: Array,
    key: PRNGKeyArray,
) -> dict[str, Array]:
    """Learn each of the stacked tasks in turn, from where the one before left off.

    Every learner has the same memory, the number of stages left, and sees the same estimate of success.
    """
    horizon = config.locations * config.window

    def phase(logits: Array, task: tuple[Automaton, PRNGKeyArray]) -> tuple[Array, dict[str, Array]]:
        automaton, key = task

        def loss(logits: Array, step: Array) -> tuple[Array, Array]:
            policy = TabularPolicy(logits[automaton.remaining[:, 0]])
            log_chance = estimate = TemporalExperiences(policy, env, automaton, horizon).log_probability[0]
            if sampled:
                batch = SampledExperiences(
                    policy,
                    env,
                    automaton,
                    horizon,
                    key=jax.random.fold_in(key, step),
                    n_samples=config.episodes,
                ).samples
                estimate = logsumexp(jnp.where(batch.features[:, 0] > 0, batch.log_probs, -jnp.inf))
            return -_objectives(estimate, config.target)[learner], jnp.exp(log_chance)

        def assess(logits: Array, _: None, step: Array) -> Assessment[None]:
            (value, chance), gradient = jax.value_and_grad(loss, has_aux=True)(logits, step)
            unit = safe_divide(gradient, jnp.abs(gradient).max())
            unit = safe_divide(unit, jnp.linalg.norm(unit))
            gradient = jnp.where(learner == LEARNERS.index("normalized reward"), unit, gradient)
            status = verdict(chance >= config.criterion)
            return Assessment(value, gradient, lambda x: loss(x, step)[0], status, chance, None)

        # Adam's usual 1e-8 would swamp the reward gradient of a rare event, and so weaken that baseline.
        scaling = optax.conditionally_transform(optax.scale_by_adam(eps=1e-15), lambda step, **_: adam)
        optimizer = Optimizer(optax.chain(scaling, optax.scale(-rate)), logits)
        end = training.train(assess, logits, optimizer, None, jnp.zeros(()), length=config.updates + 1)
        return end.parameters, {"updates": end.trips - 1, "first_chance": end.history[0]}

    blank = jnp.zeros((config.locations + 1, *env.legal.shape))
    return jax.lax.scan(phase, blank, (phases, jax.random.split(key)))[1]


def train_actor_critic(
    env: Environment, phases: Automaton, config: Any, guided: bool, key: PRNGKeyArray
) -> Array:
    """The same with `learn_from_rollouts` and its defaults, counted in the sampled learners' updates.

    It has their memory, and is judged after as many environment steps as one of their updates uses. Unless
    it is `guided`, it knows as little as they do of the stages that a failed episode reached.
    """
    horizon = config.locations * config.window
    worth = config.episodes * horizon / (ENVIRONMENTS * SEGMENT)
    steps = max(round(worth), 1)
    options = {"test_episodes": 0, "progress": None if guided else lambda episode: 0.0}

    def phase(logits: Array, task: tuple[Automaton, PRNGKeyArray]) -> tuple[Array, Array]:
        automaton, key = task
        first = AutomatonPolicy(_ByStage(logits, automaton.remaining[:, 0]), automaton)  # pyright: ignore[reportCallIssue]

        def learn(steps: int, resume: Checkpoint | None) -> tuple[Array, Checkpoint]:
            problem = first, env, automaton, horizon, TelicState(config.target)
            learned = cast(
                TrainedPolicy, learn_from_rollouts(*problem, key=key, steps=steps, resume=resume, **options)
            )
            return learned.policy.policy.logits, learned.checkpoint

        def short(carry: tuple) -> Array:
            policy = TabularPolicy(carry[0][automaton.remaining[:, 0]])
            chance = jnp.exp(TemporalExperiences(policy, env, automaton, horizon).log_probability[0])
            return (chance < config.criterion) & (carry[2] < config.updates)

        def advance(carry: tuple) -> tuple:
            return *learn(steps, carry[1]), carry[2] + steps / worth

        logits, _, used = jax.lax.while_loop(short, advance, (*learn(0, None), jnp.zeros(())))
        return logits, jnp.minimum(used, config.updates)

    blank = jnp.zeros((config.locations + 1, *env.legal.shape))
    return jax.lax.scan(phase, blank, (phases, jax.random.split(key)))[1]


class _ByStage(eqx.Module):
    logits: Array
    remaining: Array

    def __call__(self, observation: tuple[Array, Array]) -> Array:
        return self.logits[self.remaining[observation[0]], observation[1]]


def _objectives(log_chance: Array, target: float) -> Array:
    """What each of `LEARNERS` climbs. With no success in sight, none has a gradient."""
    seen = log_chance > -jnp.inf
    log_chance = jnp.minimum(jnp.where(seen, log_chance, -1), -1e-6)
    outcomes = FiniteExperiences(jnp.stack([jnp.log(-jnp.expm1(log_chance)), log_chance]), jnp.arange(2.0))
    distance = telic_distance(outcomes, TelicState(target))
    return jnp.stack([-distance, jnp.exp(log_chance), log_chance, log_chance])
