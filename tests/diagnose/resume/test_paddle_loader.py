"""A resume whose data come from Paddle's loader, which reads and augments in a thread."""

import linecache
import shutil

import pytest
from forked_resume import diagnose, follow
from forks import ForkServer
from projects import SCRIPTS

from samerun.findings import Verdict

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with ForkServer("paddle") as server:
        yield server


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    shutil.copy(SCRIPTS / "resume/paddle_loader.py", folder / "train.py")
    monkeypatch.chdir(folder)
    return folder


def test_a_generator_that_the_thread_draws_from_is_put_back_before_the_loop(server, folder):
    findings = diagnose(server, folder).findings
    found = sorted((finding.kind.value, finding.fix_verified) for finding in findings)
    assert found == [("lost-data-position", True), ("lost-rng", True)], findings
    follow(findings, folder, load='paddle.load("last.pd")')
    linecache.checkcache()
    assert diagnose(server, folder).verdict is Verdict.IDENTICAL


def test_handing_in_the_batches_keeps_every_term_of_the_loss(server, folder):
    """The search for a fix is cut off, so only the runs that are handed their batches can confirm the finding."""
    findings = diagnose(server, folder, times_out="resume, and follow").findings
    assert [(finding.kind.value, finding.confirmed) for finding in findings] == [("lost-data-position", True)]
