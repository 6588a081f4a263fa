"""Run a Python script, with samerun on an imitation of Windows: python as_on_windows.py SCRIPT [ARGUMENT...]

The rules for files hold for the whole process. The modules that Windows lacks, or has with fewer names, are so only for
samerun's own code: torch and other libraries would look for DLLs if they were told that this is Windows. So the locks
are still those of filelock's POSIX side.
"""

import builtins
import contextlib
import ctypes
import errno
import fcntl
import io
import multiprocessing
import os
import runpy
import signal
import sys
import types
import warnings
from pathlib import Path

MISSING_MODULES = {"fcntl", "resource", "termios", "pwd", "grp", "pty", "tty"}
NEED_POSIX = {
    *(f"samerun.diagnose.{name}" for name in ("lab.files", "lab.reruns", "lab.launch", "lab.processes", "run")),
    "samerun.record.journal",
    "samerun.probe",
}
MISSING_IN_OS = {
    *("O_DIRECTORY", "O_NOFOLLOW", "O_NONBLOCK", "O_CLOEXEC", "O_PATH", "O_TMPFILE", "WNOHANG"),
    *("getuid", "geteuid", "getgid", "getegid", "chown", "fchown", "fchmod", "uname", "sysconf", "statvfs", "mkfifo"),
    *("fork", "register_at_fork", "killpg", "setsid", "getpgid", "getpgrp", "wait", "nice", "getloadavg"),
    *("pread", "pwrite", "fdatasync", "sendfile", "posix_fadvise", "sched_getaffinity", "sched_setaffinity"),
}
SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM", "SIG_DFL", "SIG_IGN"}
O_BINARY = 1 << 30
_text_descriptors = set()
_import, _open, _write, _fsync, _rename = builtins.__import__, os.open, os.write, os.fsync, os.rename


def changed(module, without=(), **replaced):
    class View(types.ModuleType):
        def __getattr__(self, name):
            if name in without:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r} on Windows")
            return replaced[name] if name in replaced else getattr(module, name)

    return View(module.__name__)


def denied(path):
    return PermissionError(errno.EACCES, "Windows denies access", os.fspath(path))


def open_descriptor(path, flags, mode=0o777):
    if os.path.isdir(path):
        raise denied(path)
    descriptor = _open(path, flags & ~O_BINARY, mode)
    _text_descriptors.discard(descriptor)
    if not flags & O_BINARY:
        _text_descriptors.add(descriptor)
    return descriptor


def write(descriptor, data):
    _write(descriptor, data.replace(b"\n", b"\r\n") if descriptor in _text_descriptors else data)
    return len(data)


def fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Windows flushes only what is open for writing")
    _fsync(descriptor)


def rename(source, target):
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "Windows renames nothing onto what exists", os.fspath(target))
    _rename(source, target)


def open_files():
    """Those that this process has open or mapped."""
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(f"/proc/self/fd/{descriptor}")
    for line in Path("/proc/self/maps").read_text("utf-8").splitlines():
        yield line.split(maxsplit=5)[-1]


def refuse_changes_to_open_files(event, arguments):
    """Windows deletes, renames and replaces no open file, and renames no folder with one in it."""
    if event not in ("os.remove", "os.rename"):
        return
    *paths, folder = arguments if event == "os.remove" else arguments[:3]
    for path in paths:
        real = os.path.realpath(os.path.join("" if folder == -1 else f"/proc/self/fd/{folder}", os.fsdecode(path)))
        if any(file == real or file.startswith(real + os.sep) for file in open_files()):
            raise denied(path)


def load_library(name):
    if name is None:
        raise TypeError("Windows needs the name of a library")
    return ctypes.CDLL(name)


def get_context(method=None):
    if method not in (None, "spawn"):
        raise ValueError(f"cannot find context for {method!r}")
    return multiprocessing.get_context("spawn")


VIEWS = {
    "os": changed(os, MISSING_IN_OS, name="nt", O_BINARY=O_BINARY, open=open_descriptor, write=write),
    "sys": changed(sys, platform="win32"),
    "signal": changed(signal, {name for name in vars(signal) if name.startswith("SIG")} - SIGNALS),
    "ctypes": changed(ctypes, CDLL=load_library),
    "multiprocessing": changed(multiprocessing, get_context=get_context),
}


def import_module(name, globals=None, locals=None, fromlist=(), level=0):
    if (globals or {}).get("__name__", "").partition(".")[0] != "samerun":
        return _import(name, globals, locals, fromlist, level)
    if name in MISSING_MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    module = _import(name, globals, locals, fromlist, level)
    return VIEWS.get(module.__name__, module)


def main():
    assert "samerun" not in sys.modules
    assert sys.flags.warn_default_encoding, "start Python with -X warn_default_encoding"
    warnings.filterwarnings("ignore", category=EncodingWarning)
    warnings.filterwarnings("error", category=EncodingWarning, module=r"samerun\b")
    for stream, errors in ((sys.stdout, "strict"), (sys.stderr, "backslashreplace")):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="cp1252", errors=errors)  # as when the output goes to a file
    sys.modules.update(dict.fromkeys(NEED_POSIX))  # None there makes an import fail
    builtins.__import__, os.fsync, os.rename = import_module, fsync, rename
    sys.addaudithook(refuse_changes_to_open_files)
    del sys.argv[0]
    sys.path.insert(0, os.getcwd())
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
