"""Keep tensors in a temporary file until it is known which of them a golden needs."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.records import Array


class TensorSpool:
    """A temporary file of tensors, found by their digests."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._places: dict[str, tuple[int, int, np.dtype[Any]]] = {}  # by digest: start, length and dtype

    def add(self, digest: str, flat: Array) -> None:
        if digest in self._places:
            return
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._places[digest] = self._file.tell(), flat.nbytes, flat.dtype
            self._file.write(flat.tobytes())
        except OSError as error:
            raise MsprobeError(f"Cannot write to the temporary folder: {error.strerror}.") from None

    def drain(self, digests: Iterable[str]) -> Iterator[tuple[str, Array]]:
        """Yield once each of the ``digests`` that is held, with its elements. Then delete the file."""
        file = self._file
        self._file = None
        if file is None:
            return
        with file:
            for digest in digests:
                if digest in self._places:
                    start, length, dtype = self._places.pop(digest)
                    file.seek(start)
                    yield digest, np.frombuffer(file.read(length), dtype)
