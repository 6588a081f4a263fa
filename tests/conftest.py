import os

import pytest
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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
