"""What `torch.save` writes since 1.6: a zip of one pickle and one member per storage."""

from __future__ import annotations

import functools
import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from samerun.checkpoints.formats import pickles, torch_tensors
from samerun.checkpoints.formats.objects import Interpreter
from samerun.checkpoints.stored import Damage, Document, Stored, Unreadable, as_bytes, raw, read_range, same_bits

ENDINGS = torch_tensors.ENDINGS
_MEMBER = b"PK\x03\x04"
_HEADER = struct.Struct("<26xHH")
CHECKED_AT_ONCE = 1 << 26
"""A file up to this size has all its checksums verified when opened; a larger one, as its tensors are read."""
_LONGEST_PICKLE = 1 << 28
_BEST_DEFLATE_RATIO = 1032
_ALIGNMENT = 64

_Fetch = Callable[[int, int], bytes]
"""Gives the bytes from a start, of a length."""


def recognises(path: Path, head: bytes) -> bool:
    return head.startswith(_MEMBER)


def _reader(fetch: _Fetch, member: zipfile.ZipInfo) -> _Fetch:
    def get(offset: int, length: int) -> bytes:
        start = member.header_offset + _HEADER.size
        start += sum(_HEADER.unpack(fetch(member.header_offset, _HEADER.size)))
        if member.compress_type == zipfile.ZIP_STORED or not length:
            data = fetch(start + offset, length)
        else:  # not through zipfile, which would read the whole index again for each tensor
            packed = fetch(start, member.compress_size)
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, offset + length)[offset:]
            if len(data) != length:
                raise ValueError(f"{member.filename} is shorter than it claims")
        # torch can be told to skip checksums, and then writes zeros.
        if length == member.file_size and member.CRC and zlib.crc32(data) != member.CRC:
            raise ValueError(f"the checksum of {member.filename} is wrong")
        return data

    return get


def _members(source: Path | io.BytesIO, size: int) -> dict[str, zipfile.ZipInfo]:
    """The archive's members, by their names within its top folder."""
    if not zipfile.is_zipfile(source):
        raise EOFError("the index at the end of its zip archive is missing")
    with zipfile.ZipFile(source) as archive:
        members = archive.infolist()
    if sum(member.compress_size for member in members) > size:
        raise ValueError("its members claim more bytes than the file has")
    for member in members:
        ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _BEST_DEFLATE_RATIO}.get(member.compress_type, 0)
        if member.file_size > member.compress_size * ratio or not 0 <= member.header_offset < size:
            raise ValueError(f"{member.filename} claims more bytes than the file can hold")
    return {member.filename.partition("/")[2]: member for member in members}


def read(path: Path) -> Document:
    return _document(path, _members(path, path.stat().st_size), functools.partial(read_range, path))


def read_bytes(path: Path, data: bytes) -> Document:
    """An archive that is only a part of the file `path`."""

    def fetch(start: int, length: int) -> bytes:
        if start + length > len(data):
            raise ValueError("an entry claims more bytes than it has")
        return data[start : start + length]

    return _document(path, _members(io.BytesIO(data), len(data)), fetch)


def _document(path: Path, members: dict[str, zipfile.ZipInfo], fetch: _Fetch) -> Document:
    if "data.pkl" not in members:
        message = f"{path} is a zip archive without data.pkl, so torch did not write it. If it holds one, unpack it."
        raise Unreadable(message, Damage.UNSUPPORTED)

    def whole(name: str) -> bytes:
        if members[name].file_size > _LONGEST_PICKLE:
            raise ValueError(f"its {name} claims {members[name].file_size:,} bytes")
        return _reader(fetch, members[name])(0, members[name].file_size)

    def reader(storage: torch_tensors.Storage) -> _Fetch:
        member = members.get(f"data/{storage.key}")
        if member is None or member.file_size < storage.nbytes:
            raise ValueError(f"storage {storage.key} is missing or too short")
        return _reader(fetch, member)

    if sum(member.file_size for member in members.values()) <= CHECKED_AT_ONCE:
        for name in members:
            whole(name)
    data = whole("data.pkl")
    parsed = pickles.parse(io.BytesIO(data), len(data))
    meanings = torch_tensors.meanings(reader, swapped="byteorder" in members and whole("byteorder") == b"big")
    interpreter = Interpreter(path, lambda start, length: data[start : start + length], meanings)
    tree, scripted = interpreter.tree(parsed), "constants.pkl" in members
    if scripted:  # tracing and freezing turn tensors into constants of the code
        for name in sorted(name for name in members if name.startswith("constants/")):
            interpreter.set_aside(as_bytes(path, _reader(fetch, members[name]), 0, members[name].file_size))
    kind, classes = "TorchScript archive" if scripted else "torch zip", interpreter.unknown(parsed)
    return Document(kind, "torch", tree, "torch", classes=classes, attributes=interpreter.attributes())


def write(path: Path, tree: Any) -> None:
    storages: list[Stored] = []
    keys: dict[Hashable, int] = {}

    def as_call(tensor: Stored) -> pickles.Call:
        key = keys.setdefault(tensor.place or tensor, len(storages))
        # Paddle shows a tie only by a shared name, which tensors from two models can have too.
        if key == len(storages) or not same_bits(storages[key].read(), tensor.read()):
            key = len(storages)
            storages.append(tensor)
        return torch_tensors.as_call(tensor, str(key))

    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        add = functools.partial(_add, archive, file.tell)
        add("data.pkl", b"".join(pickles.dump(tree, 2, as_call)))
        add("byteorder", b"little")
        for key, tensor in enumerate(storages):
            add(f"data/{key}", raw(tensor.read()))
        add("version", b"3\n")


def _add(archive: zipfile.ZipFile, tell: Callable[[], int], name: str, data: bytes | memoryview) -> None:
    """Add a member, aligned as torch aligns it, because `torch.load(mmap=True)` uses the bytes where they lie."""
    member = zipfile.ZipInfo(f"archive/{name}")
    large = len(data) * 1.05 > zipfile.ZIP64_LIMIT
    padding = -(tell() + _HEADER.size + len(member.filename) + 4 + (20 if large else 0)) % _ALIGNMENT
    member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    with archive.open(member, "w", force_zip64=large) as file:
        file.write(data)
