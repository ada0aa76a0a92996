"""The result of ``pytest-msprobe bisect``, as text and as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from pytest_msprobe.report.terminal import escape_control_chars

_LISTED = 20


@dataclass(frozen=True)
class Commit:
    """A commit that was tested, with its verdict and, unless it is good, the reason."""

    hash: str
    subject: str
    merge: bool
    verdict: str  # "good", "bad" or "skipped"
    reason: str

    def __str__(self) -> str:
        return f"{self.hash[:10]} {self.subject}"


@dataclass(frozen=True)
class Bisection:
    """What a search found: the first bad commit or its candidates, and the test's report there."""

    suspects: list[Commit]  # oldest first; all but the last were skipped
    tested: list[Commit]
    test: str
    report: dict[str, Any]  # of the check that fails at the last suspect; empty for a plain assertion
    folder: str
    notes: list[str]

    @property
    def commit(self) -> Commit | None:
        """The first bad commit, or None if skipped commits leave several candidates."""
        return self.suspects[0] if len(self.suspects) == 1 else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "commit": asdict(self.commit) if self.commit else None,
            "suspects": [asdict(commit) for commit in self.suspects],
            "tested": [asdict(commit) for commit in self.tested],
            "test": self.test,
            **{key: self.report.get(key) for key in ("culprit", "repro", "repro_command")},
            "folder": self.folder,
            "notes": self.notes,
        }

    def render(self) -> str:
        """Name the commit or its candidates, then give the test's failure there."""
        *skipped, bad = self.suspects
        lines = [f"The first bad commit is {bad}"]
        if skipped:
            lines = [f"The first bad commit is one of {len(self.suspects)}, as some cannot run the test:"]
            lines += [f"  {commit} ({commit.reason})" for commit in skipped[:_LISTED]]
            if len(skipped) > _LISTED:
                lines.append(f"  and {len(skipped) - _LISTED} more; --json lists them")
            lines.append(f"  {bad} (fails, as follows)")
        elif bad.merge:
            lines.append("It is a merge: the test passes on each side alone.")
        # A test's message ends with the ways to accept the change, which do not apply to a search.
        found = self.report.get("text", "").splitlines()
        kept = len(found) - len(self.report.get("ways_to_accept", []))
        lines += found[:kept] or [bad.reason]
        verdicts = [commit.verdict for commit in self.tested]
        counts = [f"{verdicts.count(kind)} {kind}" for kind in ("good", "bad", "skipped") if kind in verdicts]
        entries = [
            ("test", self.test),
            ("report", f"{self.folder}/{'report.html' if self.report else 'pytest.log'}"),
            ("commits", ", ".join(counts)),
        ]
        lines += [f"{label:<12} {text}" for label, text in entries]
        return "\n".join(map(escape_control_chars, [*lines, *(f"note: {note}" for note in self.notes)]))
