"""Searches over policies, controllability and goal design in float32, beside SciPy in float64."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import logit

import telicjax as tx
from experiments.benchmarks import control_baselines as baselines
from experiments.benchmarks.harness import Row, measure, measure_once

SLSQP = "SciPy SLSQP"


def agreement(ours, theirs):
    return f"within {np.max(np.abs(np.asarray(ours) / theirs - 1)):.0e}, relative"


def coin(log_odds):
    return tx.FiniteExperiences(jax.nn.log_sigmoid(jnp.stack([-log_odds, log_odds])), [0, 1])


def walk():
    regions, goal, default = tx.GaussianWalk([[-3, -1], [1, 3]], 30), tx.Goal([-1, 1]), tx.GaussianPolicy()

    def ends(policy):
        return goal(tx.WalkExperiences(policy, regions))

    def cost(margin):
        return tx.nearest_policy(ends, default, tx.TelicState(margin), per_step=True).complexity

    job, theirs = "nearest Gaussian policy", measure(baselines.nearest_walk, 0.1)
    for interface, function in (("eager", cost), ("jit", jax.jit(cost))):
        ours = measure(function, 0.1)
        yield Row(job, interface, ours, SLSQP, theirs, agreement(ours.result, theirs.result))
    yield Row(job, "jit, grad", measure(jax.jit(jax.grad(cost)), 0.1))

    def curve(margins):
        return tx.granularity_complexity_curve(
            ends, default, tx.TelicState, margins, per_step=True
        ).complexity

    margins = np.linspace(0.02, 0.9, 256)
    ours, theirs = (
        measure(curve, margins),
        measure_once(lambda: np.array([baselines.nearest_walk(m) for m in margins])),
    )
    yield Row(
        "granularity curve, 256 points", "vmap", ours, SLSQP, theirs, agreement(ours.result, theirs.result)
    )


def table(rows=2, columns=2, horizon=40, peers=("SLSQP", "L-BFGS")):
    env = tx.GridWorld.rooms(rows, columns).environment
    size, delta = env.n_states, 2.0
    env = tx.Environment(env.successors, env.probs, np.arange(size) == 0, done=env.successors == size - 1)
    arrivals = eqx.Partial(tx.MarkovExperiences, env=env, features=jnp.eye(size)[:, -1:], horizon=horizon)
    default = tx.TabularPolicy.uniform(size, 4)

    def best(delta):
        return tx.best_policy(arrivals, default, tx.Goal(), delta=delta).value

    job, ours = f"best table within a budget, {size} states, horizon {horizon}", measure(best, delta)
    maze = baselines.Table(np.asarray(env.successors[..., 0]), 0, size - 1, horizon)
    for name in peers:
        theirs = measure_once(
            {"SLSQP": baselines.best_table_slsqp, "L-BFGS": baselines.best_table_lbfgs}[name], maze, delta
        )
        arrival, cost = theirs.result
        accuracy = f"arrives {ours.result:.5f}, against {arrival:.5f} at {cost:.4f} of {delta:g} nats"
        yield Row(job, "eager", ours, f"SciPy {name}", theirs, accuracy)
    yield Row(job, "jit, grad", measure(jax.jit(jax.grad(best)), delta))


def controllability():
    start, target = float(logit(0.1)), [tx.TelicState(0.9, 1.0)]
    for delta in (0.1, 0.001):
        ours = measure(lambda d: tx.make_controllable(coin, start, target, delta=d, epsilon=0.002), delta)
        theirs = measure(baselines.split_coin, 0.1, 0.9, delta)
        centres = [state.lower[0] + 0.002 for state in ours.result.states[:-1]]
        job = f"make one choice controllable, {len(centres)} splits"
        yield Row(job, "eager", ours, SLSQP, theirs, agreement(centres, theirs.result))
    bins = tx.Representation.bins(0.02).states
    ours = measure(lambda: tx.reachable_states(coin, start, bins, delta=0.02))
    yield Row("reachable states, 50 bins", "eager", ours, accuracy=f"{sum(ours.result.reachable)} reached")


def design():
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 2000, 0.01))

    def objective(goal):
        ends = tx.WalkExperiences(tx.GaussianPolicy(), tx.GaussianWalk.around(goal[0], radius=0.2, horizon=1))
        probability = jax.nn.sigmoid(goal[1])
        return -goal[0] * probability, tx.telic_distance(ends, tx.TelicState(probability))

    def demand(budget):
        return -tx.learn_goal(objective, jnp.array([1.0, -2.0]), optimizer, steps=2000, budget=budget).loss

    budgets = np.linspace(0.05, 3, 64)
    ours = measure(jax.jit(jax.vmap(demand)), budgets)
    theirs = measure_once(lambda: np.array([baselines.demanding_goal(budget) for budget in budgets]))
    yield Row(
        "most demanding goal, 64 budgets", "vmap", ours, SLSQP, theirs, agreement(ours.result, theirs.result)
    )


def waypoints():
    def largest(target):
        return tx.place_waypoints(coin, float(logit(0.1)), tx.TelicState(target), 4).largest_step

    job, theirs = "4 waypoints for one choice", measure(baselines.coin_waypoints, 0.1, 0.9, 4)
    for interface, function in (("eager", largest), ("jit", jax.jit(largest))):
        ours = measure(function, 0.9)
        yield Row(job, interface, ours, SLSQP, theirs, agreement(ours.result, theirs.result))
    yield Row(job, "jit, grad", measure(jax.jit(jax.grad(largest)), 0.9))


JOBS = {
    "walk": walk,
    "table": table,
    "controllability": controllability,
    "design": design,
    "waypoints": waypoints,
    "scale_table": lambda: table(6, 6, 200, ("L-BFGS",)),
}
