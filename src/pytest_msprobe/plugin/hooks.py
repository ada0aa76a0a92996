"""Hooks that run where the tests run: seeding, the end of ``wrap``, and committing goldens."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_msprobe.errors import MsprobeError, NumericalMismatch
from pytest_msprobe.plugin.settings import PluginSettings
from pytest_msprobe.store import output

if TYPE_CHECKING:
    from pytest_msprobe.plugin.checks import Checks

_STATUS = {"passed": ("passed", ".", "PASSED"), "failed": ("failed", "F", "FAILED")}


class RunHooks:
    """The pytest hooks around each test. Under xdist every worker has its own."""

    def __init__(self, settings: PluginSettings) -> None:
        self._settings = settings
        self._cleanup = ExitStack()  # closed after each test's teardown
        self._seed: Callable[[int], None] | None = None  # set during a test that takes our fixture
        self._checks: Checks | None = None  # set once that fixture is set up
        self._has_failed = False  # whether any phase of this test has failed or been skipped
        self._returned = False  # whether the test function has run, and raised nothing
        self._waiting = False  # whether its outcome is held back until its teardown
        self._attempts: dict[str, int] = {}  # by test, how often it has been rerun
        self.dropped_tests = False  # whether any collected test was deselected

    def _get_seed_function(self) -> Callable[[int], None]:
        """Return the function that seeds every generator. Their states are restored after the test."""
        if self._seed is None:
            from pytest_msprobe.frameworks import seeder_of_all_generators

            self._seed = self._cleanup.enter_context(seeder_of_all_generators())
        return self._seed

    def _new_checks(self, item: pytest.Item) -> Checks:
        from pytest_msprobe.plugin.checks import Checks
        from pytest_msprobe.plugin.facts import ItemFacts

        self._attempts[item.nodeid] = attempt = self._attempts.get(item.nodeid, -1) + 1
        return Checks(ItemFacts.of(item, self._settings), self._settings, attempt)

    @contextmanager
    def checks_of(self, item: pytest.Item) -> Iterator[Checks]:
        """Seed the generators and yield the test's checks, for the lifetime of the ``msprobe`` fixture."""
        self._get_seed_function()(self._settings.project.seed)
        self._checks = checks = self._new_checks(item)
        checks.properties = item.user_properties
        self._cleanup.callback(checks.goldens.discard)
        checks.join_team()
        try:
            yield checks
        finally:
            checks.end(None if self._returned else RuntimeError("the test could not be set up"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        """Clean up after each test, however it ends."""
        try:
            with self._cleanup:
                return (yield)
        finally:
            self._seed = self._checks = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Reset the state of the last test, and save the generators before any fixture draws from them."""
        self._checks = None
        self._has_failed = self._returned = self._waiting = False
        if "msprobe" in getattr(item, "fixturenames", ()):
            self._get_seed_function()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        """Seed each fixture that is set up before ours by its own name, since it may build the model."""
        if self._seed is not None and self._checks is None:
            self._seed(zlib.crc32(fixturedef.argname.encode(), self._settings.project.seed))
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        """End the checks that the test function leaves open, so that their failure is the test's."""
        __tracebackhide__ = True
        if self._checks is not None:
            self._checks.begin_test()
        try:
            result = yield
        except BaseException as error:
            if self._checks is not None:
                self._checks.end(error)
            raise
        self._returned = True
        if self._checks is not None:
            self._checks.end_test()
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Follow each phase of a test, and put on its reports what the summary will need."""
        report = yield
        self._has_failed |= not report.passed
        if self._checks is None and report.passed:
            return report
        from pytest_msprobe.plugin import devices

        if call.when == "setup" and call.excinfo and self._seed is not None:
            self._end_after_failed_setup(item, call.excinfo.value)
        if self._checks is not None:
            self._wait_for_fixture_checks(self._checks, item, call, report)
        if report.skipped and call.when == "setup" and devices.was_absent(item):
            report.msprobe_absent = devices.names_of(item).with_file  # type: ignore[attr-defined]
        if self._checks is not None and call.when == "teardown":
            self._finish_test(self._checks, item, report)
        return report

    def _finish_test(self, checks: Checks, item: pytest.Item, report: pytest.TestReport) -> None:
        """Put the goldens of a test that has passed in place, and attach the results to its last report."""
        from pytest_msprobe.plugin import devices

        try:
            if not self._has_failed:
                checks.goldens.commit()
        except MsprobeError as error:
            report.outcome = "failed"
            report.longrepr = str(error)
        checks.goldens.discard()
        checks.results["ran"] = None if devices.was_absent(item) else devices.names_of(item).with_file
        report.msprobe = checks.results  # type: ignore[attr-defined]

    def _wait_for_fixture_checks(
        self, checks: Checks, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        """Let the outcome of a test wait for the checks that its fixtures end."""
        if call.when == "setup" and item.config.getoption("setuponly", False):
            checks.end(RuntimeError("the test was not run"))
        elif call.when == "call" and self._returned and checks.awaits_teardown:
            if report.passed:
                self._waiting = not hasattr(report, "wasxfail")
                report.msprobe_waits = self._waiting  # type: ignore[attr-defined]
            else:  # Under unittest, the test's exception does not reach pytest_runtest_call.
                checks.end(RuntimeError("the test did not pass"))
        elif call.when == "teardown" and self._waiting:
            ours = call.excinfo is None or call.excinfo.errisinstance((NumericalMismatch, MsprobeError))
            report.msprobe_decides = ours  # type: ignore[attr-defined]

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Show a mismatch in a fixture's check as one failed test, and not as a pass and an error."""
        if getattr(report, "msprobe_waits", False) and report.passed:
            return "", "", ""
        if getattr(report, "msprobe_decides", False) and report.outcome in _STATUS:
            return _STATUS[report.outcome]
        return None

    def _end_after_failed_setup(self, item: pytest.Item, error: BaseException) -> None:
        """End the test's checks after a fixture has failed or skipped, so that no other rank waits."""
        (self._checks or self._new_checks(item)).end(error)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, Any, Any]:
        """Note whether tests were dropped. A plugin may do so silently, and xdist does not pass it on."""
        collected = len(items)
        result = yield
        self.dropped_tests = len(items) < collected
        if hasattr(config, "workeroutput"):
            config.workeroutput["msprobe_dropped_tests"] = self.dropped_tests
        return result

    def pytest_ignore_collect(self, collection_path: Path, config: pytest.Config) -> bool | None:
        """Pass over the repros that we wrote, unless they are asked for. Never hide a file of the user's."""
        repros = collection_path.parent.parent
        if not output.is_marked(repros) or not output.is_repro(collection_path):
            return None
        if any(
            path.is_relative_to(repros.resolve()) and _names_repros(path) for path in _named_paths(config)
        ):
            return None
        return True


def runs_repros(config: pytest.Config) -> bool:
    """Whether the command line asks for a repro."""
    return any(map(_names_repros, _named_paths(config)))


def _named_paths(config: pytest.Config) -> list[Path]:
    return [(config.invocation_params.dir / word.partition("::")[0]).resolve() for word in config.args]


def _names_repros(path: Path) -> bool:
    """Whether it is a repro's test, a repro's folder, or our folder of them with no test of the user's."""
    if output.is_marked(path):
        return all(map(output.is_repro, path.rglob("*.py")))
    return output.is_repro(path) or any(map(output.is_repro, path.glob("test_*.py")))
