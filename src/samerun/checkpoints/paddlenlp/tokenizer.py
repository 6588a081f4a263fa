"""The files of a WordPiece tokenizer, as each of the two libraries reads and writes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from samerun.checkpoints.paddlenlp.config import Library, json_bytes, read_json, validated
from samerun.checkpoints.stored import guarded, some
from samerun.errors import CheckpointError

_VOCABULARY, _PIPELINE, _SETTINGS = "vocab.txt", "tokenizer.json", "tokenizer_config.json"
_SPECIAL, _ADDED = "special_tokens_map.json", "added_tokens.json"
FILES = (_VOCABULARY, _PIPELINE, _SETTINGS, _SPECIAL, _ADDED)

_PADDLENLP_CLASSES = ("ErnieTokenizer", "NeZhaTokenizer")
_BERT_CLASSES = ("BertTokenizer", "BertTokenizerFast", *_PADDLENLP_CLASSES)
_GENERAL_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
"""These do whatever tokenizer.json says."""
_INPUTS = ["input_ids", "token_type_ids", "attention_mask"]
_NO_LIMIT = 10**9
_MOST_GAPS = 100_000
"""A token that vocab.txt lists twice leaves a number unused."""
_WORDS = {"type": "BertPreTokenizer"}
_SYMBOL = "[\\p{S}\u00ad\u00b2\u00b5\u00ba\u00d8\u014b\u01b1\u3007]"
"""PaddleNLP makes each of these a word of its own, as BERT does only with punctuation."""
_WORDS_AND_SYMBOLS = {
    "type": "Sequence",
    "pretokenizers": [
        _WORDS,
        {"type": "Split", "pattern": {"Regex": _SYMBOL}, "behavior": "Isolated", "invert": False},
    ],
}

_Token = Annotated[str, BeforeValidator(lambda token: token.get("content") if isinstance(token, dict) else token)]


class Settings(BaseModel):
    """The keys of tokenizer_config.json that both libraries know, with the defaults of both."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    unk_token: _Token = "[UNK]"
    sep_token: _Token = "[SEP]"
    pad_token: _Token = "[PAD]"
    cls_token: _Token = "[CLS]"
    mask_token: _Token = "[MASK]"
    additional_special_tokens: list[_Token] | None = Field(
        default=None, validation_alias=AliasChoices("additional_special_tokens", "extra_special_tokens")
    )
    model_max_length: Annotated[int | None, BeforeValidator(lambda most: None if _unlimited(most) else most)] = None
    padding_side: Literal["left", "right"] | None = None
    truncation_side: Literal["left", "right"] | None = None
    do_basic_tokenize: Literal[True] = Field(default=True, exclude=True)
    never_split: list[str] = Field(default=[], max_length=0, exclude=True)

    @property
    def special_tokens(self) -> list[str]:
        named = (self.pad_token, self.unk_token, self.cls_token, self.sep_token, self.mask_token)
        return list(dict.fromkeys((*named, *(self.additional_special_tokens or ()))))


def _unlimited(length: Any) -> bool:
    return isinstance(length, int | float) and length > _NO_LIMIT


@dataclass(frozen=True)
class WordPieces:
    settings: Settings
    vocabulary: Mapping[str, int]
    added: Mapping[str, int]
    """The tokens that come after the vocabulary."""
    splits_symbols: bool

    @property
    def ids(self) -> dict[str, int]:
        return {**self.vocabulary, **self.added}


def read_vocabulary(path: Path) -> dict[str, int]:
    """A token that is listed twice has its later number, in both libraries."""
    # Only a line feed ends a token: BERT's Chinese vocabulary holds other kinds of line break.
    tokens = path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n").split("\n")
    return {token: number for number, token in enumerate(tokens)}


def _json_if_any(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _class_name(fields: Mapping[str, Any]) -> Any:
    return fields.get("init_class") or fields.get("tokenizer_class") or "BertTokenizer"


def only_paddlenlp_reads(folder: Path) -> bool:
    """Whether the folder names a tokenizer class that transformers does not have."""
    return not (folder / _PIPELINE).exists() and _class_name(_json_if_any(folder / _SETTINGS)) in _PADDLENLP_CLASSES


def _settings(folder: Path, fields: dict[str, Any], pipeline: Mapping[str, Any]) -> Settings:
    fields = {key: value for key, value in (fields | _json_if_any(folder / _SPECIAL)).items() if value not in ({}, [])}
    if (name := _class_name(fields)) in _PADDLENLP_CLASSES:
        fields |= {"strip_accents": None, "tokenize_chinese_chars": True}  # these classes ignore both
    elif name in _GENERAL_CLASSES:
        normalizer = pipeline.get("normalizer") or {}
        keys = {"do_lower_case": "lowercase", "tokenize_chinese_chars": "handle_chinese_chars"}
        fields |= {ours: normalizer.get(key) for ours, key in (keys | {"strip_accents": "strip_accents"}).items()}
    return validated(Settings, fields, folder / _SETTINGS)


def _added(folder: Path, fields: Mapping[str, Any], pipeline: Mapping[str, Any]) -> dict[str, int]:
    """transformers has listed the added tokens in three places over time. PaddleNLP has only the oldest."""
    listed = [{**token, "id": int(number)} for number, token in (fields.get("added_tokens_decoder") or {}).items()]
    listed += pipeline.get("added_tokens", [])
    if whole_words := [token["content"] for token in listed if token.get("single_word")]:
        raise CheckpointError(f"{folder}: PaddleNLP has no tokens with single_word, as {some(whole_words)} are.")
    return _json_if_any(folder / _ADDED) | {token["content"]: token["id"] for token in listed}


def _check(pieces: WordPieces, added: Mapping[str, int], folder: Path) -> None:
    special, size = pieces.settings.special_tokens, len(pieces.vocabulary)
    if lacking := [token for token in special if token not in pieces.ids]:
        raise CheckpointError(f"the vocabulary in {folder} lacks {some(lacking)}. It should hold one token a line.")
    numbers = set(pieces.vocabulary.values())
    if len(numbers) < size or not all(type(number) is int and 0 <= number < size + _MOST_GAPS for number in numbers):
        raise CheckpointError(f"the vocabulary in {folder} does not number its tokens from 0, each once.")
    if broken := [repr(token) for token in pieces.vocabulary if "\n" in token or "\r" in token]:
        raise CheckpointError(f"{folder}: {_VOCABULARY} cannot hold a token with a line break, as {some(broken)}.")
    if doubled := [token for token in added if token in pieces.vocabulary and token not in special]:
        raise CheckpointError(
            f"{folder}: {some(doubled)} was added to a vocabulary that has it, which PaddleNLP ignores."
        )
    if sorted(pieces.added.values()) != list(range(size, size + len(pieces.added))):
        raise CheckpointError(
            f"{folder}: the vocabulary has {size} tokens, but the numbers of the added tokens {some(pieces.added)} do "
            f"not go on from {size}. Note that a blank line in {_VOCABULARY} counts as a token."
        )


def _check_pipeline(pieces: WordPieces, pipeline: Mapping[str, Any], path: Path) -> None:
    ours = _pipeline(pieces)
    for step in ("normalizer", "pre_tokenizer", "model", "post_processor"):
        if pipeline.get(step) != ours[step]:
            raise CheckpointError(
                f"{path}: its {step} is not BERT's, so PaddleNLP's tokenizer would give other tokens."
            )


def read(folder: Path, library: Library) -> WordPieces | None:
    """None if the folder holds no tokenizer."""
    fields, pipeline = _json_if_any(folder / _SETTINGS), _json_if_any(folder / _PIPELINE)
    if (name := _class_name(fields)) not in (*_BERT_CLASSES, *_GENERAL_CLASSES):
        raise CheckpointError(f"{folder / _SETTINGS} names {name}, and only BERT's kind of tokenizer is converted.")
    if not pipeline and not (folder / _VOCABULARY).is_file():
        return None
    by_pipeline = bool(pipeline) and (library is Library.TRANSFORMERS or not (folder / _VOCABULARY).is_file())
    with guarded(folder / (_PIPELINE if by_pipeline else _VOCABULARY)):
        if by_pipeline and pipeline["model"].get("type", "WordPiece") != "WordPiece":
            raise CheckpointError(f"{folder / _PIPELINE} holds a {pipeline['model']['type']} model, and not WordPiece.")
        try:
            vocabulary = dict(pipeline["model"]["vocab"]) if by_pipeline else read_vocabulary(folder / _VOCABULARY)
        except UnicodeDecodeError:
            raise CheckpointError(f"{folder / _VOCABULARY} is not UTF-8 text with one token a line.") from None
        added = _added(folder, fields, pipeline if by_pipeline else {})
        # PaddleNLP saves no tokenizer.json. Where its folder has one, that is how the model was trained.
        splits_symbols = (
            pipeline.get("pre_tokenizer") == _WORDS_AND_SYMBOLS if pipeline else library is Library.PADDLENLP
        )
        beyond = {token: number for token, number in added.items() if token not in vocabulary}
        pieces = WordPieces(_settings(folder, fields, pipeline), vocabulary, beyond, splits_symbols)
        _check(pieces, added, folder)
    if name in _GENERAL_CLASSES:
        _check_pipeline(pieces, pipeline, folder / _PIPELINE)
    return pieces


def _pipeline(pieces: WordPieces) -> dict[str, Any]:
    """The content of tokenizer.json."""
    settings, ids = pieces.settings, pieces.ids
    special, start, end = settings.special_tokens, settings.cls_token, settings.sep_token

    def added(token: str) -> dict[str, Any]:
        matching = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": token not in special}
        return {"id": ids[token], "content": token, **matching, "special": token in special}

    def segment(text: str, number: int) -> list[dict[str, Any]]:
        return [{"Sequence": {"id": text, "type_id": number}}, {"SpecialToken": {"id": end, "type_id": number}}]

    first = [{"SpecialToken": {"id": start, "type_id": 0}}, *segment("A", 0)]
    return {
        "version": "1.0",
        "added_tokens": [added(token) for token in sorted({*special, *pieces.added}, key=ids.__getitem__)],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.tokenize_chinese_chars,
            "strip_accents": settings.strip_accents,
            "lowercase": settings.do_lower_case,
        },
        "pre_tokenizer": _WORDS_AND_SYMBOLS if pieces.splits_symbols else _WORDS,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": first,
            "pair": [*first, *segment("B", 1)],
            "special_tokens": {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in (start, end)},
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": settings.unk_token,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": pieces.vocabulary,
        },
    }


def _lines(vocabulary: Mapping[str, int]) -> bytes:
    """A number without a token gets a copy of the next token, which that token's own line then overrides."""
    lines: list[str] = []
    for token in sorted(vocabulary, key=vocabulary.__getitem__):
        lines += [token] * (vocabulary[token] + 1 - len(lines))
    return "".join(f"{token}\n" for token in lines).encode("utf-8", "backslashreplace")


def written(pieces: WordPieces, library: Library, *, with_mask: bool = True) -> dict[str, bytes]:
    """The files by name. PaddleNLP's tokenizers return an attention mask only if their settings ask for one."""
    general = library is Library.TRANSFORMERS and pieces.splits_symbols
    settings = pieces.settings.model_dump(exclude_none=True)
    settings["tokenizer_class"] = _GENERAL_CLASSES[0] if general else _BERT_CLASSES[0]
    if with_mask:
        settings["model_input_names"] = _INPUTS
    files = {_VOCABULARY: _lines(pieces.vocabulary), _PIPELINE: json_bytes(_pipeline(pieces))}
    if pieces.added and library is Library.PADDLENLP:
        files[_ADDED] = json_bytes(pieces.added)
    return files | {_SETTINGS: json_bytes(settings)}
