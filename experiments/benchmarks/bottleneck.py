"""Goal clusters beside sib-clustering, and bottleneck curves beside embo and dit."""

import math

import jax
import numpy as np

import telicjax as tx
from experiments.benchmarks import bottleneck_peers as peers
from experiments.benchmarks.harness import Row, Timing, measure, measure_once
from experiments.benchmarks.relevance import UNEVEN_ROOMS, movingai, navigation, status

KEY = jax.random.key(0)
BETAS = np.linspace(1, 30, 30)
TRIALS = 30


def optimal(world):
    tasks = navigation(world)
    return tx.relevant_information(tasks, beta=np.inf).policy, tasks


def against_sib(world, n_clusters, best_known_bits):
    """The peer gets the settings and restarts that make it 95% sure soonest to come within 0.1%."""
    policy, tasks = optimal(world)
    goal, rows = 0.999 * best_known_bits, peers.sib_rows(policy)
    ours = measure(lambda: tx.cluster_goals(policy, tasks, n_clusters, key=KEY))
    scores = [
        tx.cluster_goals(policy, tasks, n_clusters, key=key).relevance
        for key in jax.random.split(KEY, TRIALS)
    ]
    ours_hit = (
        f"{np.sum(tx.bits(np.array(scores)) >= goal)} of {TRIALS} keys come within 0.1% of the best known"
    )
    plans = []
    for settings in ({}, {"tol": 0.001}, {"tol": 0.001, "fast_log": True}):
        runs = [measure_once(peers.sib_bits, rows, n_clusters, 1, settings, seed) for seed in range(TRIALS)]
        hits = sum(run.result >= goal for run in runs)
        restarts = math.ceil(math.log(0.05) / math.log1p(-np.clip(hits, 1, TRIALS - 1) / TRIALS))
        plans.append((restarts * sum(run.seconds for run in runs), restarts, settings, hits))
    _, restarts, settings, hits = min(plans, key=lambda plan: plan[0])
    job = f"goal clusters, {tasks.n_goals} goals, {n_clusters} clusters"
    for count, kind in ((restarts, "for 95%"), (10, "its default")):
        theirs = measure(peers.sib_bits, rows, n_clusters, count, settings)
        note = f"{ours_hit}; {hits} of {TRIALS} of its restarts do"
        yield Row(job, "eager", ours, f"sib-clustering, {count} restarts ({kind})", theirs, note)


def goal_clusters():
    yield from against_sib(tx.GridWorld.rooms(3, 3), 9, 0.37913)
    yield from against_sib(tx.GridWorld.from_file(UNEVEN_ROOMS), 6, 0.30677)


def other_clusters():
    policy, tasks = optimal(tx.GridWorld.rooms(3, 3))
    calls = {
        "efficiency curve, 2 to 10 clusters": lambda: tx.efficiency_curve(policy, tasks, key=KEY),
        "9 synergy clusters": lambda: tx.cluster_goals(policy, tasks, 9, key=KEY, synergy=True),
        "9 soft goal clusters": lambda: tx.cluster_goals(policy, tasks, 9, key=KEY, beta=10.0),
    }
    for job, call in calls.items():
        ours = measure(call)
        yield Row(f"{job}, 237 goals", "eager", ours, accuracy=status(ours.result))
    ours = measure(lambda: tx.learn_to_arrive(tasks, key=KEY))
    yield Row("237 Q-learners, 10,000 steps each", "eager", ours)


def tables(rows=256, columns=64):
    """Rows that are unrelated, that come in 12 kinds, and that vary smoothly, which is the slowest case."""
    rng = np.random.default_rng(1)
    kinds = rng.dirichlet(np.full(columns, 0.3), 12)[rng.integers(12, size=rows)]
    offsets = rng.normal(size=(rows, 1, 2)) - rng.normal(size=(1, columns, 2))
    profiles = {
        "random": rng.dirichlet(np.full(columns, 0.3), rows),
        "mixture": rng.gamma(30 * kinds + 0.05),
        "smooth": np.exp(-2 * (offsets**2).sum(2)),
    }
    return {name: table / table.sum(1, keepdims=True) / rows for name, table in profiles.items()}


def against_embo(name, joint, **options):
    ours = measure(lambda: tx.bottleneck_curve(joint, BETAS, key=KEY))
    theirs = measure_once(lambda: peers.embo_lagrangians(joint, BETAS, **options))
    gaps = theirs.result - (np.asarray(ours.result.complexity) - BETAS * np.asarray(ours.result.relevance))
    settings = ", ".join(f"{key}={value}" for key, value in options.items()) or "defaults"
    note = f"{status(ours.result)}; its Lagrangians less ours are {gaps.min():.0e} to {gaps.max():.0e} nats"
    return Row(
        f"bottleneck curve, {name} 256 × 64, 30 betas", "eager", ours, f"embo, {settings}", theirs, note
    )


def curve():
    for name, joint in tables().items():
        yield (row := against_embo(name, joint, restarts=1))
    step = measure_once(peers.dit_first_step, joint, 5.0)
    bound = Timing(len(BETAS) * step.seconds, 0, None)
    yield Row(
        row.job, "eager", row.ours, "dit, one iteration at each beta", bound, "a lower bound, from one beta"
    )


def scale_curve():
    for name, joint in tables().items():
        yield against_embo(name, joint)
        if name != "random":
            yield against_embo(name, joint, restarts=1, rtol=1e-5)
    joint = tables(2560)["mixture"]
    ours = measure(lambda: tx.bottleneck_curve(joint, BETAS, key=KEY, n_clusters=64))
    yield Row("bottleneck curve, 2,560 × 64 into 64 clusters", "eager", ours, accuracy=status(ours.result))


def transformations():
    joint, job = tables()["mixture"].astype(np.float32), "bottleneck, 256 × 64"

    def solve(joint, beta):
        return tx.information_bottleneck(joint, beta=beta, key=KEY)

    value = measure(solve, joint, 5.0)
    yield Row(job, "eager", value, accuracy=status(value.result))
    gradient = measure(jax.jit(jax.grad(lambda *args: solve(*args).relevance, (0, 1))), joint, 5.0)
    note = f"{gradient.seconds / value.seconds:.1f}× the value"
    yield Row(job, "jit(grad)", gradient, accuracy=note)
    batch = measure(jax.jit(jax.vmap(solve, (None, 0))), joint, BETAS)
    yield Row(f"{job}, 30 betas", "jit(vmap)", batch, accuracy=status(batch.result))


def multivariate():
    networks = {"inputs": {"T1": "A", "T2": "A"}, "outputs": {"B": ["T1", "T2"]}}

    def lagrangian(joint, key):
        found = tx.multivariate_bottleneck(joint, "AB", **networks, n_clusters=4, beta=10.0, key=key)
        return float(found.complexity) - 10 * float(found.relevance)

    for name, joint in tables().items():
        ours, theirs = measure(lagrangian, joint, KEY), measure(peers.parallel_lagrangian, joint, 4, 10.0)
        own = np.median([lagrangian(joint, key) for key in jax.random.split(KEY, 7)])
        its = np.median([peers.parallel_lagrangian(joint, 4, 10.0, seed) for seed in range(7)])
        note = (
            f"Lagrangian {ours.result:.3f}, its {theirs.result:.3f}; medians of 7 seeds {own:.3f}, {its:.3f}"
        )
        job = f"parallel bottleneck, {name} 256 × 64 into 4 × 4"
        yield Row(job, "eager", ours, "NumPy, 16 starts", theirs, note)


def scale_all_goals():
    policy, tasks = optimal(movingai("room-64-64-8"))
    ours = measure_once(lambda: tx.cluster_goals(policy, tasks, 64, key=KEY))
    note = f"{status(ours.result)}; efficiency {float(ours.result.efficiency):.3f}; time includes compiling"
    yield Row("64 goal clusters, room-64-64-8, all 3,232 goals", "eager", ours, accuracy=note)


JOBS = {
    job.__name__: job
    for job in (
        goal_clusters,
        other_clusters,
        curve,
        transformations,
        multivariate,
        scale_curve,
        scale_all_goals,
    )
}
