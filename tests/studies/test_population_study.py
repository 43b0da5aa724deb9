import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from telicjax.studies.runtime.runner import run_study
from telicjax.studies.your_data import population

STICKY = """
import jax
import telicjax as tx

class Sticky(tx.AbstractLearner):
    stickiness: float = tx.parameter(0.0, -5, 5)
    idle: float = tx.parameter(0.5, 0, 1)

    def initial(self, n_states, n_actions):
        return jax.numpy.zeros(n_actions)

    def logits(self, memory, state):
        return self.stickiness * memory

    def update(self, memory, state, action, reward):
        return jax.nn.one_hot(action, len(memory))
"""


@pytest.fixture(autouse=True)
def single_precision():
    with jax.enable_x64(False):
        yield


def write_study(folder, **columns):
    """Patients repeat their last choice more, and everyone does so less when the frame is a loss."""
    random, rows = np.random.default_rng(0), []
    for person in range(12):
        loss = random.random(120) < 0.5
        sides = np.cumsum(random.random(120) > expit(1.5 * (person % 2) - loss + random.normal(0, 0.2))) % 2
        own = {"who": f"p{person}", "diagnosis": ["control", "$patient"][person % 2], "age": 20 + person // 2}
        trials = {
            "frame": np.where(loss, "loss", "gain"),
            "side": sides,
            "reward": random.integers(2, size=120),
        }
        rows.append(pd.DataFrame(own | trials))
    table = pd.concat(rows, ignore_index=True).assign(**columns)
    table.to_csv(folder / "mine.csv", index=False)
    (folder / "mine.py").write_text(STICKY)
    settings = [
        f"data={folder / 'mine.csv'}",
        f"model={folder / 'mine.py'}:Sticky",
        "subject=who",
        "action=side",
    ]
    return [*settings, "group=diagnosis", "condition=frame", "covariates=age"]


@pytest.mark.parametrize(
    ("columns", "setting", "message"),
    [
        ({"age": 30}, "seed=0", "'age' is constant"),
        ({"age": lambda t: t["age"].where(t["who"] != "p3")}, "seed=0", "'age'.*subject 'p3' has no value"),
        (
            {"diagnosis": lambda t: t["diagnosis"].where(t["who"] != "p3", "pilot")},
            "seed=0",
            "only one subject, 'p3'",
        ),
        ({}, "priors={stickiness={sd=1}}", "names 'sd', but the settings of a prior are median"),
        ({}, "fixed={rate=1}", "fixed names 'rate'"),
    ],
)
def test_a_design_that_cannot_be_fitted_is_named(tmp_path, columns, setting, message):
    with pytest.raises(ValueError, match=message):
        run_study(
            "population", [*write_study(tmp_path, **columns), setting], out=tmp_path / "out", quiet=True
        )


@pytest.mark.long
def test_a_users_table_and_learner_end_in_a_report(tmp_path):
    settings = [*write_study(tmp_path), 'effects={frame="stickiness", age=["stickiness"]}', "draws=300"]
    results = run_study("population", settings, out=tmp_path / "out", quiet=True)
    words = " ".join(population.summary(results))
    assert (
        "Sticky converged" in words and "cannot identify idle" in words and "identify stickiness" not in words
    )
    effects = pd.read_csv(tmp_path / "out/tables/effects.csv").query("parameter == 'stickiness'")
    truth = np.array([-1.5, 0, -1, 0, 0])
    assert effects["predictor"].tolist() == [
        "diagnosis",
        "age",
        "condition",
        "diagnosis × condition",
        "age × condition",
    ]
    assert np.all(np.abs(effects["mean"] - truth) < 3 * effects["sd"]) and effects["sd"].max() < 0.4

    latents, subjects = (pd.read_csv(tmp_path / f"out/tables/{name}.csv") for name in ("latents", "subjects"))
    own = subjects.query("parameter == 'stickiness'").set_index(["subject", "condition"])["mean"]
    stickiness = own[list(zip(latents["who"], latents["frame"], strict=True))].to_numpy()
    later, stayed = latents["who"].duplicated(), latents["side"].diff() == 0
    expected = expit(np.where(stayed, stickiness, -stickiness))
    np.testing.assert_allclose(np.exp(latents["Sticky_log_probability"])[later], expected[later], atol=1e-5)
    curves = pd.read_csv(tmp_path / "out/tables/curves.csv")
    assert curves["condition"].nunique() == 4 and curves["covered"].mean() > 0.85
