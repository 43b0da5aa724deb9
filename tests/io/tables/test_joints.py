import random

import numpy as np
import pytest

import telicjax as tx

TABLE = [[4, 1], [0, 2.5]]


def read(tmp_path, text, **options):
    path = tmp_path / "joint.csv"
    path.write_text(text, encoding="utf-8")
    return tx.read_joint(path, **options)


@pytest.mark.parametrize(
    ("text", "options", "x"),
    [
        ("x,y,p\na,u,4\na,v,1\nb,v,2.5\n", {}, ("a", "b")),
        ("Counts\n\nP;Y;X\n3;u;1\n1;u;1\n1;v;1\n2,5;v;2", {}, ("1", "2")),
        ("s,r,n\n0,0,4\n0,1,1\n1,1,2.5\n", {"columns": ["s", "r", "n"]}, ("0", "1")),
        (",0,1\n7,4,1\n8,0,2.5\n", {}, ("7", "8")),
        ("word\tu\tv\na\t4\t1\nb\t0\t2.5\n", {}, ("a", "b")),
        ("level,u,v\n1,4,1\n2,0,2.5\n", {"layout": "wide"}, ("1", "2")),
        ("4,1\n0,2.5\n", {}, ("0", "1")),
    ],
)
def test_every_layout_gives_the_same_table(tmp_path, text, options, x):
    joint = read(tmp_path, text, **options)
    np.testing.assert_array_equal(joint.table, TABLE)
    assert joint.x == x


def test_lines_without_a_weight_count_once(tmp_path):
    joint = read(tmp_path, "x,y\na,u\nb,v\na,u\n", columns=["x", "y"])
    np.testing.assert_array_equal(joint.table, [[2, 0], [0, 1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,count\na,0,4\nb,1,1\n", "no column 'p'"),
        ("s,r,n\n0,0,4\n1,1,1\n", "set layout"),
        ("0,1\n4,1\n0,2\n", "set layout"),
        ("x,y,p\na,u,-1\n", "line 2, column 'p'"),
        ("x,y,p\na,u,1\n,v,1\n", "line 3, column 'x'"),
        ("4,1\n0,two\n", "line 2, column 2"),
        (",u,v\na,1,\nb,1,1\n", "line 2, column 3"),
        (",u,v\na,1,1\na,1,1\n", "label of its own"),
        (",u,Total\na,1,1\n", "sum of the others"),
        ("x,y,p\na,u,0\n", "no positive entry"),
        (";u;v\na;1,5;1.200\n", "both commas and points"),
        ("", "empty"),
    ],
)
def test_doubtful_tables_are_named_and_never_guessed(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_fuzzed_files_give_a_table_or_a_message(tmp_path):
    draw, path, read = random.Random(0), tmp_path / "joint.csv", 0
    pieces = [*',;\t\n" -.e019x\0', "NaN", "1e400", ""]
    for _ in range(250):
        text = list(draw.choice(["x,y,p\na,u,1\nb,v,0.5\n", ",u,v\na,1,2\nb,0,3\n", "3,1\n0.5,2\n"]))
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(text) + 1)
            text[at : at + draw.choice([0, 1, 1, 6])] = draw.choice(pieces)
        path.write_text("".join(text))
        try:
            joint = tx.read_joint(path)
        except ValueError as error:
            assert type(error) is ValueError and str(error).startswith(f"{path}: "), text
        else:
            read += 1
            assert joint.table.shape == (len(joint.x), len(joint.y)) and np.all(joint.table >= 0)
    assert 0 < read < 250
