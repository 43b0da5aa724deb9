import random

import numpy as np
import pytest

from telicjax.io.maps import parse_map, read_map, read_maps

PLAIN = "#####\n#S.H#\n#.#G#\n#####\n"
CODES = [[0, 0, 0, 0, 0], [0, 2, 1, 4, 0], [0, 1, 0, 3, 0], [0, 0, 0, 0, 0]]
MOVINGAI = "type octile\nheight 2\nwidth 3\nmap\n.GT\n@S.\n"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.strip(),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", " \t\n"),
        "\ufeff" + PLAIN,
        "\n\n" + PLAIN + "\n\n",
        "4,5\n" + PLAIN.replace("#", "X"),
        PLAIN.translate(str.maketrans("#.SG", "w-ag")),
        PLAIN.replace(".", "F"),
        PLAIN.replace(".", " "),
        "".join(f"    {line}\n" for line in PLAIN.splitlines()),
    ],
)
def test_dialects_and_ways_of_saving_read_the_same(tmp_path, text):
    (tmp_path / "map").write_bytes(text.encode())
    np.testing.assert_array_equal(read_map(tmp_path / "map"), CODES)
    np.testing.assert_array_equal(parse_map(text), CODES)


def test_movingai_ground_is_not_a_goal():
    np.testing.assert_array_equal(parse_map(MOVINGAI), [[1, 1, 0], [0, 1, 1]])


def test_a_legend_adds_and_overrides_symbols():
    np.testing.assert_array_equal(parse_map("01H", {"0": "free", "1": "wall", "H": "goal"}), [[1, 0, 3]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n ###\n #?#", r"line 3, column 3: unknown symbol '\?'"),
        ("###\n#.\n###", "line 2, column 3: the row has 2 cells"),
        ("...\n\n...", "line 2, column 1"),
        ("# # #\n# . #", "line 1, column 2: unknown symbol ' '"),
        (MOVINGAI + "...", "declares 2 rows, but the map has 3"),
        (MOVINGAI.replace("width 3", "width 4"), "line 5, column 4"),
        ("type octile\nmap\n...", "height H"),
        ("99999,99999999\n...", "limit"),
        ("##\n##", "no free cell"),
        (" \n", "empty"),
    ],
)
def test_a_bad_map_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_map(text)


def test_a_file_of_layouts_names_the_one_at_fault(tmp_path):
    path = tmp_path / "maps"
    path.write_bytes(f"\n\n{PLAIN} \n\n{PLAIN}\n".replace("\n", "\r\n").encode())
    np.testing.assert_array_equal(read_maps(path), [CODES, CODES])
    path.write_text(f"{PLAIN}\n..")
    with pytest.raises(ValueError, match="maps: layout 2: all layouts must have the same"):
        read_maps(path)


@pytest.mark.parametrize("reader", [read_map, read_maps])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, reader):
    with (tmp_path / "map").open("wb") as file:
        file.truncate(2**25 + 1)
    with pytest.raises(ValueError, match="larger than the 32 MB"):
        reader(tmp_path / "map")


@pytest.mark.parametrize("reader", [read_map, read_maps])
def test_fuzzed_files_give_a_map_or_a_message(tmp_path, reader):
    rng, path, read = random.Random(0), tmp_path / "map", 0
    for _ in range(1000):
        content = bytearray(rng.choice([PLAIN, MOVINGAI, "4,5\n" + PLAIN]).encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.choice([0, 1, 1, 9])] = rng.choices(
                b"#. \n\r\t09,\0\xff\xc3", k=rng.randint(0, 2)
            )
        path.write_bytes(content)
        try:
            grid = reader(path)
        except ValueError as error:
            assert type(error) is ValueError and str(error).startswith(str(path)) and "\n" not in str(error)
        else:
            read += 1
            assert grid.ndim == 2 + (reader is read_maps) and grid.any()
    assert 0 < read < 1000
