"""Recognise passwords and tokens in running text and in source code, by their names and by their shapes."""

from __future__ import annotations

import functools
import os
import re

HIDDEN = "***"
PLACEHOLDER = re.compile(r"\[hidden:[0-9a-f]+\]")
"""What a record holds in place of an argument."""

# Settings that can change the bits. No other variable is recorded.
RECORDED_PREFIXES = (
    "OMP_", "MKL_", "OPENBLAS_", "KMP_", "GOMP_", "ONEDNN_", "DNNL_", "ATEN_", "CUBLAS", "CUDNN_",
    "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "NVIDIA_TF32", "NCCL_ALGO", "NCCL_PROTO", "TORCH_CUDNN",
    "TORCH_ALLOW_TF32", "PYTORCH_CUDA_ALLOC_CONF", "FLAGS_", "PYTHONHASHSEED", "WORLD_SIZE", "PADDLE_TRAINERS_NUM",
    "FLASH_ATTENTION_DETERMINISTIC",
)  # fmt: skip

_PIECE = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\x00-\x7f]+")
_SYLLABLES = re.compile(r"(?=.*[aeiouyAEIOUY])(?!.*[^aeiouyAEIOUY]{5})([A-Za-z][a-z]{2,}|[A-Z]{5,})|[^\x00-\x7f]+")

# These two search a name's words, in lower case and joined by spaces.
# "token" counts only at the end, so that --tokenizer and --max-tokens stay readable.
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|pass ?(phrase|code)|credential|密码|密钥|口令|令牌"
    r"|\b(pwd?|creds?|o?auth|authorization|bearer|cookies?|dsn|jwt)\b|\bpass$"
    r"|^(?!.*\b(pad|eos|bos|unk|mask|cls|sep|start|end) token$).*token( [0-9]+)?$"
    r"|(api|access|private|account|wandb|license) ?key|^key$"
)
_DOUBTFUL_NAME = re.compile(r"keys?$|\b(ak|sk|pat|sas|sig|signature|salt|pin|otp|login|session|webhook)$")

_ISSUED_TOKEN = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|api_org|gh[pousr]|npm|gsk|r8|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{16,}
      | (?:sk-|glpat-|github_pat_|wandb_v1_|xox[a-z]-|pypi-|ya29\.)(?=[\w-]{0,80}[A-Z0-9])[\w-]{16,}
      | (?:AKIA|ASIA|LTAI|AKID|AIza)[\w-]{12,}
      | eyJ[\w-]{8,}(?:\.[\w-]+){0,2}
    )""",
    re.VERBOSE | re.ASCII,
)
_LONG_RUN = re.compile(r"[\w+/-]{16,}={0,2}", re.ASCII)
_UNBROKEN = re.compile(r"[A-Za-z0-9]{20,}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_URL_LOGIN = re.compile(r"""(?<=://)(?:[^/@\s:]+:[^\s"']{1,200}|[^/\s"']+)(?=@)""")
_URL_QUERY = re.compile(r"""(://[^\s?"']{1,500}\?)[^\s"']+""")
_HEADER = re.compile(r"(\b(?:Bearer|(?i:authorization:) *\w+) +)(?![{$])[\w.~+/=-]{6,}")
_VALUE = re.compile(r"""'[^']*'|"[^"]*"|[^\s&;]+""")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=")
_OPTION = re.compile(r"(?<![\w.-])(--[\w.-]+) +(?![- ])")
_LABEL = re.compile(r"""(?<![\w.-])([\w.-]+)["']? *[:=：] *""")
_CODE = re.compile(r"[A-Za-z_.]+(?:[(),:`].*)?|[0-9]{1,3}\W*")
"""What follows `key=` in a call of `sorted`, for example."""

_LITERAL = r"""[rbfuRBFU]{0,2}(?:\"{3}.*?\"{3}|'{3}.*?'{3}|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
_TEXT_IN_CODE = re.compile(f"{_LITERAL}|#.*")
_NAME_BEFORE = re.compile(
    r"""(?<![\w.-])([\w.-]+)
    (?: (?:["']\]?)? \s* (?: :[\w\[\]|\ ]+= | [=!]= | [=:] )       # name = , "name": , name: str =
      | ["'] (?: , | \)\s*or | ,[^()]*\bdefault\s*= )               # getenv("NAME", , add_argument("--name", default=
    ) [\s(]* \Z""",
    re.VERBOSE,
)
_CALL_BEFORE = re.compile(r"(?<!\w)(\w+)(?:\s*=\s*)?\([^()]*\Z")
_NO_SECRET = re.compile(r"""\w*["'](.{0,3}|\[\w+\]|<.*>|\{[\w.]+\})["']""")
"""Too short for one, a tokenizer's special token, or a field of an f-string."""
_WORDS = re.compile(r"""\w*["']([A-Za-z][a-z_. /-]*|\w+(\.\w+)+|.*\{.*)["']""")
"""Words, the name of a parameter, or a template."""
_NAMES_A_DIGEST = re.compile(r"revision|commit|sha|md5|hash|checksum|digest", re.IGNORECASE)
_SHORTEST_SECRET, _SHORTEST_TOKEN, _LONGEST_WORD = 6, 16, 24
_CONTEXT = 200
"""How many characters before a string are searched for its name."""


def words_of(name: str) -> str:
    """`--hfToken` gives `hf token`."""
    return " ".join(_PIECE.findall(name)).lower()


def is_secret_name(name: str) -> bool:
    if name in ("PWD", "OLDPWD"):
        return False
    return name.endswith("_KEY") or _SECRET_NAME.search(words_of(name)) is not None


def may_name_a_secret(name: str) -> bool:
    """Also true of names such as `openai_key`, which look just like `text_key`."""
    return is_secret_name(name) or _DOUBTFUL_NAME.search(words_of(name)) is not None


def scrambled_parts(text: str) -> list[str]:
    """The runs of letters and digits that read like no name: they change case or kind often, and hold few words."""

    def is_scrambled(run: str) -> bool:
        pieces = _PIECE.findall(run)
        in_words = sum(len(piece) for piece in pieces if _SYLLABLES.fullmatch(piece[:40]))
        if len(run) >= _SHORTEST_TOKEN and in_words < len(run) / 2:
            return True
        if len(pieces) <= 3:
            return any(len(piece) > _LONGEST_WORD and piece.isascii() for piece in pieces)
        # A random string has a new piece every two characters. The more words a name has, the more pieces it may have.
        return len(run) > 5 and in_words < 0.75 * len(run) and len(run) + 2 * in_words < 7.5 * (len(pieces) - 1)

    return list(filter(is_scrambled, re.findall(r"[^\W_]+", text)))


def _is_camel_case(run: str) -> bool:
    words = filter(_SYLLABLES.fullmatch, re.findall(r"[A-Z][a-z]{2,15}", run))
    return sum(map(len, words)) > 0.55 * len(run)


def _is_token(run: str, *, eager: bool) -> bool:
    """Unless `eager`, spare what may be a digest, a temporary folder, or a class such as `MiniCPM5MoEModel`."""
    scrambled = "".join(scrambled_parts(run))
    if eager:
        is_unbroken = not all(map(_is_camel_case, _UNBROKEN.findall(run)))
        return is_unbroken or len(scrambled) >= _SHORTEST_TOKEN or _UUID.search(run) is not None
    return len(scrambled) >= _LONGEST_WORD and scrambled not in (scrambled.lower(), scrambled.upper())


@functools.cache
def _is_secret_variable(name: str, value: str) -> bool:
    if is_secret_name(name):
        return len(value) >= _SHORTEST_SECRET
    is_opaque = _LONG_RUN.fullmatch(value) and "/" not in value and _is_token(value, eager=True)
    return bool(is_opaque) and not name.startswith(RECORDED_PREFIXES) and not os.path.exists(value)


def secret_variables() -> list[str]:
    """The values of the secret environment variables, longest first, since one may contain another."""
    values = (value for name, value in os.environ.items() if _is_secret_variable(name, value))
    return sorted(values, key=len, reverse=True)


def without_tokens(text: str, *, eager: bool = False) -> str:
    """Hide what needs no name to be known as a secret: it has a token's shape, or is a secret variable's value."""
    if len(text) < _SHORTEST_SECRET:
        return text
    for value in secret_variables():
        text = text.replace(value, HIDDEN)
    text = _LONG_RUN.sub(lambda run: HIDDEN if _is_token(run[0], eager=eager) else run[0], text)
    text = _URL_LOGIN.sub(HIDDEN, _ISSUED_TOKEN.sub(HIDDEN, text))
    return _HEADER.sub(rf"\1{HIDDEN}", _URL_QUERY.sub(rf"\1{HIDDEN}", text))


def _without_named(text: str, pattern: re.Pattern[str]) -> str:
    pieces, end = [], 0
    for found in pattern.finditer(text):
        name = found[1]
        if found.start() < end or not may_name_a_secret(name) or not (value := _VALUE.match(text, found.end())):
            continue
        is_sort_key = name == "key" and text.endswith(("(", ", ", "`"), 0, found.start())
        may_be_code = is_sort_key or not is_secret_name(name)
        bare = value[0].strip("'\"")
        if bare.startswith(HIDDEN) or PLACEHOLDER.match(bare) or (may_be_code and _CODE.fullmatch(bare)):
            continue
        pieces += [text[end : found.end()], HIDDEN]
        end = value.end()
    return "".join(pieces) + text[end:]


def in_message(text: str) -> str:
    """Hide the secrets in a message. Digests stay, and so does whatever follows a colon."""
    return _without_named(_without_named(without_tokens(text), _ASSIGNMENT), _OPTION)


def in_users_text(text: str, *, eager: bool = True) -> str:
    """Hide the secrets in a string or a comment that the user wrote, which may hold JSON, YAML or a command."""
    return _without_named(_without_named(without_tokens(text, eager=eager), _LABEL), _OPTION)


def _is_secret_literal(literal: str, name: str, call: str) -> bool:
    if _NO_SECRET.fullmatch(literal):
        return False
    if is_secret_name(name) and name != "key":  # a sort has a key too
        return True
    if is_secret_name(call) or words_of(call).endswith("login"):
        return True
    return may_name_a_secret(name) and not _WORDS.fullmatch(literal)


def in_source(code: str) -> str:
    """Hide the secrets in lines of Python. Only strings and comments hold any: `key=len` is code, and stays."""

    def shown(found: re.Match[str]) -> str:
        text, before = found[0], code[max(0, found.start() - _CONTEXT) : found.start()]
        if text.startswith("#"):
            return "#".join(in_users_text(in_source(part)) for part in text.split("#"))  # it may be disabled code
        name, call = (each[1] if (each := at.search(before)) else "" for at in (_NAME_BEFORE, _CALL_BEFORE))
        if _is_secret_literal(text, name, call):
            return f'"{HIDDEN}"'
        return in_users_text(text[:-1], eager=not _NAMES_A_DIGEST.search(name)) + text[-1]

    # The second pass is for a line in the middle of a long string, which has no quotes.
    return without_tokens(_TEXT_IN_CODE.sub(shown, code))
