"""Sections of settings that refuse what they do not know, with messages that name the key and the way out."""

from __future__ import annotations

import difflib
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from samerun.errors import ConfigError

S = TypeVar("S", bound=BaseModel)

_ELSEWHERE_CALLED = {
    "learning_rate": "lr",
    "max_grad_norm": "clip",
    "grad_clip": "clip",
    "lr_scheduler_type": "schedule",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "micro_batch",
    "save_steps": "save_every",
    "save_total_limit": "keep",
    "eval_steps": "eval_every",
    "dev": "valid",
    "bf16": "precision",
    "fp16": "precision",
    "metric_for_best_model": "best_by",
    "early_stopping_patience": "patience",
}
"""Names that people bring from other trainers, and that no spelling distance would find."""


def _no_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_no_truth_value)]
Number = Annotated[float, BeforeValidator(_no_truth_value), Field(allow_inf_nan=False)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
NotNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections_in(argument)


def _keys(section: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (name,)
        for inner in _sections_in(field.annotation):
            yield from ((name, *rest) for rest in _keys(inner))


def _suggest(unknown: tuple[str, ...], known: Sequence[tuple[str, ...]], prefix: tuple[str, ...]) -> str:
    word = unknown[-1].lower().replace("-", "_").rpartition(".")[2]
    word = _ELSEWHERE_CALLED.get(word, word)
    siblings = [key for key in known if key[:-1] == unknown[:-1]]
    for candidates, cutoff in ((siblings, 1.0), (known, 1.0), (siblings, 0.6), (known, 0.75)):
        by_word = {key[-1]: key for key in sorted(candidates, key=len, reverse=True)}
        if close := difflib.get_close_matches(word, by_word, 1, cutoff):
            return f"Did you mean {'.'.join(prefix + by_word[close[0]])}?"
    return f"The keys here are: {', '.join(key[-1] for key in siblings)}."


def _describe(error: Mapping[str, Any], section: type[BaseModel], prefix: tuple[str, ...]) -> str:
    key = ".".join(map(str, prefix + error["loc"]))
    if error["type"] == "extra_forbidden":
        unknown = tuple(part for part in error["loc"] if isinstance(part, str))
        return f"{key} is not a setting. {_suggest(unknown, list(_keys(section)), prefix)}"
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["type"] in ("model_type", "dict_type"):
        return f"{key} is {error['input']!r:.80}, but should hold keys and values."
    cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if cause.startswith("should"):
        return f"{key} is {error['input']!r:.80}, but {cause}."
    return f"{key}: {cause}." if key else f"{cause}."


def validated(section: type[S], values: object, name: str | None = None, context: Any = None) -> S:
    """Raises one ConfigError that lists every fault."""
    try:
        return section.model_validate(values, context=context)
    except ValidationError as failure:
        prefix = () if name is None else (name,)
        raise ConfigError("\n".join(_describe(error, section, prefix) for error in failure.errors())) from None
