"""Temporal goals, rollouts and sampled projections, in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import telicjax as tx
from experiments.benchmarks import rollout_peers as peers
from experiments.benchmarks.harness import Row, measure

KEY, LIKELY = jax.random.key(0), tx.TelicState(0.9)
SPARSE, VECTORIZED = "SciPy sparse recursion, pruned", "vectorized NumPy"


def temporal(size=5, window=20, horizon=120):
    env, automaton = peers.ordered_visits(size, window, slip=0.1)
    job = f"five ordered locations, {env.n_states} cells, windows of {window}, horizon {horizon}"
    logits = 0.1 * jax.random.normal(KEY, (8, automaton.n_states, env.n_states, 4))
    peer = peers.SparseProduct(automaton.product(env), automaton.holds[:, 0])

    def distance(logits):
        return tx.telic_distance(
            tx.TemporalExperiences(tx.TabularPolicy(logits), env, automaton, horizon), LIKELY
        )

    theirs = measure(peer.distance, logits[0], horizon, 0.9)
    for interface, function in (("jit", jax.jit(distance)), ("eager", distance)):
        ours = measure(function, logits[0])
        yield Row(job, interface, ours, SPARSE, theirs, f"within {abs(ours.result - theirs.result):.0e}")
    ours = measure(jax.jit(jax.value_and_grad(distance)), logits[0])
    theirs = measure(peer.distance, logits[0], horizon, 0.9, True)
    yield Row(
        job,
        "jit(grad)",
        ours,
        SPARSE,
        theirs,
        f"within {np.abs(ours.result[1] - theirs.result[1]).max():.0e}",
    )
    ours = measure(jax.jit(jax.vmap(distance)), logits)
    theirs = measure(lambda: np.array([peer.distance(row, horizon, 0.9) for row in np.asarray(logits)]))
    yield Row(
        job,
        "jit(vmap), 8 policies",
        ours,
        SPARSE,
        theirs,
        f"within {np.abs(ours.result - theirs.result).max():.0e}",
    )


def automata():
    env = tx.GridWorld.rooms(2, 3).environment
    for count, window in ((5, 20), (20, 50)):
        goal = functools.reduce(
            lambda g, s, w=window: g.then(tx.reach(s).within(w)), range(1, count), tx.reach(0)
        )
        yield Row(
            f"compiling {count} locations with windows of {window}", "eager", measure(tx.Automaton, goal, env)
        )


def tabular():
    world, rng = tx.GridWorld.rooms(2, 3, slip=0.1), np.random.default_rng(0)
    env, feature = world.environment, np.asarray(world.cells[:, 1] / 1800, np.float32)
    logits, host = (
        rng.normal(size=(157, 4)).astype(np.float32) / 4,
        jax.tree.map(np.asarray, world.environment),
    )
    policy = tx.TabularPolicy(logits)
    for size in (4096, 40_960):
        job = f"{size:,} episodes of 100 steps in six rooms"

        def distance(policy, key, size=size):
            sampled = tx.SampledExperiences(policy, env, feature[:, None], 100, key=key, n_samples=size)
            return tx.telic_distance(sampled, tx.TelicState(0.75))

        ours = measure(lambda size=size: tx.rollout(policy, env, 100, key=KEY, n_samples=size))
        theirs = measure(peers.numpy_rollouts, logits, host, 100, size, rng)
        yield Row(job, "eager", ours, VECTORIZED, theirs, "as many samples")
        for interface, function in (
            ("eager", distance),
            ("jit", jax.jit(distance)),
            ("jit(grad)", jax.jit(jax.value_and_grad(distance))),
        ):
            ours = measure(function, policy, KEY)
            theirs = measure(
                peers.numpy_sampled_distance, logits, host, feature, 100, 0.75, size, rng, "grad" in interface
            )
            values = [float(jax.tree.leaves(timing.result)[0]) for timing in (ours, theirs)]
            yield Row(
                f"distance from {job}",
                interface,
                ours,
                VECTORIZED,
                theirs,
                "{:.3f} and {:.3f} nats".format(*values),
            )


def neural():
    walk = tx.Simulator(lambda key: jnp.zeros(1), lambda key, x, move: (x + move, False))
    policy, rng = tx.MLPPolicy(1, 1, key=KEY, gaussian=True), np.random.default_rng(0)
    for size in (1024, 10_240):
        job = f"distance from {size:,} walks of 100 steps by a Gaussian MLP"

        def distance(policy, key, size=size):
            sampled = tx.SampledExperiences(
                policy, walk, lambda e: e.states[-1], 100, key=key, n_samples=size
            )
            return tx.telic_distance(sampled, tx.TelicState(10.0))

        ours, theirs = (
            measure(jax.jit(distance), policy, KEY),
            measure(peers.numpy_walk_distance, policy, 100, 10.0, size, rng),
        )
        yield Row(job, "jit", ours, VECTORIZED, theirs, f"{ours.result:.2f} and {theirs.result:.2f} nats")
        yield Row(job, "jit(grad)", measure(jax.jit(jax.grad(distance)), policy, KEY))


def learning():
    env, optimizer = tx.GridWorld.rooms(2, 3).environment.starting_from(0), optax.adam(0.01)
    task = tx.MLPPolicy(157, 4, key=KEY), env, tx.reach(156), 60, LIKELY, optimizer
    for function in (tx.learn_from_rollouts, tx.adapt_proposal):
        ours = measure(lambda function=function: function(*task, key=KEY, steps=50))
        yield Row(f"{function.__name__}, 50 batches of 512 episodes of 60 steps, MLP", "eager", ours)


def scale_temporal():
    yield from temporal(size=10, window=50, horizon=300)


JOBS = {job.__name__: job for job in (temporal, automata, tabular, neural, learning, scale_temporal)}
