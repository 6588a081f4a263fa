import os

import pytest
from namespaces import Hosts
from projects import Project

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture
def token_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def project(tmp_path, token_cache):
    folder = tmp_path / "my 项目"
    folder.mkdir()
    return Project(folder)


@pytest.fixture
def hosts():
    with Hosts() as made:
        made.link()
        yield made


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail a test whose `finds` marker names a kind that none of its diagnoses reported."""
    result = yield
    for marker in item.iter_markers("finds"):
        missing = set(marker.args) - item.funcargs["project"].kinds_found
        assert not missing, f"the test is marked `finds`, but no diagnosis reported {sorted(missing)}"
    return result
