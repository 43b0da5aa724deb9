import jax
import numpy as np
import pytest

import telicjax as tx
from telicjax.studies.runtime.config import load_config
from telicjax.studies.runtime.runner import _identity, run_study

SOURCE = """
import jax.numpy as jnp
import telicjax as tx

def make():
    def step(key, state, action):
        return {"reward": action.astype(float)}, False
    return tx.Simulator(lambda key: {"reward": 0.0}, step, action_space=2)

def nothing():
    return None

def misspelled():
    return {"env": make(), "horizons": 3}
"""


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SOURCE)


@pytest.mark.long
def test_a_users_simulator_is_trained_and_its_policies_meet_the_bound(tmp_path):
    settings = {"environment": "mine.py:make", "horizon": 5, "lower": [4.5], "seeds": [3, 7], "updates": 50}
    with jax.enable_x64(False):
        results = run_study("train", settings, out="out", quiet=True)
        policy = tx.load_policy("out/policies/seed-7.npz", like=tx.MLPPolicy(1, 2, key=jax.random.key(0)))
        assert policy(np.ones(1)).probs[1] > 0.9
    assert np.all(results["status"] == 0) and (tmp_path / "out/figures/curves.png").exists()
    assert "2 of 2 seeds converged" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_run_is_known_by_its_files_content_and_its_function(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/run.toml").write_text('study = "train"\nenvironment = "../mine.py:make"')
    first = _identity(load_config("sub/run.toml"))
    assert first != _identity(load_config("sub/run.toml", {"environment": "sub/../mine.py:nothing"}))
    (tmp_path / "mine.py").write_text(SOURCE + "# changed")
    assert first != _identity(load_config("sub/run.toml"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"environment": "mine.py"}, "must also name a function"),
        ({"environment": "mine.py:other"}, "no function named 'other'"),
        ({"environment": "mine.py:nothing"}, "must return a Simulator"),
        ({"environment": "mine.py:misspelled"}, "'horizons'"),
        ({"environment": "mine.py:make"}, "set lower or upper"),
        ({"environment": "mine.py:make", "lower": [1.0]}, "set horizon"),
        ({"environment": "CartPole"}, "gymnax"),
        ({"lower": [1.0]}, "bounds for 1 features"),
        ({"seeds": [1, 1]}, "seeds must all differ"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(ValueError, match=cause):
        run_study("train", settings, out="out", quiet=True)
