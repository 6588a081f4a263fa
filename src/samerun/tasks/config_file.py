"""Read a YAML config, and apply `--set` to it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from samerun.data.text import read_lines
from samerun.data.yaml_text import ShallowScanner, hints
from samerun.errors import ConfigError

_MOST_CHARACTERS = 1_000_000
_MOST_VALUES = 100_000
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")
"""The other surrogates stand for the bytes of a file name that is not UTF-8."""
_SCALARS = {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "null": r"~|null|Null|NULL|",
    "merge": r"<<",
}
"""Close to YAML 1.2. In PyYAML's 1.1, `5e-5` is text, `no` is false, `010` is 8, and `2024-01-01` is a date."""


class _Loader(yaml.SafeLoader, ShallowScanner):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    _nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > _MOST_VALUES:
            raise ValueError(f"it has over {_MOST_VALUES:,} values")
        return super().compose_node(parent, index)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MOST_VALUES:  # each `<<` can double it
            raise ValueError(f"its aliases expand to more than {_MOST_VALUES:,} values")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        first = {key.value: key for key in reversed(keys)}
        for key in keys:
            if first[key.value] is not key:
                problem = f"{key.value} is given twice, first on line {first[key.value].start_mark.line + 1}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# PaddleOCR's configs have this tag. It makes a plain list here.
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"])
for _name, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_name}", re.compile(f"^(?:{_pattern})$"), None)


def _unshared(value: Any, budget: list[int]) -> Any:
    """A copy in which no two keys share a section through an alias, so that `--set` changes only one."""
    budget[0] -= 1
    if budget[0] < 0:
        raise ValueError(f"its aliases expand to more than {_MOST_VALUES:,} values")
    if isinstance(value, str) and (half := _HALF_A_CHARACTER.search(value)):
        raise ValueError(f"{half[0]!r} is half of a character. Write the character itself")
    if isinstance(value, dict):
        return {_unshared(str(key), budget): _unshared(part, budget) for key, part in value.items()}
    return [_unshared(part, budget) for part in value] if isinstance(value, list) else value


def _parse(text: str, source: str) -> Any:
    try:
        return _unshared(yaml.load(text, _Loader), [_MOST_VALUES])
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise ConfigError(f"{source}{line}: {error.problem}.{hints(text, error.problem)}") from None
    except (LookupError, TypeError, AttributeError):  # from PyYAML's constructors
        raise ConfigError(f"{source} has a value that does not fit its tag, such as !!int. Remove the tag.") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise ConfigError(f"{source} cannot be read as YAML: {str(error).partition(chr(10))[0]}.") from None


def _holder_of(name: str, items: list[Any]) -> Any:
    """The item of a list that has this key, as PaddleOCR's transforms do."""
    return next((item for item in items if isinstance(item, dict) and name in item), items)


def _override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not all(parts := re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")):
        raise ConfigError(f"--set {override} is not of the form KEY=VALUE, as in --set train.steps=10.")
    section: Any = values
    for depth, part in enumerate(parts):
        index: Any = part
        section = _holder_of(part, section) if isinstance(section, list) else section
        if isinstance(section, list) and part.isdecimal() and int(part) < len(section):
            index = int(part)
        elif not isinstance(section, dict):
            raise ConfigError(f"--set {override}: {'.'.join(parts[:depth])} has no key {part}.")
        elif section.get(part) is None or isinstance(section[part], bool):
            section[part] = {}
        if depth == len(parts) - 1:
            section[index] = _parse(text, f"--set {override}")
        section = section[index]


def overridden(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        _override(values, override)
    return values


def read(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > _MOST_CHARACTERS:
        raise ConfigError(f"{path} is too large for a config. Give the YAML file that names the data.")
    values = _parse("".join(f"{line}\n" for _, line in read_lines(path)), str(path))
    if not isinstance(values, dict):
        raise ConfigError(f"{path} holds no keys and values. A config begins like this: task: mlm")
    return overridden(values, overrides)


def with_defaults(values: Mapping[str, Any], defaults: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """`defaults` is by section. A section that is left empty counts as not given."""
    merged = dict(values)
    for name, section in defaults.items():
        if (given := values.get(name)) is None or isinstance(given, dict):
            merged[name] = {**section, **(given or {})}
    return merged
