"""The jobs that users run on a GPU, beside the same machine's CPU. Without a GPU they print nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import telicjax as tx
from experiments.benchmarks.harness import Row, measure
from experiments.benchmarks.projection import problems
from telicjax.core.widths import is_wide


def sweep():
    world = tx.GridWorld.rooms(2, 3)
    tasks = tx.TaskFamily.navigation(world.environment)
    axes = {"beta": np.geomspace(0.01, 10, 64), "epsilon": np.linspace(0.005, 0.5, 64)}

    def point(beta, epsilon):
        solution = tx.relevant_information(tasks, beta=beta, alpha=0.5)
        on_time = tx.arrival_experiences(solution.policy, tasks, 15)
        return {"policy": solution.status} | {
            "distance": jax.vmap(lambda width: tx.telic_distance(on_time, tx.TelicState(1 - width)))(epsilon)
        }

    def solve():
        results = tx.sweep(point, axes, whole="epsilon", devices=[jnp.zeros(()).device], progress=False)
        return results.distance.values, results.policy.values

    return "64 × 64 sweep of beta and epsilon, six rooms", solve


def projections():
    log_probs, features, targets = map(jnp.asarray, problems(65_536, 1000, 5))

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None, 0))
    def solve(log_probs, features, target):
        nearest = tx.project(tx.FiniteExperiences(log_probs, features), tx.TelicState(target, target))
        return nearest.distance, nearest.status

    return "65,536 projections, 1,000 outcomes, 5 features", lambda: solve(log_probs, features, targets)


def all_goals(job, **options):
    tasks = tx.TaskFamily.navigation(tx.GridWorld.rooms(8, 8, 7).environment)

    def solve():
        solution = tx.relevant_information(tasks, **options)
        return solution.goal_information, solution.status

    return f"all {tasks.n_goals:,} goals of a map, {job}", solve


def learned_frontier():
    tasks = tx.TaskFamily.navigation(tx.GridWorld.rooms(2, 2, 3).environment).simulated(100)

    @jax.jit
    @jax.vmap
    def solve(beta):
        learned = tx.learn_relevant_information(tasks, beta=beta, key=jax.random.key(0), steps=500)
        return learned.utility, learned.status

    return "a frontier of 16 betas, learned in 500 updates", lambda: solve(np.geomspace(0.1, 1, 16))


def population():
    key, rates = jax.random.key(0), np.linspace(0.1, 0.8, 400)
    episodes = tx.simulate_choices(tx.QLearner(rates, 6.0), [0.7, 0.3], 100, key=key)

    def solve():
        fit = tx.fit_population(tx.QLearner(), episodes, key=key, vectorize=is_wide())
        return fit.model.learning_rate, fit.status

    return "a population of 400 subjects, 100 trials", solve


def against_the_host(build):
    """`build` gives the job's name, and a function that returns its answer and statuses."""
    if jax.default_backend() == "cpu":
        return
    job, solve = build()
    answers = []
    ours = measure(lambda: answers.append(solve()) or answers[-1])
    with jax.default_device("cpu"):
        theirs = measure(build()[1])
    (answer, status), (expected, _) = jax.device_get((ours.result, theirs.result))
    same = all(np.array_equal(other, answer, equal_nan=True) for other, _ in answers)
    notes = [
        f"within {np.max(np.abs(answer - expected)) / np.max(np.abs(expected)):.0e}, relative",
        f"{np.count_nonzero(status)} of {np.size(status):,} unsolved",
        "the same bits in each run" if same else "differs from run to run",
    ]
    yield Row(job, "float32", ours, "the host's CPU", theirs, "; ".join(notes))


_BUILDS = {
    "sweep": sweep,
    "projections": projections,
    "optimal_policies": functools.partial(all_goals, "infinite beta", beta=np.inf),
    # A whole descent would keep the CPU for an hour.
    "descent": functools.partial(all_goals, "10 steps at beta 0.1", beta=0.1, alpha=0.5, max_steps=10),
    "learned_frontier": learned_frontier,
    "population": population,
}
JOBS = {name: functools.partial(against_the_host, build) for name, build in _BUILDS.items()}
