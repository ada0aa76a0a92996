"""The end of the run: unused goldens, and our section of the terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_msprobe.plugin import publishing
from pytest_msprobe.plugin.hooks import runs_repros
from pytest_msprobe.plugin.ownership import Ownership
from pytest_msprobe.plugin.settings import Settings
from pytest_msprobe.plugin.unused import narrowed_by, unused_goldens
from pytest_msprobe.store.location import show

if TYPE_CHECKING:
    from pytest import TerminalReporter

_LISTED = 10


class Summary:
    def __init__(
        self, config: pytest.Config, settings: Settings, outcomes: list[tuple[str, dict[str, Any]]]
    ) -> None:
        self._config = config
        self._settings = settings
        self._outcomes = outcomes
        self._housekeeping: list[str] = []
        self._published: list[str] = []

    def publish(self, failures: Mapping[str, str]) -> None:
        """One page for the run. If all is well it is wanted only on request, or to replace an old one."""
        settings = self._settings
        # The report that a repro came from must outlast its run.
        name = "repro-report" if runs_repros(self._config) else "report"
        wanted = settings.report_all or any(files for *_, files in self._gather("checks"))
        if not self._config.option.collectonly and (wanted or publishing.page_file(settings, name).is_file()):
            self._published = [publishing.publish(settings, name, self._outcomes, failures)]

    def claim_goldens(self) -> None:
        """Note which goldens this run has recorded, so that a later one may prune them."""
        names = defaultdict(list)
        for file, name in self._gather("claimed"):
            names[Path(file)].append(name)
        for file in names:
            Ownership(self._settings).claim(file, names[file])

    def tidy(self, files: set[str], partial: str | None) -> None:
        """List or delete the unused goldens, unless ``partial`` says why the run cannot tell."""
        settings = self._settings
        if partial := narrowed_by(self._config) or partial:
            self._housekeeping = (
                [f"pruned nothing: this was a partial run ({partial})"] if settings.prune else []
            )
            return
        used = {Path(path) for _, outcome in self._outcomes for path in outcome["used"]}
        unused = unused_goldens(self._config, settings, {settings.root / file for file in files}, used)
        if settings.prune:
            self._housekeeping = self._prune(unused)
        elif unused:
            title = f"{_count(len(unused), 'unused golden')}; delete with --msprobe-prune:"
            self._housekeeping = self._listing(title, (show(path, settings.root) for path in unused))

    def _prune(self, unused: dict[Path, Path]) -> list[str]:
        deleted = []
        problems = []
        for path, test_file in unused.items():
            try:
                path.unlink()
                deleted.append(show(path, self._settings.root))
            except OSError as error:
                problems.append(f"cannot delete {show(path, self._settings.root)}: {error.strerror}")
            with suppress(OSError):
                Ownership(self._settings).release(test_file)
                path.parent.rmdir()
        return (
            self._listing(f"pruned {_count(len(deleted), 'unused golden')}{':' * bool(deleted)}", deleted)
            + problems
        )

    def _listing(self, title: str, items: Iterable[str]) -> list[str]:
        lines = [f"  {item}" for item in sorted(items)]
        if len(lines) > _LISTED and self._config.get_verbosity() <= 0:
            lines[_LISTED:] = [f"  and {len(lines) - _LISTED} more; -v lists them"]
        return [title, *lines]

    def _gather(self, key: str) -> list[Any]:
        return [entry for _, outcome in self._outcomes for entry in outcome[key]]

    def _results(self) -> list[str]:
        lines = []
        checks = self._gather("checks")
        written = self._gather("written")
        if checks:
            failed = sum(not passed for passed, *_ in checks)
            compared = sum(count for _, count, _ in checks)
            lines.append(
                f"{_count(len(checks) - failed, 'check')} passed, {failed} failed; "
                f"{_count(compared, 'tensor')} compared"
            )
        if written:
            changed = [shown for shown, replaced in written if replaced]
            same = f" ({len(written) - len(changed)} unchanged)" if len(changed) < len(written) else ""
            lines += self._listing(
                f"recorded {_count(len(written), 'golden')}{same}{':' * bool(changed)}", changed
            )
        if kept := self._gather("kept"):
            lines += self._listing(
                f"did not record {_count(len(kept), 'golden')}, as the test did not pass:", kept
            )
        if any(outcome.get("reports") for _, outcome in self._outcomes):
            lines.append(
                f"every op, as JSON: {show(self._settings.out_dir / 'reports', self._settings.root)}/"
            )
        if timelines := {path for _, outcome in self._outcomes for path in outcome.get("timelines", ())}:
            lines += self._listing(f"{_count(len(timelines), 'timeline')}, for ui.perfetto.dev:", timelines)
        return lines + self._published

    def _warnings(self) -> list[str]:
        matched: dict[str, bool] = defaultdict(bool)
        for _, outcome in self._outcomes:
            for rule, used in outcome["rules"].items():
                matched[rule] |= used
        lines = [
            f"warning: a rule matches nothing in this run: {rule}"
            for rule, used in matched.items()
            if not used
        ]
        notes = [f"{test}: {note}" for test, outcome in self._outcomes for note in outcome["notes"]]
        return lines + (self._listing(f"{_count(len(notes), 'note')}:", notes) if notes else [])

    def write(self, terminalreporter: TerminalReporter) -> None:
        results = self._results()
        warnings = self._warnings() + self._housekeeping
        if results or warnings:
            terminalreporter.section("msprobe")
        for line in results:
            terminalreporter.line(line)
        for line in warnings:
            terminalreporter.line("".join(c if c.isprintable() else "?" for c in line), yellow=True)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
