"""Check `fit_population` on simulated Q-learners with 60 trials each.

python -m experiments.population_calibration coverage [STUDIES]: how often 90% intervals hold the truth, when
it is drawn from the default priors, for 20 subjects in two groups with a covariate and two conditions.
python -m experiments.population_calibration error [STUDIES]: the error in 40 subjects' parameters, beside
that of `fit_model`, with all defaults.
"""

import collections
import sys

import jax
import numpy as np
from scipy.special import expit, logit

import telicjax as tx

BOUNDS, MEDIANS = tx.QLearner().bounds, {"learning_rate": 0.3, "inverse_temperature": 3.0}


def covered(seed, count=20):
    """One study. The truth is drawn here from the priors as the manual states them."""
    random, side = np.random.default_rng(seed), np.resize([-0.5, 0.5], count)
    age = random.normal(size=count)
    age, truths, values = (age - age.mean()) / age.std(ddof=1), {}, {}
    for name, (_, high) in BOUNDS.items():
        typical, effects = random.normal(logit(MEDIANS[name] / high), 1.5), random.normal(size=5)
        spreads = np.abs(random.normal(size=2))
        own = typical + effects[0] * side + effects[1] * age + spreads[0] * random.normal(size=count)
        change = effects[2] + effects[3] * side + effects[4] * age + spreads[1] * random.normal(size=count)
        values[name] = high * expit(own[:, None] + change[:, None] * np.array([-0.5, 0.5]))
        truths[name] = {"typical": high * expit(typical), "logit_effect": effects, "spread": spreads[0]}
        truths[name] |= {"condition_spread": spreads[1], "by_condition": values[name]}
    simulating, fitting = jax.random.split(jax.random.key(seed))
    learners = tx.QLearner(**{name: own.ravel() for name, own in values.items()})
    played = tx.simulate_choices(learners, [0.7, 0.3], 30, key=simulating)
    subject, condition = np.divmod(np.arange(2 * count), 2)
    episodes = tx.Episodes(None, played.actions, rewards=played.rewards, subject=subject, condition=condition)
    # Short chains, since the ends of a 90% interval need far fewer draws than convergence does.
    options = {"groups": side, "covariates": {"age": age}, "chains": 2, "draws": 200, "max_draws": 200}
    found = tx.fit_population(tx.QLearner(), episodes, key=fitting, **options).posterior["posterior"]
    hits = collections.defaultdict(list)
    for name, own in truths.items():
        for kind, truth in own.items():
            lower, upper = np.quantile(found[f"{name}_{kind}"].values, [0.05, 0.95], axis=(0, 1))
            hits[kind].append(np.mean((lower <= truth) & (truth <= upper)))
    return {kind: np.mean(own) for kind, own in hits.items()}


def coverage(studies=100):
    shares = [covered(seed) for seed in range(studies)]
    for kind in shares[0]:
        own = [study[kind] for study in shares]
        print(f"{kind}: {np.mean(own):.1%} ± {np.std(own, ddof=1) / np.sqrt(studies):.1%}")


def error(studies=10, count=40):
    squares, converged, inside = collections.defaultdict(list), 0, []
    for seed in range(studies):
        random, (simulating, fitting) = np.random.default_rng(seed), jax.random.split(jax.random.key(seed))
        truth = tx.QLearner(
            expit(random.normal(-0.5, 0.8, count)), 50 * expit(random.normal(-2.2, 0.5, count))
        )
        episodes = tx.simulate_choices(truth, [0.7, 0.3], 60, key=simulating)
        fits = {
            fit.__name__: fit(tx.QLearner(), episodes, key=fitting)
            for fit in (tx.fit_model, tx.fit_population)
        }
        converged += bool(fits["fit_population"].converged)
        true = np.concatenate([getattr(truth, name) for name in BOUNDS])
        table = fits["fit_population"].subjects(0.9)
        inside.append(np.mean((table["lower"] <= true) & (true <= table["upper"])))
        for method, fit in fits.items():
            for name in BOUNDS:
                squares[name, method].append((fit.parameters[name] - getattr(truth, name)) ** 2)
    print(f"{converged} of {studies} converged; 90% intervals hold {np.mean(inside):.1%} of the values")
    for (name, method), own in sorted(squares.items()):
        print(
            f"{name}, {method}: rms error {np.sqrt(np.mean(own)):.3f}, median {np.sqrt(np.median(own)):.3f}"
        )


if __name__ == "__main__":
    job = {"coverage": coverage, "error": error}.get("".join(sys.argv[1:2]))
    sys.exit(job(*map(int, sys.argv[2:3])) if job else __doc__)
