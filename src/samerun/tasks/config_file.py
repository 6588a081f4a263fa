"""Read a YAML config, and apply `--set` to it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from samerun.data import yaml_text
from samerun.data.text import read_lines
from samerun.errors import ConfigError

_MOST_CHARACTERS = 1_000_000
_MOST_VALUES = 100_000
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")
"""The other surrogates stand for the bytes of a file name that is not UTF-8."""
_TAG = "tag:yaml.org,2002:"
_STAYS_TEXT = {"timestamp": r"\d.+", "value": "=", "int": r"[-+]?[0_].+", "float": r"[-+]?\.\D+|.*_.*"}
"""By YAML type. A sheet, column or folder may be named `01` or `2024-05-01`, and no setting is a date or infinite."""


def _prepare(root: Any) -> None:
    """Refuses repeated keys and runaway aliases, and gives each node the type that it has in a config."""
    waiting = [root]
    for _ in range(_MOST_VALUES):
        if not waiting:
            return
        node = waiting.pop()
        kind = str(node.tag).removeprefix(_TAG)
        if isinstance(node, MappingNode):
            _refuse_repeats([key for key, _ in node.value if isinstance(key, ScalarNode)])
            waiting += [part for pair in node.value for part in pair]
        elif isinstance(node, SequenceNode):
            waiting += node.value
            if kind == "python/tuple":  # in PaddleOCR's configs
                node.tag = f"{_TAG}seq"
        elif kind in _STAYS_TEXT and re.fullmatch(_STAYS_TEXT[kind], node.value):
            node.tag = f"{_TAG}str"
        if len(waiting) > _MOST_VALUES:
            break
    raise ValueError(f"its aliases expand to more than {_MOST_VALUES:,} values")


def _refuse_repeats(keys: list[ScalarNode]) -> None:
    """The library's own check skips a section that merges another with `<<`."""
    lines: dict[str, int] = {}
    for key in keys:
        if key.value in lines:
            problem = f"{key.value} is given twice, first on line {lines[key.value]}"
            raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        lines[key.value] = key.start_mark.line + 1


def _unshared(value: Any) -> Any:
    """A copy in which no two keys share a section through an alias, so that `--set` changes only one."""
    if isinstance(value, str) and (half := _HALF_A_CHARACTER.search(value)):
        raise ValueError(f"{half[0]!r} is half of a character. Write the character itself")
    if isinstance(value, dict):
        return {_unshared(str(key)): _unshared(part) for key, part in value.items()}
    return [_unshared(part) for part in value] if isinstance(value, list) else value


def _parse(text: str, source: str) -> Any:
    try:
        if (root := yaml_text.compose(text, _MOST_VALUES)) is None:
            return None
        _prepare(root)
        return _unshared(YAML(typ="safe", pure=True).constructor.construct_document(root))
    except MarkedYAMLError as error:
        raise ConfigError(yaml_text.explain(error, source, text)) from None
    except (LookupError, TypeError, AttributeError):  # from the library's constructors
        raise ConfigError(f"{source} has a value that does not fit its tag, such as !!int. Remove the tag.") from None
    except (YAMLError, ValueError, OverflowError, RecursionError, AssertionError) as error:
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
