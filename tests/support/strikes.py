"""Do some work in a forked process, and strike it with a kill or a full disk at its n-th change to the file system."""

import contextlib
import ctypes
import errno
import io
import itertools
import multiprocessing
import os
import re
import resource
import signal
import subprocess
import sys
import traceback

import pytest

from samerun.errors import SamerunError, explain

KINDS = ("kill", "torn", "full")
"""Killed before the change; killed in the middle of the next write, native ones too; and no room from then on."""
_CHANGES = {"os.mkdir", "os.link", "os.symlink", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.utime"}
_STRUCK = "<the strike came>"
_CLONE_NEWNS = 0x20000
_NEW_PATH = {"os.mkdir": 0, "open": 0, "os.link": 1, "os.symlink": 1}


def apart(work):
    """What the work said and how it ended: 'done', 'failed' with a clear error or status 2, or 'killed'."""

    def serve(pipe):
        os.fsync = lambda descriptor: None
        with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
            try:
                ending = "failed" if work() == 2 else "done"
            except (SamerunError, OSError) as error:
                ending = "failed"
                print(explain(error))
            except BaseException:
                ending = traceback.format_exc()
        pipe.send((ending, said.getvalue()))
        os._exit(0)

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    (child := context.Process(target=serve, args=(theirs,))).start()
    theirs.close()
    try:
        ending, said = ours.recv()
    except EOFError:
        ending, said = "killed", ""
    child.join()
    assert ending in ("done", "failed", "killed"), ending
    return ending, said


def _arm(kind, number):
    changes = itertools.count()

    def hook(event, arguments):
        if event not in _CHANGES and not (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if (count := next(changes)) == number:
            print(_STRUCK)
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kind == "torn" else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (20, resource.RLIM_INFINITY))
        path = arguments[_NEW_PATH[event]] if event in _NEW_PATH else None
        if kind == "full" and count > number and not isinstance(path, int | None) and not os.path.lexists(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    sys.addaudithook(hook)


def struck(work, kind, *, before=lambda: None, every=1):
    """Yield the ending after each strike, until one comes too late. `before` lays out the files each time."""
    for number in itertools.count(every // 2, every):
        before()
        ending, said = apart(lambda number=number: _arm(kind, number) or work())
        if ending == "done" and _STRUCK not in said:
            assert number > every // 2, "the work changes nothing"
            return
        assert ending != "failed" or re.search("No space left|File too large|disk is full", said), said
        yield ending


def on_a_disk(folder, options, work):
    """With a file system in memory on this folder, which no other process sees."""

    def mounted():
        if ctypes.CDLL(None).unshare(_CLONE_NEWNS) or subprocess.call(["mount", "--make-rprivate", "/"]):
            return print("no mounts")
        subprocess.check_call(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder])
        return work()

    folder.mkdir(exist_ok=True)
    ending, said = apart(mounted)
    if said == "no mounts\n":
        pytest.skip("this user cannot make a mount namespace")
    return ending, said
