import numpy as np
import pytest

from telicjax.studies.runtime.runner import run_study


@pytest.mark.long
def test_frozen_lake_has_the_reference_distances_and_ceiling(tmp_path):
    settings = {"gymnasium": "FrozenLake-v1", "horizon": 30, "targets": [0.05, 0.3, 0.5]}
    results = run_study("luck", settings, out=tmp_path)
    np.testing.assert_allclose(results.free, [0.029058, 0.685505, 1.45826], 2e-5)
    np.testing.assert_allclose(results.causal, [0.399666, 17.791785, np.inf], 2e-5)
    np.testing.assert_allclose([results.own, results.best], [0.013719, 0.347873], atol=1e-6)
    assert "1 of 3 targets are proved impossible" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gymnasium": "Frozen"}, "doesn't exist"),
        ({"gymnasium": "CartPole-v1"}, "table"),
        ({"horizon": 0}, "horizon"),
    ],
)
def test_bad_settings_are_named(settings, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        run_study("luck", settings, out=tmp_path)
