"""Baselines and peers for task structure. Each takes NumPy arrays and navigates to every state."""

import time
from typing import NamedTuple

import numpy as np
import scipy.sparse as sparse
from scipy.sparse.linalg import splu


def log_softmax(logits):
    shifted = logits - logits.max(0)
    return shifted - np.log(np.exp(shifted).sum(0))


class SparseEvaluator:
    """`I - P` of all goals as one block-diagonal matrix, ordered once and never pivoted."""

    def __init__(self, successors):
        states = len(successors)
        sources = np.broadcast_to(np.arange(states)[:, None], successors.shape)
        links = sparse.csc_array((np.ones(successors.size), (sources.ravel(), successors.ravel())))
        pattern = (9 * sparse.eye_array(states) - links).tocsc()
        self.rank = splu(pattern, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True}).perm_c
        self.order = np.argsort(self.rank)
        self.successors = self.rank[successors[self.order]].T
        self.active = 1 - np.eye(states)
        # The transpose is stored, each column holding a state's own entry and then one for each action.
        rows = np.concatenate([np.arange(states)[None], self.successors]).T
        self.rows = (rows[None] + states * np.arange(states)[:, None, None]).ravel().astype(np.int32)
        self.starts = np.arange(0, self.rows.size + 1, rows.shape[1], dtype=np.int32)

    def factorize(self, probs):
        entries = np.concatenate([np.ones_like(probs[:1]), -probs * self.active]).transpose(1, 2, 0)
        matrix = sparse.csc_array((entries.ravel(), self.rows.copy(), self.starts.copy()))
        return splu(matrix, permc_spec="NATURAL", diag_pivot_thresh=0, relax=1, panel_size=1)


class Progress(NamedTuple):
    seconds: float
    lagrangian: float


def mirror_descent(successors, alpha, beta, noise, *, target, tolerance, max_seconds):
    """Mirror descent with backtracking, until it reaches `target` or a step gains less than `tolerance`."""
    start = time.perf_counter()
    evaluator = SparseEvaluator(successors)
    active = evaluator.active

    def evaluate(log_probs):
        probs = np.exp(log_probs)
        factors = evaluator.factorize(probs)
        values = factors.solve(-active.ravel(), "T").reshape(active.shape)
        by_goal, by_state = (np.log(probs.mean(axis, keepdims=True) + 1e-300) for axis in (2, 1))
        prior = alpha * by_goal + (1 - alpha) * by_state
        return (probs * (log_probs - prior)).sum(0).mean() - beta * values.mean(), factors, values, prior

    log_probs = log_softmax(noise[:, None, evaluator.order] + 0 * active)
    lagrangian, factors, values, prior = evaluate(log_probs)
    rate, history = 1.0, []
    while time.perf_counter() - start < max_seconds:
        visits = factors.solve(np.ones(active.size)).reshape(active.shape)
        advantage = (values[:, evaluator.successors].transpose(1, 0, 2) - 1 - values) * active
        pull = prior + beta * visits * advantage - log_probs
        while True:
            trial = log_softmax(log_probs + rate / (rate + visits) * pull)
            new, *rest = evaluate(trial)
            if new <= lagrangian or rate < 1e-9:
                break
            rate /= 3
        gain, lagrangian, log_probs, (factors, values, prior) = lagrangian - new, new, trial, rest
        rate = min(2 * rate, 1e6)
        history.append(Progress(time.perf_counter() - start, lagrangian))
        if lagrangian <= target or gain < tolerance:
            break
    return history


def mdptoolbox_values(successors, probs, goals, epsilon):
    """Seconds in pymdptoolbox's sparse value iteration, one goal at a time, not counting its input checks."""
    from mdptoolbox import mdp, util

    util.check = lambda *_: None
    states, actions, outcomes = probs.shape
    sources = np.repeat(np.arange(states), outcomes)
    moves = [
        sparse.csr_matrix((probs[:, a].ravel(), (sources, successors[:, a].ravel()))) for a in range(actions)
    ]
    seconds, values = 0.0, []
    for goal in goals:
        going = sparse.diags((np.arange(states) != goal) * 1.0)
        rewards = -np.repeat(going.diagonal()[:, None], actions, 1)
        solver = mdp.ValueIteration([going @ move for move in moves], rewards, 1.0, epsilon, 10_000)
        start = time.perf_counter()
        solver.run()
        seconds += time.perf_counter() - start
        values.append(solver.V)
    return seconds, np.array(values)


def mdpax_values(successors, probs, epsilon):
    """Seconds of a warm mdpax solve of all goals as one problem. It may turn on x64, so run it apart."""
    import jax.numpy as jnp
    from mdpax.core.problem import Problem
    from mdpax.solvers.value_iteration import ValueIteration

    states, actions, outcomes = probs.shape

    class Navigation(Problem):
        name = "navigation"

        def _construct_state_space(self):
            return jnp.asarray(np.argwhere(np.ones((states, states))), jnp.int32)

        def _construct_action_space(self):
            return jnp.arange(actions)

        def _construct_random_event_space(self):
            return jnp.arange(outcomes)

        def state_to_index(self, state):
            return state[0] * states + state[1]

        def random_event_probability(self, state, action, random_event):
            return jnp.asarray(probs[0])[action[0], random_event[0]]

        def transition(self, state, action, random_event):
            going = state[0] != state[1]
            moved = jnp.asarray(successors)[state[1], action[0], random_event[0]]
            return jnp.stack([state[0], jnp.where(going, moved, state[1])]), -going.astype(jnp.float32)

    options = {"gamma": 1.0, "epsilon": epsilon, "verbose": 0, "convergence_test": "max_diff"}
    solver = ValueIteration(Navigation(), max_batch_size=4096, jax_double_precision=False, **options)
    solver.solve(2)
    solver.values = jnp.zeros_like(solver.values)
    start = time.perf_counter()
    values = np.asarray(solver.solve(10_000).values)
    return time.perf_counter() - start, values.reshape(states, states)


def numpy_transitions(successors, probs, episodes, seed, groups=64):
    """New and old information with standard errors, from float32 batches, averaged over the action."""
    rng, states = np.random.default_rng(seed), len(successors)
    going = 1 - np.eye(states, dtype=np.float32)
    policy = np.ascontiguousarray(probs.transpose(1, 2, 0), np.float32) * going[:, None]
    entropy = -(policy * np.log(policy + 1e-30)).sum(1)
    evaluator = SparseEvaluator(successors)
    ordered = probs.transpose(2, 0, 1)[:, evaluator.order][:, :, evaluator.order].astype(float)
    visits = evaluator.factorize(ordered).solve(np.ones(states**2)).reshape(states, states)
    pooled = (visits[evaluator.rank][:, evaluator.rank].T * going).astype(np.float32)
    pooled /= pooled.sum(1, keepdims=True)
    log_pooled, log_actions = np.log(pooled + 1e-30), np.log(np.einsum("sag,sg->sa", policy, pooled) + 1e-30)
    totals = np.zeros((3, groups, states))
    for group in range(groups):
        goal, state = rng.integers(states, size=(2, episodes // groups))
        belief = np.ones((len(goal), states), np.float32)
        while (live := goal != state).any():
            goal, state = goal[live], state[live]
            belief = belief[live] * going[state]
            belief /= belief.sum(1, keepdims=True)
            predicted = np.matmul(policy[state], belief[..., None])[..., 0]
            logs = np.log(predicted + 1e-30)
            new = -(predicted * logs).sum(1) - np.einsum("ng,ng->n", belief, entropy[state])
            old = np.einsum("ng,ng->n", belief, np.log(belief + 1e-30) - log_pooled[state])
            old -= (predicted * (logs - log_actions[state])).sum(1)
            totals[:, group] += [np.bincount(state, weights, states) for weights in (None, new, old)]
            action = (policy[state, :-1, goal].cumsum(1) < rng.random((len(goal), 1))).sum(1)
            belief *= policy[state, action]
            state = successors[state, action]
    means = totals[1:].sum(1) / totals[0].sum(0)
    spread = ((totals[1:] - means[:, None] * totals[0]) ** 2).sum(1) * groups / (groups - 1)
    return means, np.sqrt(spread) / totals[0].sum(0)


def blahut_arimoto(state_probs, action_values, betas, tolerance):
    """The plain iteration for each beta, warm-started, to a duality gap; gives the utilities."""
    marginal, utilities = np.ones(action_values.shape[1]), []
    for beta in betas:
        kernel = np.exp(beta * (action_values - action_values.max(1, keepdims=True)))
        marginal = marginal + 1e-3
        marginal /= marginal.sum()
        while (growth := (state_probs / (kernel @ marginal)) @ kernel).max() > 1 + tolerance:
            marginal *= growth
        utilities.append((state_probs / (kernel @ marginal)) @ (kernel * action_values) @ marginal)
    return np.array(utilities)
