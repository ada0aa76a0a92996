"""Write a golden as a msprobe dump, for ``pytest-msprobe export``."""

from __future__ import annotations

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from pytest_msprobe import frameworks
from pytest_msprobe.check.context import Context
from pytest_msprobe.check.progress import Progress
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.store.msprobe.writer import write_dump
from pytest_msprobe.store.runs import StoredRun
from pytest_msprobe.tools.stored.open_run import open_rank
from pytest_msprobe.trace.records import Array


class Exported(NamedTuple):
    """The paths that were written, and whether some rank of the golden had no max, min and mean."""

    paths: list[Path]
    lacks_statistics: bool


def export_run(run: StoredRun, folder: Path, context: Context, progress: Progress) -> Exported:
    """Write every rank of a golden into a new folder. If one fails, nothing is left behind."""
    shown = context.show(folder)
    if run.parts[0].file.suffix == ".json":
        raise MsprobeError(f"{run.shown} is in msprobe's format already. Name a golden.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MsprobeError(f"{shown} exists. Name a new folder.")
    paths: list[Path] = []
    lacks_statistics = False
    with ExitStack() as undo:
        undo.callback(_remove_steps, folder)
        for rank in run.ranks:
            with ExitStack() as stack:
                trace = open_rank(run, rank, context, stack, progress).trace
                if not any(value.summary and value.summary.statistics for value in trace.values):
                    lacks_statistics = True
                progress(f"writing {shown}", 1)
                try:
                    paths += write_dump(trace, folder, rank, _write_torch)
                except OSError as error:
                    raise MsprobeError(
                        f"Cannot write {shown}: {error.strerror}. Choose another place."
                    ) from None
        undo.pop_all()
    return Exported(paths, lacks_statistics)


def _write_torch(file: Path, array: Array) -> None:
    frameworks.require_framework_named("torch", "its tensors go into torch's files. Install it")
    from pytest_msprobe.frameworks.torch import pt_files

    pt_files.save_array(file, array)


def _remove_steps(folder: Path) -> None:
    """Remove an unfinished export, which would look like a run that ended early."""
    for step in folder.glob("step*"):
        shutil.rmtree(step, ignore_errors=True)
