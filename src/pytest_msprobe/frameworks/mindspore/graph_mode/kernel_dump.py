"""Drive MindSpore's own dump of compiled kernels, and read what it writes."""

from __future__ import annotations

import os
import re
import shutil
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import dump_settings
from pytest_msprobe.frameworks.mindspore import private
from pytest_msprobe.trace import dtypes
from pytest_msprobe.trace.records import Array, numpy_dtype

# A tensor's file is named type.full name.task.stream.time.side.slot.format[.dtype].npy
_FILE = re.compile(r"([^.]+)\.(.+)\.\d+\.\d+\.(\d+)\.(input|output)\.(\d+)\.[^.]+(?:\.([^.]+))?\.npy")
_KERNEL = re.compile(r"# Fullname with scope: \((.*)\)")
_LINE = re.compile(r"# In file (.+?):(\d+)(~\d+)?(?:, (\d+~\d+))?/(.*)")


class SourceLine(NamedTuple):
    """One frame of the Python stack that led to a kernel, as the saved graph gives it."""

    file: str
    number: int
    columns: str
    opens_cell: bool  # it is the head of a construct, or of a compiled function


@dataclass
class DumpedKernel:
    """One run of a kernel, with its tensors by position."""

    kind: str
    name: str  # its scope and number, with underscores for slashes
    graph: str
    inputs: dict[int, Array] = field(default_factory=dict)
    outputs: dict[int, Array] = field(default_factory=dict)
    lines: tuple[SourceLine, ...] = ()  # the calls that led to it, the outermost first


class KernelDump:
    """MindSpore's dump of kernels, which writes files only between ``start`` and ``stop``."""

    def __init__(self) -> None:
        if dump_settings.VARIABLE not in os.environ:
            dump_settings.write_settings("kernels", Path())
        file = Path(os.environ[dump_settings.VARIABLE])
        if file.name != dump_settings.KERNELS:
            raise MsprobeError(
                f"level='kernel' needs MindSpore's dump, which {dump_settings.VARIABLE} or mindspore_dump "
                "has set up for another purpose. Unset that, or choose another level."
            )
        self._folder = file.parent
        self._graphs: dict[str, dict[str, list[list[SourceLine]]]] = {}

    def start(self) -> None:
        self._delete_dumped_files()
        private.set_dump_step(dump_settings.DUMPED_STEP)

    def stop(self) -> None:
        private.set_dump_step(0)
        self._delete_dumped_files()

    def _delete_dumped_files(self) -> None:
        for folder in self._folder.glob("rank_*/net"):
            shutil.rmtree(folder, ignore_errors=True)

    def take(self) -> list[DumpedKernel]:
        """Read the kernels that have run since the last call, in order, and delete their files."""
        files = []
        for file in self._folder.glob("rank_*/net/*/*/*.npy"):
            if match := _FILE.fullmatch(file.name):
                written_at = int(match[3])
                files.append((written_at, match, file))
        kernels: list[DumpedKernel] = []
        running: dict[tuple[Path, str], DumpedKernel] = {}
        for _, match, file in sorted(files, key=lambda entry: entry[0]):
            kind, name, _, side, slot, dtype = match.groups()
            if kind == "Parameter" or kind.startswith("ValueNode") or "cst" in kind:
                continue
            kernel = running.get((file.parent, name))
            if kernel is None or int(slot) in getattr(kernel, f"{side}s"):  # in a loop it runs again
                kernel = DumpedKernel(kind, name, graph=file.parent.parent.name)
                running[file.parent, name] = kernel
                kernels.append(kernel)
            if (array := _load_dumped_tensor(file, dtype)) is not None:
                getattr(kernel, f"{side}s")[int(slot)] = array
        self._add_lines(kernels)
        self._delete_dumped_files()
        return kernels

    def _add_lines(self, kernels: list[DumpedKernel]) -> None:
        """Give each kernel its source lines from the saved graph.

        That graph numbers its kernels anew but in the same order, so they are matched by their rank.
        """
        numbers: dict[tuple[str, str], set[int]] = defaultdict(set)
        for kernel in kernels:
            stem, number = _split_number(kernel.name)
            numbers[kernel.graph, stem].add(number)
        for kernel in kernels:
            stem, number = _split_number(kernel.name)
            ran = sorted(numbers[kernel.graph, stem])
            saved = self._saved_graph(kernel.graph).get(stem, [])
            if len(ran) == len(saved):
                kernel.lines = tuple(saved[ran.index(number)])

    def _saved_graph(self, number: str) -> dict[str, list[list[SourceLine]]]:
        """Parse a saved graph into the lines behind each kernel, by its name without the number."""
        if number not in self._graphs:
            found: dict[tuple[str, int], list[SourceLine]] = {}
            lines: list[SourceLine] = []
            for file in self._folder.glob(f"rank_*/graphs/*_graph_{number}.ir"):
                for text in file.read_text("utf-8", "replace").splitlines():
                    if kernel := _KERNEL.search(text):
                        lines = found[_split_number(kernel[1].replace("/", "_"))] = []
                    elif line := _LINE.search(text):
                        opens = bool(line[3]) and ("def construct" in line[5] or "@" in line[5])
                        lines.append(SourceLine(line[1], int(line[2]), line[4] or "", opens))
            graph = self._graphs[number] = defaultdict(list)
            for (stem, _), lines in sorted(found.items()):
                graph[stem].append(lines)
        return self._graphs[number]


def _split_number(name: str) -> tuple[str, int]:
    """Split a kernel's name, such as ``Default_Add-op3``, into its stem and its number."""
    stem, _, number = name.rpartition("-op")
    return (stem, int(number)) if number.isdecimal() else (name, 0)


def _load_dumped_tensor(file: Path, dtype_in_name: str | None) -> Array | None:
    """Load a dumped tensor in the dtype that its file's name gives. Returns None if it is not numeric."""
    array: Array = np.load(file, allow_pickle=False)
    name = dtypes.canonical_dtype(dtype_in_name or array.dtype.name)
    if name not in dtypes.NAMES or array.dtype.kind not in "biufc":
        return None
    return array.astype(numpy_dtype(name), copy=False)
