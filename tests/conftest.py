import importlib
from pathlib import Path

import pytest
from hypothesis import settings

import pytest_msprobe
from tests.support import KeepLibraries, Project

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Loaded here, they are shared by the tests and by the runs that pytester makes in this process.
for name in ["fixtures.small", "torch._dynamo", "pandas", "ml_dtypes", "safetensors.torch"]:
    importlib.import_module(name)
source = Path(pytest_msprobe.__file__).parent
for file in sorted(source.rglob("*.py")):
    if "mindspore" not in (parts := file.relative_to(source.parent).with_suffix("").parts):
        importlib.import_module(".".join(parts).removesuffix(".__init__"))


@pytest.fixture(scope="session")
def libraries():
    return KeepLibraries()


@pytest.fixture
def project(pytester, monkeypatch, libraries):
    return Project(pytester, monkeypatch, libraries)
