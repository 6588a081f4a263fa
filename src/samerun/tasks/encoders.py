"""Find a transformers encoder and its tokenizer as a config names them, and build, load and save it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import difflib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy
import safetensors
import torch
import transformers
from pydantic import AfterValidator, ValidationInfo

from samerun.checkpoints.own import WEIGHTS_FILE
from samerun.checkpoints.paddlenlp import folder as paddlenlp
from samerun.checkpoints.paddlenlp.config import Library
from samerun.checkpoints.stored import Stored, some
from samerun.errors import CheckpointError, ConfigError
from samerun.models import dropout, nezha
from samerun.tasks.config import TaskConfig, nearby
from samerun.tasks.vocabulary import load_paddlenlp_tokenizer, load_tokenizer
from samerun.training.folder import MODEL_FOLDER, RESULT_FILE

_NOT_ARCHITECTURE = ("_name_or_path", "architectures", "auto_map", "transformers_version", "model_type", "dtype")
_NAMES_SHOWN = 4
_MOST_UNKNOWN = 0.2


def _name_or_path(name: str, info: ValidationInfo) -> str:
    if (path := nearby(name, info)).exists():
        return str(path)
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or name.endswith((".txt", ".json")):
        raise ValueError(f"there is no {path}. Paths are relative to the config")
    return name


NameOrPath = Annotated[str, AfterValidator(_name_or_path)]


class EncoderConfig(TaskConfig):
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "train": {},
        "optimizer": {"lr": 5e-5, "warmup": 0.1, "schedule": "linear", "clip": 1.0},
    }

    model: NameOrPath
    pretrained: bool = True
    tokenizer: NameOrPath | None = None
    architecture: dict[str, Any] | None = None


@contextlib.contextmanager
def _loading(key: str, source: str) -> Iterator[None]:
    """Explain any failure to load. transformers and the hub raise errors of many unrelated types."""
    try:
        yield
    except ConfigError:
        raise
    except CheckpointError as error:
        raise ConfigError(f"{key}: {error}") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        hint = "" if Path(source).exists() else " It is no folder here, so it was looked for on the Hugging Face hub."
        raise ConfigError(f"{key}: {source} cannot be used: {cause}{hint}") from error


def _quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _in_paddlenlp(source: str) -> paddlenlp.Model | None:
    return paddlenlp.Model.open(Path(source)) if paddlenlp.is_paddlenlp(Path(source)) else None


def _stored_config(source: str, in_paddlenlp: paddlenlp.Model | None = None) -> Any:
    if in_paddlenlp:
        return transformers.AutoConfig.for_model(**in_paddlenlp.settings_for(Library.TRANSFORMERS))
    settings, _ = nezha.NezhaConfig.get_config_dict(source)
    return nezha.load_config(source) if nezha.is_nezha(settings) else transformers.AutoConfig.from_pretrained(source)


def _own_tokenizer(source: str, config: Any, in_paddlenlp: paddlenlp.Model | None) -> Any:
    return load_paddlenlp_tokenizer(in_paddlenlp.folder) if in_paddlenlp else load_tokenizer(source, config)


def _as_tensor(stored: Stored) -> torch.Tensor:
    return torch.tensor(numpy.array(stored.read(), numpy.float32, order="C"))


def _from_pretrained(
    auto_class: Any, source: str, in_paddlenlp: paddlenlp.Model | None, config: Any, **options: Any
) -> Any:
    """The model, and transformers' account of the loading."""
    options |= {"config": config, "output_loading_info": True}
    if in_paddlenlp is None:
        model, loaded = auto_class.from_pretrained(source, **options)
        # The weights still lie in the mapped file, at any offset, and CPU kernels round differently with the alignment.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        return model, loaded
    with torch.device("meta"):  # only a model's own class takes weights in place of a folder
        model_class = type(auto_class.from_config(copy.deepcopy(config)))
    state = {name: _as_tensor(each) for name, each in in_paddlenlp.tensors_for(Library.TRANSFORMERS).items()}
    return model_class.from_pretrained(None, state_dict=state, **options)


def _overridden(stored: Any, overrides: Mapping[str, Any]) -> Any:
    kind = overrides.get("model_type", stored.model_type)
    if kind not in transformers.CONFIG_MAPPING:
        raise ConfigError(f"architecture.model_type is {kind!r}, which transformers does not know.")
    cls = transformers.CONFIG_MAPPING[kind]
    aliases, settings = cls.attribute_map, {n: v for n, v in stored.to_dict().items() if n not in _NOT_ARCHITECTURE}
    known = {**(settings if cls is type(stored) else {}), **cls().to_dict(), **aliases}
    if cls is not type(stored):
        settings = {aliases.get(name, name): value for name, value in settings.items() if name in known}
    for name, value in overrides.items():
        if name not in known:
            close = "".join(f" Did you mean {word}?" for word in difflib.get_close_matches(name, known, 1))
            raise ConfigError(f"architecture.{name} is not a setting of {kind}.{close}")
        if name != "model_type":
            settings[aliases.get(name, name)] = value
    return cls(**settings)


def _listed(names: Any) -> str:
    return some(sorted(names), _NAMES_SHOWN)


@dataclass(frozen=True)
class Encoder:
    source: str
    pretrained: bool
    config: Any
    tokenizer: Any
    say: Callable[[str], None]
    in_paddlenlp: paddlenlp.Model | None = None
    """The model, if `source` is a folder of PaddleNLP's, which transformers cannot load."""

    @classmethod
    def open(cls, config: EncoderConfig, max_length: int, say: Callable[[str], None]) -> Encoder:
        """Find the model's config and tokenizer. No weights are read yet."""
        _quieten()
        source = config.model
        if (Path(source) / RESULT_FILE).is_file() and (Path(source) / MODEL_FOLDER).is_dir():  # a whole run's folder
            source = str(Path(source) / MODEL_FOLDER)
        with _loading("model", source):
            config_suffices = not config.pretrained and (Path(source) / transformers.CONFIG_NAME).is_file()
            in_paddlenlp = None if config_suffices else _in_paddlenlp(source)
            stored = _stored_config(source, in_paddlenlp)
        with _loading("architecture", json.dumps(config.architecture, default=str)):
            architecture = _overridden(stored, config.architecture) if config.architecture else stored
        with _loading("tokenizer" if config.tokenizer else "model", config.tokenizer or source):
            named = config.tokenizer
            tokenizer = load_tokenizer(named) if named else _own_tokenizer(source, stored, in_paddlenlp)
        encoder = cls(source, config.pretrained, architecture, tokenizer, say, in_paddlenlp)
        encoder._fit_vocabulary(resize=config.tokenizer is not None and "vocab_size" not in (config.architecture or {}))
        encoder._check_length(max_length)
        return encoder

    def _fit_vocabulary(self, *, resize: bool) -> None:
        size = max(self.tokenizer.get_vocab().values()) + 1
        if resize and not self.pretrained:
            self.config.vocab_size = size
        if size > self.config.vocab_size:
            raise ConfigError(
                f"The tokenizer has {size:,} tokens, but the model's vocab_size is {self.config.vocab_size:,}. "
                "Use the model's own tokenizer, or set pretrained: false and leave vocab_size out."
            )
        if not self.pretrained:
            self.config.pad_token_id = self.tokenizer.pad_token_id

    def _check_length(self, max_length: int) -> None:
        positions = getattr(self.config, "max_position_embeddings", None) or max_length
        if "roberta" in self.config.model_type or self.config.model_type in ("camembert", "mpnet"):
            positions -= (self.config.pad_token_id or 0) + 1  # these count positions from after the padding's id
        if max_length > positions:
            raise ConfigError(f"data.max_length is {max_length}, but the model takes at most {positions} tokens.")

    @property
    def takes_token_types(self) -> bool:
        return bool(getattr(self.config, "type_vocab_size", 0) > 1)

    def warn_of_unknown(self, share: float) -> None:
        if share > _MOST_UNKNOWN:
            self.say(f"warning: the tokenizer does not know {share:.0%} of the tokens. Is it for this language?")

    def facts(self) -> dict[str, Any]:
        settings = {name: value for name, value in self.config.to_dict().items() if name not in _NOT_ARCHITECTURE}
        return {"architecture": settings | {"model_type": self.config.model_type}}

    def build(self, auto_class: Any) -> Any:
        with _loading("model", self.source):
            if not self.pretrained:
                return dropout.speed_up(auto_class.from_config(copy.deepcopy(self.config), dtype=torch.float32))
            model, loaded = _from_pretrained(
                auto_class,
                self.source,
                self.in_paddlenlp,
                copy.deepcopy(self.config),
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
            )
        in_encoder = set(map(id, model.base_model.parameters()))
        encoder = {name for name, parameter in model.named_parameters() if id(parameter) in in_encoder}
        reshaped = {name for name, *_ in loaded["mismatched_keys"]}
        if reshaped & encoder or encoder <= set(loaded["missing_keys"]):
            fault = f"other shapes for {_listed(reshaped & encoder)}" if reshaped & encoder else "other names"
            raise ConfigError(
                f"model: the weights of {self.source} do not fit this architecture: they have {fault}. "
                "To draw new weights, set pretrained: false."
            )
        if drawn := {*loaded["missing_keys"], *reshaped}:
            self.say(f"newly drawn, since {self.source} does not hold them: {_listed(drawn)}")
        return dropout.speed_up(model)

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        if self.tokenizer.is_fast:  # it remembers its last call, and there was none if the tokens were cached
            self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.save_pretrained(folder)

    def limited_to(self, max_length: int) -> Encoder:
        """Saved like this, the tokenizer makes other libraries cut a text where the training did."""
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.model_max_length = max_length
        return dataclasses.replace(self, tokenizer=tokenizer)

    @classmethod
    def load(cls, folder: Path, auto_class: Any, *, on_cpu: bool = False) -> tuple[Encoder, Any]:
        """What `save` wrote, ready to predict."""
        _quieten()
        source = str(folder)
        config = _stored_config(source, in_paddlenlp := _in_paddlenlp(source))
        model, loaded = _from_pretrained(auto_class, source, in_paddlenlp, config)
        if loaded["missing_keys"]:
            raise ValueError(f"its weights lack {_listed(loaded['missing_keys'])}")
        encoder = cls(source, True, config, _own_tokenizer(source, config, in_paddlenlp), print, in_paddlenlp)
        return encoder, model.to("cuda" if not on_cpu and torch.cuda.is_available() else "cpu").eval()

    def saved_tensor(self, name: str) -> torch.Tensor:
        """A tensor of a head that `save` wrote with the model, and that transformers' class does not have."""
        if self.in_paddlenlp:
            return _as_tensor(self.in_paddlenlp.weights.tensors[name])
        with safetensors.safe_open(Path(self.source, WEIGHTS_FILE), "pt") as file:
            return file.get_tensor(name)
