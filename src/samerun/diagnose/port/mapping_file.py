"""Read the file in which a user pairs parameters by hand."""

from __future__ import annotations

from pathlib import Path

import yaml

from samerun.data.text import read_lines
from samerun.data.yaml_text import ShallowScanner, hints
from samerun.record.porting.mapping import MappingError

_LARGEST = 4 << 20
_FORM = "Each line gives a parameter of the port, then the reference's, as in: head.weight: classifier.weight"


class _Loader(yaml.BaseLoader, ShallowScanner):
    deepest = 2


def _names(path: Path, node: yaml.Node) -> list[str]:
    parts = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(part, yaml.ScalarNode) for part in parts):
        raise MappingError(f"{path}, line {node.start_mark.line + 1}: this is not a name or a list of names. {_FORM}")
    if not all(names := [part.value.strip() for part in parts]):
        raise MappingError(
            f"{path}, line {node.start_mark.line + 1}: a name is missing. To pair with nothing, give []."
        )
    return names


def read(path: Path) -> dict[str, list[str]]:
    """It is composed and not loaded, since a name such as `0.1` or `on` must stay text."""
    if path.is_file() and path.stat().st_size > _LARGEST:
        raise MappingError(f"{path} is too large for a mapping file. {_FORM}")
    text = "".join(f"{line}\n" for _, line in read_lines(path))
    try:
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MappingError(f"{path}{line}: {error.problem}.{hints(text, error.problem)} {_FORM}") from None
    except (yaml.YAMLError, RecursionError):
        raise MappingError(f"{path} cannot be read as YAML. {_FORM}") from None
    if not isinstance(root, yaml.MappingNode):
        raise MappingError(f"{path} holds no pairs.{hints(text)} {_FORM}")
    pairs: dict[str, list[str]] = {}
    for key, value in root.value:
        if len(names := _names(path, key)) != 1 or names[0] in pairs:
            problem = f"{names[0]} is given twice." if len(names) == 1 else _FORM
            raise MappingError(f"{path}, line {key.start_mark.line + 1}: {problem}")
        pairs[names[0]] = _names(path, value)
    return pairs
