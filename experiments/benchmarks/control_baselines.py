"""SciPy baselines for the searches over policies. Each uses its problem's closed form and exact gradients."""

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit, log_softmax, logit, ndtr, rel_entr

ROOT_TAU = np.sqrt(2 * np.pi)


def binary_kl(q, p):
    return rel_entr(q, p) + rel_entr(1 - q, 1 - p)


def slsqp(objective, start, constraint, slope, **options):
    bound = {"type": "ineq", "fun": constraint, "jac": slope}
    settings = {"ftol": 1e-8, "maxiter": 2000}
    return minimize(
        objective, start, jac=True, method="SLSQP", constraints=bound, options=settings, **options
    )


def nearest_walk(margin, horizon=30):
    """The least KL a step from N(0, 1) at which [1, 3] is likelier than [-3, -1] by the margin."""
    ends, signs = np.array([-3.0, -1, 1, 3]), np.array([1, -1, -1, 1])

    def standard(x):
        return (ends - horizon * x[0]) / (np.sqrt(horizon) * np.exp(x[1]))

    def slope(x):
        z = standard(x)
        density = signs * np.exp(-(z**2) / 2) / ROOT_TAU
        return -np.array([density.sum() * np.sqrt(horizon) * np.exp(-x[1]), density @ z])

    def cost(x):
        return (np.expm1(2 * x[1]) + x[0] ** 2) / 2 - x[1], np.array([x[0], np.expm1(2 * x[1])])

    # Without these bounds SLSQP leaps to where the margin has no gradient.
    bounds = [(0, 0.5), (-4, 1)]
    return slsqp(cost, [0, 0], lambda x: signs @ ndtr(standard(x)) - margin, slope, bounds=bounds).fun


class Table:
    """A softmax policy in a deterministic maze: its probability of arriving, and its KL from uniform."""

    def __init__(self, successors, start, goal, horizon):
        self.ahead, self.start, self.horizon = (
            np.where(successors == goal, len(successors), successors),
            start,
            horizon,
        )
        self.arrives, self.last = 1.0 * (successors == goal), None

    def __call__(self, x):
        if self.last is None or not np.array_equal(x, self.last[0]):
            self.last = x.copy(), self.evaluate(x)
        return self.last[1]

    def evaluate(self, x):
        log_probs = log_softmax(x.reshape(self.ahead.shape), axis=1)
        probs, size = np.exp(log_probs), len(self.ahead)
        visits = np.zeros((self.horizon, size))
        visits[0, self.start] = 1
        for t in range(1, self.horizon):
            visits[t] = np.bincount(self.ahead.ravel(), (visits[t - 1, :, None] * probs).ravel(), size + 1)[
                :-1
            ]
        rewards = np.stack([self.arrives, log_probs + np.log(probs.shape[1])])
        values, total = np.zeros((2, size + 1)), np.zeros_like(rewards)
        for t in reversed(range(self.horizon)):
            worth = rewards + values[:, self.ahead]
            values[:, :-1] = np.einsum("ksa,sa->ks", worth, probs)
            total += visits[t, :, None] * worth
        gradients = probs * (total - np.einsum("ksa,sa->ks", total, probs)[..., None])
        return values[:, self.start], gradients.reshape(2, -1)


def best_table_slsqp(table, delta):
    """On the logarithm of the probability, whose own gradient is too small at the start."""

    def loss(x):
        values, gradients = table(x)
        return -np.log(values[0]), -gradients[0] / values[0]

    found = slsqp(
        loss, np.zeros(table.ahead.size), lambda x: delta - table(x)[0][1], lambda x: -table(x)[1][1]
    )
    return table(found.x)[0]


def best_table_lbfgs(table, delta):
    """L-BFGS on the Lagrangian, warm started, inside a search for the multiplier."""
    x = np.zeros(table.ahead.size)

    def excess(log_price):
        def loss(x):
            (arrival, cost), gradients = table(x)
            price = np.exp(log_price)
            return price * cost - np.log(arrival), price * gradients[1] - gradients[0] / arrival

        x[:] = minimize(loss, x, jac=True, method="L-BFGS-B", options={"ftol": 1e-9, "gtol": 1e-6}).x
        return table(x)[0][1] - delta

    brentq(excess, -np.log(delta) + 1, -np.log(delta) - 2, xtol=1e-4)
    return table(x)[0]


def split_coin(start, target, delta):
    """The centres of Algorithm 1's states for one choice."""
    centres = [start]
    while binary_kl(target, old := centres[-1]) > delta:
        found = slsqp(
            lambda x: (binary_kl(target, expit(x[0])), expit(x) - target),
            [logit(old)],
            lambda x, old=old: delta - binary_kl(expit(x[0]), old),
            lambda x, old=old: expit(x) * expit(-x) * (logit(old) - x),
        )
        centres.append(expit(found.x[0]))
    return np.array(centres[1:])


def coin_waypoints(start, target, count):
    """The least largest step, as the least bound on every step."""

    def chain(x):
        return np.array([start, *x[1:], target])

    def slope(x):
        p = chain(x)
        by_new, by_old = np.diff(logit(p)), (p[:-1] - p[1:]) / (p[:-1] * (1 - p[:-1]))
        by_point = np.eye(count + 1, count) * by_new[:, None] + np.eye(count + 1, count, -1) * by_old[:, None]
        return np.c_[np.ones(count + 1), -by_point]

    first, bounds = [1, *np.linspace(start, target, count + 2)[1:-1]], [(0, None)] + [(start, target)] * count
    room = lambda x: x[0] - binary_kl(chain(x)[1:], chain(x)[:-1])  # noqa: E731
    return slsqp(lambda x: (x[0], np.eye(count + 1)[0]), first, room, slope, bounds=bounds).fun


def demanding_goal(budget):
    """The highest centre × probability for a region of radius 0.2 under N(0, 1), within a telic distance."""

    def mass(x):
        return ndtr(0.2 - x[0]) - ndtr(-0.2 - x[0])

    def slope(x):
        p, q = mass(x), x[1]
        by_centre = (np.exp(-((x[0] + 0.2) ** 2) / 2) - np.exp(-((x[0] - 0.2) ** 2) / 2)) / ROOT_TAU
        return -np.array([(p - q) / (p * (1 - p)) * by_centre, logit(q) - logit(p)])

    room, bounds = lambda x: budget - binary_kl(x[1], mass(x)), [(0, 10), (1e-9, 1 - 1e-9)]
    return -slsqp(lambda x: (-x[0] * x[1], -x[::-1]), [1, 0.12], room, slope, bounds=bounds).fun
