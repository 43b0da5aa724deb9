"""The design, the density and the coordinates, none of which needs a chain."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_softmax

import telicjax as tx
from telicjax.behavior.population import fitting
from telicjax.behavior.population.conditions import recode, with_values
from telicjax.behavior.population.coordinates import Position, whitened, with_stand_ins
from telicjax.behavior.population.design import make_design
from telicjax.behavior.population.priors import complete_priors
from telicjax.behavior.population.quantities import quantities

NAMES = tuple(tx.QLearner().bounds)
PEOPLE = [*"uvwxyz"]


def episodes_of(condition=None, subject=PEOPLE * 2):
    random = np.random.default_rng(0)
    states, actions, rewards = random.integers(2, size=(3, len(subject), 7))
    mask = random.random(states.shape) < 0.9
    return tx.Episodes(states, actions, rewards=rewards, mask=mask, subject=subject, condition=condition)


def target_of(monkeypatch, model, episodes, **options):
    """The posterior that `fit_population` would sample."""

    def stop(target, *_):
        raise StopIteration(target)

    monkeypatch.setattr(fitting, "Chains", stop)
    with pytest.raises(StopIteration) as stopped:
        tx.fit_population(model, episodes, key=jax.random.key(0), **options)
    return stopped.value.value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [*"aaaaab"]}, "group = 'b' has only one subject, 'z'"),
        ({"groups": {"site": [1] * 6}}, "every subject has 1 for 'site'"),
        ({"groups": [*"aaabb", None]}, "is missing for subject 'z'"),
        ({"groups": [*"aabb"]}, "each of the 6 subjects, not 4"),
        ({"covariates": {"age": [30] * 6}}, "'age' is constant, 30"),
        (
            {"covariates": {"age": [1, np.nan, 3, np.nan, 5, 6]}},
            "'age' is missing for subject 'v' and 1 more",
        ),
        ({"covariates": {"age": dict(zip("uvwxy", range(5), strict=True))}}, "missing for subject 'z'"),
        ({"covariates": {"age": [1, 2, "old", 4, 5, 6]}}, "subject 'w' has 'old'"),
        ({"groups": [*"aaabbb"], "covariates": {"dose": [0, 0, 0, 5, 5, 5]}}, "'dose' follows from 'group'"),
        ({"groups": {"age": [*"aaabbb"]}, "covariates": {"age": range(6)}}, "'age' names two"),
        ({"effects": {"age": NAMES}}, "names 'age', but there are no predictors"),
        (
            {"groups": [*"aaabbb"], "effects": {"group": "rate"}},
            "names 'rate', but the fitted parameters are",
        ),
        ({"priors": {"rate": tx.Prior()}}, "priors names 'rate'"),
        ({"priors": tx.Prior(median=2)}, "median of learning_rate must lie strictly between"),
        ({"priors": {"learning_rate": 0.2}}, "must be a Prior"),
        ({"fixed": NAMES}, "nothing to fit"),
        ({"draws": 100, "max_draws": 50}, "max_draws must be a whole number of at least 100"),
        ({"draws": 10**9}, "GB"),
        ({"target_accept": 1}, "target_accept"),
    ],
)
def test_a_design_that_cannot_be_fitted_is_refused_with_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        tx.fit_population(tx.QLearner(), episodes_of(), key=jax.random.key(0), **options)


def test_other_refusals():
    def fit(episodes, key):
        return tx.fit_population(tx.QLearner(), episodes, key=key)

    with pytest.raises(ValueError, match="two or more subjects"):
        fit(episodes_of(subject=["u"] * 12), jax.random.key(0))
    with pytest.raises(ValueError, match="only one subject has trials in condition 'rare'"):
        fit(episodes_of(["rare"] + ["usual"] * 11), jax.random.key(0))
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda key: fit(episodes_of(), key))(jax.random.key(0))
    with pytest.raises(ValueError, match="spread must be a positive number"):
        tx.Prior(spread=0)


def test_columns_go_by_label_where_they_have_one():
    ages = pd.Series([6, 5, 4, 3, 2, 1.0], PEOPLE[::-1])
    for given in (ages.to_frame("age"), {"age": ages.to_dict()}, {"age": ages[::-1].reset_index(drop=True)}):
        assert make_design(episodes_of(), NAMES, None, given, None).predictors[0].values.tolist() == [
            1,
            2,
            3,
            4,
            5,
            6,
        ]


def test_conditions_that_nobody_shares_are_groups():
    design = make_design(episodes_of([*"aaabbb"] * 2), NAMES, None, None, None)
    assert not design.conditions and [c[:2] for c in design.contrasts(NAMES[0])] == [("condition", "b - a")]


@pytest.mark.parametrize("alternating", [False, True])
def test_each_trial_is_scored_with_its_conditions_parameters(monkeypatch, alternating):
    random = np.random.default_rng(1)
    condition = random.integers(3, size=(11, 7)) if alternating else np.arange(11) // 4
    episodes, betas = episodes_of(condition, (PEOPLE * 2)[:11]), random.uniform(1, 5, 6)
    target = target_of(monkeypatch, tx.QLearner(0.5, betas), episodes, fixed="inverse_temperature")
    coefficients, expected = random.normal(size=(3, 6)), np.zeros(episodes.states.shape)
    rates, host = expit(target.likelihood.within @ coefficients).T, jax.tree.map(np.asarray, episodes)
    for e, s in enumerate(host.subject):
        values = np.full((2, 2), 0.5)
        for t in np.flatnonzero(host.mask[e]):
            state, action, rate = (
                host.states[e, t],
                host.actions[e, t],
                rates[s, condition[e, t] if alternating else condition[e]],
            )
            expected[e, t] = log_softmax(betas[s] * values[state])[action]
            values[state, action] += rate * (host.rewards[e, t] - values[state, action])
    scores = jax.jit(jax.vmap(lambda own, who: target.likelihood(own, who), (1, 0)))(
        coefficients, target.subjects
    )
    np.testing.assert_allclose(scores, np.bincount(host.subject, expected.sum(1)), rtol=1e-10)

    recoded = recode(episodes, (2, 2), jnp.tile(jnp.array([[0.0, 1.0]]), (6, 1)), np.arange(3))
    learner = with_values(tx.QLearner(0.5, betas), {"learning_rate": rates}, 3, alternating)
    np.testing.assert_allclose(
        tx.choice_log_probs(learner, recoded.episodes, **recoded.options), expected, atol=1e-10
    )


def test_effects_are_differences_between_subjects_and_have_the_stated_prior(monkeypatch):
    episodes, ages = episodes_of(np.arange(12) // 6), np.array([20, 30, 25, 25, 25, 25])
    options = {"groups": [*"aabbcc"], "covariates": {"age": ages}, "effects": {"age": NAMES[0]}}
    prior = tx.Prior(scale=0.7, spread=0.4, effect=0.3, condition_spread=0.2)
    hierarchy = target_of(monkeypatch, tx.QLearner(), episodes, priors=prior, **options).hierarchy
    design = make_design(episodes, NAMES, *options.values())
    points = np.random.default_rng(0).normal(size=(1, 4000, hierarchy.size))
    found = quantities(design, hierarchy, tx.QLearner().bounds, Position(points, np.zeros((1, 4000, 4, 6))))
    rates, labels = found[NAMES[0], "by_condition"].draws, [c.label for c in design.contrasts(NAMES[0])]
    logits, effects = np.log(rates / (1 - rates)), found[NAMES[0], "logit_effect"].draws
    expected = {
        "c - b": (logits[..., 4, :] - logits[..., 2, :]).mean(-1),
        "per SD of 3.16": (logits[..., 1, :] - logits[..., 0, :]).mean(-1) / 10 * ages.std(ddof=1),
        "1 - 0": (logits[..., 1] - logits[..., 0]).mean(-1),
        "(c - b) × (1 - 0)": np.diff(logits[..., 4, :] - logits[..., 2, :])[..., 0],
    }
    for label, draws in expected.items():
        np.testing.assert_allclose(effects[..., labels.index(label)], draws, atol=1e-9)
    np.testing.assert_allclose(effects.std((0, 1)), 0.3, rtol=0.05)
    assert "age" not in [c.predictor for c in design.contrasts(NAMES[1])]
    assert np.median(found[NAMES[1], "typical"].draws) == pytest.approx(3, rel=0.05)


def test_a_default_on_a_bound_moves_inside():
    class Still(tx.QLearner):
        learning_rate: float = tx.parameter(0.0, 0.0, 1.0)

    assert complete_priors(Still(0.9), NAMES, None)["learning_rate"].median == 0.02


def test_any_coordinates_keep_the_prior_and_can_be_undone(monkeypatch):
    hierarchy = target_of(monkeypatch, tx.KalmanLearner(), episodes_of(), fixed="bonus").hierarchy
    random, size = np.random.default_rng(0), hierarchy.size + 18
    seen = Position(random.normal(size=(30, hierarchy.size)), random.normal(size=(30, 3, 6)))
    slopes = random.normal(size=(30, 3, 6)) - 9 * np.cumsum(seen.coefficients(hierarchy), 1)
    coordinates = whitened(with_stand_ins(hierarchy, seen, slopes), *random.normal(size=(2, 30, size)))

    @jax.jit
    def check(point):
        _, log_prior, position = coordinates(hierarchy, point)
        jacobian = jax.jacfwd(lambda x: jnp.concatenate([y.ravel() for y in coordinates(hierarchy, x)[2]]))(
            point
        )
        plain = hierarchy(position.population)[2] - jnp.sum(position.deviations**2) / 2
        return coordinates.locate(hierarchy, position), log_prior - plain, jacobian

    points = random.normal(size=(4, size))
    back, gaps, jacobians = map(np.array, zip(*map(check, points), strict=True))
    np.testing.assert_allclose(back, points, atol=1e-8)
    assert np.ptp(gaps) > 0.1 and np.ptp(gaps - np.linalg.slogdet(jacobians)[1]) < 1e-8
