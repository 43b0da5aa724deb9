"""Study configs: the built-in TOML defaults, overlaid by a user's file and then by single settings."""

import difflib
import importlib
import math
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec

from telicjax.studies.catalog import builtin_studies
from telicjax.studies.study import File, Study, StudyConfig

_MAX_BYTES = 2**20


class Setup(NamedTuple):
    """A study's name and its checked settings."""

    name: str
    config: StudyConfig

    @property
    def files(self) -> dict[str, Path]:
        """The input files, by setting."""
        named = {
            key: getattr(self.config, key) for key, kind in _kinds(type(self.config)).items() if kind == File
        }
        return {key: Path(value) for key, value in named.items() if value}


def study_module(name: Any) -> Study:
    """The code of a built-in study."""
    if not isinstance(name, str) or name not in builtin_studies():
        raise ValueError(f"there is no study named {name!r}{_nearest(str(name), builtin_studies())}")
    return cast(Study, importlib.import_module(f"telicjax.studies.{name.replace('-', '_')}"))


def load_config(study: str | Path, settings: Mapping[str, Any] | Iterable[str] = ()) -> Setup:
    """`study` is a built-in name or a TOML file; `settings` is a mapping or `KEY=VALUE` strings."""
    path = Path(study)
    from_file = str(study) not in builtin_studies() and (path.suffix.lower() == ".toml" or path.is_file())
    own = _read(path) if from_file else {"study": str(study)}
    name = own["study"]
    kind = study_module(name).Config
    kinds = _kinds(kind)
    for key, value in own.items():
        if kinds.get(key) == File and isinstance(value, str) and value:
            own[key] = str(path.parent / os.path.expanduser(value))  # noqa: PTH111 (Path's version raises on ~nobody)
    values = builtin_studies()[name] | own
    del values["study"], values["description"]
    values |= settings if isinstance(settings, Mapping) else dict(_parse(text, kinds) for text in settings)
    for key, value in values.items():
        if key not in kinds:
            raise ValueError(f"study {name} has no setting {key!r}{_nearest(key, kinds)}")
        if kinds[key] == File and isinstance(value, Path):
            value = values[key] = str(value)
        _check(key, value, kinds[key])
    try:
        return Setup(name, msgspec.convert(values, kind))
    except msgspec.ValidationError as error:
        raise ValueError(f"study {name}: {error}") from None


def _kinds(kind: type[StudyConfig]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}


def _nearest(word: str, known: Iterable[str]) -> str:
    return f"; the nearest is {difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]!r}"


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path}: a config has at most {_MAX_BYTES:,} bytes")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    if "study" not in values:
        raise ValueError(f'{path} must say which study it is for, as in study = "tour"')
    return values


def _parse(text: str, kinds: dict[str, Any]) -> tuple[str, Any]:
    """The first reading that suits the setting: as TOML, as a list without its brackets, or as plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise ValueError(f"a setting must be KEY=VALUE, not {text!r}")
    readings = []
    for spelling in (value, f"[{value}]"):
        try:
            readings.append(tomllib.loads(f"value = {spelling}")["value"])
        except (tomllib.TOMLDecodeError, RecursionError):
            continue
    readings += [value, [part.strip() for part in value.split(",")]]
    return key, next((reading for reading in readings if _suits(reading, kinds.get(key, Any))), readings[0])


def _suits(value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    return True


def _check(key: str, value: Any, kind: Any) -> None:
    shown = f"setting {key} = {value!r:.60}"
    if any(
        isinstance(item, float) and math.isnan(item)
        for item in (value if isinstance(value, list) else [value])
    ):
        raise ValueError(f"{shown}: NaN is not allowed")
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{shown}: {error}") from None
