"""Awkward feature tables, and a check of a projection that shares no code with the solver."""

import numpy as np

KINDS = [
    "plain",
    "binary",
    "outlier",
    "outliers",
    "offset",
    "close",
    "duplicate",
    "sum",
    "constant",
    "two scales",
]


def awkward_features(rng, rows, size, dtype, kinds=KINDS):
    """A table, and the matrix that turns moderate numbers into multipliers that tilt it moderately."""
    features, basis = rng.normal(size=(rows, size)), np.eye(size)
    far = np.zeros(rows, bool)
    for k in range(size):
        other = rng.integers(max(k, 1))
        match rng.choice(kinds):
            case "binary":
                features[:, k] = features[:, k] > 0.5
            case "outlier" | "outliers" as kind:
                chosen = rng.choice(rows // 4, 1 if kind == "outlier" else min(3, rows // 4), replace=False)
                features[chosen, k] = rng.choice([-1, 1]) * 10 ** rng.uniform(3, 10, len(chosen))
                far[chosen] = True
            case "offset":
                features[:, k] += rng.choice([-1, 1]) * 10 ** rng.uniform(1, 3 if dtype is np.float32 else 8)
            case "close" if k and np.abs(features[rows // 4 :, other]).max() < 5:
                gap = 10 ** -rng.uniform(2, 4 if dtype is np.float32 else 9)
                size_of = np.maximum(np.abs(features[:, other]), 1) ** rng.choice([0, 1])
                features[:, k] = features[:, other] + gap * size_of * features[:, k]
                basis[:, k] = (np.eye(size)[k] - np.eye(size)[other]) / gap
            case "duplicate" if k:
                features[:, k], basis[:, k] = features[:, other], 0
            case "sum" if k > 1 and np.abs(features[:, :2]).max() < 5:
                features[:, k], basis[:, k] = features[:, 0] + features[:, 1], 0
            case "constant":
                features[:, k] = rng.choice([0, 0.1, 7])
            case "two scales":
                far[: rows // 4] = True
                features[:, k] = rng.uniform(0.1, 3, rows)
                features[: rows // 4, k] *= 10 ** rng.uniform(4, 10 if dtype is np.float32 else 20)
    units = 10 ** rng.uniform(-10, 10, size) if rng.random() < 0.5 else np.ones(size)
    return (features * units).astype(dtype), basis / units[:, None], far, units


def bounds_around(rng, centre, units, dtype):
    below, above = rng.choice([0, 0, 0, 0.2, np.inf], (2, len(centre))) * units
    return (centre - below).astype(dtype), (centre + above).astype(dtype)


def awkward_problem(rng, features, basis, far, units, log_q):
    """Bounds around a member of the state, which is a tilt of the prior, a mixture, or on a face."""
    mode = rng.choice(["tilt", "mixture", "face", "with outliers"])
    kept = (log_q > -np.inf) & (~far | (mode == "with outliers"))
    if mode == "face":
        kept[: np.flatnonzero(kept)[-1]] &= rng.random(np.flatnonzero(kept)[-1]) < 0.15
    exact = features.astype(np.longdouble)
    tilted = log_q + exact @ (basis @ rng.normal(size=len(basis)))
    logits = tilted if mode == "tilt" else np.log(rng.exponential(size=len(log_q)))
    log_member = log_normalized(np.where(kept, logits, -np.inf))
    return *bounds_around(rng, np.exp(log_member) @ exact, units, log_q.dtype), log_member


def log_normalized(logits):
    shifted = np.asarray(logits, np.longdouble) - np.max(logits)
    return shifted - np.log(np.exp(shifted).sum())


def divergence(log_p, log_q):
    kept = np.exp(log_p) > 0
    return float(np.exp(log_p[kept]) @ (log_p[kept] - log_q[kept]))


def faults(log_q, features, lower, upper, log_member, log_p, distance, dtype):
    """What is wrong with `p` as the projection of `q` on a state that holds `member`."""
    log_q, log_p, features = log_normalized(log_q), log_normalized(log_p), features.astype(np.longdouble)
    precision, eps = (1e-3, 1e-7) if dtype is np.float32 else (1e-6, 2e-16)
    p = np.exp(log_p)
    mean = p @ features
    allowed = precision * p @ np.abs(features - mean) + 16 * eps * np.abs(mean)
    allowed += 16 * eps * np.where(features != 0, np.abs(features), np.abs(features).max(0)).min(0)
    found = []
    if np.any((mean < lower - allowed) | (mean > upper + allowed)):
        found.append("misses the bounds")
    if abs(divergence(log_p, log_q) - distance) > precision * (distance + 0.01):
        found.append("the distance is not its KL")
    # The Pythagorean inequality holds for every member of the state only at the projection.
    through, direct = divergence(log_member, log_p) + distance, divergence(log_member, log_q)
    if through > direct + 20 * precision * (direct + 0.1):
        found.append("a member of the state is nearer")
    return found
