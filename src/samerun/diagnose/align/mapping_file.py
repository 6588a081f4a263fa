"""Read the file in which a user pairs parameters by hand."""

from __future__ import annotations

from pathlib import Path

from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from samerun.data import yaml_text
from samerun.data.text import read_lines
from samerun.record.align.mapping import MappingError

_LARGEST = 4 << 20
_MOST_NAMES = 10_000
"""For one parameter. YAML is parsed slowly, so a list that no model needs is refused before it is read whole."""
_FORM = "Each line gives a parameter of the port, then the reference's, as in: head.weight: classifier.weight"


def _names(path: Path, node: Node, key: Node) -> list[str]:
    parts = node.value if isinstance(node, SequenceNode) else [node]
    if not all(isinstance(part, ScalarNode) for part in parts):
        raise MappingError(f"{path}, line {node.start_mark.line + 1}: this is not a name or a list of names. {_FORM}")
    if not all(names := [part.value.strip() for part in parts]):
        raise MappingError(f"{path}, line {key.start_mark.line + 1}: a name is missing. To pair with nothing, give [].")
    return names


def read(path: Path) -> dict[str, list[str]]:
    """Read the pairs from YAML's nodes rather than its values, since a name such as `0.1` or `on` must stay text."""
    if path.is_file() and path.stat().st_size > _LARGEST:
        raise MappingError(f"{path} is too large for a mapping file. {_FORM}")
    text = "".join(f"{line}\n" for _, line in read_lines(path))
    try:
        root = yaml_text.compose(text, longest_list=_MOST_NAMES)
    except MarkedYAMLError as error:
        raise MappingError(f"{yaml_text.explain(error, str(path), text)} {_FORM}") from None
    except (YAMLError, ValueError, OverflowError, AssertionError):  # the last is for an unknown %YAML version
        raise MappingError(f"{path} cannot be read as YAML. {_FORM}") from None
    if not isinstance(root, MappingNode):
        raise MappingError(f"{path} holds no pairs.{yaml_text.hint(text)} {_FORM}")
    pairs: dict[str, list[str]] = {}
    for key, value in root.value:
        if len(names := _names(path, key, key)) != 1 or names[0] in pairs:
            problem = f"{names[0]} is given twice." if len(names) == 1 else _FORM
            raise MappingError(f"{path}, line {key.start_mark.line + 1}: {problem}")
        pairs[names[0]] = _names(path, value, key)
    return pairs
