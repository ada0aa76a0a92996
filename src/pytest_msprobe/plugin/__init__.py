"""The pytest entry point. It loads in every run, so it imports only pytest and the standard library."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from pytest_msprobe.plugin.checks import MARKER
from pytest_msprobe.plugin.fixture import Msprobe
from pytest_msprobe.plugin.lifecycle import Lifecycle
from pytest_msprobe.plugin.settings import load_settings
from pytest_msprobe.plugin.summary import Summary

_LIFECYCLE = pytest.StashKey[Lifecycle]()


def pytest_addoption(parser: pytest.Parser) -> None:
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


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}(**rule): a tolerance rule for this test's msprobe checks")
    settings = load_settings(config)
    config.stash[_LIFECYCLE] = lifecycle = Lifecycle(settings)
    config.pluginmanager.register(lifecycle, "msprobe-lifecycle")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Summary(config, settings, lifecycle), "msprobe-summary")


@pytest.fixture
def msprobe(request: pytest.FixtureRequest) -> Iterator[Msprobe]:
    """Seeds every generator, and checks a model op by op: see ``golden`` and ``wrap``."""
    with request.config.stash[_LIFECYCLE].checks_of(request.node) as checks:
        yield Msprobe(checks)
