"""The pytest entry point. It loads in every run, so it imports only pytest and the standard library."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_msprobe.plugin.collector import ResultCollector
from pytest_msprobe.plugin.hooks import RunHooks
from pytest_msprobe.plugin.settings import MARKER, PluginSettings, load_settings

if TYPE_CHECKING:
    from pytest_msprobe.plugin.fixture import Msprobe

_HOOKS = pytest.StashKey[RunHooks]()
_SETTINGS = pytest.StashKey[PluginSettings]()


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the --msprobe flags."""
    option = parser.getgroup("msprobe", "numerical checks of models").addoption
    option("--msprobe-golden", action="store_true", help="record goldens instead of checking against them")
    option(
        "--msprobe-golden-missing", action="store_true", help="record the missing goldens, check the others"
    )
    option(
        "--msprobe-prune", action="store_true", help="delete unused goldens, after a complete run that passes"
    )
    option(
        "--msprobe-dir", metavar="DIR", help="where goldens live (default: goldens/ beside each test file)"
    )
    option(
        "--msprobe-out", metavar="DIR", help="where reports and repros go (default: .msprobe/ in the rootdir)"
    )
    option(
        "--msprobe-trace", action="store_true", help="time each op, and write each check's Perfetto timeline"
    )
    option(
        "--msprobe-device",
        action="append",
        metavar="NAMES",
        help="the devices of the msprobe_device fixture, as in cpu,npu; one that is absent fails",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Read the settings, and register the marker and our hooks."""
    config.addinivalue_line("markers", f"{MARKER}(**rule): a tolerance rule for this test's msprobe checks")
    config.stash[_SETTINGS] = settings = load_settings(config)
    if settings.project.mindspore_dump:
        from pytest_msprobe.frameworks import dump_settings

        dump_settings.write_settings(settings.project.mindspore_dump, settings.out_dir / "exceptions")
    config.stash[_HOOKS] = hooks = RunHooks(settings)
    config.pluginmanager.register(hooks, "msprobe-lifecycle")
    if not hasattr(config, "workerinput"):  # This process is not an xdist worker.
        config.pluginmanager.register(ResultCollector(config, settings, hooks), "msprobe-tally")


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Run a test that takes ``msprobe_device`` once for each device."""
    if "msprobe_device" in metafunc.fixturenames:
        from pytest_msprobe.plugin import devices

        devices.parametrize_by_device(metafunc, metafunc.config.stash[_SETTINGS])


@pytest.fixture
def msprobe_device(request: pytest.FixtureRequest) -> str:
    """Runs the test once for each device, and gives its name. An absent one skips, unless asked for."""
    __tracebackhide__ = True
    from pytest_msprobe.plugin import devices

    return devices.activate_test_device(request, request.config.stash[_SETTINGS])


@pytest.fixture
def msprobe(request: pytest.FixtureRequest) -> Iterator[Msprobe]:
    """Seeds every generator, and checks a model op by op: see ``golden``, ``shadow`` and ``compare``."""
    from pytest_msprobe.plugin.fixture import Msprobe

    with request.config.stash[_HOOKS].checks_of(request.node) as checks:
        yield Msprobe(checks)
