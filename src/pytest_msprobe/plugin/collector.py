"""Collect what became of each test. Under xdist only the controller does, from the tests' reports."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_msprobe.plugin.hooks import RunHooks
from pytest_msprobe.plugin.settings import PluginSettings

if TYPE_CHECKING:
    from pytest_msprobe.plugin.results import CheckResults
    from pytest_msprobe.plugin.summary import RunSummary


class ResultCollector:
    """The pytest hooks that gather every test's results, and hand them to the summary at the end."""

    def __init__(self, config: pytest.Config, settings: PluginSettings, hooks: RunHooks) -> None:
        self._config = config
        self._settings = settings
        self._hooks = hooks
        self._results: list[tuple[str, CheckResults]] = []  # with each test's node id
        self._files: set[str] = set()  # the test files that have run
        self._absent: set[str] = set()  # tests that skipped some device
        # The tests that failed. Each has its message if that is ours, and so holds nothing private.
        self._failures: dict[str, str] = {}
        self._finished_tests = 0
        self._partial_reason: str | None = None
        self._summary: RunSummary | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Take our results off a test's report, and note whatever makes this a partial run."""
        self._files.add(report.nodeid.partition("::")[0])
        if report.when == "teardown":
            self._finished_tests += 1
        if absent := getattr(report, "msprobe_absent", None):
            self._absent.add(absent)
        elif not report.passed and self._partial_reason is None:
            self._partial_reason = "a test was skipped" if report.skipped else "a test failed"
        if report.failed:
            message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
            self._failures.setdefault(report.nodeid, message.partition("errors.MsprobeError: ")[2])
        if results := getattr(report, "msprobe", None):
            self._results.append((report.nodeid, results))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._partial_reason = "a test file was skipped or could not be collected"

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        """Note an xdist worker that has crashed, or that has dropped tests."""
        if error:
            self._partial_reason = "a worker was lost"
        elif getattr(node, "workeroutput", {}).get("msprobe_dropped_tests"):
            self._partial_reason = "tests were deselected"

    def _why_partial(self, session: pytest.Session, exitstatus: int) -> str | None:
        """Return why a golden that no test used may still be needed, or None if the run was complete."""
        if self._partial_reason:
            return self._partial_reason
        if self._absent - {results["ran"] for _, results in self._results}:
            return "a test found none of its devices"
        if self._hooks.dropped_tests:
            return "tests were deselected"
        if exitstatus != pytest.ExitCode.OK or self._finished_tests < session.testscollected:
            return "the run did not get through its tests"
        return None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        """Write the reports and deal with unused goldens. Under a launcher only rank 0 does."""
        if self._results or self._settings.prune or self._settings.report_all:
            from pytest_msprobe.plugin.summary import RunSummary

            self._summary = RunSummary(self._config, self._settings, self._results)
            if not self._settings.launcher_rank:
                self._summary.claim_goldens()
                self._summary.publish(self._failures)
                self._summary.handle_unused_goldens(self._files, self._why_partial(session, exitstatus))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary is not None:
            self._summary.write(terminalreporter)
