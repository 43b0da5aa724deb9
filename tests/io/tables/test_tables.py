import random

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import telicjax as tx
from telicjax.io.tables import delimited as tables
from telicjax.io.tables.trials import read_trials

PLAIN = "subject,trial,choice,reward\n1,1,2,1\n1,2,1,0\n1,3,2,-1\n2,1,1,0.5\n"
COLUMNS = {"subject": "subject", "trial": "trial", "action": "choice", "reward": "reward"}


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "trials.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def read(source, missing=None, **labels):
    return read_trials(source, COLUMNS, missing, labels)


def quoted(text):
    return "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in text.split())


DIALECTS = {
    "comma": PLAIN,
    "comma and space": PLAIN.replace(",", ", "),
    "tab": PLAIN.replace(",", "\t"),
    "semicolon": PLAIN.replace(",", ";"),
    "decimal comma": PLAIN.replace(",", ";").replace(".", ","),
    "declared separator": "sep=|\n" + PLAIN.replace(",", "|"),
    "declaration saved again": '"sep=;";;;\n' + PLAIN.replace(",", ";"),
    "quoted": quoted(PLAIN),
    "comma in a header": PLAIN.replace("\n", ",0\n").replace("reward,0", 'reward,"group (HC=0,SZ=1)"'),
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old mac": PLAIN.replace("\n", "\r").rstrip(),
    "empty rows": PLAIN.replace("\n", "\n\n ,,,\n  \n"),
    "title": "Bandit task; session 2\n\n# exported, today\n" + PLAIN,
    "header case": PLAIN.replace("choice", " Choice "),
    "trailing separator": PLAIN.replace("0\n", "0,\n"),
    "other spellings": PLAIN.replace("1,1,2,1", "1.0,1e0,2.0,true").replace("-1", "\N{MINUS SIGN}1"),
    "text labels": "subject,trial,choice,reward\ns2,1,R,1\ns2,2,L,0\ns2,3,R,-1\ns10,1,L,.5",
    "true and false": "subject,trial,choice,reward\n1,0,true,1\n1,1,false,0\n1,2,TRUE,-1\n2,0,False,.5",
    "rows out of order": "subject,trial,choice,reward\n2,1,1,0.5\n1,3,2,-1\n1,1,2,1\n1,2,1,0",
}


@pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)
def test_dialects_give_the_same_trials(file, text):
    arrays, _, dropped, _ = read(file(text))
    assert_array_equal(arrays["action"], [[1, 0, 1], [0, -1, -1]])
    assert_array_equal(arrays["reward"], [[1, 0, -1], [0.5, 0, 0]])
    assert_array_equal(dropped, [0, 0])


@pytest.mark.parametrize(
    ("row", "missing"),
    [
        ("1,2,,", None),
        ("1,2,NaN,NaN", None),
        ("1,2,NA,0", None),
        ("1,2,1,", None),
        ("", None),
        ("1,2,-1,-1", {"choice": -1}),
        ("1,2,-1.0,oops", -1),
        ("1,2,timeout,0", ["timeout", 0]),
        ("1,2,1,-999", {"reward": -999}),
    ],
)
def test_missed_trials_are_counted_and_a_real_minus_one_is_kept(file, row, missing):
    arrays, labels, dropped, _ = read(file(PLAIN.replace("1,2,1,0", row)), missing)
    assert_array_equal(arrays["action"], [[1, -1, 1], [0, -1, -1]])
    assert_array_equal(arrays["reward"][0], [1, 0, -1])
    assert_array_equal(dropped, [1, 0])
    assert labels["action"] == (1, 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,2,-1,0", "line 3, column 'choice': -1 may mark a missed trial"),
        ("1,2,999,0", "999 may mark"),
        ("1,2,none,0", "'none' may mark"),
        ("1,2,left,0", "'left' is text among numbers"),
        ("1,2,1,-999", "line 3, column 'reward': -999 may be a reward or a missing code"),
        ("1,2,1,#DIV/0!", "'#DIV/0!' is not a finite number"),
        ("1,2,1,inf", "'inf' is not a finite number"),
        ('1,2,1,"1,234"', "decimal point"),
        ("1,2,1", "line 3 has 3 cells, but line 1 has 4"),
        ("1,2,1,0,5", "line 3 has 5 cells"),
        (",2,1,0", "line 3, column 'subject': the cell is blank"),
        ("1,1,1,0", "trial 1 comes twice"),
        ("1,2.5,1,0", "whole number"),
        ("1,99999,1,0", "skipped"),
        ('1,2,"1,0', "line 3: .* quotation marks"),
        ("1,2,1\0,0", "line 3 holds a NUL"),
        ("subject,trial,choice,reward", "line 3"),
    ],
)
def test_a_doubtful_row_is_named(file, row, message):
    with pytest.raises(ValueError, match=f"trials.csv: .*{message}"):
        read(file(PLAIN.replace("1,2,1,0", row)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("subject,trial,choice,reward\n", "no rows"),
        (PLAIN.encode("utf-16"), "UTF-8"),
        (PLAIN.replace("choice", "chose"), "no column 'choice' .is it 'chose'"),
        ("subject,trial,choice,reward,reward\n1,1,1,1,0", "2 columns are named 'reward'"),
        (PLAIN + "Total,7,6,0.5", "line 6, column 'subject': 'Total' looks like a row of sums"),
        ("subject,trial,choice,reward\nP01,1,1,1\np01,2,2,1", "'p01' may be another spelling of 'P01'"),
        (PLAIN.replace(",", " "), "separated by commas, semicolons or tabs"),
        ('subject\ttrial\tchoice\treward\n"1"\t1\t1\t1\t0', "row names"),
        ("subject,trial,choice,reward\n1,1,1,", "column 'reward' has no values"),
        ("subject,trial,choice,reward\n1,1,left,1\n1,2,Left,1\n1,3,left,1", "'Left' may be another spelling"),
    ],
)
def test_an_unusable_file_is_explained(file, content, message):
    with pytest.raises(ValueError, match=message):
        read(file(content))


@pytest.mark.parametrize("slip", ["left.", "ｌｅｆｔ", "lfet"])
def test_a_slip_of_the_pen_is_not_another_action(slip):
    table = pd.DataFrame(
        {"subject": 1, "trial": range(121), "choice": ["left", "right"] * 60 + [slip], "reward": 0}
    )
    with pytest.raises(ValueError, match=r"row 120.* may be another spelling of 'left'"):
        read(table)


def test_a_rare_reward_that_equals_the_missing_code_is_not_guessed_at():
    table = pd.DataFrame({"subject": 1, "trial": range(50), "choice": [1, 2] * 25, "reward": [-1] + [1] * 49})
    with pytest.raises(ValueError, match="row 0, column 'reward': -1 may be a reward"):
        read(table, -1)
    assert read(table, {"choice": -1, "reward": []}).arrays["reward"][0, 0] == -1
    assert read(table, {"choice": -1, "reward": -1}).dropped == [1]


def test_listed_labels_fix_the_order_and_vouch_for_each(file):
    path = file(PLAIN.replace("1,2,1,0", "1,2,-1,0"))
    assert_array_equal(read(path, action=[2, 1, -1, 7]).arrays["action"][0], [0, 2, 0])
    with pytest.raises(ValueError, match=r"line 3.* -1 is not among 1, 2"):
        read(path, action=[1, 2])


def test_similar_identifiers_stay_apart(file):
    names = ["1.1", "1.10", "01", "001", "12345678901234567890", "12345678901234567891"]
    names += ["0e12", "0e34", "612e45"]
    text = "subject,trial,choice,reward\n" + "".join(f"{name},1,1,1\n" for name in names)
    assert sorted(map(str, read(file(text)).labels["subject"])) == sorted(names)


def test_psychopy_rows_of_instructions_and_pauses_are_no_trials(file):
    text = """\ufeffimage,blocks.thisN,trials.thisN,key.keys,key.corr,go.keys,participant,
,,,,,space,P1,
cat.png,0,0,left,1,,P1,
dog.png,0,1,None,0,,P1,
,0,,,,space,P1,
dog.png,1,0,right,0,,P1,
"""
    columns = {"block": "blocks.thisN", "trial": "trials.thisN", "action": "key.keys", "reward": "key.corr"}
    episodes = tx.Episodes.from_table(file(text), **columns, state="image", missing="None")
    assert episodes.actions.tolist() == [[0, -1], [1, -1]] and episodes.dropped.tolist() == [1, 0]


JSPSYCH = f"""\
"task","response","correct","mouse"
"welcome","enter","","<p>Press,\n""any"" key</p>"
"fixation","null","",""
"choice","f","true","{"[1,2]," * 30_000}"
"fixation","null","",""
"choice","null","false",""
"choice","j","false",""
"""


def test_jspsych_screens_are_left_out_by_where_and_never_add_an_action(file):
    columns = {"action": "response", "reward": "correct", "missing": "null"}
    picked = tx.Episodes.from_table(file(JSPSYCH), **columns, where={"task": "choice"})
    assert picked.actions.tolist() == [[0, -1, 1]] and picked.dropped.tolist() == [1]
    whole = tx.Episodes.from_table(file(JSPSYCH), **columns)
    assert whole.labels.action == ("f", "j") and whole.actions.tolist() == [[-1, -1, 0, -1, -1, 1]]


@pytest.mark.parametrize(
    ("rows", "actions"),
    [
        ("a,1,1,x,0 a,,2,wait, a,,3,wait, a,1,4,x,1 a,,end,wait,", [[0, 1]]),
        ("a,1,1,x,0 a,1,2,wait, a,1,4,wait, a,1,5,x,1", [[0, -1, 1]]),
        ("a,1,5,x,1 a,1,4,wait, a,1,1,x,0 a,1,2,wait, a,1,2,rate,", [[0, -1, 1]]),
        ("a,1,1,x,0 a,1,3,x,1 b,1,1,x,0 b,1,2,wait, b,1,3,x,1", [[0, -1, 1], [0, 1, -1]]),
        ("a,1,1,x,0 a,1,3,x,1 a,2,1,x,0 a,2,2,wait, a,2,3,x,1", [[0, -1, 1], [0, 1, -1]]),
        ("a,1,1,practice,0 a,1,2,practice,0 a,1,1,x,0 a,1,3,x,1", [[0, -1, 1]]),
    ],
    ids=["screens", "a true gap", "shuffled", "another subject's", "another block's", "numbered apart"],
)
def test_rows_that_where_removes_are_not_missed_trials_but_true_gaps_are(file, rows, actions):
    text = "\n".join(["who,block,number,task,key", *rows.split()])
    columns = {"subject": "who", "block": "block", "trial": "number", "action": "key"}
    episodes = tx.Episodes.from_table(file(text), **columns, where={"task": "x"})
    assert episodes.actions.tolist() == actions
    assert episodes.dropped.tolist() == [row[:2].count(-1) for row in actions]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"subject": [1, 3]}}, "where asks for 3, but column 'subject' holds 1, 2"),
        ({"where": {"subject": 2, "trial": 3}}, "no rows that are trials"),
        ({"where": {"task": 1}}, "no column 'task'"),
        ({"where": "subject == 1"}, "where must map columns to values"),
        ({"state": ["subject", "trial"]}, "state must name one column"),
        ({"table": ["a.csv", "b.csv"]}, "joins several files"),
    ],
)
def test_a_request_that_fits_no_table_is_explained(file, options, message):
    with pytest.raises(ValueError, match=message):
        tx.Episodes.from_table(**{"table": file(PLAIN), "action": "choice"} | options)


def test_a_table_is_typed_and_indexed_by_line(file):
    table = tx.read_table(file("n;share;ok;name\n\n1;0,5;true;a, b\n2;;false;c\n"))
    assert table.index.tolist() == [3, 4]
    assert table.fillna(-1).to_dict("list") == {
        "n": [1, 2],
        "share": [0.5, -1],
        "ok": [1, 0],
        "name": ["a, b", "c"],
    }
    assert tx.read_table(file("1\t2\n3\t4\n"), header=False).to_numpy().tolist() == [[1, 2], [3, 4]]


def test_limits_are_refused(file, monkeypatch):
    rows = np.arange(21_000)
    ragged = pd.DataFrame({"subject": rows * (rows > 10_000), "trial": rows, "choice": 1, "reward": 0})
    with pytest.raises(ValueError, match="more than the limit"):
        read(ragged)
    monkeypatch.setattr(tables, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="larger than"):
        read(file(PLAIN))


def test_fuzzed_files_are_read_or_explained(file):
    draw = random.Random(0)
    pieces = [
        *",;\t\n\r\"' -.e019#\0é٣",
        "NaN",
        "true",
        "1e400",
        "9" * 30,
        "9" * 400,
        "choice",
        "1,5",
        "\ufeff",
    ]
    outcomes = set()
    for _ in range(600):
        content = bytearray(draw.choice(list(DIALECTS.values())).encode())
        for _ in range(draw.randint(1, 4)):
            at = draw.randrange(len(content) + 1)
            content[at : at + draw.choice([0, 0, 1, 1, 5, 200])] = draw.choice(pieces).encode()
        path = file(bytes(content))
        for reader in (read, tx.read_table):
            try:
                reader(path)
                outcomes.add("read")
            except ValueError as error:
                assert type(error) is ValueError and str(error).startswith(f"{path}: "), bytes(content)
                cause = str(error).removeprefix(f"{path}: ")
                assert cause.startswith(
                    ("line ", "the file", "the table", "there is no", "every trial", "2 col")
                )
                outcomes.add("explained")
    assert outcomes == {"read", "explained"}


def test_a_quoted_space_is_the_space_bar_and_a_bare_one_is_blank(file):
    path = file('subject,trial,choice,reward\n1,1," ",1\n1,2,",",0\n1,3, ,0\n1,4,"",0\n1,5," "," "\n')
    for source in (path, tx.read_table(path)):
        arrays, labels, dropped, _ = read(source)
        assert labels["action"] == (" ", ",") and dropped == [3]
        assert arrays["action"].tolist() == [[0, 1, -1, -1, -1]]
    assert read(path, " ").dropped == [4]


def test_a_declared_separator_is_no_header_and_keeps_the_line_numbers(file):
    table = tx.read_table(file("sep=;\na,b;c\n1,5;2\n"))
    assert table.to_dict("index") == {3: {"a,b": 1.5, "c": 2}}
    assert tx.read_joint(file("sep=;\n3;1\n2;5\n")).table.tolist() == [[3, 1], [2, 5]]
