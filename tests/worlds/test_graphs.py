import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import telicjax as tx


def dense(env):
    table = np.zeros((*env.legal.shape, env.n_states))
    np.add.at(table, (*np.indices(env.probs.shape)[:2], np.asarray(env.successors)), env.probs)
    return table * np.asarray(env.legal)[..., None]


def read(tmp_path, text, **options):
    (tmp_path / "graph.csv").write_text(text)
    return tx.read_graph(tmp_path / "graph.csv", **options)


def test_a_shuffled_table_gives_back_its_transitions():
    random = np.random.default_rng(0)
    table = random.random((2, 11, 3, 11)) * (random.random((2, 11, 3, 11)) < 0.3) + np.eye(11)[None, :, None]
    table /= table.sum(-1, keepdims=True)
    table[0, 4, 1] = 0
    rows = [(i, f"s{s}", "abc"[a], f"s{t}", table[i, s, a, t]) for i, s, a, t in np.argwhere(table)]
    frame = pd.DataFrame(rows, columns=["Layout", "State", "action", "next state", "prob"])
    graph = tx.read_graph(frame.sample(frac=1, random_state=0))
    assert (
        graph.states[-2:] == ("s9", "s10")
        and graph.actions == ("a", "b", "c")
        and graph.default_probs is None
    )
    assert_allclose([dense(env) for env in graph.layouts], table)


def test_edges_are_actions_whose_probabilities_are_the_default_policy(tmp_path):
    graph = read(tmp_path, "My maze\nfrom;to;p\na;b;0,25\na;c;0,75\nb;a;1\n")
    (env,) = graph.layouts
    assert_allclose(
        np.einsum("sa,sat->st", graph.default_probs[0], dense(env))[:2], [[0, 0.25, 0.75], [1, 0, 0]]
    )
    assert env.done[:2, :, 0].tolist() == [[False, True], [False, False]] and graph.ends == ("c",)
    (env,) = read(tmp_path, "source,target\n1,2\n2,3\n2,1\n", undirected=True).layouts
    assert dense(env).sum(1).tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2", "needs the columns 'state' and 'next_state'"),
        ("from,to\n1,2\n2,", "line 3, column 'to': the cell is blank"),
        ("from,action,to\n1,go,2\n1,go,1", "needs a probability column"),
        ("from,to,p\n1,2,0.5\n1,1,0.4", "line 2, .* add up to 0.9"),
        ("from,to,p\n1,2,50\n1,1,50", "from 0 to 1"),
    ],
)
def test_a_bad_graph_is_named(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, text)
