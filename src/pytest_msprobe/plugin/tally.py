"""What became of each test. Under xdist only the controller keeps count, from what the reports carry."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_msprobe.plugin.hooks import Lifecycle
from pytest_msprobe.plugin.settings import Settings

if TYPE_CHECKING:
    from pytest_msprobe.plugin.summary import Summary


class Tally:
    def __init__(self, config: pytest.Config, settings: Settings, lifecycle: Lifecycle) -> None:
        self._config = config
        self._settings = settings
        self._lifecycle = lifecycle
        self._outcomes: list[tuple[str, dict[str, Any]]] = []
        self._files: set[str] = set()
        self._absent: set[str] = set()  # tests that skipped some device
        self._failures: dict[str, str] = {}  # with the message, if it is ours and so holds nothing private
        self._finished = 0
        self._partial: str | None = None
        self._summary: Summary | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._files.add(report.nodeid.partition("::")[0])
        self._finished += report.when == "teardown"
        if absent := getattr(report, "msprobe_absent", None):
            self._absent.add(absent)
        elif not report.passed:
            self._partial = self._partial or ("a test was skipped" if report.skipped else "a test failed")
        if report.failed:
            message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
            self._failures.setdefault(report.nodeid, message.partition("errors.MsprobeError: ")[2])
        if outcome := getattr(report, "msprobe", None):
            self._outcomes.append((report.nodeid, outcome))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._partial = "a test file was skipped or could not be collected"

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error or getattr(node, "workeroutput", {}).get("msprobe_dropped_tests"):
            self._partial = "a worker was lost" if error else "tests were deselected"

    def _why_partial(self, session: pytest.Session, exitstatus: int) -> str | None:
        if self._partial:
            return self._partial
        if self._absent - {outcome["ran"] for _, outcome in self._outcomes}:
            return "a test found none of its devices"
        if self._lifecycle.dropped_tests:
            return "tests were deselected"
        if exitstatus != pytest.ExitCode.OK or self._finished < session.testscollected:
            return "the run did not get through its tests"
        return None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._outcomes or self._settings.prune or self._settings.report_all:
            from pytest_msprobe.plugin.summary import Summary

            self._summary = Summary(self._config, self._settings, self._outcomes)
            if not self._settings.launched_as:
                self._summary.claim_goldens()
                self._summary.publish(self._failures)
                self._summary.tidy(self._files, self._why_partial(session, exitstatus))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary is not None:
            self._summary.write(terminalreporter)
