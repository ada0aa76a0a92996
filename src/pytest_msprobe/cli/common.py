"""What the commands share: choosing a run, showing progress, and writing the result."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pytest_msprobe.check.context import Context
from pytest_msprobe.check.progress import Advance, Progress, no_progress
from pytest_msprobe.config import nearest_project
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.files import atomic_write
from pytest_msprobe.report import terminal
from pytest_msprobe.report.model import Report
from pytest_msprobe.store import runs
from pytest_msprobe.store.location import quoted
from pytest_msprobe.trace.ranges import Ranges

RUN = "a golden; or a dump's JSON file, step folder or root"
_SUFFIXES = {
    "html": (".html", ".htm"),
    "markdown": (".md", ".markdown"),
    "csv": (".csv",),
    "xlsx": (".xlsx",),
}


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.normpath(Path(os.path.expanduser(text)).absolute()))  # noqa: PTH111


def _numbers(text: str) -> Ranges | None:
    try:
        return Ranges.parse("", text)
    except MsprobeError:
        raise argparse.ArgumentTypeError(f"it takes numbers and ranges, as in 0,4-6, not {text!r}") from None


def declare_choice(parser: argparse.ArgumentParser) -> None:
    for noun in ("step", "rank"):
        parser.add_argument(f"--{noun}", type=_numbers, metavar="N", help=f"only these {noun}s, as in 0,4-6")


def declare_reports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=path, metavar="FILE", help="write the report as one offline page")
    parser.add_argument(
        "--markdown", type=path, metavar="FILE", help="write an analysis for a bug report or CI"
    )


class Invocation:
    def __init__(self, given: argparse.Namespace) -> None:
        self._given = given
        self.steps = getattr(given, "step", None)
        self._ranks = getattr(given, "rank", None)
        root, self.project = nearest_project(Path.cwd())
        self.context = Context.outside_pytest(root, self.project.tensor_store, self.project.tensor_cache)
        self._outputs = {kind: file for kind in _SUFFIXES if (file := getattr(given, kind, None))}
        self._require_safe_outputs()

    def _require_safe_outputs(self) -> None:
        """Before the long part, and so that a slip overwrites no dump."""
        for kind, file in self._outputs.items():
            shown = self.context.show(file)
            suffix = file.suffix.lower()
            others = [other for other in self._outputs if self._outputs[other] == file and other != kind]
            if others or any(suffix in suffixes for other, suffixes in _SUFFIXES.items() if other != kind):
                raise MsprobeError(
                    f"--{kind} {shown} is a name for another kind of file. Name a {_SUFFIXES[kind][0]} file."
                )
            if file.is_dir() or (suffix not in _SUFFIXES[kind] and file.is_file() and file.stat().st_size):
                raise MsprobeError(f"--{kind} would overwrite {shown}. Name a {_SUFFIXES[kind][0]} file.")

    def find(self, place: Path) -> runs.Run:
        return runs.find(place, self.context.show).only(self.steps, self._ranks)

    def command(self, *words: str) -> str:
        """With the options that choose and judge, for someone else to run."""
        given = vars(self._given)
        options = list[str]()
        for key in ("step", "rank", "data_mapping", "cell_mapping", "api_mapping", "layer_mapping"):
            if value := given.get(key):
                options += [
                    f"--{key.replace('_', '-')}",
                    self.context.show(value) if isinstance(value, Path) else str(value),
                ]
        options += [f"--{key.replace('_', '-')}" for key in ("statistics", "any_dtype") if given.get(key)]
        return " ".join(["pytest-msprobe", *map(quoted, [*words, *options])])

    def conclude(
        self,
        report: Report,
        title: str,
        command: str,
        text: str,
        writers: Mapping[str, Callable[[Path], None]] = {},
    ) -> int:
        """Print the report, write the files that were asked for, and give the exit status."""
        wanted = self._given.json or self._outputs.keys() - writers.keys()
        document = report.to_dict() if wanted else {}
        notes = [f"note: {terminal.printable(note)}" for note in report.notes]
        say(json.dumps(document, allow_nan=False) if self._given.json else "\n".join([text, *notes]))
        document |= {"test": title, "command": command, "text": "" if report.passed else text}
        for kind, file in self._outputs.items():
            self._write(file, writers.get(kind) or partial(_write_text, kind, document))
        return int(not report.passed)

    def _write(self, file: Path, write: Callable[[Path], None]) -> None:
        """Call ``write`` so that an older file stays as it is until the new one is complete."""
        try:
            if file.is_symlink() or (file.exists() and not file.is_file()):
                write(file)  # a rename would replace the link or the device itself
            else:
                with atomic_write(file) as partial_file:
                    write(partial_file)
        except OSError as error:
            raise MsprobeError(
                f"Cannot write {self.context.show(file)}: {error.strerror}. Choose another place."
            ) from None


def say(text: str) -> None:
    """A reader that stops early, as head does, must not change the exit status."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _write_text(kind: str, document: dict[str, Any], file: Path) -> None:
    from pytest_msprobe.report import markdown, page

    file.write_text((page if kind == "html" else markdown).render([document]), "utf-8", "backslashreplace")


@contextmanager
def progress() -> Iterator[Progress]:
    """One line on a terminal, which is gone at the end. Nothing goes to a pipe or a log."""
    if not sys.stderr.isatty():
        yield no_progress
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.BarColumn(20),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("")

        def begin(what: str, length: int) -> Advance:
            bar.update(task, description=terminal.printable(what), total=length, completed=0, refresh=True)
            return partial(bar.advance, task)

        yield begin
