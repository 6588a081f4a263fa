"""Random file operations by Python, a shell and C, beside a second writer."""

import contextlib
import itertools
import os
import random
import shlex
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from projects import SCRIPTS

from samerun.record.plan import CheckPlan, Plan

SHELL = [
    "echo shell > {a}", "echo more >> {a}", "cp -p {a} {b}", "cp -a {a} {b}", "cp -al {a} {b}", "mv {a} {b}",
    "mv -T {a} {b}", "rm -rf {a}", "rmdir {a}", "mkdir -p {a}/x", "ln {a} {b}", "ln -sfn \"$PWD\"/{a} {b}", "touch {a}",
    "chmod 711 {a}", "sed -i s/a/b/ {a}", "truncate -s 2 {a}", "(cd {a} && echo inside > x)",
    "(echo late | cat >> {a}) &",
]  # fmt: skip
PYTHON = [
    "open(a, 'w').write('python')", "with open(a, 'r+') as file: file.write('in place')", "os.replace(a, b)",
    "open(a, 'a').write('more')", "shutil.rmtree(a)", "shutil.move(a, b)", "shutil.copy2(a, b)", "os.remove(a)",
    "os.makedirs(a + '/y')", "os.link(a, b)", "os.symlink(os.path.abspath(a), b)", "os.chmod(a, 0o750)",
    "os.utime(a, (7, 7))", "os.truncate(a, 1)", "held.append(open(a, 'a'))",
    "[print('late', file=file, flush=True) for file in held]",
    "os.write(os.open('x', os.O_WRONLY | os.O_CREAT, dir_fd=os.open(a, os.O_RDONLY)), b'at')",
]  # fmt: skip
C = """creat openat2 mmap reopen unnamed write-after-rename socket exchange no-replace truncate fchmod utime setxattr
removexattr""".split()  # noqa: SIM905
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] if seed >= 8 else []) for seed in range(60)]


@pytest.fixture(scope="module")
def c_program(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    program = tmp_path_factory.mktemp("c") / "file_operation"
    subprocess.check_call(["cc", "-w", "-o", program, SCRIPTS / "file_operation.c"])
    return program


def plant(rng, tops):
    """Returns the paths to work on, of which about half exist."""
    paths = []
    for top in tops:
        os.makedirs(top, exist_ok=True)
        paths += [f"{top}/{name}" for name in ("x", "y", "权重", "x/x", "x/y", "y/x", "y/y", "x/y/x")]
    files = []
    for path in paths:
        kind = rng.choice(["folder"] * 3 + ["file", "file", "large", "link", "hard link", "none"])
        with contextlib.suppress(OSError, IndexError):
            if kind == "folder":
                os.mkdir(path, 0o750)
            elif kind == "link":
                os.symlink(os.path.abspath(rng.choice(files)), path)
            elif kind == "hard link":
                os.link(rng.choice(files), path)
            elif kind != "none":
                Path(path).write_bytes(b"a" + rng.randbytes(1 << 20 if kind == "large" else 9))
                files.append(path)
            os.setxattr(path, "user.old", b"1")
    for path in [*tops, *filter(os.path.lexists, paths)]:
        os.utime(path, (0, rng.randrange(10**9)), follow_symlinks=False)
    return paths


def python_code(rng, paths, count):
    lines = ["import contextlib, os, shutil", "held = []"]
    for _ in range(count):
        lines += [f"a, b = {rng.sample(paths, 2)}", "with contextlib.suppress(OSError):", f"    {rng.choice(PYTHON)}"]
    return "\n".join(lines)


def shell_code(rng, paths, c_program):
    lines = []
    for _ in range(40):
        (a, b), language = rng.sample(paths, 2), rng.choices(["shell", "C", "Python"], [10, 8, 1])[0]
        if language == "shell":
            lines.append(rng.choice(SHELL).format(a=a, b=b))
        elif language == "C":
            lines.append(shlex.join([str(c_program), rng.choice(C), a, b]))
        else:
            lines.append(shlex.join([sys.executable, "-S", "-c", python_code(rng, paths, 8)]))
    return "\n".join(lines)


@contextlib.contextmanager
def second_writer(rng):
    """It writes beside the command's own files, also in the folder that the command makes. Yields what it wrote."""
    written, done = {}, threading.Event()

    def write():
        for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            path = Path(rng.choice(["shared", "shared/new"]), f"theirs-{rng.randrange(3)}")
            with contextlib.suppress(FileNotFoundError):
                draft = path.with_suffix(".draft") if turn % 2 else path
                draft.write_text(str(turn))
                draft.replace(path)
                written[path] = str(turn)
            time.sleep(0.002)

    os.mkdir("shared")
    (thread := threading.Thread(target=write)).start()
    try:
        yield written
    finally:
        done.set()
        thread.join()


def assert_undone(reruns, rng, tops, command):
    before = reruns.tree(*tops)
    with second_writer(random.Random(rng.random())) as theirs, reruns.lab(*command) as lab:
        lab.observe("", Plan(CheckPlan()))
        lab.observe("", Plan(CheckPlan()))
        after_two_runs = reruns.tree(*tops)
        left = lab.restore(keep=True)
        assert reruns.tree(*tops) == before
        lab.trial("", Plan(CheckPlan()), files=left)
    assert after_two_runs != before
    assert reruns.tree(*tops) == before
    assert {path: path.read_text() for path in Path("shared").rglob("*") if path.is_file()} == theirs
    assert any(path.parent.name == "new" for path in theirs)
    assert [note for note in reruns.notes if "could not see" not in note] == []
    assert all("theirs" in name for name in reruns.rescued())


@pytest.mark.parametrize("seed", SEEDS)
def test_all_that_the_command_did_is_undone_and_nothing_else(reruns, kernel, c_program, other_disk, seed):
    rng, tops = random.Random(seed), ["here", "../outside", str(other_disk)]
    tops = tops if seed % 2 else rng.sample(tops, 1)
    code = shell_code(rng, plant(rng, tops), c_program)
    shared = "mkdir -p shared/new; echo ours > shared/ours; echo ours > shared/new/ours; sleep 0.1"
    assert_undone(reruns, rng, tops, ["sh", "-c", f"{shared}\n{code}\nwait"])


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_so_it_is_for_python_without_the_kernel(reruns, no_kernel, seed):
    rng, tops = random.Random(seed), ["here", "../outside"]
    code = python_code(rng, plant(rng, tops), 80)
    shared = "import os, time; os.makedirs('shared/new', exist_ok=True); open('shared/new/ours', 'w'); time.sleep(0.1)"
    assert_undone(reruns, rng, tops, [sys.executable, "-c", f"{shared}\n{code}"])


RACING = """
import contextlib, os
def in_turn(operation):
    for number in range(60):
        os.write(to_other, b'.'); os.read(from_other, 1)
        with contextlib.suppress(OSError):
            operation(f'here/old-{number}', f'here/new-{number}')
def append(old, new):
    with open(WRITTEN, 'a') as file:
        file.write('more')
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
first, second = os.pipe(), os.pipe()
if os.fork():
    from_other, to_other = first[0], second[1]
    in_turn(append)
    os.wait()
else:
    from_other, to_other = second[0], first[1]
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    in_turn(os.rename)
"""


@pytest.mark.parametrize("written", ["old", "new"])
def test_a_file_that_one_process_renames_while_another_opens_it_is_put_back(reruns, kernel, written):
    os.mkdir("here")
    for number in range(60):
        Path(f"here/old-{number}").write_text(str(number))
    before = reruns.tree("here")
    reruns.python(RACING.replace("WRITTEN", written))
    assert reruns.tree("here") == before
    assert reruns.notes == []
