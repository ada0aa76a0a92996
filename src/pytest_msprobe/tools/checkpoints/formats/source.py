"""The bytes of a checkpoint's files, and what to say when they are not right."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace import bounds
from pytest_msprobe.trace.dtypes import NAMES
from pytest_msprobe.trace.records import Array, numpy_dtype

Show = Callable[[Path], str]
# Scales and packed weights that NumPy has no number type for. Their bytes are compared.
_AS_BYTES = ("float8_e8m0fnu", "float4_e2m1fn_x2", "bits8")


@dataclass(frozen=True)
class Source:
    """A stretch of a file. It is read and never mapped, so that what was compared leaves memory."""

    path: Path
    shown: str
    start: int
    size: int

    @classmethod
    def of(cls, path: Path, show: Show) -> Source:
        if not path.is_file():
            raise MsprobeError(f"{show(path)} is missing. Copy the whole checkpoint again.")
        source = cls(path, show(path), 0, path.stat().st_size)
        if source.head(32).startswith(b"version https://git-lfs"):
            raise MsprobeError(f"{source.shown} is only a Git LFS pointer. Run 'git lfs pull'.")
        return source

    def part(self, start: int, size: int) -> Source:
        if start < 0 or size < 0 or start + size > self.size:
            raise self.damaged(f"it needs {self.start + start + size:,} bytes")
        return replace(self, start=self.start + start, size=size)

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Stretch(self))

    def damaged(self, why: str) -> MsprobeError:
        return MsprobeError(f"{self.shown} is cut short or damaged: {why}. Copy or save it again.")

    @contextmanager
    def parsing(self, what: str) -> Iterator[None]:
        """A damaged file can make a parser raise anything."""
        try:
            yield
        except (MsprobeError, PermissionError):
            raise
        except Exception:
            raise self.damaged(f"{what} cannot be read") from None


class _Stretch(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source = source
        self._at = 0
        self._file = source.path.open("rb", buffering=0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._source.size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._source.start + self._at)
        count = self._file.readinto(memoryview(buffer)[: max(self._source.size - self._at, 0)]) or 0
        self._at += count
        return count

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def gather(parts: Sequence[Source]) -> Array:
    """Their bytes, one after the other."""
    raw = np.empty(sum(part.size for part in parts), np.uint8)
    at = 0
    for part in parts:
        with part.open() as stream:
            if stream.readinto(raw[at : at + part.size].data) != part.size:
                raise part.damaged("it shrank while it was read")
        at += part.size
    return raw


def inside(folder: Path, name: object, index: str, show: Show) -> Source:
    """A file that an index names. Only in Hugging Face's cache may it be a link to somewhere else."""
    if isinstance(name, str) and "\0" not in name and not Path(name).anchor and ".." not in Path(name).parts:
        root = Path(os.path.realpath(folder))
        caches = [up.parent / "blobs" for up in root.parents if up.name == "snapshots"]
        target = Path(os.path.realpath(folder / name))
        if target.is_relative_to(root) or target.parent in caches:
            return Source.of(folder / name, show)
    raise MsprobeError(
        f"{index} names {str(name)[-80:]!r}, which leads outside the checkpoint's folder. "
        "Put the file itself in the folder, and name it there."
    )


def form(dtype: str, sizes: Sequence[int], name: str, source: Source) -> tuple[str, tuple[int, ...], int]:
    """The dtype to read a tensor as, its shape and its bytes."""
    dtype = "uint8" if dtype in _AS_BYTES else dtype
    shape = tuple(sizes)
    if dtype not in NAMES:
        raise MsprobeError(
            f"{name} in {source.shown} has the dtype {dtype}, which cannot be read. Save it as another."
        )
    if not all(isinstance(size, int) and size >= 0 for size in shape) or len(shape) > 30:
        raise source.damaged(f"{name} has no valid shape")
    if (size := math.prod(shape) * numpy_dtype(dtype).itemsize) > bounds.TENSOR:
        raise MsprobeError(
            f"{name} in {source.shown} is beyond the limit of {bounds.TENSOR >> 30} GiB for one tensor. "
            "Save it in parts."
        )
    return dtype, shape, size


def reader(parts: Sequence[Source], dtype: str, shape: tuple[int, ...]) -> Callable[[], Array]:
    return lambda: gather(parts).view(numpy_dtype(dtype)).reshape(shape)
