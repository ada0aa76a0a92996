import importlib
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

import pytest_msprobe
from tests.stored import Command
from tests.support import KeepLibraries, Project

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

absent = {name for name in ("torch", "mindspore") if find_spec(name) is None}
collect_ignore = ["porting"] * bool(absent) + ["mindspore"] * ("mindspore" in absent)
collect_ignore += ["real_msprobe"] * (find_spec("msprobe") is None)
collect_ignore += [file.name for file in Path(__file__).parent.glob("test_*.py") if "torch" in absent]

# Loaded here, they are shared by the tests and by the runs that pytester makes in this process.
shared = ["pandas", "ml_dtypes"]
shared += ["fixtures.small", "torch._dynamo", "safetensors.torch"] * ("torch" not in absent)
for_torch = ("compiled", "steady") if "torch" in absent else ()
source = Path(pytest_msprobe.__file__).parent
for file in sorted(source.rglob("*.py")):
    if not {"mindspore", *absent, *for_torch} & set(
        parts := file.relative_to(source.parent).with_suffix("").parts
    ):
        shared.append(".".join(parts).removesuffix(".__init__"))
for name in shared:
    importlib.import_module(name)


@pytest.fixture(scope="session")
def libraries():
    return KeepLibraries()


@pytest.fixture(autouse=True)
def libraries_of_earlier_runs(libraries):
    """A test may be the first to use, outside pytester, a module that a run has imported."""
    libraries.restore()


@pytest.fixture
def pytester(pytester, libraries):
    yield pytester
    libraries.keep_installed()


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """The pytest-msprobe command, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return Command(capsys)


@pytest.fixture
def project(pytester, monkeypatch, libraries):
    return Project(pytester, monkeypatch, libraries)
