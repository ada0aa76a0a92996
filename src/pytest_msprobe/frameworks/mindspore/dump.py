"""Drive MindSpore's own dump of compiled kernels, and read what it writes."""

from __future__ import annotations

import os
import re
import shutil
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import dump_settings
from pytest_msprobe.frameworks.mindspore.private import native
from pytest_msprobe.trace import dtypes
from pytest_msprobe.trace.records import Array, numpy_dtype

# type.full name.task.stream.time.side.slot.format[.dtype].npy
_FILE = re.compile(r"([^.]+)\.(.+)\.\d+\.\d+\.(\d+)\.(input|output)\.(\d+)\.[^.]+(?:\.([^.]+))?\.npy")
_KERNEL = re.compile(r"# Fullname with scope: \((.*)\)")
_LINE = re.compile(r"# In file (.+?):(\d+), \d+~")


@dataclass
class Kernel:
    kind: str
    name: str  # its scope and number, with underscores for slashes
    inputs: dict[int, Array] = field(default_factory=dict)
    outputs: dict[int, Array] = field(default_factory=dict)


class Dump:
    """It writes only between ``start`` and ``stop``."""

    def __init__(self) -> None:
        if dump_settings.VARIABLE not in os.environ:
            dump_settings.arm("kernels", Path())
        file = Path(os.environ[dump_settings.VARIABLE])
        if file.name != dump_settings.KERNELS:
            raise MsprobeError(
                f"level='kernel' needs MindSpore's dump, which {dump_settings.VARIABLE} or mindspore_dump "
                "has set up for another purpose. Unset that, or choose another level."
            )
        self._folder = file.parent

    def start(self) -> None:
        self._clear()
        native._set_init_iter(dump_settings.DUMPED_STEP)

    def stop(self) -> None:
        native._set_init_iter(0)
        self._clear()

    def _clear(self) -> None:
        for folder in self._folder.glob("rank_*/net"):
            shutil.rmtree(folder, ignore_errors=True)

    def take(self) -> list[Kernel]:
        """What has run since the last time, in order."""
        files = [
            (int(m[3]), m, file)
            for file in self._folder.glob("rank_*/net/*/*/*.npy")
            if (m := _FILE.fullmatch(file.name))
        ]
        kernels: list[Kernel] = []
        running: dict[tuple[Path, str], Kernel] = {}
        for _, match, file in sorted(files, key=lambda entry: entry[0]):
            kind, name, _, side, slot, dtype = match.groups()
            if kind == "Parameter" or kind.startswith("ValueNode") or "cst" in kind:
                continue
            kernel = running.get((file.parent, name))
            if kernel is None or int(slot) in getattr(kernel, f"{side}s"):  # in a loop it runs again
                kernel = running[file.parent, name] = Kernel(kind, name)
                kernels.append(kernel)
            if (array := _load(file, dtype)) is not None:
                getattr(kernel, f"{side}s")[int(slot)] = array
        self._clear()
        return kernels

    def sources(self) -> dict[str, list[tuple[str, int]]]:
        """The lines behind each kernel, the outermost first, from the graphs that the dump has saved."""
        found: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for file in sorted(self._folder.glob("rank_*/graphs/*.ir"), key=lambda file: file.stat().st_mtime_ns):
            lines: list[tuple[str, int]] = []
            for text in file.read_text("utf-8", "replace").splitlines():
                if kernel := _KERNEL.search(text):
                    lines = found[kernel[1].replace("/", "_")] = []
                elif line := _LINE.search(text):
                    lines.append((line[1], int(line[2])))
            file.unlink()
        return found


def _load(file: Path, spelled: str | None) -> Array | None:
    array: Array = np.load(file, allow_pickle=False)
    name = dtypes.canonical(spelled or array.dtype.name)
    return (
        array.astype(numpy_dtype(name), copy=False)
        if name in dtypes.NAMES and array.dtype.kind in "biufc"
        else None
    )
