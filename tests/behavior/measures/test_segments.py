import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import telicjax as tx
from telicjax.behavior.goals.tally import tally
from telicjax.behavior.measures.segments import segment_sums
from telicjax.worlds.layouts import stack_layouts
from telicjax.worlds.observed import observe


def test_sums_match_numpy_and_a_nan_stays_in_its_segment():
    random, add = np.random.default_rng(0), jax.jit(segment_sums, static_argnums=2)
    for shares in ([0, 1, 0, 0, 0], [0.5, 0, 0.1, 0.4, 0], [0.2] * 5):
        values, segments = random.normal(size=(33, 2)), random.choice(5, 33, p=shares)
        values[0, 1], expected = np.nan, np.zeros((5, 2))
        np.add.at(expected, segments, values)
        assert_allclose(add(values, segments, 5), expected)
    slopes = jax.jit(jax.grad(lambda x: segment_sums(x, segments, 5) @ jnp.arange(5.0)))(values[:, 0])
    assert_allclose(slopes, segments)


@pytest.mark.parametrize("job", ["tally", "means", "complexity"])
def test_no_float_is_scatter_added(job):
    episodes = tx.Episodes([[0, 1, 0]], [[1, 3, 1]], rewards=[[0.5, 0.1, 0.3]])
    if job == "tally":
        stack = stack_layouts(tx.GridWorld.from_text("..").environment)
        program = jax.make_jaxpr(lambda steps: tally(steps, stack.probs.shape, by_move=True))
        program = program(observe(episodes, stack))
    elif job == "means":
        program = jax.make_jaxpr(lambda values: tx.subject_means(values, episodes))(episodes.rewards)
    else:
        program = jax.make_jaxpr(lambda values: tx.policy_complexity(episodes, action_values=values))
        program = program(np.eye(2, 4))
    kinds = re.findall(r":([a-z]+)\d*\[[\d,]*\] = scatter-add", str(program))
    assert set(kinds) == {"i"}
