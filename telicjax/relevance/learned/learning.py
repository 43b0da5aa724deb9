"""Training a goal-conditioned policy to take in little information, from nothing but episodes."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from telicjax.core.checks import (
    as_setting,
    is_traced,
    require,
    require_count,
    require_key,
    require_shape,
    require_within,
)
from telicjax.core.random import threefry_key
from telicjax.core.status import Status
from telicjax.core.tracing import traced
from telicjax.numerics.training import Optimizer
from telicjax.policies.rollouts import Stage
from telicjax.relevance.learned import actors
from telicjax.relevance.learned.audit import BRANCHES
from telicjax.relevance.learned.result import LearnedInformation
from telicjax.relevance.learned.rounds import Plan, train
from telicjax.relevance.learned.trade_off import Payments, TradeOff
from telicjax.telic.learning.actor_critic.learner import Problem
from telicjax.worlds.simulated_tasks import SimulatedTasks

# The updates in the first of three rounds, and in all of them.
_FIRST, _MOST = 1000, 7000
_FAULTS = (
    "a goal or an observation holds NaN or an infinite value",
    "policy gave NaN: an integer goal or observation is outside its inputs, or its arrays hold NaN",
    "reward(goal, state, action, next state) gave NaN or an infinite value",
    "default gave NaN, or probability 0 to an action that the policy took",
    "bonus(goal, observation) gave NaN or an infinite value",
)


def learn_relevant_information(
    tasks: SimulatedTasks,
    *,
    beta: ArrayLike,
    alpha: ArrayLike = 0.0,
    key: PRNGKeyArray,
    policy: PyTree = None,
    default: PyTree = None,
    learn_default: bool = True,
    bonus: Callable[[PyTree, PyTree], ArrayLike] | None = None,
    steps: int | None = None,
    n_samples: int = 64,
    optimizer: optax.GradientTransformation | None = None,
    test_episodes: int = 4096,
    tolerance: ArrayLike = 0.05,
) -> LearnedInformation:
    """Minimize `E[Σ_t γ^t ((1 - α) KL(π || q(·|s_t)) + α KL(π || q(·|g)) - β r_t)]` over `π` and both `q`.

    This is the objective of InfoBot (Goyal et al., 2019) and of `relevant_information(weighting="visits")`,
    learned by the actor-critic of `learn_from_rollouts`. `jax.vmap` maps it over `beta`, `alpha` and `key`
    in one compiled run. The result has no derivative.

    Args:
        tasks: such as `family.simulated(horizon)` or `point_mass(world, horizon)`.
        beta: the price of utility, in nats for each unit of reward; finite.
        alpha: from 0, where only the goal's information costs, to 1, where only the state's does.
        key: seeds the networks and the episodes.
        policy: where to start. It observes `(goal, observation)`; by default an `MLPPolicy` 64 wide.
            Where the tasks say what is `legal`, it is renormalized over that, and is returned without.
        default: the same for `q(a|s)`, which observes only the observation; by default a table if that is
            one integer.
        learn_default: `False` keeps `default` as it is, as a prior for new tasks.
        bonus: `(goal, observation) -> number`. In training, arriving there pays this much more reward, over
            the square root of the times that the observation has been seen.
        steps: the updates in one round of training. Learning rates fall to 0 over them, so all are used. By
            default there are rounds of 1,000, 2,000 and 4,000, up to the first that converges.
        n_samples: the environments that run side by side, for 32 steps an update.
        optimizer: for the policy, which needs none.
        test_episodes: the fresh episodes behind the result's numbers.
        tolerance: on the residual, a share of `information + β |utility|`.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> tasks, key = tasks.simulated(20), jax.random.key(0)
        >>> learned = tx.learn_relevant_information(tasks, beta=1.0, key=key, steps=100, n_samples=16)
        >>> print(learned.converged, tx.tabulate(learned.policy, 2, 3).probs[:, 1].argmax(-1))  # west, east
        True [3 1]
    """
    if not isinstance(tasks, SimulatedTasks):
        hint = "; a TaskFamily gives one with tasks.simulated(horizon)"
        raise ValueError(f"tasks must be SimulatedTasks, not {type(tasks).__name__}{hint}")
    for name, value in {"beta": beta, "alpha": alpha, "tolerance": tolerance}.items():
        require_shape(name, value, ())
    message = "beta must be finite and at least 0"
    valid = require(lambda xp, b: xp.isfinite(b) & (b >= 0), beta, message=message)
    valid &= require_within("alpha", alpha, 0, 1) & require_within("tolerance", tolerance, 0, np.inf)
    valid &= require_within("discount", tasks.discount, 0, 1)
    lengths = (_FIRST, _MOST) if steps is None else (require_count("steps", steps, 0),) * 2
    size = require_count("n_samples", n_samples, 4)
    episodes = -(-require_count("test_episodes", test_episodes, 64) // BRANCHES) * BRANCHES
    if not isinstance(learn_default, bool):
        raise ValueError(f"learn_default must be True or False, not {learn_default!r}")
    if bonus is not None and not callable(bonus):
        raise ValueError("bonus must be a function of the goal and the observation")
    network_key, key = jax.random.split(threefry_key(require_key(key)))

    stage = Stage(tasks.world())
    cast = actors.cast(tasks, stage.observation, policy, default, learn_default, network_key)
    (first, build), defaults = cast.actors[0], cast.actors[1:]
    if bonus is not None:
        seen: PyTree = stage.observation
        bonus = traced(lambda *seen, f=bonus: jnp.asarray(f(*seen), float), *seen, name="bonus")
        require_shape("what bonus returns", bonus.output, (), (1,))
    prices = as_setting(beta), as_setting(alpha), as_setting(tasks.discount)
    aim = TradeOff(*prices, defaults, learn_default, bonus, cast.ranges, size)
    updates = None if optimizer is None else Optimizer(optimizer, first)
    problem = Problem(first, build, stage.world(build(first)), Payments(), tasks.horizon, size, aim, updates)

    capacity = lengths[1] and max(lengths[1], _MOST)
    shortest, most = (as_setting(n, np.int32) for n in lengths)
    plan = Plan(shortest, most, capacity, episodes, as_setting(tolerance))
    found, faults = train(problem, plan, as_setting(valid, bool), key)
    if not is_traced(faults) and found.status == Status.INVALID_INPUT:
        cause = (
            _FAULTS[np.argmax(faults)] if faults.any() else "a sum of rewards or of information is not finite"
        )
        raise ValueError(f"{cause} (after {int(found.steps)} updates)")
    policies = map(eqx.combine, (found.policy, found.default, found.goal_default), cast.policies)
    length = lengths[1] if is_traced(found.steps) else int(found.steps)
    curves = (curve[:length] for curve in (found.objectives, found.utilities, found.env_steps))
    names = "policy", "default", "goal_default", "objectives", "utilities", "env_steps"
    return dataclasses.replace(found, **dict(zip(names, (*policies, *curves), strict=True)))
