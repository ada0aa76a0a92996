"""Full tensors: as safetensors files, written in the background."""

from __future__ import annotations

import json
import queue
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace import bounds
from pytest_msprobe.trace.records import Array, numpy_dtype

# Given a digest and a size, it opens a file; or gives None if the file is there already.
Opener = Callable[[str, int], AbstractContextManager[IO[bytes] | None]]

_CHUNK = 4 << 20
_CHUNKS = 8


def _header(flat: Array) -> bytes:
    """The library would copy the tensor twice to put these bytes before it. It cannot name every fp8."""
    kind = flat.dtype
    bits = 8 * flat.itemsize
    name = {"bool": "BOOL", "bfloat16": "BF16"}.get(kind.name) or f"{kind.kind.upper()}{bits}"
    name = "U8" if kind.name.startswith("float8") else name
    entry = {"dtype": name, "shape": [flat.size], "data_offsets": [0, flat.nbytes]}
    text = json.dumps({"elements": entry}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def elements(file: bytes, dtype: str) -> Array:
    """Raises ValueError if the file is cut short."""
    kind = {"complex64": "f4", "complex128": "f8"}.get(dtype) or numpy_dtype(dtype)
    return np.frombuffer(file, kind, offset=min(8 + int.from_bytes(file[:8], "little"), len(file)))


class TensorWriter:
    """The model goes on while a thread writes. It is held up only when that is some chunks behind."""

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self._queue: queue.Queue[tuple[str, int] | bytes | None] = queue.Queue(_CHUNKS)
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self.digests: set[str] = set()

    def add(self, digest: str, flat: Array) -> None:
        """Each distinct tensor is written once. Raises what an earlier write has."""
        if self._failure is not None:
            raise self._failure
        if digest in self.digests:
            return
        if flat.nbytes > bounds.TENSOR:
            raise MsprobeError(
                f"A tensor of {flat.nbytes >> 30} GiB is beyond the limit of {bounds.TENSOR >> 30} GiB for "
                "one that is kept in full. Choose the tensors to keep with tensors=."
            )
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="pytest-msprobe-writer", daemon=True)
            self._thread.start()
        self.digests.add(digest)
        header = _header(flat)
        data = flat.view(np.uint8)
        self._queue.put((digest, len(header) + len(data)))
        self._queue.put(header + data[:_CHUNK].tobytes())
        for start in range(_CHUNK, len(data), _CHUNK):
            self._queue.put(data[start : start + _CHUNK].tobytes())

    def _work(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, tuple) and self._failure is None:
                try:
                    self._write(*item)
                except InterruptedError:
                    return
                except Exception as error:
                    self._failure = error

    def _write(self, digest: str, size: int) -> None:
        with self._opener(digest, size) as file:
            while size:
                if not isinstance(chunk := self._queue.get(), bytes):
                    raise InterruptedError
                size -= len(chunk)
                if file is not None:
                    file.write(chunk)

    def close(self) -> Exception | None:
        """Waits for what is under way, and returns what went wrong."""
        if self._thread is not None:
            self._queue.put(None)
            self._thread.join()
            self._thread = None
        return self._failure
