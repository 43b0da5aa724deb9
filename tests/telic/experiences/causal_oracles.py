"""The causal projection by routes that share no code with it."""

import cvxpy as cp
import numpy as np
import scipy.sparse
import scipy.special


def tables(env, features):
    """The chances to go on from each state and action, `[S × A, S]`, and the mean of features by outcome."""
    probs, successors = np.asarray(env.probs, float), np.asarray(env.successors)
    probs = probs / probs.sum(-1, keepdims=True)
    pairs = np.repeat(np.arange(env.legal.size), probs.shape[-1])
    onward = (probs * ~np.asarray(env.done)).ravel()
    moves = scipy.sparse.csr_array((onward, (pairs, successors.ravel())), (env.legal.size, env.n_states))
    return moves, np.einsum("sam,samk->sak", probs, np.asarray(features, float)).reshape(env.legal.size, -1)


def occupancy_program(default, env, features, horizon, lower, upper, **options):
    """The least KL over occupancies `x_t(s, a)`, which is infinite if none meets the bounds."""
    moves, means = tables(env, features)
    by_state = scipy.sparse.kron(scipy.sparse.eye(env.n_states), np.ones((env.n_actions, 1)), "csr")
    x = cp.Variable((horizon, env.legal.size), nonneg=True)
    visits, totals = x @ by_state, cp.sum(x @ means, axis=0)
    lower, upper = np.atleast_1d(lower, upper)
    constraints = [visits[0] == np.asarray(env.initial, float), visits[1:] == x[:-1] @ moves]
    constraints += [totals[k] >= bound for k, bound in enumerate(lower) if np.isfinite(bound)]
    constraints += [totals[k] <= bound for k, bound in enumerate(upper) if np.isfinite(bound)]
    expected = visits @ by_state.multiply(np.asarray(default, float).reshape(-1, 1)).T
    return cp.Problem(cp.Minimize(cp.sum(cp.rel_entr(x, expected))), constraints).solve(
        cp.CLARABEL, **options
    )


def evaluate(probs, default, env, features):
    """The mean features of a policy `[T, S, A]`, and its KL from the default, by a forward pass."""
    (moves, means), visits = tables(env, features), np.asarray(env.initial, float)
    moments = divergence = 0
    for step in np.asarray(probs, float):
        step = step / step.sum(1, keepdims=True)
        divergence += visits @ scipy.special.rel_entr(step, np.asarray(default, float)).sum(1)
        pairs = (visits[:, None] * step).ravel()
        moments, visits = moments + pairs @ means, pairs @ moves
    return moments, divergence


def soft_bellman(log_default, moves, means, multipliers, initial, horizon):
    """`E[V_0]`, and the tilted policy at each step."""
    values, logits, policy = np.zeros(len(initial)), log_default.ravel() + means @ multipliers, []
    for _ in range(horizon):
        q = (logits + moves @ values).reshape(log_default.shape)
        values = scipy.special.logsumexp(q, 1)
        policy.append(np.exp(q - values[:, None]))
    return initial @ values, np.array(policy[::-1])
