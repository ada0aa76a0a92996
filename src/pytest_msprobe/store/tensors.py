"""Write full tensors as safetensors files on a background thread, and read them back."""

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

# Given a digest and a size, an opener opens a file to write to, or yields None if the file is there already.
Opener = Callable[[str, int], AbstractContextManager[IO[bytes] | None]]

_CHUNK_BYTES = 4 << 20
_QUEUED_CHUNKS = 8


def _safetensors_header(flat: Array) -> bytes:
    """Return the safetensors header for a file that holds only this flat array.

    The library would copy the tensor twice to put these bytes before it. It has no name for some fp8 types,
    so those are stored as bytes.
    """
    kind = flat.dtype
    bits = 8 * flat.itemsize
    name = {"bool": "BOOL", "bfloat16": "BF16"}.get(kind.name) or f"{kind.kind.upper()}{bits}"
    name = "U8" if kind.name.startswith("float8") else name
    entry = {"dtype": name, "shape": [flat.size], "data_offsets": [0, flat.nbytes]}
    text = json.dumps({"elements": entry}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_elements(file: bytes, dtype: str) -> Array:
    """Return the flat array in a tensor's file. Raises ValueError if the file is cut short."""
    kind = {"complex64": "f4", "complex128": "f8"}.get(dtype) or numpy_dtype(dtype)
    return np.frombuffer(file, kind, offset=min(8 + int.from_bytes(file[:8], "little"), len(file)))


class TensorWriter:
    """Writes tensors on a thread, so that the model waits only when the queue of chunks is full.

    The queue holds a tensor's digest and size, then its bytes in chunks, and at the very end None. The thread
    is a daemon of our own, which the recorder ignores. It would count a ThreadPoolExecutor's tasks as the
    test's.
    """

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self._queue: queue.Queue[tuple[str, int] | bytes | None] = queue.Queue(_QUEUED_CHUNKS)
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self.digests: set[str] = set()

    def add(self, digest: str, flat: Array) -> None:
        """Queue a tensor, unless it was added before. Raises the error of an earlier write, if any."""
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
            self._thread = threading.Thread(
                target=self._write_until_closed, name="pytest-msprobe-writer", daemon=True
            )
            self._thread.start()
        self.digests.add(digest)
        header = _safetensors_header(flat)
        data = flat.view(np.uint8)
        self._queue.put((digest, len(header) + len(data)))
        self._queue.put(header + data[:_CHUNK_BYTES].tobytes())
        for start in range(_CHUNK_BYTES, len(data), _CHUNK_BYTES):
            self._queue.put(data[start : start + _CHUNK_BYTES].tobytes())

    def _write_until_closed(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, tuple) and self._failure is None:
                try:
                    self._write_tensor(*item)
                except InterruptedError:
                    return
                except Exception as error:
                    self._failure = error

    def _write_tensor(self, digest: str, size: int) -> None:
        """Move one tensor's chunks from the queue to its file.

        Raises InterruptedError if the writer is closed before all of them have come.
        """
        with self._opener(digest, size) as file:
            while size:
                if not isinstance(chunk := self._queue.get(), bytes):
                    raise InterruptedError
                size -= len(chunk)
                if file is not None:
                    file.write(chunk)

    def close(self) -> Exception | None:
        """Wait until the queue is written, and return the error of a write that failed, if any."""
        if self._thread is not None:
            self._queue.put(None)
            self._thread.join()
            self._thread = None
        return self._failure
