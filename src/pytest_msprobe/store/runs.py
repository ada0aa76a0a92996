"""Find the files of a stored run, by rank and step: msprobe's dumps, or goldens."""

from __future__ import annotations

import dataclasses
import glob
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.store.location import SUFFIX
from pytest_msprobe.trace.ranges import Ranges

_STEP_FOLDER = re.compile(r"step(\d+)")
_PROCESS_FOLDER = re.compile(r"rank(\d*)|proc\d+")
_DEBUGGER_FILE = re.compile(r"rank(\d*)(?:\.part(\d+))?")
_RANK_GOLDEN = re.compile(r"(.*)\.rank(\d+)of\d+")
_JSON = ("dump.json", "debug.json")
_REMEDY = "Name a golden, a dump.json or debug.json, a step folder, or the folder that holds the steps."


class RunFile(NamedTuple):
    """One file of a stored run, with the rank and the step that it belongs to."""

    rank: int | None  # None for a single process
    step: int
    file: Path


@dataclass(frozen=True)
class StoredRun:
    """The files of one stored run. None of them has been read yet."""

    shown: str  # its path, as the user sees it
    parts: list[RunFile]
    notes: list[str] = field(default_factory=list)
    by_step: bool = True  # whether each step has its own files; a golden holds all its steps in one
    one_step: bool = False  # whether the user's path named a single step
    one_rank: bool = False  # whether it named a single rank
    within: Ranges | None = None  # the steps that are wanted of a golden

    @property
    def ranks(self) -> list[int | None]:
        return sorted({part.rank for part in self.parts}, key=lambda rank: rank or 0)

    @property
    def steps(self) -> list[int]:
        return sorted({part.step for part in self.parts})

    def parts_of(self, rank: int | None) -> list[RunFile]:
        """Return the files of one rank."""
        return [part for part in self.parts if part.rank == rank]

    def narrowed_to(self, other: StoredRun) -> StoredRun:
        """Narrow this run to the other's step or rank, if the other's path named a single one."""
        parts = self.parts
        if other.one_step and self.by_step and other.steps[0] in self.steps:
            parts = [part for part in parts if part.step == other.steps[0]]
        if other.one_rank and other.ranks[0] in self.ranks:
            parts = [part for part in parts if part.rank == other.ranks[0]]
        return dataclasses.replace(self, parts=parts)

    def only(self, steps: Ranges | None, ranks: Ranges | None) -> StoredRun:
        """Narrow the run to the steps and ranks that --step and --rank chose. None stands for all."""
        parts = self.parts
        if steps and self.by_step:
            parts = [part for part in parts if part.step in steps]
        if ranks:
            parts = [part for part in parts if part.rank is None or part.rank in ranks]
        if not parts:
            present = describe_numbers("step", self.steps)
            if self.ranks != [None]:
                present += f" and {describe_numbers('rank', self.ranks)}"
            raise MsprobeError(f"--step and --rank leave nothing of {self.shown}. It has {present}.")
        return dataclasses.replace(self, parts=parts, within=None if self.by_step else steps)


def describe_numbers(noun: str, numbers: Iterable[int | None]) -> str:
    """Word some steps or ranks, as in "step 3" or "ranks 0-2,5"."""
    given = [number or 0 for number in numbers]
    plural = "s" if len(given) > 1 else ""
    return f"{noun}{plural} {Ranges.parse(noun, given)}"


def debugger_file(root: Path, step: int, rank: int | None, part: int) -> Path:
    """Return the file that a PrecisionDebugger writes. A step has one part for each time it is started."""
    stem = "rank" if rank is None else f"rank{rank}"
    if part:
        stem += f".part{part}"
    return root / f"step{step}" / f"{stem}{SUFFIX}"


def find(path: Path, show: Callable[[Path], str]) -> StoredRun:
    """Find the run at a path: a golden, a dump's JSON file, or a folder of a process, a step or steps."""
    try:
        return _RunFinder(show).find(path)
    except OSError as error:
        raise MsprobeError(f"Cannot read {show(path)}: {error.strerror}. {_REMEDY}") from None


def _debugger_files(children: list[Path]) -> list[Path]:
    """Return the files that our PrecisionDebugger wrote, in the order of their part numbers."""
    files = [file for file in children if file.suffix == SUFFIX and _DEBUGGER_FILE.fullmatch(file.stem)]
    return sorted(files, key=lambda file: int(file.stem.partition(".part")[2] or 0))


def _number_in_name(pattern: re.Pattern[str], name: str) -> int | None:
    """Return the number in a name such as "step3", or None if the name does not match or has none."""
    found = pattern.fullmatch(name)
    return int(found[1]) if found and found[1] else None


class _RunFinder:
    """Walks the folders of one run, and keeps notes on what it leaves out."""

    def __init__(self, show: Callable[[Path], str]) -> None:
        self._show = show
        self._notes = list[str]()

    def find(self, path: Path) -> StoredRun:
        return self._run_in_folder(path) if path.is_dir() else self._run_in_file(path)

    def _run_in_file(self, path: Path) -> StoredRun:
        """Return the run in one file. A golden's name without a rank stands for those of all its ranks."""
        shown = self._show(path)
        if path.exists():
            files = [path]
        else:
            files = sorted(path.parent.glob(f"{glob.escape(path.stem)}.rank*{SUFFIX}"))
        if not files:
            raise MsprobeError(f"{shown} does not exist. {_REMEDY}")
        if path.suffix == ".json":
            return StoredRun(shown, [self._dump_part(path)], one_step=True, one_rank=True)
        step = _number_in_name(_STEP_FOLDER, path.parent.name)
        if step is not None and _DEBUGGER_FILE.fullmatch(path.stem):
            part = RunFile(_number_in_name(_DEBUGGER_FILE, path.stem), step, path)
            return StoredRun(shown, [part], one_step=True, one_rank=True)
        return dataclasses.replace(self._run_of_goldens(shown, files), one_rank=path.exists())

    def _run_in_folder(self, path: Path) -> StoredRun:
        """Return the run in a folder of steps, of one step, of one process or of goldens."""
        shown = self._show(path)
        numbered = [(_number_in_name(_STEP_FOLDER, child.name), child) for child in path.iterdir()]
        steps = sorted((step, child) for step, child in numbered if step is not None)
        own_parts = self._process_parts(path)
        if steps:
            parts = [
                part for step, child in steps if child.is_dir() for part in self._step_parts(child, step)
            ]
        else:
            parts = own_parts or self._step_parts(path, _number_in_name(_STEP_FOLDER, path.name) or 0)
        if parts:
            return StoredRun(shown, parts, self._notes, one_step=not steps, one_rank=bool(own_parts))
        if goldens := sorted(path.glob(f"*{SUFFIX}")):
            return self._run_of_goldens(shown, goldens)
        if steps or _STEP_FOLDER.fullmatch(path.name):
            raise MsprobeError(f"{shown} has only empty steps. Check the step and rank that were dumped.")
        raise MsprobeError(f"{shown} holds no dump and no golden. {_REMEDY}")

    def _run_of_goldens(self, shown: str, files: list[Path]) -> StoredRun:
        """Return the run whose ranks these goldens are. They must all be of one check."""
        found = [(_RANK_GOLDEN.fullmatch(file.stem), file) for file in files]
        parts = [RunFile(int(match[2]) if match else None, 0, file) for match, file in found]
        checks = {match[1] if match else file.name for match, file in found}
        if len(checks) > 1 or len({part.rank for part in parts}) < len(parts):
            raise MsprobeError(
                f"{shown} holds the goldens of several runs. Name one, such as {files[0].name}."
            )
        return StoredRun(shown, parts, by_step=False)

    @staticmethod
    def _dump_part(file: Path) -> RunFile:
        """Return a dump's JSON file with the rank and step that its folders' names give."""
        return RunFile(
            _number_in_name(_PROCESS_FOLDER, file.parent.name),
            _number_in_name(_STEP_FOLDER, file.parent.parent.name) or 0,
            file,
        )

    def _process_parts(self, folder: Path) -> list[RunFile]:
        return [self._dump_part(folder / name) for name in _JSON if (folder / name).is_file()]

    def _step_parts(self, folder: Path, step: int) -> list[RunFile]:
        """Return the files in a step's folder, which msprobe or our PrecisionDebugger wrote."""
        children = sorted(folder.iterdir())
        recorded = _debugger_files(children)
        processes = [
            child
            for child in children
            if _PROCESS_FOLDER.fullmatch(child.name) and self._process_parts(child)
        ]
        if recorded and processes:
            raise MsprobeError(
                f"{self._show(folder)} holds both {processes[0].name} and {recorded[0].name}, which are "
                "of two runs. Name one of them."
            )
        parts = [RunFile(_number_in_name(_DEBUGGER_FILE, file.stem), step, file) for file in recorded]
        parts += [part._replace(step=step) for process in processes for part in self._process_parts(process)]
        if any(part.rank is not None for part in parts):
            if any(part.rank is None for part in parts):
                self._notes.append(
                    f"{self._show(folder)} also has a process with no rank, which was left out"
                )
            return [part for part in parts if part.rank is not None]
        if len(processes) > 1:
            names = ", ".join(process.name for process in processes[:4])
            raise MsprobeError(
                f"{self._show(folder)} holds several runs: {names}. "
                "Name the folder of one of them, or delete the others."
            )
        if not parts and _STEP_FOLDER.fullmatch(folder.name):
            self._notes.append(f"{self._show(folder)} is empty")
        return parts
