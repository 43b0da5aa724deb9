"""Study configs: the built-in TOML defaults, overlaid by a user's file and then by single settings."""

import contextlib
import difflib
import importlib
import math
import os
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
from msgspec.inspect import IntType, ListType, LiteralType, TupleType, type_info

from telicjax.studies.runtime.catalog import builtin_studies
from telicjax.studies.runtime.study import File, Source, Study, StudyConfig

_MAX_BYTES = 2**20
# How alike two names must be, from 0 to 1, for one to pass as a misspelling of the other.
_LEAST_LIKENESS = 0.6


class Setup(NamedTuple):
    """A study's name and its checked settings."""

    name: str
    config: StudyConfig

    @property
    def files(self) -> dict[str, Path]:
        """The input files, by setting."""
        values = [(key, kind, getattr(self.config, key)) for key, kind in _kinds(type(self.config)).items()]
        files = {key: Path(value) for key, kind, value in values if kind == File and value}
        # A source's own setting stays part of the run's identity, for the name of its function.
        sources = [(key, value) for key, kind, value in values if kind == Source and ".py:" in value]
        return files | {f"{key} file": Path(value.rpartition(":")[0]) for key, value in sources}


def study_module(name: object) -> Study:
    """The code of a built-in study."""
    if not isinstance(name, str) or name not in builtin_studies():
        raise ValueError(f"there is no study named {name!r}{_nearest(str(name), builtin_studies())}")
    (path,) = Path(__file__).parents[1].glob(f"*/{name.replace('-', '_')}.py")
    return cast(Study, importlib.import_module(f"telicjax.studies.{path.parent.name}.{path.stem}"))


def load_config(study: str | Path, settings: Mapping[str, object] | Iterable[str] = ()) -> Setup:
    """`study` is a built-in name or a TOML file; `settings` is a mapping or `KEY=VALUE` strings."""
    path = Path(study)
    from_file = str(study) not in builtin_studies() and (path.suffix.lower() == ".toml" or path.is_file())
    own = _read(path) if from_file else {"study": str(study)}
    name = own["study"]
    kind = study_module(name).Config
    kinds = _kinds(kind)
    for key, value in own.items():
        kind_of, text = kinds.get(key), value if isinstance(value, str) else ""
        if (kind_of == File and text) or (kind_of == Source and ".py:" in text):
            own[key] = str(path.parent / os.path.expanduser(value))  # noqa: PTH111 (Path's version raises on ~nobody)
    values = builtin_studies()[name] | own
    del values["study"], values["description"]
    values |= settings if isinstance(settings, Mapping) else dict(_parse(text, kinds) for text in settings)
    for key, value in values.items():
        if key not in kinds:
            raise ValueError(f"study {name} has no setting {key!r}{_nearest(key, kinds)}")
        values[key] = _checked(key, value, kinds[key])
    try:
        return Setup(name, msgspec.convert(values, kind))
    except msgspec.ValidationError as error:
        raise ValueError(f"study {name}: {error}") from None


def _kinds(kind: type[StudyConfig]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}


def _nearest(word: str, known: Collection[str]) -> str:
    """The end of a message: the likeliest meaning of a word or, if none is likely, every choice."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=_LEAST_LIKENESS)
    return f"; the nearest is {close[0]!r}" if close else f"; the choices are {', '.join(known)}"


def read_toml(path: Path, hint: str = "") -> dict[str, Any]:
    """A config file's content. `hint` ends the message if it is not TOML."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path}: a config has at most {_MAX_BYTES:,} bytes")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}{hint}") from None


def _read(path: Path) -> dict[str, Any]:
    hint = "" if path.suffix.lower() == ".toml" else "; a map goes after --map"
    values = read_toml(path, hint)
    if "study" not in values:
        raise ValueError(f'{path} must say which study it is for, as in study = "tour"{hint}')
    return values


def _parse(text: str, kinds: dict[str, Any]) -> tuple[str, object]:
    """The first reading that suits the setting: as TOML, as a list without its brackets, or as plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise ValueError(f"a setting must be KEY=VALUE, not {text!r}")
    readings = []
    for spelling in (value, f"[{value}]"):
        with contextlib.suppress(tomllib.TOMLDecodeError, RecursionError):
            readings.append(tomllib.loads(f"value = {spelling}")["value"])
    readings += [value, [part.strip() for part in value.split(",")]]
    kind = kinds.get(key, Any)
    if isinstance(type_info(kind), ListType | TupleType):
        # If none suits, the message is then about the items, and not about their missing brackets.
        readings = [reading for reading in readings if isinstance(reading, list)]
    return key, next((reading for reading in readings if not _fault(reading, kind)), readings[0])


def _checked(key: str, value: object, kind: object) -> object:
    if kind == File and isinstance(value, Path):
        return str(value)
    # TOML reads 1e6 as a float.
    if isinstance(type_info(kind), IntType) and isinstance(value, float) and value.is_integer():
        value = int(value)
    if fault := _fault(value, kind):
        raise ValueError(f"setting {key} = {value!r:.60}: {fault}")
    return value


def _fault(value: object, kind: Any) -> str | None:
    """Why the value does not suit the setting, if it does not."""
    if any(isinstance(item, float) and math.isnan(item) for item in _items(value)):
        return "NaN is not allowed"
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        info = type_info(kind)
        item = info.item_type if isinstance(info, ListType) else info
        choices = ", ".join(map(str, item.values)) if isinstance(item, LiteralType) else ""
        return f"{error}; the choices are {choices}" if choices else str(error)
    return None


def _items(value: object) -> Iterator[object]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), list | tuple | dict):
            pending += item.values() if isinstance(item, dict) else item
        else:
            yield item
