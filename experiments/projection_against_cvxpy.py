"""Check 1,000 random projections against CVXPY: `python -m experiments.projection_against_cvxpy`.

The problems mix equalities, intervals and one-sided bounds with feasible, infeasible and edge targets, priors
with zeros and tiny entries, and duplicated, constant, discrete and badly scaled features. It fails if a lane
reports converged or infeasible and is wrong.
"""

import collections
import sys
import warnings

import cvxpy as cp
import jax
import numpy as np
from scipy.optimize import linprog
from scipy.special import log_softmax, logsumexp

import telicjax as tx

OUTCOMES, SIZE = 40, 5


def random_problem(rng):
    """Values are multiples of 1/256, so that float32 and float64 are given the same problem."""
    log_probs = rng.normal(size=OUTCOMES) * rng.choice([0.1, 1, 4, 12])
    log_probs[1:][rng.random(OUTCOMES - 1) < rng.choice([0, 0.3])] = -np.inf
    features = np.round(64 * rng.standard_t(4, (OUTCOMES, SIZE))) / 64
    for k in range(1, SIZE):
        options = [
            features[:, k],
            features[:, k] > 0.7,
            features[:, k - 1],
            features[:, 0] - features[:, k - 1],
            1.5,
        ]
        features[:, k] = options[rng.choice(5, p=[0.6, 0.15, 0.1, 0.1, 0.05])]
    possible = np.flatnonzero(log_probs > -np.inf)
    kind = rng.choice(["inside", "edge", "anywhere"], p=[0.55, 0.15, 0.3])
    chosen = (
        possible[np.argsort(-features[possible, 0])[:1]]
        if kind == "edge"
        else rng.choice(possible, rng.choice([4, 16]))
    )
    centre = features[chosen].mean(0) + (kind == "anywhere") * np.round(32 * rng.normal(size=SIZE)) / 64
    below, above = rng.choice([0, 0, 1 / 16, 1 / 2, np.inf], (2, SIZE))
    return log_softmax(log_probs), features, centre - below, centre + above


def reference(log_probs, features, lower, upper):
    """HiGHS decides feasibility and Clarabel finds the distance, or NaN if it cannot."""
    possible = log_probs > -np.inf
    rows, limits = np.r_[features[possible].T, -features[possible].T], np.r_[upper, -lower]
    rows, limits = rows[np.isfinite(limits)], limits[np.isfinite(limits)]
    if linprog(np.zeros(possible.sum()), rows, limits, np.ones((1, possible.sum())), [1]).status == 2:
        return np.inf
    p = cp.Variable(possible.sum())
    problem = cp.Problem(
        cp.Minimize(-cp.sum(cp.entr(p)) - log_probs[possible] @ p), [cp.sum(p) == 1, rows @ p <= limits]
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    except cp.SolverError:
        return np.nan
    # `problem.value` is infinite if rounding leaves a probability just below 0.
    return problem.solution.opt_val


def certified(problem, multipliers):
    """The distance, if these multipliers prove it: their tilt meets the bounds and closes the duality gap."""
    log_probs, features, lower, upper = problem
    tilted = log_softmax(log_probs + features @ multipliers)
    moments = np.exp(tilted) @ features
    pressed = np.where(multipliers > 0, lower, np.where(multipliers < 0, upper, moments))
    gap = abs(multipliers @ (pressed - moments))
    if gap < 1e-8 and np.all((moments > lower - 1e-9) & (moments < upper + 1e-9)):
        return multipliers @ pressed - logsumexp(log_probs + features @ multipliers)
    return np.nan


def solve(log_probs, features, lower, upper):
    return tx.project(tx.FiniteExperiences(log_probs, features), tx.TelicState(lower, upper))


def main(count=1000, seed=0):
    rng = np.random.default_rng(seed)
    problems = [random_problem(rng) for _ in range(count)]
    expected = np.array([reference(*problem) for problem in problems])
    print(f"{np.isinf(expected).sum()} infeasible; CVXPY failed on {np.isnan(expected).sum()}")
    log_probs, features, lower, upper = map(np.array, zip(*problems, strict=True))
    scales = 2.0 ** rng.choice([-14, 0, 0, 17], (count, SIZE))
    wrong = 0
    for x64, tolerance in ((True, 1e-6), (False, 1e-3)):
        with jax.enable_x64(x64):
            result = jax.jit(jax.vmap(solve))(
                log_probs, features * scales[:, None], lower * scales, upper * scales
            )
            status, distance, steps = map(np.asarray, (result.status, result.distance, result.steps))
        if x64:
            # Clarabel bends bounds that leave no interior, which can put it below a proven lower bound.
            multipliers = np.asarray(result.multipliers) * scales
            proven = np.array([certified(*pair) for pair in zip(problems, multipliers, strict=True)])
            overruled = proven > expected * (1 + tolerance) + tolerance / 100
            print(
                f"CVXPY is below the dual bound, checked in NumPy, on {overruled.sum()}; those use the bound"
            )
            expected = np.where(overruled, proven, expected)
        judged = np.isin(status, [tx.Status.CONVERGED, tx.Status.INFEASIBLE]) & ~np.isnan(expected)
        errors = judged & ~np.isclose(distance, expected, rtol=tolerance, atol=tolerance / 100)
        counts = dict(collections.Counter(tx.Status(code).name for code in status))
        print(
            f"float{64 if x64 else 32}: {counts}; {errors.sum()} wrong; median {np.median(steps):.0f} steps"
        )
        for lane in np.flatnonzero(errors | ~np.isin(status, [tx.Status.CONVERGED, tx.Status.INFEASIBLE])):
            print(
                f"  problem {lane}: {tx.Status(status[lane]).name} at {distance[lane]}, not {expected[lane]}"
            )
        wrong += errors.sum()
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
