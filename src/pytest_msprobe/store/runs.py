"""Find the files of a stored run, by rank and step: msprobe's dumps, or goldens."""

from __future__ import annotations

import glob
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.store.location import SUFFIX
from pytest_msprobe.trace.ranges import Ranges

_STEP = re.compile(r"step(\d+)")
_PROCESS = re.compile(r"rank(\d*)|proc\d+")
_RECORDED = re.compile(r"rank(\d*)(?:\.part(\d+))?")
_OF_RANK = re.compile(r"(.*)\.rank(\d+)of\d+")
_JSON = ("dump.json", "debug.json")
_WHAT = "Name a golden, a dump.json or debug.json, a step folder, or the folder that holds the steps."


class Part(NamedTuple):
    rank: int | None  # None for a single process
    step: int
    file: Path


@dataclass(frozen=True)
class Run:
    shown: str
    parts: list[Part]
    notes: list[str] = field(default_factory=list)
    by_step: bool = True  # False for a golden, which counts its steps itself
    one_step: bool = False  # the path that was given names one
    one_rank: bool = False
    within: Ranges | None = None  # the steps that are wanted of a golden

    @property
    def ranks(self) -> list[int | None]:
        return sorted({part.rank for part in self.parts}, key=lambda rank: rank or 0)

    @property
    def steps(self) -> list[int]:
        return sorted({part.step for part in self.parts})

    def of(self, rank: int | None) -> list[Part]:
        return [part for part in self.parts if part.rank == rank]

    def like(self, other: Run) -> Run:
        """Against the folder of one step or of one rank, only that one of this run counts."""
        parts = self.parts
        if other.one_step and self.by_step and other.steps[0] in self.steps:
            parts = [part for part in parts if part.step == other.steps[0]]
        if other.one_rank and other.ranks[0] in self.ranks:
            parts = [part for part in parts if part.rank == other.ranks[0]]
        return replace(self, parts=parts)

    def only(self, steps: Ranges | None, ranks: Ranges | None) -> Run:
        parts = [part for part in self.parts if not steps or not self.by_step or part.step in steps]
        parts = [part for part in parts if not ranks or part.rank is None or part.rank in ranks]
        if not parts:
            raise MsprobeError(
                f"--step and --rank leave nothing of {self.shown}. It has {spell('step', self.steps)}"
                f"{' and ' + spell('rank', self.ranks) if self.ranks != [None] else ''}."
            )
        return replace(self, parts=parts, within=None if self.by_step else steps)


def spell(noun: str, numbers: Iterable[int | None]) -> str:
    given = [number or 0 for number in numbers]
    return f"{noun}{'s' * (len(given) > 1)} {Ranges.parse(noun, given)}"


def recorded_at(root: Path, step: int, rank: int | None, part: int) -> Path:
    """Where a PrecisionDebugger writes. A step has several parts if it is started several times."""
    return root / f"step{step}" / f"rank{'' if rank is None else rank}{f'.part{part}' * bool(part)}{SUFFIX}"


def find(path: Path, show: Callable[[Path], str]) -> Run:
    try:
        return _Finder(show).run(path)
    except OSError as error:
        raise MsprobeError(f"Cannot read {show(path)}: {error.strerror}. {_WHAT}") from None


def _number(pattern: re.Pattern[str], name: str) -> int | None:
    found = pattern.fullmatch(name)
    return int(found[1]) if found and found[1] else None


class _Finder:
    def __init__(self, show: Callable[[Path], str]) -> None:
        self._show = show
        self._notes = list[str]()

    def run(self, path: Path) -> Run:
        shown = self._show(path)
        if not path.is_dir():
            files = (
                [path]
                if path.exists()
                else sorted(path.parent.glob(f"{glob.escape(path.stem)}.rank*{SUFFIX}"))
            )
            if not files:
                raise MsprobeError(f"{shown} does not exist. {_WHAT}")
            if path.suffix == ".json":
                return Run(shown, [self._dumped(path)], one_step=True, one_rank=True)
            if (step := _number(_STEP, path.parent.name)) is not None and _RECORDED.fullmatch(path.stem):
                return Run(
                    shown, [Part(_number(_RECORDED, path.stem), step, path)], one_step=True, one_rank=True
                )
            return replace(self._goldens(shown, files), one_rank=path.exists())
        if steps := sorted((n, f) for f in path.iterdir() if (n := _number(_STEP, f.name)) is not None):
            parts = [part for step, folder in steps if folder.is_dir() for part in self._step(folder, step)]
        else:
            parts = self._process(path) or self._step(path, _number(_STEP, path.name) or 0)
        if parts:
            return Run(shown, parts, self._notes, one_step=not steps, one_rank=bool(self._process(path)))
        if goldens := sorted(path.glob(f"*{SUFFIX}")):
            return self._goldens(shown, goldens)
        if steps or _STEP.fullmatch(path.name):
            raise MsprobeError(f"{shown} has only empty steps. Check the step and rank that were dumped.")
        raise MsprobeError(f"{shown} holds no dump and no golden. {_WHAT}")

    def _goldens(self, shown: str, files: list[Path]) -> Run:
        found = [(_OF_RANK.fullmatch(file.stem), file) for file in files]
        parts = [Part(int(match[2]) if match else None, 0, file) for match, file in found]
        checks = {match[1] if match else file.name for match, file in found}
        if len(checks) > 1 or len({part.rank for part in parts}) < len(parts):
            raise MsprobeError(
                f"{shown} holds the goldens of several runs. Name one, such as {files[0].name}."
            )
        return Run(shown, parts, by_step=False)

    @staticmethod
    def _dumped(file: Path) -> Part:
        return Part(_number(_PROCESS, file.parent.name), _number(_STEP, file.parent.parent.name) or 0, file)

    def _process(self, folder: Path) -> list[Part]:
        return [self._dumped(folder / name) for name in _JSON if (folder / name).is_file()]

    def _step(self, folder: Path, step: int) -> list[Part]:
        children = sorted(folder.iterdir())
        recorded = [(m, f) for f in children if f.suffix == SUFFIX and (m := _RECORDED.fullmatch(f.stem))]
        recorded.sort(key=lambda pair: int(pair[0][2] or 0))
        processes = [f for f in children if _PROCESS.fullmatch(f.name) and self._process(f)]
        if recorded and processes:
            raise MsprobeError(
                f"{self._show(folder)} holds both {processes[0].name} and {recorded[0][1].name}, which are "
                "of two runs. Name one of them."
            )
        parts = [Part(_number(_RECORDED, file.stem), step, file) for _, file in recorded]
        parts += [part._replace(step=step) for process in processes for part in self._process(process)]
        if any(part.rank is not None for part in parts):
            if any(part.rank is None for part in parts):
                self._notes.append(
                    f"{self._show(folder)} also has a process with no rank, which was left out"
                )
            return [part for part in parts if part.rank is not None]
        if len(processes) > 1:
            raise MsprobeError(
                f"{self._show(folder)} holds several runs: {', '.join(f.name for f in processes[:4])}. "
                "Name the folder of one of them, or delete the others."
            )
        if not parts and _STEP.fullmatch(folder.name):
            self._notes.append(f"{self._show(folder)} is empty")
        return parts
