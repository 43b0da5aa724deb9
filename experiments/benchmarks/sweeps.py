"""What a sweep costs beyond the work itself, and what refilling lanes saves."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

import telicjax as tx
from experiments.benchmarks.harness import Row, measure, measure_once, peak_bytes
from telicjax.numerics import loop


def million_points():
    """Both sides are timed from a new function, so both include tracing and compiling."""
    rng = np.random.default_rng(0)
    experiences = tx.FiniteExperiences(log_softmax(rng.normal(size=100)), rng.normal(size=(100, 2)))
    axis = np.linspace(-0.8, 0.8, 1000, dtype=np.float32)

    def point(x, y):
        return tx.project(experiences, tx.TelicState([x, y], [x, y]))

    def by_hand(size):
        fields = ("distance", "multipliers", "moments", "status", "steps", "residual")
        chunk = jax.jit(
            jax.vmap(lambda x, y: [getattr(result, name) for result in [point(x, y)] for name in fields])
        )
        xs, ys = (values.reshape(-1, size) for values in np.meshgrid(axis, axis, indexing="ij"))
        parts = [jax.device_get(chunk(x, y)) for x, y in zip(xs, ys, strict=True)]
        return [np.concatenate(field) for field in zip(*parts, strict=True)]

    tx.sweep(point, {"x": axis[:2], "y": axis[:2]})
    before = peak_bytes()
    ours = measure_once(lambda: tx.sweep(point, {"x": axis, "y": axis}, progress=False))
    extra = (peak_bytes() - before - ours.result.nbytes) / 1e9
    theirs = min(
        (measure_once(by_hand, size) for size in (10_000, 50_000)), key=lambda timing: timing.seconds
    )
    error = np.abs(ours.result.distance.values.ravel() - theirs.result[0]).max()
    note = f"within {error:.0e}; {ours.result.attrs['failures']} failed; {extra:.2f} GB above the output"
    yield Row(
        "sweep of a million projections, with compilation",
        "sweep",
        ours,
        "hand-chunked jit(vmap)",
        theirs,
        note,
    )


def uneven_lanes():
    """Most priors are in their state already. A random 5% must reach an edge with a near tie."""
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    features = np.append(rng.random(998), [1.5 - 1e-8, 1.5])
    for lanes in (2000, 20_000):
        log_probs = jnp.asarray(log_softmax(rng.normal(size=(lanes, 1000)), axis=1))
        lower = jnp.asarray(np.where(rng.random(lanes) < 0.05, 1.5, 0.1))

        def batch():
            def lane(prior, bound):
                result = tx.project(tx.FiniteExperiences(prior, features), tx.TelicState(bound))
                return result.distance, result.steps

            jax.clear_caches()
            return jax.jit(jax.vmap(lane))

        ours = measure(batch(), log_probs, lower)
        with mock.patch.object(
            loop, "_runner", lambda advance, *_: lambda inputs: loop._run_alone(advance, *inputs)
        ):
            theirs = measure(batch(), log_probs, lower)
        steps, slow = np.asarray(ours.result[1]), np.asarray(lower) > 1
        ratio = steps[slow].mean() / steps[~slow].mean()
        job = f"{lanes:,} projections, 5% of which take {ratio:.0f}× the steps"
        error = np.abs(ours.result[0] - theirs.result[0]).max()
        yield Row(job, "jit(vmap)", ours, "the same loop under plain vmap", theirs, f"within {error:.0e}")


JOBS = {"million_points": million_points, "uneven_lanes": uneven_lanes}
