"""A model's config, as each of the two libraries reads and writes it."""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from samerun.checkpoints.stored import some
from samerun.errors import CheckpointError

FILE = "config.json"
FILES = (FILE, "model_config.json", "bert_config.json")
"""The second is that of older PaddleNLP, and the third that of Huawei's NeZha."""

_Fields = TypeVar("_Fields", bound=BaseModel)
_Size = Annotated[int, Field(ge=1)]
_Share = Annotated[float, Field(ge=0, le=1)]


class Library(enum.Enum):
    TRANSFORMERS = "transformers"
    PADDLENLP = "PaddleNLP"

    @property
    def other(self) -> Library:
        return Library.PADDLENLP if self is Library.TRANSFORMERS else Library.TRANSFORMERS


class Head(enum.Enum):
    """The values end the names of transformers' classes."""

    NONE = "Model"
    MASKED_LM = "ForMaskedLM"
    PRETRAINING = "ForPreTraining"
    SEQUENCE = "ForSequenceClassification"
    TOKEN = "ForTokenClassification"


class Architecture(BaseModel):
    """The settings that both libraries know. The defaults are those of transformers' BERT."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)

    model_type: Literal["bert", "ernie", "nezha"]
    vocab_size: _Size = 30522
    hidden_size: _Size = 768
    num_hidden_layers: Annotated[int, Field(ge=1, le=1000)] = 12
    num_attention_heads: _Size = 12
    intermediate_size: _Size = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: _Share = 0.1
    attention_probs_dropout_prob: _Share = 0.1
    classifier_dropout: _Share | None = None
    max_position_embeddings: _Size = 512
    type_vocab_size: _Size = 2
    initializer_range: float = 0.02
    layer_norm_eps: Annotated[float, Field(ge=0, le=1e-3)] = 1e-12  # the range that Paddle accepts
    pad_token_id: Annotated[int, Field(ge=0)] = 0
    tie_word_embeddings: bool = True
    id2label: dict[int, str | int] | None = None
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None
    use_task_id: bool = False
    task_type_vocab_size: _Size = 3
    max_relative_position: _Size = 64


_MODEL_TYPES = ("bert", "ernie", "nezha")
_ONLY_IN = {"use_task_id": "ernie", "task_type_vocab_size": "ernie", "max_relative_position": "nezha"}
_CLASS = re.compile(r"(?i)(bert|ernie|nezha)(Model|For\w+)")
_FIXED_EPSILON = 1e-12
"""PaddleNLP's ERNIE and NeZha use it, whatever `layer_norm_eps` says."""
_LONGEST_NEZHA_INPUT = 512
_ACTIVATIONS = ("gelu", "relu", "silu", "swish")
_NEZHA_ACTIVATIONS = (*_ACTIVATIONS, "gelu_new")
_WITHOUT_EFFECT = (
    *("architectures", "auto_map", "dtype", "torch_dtype", "_name_or_path", "name_or_path", "use_cache", "return_dict"),
    *("transformers_version", "paddlenlp_version", "label2id", "num_labels", "bos_token_id", "eos_token_id"),
    *("fuse", "pool_act", "task_id", "embedding_size", "enable_recompute", "gradient_checkpointing"),
)
"""Left out without a note. Those that can change the outputs are checked in `_demands`."""
NEZHA_SOURCE = "nezha.py"
_NEZHA_AUTO_MAP = {
    f"Auto{ending}": f"nezha.Nezha{ending.removeprefix('Model') or ending}"
    for ending in ("Config", "Model", *(f"Model{head.value}" for head in (Head.MASKED_LM, Head.SEQUENCE, Head.TOKEN)))
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}. Correct it, or fetch it again.") from None
    if not isinstance(fields, dict):
        raise CheckpointError(f"{path} holds no JSON object. Correct it, or fetch it again.")
    return fields


def json_bytes(fields: Any) -> bytes:
    return (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode("utf-8", "backslashreplace")


def validated(kind: type[_Fields], fields: Mapping[str, Any], path: Path) -> _Fields:
    """A null counts as a missing key."""
    try:
        return kind.model_validate({key: value for key, value in fields.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        key, value = ".".join(map(str, fault["loc"][:2])), shown(fault["input"])
        raise CheckpointError(f"{path}: {key} is {value}, which cannot be converted. {fault['msg']}.") from None


def shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:60]


def file_in(folder: Path) -> Path | None:
    return next((folder / name for name in FILES if (folder / name).is_file()), None)


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    """Older PaddleNLP saved a constructor's arguments, among which were those of the encoder's constructor."""
    if "init_class" not in fields:
        return fields
    positional = fields["init_args"] if isinstance(fields.get("init_args"), list) else []
    inner = next((each for each in (*positional, *map(fields.get, _MODEL_TYPES)) if isinstance(each, dict)), {})
    merged = {**inner, **fields, "architectures": [fields["init_class"]]}
    if encoder_class := _CLASS.fullmatch(str(inner.get("init_class"))):
        merged["model_type"] = encoder_class[1].lower()
    return {key: value for key, value in merged.items() if key not in ("init_class", "init_args", *_MODEL_TYPES)}


def _class_name(fields: Mapping[str, Any]) -> str | None:
    classes = fields.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else None


def _model_type(fields: Mapping[str, Any]) -> Any:
    """Older configs have none, and Huawei's call NeZha a BERT."""
    named = _class_name(fields) or "BertModel"
    kind = fields.get("model_type") or (found[1].lower() if (found := _CLASS.fullmatch(named)) else named)
    relative = fields.get("use_relative_position", "max_relative_position" in fields)
    return "nezha" if kind == "bert" and relative else kind


def is_known(path: Path) -> bool:
    return _model_type(_flattened(read_json(path))) in _MODEL_TYPES


def _demands(kind: str, library: Library, fields: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """The values that a setting may have for both libraries to compute the same. It may also be missing."""
    demands: dict[str, tuple[Any, ...]] = {
        "hidden_act": _NEZHA_ACTIVATIONS if kind == "nezha" else _ACTIVATIONS,
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
        "pruned_heads": ({},),
        "quantization_config": ({},),
        "tensor_parallel_degree": (1, -1),
    }
    if kind == "nezha":
        demands["use_relative_position"] = (True,)
    if library is Library.TRANSFORMERS:
        demands["auto_map"] = (_NEZHA_AUTO_MAP,) if kind == "nezha" else ({},)
        if kind != "bert":
            demands["layer_norm_eps"] = (_FIXED_EPSILON,)
    elif kind == "bert":
        demands |= {"pool_act": ("tanh",), "fuse": (False,)}
    elif fields.get("use_task_id"):
        demands["task_id"] = (0,)
    return demands


def _as_paddlenlp_reads(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    aliases = {"dropout": "classifier_dropout", "num_classes": "num_labels"}
    fields = {aliases.get(key, key): value for key, value in fields.items()}
    if kind == "nezha":
        return {"classifier_dropout": 0.1, **fields, "layer_norm_eps": _FIXED_EPSILON, "tie_word_embeddings": True}
    return {"type_vocab_size": 16, **fields} | ({"layer_norm_eps": _FIXED_EPSILON} if kind == "ernie" else {})


@dataclass(frozen=True)
class Config:
    path: Path
    architecture: Architecture
    class_name: str | None
    notes: tuple[str, ...]

    @property
    def head(self) -> Head | None:
        """The head that the class's name promises. None for any other class, and if no class is named."""
        found = _CLASS.fullmatch(self.class_name or "")
        return next((head for head in Head if found and head.value.lower() == found[2].lower()), None)


def read(path: Path, library: Library) -> Config:
    given = _flattened(read_json(path))
    if (kind := _model_type(given)) not in _MODEL_TYPES:
        raise CheckpointError(f"{path} describes a model of the type {shown(kind)}, and not BERT, ERNIE or NeZha.")
    demands = _demands(kind, library, given)
    for key, allowed in demands.items():
        if given.get(key) not in (None, *allowed):
            raise CheckpointError(
                f"{path}: {key} is {shown(given[key])}, and {library.other.value} would compute something else. "
                f"Only {' or '.join(map(shown, allowed))} can be converted."
            )
    fields = _as_paddlenlp_reads(kind, given) if library is Library.PADDLENLP else given
    defaults = {"vocab_size": 21128} if kind == "nezha" else {}
    ours = {key: value for key, value in fields.items() if _ONLY_IN.get(key, kind) == kind}
    architecture = validated(Architecture, {**defaults, **ours, "model_type": kind}, path)
    size, rest = divmod(architecture.hidden_size, architecture.num_attention_heads)
    if rest or (kind == "nezha" and size % 2):  # for an odd size, the two NeZhas have different sinusoids
        wanted = "an even" if kind == "nezha" else "a whole"
        raise CheckpointError(f"{path}: hidden_size / num_attention_heads must be {wanted} number.")

    notes = []
    if given.get("layer_norm_eps") not in (None, fields.get("layer_norm_eps")):
        notes.append(f"layer_norm_eps became {_FIXED_EPSILON}, which PaddleNLP uses in place of the config's value")
    if (
        kind == "nezha"
        and library is Library.TRANSFORMERS
        and architecture.max_position_embeddings > _LONGEST_NEZHA_INPUT
    ):
        notes.append(f"PaddleNLP's NeZha takes at most {_LONGEST_NEZHA_INPUT} tokens, whatever the config says")
    known = {*Architecture.model_fields, *demands, *_WITHOUT_EFFECT}
    if unknown := [key for key, value in fields.items() if key not in known and value is not None]:
        notes.append(f"left out of the config, since the model does not read them: {some(unknown, 8)}")
    return Config(path, architecture, _class_name(given), tuple(notes))


def class_name(kind: str, head: Head, library: Library) -> str:
    """Each library's NeZha has only one of the two heads that predict tokens."""
    if kind == "nezha" and head in (Head.MASKED_LM, Head.PRETRAINING):
        head = Head.MASKED_LM if library is Library.TRANSFORMERS else Head.PRETRAINING
    name = kind.title() + head.value
    if library is Library.PADDLENLP:
        return name.replace("Nezha", "NeZha").replace("PreTraining", "Pretraining")
    return name


def written(architecture: Architecture, head: Head, dtype: str, library: Library) -> dict[str, Any]:
    """Every setting is stated, since the libraries' defaults differ."""
    kind, labels = architecture.model_type, sorted((architecture.id2label or {}).items())
    stated = architecture.model_dump(exclude_none=True)
    fields = {key: value for key, value in stated.items() if _ONLY_IN.get(key, kind) == kind}
    fields |= {"architectures": [class_name(kind, head, library)], "dtype": dtype}
    if labels:
        fields["id2label"] = {number: str(label) for number, label in labels}
        fields["label2id"] = {str(label): number for number, label in labels}
    if kind == "nezha" and library is Library.PADDLENLP:
        return {"classifier_dropout": architecture.hidden_dropout_prob, **fields, "use_relative_position": True}
    return {**fields, "auto_map": _NEZHA_AUTO_MAP} if kind == "nezha" else fields
