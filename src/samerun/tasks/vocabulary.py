"""Load a tokenizer from a name, a folder or a bare vocabulary file, and tell one from another by content."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers
import xxhash

from samerun.checkpoints.paddlenlp import tokenizer as word_pieces
from samerun.checkpoints.paddlenlp.config import Library
from samerun.errors import ConfigError


def _from_vocabulary(path: Path) -> Any:
    try:
        vocabulary = word_pieces.read_vocabulary(path)
    except UnicodeDecodeError:
        raise ConfigError(f"tokenizer: {path} is not UTF-8 text with one token a line.") from None
    if missing := [token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if token not in vocabulary]:
        raise ConfigError(f"tokenizer: {path} lacks {', '.join(missing)}. It should hold one token a line.")
    cased = any(token != token.lower() and not token.startswith(("[", "<")) for token in vocabulary)
    return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=not cased)


def load_paddlenlp_tokenizer(folder: Path) -> Any:
    """The tokenizer that `samerun ckpt convert` would write for a PaddleNLP folder."""
    if (pieces := word_pieces.read(folder, Library.PADDLENLP)) is None:
        raise ConfigError(f"{folder} has no vocab.txt. Name a tokenizer as `tokenizer`.")
    with tempfile.TemporaryDirectory() as converted:
        for name, content in word_pieces.written(pieces, Library.TRANSFORMERS).items():
            Path(converted, name).write_bytes(content)
        return transformers.AutoTokenizer.from_pretrained(converted)


def load_tokenizer(source: str, model_config: Any = None) -> Any:
    path = Path(source)
    if path.is_file() and path.suffix != ".json":
        return _from_vocabulary(path)
    if path.is_file() and path.name not in ("tokenizer.json", "tokenizer_config.json"):
        raise ConfigError(f"tokenizer: {path} does not say which tokens are special. Give the tokenizer's folder.")
    folder = path.parent if path.is_file() else path
    if word_pieces.only_paddlenlp_reads(folder):
        return load_paddlenlp_tokenizer(folder)
    described = any((folder / name).exists() for name in ("tokenizer_config.json", "tokenizer.json", "config.json"))
    if (folder / "vocab.txt").is_file() and not described:
        return _from_vocabulary(folder / "vocab.txt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        str(folder) if path.exists() else source, config=model_config
    )
    # Where it finds no files, transformers makes up a tokenizer of nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) or tokenizer.pad_token_id is None:
        raise ConfigError(f"{source} has no tokenizer with a vocabulary and a padding token. Name one as `tokenizer`.")
    return tokenizer


def digest(tokenizer: Any) -> str:
    try:
        content = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    except Exception:  # written in Python, wholly or in part; `tokenizers` then raises a bare Exception
        settings = {name: value for name, value in tokenizer.init_kwargs.items() if isinstance(value, bool | int)}
        content = {"class": type(tokenizer).__name__, "vocabulary": tokenizer.get_vocab(), "settings": settings}
    return xxhash.xxh3_64_hexdigest(json.dumps([content, tokenizer.truncation_side], sort_keys=True).encode())
