import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit, rel_entr

import telicjax as tx
from telicjax.studies.cohorts.trade_off import single_choices


@pytest.fixture(autouse=True)
def single_precision():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    who, trial = np.divmod(np.arange(7 * 36), 36)
    columns = {"who": who, "arm": np.array(list("aaabbbc"))[who], "trial": trial, "cue": trial % 2}
    columns["phase"] = np.array(["pre", "mid", "post"])[trial // 12]
    state, action = random.integers(0, 2, (2, len(who)))
    return pd.DataFrame(columns | {"state": state, "action": action, "reward": 1 * (state == action)})


def read(frame):
    roles = {name: name for name in ("state", "action", "reward", "trial")}
    return tx.TrialTable(frame, subject="who", condition="cue", **roles)


def test_means_and_differences_match_a_pivot_table(frame):
    table = read(frame)
    found = tx.Cohort(table, group="arm", period="phase").average(reward=table.episodes.rewards)
    cells = frame.pivot_table("reward", "who", ["cue", "phase"])
    assert found.labels("period") == ["pre", "mid", "post"]
    change = (cells[1, "post"] - cells[1, "pre"] - cells[0, "post"] + cells[0, "pre"]).to_numpy()
    interaction = found.interval("reward", group="b minus a", condition="1 minus 0", period="post minus pre")
    assert_allclose(interaction, tx.mean_interval(change[3:6], change[:3]))
    slopes = np.polyfit(range(3), cells[0][["pre", "mid", "post"]].T, 1)[0]
    assert_allclose(found.interval("reward", group="a", condition=0, period="slope").mean, slopes[:3].mean())
    assert_allclose(found.subjects()["reward"].mean(), frame["reward"].mean())
    assert found.notes == [
        "Group 'c' has only one subject, '6', so neither it nor a difference from it has an interval."
    ]
    differences = found.differences()
    assert differences["lower"].isna().equals(differences["group"].str.startswith("c"))
    assert "no interval" in repr(found)


def test_periods_are_joined_and_missing_cells_are_not_paired(frame):
    table = read(frame.loc[(frame["who"] > 0) | (frame["trial"] < 18)])
    found = tx.Cohort(table, period="trial", n_periods=2).average(cost=table.episodes.rewards)
    assert found.labels("period") == ["0 to 17", "18 to 35"]
    assert set(found.differences().query("period == '18 to 35 minus 0 to 17'")["subjects"]) == {6}
    assert_allclose(found.in_bits().values("cost_bits"), found.values("cost") / np.log(2), rtol=1e-6)
    doubled = found.assign(twice=2 * found.values("cost"))
    assert_allclose(doubled.interval("twice"), 2 * np.array(found.interval("cost")))
    between = tx.Cohort(table, condition="arm").average(reward=table.episodes.rewards)
    assert "name the column as the group" in between.notes[-1] and between.differences().empty


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"group": "phase"}, "subject 0 has both 'pre' and 'mid'"),
        ({"group": ["a"] * 6 + [None]}, r"group has no value at index \[6\]"),
        ({"period": "phse"}, "is it 'phase'"),
        ({"period": "phase", "n_periods": 4}, "only 3 values"),
        ({"n_periods": 4}, "needs period"),
    ],
)
def test_a_bad_factor_is_named(frame, options, cause):
    with pytest.raises(ValueError, match=cause):
        tx.Cohort(read(frame), **options)


@pytest.mark.long
def test_complexity_and_distance_are_those_of_each_part(frame):
    table, goal = read(frame), tx.TelicState(0.8)
    cohort = tx.Cohort(table, period="phase")
    found = cohort.policy_complexity(method="plug_in") | cohort.telic_progress(goal, window=4)
    own = frame.query("who == 2 and cue == 1")
    joint = pd.crosstab(own["state"][6:12], own["action"][6:12], normalize=True).to_numpy()
    assert_allclose(
        found.values("complexity")[2, 1, 1],
        rel_entr(joint, np.outer(joint.sum(1), joint.sum(0))).sum(),
        atol=1e-6,
    )
    recent = np.minimum((own["reward"].rolling(4).sum()[6:12] + 0.5) / 5, 0.8)
    assert_allclose(
        found.values("distance")[2, 1, 1],
        np.mean(rel_entr(0.8, recent) + rel_entr(0.2, 1 - recent)),
        rtol=1e-3,
    )


def forks(rights, paths, steps):
    """At a fork the likeliest policy is the observed share, so every fit has a closed form."""
    actions = np.random.default_rng(0).random((len(rights), paths, steps)) < np.array(rights)[:, None, None]
    states, subject = np.roll(actions, 1, -1).reshape(-1, steps), np.arange(len(rights)).repeat(paths)
    env = tx.Environment.from_dense([[[1, 0], [0, 1]]] * 2, initial=[1, 0])
    return tx.Cohort(tx.Episodes(states, actions.reshape(-1, steps), subject=subject)), env, actions


def gain(seen, fitted):
    return seen * np.log(2 * fitted) + (1 - seen) * np.log(2 - 2 * fitted)


def test_each_subjects_goal_and_cost_have_their_closed_forms():
    cohort, env, actions = forks([0.5, 0.7, 0.8], 4, 20)
    found = cohort.infer_goal(env, discount=0.5, regularization=1e-7)
    share, halves = actions.mean((1, 2)), np.stack([actions[:, i::2].mean((1, 2)) for i in (0, 1)])
    assert_allclose(np.diff(found.values("weights")).ravel(), 2 * logit(share), atol=2e-3)
    assert_allclose(
        found.values("cost").ravel(), 2 * gain(share, share) - gain(halves, halves).mean(0), atol=1e-4
    )
    assert_allclose(found.values("held_out").ravel(), gain(halves, halves[::-1]).mean(0), atol=1e-4)
    unsolved = cohort.infer_goal(env, discount=0.5, max_steps=1)
    assert "3 of 3 goals did not converge" in unsolved.notes[0] and unsolved.means().empty


@pytest.mark.long
def test_pooled_values_are_tukeys_even_for_many_subjects():
    cohort, env, actions = forks(np.linspace(0.5, 0.9, 300), 1, 10)
    found = cohort.infer_goal(env, discount=0.5, regularization=0, pooled=True)
    share, rest = actions.mean(), (actions.sum() - actions.sum((1, 2))) / 2990
    assert_allclose(
        found.values("cost").ravel(), 300 * gain(share, share) - 299 * gain(rest, rest), atol=1e-4
    )
    weights = np.diff(found.values("weights")).ravel()
    assert_allclose(weights, 2 * logit(share) + 598 * (logit(rest).mean() - logit(rest)), atol=1e-3)


@pytest.mark.long
def test_a_trade_off_is_given_only_where_the_data_identify_it():
    states, right = np.tile([0, 1], (3, 100)), np.arange(200) < np.array([[140], [160], [180]])
    episodes = tx.Episodes(
        states.reshape(-1, 1), (states ^ ~right).reshape(-1, 1), subject=np.arange(3).repeat(200)
    )
    cohort, tasks, shares = tx.Cohort(episodes), single_choices(np.eye(2)[None]), right.mean(1)
    held, free = (cohort.fit_trade_off(tasks, np.zeros(600, int), lapse=lapse) for lapse in (0, None))
    assert_allclose(held.values("log_beta").ravel(), np.log(logit(shares)), atol=5e-3)
    # One share of right answers cannot tell a low beta from lapses.
    assert not held.notes and free.names == ["state_information"]
    assert "cannot identify log_beta in 3 of 3 fits" in free.notes[0]
    assert_allclose(free.values("state_information").ravel(), gain(shares, shares), atol=2e-3)
