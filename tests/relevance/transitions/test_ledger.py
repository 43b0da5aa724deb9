import jax
import numpy as np
import pytest

from telicjax.relevance.transitions.ledger import Ledger, sum_by


def test_sums_keep_their_own_scale_and_their_bits_in_any_order(dtype):
    rng = np.random.default_rng(0)
    index, order = rng.integers(0, 9, 5000), rng.permutation(5000)
    values = (rng.random(5000) * 10.0 ** (-3 * index)).astype(dtype)
    found, shuffled = (jax.jit(sum_by, static_argnums=2)(index[o], values[o], 10) for o in (..., order))
    np.testing.assert_array_equal(found, shuffled)
    np.testing.assert_allclose(found, np.bincount(index, values, 10), rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("rows", [7, 4000])
def test_a_ledger_adds_up_with_the_same_bits_in_any_order(rows, dtype):
    rng, add = np.random.default_rng(0), jax.jit(Ledger.add)
    ledgers, exact = [Ledger.empty(rows, 2, dtype)] * 2, np.zeros((rows, 2))
    for _ in range(3):
        index, values = rng.integers(0, rows, 300) ** 2 % rows, rng.normal(size=(300, 2)).astype(dtype)
        orders = rng.permutation(300), rng.permutation(300)
        ledgers = [add(ledger, index[o], values[o]) for ledger, o in zip(ledgers, orders, strict=True)]
        np.add.at(exact, index, values)
    np.testing.assert_array_equal(ledgers[0].sums, ledgers[1].sums)
    np.testing.assert_allclose(ledgers[0].sums, exact, atol=100 * np.finfo(dtype).eps)
