"""Read and write one golden: a ZIP file that appears whole or not at all."""

from __future__ import annotations

import errno
import filecmp
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.store import manifest
from pytest_msprobe.trace.records import Array, Summary, Trace, numpy_dtype

_MANIFEST, _NUMBERS = "manifest.json", "numbers.safetensors"
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, safetensors.SafetensorError, msgspec.MsgspecError, EOFError, OSError,
    ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError,
)  # fmt: skip
_REMEDY = "Restore it from version control, or record it again with --msprobe-golden."


def _member(digest: str) -> str:
    return f"tensors/{digest}.safetensors"


class GoldenWriter:
    """Streams to a hidden file beside the golden. Only ``commit`` touches the golden itself."""

    def __init__(self, path: Path, shown: str) -> None:
        self.path, self.shown = path, shown
        self._staged = path.with_name(f".{path.name}.{os.getpid()}.partial")
        self._stored: set[str] = set()
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            for leftover in path.parent.glob(f".{path.name}.*.partial"):  # from a run that was killed
                leftover.unlink(missing_ok=True)
            self._file = self._staged.open("wb")
            self._zip = zipfile.ZipFile(self._file, "w")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.discard()
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Free some space" if full else "Make the folder writable"
            raise MsprobeError(
                f"Cannot write the golden {self.shown}: {error.strerror}. {remedy}, or choose another "
                "with --msprobe-dir. An earlier golden, if there is one, is unchanged."
            ) from None

    def _add(self, name: str, data: bytes, compression: int) -> None:
        info = zipfile.ZipInfo(name)  # its date is fixed, in 1980
        info.create_system, info.external_attr = 3, 0o644 << 16
        with self._writing():
            self._zip.writestr(info, data, compression)

    def add_tensor(self, digest: str, flat: Array) -> None:
        if digest not in self._stored:
            self._stored.add(digest)
            self._add(
                _member(digest), safetensors.numpy.save({"elements": _storable(flat)}), zipfile.ZIP_STORED
            )

    def finish(self, trace: Trace) -> None:
        document, arrays = manifest.encode(trace)
        self._add(_MANIFEST, document, zipfile.ZIP_DEFLATED)
        self._add(_NUMBERS, safetensors.numpy.save(arrays), zipfile.ZIP_DEFLATED)
        with self._writing():
            self._zip.close()
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()

    def commit(self) -> bool:
        """Put the golden in place. False if the same bytes were there already."""
        with self._writing():
            filecmp.clear_cache()
            if self.path.is_file() and filecmp.cmp(self.path, self._staged, shallow=False):
                self._staged.unlink()
                return False
            self._staged.replace(self.path)
        return True

    def discard(self) -> None:
        for stream in ("_zip", "_file"):
            with suppress(OSError, ValueError, AttributeError):
                getattr(self, stream).close()
        with suppress(OSError):
            self._staged.unlink(missing_ok=True)
            self.path.parent.rmdir()  # only if this would have been its first golden


def _storable(flat: Array) -> Array:
    """Safetensors has no name for some of the fp8 types."""
    return flat.view(np.uint8) if flat.dtype.name.startswith("float8") else flat


@contextmanager
def open_golden(path: Path, shown: str) -> Iterator[Trace]:
    """The trace loads full tensors on demand, for as long as the block lasts."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise MsprobeError(f"Cannot read the golden {shown}: {error.strerror}. {_REMEDY}") from None
    with file:
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise MsprobeError(
                f"The golden {shown} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
            )
        try:
            archive = zipfile.ZipFile(file)
            trace = _read(archive, shown)
        except _DAMAGE as error:
            problem = f"corrupt ({error})"
            if not zipfile.is_zipfile(file):
                problem = "truncated" if start.startswith(b"PK") else "corrupt: it is not a golden file"
            raise MsprobeError(f"The golden {shown} is {problem if start else 'empty'}. {_REMEDY}") from None
        yield trace


def _read(archive: zipfile.ZipFile, shown: str) -> Trace:
    header = manifest.header(document := archive.read(_MANIFEST))
    if header.format != manifest.FORMAT or header.version < 1:
        raise ValueError("it is not a golden file")
    if header.version > manifest.VERSION:
        raise MsprobeError(
            f"The golden {shown} has format version {header.version}, newer than the "
            f"{manifest.VERSION} that this release reads. Upgrade pytest-msprobe."
        )
    trace = manifest.decode(document, safetensors.numpy.load(archive.read(_NUMBERS)))
    members = set(archive.namelist())
    for name in members - {_MANIFEST, _NUMBERS}:
        with archive.open(name) as member:  # reading it to the end verifies its checksum
            while member.read(1 << 20):
                pass

    def tensor(summary: Summary, dtype: str) -> Array | None:
        if _member(summary.digest) not in members:
            return None
        # The NumPy loader of safetensors cannot read every dtype that it writes.
        [(_, stored)] = safetensors.deserialize(archive.read(_member(summary.digest)))
        return np.frombuffer(
            stored["data"], {"complex64": "f4", "complex128": "f8"}.get(dtype) or numpy_dtype(dtype)
        )

    trace.tensor = tensor
    return trace
