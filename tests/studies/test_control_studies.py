import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import ndtr, rel_entr

import telicjax as tx
from telicjax.studies.runtime.runner import run_study


@pytest.fixture
def run(tmp_path):
    def run(name, **settings):
        with jax.enable_x64(False):
            results = run_study(name, settings, out=tmp_path / name, quiet=True)
        assert list((tmp_path / name).glob("figures/*.png")) and list((tmp_path / name).glob("tables/*.csv"))
        for table in map(pd.read_csv, (tmp_path / name).glob("tables/*.csv")):
            assert "status" not in table or set(table.status) == {"converged"}
        return results

    return run


def binary_kl(q, p):
    return rel_entr(q, p) + rel_entr(1 - q, 1 - p)


def test_routes(run):
    results = run("routes")
    assert [sorted(np.unique(row, return_counts=True)[1]) for row in results.state] == [[6], [2, 4]]
    np.testing.assert_allclose(results.distance, [0, binary_kl(0.9, 4 / 6)], atol=1e-6)


def test_bandit(run):
    results = run("bandit", wins=[2, 7, 10], iterations=80)
    assert float(results.left.sel(wins=10, iteration=1)) == pytest.approx(0.8 / 1.1, abs=1e-5)
    np.testing.assert_allclose(results.left[:, -1], [0, 0.8, 1], atol=1e-4)


@pytest.mark.long
def test_navigation_agrees_with_a_grid_of_policies(run):
    printed = {"name": "printed", "horizon": 30, "radius": 1.0, "delta_bits": 1.0, "middle": [1.37, 1.15]}
    results = run("navigation", margins=2, settings=[printed]).isel(setting=0)
    assert (results.status == 0).all()
    mean, scale = np.meshgrid(np.linspace(-0.5, 1.5, 800), np.linspace(0.6, 1.3, 300))
    for stage in results.stage.values[2:]:
        one = results.sel(stage=stage, margin=0.1)
        ends = (one.centres.values[:, None, None] - 30 * mean) / (30**0.5 * scale)
        probs = ndtr(ends + 1 / (30**0.5 * scale)) - ndtr(ends - 1 / (30**0.5 * scale))
        centre, spread = one.default.values
        cost = tx.bits(np.log(spread / scale) + (scale**2 + (mean - centre) ** 2) / (2 * spread**2) - 0.5)
        best = [cost[probs[i] - np.delete(probs, i, 0).max(0) >= 0.1].min() for i in range(3)]
        np.testing.assert_allclose(one.bits, best, atol=3e-3)


@pytest.mark.long
def test_curriculum(run, tmp_path):
    (tmp_path / "map.txt").write_text("S...G\n")
    results = run("curriculum", map=str(tmp_path / "map.txt"), horizon=6)
    assert results.reason == "reached" and results.inserted == results.sizes["step"] - 2 > 0
    assert results.arrival[-1] >= 0.8 and results.step_bits.max() <= 0.2
    # No step can change the event's probability by more than its divergence allows.
    arrival = results.arrival.values
    assert np.all(tx.bits(binary_kl(arrival[1:], arrival[:-1])) <= results.step_bits.values[1:] + 1e-5)


@pytest.mark.long
def test_goal_learning(run):
    results = run("goal-learning", budgets_bits=[0.1, 2.0])
    assert (results.status == 0).all() and (results.cost_bits <= results.budget_bits).all()
    np.testing.assert_allclose(results.demand, results.grid_demand, rtol=5e-3)


@pytest.mark.long
def test_waypoints_come_within_half_a_percent_of_the_exact_optimum(run):
    def overshoot(delta, count):
        p = 0.1
        for _ in range(count + 1):
            p = 1 if binary_kl(1, p) <= delta else brentq(lambda q, p=p: binary_kl(q, p) - delta, p, 1)
        return p - 0.9

    results = run("waypoints", deltas=[0.1, 0.3])
    assert results["count"].values.tolist() == [4, 2] and (results.status == 0).all()
    exact = [brentq(overshoot, 0.01, 1, (count,)) for count in (4, 2)]
    np.testing.assert_allclose(results.divergence.sel(placement="waypoints").max("step"), exact, rtol=5e-3)
    chains = results.probability.values
    np.testing.assert_allclose(
        binary_kl(chains[..., 1:], chains[..., :-1]), results.divergence[..., 1:], atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("routes", {"cafe": [3, 0]}, "cafe"),
        ("routes", {"blocks": [30, 30]}, "blocks"),
        ("bandit", {"wins": [11]}, "wins"),
        ("curriculum", {"horizon": 10**6}, "limit"),
        ("waypoints", {"start": 0.95}, "start"),
    ],
)
def test_bad_settings_are_named(run, name, settings, named):
    with pytest.raises(ValueError, match=named):
        run(name, **settings)
