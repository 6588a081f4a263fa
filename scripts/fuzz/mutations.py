"""Spoil a file: its bytes, or one value within its structure, so that the fault gets past the outer checks."""

import contextlib
import gzip
import io
import itertools
import json
import pickle
import pickletools
import re
import zipfile
import zlib
from random import Random

import yaml

ODD_VALUES = (
    *(None, True, False, 0, 1, -1, 2, 255, 2**31, 2**63 - 1, 2**64, 10**400, 0.5, -0.0, 1e308, 1e-320),
    *(float("nan"), float("inf"), "", " ", "text", "0", "-1", "中文", "\udcff", "\ud83d", "a\0b", "a\nb", "..", "²"),
    *("x" * 5000, "9" * 5000, [], [[]], [None], [0], [1, 2], ["a", "b"], [[1, 2], [3]], {}, {"a": 1}, {"": {}}),
)
_PIECES = (
    *(text.encode() for text in "\"'\\,;|\t\n\r \0[]{}:#*&!<>-.019e%=/_，：　\ufeff\u2028\x85²"),
    *(b"\r\n", b'""', b"\n\n", b"- ", b"? ", b"<<: ", b"&a ", b"*a", b"!!int ", b"!!binary ", b"!!set ", b"!!bool "),
    *(b"!!timestamp ", b"!!float ", b"NaN", b"1e999", b"null", b"\\ud800", b"B-", b"sep=", b"0,", b'{"a":', b"[{"),
    *(b"\xff", b"\xff" * 4, b"\xff" * 8, bytes(4), b"\x80", b"\xff\xfe", b"\xe4\xb8"),
)
_MANY = (3, 100, 2000, 60_000)
"""The last is enough to show a pattern or a loop that takes quadratic time."""
_ENCODINGS = ("utf-16", "utf-16-be", "utf-32", "gb18030", "big5", "utf-8-sig", "cp1252")
_WORD = re.compile(rb"[\w.+-]+")


def _bytes(data: bytes, rng: Random) -> bytes:
    at = rng.randrange(len(data) + 1)
    end = min(len(data), at + rng.choice((0, 1, 1, 1, 2, 4, 8, 60)))
    other = rng.randrange(len(data) + 1)
    middle = rng.choice(
        (
            lambda: b"",
            lambda: rng.randbytes(end - at),
            lambda: bytes(byte ^ 1 << rng.randrange(8) for byte in data[at:end]),
            lambda: data[other : other + rng.randrange(80)],
            lambda: rng.choice(_PIECES),
            lambda: rng.choice(_PIECES) * rng.choice(_MANY),
            lambda: data[at:end][:8] * rng.choice(_MANY),
        )
    )()
    return data[:at] + middle + data[end:] * (rng.random() > 0.05)


def _lines(data: bytes, rng: Random) -> bytes:
    lines = data.splitlines(keepends=True)
    lines[(at := rng.randrange(len(lines))) : at + rng.randrange(3)] = rng.choices(lines, k=rng.randrange(3))
    return b"".join(lines)


def _word(data: bytes, rng: Random) -> bytes:
    words = list(_WORD.finditer(data[:20_000]))
    old, new = rng.choice(words), rng.choice((rng.choice(words)[0], json.dumps(rng.choice(ODD_VALUES)).encode()))
    return data[: old.start()] + new + data[old.end() :]


def _encoding(data: bytes, rng: Random) -> bytes:
    return (
        data.decode().encode(rng.choice(_ENCODINGS), "replace") if rng.random() < 0.8 else gzip.compress(data, mtime=0)
    )


def _slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _slots(node[key])


def _tree(root, rng: Random):
    """One value is dropped, or replaced by an odd one or by another of the tree's."""
    slots = list(_slots(top := [root]))
    (holder, key), (donor, name) = rng.choices(slots, k=2)
    if rng.random() < 0.2 and holder is not top:
        del holder[key]
    else:
        holder[key] = json.loads(json.dumps(donor[name], default=str)) if rng.random() < 0.2 else rng.choice(ODD_VALUES)
    return top[0]


def _json(data: bytes, rng: Random) -> bytes:
    return json.dumps(_tree(json.loads(data), rng), separators=(",", ":")).encode()


def _json_in_a_line(data: bytes, rng: Random) -> bytes:
    lines = data.split(b"\n")
    before, tab, after = lines[at := rng.randrange(len(lines))].rpartition(b"\t")
    lines[at] = before + tab + _json(after, rng)
    return b"\n".join(lines)


def _yaml(data: bytes, rng: Random) -> bytes:
    return yaml.safe_dump(_tree(yaml.safe_load(data), rng)).encode()


def _safetensors(data: bytes, rng: Random) -> bytes:
    end = 8 + int.from_bytes(data[:8], "little")
    header = _json(data[8:end], rng)
    return len(header).to_bytes(8, "little") + header + data[end:]


def _pickle(data: bytes, rng: Random) -> bytes:
    """One operation gives way to another. Nothing is loaded."""
    file, operations = io.BytesIO(data), []
    with contextlib.suppress(ValueError):
        while data[file.tell() : file.tell() + 1] == pickle.PROTO:  # legacy torch has several
            operations += pickletools.genops(file)
    spans = [(at, end, op) for (op, _, at), (_, _, end) in itertools.pairwise(operations)]
    atoms = [span for span in spans if not span[2].stack_before and len(span[2].stack_after) == 1]
    (at, end, _), (start, stop, _) = rng.choices(atoms if rng.random() < 0.8 else spans, k=2)
    odd = pickletools.optimize(pickle.dumps(rng.choice(ODD_VALUES), 3))[2:-1]
    return data[:at] + rng.choice((odd, odd, data[start:stop])) + data[end:]


def _member(data: bytes, rng: Random) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (name,) = rng.choices(list(members), [1 + 20 * bool(re.search(r"\.pkl|/sheet", name)) for name in members])
    members[name] = mutated(name, members[name], rng)
    with zipfile.ZipFile(out := io.BytesIO(), "w", rng.choice((zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED))) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, archive.compression)
    return out.getvalue()


def _structured(name: str, data: bytes) -> list:
    if data.startswith(b"PK\x03\x04"):
        return [_member]
    if name.endswith(".safetensors"):
        return [_safetensors]
    if data.startswith(pickle.PROTO):
        return [_pickle]
    special = {"json": _json, "yaml": _yaml}.get(name.rpartition(".")[2], _json_in_a_line if b'{"' in data else _word)
    return [special] * 4 + [_word, _lines, _encoding]


def mutated(name: str, data: bytes, rng: Random) -> bytes:
    if rng.random() < 0.7:
        # The file may be spoilt already, and then has no structure to follow.
        with contextlib.suppress(
            *(ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError, EOFError),
            *(yaml.YAMLError, zipfile.BadZipFile, zlib.error),
        ):
            return rng.choice(_structured(name, data))(data, rng)
    return _bytes(data, rng)
