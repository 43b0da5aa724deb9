import dataclasses

import numpy as np

import telicjax as tx


def test_fits_print_their_numbers_only_where_they_converged():
    rates = {"learning_rate": np.array([0.25, 0.5])}
    zeros, scores = np.zeros(2, int), np.array([-3.0, -4.0])
    fit = tx.ModelFit(zeros, zeros, zeros, tx.QLearner(), rates, scores, scores, zeros + 1, zeros, np.eye(2))
    assert "learning_rate = [0.25, 0.5]" in repr(fit) and "bic = [6, 8]" in repr(fit)
    assert "BIC of q = 14, not converged = 0" in repr(tx.Comparison({"q": fit}, (1, 2)))
    assert "correlation of learning_rate = 1" in repr(tx.Recovery(rates, fit))
    failed = dataclasses.replace(fit, status=np.array([0, tx.Status.TOO_FEW_SAMPLES]))
    assert "0.5" not in repr(failed) and "no answered trials" in repr(failed)
    assert "BIC of q = nan, not converged = 1" in repr(tx.Comparison({"q": failed}, (1, 2)))


def test_progress_and_episodes_print_a_summary():
    status, distance = np.array([[0, 0, 3]]), np.array([[0.5, np.nan, np.inf]])
    text = repr(tx.TelicProgress(status, status, status, distance, distance[..., None], status))
    assert "distance = 0.5," in text and "feature_range" in text
    assert "episodes = 1, trials = 2, dropped = 1" in repr(tx.Episodes.from_lists(None, [[0, None, 1]]))
