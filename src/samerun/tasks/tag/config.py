"""The config of the task `tag`. Its defaults depend on the kind of model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from samerun.data.options import ReadOptions
from samerun.tasks.config import Column, DataFiles, TaskConfig
from samerun.tasks.config_file import with_defaults
from samerun.tasks.encoders import EncoderConfig
from samerun.tasks.tag import lexicon
from samerun.training.sections import Whole

_LSTM_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "train": {"epochs": 20},
    "optimizer": {"lr": 8e-3, "warmup": 0.05, "schedule": "linear"},
}
_LSTM_DECAY = 0.1
"""The LSTM's default weight decay, for AdamW only. As an L2 penalty it would be far too strong."""
_CRF_RATE = 1e-2
"""The CRF's own learning rate. At an encoder's rate, the transitions would hardly leave zero."""
_ENCODER_DEFAULTS = with_defaults(
    {"optimizer": {"groups": [{"match": "crf.*", "lr": _CRF_RATE}]}}, EncoderConfig.defaults
)


def _only(columns: object) -> object:
    return columns[0] if isinstance(columns, list) and len(columns) == 1 else columns


class TagData(DataFiles):
    text: Annotated[Column | None, BeforeValidator(_only)] = None
    label: Column | None = None
    split_words: bool = False
    """Split words into characters, each with a tag of its own."""
    max_length: Annotated[Whole, Field(ge=4)] = 128
    """The length of an encoder's window, in tokens, the special ones included."""

    @model_validator(mode="after")
    def _no_keys_of_tables(self) -> TagData:
        for key in ReadOptions.model_fields:
            if key != "encoding" and getattr(self, key) is not None:
                raise ValueError(f"{key} is for tables, and has no effect on a file with a token a line. Remove it")
        return self


class Config(EncoderConfig):
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = TaskConfig.defaults

    data: TagData

    @model_validator(mode="before")
    @classmethod
    def _with_the_models_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("model") != lexicon.NAME:
            return with_defaults(values, _ENCODER_DEFAULTS)
        if values.get("tokenizer") is not None:
            raise ValueError(f"{lexicon.NAME} has no tokenizer: its vocabulary comes from data.train. Remove that key")
        values = {"guard": True} | with_defaults(values, _LSTM_DEFAULTS)
        if (
            isinstance(optimizer := values["optimizer"], dict)
            and str(optimizer.get("name", "adamw")).lower() == "adamw"
        ):
            optimizer.setdefault("weight_decay", _LSTM_DECAY)
        return values

    @field_validator("model", mode="wrap")
    @classmethod
    def _our_name_is_no_folder(cls, name: object, as_source: ValidatorFunctionWrapHandler) -> Any:
        return name if name == lexicon.NAME else as_source(name)
