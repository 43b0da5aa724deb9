"""One problem for each public solver, at a given scale. Each is a function of one setting and its data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import log_softmax

import telicjax as tx
from experiments.benchmarks.behavior import bandit_players, maze_paths, trade_off_choices

KEY, ADAM = jax.random.key(0), optax.adam(0.1)
CASES = {}


class Case(NamedTuple):
    """`solve(setting, data)` gives one number. Some solvers have no derivative, and some cannot be traced."""

    size: str
    solve: Callable
    setting: float
    data: Any
    interfaces: tuple[str, ...] = ("eager", "jit", "vmap", "grad")


NO_GRADIENT = ("eager", "jit", "vmap")


def case(build):
    CASES[build.__name__] = build
    return build


def rooms(scale):
    """Worlds of 104 and of 1,069 states."""
    return tx.GridWorld.rooms(*((2, 2) if scale == 1 else (5, 8))).environment


def navigation(scale):
    """The same 26 goals' worth of work for each state."""
    env = rooms(scale)
    tasks = tx.TaskFamily.navigation(env, np.linspace(0, env.n_states - 1, 26).astype(int))
    return f"{env.n_states:,} states, 26 goals", tasks


def with_policy(scale, solve, setting, interfaces=Case._field_defaults["interfaces"]):
    """`solve(policy, tasks)`, where the setting sharpens the policy."""
    size, tasks = navigation(scale)
    optimal = tx.optimal_values(tasks).optimal.astype(float)

    def sharpened(sharpness, data):
        return solve(tx.TabularPolicy(sharpness * data[0]), data[1])

    return Case(size, sharpened, setting, (optimal, tasks), interfaces)


def episodes_of(scale):
    """The function from a policy to its episodes, whose feature is time in the last quarter of the world."""
    env = rooms(scale)
    late = np.arange(env.n_states)[:, None] >= 0.75 * env.n_states
    experiences_of = eqx.Partial(tx.MarkovExperiences, env=env, features=jnp.asarray(late, float), horizon=40)
    return f"{env.n_states:,} states, horizon 40", (experiences_of, tx.TabularPolicy.uniform(env.n_states, 4))


def choice(logits):
    return tx.FiniteExperiences(jax.nn.log_softmax(logits), jnp.linspace(0, 1, len(logits)))


def table(scale):
    joint = np.random.default_rng(0).dirichlet(np.full(16, 0.3), 32 * scale)
    return f"{len(joint)} × 16", jnp.asarray(joint)


@case
def project(scale):
    rng, outcomes = np.random.default_rng(0), 10_000 * scale
    data = tx.FiniteExperiences(log_softmax(rng.normal(size=outcomes)), rng.normal(size=(outcomes, 5)))
    ones = np.ones(5, np.float32)
    return Case(
        f"{outcomes:,} outcomes, 5 features",
        lambda x, data: tx.project(data, tx.TelicState(x * ones)).multipliers[0],
        0.3,
        data,
    )


@case
def markov_distance(scale):
    def solve(x, data):
        return tx.telic_distance(data[0](tx.TabularPolicy(x + data[1].logits)), tx.TelicState(x))

    size, data = episodes_of(scale)
    return Case(size, solve, 20.0, data)


@case
def arrival_experiences(scale):
    return with_policy(scale, lambda *task: tx.arrival_experiences(*task, 40).log_probs[1], 2.0)


@case
def learn_policy(scale):
    size, data = episodes_of(scale)
    return Case(
        f"{size}, 20 updates",
        lambda x, data: tx.learn_policy(*data, tx.TelicState(x), ADAM, steps=20).distances[-1],
        30.0,
        data,
        NO_GRADIENT,
    )


@case
def best_policy(scale):
    size, data = episodes_of(scale)
    return Case(size, lambda x, data: tx.best_policy(*data, tx.Goal(), delta=x).value, 1.0, data)


@case
def nearest_policy(scale):
    size, data = episodes_of(scale)
    return Case(size, lambda x, data: tx.nearest_policy(*data, tx.TelicState(x)).complexity, 12.0, data)


@case
def place_waypoints(scale):
    return Case(
        f"one choice of {4 * scale}, 3 waypoints",
        lambda x, data: tx.place_waypoints(choice, data, tx.TelicState(x), 3).largest_step,
        0.85,
        jnp.zeros(4 * scale),
    )


@case
def make_controllable(scale):
    return Case(
        f"one choice of {4 * scale}",
        lambda x, data: len(
            tx.make_controllable(choice, data, [tx.TelicState(x)], delta=0.05, epsilon=0.002).states
        ),
        0.85,
        jnp.zeros(4 * scale),
        ("eager",),
    )


@case
def optimal_values(scale):
    def solve(x, tasks):
        return tx.optimal_values(eqx.tree_at(lambda t: t.rewards, tasks, x * tasks.rewards)).utility

    size, tasks = navigation(scale)
    return Case(size, solve, 1.0, tasks)


@case
def policy_values(scale):
    return with_policy(scale, lambda *task: tx.policy_values(*task)[0, 50], 2.0)


@case
def policy_information(scale):
    return with_policy(scale, lambda *task: tx.policy_information(*task).synergy, 2.0)


@case
def relevant_information(scale):
    size, tasks = navigation(scale)
    return Case(size, lambda x, tasks: tx.relevant_information(tasks, beta=x).goal_information, 0.1, tasks)


@case
def frontier(scale):
    size, tasks = navigation(scale)
    betas = np.geomspace(1, 100, 4, dtype=np.float32)
    return Case(
        f"{size}, 4 betas", lambda x, tasks: tx.frontier(tasks, x * betas, alpha=0.5).utility[0], 0.1, tasks
    )


@case
def best_utility(scale):
    size, tasks = navigation(scale)
    return Case(size, lambda x, tasks: tx.best_utility(tasks, information=x, alpha=0.5).utility, 0.3, tasks)


@case
def one_step_frontier(scale):
    size, values = table(scale)
    states, betas = np.full(len(values), 1 / len(values)), np.geomspace(1, 30, 30, dtype=np.float32)
    return Case(
        f"{size}, 30 betas",
        lambda x, values: tx.one_step_frontier(states, values, x * betas).utility[15],
        1.0,
        values,
    )


@case
def goal_transitions(scale):
    return with_policy(scale, lambda *task: tx.goal_transitions(*task, key=KEY).new[50], 4.0, NO_GRADIENT)


@case
def cluster_goals(scale):
    return with_policy(scale, lambda *task: tx.cluster_goals(*task, 4, key=KEY).relevance, 4.0)


@case
def information_bottleneck(scale):
    size, joint = table(scale)
    return Case(
        size, lambda x, joint: tx.information_bottleneck(joint, beta=x, key=KEY).relevance, 3.0, joint
    )


@case
def multivariate_bottleneck(scale):
    size, joint = table(scale)
    options = {"inputs": {"T": "A", "U": "A"}, "outputs": {"B": ["T", "U"]}, "n_clusters": 3, "key": KEY}
    return Case(
        size,
        lambda x, joint: tx.multivariate_bottleneck(joint, "AB", beta=x, **options).relevance,
        8.0,
        joint,
    )


@case
def estimate_information(scale):
    counts = jnp.asarray(np.random.default_rng(0).poisson(3, (32 * scale, 16)), float)
    return Case(
        f"{len(counts)} × 16",
        lambda x, counts: tx.estimate_information(counts, method="hutter", pseudocount=x),
        0.1,
        counts,
    )


@case
def fit_model(scale):
    def solve(x, episodes):
        fit = tx.fit_model(tx.QLearner(learning_rate=x), episodes, key=KEY, fixed=("learning_rate",))
        return fit.log_likelihood.sum()

    return Case(f"{20 * scale} subjects, 100 trials", solve, 0.3, bandit_players(20 * scale, 100))


@case
def infer_goal(scale):
    side = 10 if scale == 1 else 32
    layouts, episodes = maze_paths(4, side)
    return Case(
        f"4 layouts of {side**2:,} states",
        lambda x, episodes: tx.infer_goal(episodes, layouts, discount=x).log_likelihood_per_step,
        0.85,
        episodes,
    )


@case
def fit_trade_off(scale):
    data = trade_off_choices(100 * scale)
    return Case(
        f"104 states, {2000 * scale:,} choices",
        lambda x, data: tx.fit_trade_off(*data, alpha=x).beta,
        0.6,
        data,
    )
