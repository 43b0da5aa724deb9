import random

import pytest

from telicjax.studies.catalog import CONFIGS, builtin_studies
from telicjax.studies.config import load_config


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


@pytest.mark.parametrize(
    ("study", "setting", "cause"),
    [
        ("tuor", "seed=1", "no study named 'tuor'; the nearest is 'tour'"),
        ("tour", "beta=1", "no setting 'beta'; the nearest is 'betas'"),
        ("tour", "alpha=high", "alpha = 'high': Expected `float`"),
        ("tour", "alpha=2", "alpha = 2: Expected `float` <= 1"),
        ("tour", "betas=nan", "betas"),
        ("tour", "betas=[]", "betas"),
        ("tour", "seed", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(study, setting, cause):
    with pytest.raises(ValueError, match=cause):
        load_config(study, [setting])


def test_fuzzed_files_give_a_config_or_a_message(tmp_path):
    rng, path, read = random.Random(0), tmp_path / "config.toml", 0
    clean = b'study = "tour"\nmap = "a"\nrooms = [1, 2, 3]\nbetas = [0.1, inf]\nlegend = {x = "wall"}\n'
    pieces = [
        b"[",
        b"]",
        b'"',
        b"=",
        b"\n",
        b"-",
        b"9" * 30,
        b"nan",
        b"true",
        b"2001-01-01",
        b".",
        b"~",
        b"\xff",
        b"\0",
        b"",
    ]
    for _ in range(600):
        at = rng.randrange(len(clean))
        path.write_bytes(clean[:at] + rng.choice(pieces) + clean[at + rng.choice([0, 1, 3, 6]) :])
        try:
            read += load_config(path).name == "tour"
        except ValueError as error:
            assert type(error) is ValueError and "\n" not in str(error)
    assert 0 < read < 600
