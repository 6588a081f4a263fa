"""Read a model's folder of either library, and write it as the other's."""

from __future__ import annotations

import functools
import importlib.resources
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.checkpoints import folders, formats, own, writing
from samerun.checkpoints.formats import paddle_pickle, safe_tensors
from samerun.checkpoints.paddlenlp import config, tokenizer, weights
from samerun.checkpoints.paddlenlp.config import Architecture, Config, Head, Library
from samerun.checkpoints.paddlenlp.weights import ModelWeights
from samerun.checkpoints.stored import Stored, some
from samerun.checkpoints.writing import Converted, Output
from samerun.errors import CheckpointError

_PADDLE_FILE = "model_state.pdparams"
_TORCH_FILE = "pytorch_model.bin"
_LAYOUTS = {Library.TRANSFORMERS: "torch", Library.PADDLENLP: "paddle"}
_POOLING = "1_Pooling/config.json"
_CARDS = ("samerun.json", "tagger.json")
_SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", _POOLING)
"""A model of `samerun train` takes these and its card along, so that it is whole when it is converted back."""


@dataclass(frozen=True)
class _WeightsFile:
    path: Path
    parts: tuple[Path, ...]
    tensors: Mapping[str, Stored]
    library: Library | None
    """None if the names are not those of BERT's family, or if they are one library's and the layout is the other's."""

    @classmethod
    def read(cls, path: Path) -> _WeightsFile:
        document = formats.read(path)
        entries = document.tree if isinstance(document.tree, dict) else {}
        tensors = {name: each for name, each in entries.items() if isinstance(name, str) and isinstance(each, Stored)}
        library = weights.library_of(tensors) if len(tensors) == len(entries) else None
        if library and document.layout not in (None, _LAYOUTS[library]):
            library = None
        return cls(path, document.parts, tensors, library)


def _weights_files(folder: Path) -> list[Path]:
    """In the order in which the libraries look. PaddleNLP downloads a released model under that model's name."""
    names = (
        f"{name}{index}" for name in (own.WEIGHTS_FILE, _TORCH_FILE, _PADDLE_FILE) for index in ("", ".index.json")
    )
    if usual := [folder / name for name in names if (folder / name).is_file()]:
        return usual
    others = sorted(folder.glob("[!.]*.pdparams"))
    return others if len(others) == 1 else []


def is_paddlenlp(folder: Path) -> bool:
    """Whether a folder holds a model that PaddleNLP can load and transformers cannot."""
    files = _weights_files(folder) if config.file_in(folder) else []
    if not files or any(file.name.startswith(_TORCH_FILE) for file in files):
        return False
    if not files[0].name.startswith(own.WEIGHTS_FILE):
        return True
    try:
        return _WeightsFile.read(files[0]).library is Library.PADDLENLP
    except CheckpointError:  # transformers will say what is wrong with the file
        return False


def _folder_of(path: Path) -> Path:
    """A model's folder is named by itself, by its weights, or by the run that saved it."""
    if path.is_file():
        return path.parent
    return path / "model" if not config.file_in(path) and (path / "model").is_dir() else path


def _weights_of(path: Path, folder: Path) -> _WeightsFile:
    files = [_WeightsFile.read(file) for file in ([path] if path.is_file() else _weights_files(folder))]
    if not files:
        raise CheckpointError(f"{folder} holds no {own.WEIGHTS_FILE} and no {_PADDLE_FILE}. Name the file of weights.")
    if len({file.library for file in files} - {None}) > 1:
        names = some(file.path.name for file in files)
        raise CheckpointError(f"{folder} holds weights for both libraries: {names}. Name the file to convert.")
    return files[0]


@dataclass(frozen=True)
class Model:
    """A config and weights that fit each other. The tensors are still on disk."""

    folder: Path
    library: Library
    config: Config
    weights: ModelWeights
    weights_files: tuple[Path, ...]

    @classmethod
    def open(cls, path: Path) -> Model:
        folder = _folder_of(path)
        if (config_file := config.file_in(folder)) is None:
            state = f"{folder} holds no {config.FILE}" if path.exists() else f"{path} does not exist"
            raise CheckpointError(f"{state}. Name a model's folder, or that of a finished run.")
        file = _weights_of(path, folder)
        if file.library is None:
            raise CheckpointError(
                f"{file.path} holds no BERT, ERNIE or NeZha as transformers or PaddleNLP saves them, and only those "
                "are converted as folders. To convert the weights alone, name a file such as NAME.pdparams."
            )
        settings = config.read(config_file, file.library)
        tensors = weights.read(file.tensors, settings, file.library, file.path)
        return cls(folder, file.library, settings, tensors, (file.path, *file.parts))

    @functools.cached_property
    def architecture(self) -> Architecture:
        """PaddleNLP's users often pass the number of labels on loading, so the config may not have it."""
        architecture, count = self.config.architecture, self.weights.labels
        if count is None:
            return architecture
        labels = architecture.id2label or {number: f"LABEL_{number}" for number in range(count)}
        if sorted(labels) != list(range(count)):
            raise CheckpointError(
                f"{self.config.path}: id2label should number the classifier's {count} outputs from 0."
            )
        return architecture.model_copy(update={"id2label": labels})

    @property
    def notes(self) -> list[str]:
        return [*self.config.notes, *self.weights.notes]

    def settings_for(self, library: Library) -> dict[str, Any]:
        return config.written(self.architecture, self.weights.head, self.weights.tensors[weights.WORDS].dtype, library)

    def tensors_for(self, library: Library) -> dict[str, Stored]:
        return weights.written(self.weights, self.architecture, library)


def _require_known_head(model: Model) -> None:
    name, foreign = model.config.class_name, model.weights.foreign
    heads = "Only the encoder is converted, alone or with a head for masked tokens or for classifying texts or tokens"
    if name and model.config.head is None:
        raise CheckpointError(f"{model.config.path} names the class {name}. {heads}.")
    if weights.CLASSIFIER in foreign and model.weights.labels is None:
        classes = (
            config.class_name(model.architecture.model_type, h, model.library) for h in (Head.SEQUENCE, Head.TOKEN)
        )
        raise CheckpointError(
            f"{model.config.path} does not say whether the classifier is for texts or for tokens. "
            f"Set its architectures to {' or '.join(f'[{config.shown(each)}]' for each in classes)}."
        )
    if foreign:
        raise CheckpointError(f"{model.weights_files[0]} holds {some(foreign)}, which would be lost. {heads}.")


def _weights_output(model: Model, path: Path) -> Output:
    target = model.library.other
    tensors, name = model.tensors_for(target), model.settings_for(target)["architectures"][0]
    holds = f"{len(tensors)} tensors, for {name} of {target.value}"
    if target is Library.PADDLENLP:
        return Output(path, holds, functools.partial(paddle_pickle.write, state=tensors))
    return Output(path, holds, lambda draft: safe_tensors.write(draft, tensors, "torch", ordered=False, settings={}))


def _file_output(path: Path, holds: str, content: bytes) -> Output:
    def write(draft: Path) -> None:
        draft.write_bytes(content)

    return Output(path, holds, write)


def _tokenizer_outputs(model: Model, dst: Path) -> tuple[list[Output], list[str]]:
    if (pieces := tokenizer.read(model.folder, model.library)) is None:
        return [], [f"{model.folder} holds no tokenizer, so none was written"]
    target, architecture = model.library.other, model.architecture
    # Without a mask, PaddleNLP's BERT and ERNIE hide the config's padding token, and its NeZha hides nothing.
    finds_padding = (
        architecture.model_type != "nezha" and pieces.ids[pieces.settings.pad_token] == architecture.pad_token_id
    )
    files = tokenizer.written(pieces, target, with_mask=target is Library.TRANSFORMERS or not finds_padding)
    notes = []
    if not pieces.splits_symbols:
        notes.append(
            "PaddleNLP's tokenizer ends a word at a symbol outside ASCII, as in 30℃ or ￥200, and this model's does "
            "not. For the same tokens there too, serve with tokenizers.Tokenizer.from_file on tokenizer.json"
        )
    return [_file_output(dst / name, "the tokenizer", content) for name, content in files.items()], notes


def _copies(model: Model, dst: Path) -> Iterator[Output]:
    if any((model.folder / name).is_file() for name in _CARDS):
        for name in (*_CARDS, *_SENTENCE_FILES):
            if (model.folder / name).is_file():
                yield _file_output(dst / name, "a copy", (model.folder / name).read_bytes())
    if model.architecture.model_type == "nezha" and model.library is Library.PADDLENLP:
        source = importlib.resources.files("samerun.models") / config.NEZHA_SOURCE
        yield _file_output(dst / config.NEZHA_SOURCE, "the code, for trust_remote_code=True", source.read_bytes())


def _folder_notes(model: Model, src: Path, written: set[str]) -> Iterator[str]:
    if model.folder == src / "model" and (src / "best").is_dir():
        yield f"{model.folder} is the run's last model. For its best one, convert {src / 'best'}"
    if model.library is Library.TRANSFORMERS and Path(_POOLING).parent.name in written:
        yield f"PaddleNLP's class does not pool. A sentence's vector is its first output, pooled as {_POOLING} says"
    used = {*written, *tokenizer.FILES, config.NEZHA_SOURCE, model.config.path.name}
    used |= {path.name for path in model.weights_files}
    if left := [path.name for path in folders.entries(model.folder) if path.name not in used]:
        yield f"files left out: {some(left, 8)}"


def _require_no_other_model(dst: Path, written: set[str]) -> None:
    """A library would load such files together with the new ones, or in their place."""
    if dst.exists() and not dst.is_dir():
        raise CheckpointError(f"{dst} is a file. Name a folder to write the model to.")
    read_on_loading = (*config.FILES, *tokenizer.FILES, *_CARDS, *_SENTENCE_FILES)
    present = folders.entries(dst) if dst.is_dir() else []
    others = [path for path in present if formats.may_be_one(path) or path.name in read_on_loading]
    if stale := [path.name for path in others if path.name not in written]:
        raise CheckpointError(f"{dst} holds files of another model: {some(stale)}. Choose another folder.")


def convert(src: Path, dst: Path, *, force: bool = False) -> Converted:
    """Write the model of one library as a folder of the other."""
    model = Model.open(src)
    _require_known_head(model)
    target = model.library.other
    notes = [*model.notes, *weights.remarks(model.weights, model.architecture, target)]
    tokenizer_files, tokenizer_notes = _tokenizer_outputs(model, dst)
    # The first output takes its name last, so a new folder has no config until it is whole.
    outputs = [
        _file_output(dst / config.FILE, "the config", config.json_bytes(model.settings_for(target))),
        _weights_output(model, dst / (_PADDLE_FILE if target is Library.PADDLENLP else own.WEIGHTS_FILE)),
        *tokenizer_files,
        *_copies(model, dst),
    ]
    written = {output.path.relative_to(dst).parts[0] for output in outputs}
    _require_no_other_model(dst, written)
    notes += [*tokenizer_notes, *_folder_notes(model, src, written)]
    writing.write(outputs, keep=(model.config.path, *model.weights_files), force=force)
    return Converted({output.path: output.holds for output in outputs}, tuple(notes))


def is_for_paddlenlp(path: Path) -> bool:
    """Whether a path names a BERT, ERNIE or NeZha of transformers, which has a counterpart in PaddleNLP."""
    folder = _folder_of(path)
    if (config_file := config.file_in(folder)) is None:
        return False
    try:
        file = _weights_of(path, folder) if config.is_known(config_file) else None
    except CheckpointError:
        return False
    # Weights with Paddle's internal names came from a Paddle model of the user's own, and go back to it as they are.
    return bool(file and file.library is Library.TRANSFORMERS and not any(t.internal for t in file.tensors.values()))


def convert_weights(src: Path, dst: Path, *, force: bool = False) -> Converted:
    """Write only the weights of such a model, under PaddleNLP's names."""
    model = Model.open(src)
    _require_known_head(model)
    notes = [*model.weights.notes, *weights.remarks(model.weights, model.architecture, Library.PADDLENLP)]
    notes.append("these are the weights alone. For the config and the tokenizer too, name a folder to write to")
    output = _weights_output(model, dst)
    writing.write([output], keep=model.weights_files, force=force)
    return Converted({dst: output.holds}, tuple(notes))
