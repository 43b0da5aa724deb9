"""Learning a policy that is in a telic state, from nothing but episodes."""

import contextlib
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import numpy as np
import optax
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from telicjax.core.checks import as_setting, is_traced, require_count, require_key
from telicjax.core.status import RUNNING
from telicjax.numerics.training import Optimizer
from telicjax.policies.rollouts import World
from telicjax.telic.experiences.sampled import Features
from telicjax.telic.learning.actor_critic.bounds import Bounds
from telicjax.telic.learning.actor_critic.learner import ENVIRONMENTS, Problem
from telicjax.telic.learning.actor_critic.loop import Checkpoint, Judge, Run, advance, prepare
from telicjax.telic.learning.actor_critic.readers import reader_of
from telicjax.telic.learning.actor_critic.report import TrainedPolicy, report
from telicjax.telic.learning.adaptation import descend_gradient
from telicjax.telic.learning.evidence import EPISODES
from telicjax.telic.learning.gradient import LearnedPolicy
from telicjax.telic.learning.setting import Progress, Setting
from telicjax.telic.state import TelicState

# Updates between two calls of a callback.
_WATCHED = 10


def learn_from_rollouts(
    policy: PyTree,
    env: World,
    features: Features,
    horizon: int,
    state: TelicState,
    optimizer: optax.GradientTransformation | None = None,
    *,
    key: PRNGKeyArray,
    steps: int,
    nearest: bool = False,
    method: Literal["actor-critic", "gradient"] | None = None,
    n_samples: int | None = None,
    progress: Progress | None = None,
    tolerance: ArrayLike | None = None,
    test_episodes: int = EPISODES,
    resume: TrainedPolicy | Checkpoint | None = None,
    callback: Callable[[TrainedPolicy], object] | None = None,
    progress_bar: bool = False,
) -> LearnedPolicy:
    """Train a policy for up to `steps` updates, until fresh episodes show it to be in the state.

    The first four arguments are those of `SampledExperiences`. Each update of the actor-critic moves toward
    `π ∝ π_old exp(λ·A)`, where `A` holds a critic's advantage for each feature and `λ` comes from the dual of
    the causal projection. It returns a `TrainedPolicy`. The result has no derivative.

    Samples cannot show a policy to meet an equality or a goal such as "always", so those are met within 0.002
    nats a feature. `residual` is an upper confidence bound on the distance.

    Args:
        optimizer: for the policy. The actor-critic needs none.
        nearest: stay as near the starting policy as the state allows, in `KL(P_policy || P_start)`. It uses
            all of `steps`, and aims at the state's edge, which is met as an equality is.
        method: `"gradient"` descends the sampled telic distance (Amir et al., Eq. 8), on one batch of whole
            episodes an update. It is the default if an optimizer is given, and takes none of `nearest`,
            `test_episodes`, `resume`, `callback` and `progress_bar`.
        n_samples: the environments that run side by side, 16 by default, for 32 steps an update. For
            `"gradient"`, the episodes in a batch, 512 by default.
        progress: scores one episode, higher for nearer the state, and guides learning until that is seen.
        tolerance: stop once the distance is shown to be within this many nats.
        test_episodes: the fewest on which a policy may pass. Fewer are quicker, and blind to more rare
            outcomes. With 0 there is no test, and all of `steps` are used.
        resume: an earlier result or its `checkpoint`, to go on for `steps` more updates. `policy` is still
            the one that it started from; the bounds may differ.
        callback: is given the result so far every 10 updates, and stops training by returning `True`.
            Neither it nor `progress_bar` works inside `jit` or `vmap`.

    Examples:
        >>> env, policy = tx.GridWorld.from_text("S..").environment, tx.TabularPolicy.uniform(3, 4)
        >>> task = env, tx.reach(2), 2, tx.TelicState(0.5)
        >>> learned = tx.learn_from_rollouts(policy, *task, key=jax.random.key(0), steps=50)
        >>> print(learned.converged, learned.policy.probs[0, 1] * learned.policy.probs[1, 1] > 0.5)
        True True
    """
    if method not in (None, "actor-critic", "gradient"):
        raise ValueError(f'method must be "actor-critic" or "gradient", not {method!r}')
    if not isinstance(nearest, bool):
        raise ValueError(f"nearest must be True or False, not {nearest!r}")
    if method == "gradient" or (method is None and optimizer is not None):
        extras = {
            "nearest": nearest,
            "test_episodes": test_episodes != EPISODES,
            "resume": resume is not None,
        }
        for name, given in (extras | {"callback": callback, "progress_bar": progress_bar}).items():
            if given:
                raise ValueError(
                    f'{name} needs method="actor-critic", the default when there is no optimizer'
                )
        if optimizer is None:
            raise ValueError('method="gradient" needs an optimizer, such as optax.adam(0.01)')
        task = env, features, horizon, state, 512 if n_samples is None else n_samples, progress
        return descend_gradient(policy, task, optimizer, steps, tolerance, key)

    if callback is not None and not callable(callback):
        raise ValueError("callback must be a function of the result so far")
    if not isinstance(resume, TrainedPolicy | Checkpoint | None):
        raise ValueError("resume must be an earlier result of the actor-critic, or its checkpoint")
    if require_count("test_episodes", test_episodes, 0):
        require_count("test_episodes", test_episodes, 64)
    steps, key = require_count("steps", steps, 0), require_key(key)
    setting = Setting.of(
        None, policy, env, features, horizon, ENVIRONMENTS if n_samples is None else n_samples, progress
    )
    updates = None if optimizer is None else Optimizer(optimizer, setting.parameters)
    world = setting.world, reader_of(setting, features), setting.horizon, setting.n_samples
    problem = Problem(setting.parameters, setting.build, *world, Bounds(state, nearest), updates)
    judge = Judge(setting.features, int(test_episodes), None if tolerance is None else as_setting(tolerance))

    def result(run: Run) -> TrainedPolicy:
        found = report(problem, run)
        return eqx.tree_at(lambda r: r.policy, found, setting.trained(found.policy))

    run = prepare(problem, resume.checkpoint if isinstance(resume, TrainedPolicy) else resume, steps, key)
    if callback is None and not progress_bar:
        return result(advance(problem, judge, run, np.int32(steps + 1), key))
    if is_traced(run):
        raise ValueError("callback and progress_bar cannot be used inside jit or vmap")
    with _bar(steps) if progress_bar else contextlib.nullcontext() as bar:
        while True:
            run = advance(problem, judge, run, np.int32(_WATCHED), key)
            found = result(run)
            if bar is not None and steps:
                bar.set_postfix_str(
                    "means " + ", ".join(f"{x:.4g}" for x in np.asarray(found.means)[-1]), False
                )
                bar.update(int(found.steps) - bar.n)
            if (callback is not None and callback(found)) or run.status != RUNNING:
                return found


def _bar(steps: int) -> contextlib.AbstractContextManager:
    from tqdm.auto import tqdm  # which `import telicjax` must not load

    return tqdm(total=steps, unit="update")
