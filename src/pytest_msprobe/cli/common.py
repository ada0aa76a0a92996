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
from pytest_msprobe.store.location import shell_quote_path
from pytest_msprobe.trace.ranges import Ranges

RUN_HELP = "a golden; or a dump's JSON file, step folder or root"
_SUFFIXES = {
    "html": (".html", ".htm"),
    "markdown": (".md", ".markdown"),
    "csv": (".csv",),
    "xlsx": (".xlsx",),
}


def parse_absolute_path(text: str) -> Path:
    """Convert an argument to an absolute path, with ``~`` expanded and symbolic links left as they are."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.normpath(Path(os.path.expanduser(text)).absolute()))  # noqa: PTH111


def _parse_ranges(text: str) -> Ranges | None:
    try:
        return Ranges.parse("", text)
    except MsprobeError:
        raise argparse.ArgumentTypeError(f"it takes numbers and ranges, as in 0,4-6, not {text!r}") from None


def add_step_and_rank(parser: argparse.ArgumentParser) -> None:
    """Add --step and --rank, which choose a part of a stored run."""
    for noun in ("step", "rank"):
        parser.add_argument(
            f"--{noun}", type=_parse_ranges, metavar="N", help=f"only these {noun}s, as in 0,4-6"
        )


def add_report_options(parser: argparse.ArgumentParser) -> None:
    """Add --json, --html and --markdown, which ``Invocation.conclude`` acts on."""
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--html", type=parse_absolute_path, metavar="FILE", help="write the report as one offline page"
    )
    parser.add_argument(
        "--markdown",
        type=parse_absolute_path,
        metavar="FILE",
        help="write an analysis for a bug report or CI",
    )


class Invocation:
    """One call of a subcommand: its shared options, the project's settings and the files to write."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.steps = getattr(args, "step", None)
        self._ranks = getattr(args, "rank", None)
        root, self.project = nearest_project(Path.cwd())
        self.context = Context.outside_pytest(root, self.project.tensor_store, self.project.tensor_cache)
        self._outputs = {kind: getattr(args, kind) for kind in _SUFFIXES if getattr(args, kind, None)}
        self._require_safe_outputs()

    def _require_safe_outputs(self) -> None:
        """Refuse output paths that look like slips, before the slow work starts or a dump is overwritten."""
        for kind, file in self._outputs.items():
            shown = self.context.show(file)
            suffix = file.suffix.lower()
            remedy = f"Name a {_SUFFIXES[kind][0]} file."
            other_kinds = _SUFFIXES.keys() - {kind}
            if any(self._outputs.get(other) == file or suffix in _SUFFIXES[other] for other in other_kinds):
                raise MsprobeError(f"--{kind} {shown} is a name for another kind of file. {remedy}")
            if file.is_dir() or (suffix not in _SUFFIXES[kind] and file.is_file() and file.stat().st_size):
                raise MsprobeError(f"--{kind} would overwrite {shown}. {remedy}")

    def find_run(self, location: Path) -> runs.StoredRun:
        """Find the stored run at a path, narrowed to the steps and ranks that were asked for."""
        return runs.find(location, self.context.show).only(self.steps, self._ranks)

    def command_line(self, *words: str) -> str:
        """Return a shell command that repeats this call, without its output options."""
        args = vars(self._args)
        options = list[str]()
        for key in ("step", "rank", "data_mapping", "cell_mapping", "api_mapping", "layer_mapping"):
            if value := args.get(key):
                options += [
                    f"--{key.replace('_', '-')}",
                    self.context.show(value) if isinstance(value, Path) else str(value),
                ]
        options += [f"--{key.replace('_', '-')}" for key in ("statistics", "any_dtype") if args.get(key)]
        return " ".join(["pytest-msprobe", *map(shell_quote_path, [*words, *options])])

    def conclude(
        self,
        report: Report,
        title: str,
        command_line: str,
        text: str,
        writers: Mapping[str, Callable[[Path], None]] = {},
    ) -> int:
        """Print the report, write the files that were asked for, and return the exit status.

        ``text`` is the report as printed. ``writers`` write the kinds of file other than HTML and Markdown.
        """
        needs_document = self._args.json or self._outputs.keys() - writers.keys()
        document = report.to_dict() if needs_document else {}
        notes = [f"note: {terminal.escape_control_chars(note)}" for note in report.notes]
        print_result(json.dumps(document, allow_nan=False) if self._args.json else "\n".join([text, *notes]))
        document |= {"test": title, "command": command_line, "text": "" if report.passed else text}
        for kind, file in self._outputs.items():
            self._write_atomically(file, writers.get(kind) or partial(_write_text, kind, document))
        return int(not report.passed)

    def _write_atomically(self, file: Path, write: Callable[[Path], None]) -> None:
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


def print_result(text: str) -> None:
    """Print to standard output. A reader that stops early, as head does, is not an error."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _write_text(kind: str, document: dict[str, Any], file: Path) -> None:
    """Write a report as HTML or Markdown."""
    from pytest_msprobe.report import markdown, page

    render = page.render if kind == "html" else markdown.render
    file.write_text(render([document]), "utf-8", "backslashreplace")


@contextmanager
def show_progress_bar() -> Iterator[Progress]:
    """Show a progress bar on a terminal while the block runs. A pipe or a log gets nothing."""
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

        def begin_progress_stage(what: str, length: int) -> Advance:
            bar.update(
                task, description=terminal.escape_control_chars(what), total=length, completed=0, refresh=True
            )
            return partial(bar.advance, task)

        yield begin_progress_stage
