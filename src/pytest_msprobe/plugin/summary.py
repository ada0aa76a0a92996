"""The end of the run: unused goldens, and our section of the terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pytest

from pytest_msprobe.plugin import publishing
from pytest_msprobe.plugin.hooks import runs_repros
from pytest_msprobe.plugin.ownership import Ownership
from pytest_msprobe.plugin.results import CheckResults
from pytest_msprobe.plugin.settings import PluginSettings
from pytest_msprobe.plugin.unused import narrowed_by, unused_goldens
from pytest_msprobe.store.location import display_path

if TYPE_CHECKING:
    from pytest import TerminalReporter

_MOST_LISTED = 10


class RunSummary:
    """Does the work at the end of a run, and then tells of it in the terminal."""

    def __init__(
        self, config: pytest.Config, settings: PluginSettings, tests: list[tuple[str, CheckResults]]
    ) -> None:
        self._config = config
        self._settings = settings
        self._tests = tests
        self._unused_lines: list[str] = []
        self._report_lines: list[str] = []

    def publish(self, failures: Mapping[str, str]) -> None:
        """Write the HTML and Markdown report. If all passed, only on request or to replace an old one."""
        settings = self._settings
        # A run of a repro must not overwrite the report that the repro came from.
        name = "repro-report" if runs_repros(self._config) else "report"
        wanted = settings.report_all or any(files for *_, files in self._collect_from_all_tests("checks"))
        if not self._config.option.collectonly and (wanted or publishing.page_file(settings, name).is_file()):
            self._report_lines = [publishing.write_reports(settings, name, self._tests, failures)]

    def claim_goldens(self) -> None:
        """Note which goldens this run has recorded, so that a later one may prune them."""
        names = defaultdict(list)
        for file, name in self._collect_from_all_tests("claimed"):
            names[Path(file)].append(name)
        for file in names:
            Ownership(self._settings).claim(file, names[file])

    def handle_unused_goldens(self, files: set[str], partial: str | None) -> None:
        """List or delete the unused goldens, unless ``partial`` says why the run cannot tell."""
        settings = self._settings
        if partial := narrowed_by(self._config) or partial:
            if settings.prune:
                self._unused_lines = [f"pruned nothing: this was a partial run ({partial})"]
            return
        used = {Path(path) for _, results in self._tests for path in results["used"]}
        unused = unused_goldens(self._config, settings, {settings.root / file for file in files}, used)
        if settings.prune:
            self._unused_lines = self._delete_unused_goldens(unused)
        elif unused:
            title = f"{_format_count(len(unused), 'unused golden')}; delete with --msprobe-prune:"
            self._unused_lines = self._format_titled_list(
                title, (display_path(path, settings.root) for path in unused)
            )

    def _delete_unused_goldens(self, unused: dict[Path, Path]) -> list[str]:
        """Delete the goldens, each given with its test file. Return the lines that say so."""
        deleted = []
        problems = []
        for path, test_file in unused.items():
            try:
                path.unlink()
                deleted.append(display_path(path, self._settings.root))
            except OSError as error:
                problems.append(f"cannot delete {display_path(path, self._settings.root)}: {error.strerror}")
            with suppress(OSError):
                Ownership(self._settings).release(test_file)
                path.parent.rmdir()
        title = f"pruned {_format_count(len(deleted), 'unused golden')}"
        if deleted:
            title += ":"
        return self._format_titled_list(title, deleted) + problems

    def _format_titled_list(self, title: str, items: Iterable[str]) -> list[str]:
        """Return the title and the sorted items as lines. Without -v, a long list is cut short."""
        lines = [f"  {item}" for item in sorted(items)]
        if len(lines) > _MOST_LISTED and self._config.get_verbosity() <= 0:
            lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more; -v lists them"]
        return [title, *lines]

    def _collect_from_all_tests(
        self, key: Literal["checks", "claimed", "written", "kept", "timelines"]
    ) -> list[Any]:
        """Join one of the lists in the results of all tests."""
        return [entry for _, results in self._tests for entry in results[key]]

    def _result_lines(self) -> list[str]:
        """Return the lines on what was checked, recorded and written."""
        lines = []
        checks = self._collect_from_all_tests("checks")
        written = self._collect_from_all_tests("written")
        if checks:
            failed = sum(not passed for passed, *_ in checks)
            compared = sum(count for _, count, _ in checks)
            lines.append(
                f"{_format_count(len(checks) - failed, 'check')} passed, {failed} failed; "
                f"{_format_count(compared, 'tensor')} compared"
            )
        if written:
            changed = [shown for shown, replaced in written if replaced]
            title = f"recorded {_format_count(len(written), 'golden')}"
            if len(changed) < len(written):
                title += f" ({len(written) - len(changed)} unchanged)"
            if changed:
                title += ":"
            lines += self._format_titled_list(title, changed)
        if kept := self._collect_from_all_tests("kept"):
            lines += self._format_titled_list(
                f"did not record {_format_count(len(kept), 'golden')}, as the test did not pass:", kept
            )
        if any(results["reports"] for _, results in self._tests):
            lines.append(
                f"every op, as JSON: {display_path(self._settings.out_dir / 'reports', self._settings.root)}/"
            )
        if timelines := set(self._collect_from_all_tests("timelines")):
            lines += self._format_titled_list(
                f"{_format_count(len(timelines), 'timeline')}, for ui.perfetto.dev:", timelines
            )
        return lines + self._report_lines

    def _warning_lines(self) -> list[str]:
        """Return the lines on rules that matched nothing, and the notes of the checks."""
        matched: dict[str, bool] = defaultdict(bool)
        for _, results in self._tests:
            for rule, used in results["rules"].items():
                matched[rule] |= used
        lines = [
            f"warning: a rule matches nothing in this run: {rule}"
            for rule, used in matched.items()
            if not used
        ]
        notes = [f"{test}: {note}" for test, results in self._tests for note in results["notes"]]
        if notes:
            lines += self._format_titled_list(f"{_format_count(len(notes), 'note')}:", notes)
        return lines

    def write(self, terminalreporter: TerminalReporter) -> None:
        """Print our section of the terminal summary, unless it would be empty."""
        results = self._result_lines()
        warnings = self._warning_lines() + self._unused_lines
        if results or warnings:
            terminalreporter.section("msprobe")
        for line in results:
            terminalreporter.line(line)
        for line in warnings:
            terminalreporter.line("".join(c if c.isprintable() else "?" for c in line), yellow=True)


def _format_count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
