"""Write a golden as a msprobe dump, for msprobe's own tools."""

from __future__ import annotations

import argparse
import shutil
from contextlib import ExitStack
from pathlib import Path

from pytest_msprobe import frameworks
from pytest_msprobe.cli import common
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.report.terminal import printable
from pytest_msprobe.store.msprobe.writer import export
from pytest_msprobe.tools.stored.open_run import open_rank
from pytest_msprobe.trace.records import Array


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=common.path, metavar="GOLDEN", help="a golden, or a PrecisionDebugger's folder"
    )
    parser.add_argument("folder", type=common.path, metavar="DIR", help="a new folder for the steps")
    common.declare_choice(parser)


def _write_torch(file: Path, array: Array) -> None:
    frameworks.named("torch", "its tensors go into torch's files. Install it")
    from pytest_msprobe.frameworks.torch import pt_files

    pt_files.write(file, array)


def run(given: argparse.Namespace) -> int:
    call = common.Invocation(given)
    folder = given.folder
    found = call.find(given.path)
    shown = call.context.show(folder)
    if found.parts[0].file.suffix == ".json":
        raise MsprobeError(f"{found.shown} is in msprobe's format already. Name a golden.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MsprobeError(f"{shown} exists. Name a new folder.")
    written = list[Path]()
    bare = False
    with ExitStack() as undo, common.progress() as progress:
        undo.callback(_empty, folder)
        for rank in found.ranks:
            with ExitStack() as stack:
                trace = open_rank(found, rank, call.context, stack, progress).trace
                bare |= not any(value.summary and value.summary.statistics for value in trace.values)
                progress(f"writing {shown}", 1)
                try:
                    written += export(trace, folder, rank, _write_torch)
                except OSError as error:
                    raise MsprobeError(
                        f"Cannot write {shown}: {error.strerror}. Choose another place."
                    ) from None
        undo.pop_all()
    lines = [f"wrote {call.context.show(place)}" for place in written]
    lines += ["note: the golden has no max, min and mean; record it again, with the default store"] * bare
    common.say("\n".join(map(printable, lines)))
    return 0


def _empty(folder: Path) -> None:
    """Half an export would look like a run that ended early."""
    for step in folder.glob("step*"):
        shutil.rmtree(step, ignore_errors=True)
