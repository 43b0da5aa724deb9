import random
import re

import pytest

from telicjax.studies.runtime.catalog import CONFIGS, builtin_studies
from telicjax.studies.runtime.config import load_config


@pytest.mark.parametrize("name", builtin_studies())
def test_each_builtin_config_loads_by_name_and_as_a_file(name):
    assert load_config(name) == load_config(CONFIGS / f"{name}.toml")


def test_settings_override_a_file_which_overrides_the_defaults(tmp_path):
    (tmp_path / "mine.toml").write_bytes(
        b'\xef\xbb\xbfstudy = "tour"\r\nmap = "a.txt"\r\nalpha = 0.5\r\nseed = 1'
    )
    config = load_config(tmp_path / "mine.toml", ["seed=2", "betas=0.1,inf", "epsilons=0.5"]).config
    assert (config.alpha, config.seed, config.betas, config.epsilons) == (0.5, 2, [0.1, float("inf")], [0.5])
    assert (config.map, config.learning_steps) == (str(tmp_path / "a.txt"), 300)
    assert load_config("tour", ["map=123"]).config.map == "123"
    assert load_config("tour", ["max_pairs=1e5"]).config.max_pairs == 100_000


@pytest.mark.parametrize(
    ("study", "setting", "cause"),
    [
        ("tuor", "seed=1", "no study named 'tuor'; the nearest is 'tour'"),
        ("TOUR", "seed=1", "no study named 'TOUR'; the nearest is 'tour'"),
        ("zzz", "seed=1", "no study named 'zzz'; the choices are bandit, .*, waypoints"),
        ("tour", "ALPHA=1", "no setting 'ALPHA'; the nearest is 'alpha'"),
        ("bandit", "map=a.txt", "no setting 'map'; the choices are .*pulls"),
        ("tour", "betas=-1", r"betas = \[-1\]: Expected `float` > 0"),
        ("tour", "neighbours=6", "neighbours = 6: .*; the choices are 4, 8"),
        ("frontier", "methods=Descent", "methods = .*; the choices are descent, self_consistent"),
        ("tour", "max_pairs=1.5", "max_pairs = 1.5: Expected `int`"),
        ("navigation", "settings=[{name='a',horizon=1,radius=1,delta_bits=1,middle=[nan,1]}]", "NaN"),
        ("tour", "beta=1", "no setting 'beta'; the nearest is 'betas'"),
        ("tour", "alpha=high", "alpha = 'high': Expected `float`"),
        ("tour", "alpha=2", "alpha = 2: Expected `float` <= 1"),
        ("tour", "betas=nan", "betas"),
        ("frontier", "betas=[]", "betas"),
        ("tour", "seed", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(study, setting, cause):
    with pytest.raises(ValueError, match=cause):
        load_config(study, [setting])


def test_a_file_names_its_bad_key_and_a_map_is_pointed_to_its_option(tmp_path):
    (tmp_path / "mine.toml").write_text('study = "tour"\nHorizn = 3')
    with pytest.raises(ValueError, match="no setting 'Horizn'; the nearest is 'horizon'"):
        load_config(tmp_path / "mine.toml")
    for text in ("###\n#..\n", "...\n..."):
        (tmp_path / "map.txt").write_text(text)
        with pytest.raises(ValueError, match="a map goes after --map"):
            load_config(tmp_path / "map.txt")


PIECES = [
    *'[]{}"=,\n-.~\0',
    "",
    "0",
    "9" * 30,
    "1e400",
    "1e30",
    "nan",
    "inf",
    "true",
    "2001-01-01",
    "[" * 2000,
]


def loads(study, settings=()):
    try:
        load_config(study, settings)
    except ValueError as error:
        assert type(error) is ValueError and "\n" not in str(error)
        return False
    return True


@pytest.mark.parametrize("name", builtin_studies())
def test_fuzzed_files_and_settings_give_a_config_or_a_message(name, tmp_path):
    rng, path = random.Random(name), tmp_path / "config.toml"
    clean = re.sub(r"\s*#.*", "", (CONFIGS / f"{name}.toml").read_text(encoding="utf-8")).encode()
    keys, pieces = load_config(name).config.__struct_fields__, [b"\xff", *map(str.encode, PIECES)]
    files, settings = set(), set()
    for _ in range(100):
        at = rng.randrange(len(clean))
        path.write_bytes(clean[:at] + rng.choice(pieces) + clean[at + rng.choice([0, 1, 3, 6]) :])
        files.add(loads(path))
        settings.add(loads(name, [f"{rng.choice(keys)}={''.join(rng.choices(PIECES, k=rng.randint(1, 2)))}"]))
    assert files == {True, False} and False in settings
