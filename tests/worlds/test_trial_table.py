import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import telicjax as tx

TEXT = """\
Exported on Monday
who;task;n;side;Group;age;pays;note;note
02;choice;2;left;b;41,5;3;NA;x
02;rest;;;;;;a  b;
01;choice;1;right;a;35;1;007;
02;choice;1;right;b;41,5;2;;
01;choice;2;;a;35;;;
01;choice;4;left;a;35;4;;
"""


@pytest.fixture
def read(tmp_path):
    def read(text=TEXT):
        (path := tmp_path / "trials.csv").write_text(text)
        return tx.TrialTable(path, subject="who", trial="n", action="side", where={"task": "choice"})

    return read


def test_other_columns_follow_the_subjects_and_steps(read):
    table = read()
    assert table.subject_labels("group") == ("a", "b")
    assert_array_equal(table.subject_numbers("age"), [35, 41.5])
    assert_array_equal(table.trial_numbers("pays"), [[1, np.nan, np.nan, 4], [2, 3, np.nan, np.nan]])
    assert_array_equal(table.rows, [[2, 4, -1, 5], [3, 0, -1, -1]])


def test_results_go_beside_the_cells_as_typed(read):
    beside = read().with_columns({"step": np.arange(8).reshape(2, 4)})
    assert beside.iloc[:, :-1].to_numpy().tolist() == [line.split(";") for line in TEXT.splitlines()[2:]]
    assert beside.index.tolist() == list(range(3, 9))
    assert_array_equal(beside["step"], [5, np.nan, 0, 4, 1, 3])
    with pytest.raises(ValueError, match="already has a column 'age'"):
        read().with_columns({"age": np.zeros((2, 4))})


def test_a_frame_may_repeat_its_index():
    frame = pd.DataFrame({"who": [2, 1, 2], "side": [0, 1, 1], "age": [5, 6, 5]}, [0, 0, 1])
    table = tx.TrialTable(frame, subject="who", action="side")
    assert_array_equal(table.subject_numbers("age"), [6, 5])
    assert_array_equal(table.with_columns({"a": table.episodes.actions})["a"], frame["side"])
    assert "a" not in frame


@pytest.mark.parametrize(
    ("old", "new", "method", "column", "message"),
    [
        ("a;35;4", "b;35;4", "subject_labels", "group", "line 8, column 'group': subject '01' has both 'a'"),
        ("a;35;4", ";35;4", "subject_labels", "group", "line 8, column 'group': subject '01' has no value"),
        ("a;35;4", "a;NA;4", "subject_numbers", "age", "line 8, column 'age': subject '01' has no value"),
        ("a;35;4", "a;old;4", "subject_numbers", "age", "line 8, column 'age': 'old' is not a finite"),
        ("a;35;4", "a;35;", "trial_numbers", "pays", "line 8, column 'pays': the cell is blank"),
        ("", "", "trial_numbers", "pay", "no column 'pay' .is it 'pays'"),
    ],
)
def test_a_bad_value_is_named(read, old, new, method, column, message):
    with pytest.raises(ValueError, match=f"trials.csv: .*{message}"):
        getattr(read(TEXT.replace(old, new)), method)(column)
