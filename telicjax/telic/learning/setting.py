"""A user's policy, environment and features, checked and traced for a learner that samples them."""

from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.numerics.parameters import strongly_typed
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.rollouts import Stage, World, require_sampling
from telicjax.policies.snapshots import parametrized, snapshot
from telicjax.telic.experiences.sampled import Features, as_features, of_episodes, remembering
from telicjax.telic.temporal.automaton import Automaton
from telicjax.worlds.rollouts import Rollouts

Progress = Callable[[Rollouts], Float[ArrayLike, ""]]


class Setting(NamedTuple):
    """What compiled code takes, and the way back to the user's policy.

    Attributes:
        given: the policy that learns, as the user gave it.
        learner: the same with the memory of a temporal goal, if its table has an axis for that.
        parameters: its arrays, of which `build` makes a snapshot.
        actor: a snapshot of the policy whose episodes are wanted.
        automaton: that of the features, if they are temporal goals.
    """

    given: PyTree
    learner: PyTree
    parameters: PyTree
    build: Callable[[PyTree], AbstractPolicy]
    actor: AbstractPolicy
    stage: Stage
    world: World
    features: Callable[[Rollouts], Array]
    progress: Progress | None
    automaton: Automaton | None
    horizon: int
    n_samples: int

    @classmethod
    def of(
        cls,
        policy: PyTree,
        given: PyTree,
        env: World,
        features: Features,
        horizon: int,
        n_samples: int,
        progress: Progress | None,
    ) -> Self:
        """For training `given` as the proposal for the policy, or as the policy itself if that is `None`."""
        horizon, n_samples = require_sampling(env, horizon, n_samples, least=4)
        if progress is not None and not callable(progress):
            raise ValueError("progress must be a function of one episode")
        features, stage = as_features(features, env), Stage(env)
        learner = strongly_typed(remembering(given, features))
        parameters, build = parametrized(learner, stage.observation)
        if not any(leaf.size for leaf in jax.tree.leaves(parameters)):
            raise ValueError(
                f"{'policy' if policy is None else 'proposal'} holds no floating-point array to learn. "
                "Keep its parameters in an equinox module or an equinox.Partial, not in a closure"
            )
        actor = (
            build(parameters)
            if policy is None
            else snapshot(remembering(policy, features), stage.observation)
        )
        measure = of_episodes("features", features, stage, actor, horizon)
        progress = of_episodes("progress", progress, stage, actor, horizon)
        automaton = features if isinstance(features, Automaton) else None
        policies = given, learner, parameters, build, actor
        return cls(*policies, stage, stage.world(actor), measure, progress, automaton, horizon, n_samples)

    def trained(self, parameters: PyTree) -> PyTree:
        """The policy that was given, with these parameters."""
        trained = eqx.combine(parameters, self.learner)
        return trained if type(trained) is type(self.given) else trained.policy
