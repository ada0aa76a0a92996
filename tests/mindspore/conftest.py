import importlib

import pytest

from tests.support import MINDSPORE_HEADER, Project

for name in ("pytest_msprobe.frameworks.mindspore", "fixtures.ports", "fixtures.mindspore_faults"):
    importlib.import_module(name)


@pytest.fixture
def project(pytester, monkeypatch, libraries):
    return Project(pytester, monkeypatch, libraries, MINDSPORE_HEADER)
