"""Errors whose message is meant for the user: what is wrong, where, and what to do."""

import contextlib
import errno
from collections.abc import Iterator


class SamerunError(Exception):
    """Bad input, or anything else that leaves no conclusion. The command exits with status 2."""


class RecordError(SamerunError):
    """A record is missing, cut short, damaged or from a newer release."""


class CheckpointError(SamerunError):
    """A checkpoint cannot be read, or does not fit what it is loaded into."""


class DataError(SamerunError):
    """A data file is missing, malformed or ambiguous."""


class ConfigError(SamerunError):
    """A setting is unknown, missing or out of range."""


class Stopped(SamerunError):
    """A signal ended the training early. A checkpoint was saved, so the run can be resumed."""


class LostPeer(SamerunError):
    """Another process of the training run failed, or can no longer be reached."""


class NonFinite(SamerunError):
    """The training blew up. This is a fault found: the command exits with status 1."""


@contextlib.contextmanager
def requiring(what: str, requirement: str) -> Iterator[None]:
    """Around the imports of an optional library. It stays an ImportError, which callers may be prepared for."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{what} needs {error.name}, which is missing: pip install {requirement}"
        raise ModuleNotFoundError(message, name=error.name) from None


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain(error: SamerunError | OSError) -> str:
    if isinstance(error, SamerunError):
        return str(error)
    where = f" at {error.filename}" if error.filename else ""
    if is_disk_full(error):
        return f"the disk is full or over its limit{where} ({error.strerror}). Free some space, and try again."
    return f"{error.strerror or error}{where}. Check the path and its permissions, or choose another with --out."
