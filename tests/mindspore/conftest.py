import importlib

import pytest

from tests.support.project import MINDSPORE_HEADER, Project

for name in ("pytest_msprobe.frameworks.mindspore", "fixtures.ports", "fixtures.mindspore_faults"):
    importlib.import_module(name)
# On few cores its worker threads take most of the time. The tests that run `separately` keep them.
importlib.import_module("mindspore").runtime.launch_blocking()


@pytest.fixture
def project(pytester, monkeypatch, libraries):
    return Project(pytester, monkeypatch, libraries, MINDSPORE_HEADER)
