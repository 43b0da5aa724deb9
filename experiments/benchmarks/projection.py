"""The information projection. Float64 unless a row says otherwise, since the peers work in it."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax, softmax

import telicjax as tx
from experiments.benchmarks import projection_peers as peers
from experiments.benchmarks.harness import Row, measure, measure_once


def problems(count, outcomes, size, seed=0):
    """Each problem has its own prior and target; the target is the mean under a random tilt."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(outcomes, size))
    log_probs = log_softmax(rng.normal(size=(count, outcomes)), axis=1)
    targets = softmax(log_probs + 0.5 * rng.normal(size=(count, size)) @ features.T, axis=1) @ features
    return log_probs, features, targets


def distance(log_probs, features, target):
    return tx.telic_distance(tx.FiniteExperiences(log_probs, features), tx.TelicState(target, target))


def apart(ours, theirs):
    return f"within {np.nanmax(np.abs(np.asarray(ours) - np.asarray(theirs))):.0e}"


def timed(function, *arrays):
    return measure(jax.jit(function), *map(jnp.asarray, arrays))


def batch():
    jax.config.update("jax_enable_x64", True)
    batched = jax.vmap(distance, (0, None, 0))
    for outcomes in (1000, 10_000):
        job = f"256 projections, {outcomes:,} outcomes, 5 features"
        log_probs, features, targets = inputs = problems(256, outcomes, 5)
        pairs = list(zip(log_probs, targets, strict=True))
        ours = timed(batched, *inputs)
        bfgs = measure(lambda f=features, pairs=pairs: [peers.bfgs_distance(q, f, t) for q, t in pairs])
        yield Row(job, "jit(vmap)", ours, "SciPy BFGS on the dual", bfgs, apart(ours.result, bfgs.result))
        if outcomes == 1000:
            solve = peers.cvxpy_solver(features)
            with warnings.catch_warnings(action="ignore"):
                solve(*pairs[0])
                conic = measure_once(lambda solve=solve, pairs=pairs: [solve(*pair) for pair in pairs])
            note = f"{apart(ours.result, conic.result)}; the peer failed on {np.isnan(conic.result).sum()}"
            yield Row(job, "jit(vmap)", ours, "CVXPY with Clarabel", conic, note)
            eager = measure(lambda f=features, pairs=pairs: [distance(q, f, t) for q, t in pairs])
            yield Row(
                job,
                "eager, one by one",
                eager,
                "SciPy BFGS on the dual",
                bfgs,
                apart(eager.result, bfgs.result),
            )
            with jax.enable_x64(False):
                single = timed(batched, *inputs)
            yield Row(
                job,
                "jit(vmap), float32",
                single,
                "SciPy BFGS on the dual",
                bfgs,
                apart(single.result, bfgs.result),
            )
        gradient = timed(jax.vmap(jax.value_and_grad(distance), (0, None, 0)), *inputs)
        yield Row(
            job,
            "jit(vmap(grad))",
            gradient,
            accuracy=f"{gradient.seconds / ours.seconds:.1f}× the value's time",
        )


def through_the_solution():
    from cvxpylayers.jax import CvxpyLayer

    jax.config.update("jax_enable_x64", True)
    log_probs, features, targets = problems(256, 1000, 5)
    payoff = np.random.default_rng(1).normal(size=1000)

    def expected_payoff(log_probs, target):
        return (
            tx.project(
                tx.FiniteExperiences(log_probs, features), tx.TelicState(target, target)
            ).experiences.probs
            @ payoff
        )

    ours = timed(jax.vmap(jax.grad(expected_payoff, (0, 1))), log_probs, targets)
    problem, probs, *parameters = peers.cvxpy_problem(features)
    layer = CvxpyLayer(problem, parameters=parameters, variables=[probs])
    settings = {"eps": 1e-8}
    gradient = jax.grad(lambda *inputs: jnp.sum(layer(*inputs, solver_args=settings)[0] @ payoff), (0, 1))
    # The peer takes long on the whole batch, and solves its problems independently.
    gradient(jnp.asarray(log_probs[:2]), jnp.asarray(targets[:2]))
    theirs = measure_once(gradient, jnp.asarray(log_probs[:16]), jnp.asarray(targets[:16]))
    theirs.seconds *= 16
    exact = [peers.payoff_slope(log_probs[i], features, targets[i], payoff) for i in range(16)]
    note = (
        f"{apart(ours.result[1][:16], exact)} of the closed form; the peer {apart(theirs.result[1], exact)}"
    )
    job, peer = "256 projections, gradient through the solution", "cvxpylayers (16 × its time for 16)"
    yield Row(job, "jit(vmap(grad))", ours, peer, theirs, note)


def single():
    jax.config.update("jax_enable_x64", True)
    for outcomes in (100_000, 1_000_000):
        job = f"one projection, {outcomes:,} outcomes, 10 features"
        (log_probs,), features, (target,) = problems(1, outcomes, 10)
        bfgs = measure(peers.bfgs_distance, log_probs, features, target)
        ours = timed(distance, log_probs, features, target)
        eager = measure(distance, log_probs, features, target)
        for interface, timing in (("jit", ours), ("eager", eager)):
            yield Row(
                job, interface, timing, "SciPy BFGS on the dual", bfgs, apart(timing.result, bfgs.result)
            )


def markov():
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    # 7 × 7 rooms of size 8 have 3,220 cells, nearly the 3,232 of MovingAI's room-64-64-8.
    for rooms, size in ((2, 1), (7, 1), (7, 3)):
        world = tx.GridWorld.rooms(rooms, rooms, 8)
        env, cells = world.environment, np.asarray(world.cells)
        logits = 0.5 * rng.normal(size=env.legal.shape)
        features = np.stack(
            [cells[:, 1] > 0.7 * cells.max(), cells[:, 0] / cells.max(), cells.sum(1) % 7 == 0], 1
        )[:, :size]
        target = 200 * np.array([0.5, 0.6, 0.2])[:size]

        def value(logits, env=env, features=features, target=target):
            experiences = tx.MarkovExperiences(tx.TabularPolicy(logits), env, features, 200)
            return tx.telic_distance(experiences, tx.TelicState(target, target))

        alone, ours = timed(value, logits), timed(jax.value_and_grad(value), logits)
        inputs = (logits, np.asarray(env.successors[..., 0]), np.asarray(env.initial), features, 200, target)
        theirs = measure(peers.sparse_markov, *inputs)
        job = f"Markov distance and gradient, {len(cells):,} states, horizon 200, K = {size}"
        ratio = ours.seconds / alone.seconds
        note = f"gradient {apart(ours.result[1], theirs.result[1])}; {ratio:.1f}× the value's time"
        yield Row(job, "jit(grad)", ours, "SciPy sparse recursion under BFGS", theirs, note)


JOBS = {"batch": batch, "through_the_solution": through_the_solution, "single": single, "markov": markov}
