"""The records that the processes of a search pass to each other through files."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

VARIABLE = "PYTEST_MSPROBE_BISECT"  # this variable gives pytest the commit and the scratch folder


@dataclass
class CommitOutcome:
    """What happened in one run of pytest, at one commit."""

    commit: str = ""
    # By test: "passed", "skipped", "differs" (a mismatch), "fails" (another assertion) or "error".
    tests: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    reports: dict[str, list[str]] = field(default_factory=dict)  # the files of its checks that failed
    problem: str = ""  # why the run does not count, or may not be complete
    stray: str = ""  # a file of the project that was imported from outside the worktree
    recorded: int = 0

    def having(self, *states: str) -> list[str]:
        """Return the tests that ended in one of these states."""
        return [test for test, state in self.tests.items() if state in states]

    def save(self, file: Path) -> None:
        """Append the outcome to a file, as one line of JSON."""
        with file.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(asdict(self)) + "\n")

    @classmethod
    def all_in(cls, file: Path) -> list[CommitOutcome]:
        """Read every complete line that ``save`` has appended to the file."""
        lines = file.read_text("utf-8").split("\n")[:-1] if file.exists() else []
        return [cls(**json.loads(line)) for line in lines]


@dataclass
class Plan:
    """The folders and settings of one search, which every step reads from the scratch folder."""

    scratch: Path  # removed at the end
    kept: Path  # stays at the end, with the goldens and each commit's reports
    top: Path  # the root of the user's working tree
    here: Path  # the folder that the command was given in, relative to the root
    arguments: list[str]  # pytest's
    import_path: list[str]  # folders of the project, relative to the root
    foreign: list[str]  # copies of the project's files outside the worktree, which no test may import
    store: str = ""  # the folder of full tensors, relative to the root
    named: list[str] = field(default_factory=list)  # the Python and configuration files among the arguments
    afresh: bool = False  # whether to record every golden at GOOD, ignoring the user's
    own_tests: bool = False  # whether a commit's tests are used where it has them
    records: bool = False  # whether this step records the goldens that are missing
    watched: list[str] = field(default_factory=list)  # the tests that fail at BAD
    failures: list[str] = field(default_factory=list)  # the states of a test that count as failing

    @property
    def tree(self) -> Path:
        """The worktree in which each commit is checked out."""
        return self.scratch / "tree"

    @property
    def held(self) -> Path:
        """The folder with the copies of the user's tests and configuration."""
        return self.scratch / "held"

    @property
    def journal(self) -> Path:
        """The file with the outcome of every commit that has been tested."""
        return self.scratch / "outcomes"

    @property
    def latest(self) -> Path:
        """The file in which pytest leaves its outcome for the step that started it."""
        return self.scratch / "latest"

    def out(self, commit: str) -> Path:
        """Return the folder for one commit's log, reports and repros."""
        return self.kept / commit[:12]

    def save(self) -> None:
        (self.scratch / "plan").write_text(json.dumps(vars(self), default=str), "utf-8")

    @classmethod
    def load(cls, scratch: Path) -> Plan:
        found = json.loads((scratch / "plan").read_text("utf-8"))
        return cls(**found | {key: Path(found[key]) for key in ("scratch", "kept", "top", "here")})

    def verdict(self, outcome: CommitOutcome) -> str:
        """Call a commit "good", "bad" or "skipped". Only the tests that fail at BAD count."""
        if outcome.stray:
            return "skipped"
        states = {outcome.tests.get(test) for test in self.watched}
        if not states.isdisjoint(self.failures):
            return "bad"
        return "good" if states == {"passed"} else "skipped"
