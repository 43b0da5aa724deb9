"""Dense NumPy versions of the definitions, and the small tasks that the tests share."""

import functools
from pathlib import Path

import jax
import numpy as np
import scipy.special

import telicjax as tx

UNEVEN_ROOMS = Path(__file__).parents[1] / "data" / "uneven-six-rooms.txt"


def navigation(*rooms):
    world = tx.GridWorld.rooms(*rooms) if rooms else tx.GridWorld.from_file(UNEVEN_ROOMS)
    return tx.TaskFamily.navigation(world.environment)


def random_arrays(seed):
    """Transitions, rewards and weights for 3 goals, 5 states and 3 actions."""
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.full(15, 5.0)).reshape(3, 5)
    return rng.dirichlet(np.full(5, 0.5), (5, 3)), rng.normal(size=(3, 5, 3)), weights


def family(transitions, rewards, weights, discount=0.8, **options):
    environment = tx.Environment.from_dense(transitions, np.full(5, 0.2), legal=options.pop("legal", None))
    return tx.TaskFamily(environment, rewards, weights=weights, discount=discount, **options)


def dense_transitions(tasks):
    environment = jax.tree.map(np.asarray, tasks.environment)
    going = environment.probs / environment.probs.sum(2, keepdims=True, dtype=float)
    going = going * ~environment.done * float(tasks.discount)
    return np.einsum("sam,samt->sat", going, np.eye(environment.n_states)[environment.successors])


def dense_values(probs, tasks):
    probs = np.asarray(probs, float) * np.asarray(tasks.solvable & ~tasks.terminal)[..., None]
    chains = np.einsum("gsa,sat->gst", probs, dense_transitions(tasks))
    rewards = (probs * np.asarray(tasks.rewards)).sum(-1, keepdims=True)
    return np.linalg.solve(np.eye(chains.shape[1]) - chains, rewards)[..., 0]


def entropy(joint, *axes):
    marginal = joint.sum(axes)
    return -np.sum(marginal * np.log(np.where(marginal > 0, marginal, 1)))


def dense_visits(probs, tasks):
    active = np.asarray(tasks.solvable & ~tasks.terminal)
    chains = np.einsum("gsa,sat->gts", np.asarray(probs, float) * active[..., None], dense_transitions(tasks))
    starts = np.asarray(tasks.weights, float)[..., None]
    return np.maximum(np.linalg.solve(np.eye(chains.shape[1]) - chains, starts)[..., 0], 0) * active


def dense_information(probs, tasks, weighting="fixed"):
    """`I(S;A|G)` and `I(G;A|S)`."""
    weights = np.asarray(tasks.weights) if weighting == "fixed" else dense_visits(probs, tasks)
    h = functools.partial(entropy, weights[..., None] * np.asarray(probs, float))
    noise = h() - h(2)
    return h(1) - h(1, 2) - noise, h(0) - h(0, 2) - noise


def dense_lagrangian(probs, tasks, beta, alpha, weighting="fixed"):
    state, goal = dense_information(probs, tasks, weighting)
    utility = np.sum(np.asarray(tasks.weights) * dense_values(probs, tasks))
    return alpha * state + (1 - alpha) * goal - beta * utility


def alternated(probs, tasks, beta, alpha):
    """The Lagrangian under visits, and that of the soft Bellman policy for this policy's marginals."""
    probs, moves = np.asarray(probs, float), dense_transitions(tasks)
    probs, active = probs / probs.sum(2, keepdims=True), np.asarray(tasks.solvable & ~tasks.terminal)
    joint = dense_visits(probs, tasks)[..., None] * probs + 1e-200
    by_state, by_goal = (joint.sum(axis, keepdims=True) for axis in (0, 1))
    by_state, by_goal = (np.log(x / x.sum(2, keepdims=True)) for x in (by_state, by_goal))
    gains = beta * np.asarray(tasks.rewards, float) + alpha * by_goal + (1 - alpha) * by_state
    better = probs
    for _ in range(6):
        going = better * active[..., None]
        gain = np.sum(going * gains + scipy.special.entr(going), 2, keepdims=True)
        values = np.linalg.solve(np.eye(len(moves)) - np.einsum("gsa,sat->gst", going, moves), gain)[..., 0]
        logits = gains + np.einsum("sat,gt->gsa", moves, values)
        better = scipy.special.softmax(np.where(tasks.allowed, logits, -np.inf), 2)
    return [dense_lagrangian(policy, tasks, beta, alpha, "visits") for policy in (probs, better)]


def listed_transitions(probs, tasks, depth):
    """New and old information, by listing every history of up to `depth` decisions."""
    probs, moves = np.asarray(probs, float), dense_transitions(tasks)
    going, weights = ~np.asarray(tasks.terminal), np.asarray(tasks.weights)
    states = range(len(moves))
    layer, joints = [weights[None, :, s] for s in states], [[] for _ in states]
    for _ in range(depth):
        acted = [(layer[s] * going[:, s])[..., None] * probs[:, s] for s in states]
        for s in states:
            joints[s].append(acted[s])
        layer = [
            np.concatenate([acted[s][..., a] * moves[s, a, to] for s, a in np.ndindex(moves.shape[:2])])
            for to in states
        ]
        layer = [histories[histories.sum(1) > 0] for histories in layer]
    new, old = [], []
    for joint in map(np.concatenate, joints):
        h = functools.partial(entropy, joint / joint.sum())
        new.append(h(2) - h(1, 2) - h() + h(1))
        old.append(h(0) - h(0, 1) - h() + h(1))
    return np.array(new), np.array(old)
