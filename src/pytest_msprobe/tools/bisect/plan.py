"""What the processes of a search tell each other, through files."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

VARIABLE = "PYTEST_MSPROBE_BISECT"  # it names the scratch folder


@dataclass
class Outcome:
    """Of one run of pytest."""

    commit: str = ""
    # By test: "passed", "skipped", "differs" (a mismatch), "fails" (another assertion) or "error".
    tests: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    reports: dict[str, list[str]] = field(default_factory=dict)  # the files of its checks that failed
    problem: str = ""  # why the run does not count, or may not be complete
    stray: str = ""  # a file of the project that was imported from outside the worktree
    recorded: int = 0

    def having(self, *states: str) -> list[str]:
        return [test for test, state in self.tests.items() if state in states]

    def save(self, file: Path) -> None:
        with file.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(asdict(self)) + "\n")

    @classmethod
    def all_in(cls, file: Path) -> list[Outcome]:
        lines = file.read_text("utf-8").split("\n")[:-1] if file.exists() else []
        return [cls(**json.loads(line)) for line in lines]


@dataclass
class Plan:
    scratch: Path  # removed at the end
    kept: Path  # the goldens and each commit's reports
    top: Path  # of the user's working tree
    here: Path  # the folder that the command was given in, from the top
    arguments: list[str]
    import_path: list[str]  # folders of the project, from the top
    foreign: list[str]  # files that would be the project's code, but not a commit's
    store: str = ""  # the folder of full tensors, from the top
    named: list[str] = field(default_factory=list)  # the Python and configuration files among the arguments
    afresh: bool = False  # whether to pass over the user's goldens
    own_tests: bool = False  # whether a commit's tests are used where it has them
    records: bool = False
    watched: list[str] = field(default_factory=list)  # the tests that fail at BAD
    failures: list[str] = field(default_factory=list)  # the states that count as that

    @property
    def tree(self) -> Path:
        return self.scratch / "tree"

    @property
    def held(self) -> Path:
        return self.scratch / "held"

    @property
    def journal(self) -> Path:
        return self.scratch / "outcomes"

    @property
    def latest(self) -> Path:
        return self.scratch / "latest"

    def out(self, commit: str) -> Path:
        return self.kept / commit[:12]

    def save(self) -> None:
        (self.scratch / "plan").write_text(json.dumps(vars(self), default=str), "utf-8")

    @classmethod
    def load(cls, scratch: Path) -> Plan:
        found = json.loads((scratch / "plan").read_text("utf-8"))
        return cls(**found | {key: Path(found[key]) for key in ("scratch", "kept", "top", "here")})

    def verdict(self, outcome: Outcome) -> str:
        """Other tests than those that fail at BAD have no say, whatever became of them."""
        states = [outcome.tests.get(test) for test in self.watched]
        if not outcome.stray and any(state in self.failures for state in states):
            return "bad"
        return "good" if not outcome.stray and set(states) == {"passed"} else "skipped"
