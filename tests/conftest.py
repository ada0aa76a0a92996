import importlib
import pkgutil

import pytest
from hypothesis import settings

import pytest_msprobe
from tests.support import KeepLibraries, Project

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Loaded here, they are shared by the tests and by the runs that pytester makes in this process.
for name in ["fixtures.small", "torch._dynamo", "pandas", "ml_dtypes", "safetensors.torch"]:
    importlib.import_module(name)
for module in pkgutil.walk_packages(pytest_msprobe.__path__, "pytest_msprobe."):
    importlib.import_module(module.name)


@pytest.fixture(scope="session")
def libraries():
    return KeepLibraries()


@pytest.fixture
def project(pytester, monkeypatch, libraries):
    return Project(pytester, monkeypatch, libraries)
