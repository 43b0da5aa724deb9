"""Other ways to compute an information projection."""

import cvxpy as cp
import numpy as np
from scipy import sparse
from scipy.optimize import minimize, root
from scipy.special import softmax

# BFGS stops on the gradient; this gives distances to about 1e-8, the accuracy of Clarabel's defaults.
GRADIENT_TOLERANCE = 1e-5


def cvxpy_problem(features):
    """One parametrized problem, so that CVXPY compiles it once for all priors and targets."""
    p, log_q, target = (
        cp.Variable(len(features)),
        cp.Parameter(len(features)),
        cp.Parameter(features.shape[1]),
    )
    objective = cp.Minimize(-cp.sum(cp.entr(p)) - log_q @ p)
    return cp.Problem(objective, [cp.sum(p) == 1, features.T @ p == target]), p, log_q, target


def cvxpy_solver(features):
    problem, _, log_q, target = cvxpy_problem(features)

    def solve(log_probs, moments):
        log_q.value, target.value = log_probs, moments
        try:
            return problem.solve(solver=cp.CLARABEL)
        except cp.SolverError:
            return np.nan

    return solve


def bfgs_distance(log_probs, features, target):
    def dual(multipliers):
        logits = log_probs + features @ multipliers
        peak = logits.max()
        weights = np.exp(logits - peak)
        total = weights.sum()
        return peak + np.log(total) - multipliers @ target, weights @ features / total - target

    return -minimize(
        dual, np.zeros(len(target)), jac=True, method="BFGS", options={"gtol": GRADIENT_TOLERANCE}
    ).fun


def payoff_slope(log_probs, features, target, payoff):
    """The derivative of the projection's mean payoff in the target: its regression on the features."""
    multipliers = root(
        lambda x: softmax(log_probs + features @ x) @ features - target, 0 * target, tol=1e-12
    ).x
    weights = softmax(log_probs + features @ multipliers)
    covariance = np.cov(np.c_[features, payoff].T, aweights=weights)
    return np.linalg.solve(covariance[:-1, :-1], covariance[:-1, -1])


def sparse_markov(logits, successors, initial, features, horizon, target):
    """The distance and its gradient in the logits, in a deterministic world with features by state.

    The recursion is rescaled at each step, and its forward pass gives the dual's gradient.
    """
    policy = np.exp(logits - logits.max(1, keepdims=True))
    policy /= policy.sum(1, keepdims=True)
    states, actions = policy.shape
    moves = sparse.csr_array((policy.ravel(), (np.repeat(np.arange(states), actions), successors.ravel())))
    reverse = moves.T.tocsr()
    (ahead, behind), scales = np.empty((2, horizon, states)), np.empty(horizon)

    def dual(multipliers):
        bonus, value = np.exp(features @ multipliers), np.ones(states)
        for step in reversed(range(horizon)):
            np.multiply(bonus, value, out=ahead[step])
            scales[step] = ahead[step].max()
            ahead[step] /= scales[step]
            value = moves @ ahead[step]
        mass, visits = initial / (initial @ value), np.zeros(states)
        for step in range(horizon):
            behind[step] = mass
            arriving = reverse @ mass
            visits += arriving * ahead[step]
            mass = arriving * (bonus / scales[step])
        return np.log(scales).sum() + np.log(
            initial @ value
        ) - multipliers @ target, visits @ features - target

    # The features' variance grows with the horizon, and BFGS does best on a dual whose curvature is near 1.
    options = {"gtol": GRADIENT_TOLERANCE * np.sqrt(horizon), "hess_inv0": np.eye(len(target)) / horizon}
    best = minimize(dual, np.zeros(len(target)), jac=True, method="BFGS", options=options)
    counts = policy * np.stack(
        [np.einsum("ts,ts->s", behind, ahead[:, column]) for column in successors.T], axis=1
    )
    return -best.fun, policy * counts.sum(1, keepdims=True) - counts
