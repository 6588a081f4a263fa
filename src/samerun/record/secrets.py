"""What a record keeps of a command and of the environment. Records get attached to bug reports, and committed.

No list of secret-looking names is complete, so a value is kept only where it is plainly harmless. Any other becomes a
placeholder such as `[hidden:3f]`, which shows that the value has changed, but not what it is.
"""

from __future__ import annotations

import functools
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from samerun.record import credentials
from samerun.record.credentials import HIDDEN, PLACEHOLDER

DIGEST_KEY_VARIABLE = "SAMERUN_DIGEST_KEY"
"""Holds the key of `private_digest`. It is the same for all runs of one diagnosis, and is stored nowhere."""

_ROUNDS = 100_000
_SHORTEST_UNGUESSABLE = 20

_OPTION = re.compile(r"--?[^\W\d][\w.-]*")
_NAMED = re.compile(r"([-+~]{0,2}[^\W\d][\w.-]*=)([^=].*)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d{1,10}(\.\d*)?|\.\d+)(e[-+]?\d+)?%?", re.IGNORECASE)
_NAME_OR_PATH = re.compile(r"([a-z0-9]+://)?([\w./~+-]|\$\{?[A-Z_]+\}?|(?<=/)\*)*(:(\d{1,5}|True|False)\b[\w./-]*)*")
_PATH = re.compile(r"[/.~$].*/.*|[^A-Z+]*/[^A-Z+]*|.+\.[a-z][a-z0-9]{0,11}|python[\d.]*")
_PLAIN_WORD = re.compile(r"\d*|\w{0,5}|[^\W\dA-Z]+|[A-Z]{1,8}|([A-Z][a-z]+)+")
_LONGEST_WORD, _LONGEST_NAME, _LONGEST_PATH = 24, 64, 300
_NAMES_A_SETTING = re.compile(
    r"\b(m|model|arch|architecture|backbone|net|network|encoder|decoder|tokenizer|pretrained|data|dataset|task|env"
    r"|config|cfg|name|exp|experiment|project|run|tag|dir|folder|path|file|out|output|resume|checkpoint|ckpt|device"
    r"|type|dtype|precision|optim|optimizer|scheduler|loss|metric|split|mode|seed|strategy|backend|isa|conf"
    r"|teacher|student|repo|root|weights)$"
)
"""Only after such a name is `resnet50` known to be no password."""

_SHELL = re.compile(r"(ba|da|z|k)?sh")
_SHELL_WORD = re.compile(r"""[;&|\n<>()`]+|(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s;&|<>()`'"\\])+""", re.DOTALL)
_SHELL_OPERATOR = re.compile(r"[;&|\n<>()`]+|\$")


@functools.cache
def _placeholder(value: str) -> str:
    """The digest has no key, so that it is the same on every day and machine, and anyone can try guesses against it.

    It is therefore slow, and so short that it confirms none: one in 256 of all short values shares it.
    """
    if PLACEHOLDER.fullmatch(value):
        return value
    if HIDDEN in value:  # from a record that holds only a part of the value
        return HIDDEN
    import hashlib  # the probe seldom needs it

    size = 1 if len(value) < _SHORTEST_UNGUESSABLE else 2
    digest = hashlib.pbkdf2_hmac("sha256", value.encode("utf-8", "backslashreplace"), b"samerun", _ROUNDS, size)
    return f"[hidden:{digest.hex()}]"


def private_digest(text: str) -> str:
    """A digest of a script's variable, which may be a password. It can be compared only within one diagnosis."""
    import hashlib

    key = os.environ.get(DIGEST_KEY_VARIABLE, "").encode()
    return hashlib.blake2b(text.encode("utf-8", "backslashreplace"), digest_size=8, key=key).hexdigest()


def _is_readable(text: str) -> bool:
    return not credentials.scrambled_parts(text) and credentials.without_tokens(text, eager=True) == text


def _split(word: str) -> tuple[str, str]:
    """`--lr=0.1` gives `--lr=` and `0.1`. A word without a name gives an empty one."""
    found = _NAMED.fullmatch(word)
    return (found[1], found[2]) if found and not credentials.scrambled_parts(found[1]) else ("", word)


def _is_harmless_item(name: str, item: str) -> bool:
    inner_name, item = _split(item)
    if credentials.may_name_a_secret(name := inner_name or name):
        return False
    if _NUMBER.fullmatch(item):
        return True
    if len(item) > _LONGEST_PATH or not _NAME_OR_PATH.fullmatch(item) or not _is_readable(item):
        return False
    if _PATH.fullmatch(item):
        return True
    if _NAMES_A_SETTING.search(credentials.words_of(name)):
        return "/" in item or len(item) <= _LONGEST_NAME
    if name == "-p" or item.isdecimal():  # the usual short form of --password; a number too long for a setting
        return False
    return len(item) <= _LONGEST_WORD and all(map(_PLAIN_WORD.fullmatch, re.split(r"[-_.:/$]", item)))


def redact_value(name: str, value: str) -> str:
    """The value that follows this name if it is plainly harmless, and otherwise its placeholder."""
    if credentials.may_name_a_secret(name) or any(each in value for each in credentials.secret_variables()):
        return _placeholder(value)
    items = (value[1:-1] if value[:1] + value[-1:] in ("[]", "()") else value).split(",")
    if os.path.lexists(value) or all(_is_harmless_item(name, item.strip()) for item in items):
        return value
    return _placeholder(value)


def _is_option(word: str) -> bool:
    """After a single dash, a value may be joined to the name, as in `-phunter2`."""
    if not _OPTION.fullmatch(word) or not _is_readable(word):
        return False
    return word.startswith("--") or _is_harmless_item("", word)


def _is_shell_script(words: Sequence[str], at: int) -> bool:
    """Whether this word is the SCRIPT of `sh -c SCRIPT`."""
    follows_option = at > 1 and re.fullmatch(r"-[a-z]*c", words[at - 1]) is not None
    return follows_option and any(_SHELL.fullmatch(os.path.basename(word)) for word in words[max(0, at - 5) : at])


def _shell_words(script: str) -> list[str] | None:
    """Its words without their quotes, and its operators. None if a quote is not closed."""
    if _SHELL_WORD.sub("", script).strip():
        return None
    words = _SHELL_WORD.findall(script)
    return [each if _SHELL_OPERATOR.fullmatch(each) else "".join(shlex.split(each)) for each in words]


def redact_script(script: str) -> str:
    """A line for the shell, with only its harmless words left."""
    if (words := _shell_words(script)) is None:
        return _placeholder(script)
    pairs = zip(words, redact_command(words), strict=True)

    def shown(found: re.Match[str]) -> str:
        word, kept = next(pairs)
        if kept == word:
            return found[0]
        return kept if _shell_words(kept) == [kept] else shlex.quote(kept)

    return _SHELL_WORD.sub(shown, script)


def redact_command(command: Sequence[str]) -> list[str]:
    """The command as it is stored. A stored command stays as it is."""
    kept: list[str] = []
    option = ""  # the name that the following values belong to
    for at, word in enumerate(command):
        name, value = _split(word)
        secret_is_due = at > 0 and command[at - 1] == option and credentials.may_name_a_secret(option)
        if word == "--" or _SHELL_OPERATOR.fullmatch(word):
            kept.append(word)
            option = option if word in ("$", "(", "`") else ""
        elif _is_shell_script(command, at):
            kept.append(redact_script(word))
        elif secret_is_due and not re.match(r"--[a-z]|-[A-Za-z]$", word):
            kept.append(_placeholder(word))
        elif name:
            kept.append(name + redact_value(name, value))
            option = ""
        elif _is_option(word):
            kept.append(option := word)
        else:
            kept.append(redact_value(option if at else "name", word))
            if kept[-1] == word and not os.path.lexists(word) and credentials.may_name_a_secret(word.split(".")[-1]):
                option = word  # as in `--opts WANDB.API_KEY value`
    return kept


def same_value(first: str, second: str) -> bool:
    """Whether two stored values may stand for the same one. What is a path on one machine is hidden on another."""
    if first == second or HIDDEN in (first, second):
        return True
    is_one_hidden = bool(PLACEHOLDER.fullmatch(first)) != bool(PLACEHOLDER.fullmatch(second))
    return is_one_hidden and _placeholder(first) == _placeholder(second)


def same_command(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two stored commands may stand for the same one."""

    def same_word(at: int) -> bool:
        if same_value(first[at], second[at]):
            return True
        if _is_shell_script(first, at):
            ours, theirs = _shell_words(first[at]), _shell_words(second[at])
            return ours is not None and theirs is not None and same_command(ours, theirs)
        (name, value), (other_name, other_value) = _split(first[at]), _split(second[at])
        return name == other_name and same_value(value, other_value)

    return len(first) == len(second) and all(map(same_word, range(len(first))))


def redact_facts(facts: Mapping[str, str]) -> dict[str, str]:
    """Facts about a run as they are stored. The names of environment variables begin with `$`."""
    return {
        name: redact_value(name, value) if name.startswith("$") else value
        for name, value in facts.items()
        if not credentials.is_secret_name(name.lstrip("$"))
    }


def recorded_variables(environment: Mapping[str, str]) -> dict[str, str]:
    names = sorted(name for name in environment if name.startswith(credentials.RECORDED_PREFIXES))
    return redact_facts({f"${name}": environment[name] for name in names})


def redact(text: str) -> str:
    """Hide the secrets that can be recognised in a message."""
    return credentials.in_message(text)
