"""Keep passwords and tokens out of records and reports, which get attached to bug reports."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

HIDDEN = "***"
# Whole words only, and "token" only at the end of a name, so that --tokenizer and --max-tokens stay readable.
_SECRET_NAME = re.compile(
    r"(^|[-_.])(secret|password|passwd|pass|pwd|credentials?|auth|authorization|cookie|apikey|dsn)($|[-_.])"
    r"|(?<!pad)(?<!eos)(?<!bos)(?<!unk)(?<!mask)(^|[-_.])token$"
    r"|(api|access|private|secret|wandb|license)[-_.]?key|(?-i:_KEY$)|^-*key$",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)=("[^"]*"|'[^']*'|[^\s&;]+)""")
_OPTION = re.compile(r"""(?<![\w-])(--[\w.-]+) +(?!-)("[^"]*"|'[^']*'|[^\s&;]+)""")
_SORT_KEY = re.compile(r"(?:(?<=\()|(?<=, ))key=[A-Za-z_][\w.]*(?:[(),:]|\s|$)")
_SHORTEST_SECRET = 6
_SHORTEST_OPAQUE = 16

# Settings that can change the bits. No other variable is recorded.
_RECORDED_PREFIXES = (
    "OMP_", "MKL_", "OPENBLAS_", "KMP_", "GOMP_", "ONEDNN_", "DNNL_", "ATEN_", "CUBLAS", "CUDNN_",
    "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "NVIDIA_TF32", "NCCL_ALGO", "NCCL_PROTO", "TORCH_CUDNN",
    "TORCH_ALLOW_TF32", "PYTORCH_CUDA_ALLOC_CONF", "FLAGS_", "PYTHONHASHSEED", "WORLD_SIZE", "PADDLE_TRAINERS_NUM",
)  # fmt: skip


def is_secret_name(name: str) -> bool:
    return name not in ("PWD", "OLDPWD") and _SECRET_NAME.search(name) is not None


def _looks_like_a_key(value: str) -> bool:
    """Long, mixing letters with digits, and neither a path nor a sentence."""
    return (
        len(value) >= _SHORTEST_OPAQUE
        and re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]+", value, re.ASCII) is not None
        and not os.path.exists(value)
    )


def redact(text: str) -> str:
    """Hide the values of secret environment variables, of secret options, and logins in URLs."""
    for name, value in os.environ.items():
        opaque = _looks_like_a_key(value) and not name.startswith(_RECORDED_PREFIXES)
        if len(value) >= _SHORTEST_SECRET and (is_secret_name(name) or opaque):
            text = text.replace(value, HIDDEN)
    text = _URL_LOGIN.sub(HIDDEN, text)
    for pattern, joint in ((_ASSIGNMENT, "="), (_OPTION, " ")):
        pieces, end = [], 0
        for match in pattern.finditer(text):
            if is_secret_name(match[1]) and not _SORT_KEY.match(text, match.start()):
                pieces.append(f"{text[end : match.start()]}{match[1]}{joint}{HIDDEN}")
                end = match.end()
        text = "".join(pieces) + text[end:]
    return text


def redact_command(command: Sequence[str]) -> list[str]:
    def is_secret_value(before: str, word: str) -> bool:
        return before.startswith("-") and "=" not in before and is_secret_name(before) and not word.startswith("-")

    pairs = zip(["", *command], command, strict=False)
    return [HIDDEN if is_secret_value(before, word) else redact(word) for before, word in pairs]


def recorded_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        f"${name}": redact(value)
        for name, value in sorted(environment.items())
        if name.startswith(_RECORDED_PREFIXES) and not is_secret_name(name)
    }
