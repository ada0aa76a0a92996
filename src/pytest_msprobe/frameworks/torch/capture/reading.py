"""A tensor at one moment: where it lies, and a hash of what it holds."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.capture.write_origins import Leads
from pytest_msprobe.trace import fingerprint
from pytest_msprobe.trace.dtypes import NAMES
from pytest_msprobe.trace.records import Array, numpy_dtype

# A slice of this costs a hundredth of an array. Only addresses within a living storage are ever sliced.
_ADDRESSES = memoryview((ctypes.c_char * (1 << 60)).from_address(0)).cast("B")
_SPARSEST = 4  # of a view with wider gaps, it is quicker to gather the elements than to hash the gaps too
_SAMPLES = 256
LARGE = 1 << 17  # bytes; from here on a sample is much cheaper than a hash


class Form(Struct, frozen=True, gc=False):
    """What follows from a tensor's layout."""

    key: Hashable
    dtype: str
    shape: tuple[int, ...]
    size: int = 0
    bytes: int = 0
    offset: int = 0
    strides: tuple[int, ...] = ()  # in bytes
    span: int = 0  # the bytes from its first element to its last; 0 unless they can be hashed where they lie
    end: int = 0  # of these, in its storage
    contiguous: bool = False
    label: Any = b""  # goes into the hash of the span


@lru_cache(maxsize=4096)
def form_of(
    offset: int, shape: tuple[int, ...], stride: tuple[int, ...], kind: torch.dtype, conj: bool, neg: bool
) -> Form:
    shape = tuple(shape)
    dtype = host.name_of(kind)
    item = kind.itemsize
    size = math.prod(shape)
    span = host.extent(shape, stride, 0) * item
    contiguous = size == 0 or all(
        length == 1 or step == math.prod(shape[axis + 1 :])
        for axis, (length, step) in enumerate(zip(shape, stride, strict=True))
    )
    direct = dtype in NAMES and not conj and not neg and span <= _SPARSEST * size * item
    return Form(
        (offset, shape, stride, dtype, conj, neg),
        dtype,
        shape,
        size,
        size * item,
        offset,
        tuple(step * item for step in stride),
        span * direct,
        offset * item + span,
        contiguous and not conj and not neg,
        (dtype if contiguous else f"{dtype}{shape}{stride}").encode(),
    )


class Binding(Struct, gc=False):
    """The value that one view of a storage held when it was last seen."""

    value: int
    digest: str | None
    epoch: int
    guard: str | None
    sample: bytes | None


class Memory(Struct, gc=False):
    """One storage."""

    reference: Any = None  # weak, to the Python object that torch keeps for as long as the storage lives
    views: dict[Hashable, Binding] = {}
    writes: list[tuple[int, int]] = []  # (epoch, value) since it was last written whole
    epoch: int = 0
    unwatched: bool = False
    blank: bool = False
    written: Array | None = None  # which elements of a blank storage have been filled
    awaited: Callable[[], None] | None = None  # a collective is filling it; this records that if it is done
    doubtful: bool = False  # it has changed before without an op that said so
    made_inside: bool = False  # the block has made it, by an op or from Python data
    reused: bool = False  # autograd, a collective or an op's hidden state fills it, with no new epoch
    leads: Leads | None = None


class Reading(Struct, gc=False):
    tensor: torch.Tensor
    memory: Memory
    form: Form
    address: int = 0  # of its span, if that is in the host's memory
    digest: str | None = None
    guard: str | None = None  # a hash of the span; the digest itself if the tensor is contiguous
    sample: bytes | None = None
    flat: Array | None = None
    value: int = -1

    def span(self) -> memoryview:
        return _ADDRESSES[self.address : self.address + self.form.span]

    def take_sample(self) -> bytes:
        """A few bytes from all over it. The odd step visits every byte of an element in turn."""
        return self.span()[:: self.form.span // _SAMPLES | 1].tobytes()

    def hash_span(self) -> str:
        address = self.address
        form = self.form
        return fingerprint.digest_bytes(_ADDRESSES[address : address + form.span], form.label)

    def copy(self) -> Array:
        """The elements of a tensor that has an address, as they are now."""
        form = self.form
        kind = numpy_dtype(self.form.dtype)
        source = (
            self.span() if form.contiguous else np.ndarray(form.shape, kind, self.span(), 0, form.strides)
        )
        flat = np.frombuffer(source.tobytes(), kind)
        return fingerprint.flatten(flat) if kind.kind == "c" else flat

    def elements(self) -> Array | None:
        """Flat, in logical order. It may be the tensor's own memory, and so is valid only for now."""
        if self.flat is None:
            form = self.form
            array = (
                np.ndarray(form.shape, numpy_dtype(form.dtype), self.span().toreadonly(), 0, form.strides)
                if self.address
                else host.read(self.tensor)
            )
            self.flat = None if array is None else fingerprint.flatten(array)
        return self.flat


def address_of(tensor: torch.Tensor, storage: torch.UntypedStorage, form: Form) -> int:
    """0 if it has to be read another way. Sharded parameters have their storage freed between uses."""
    if not form.span or not tensor.is_cpu or storage.nbytes() < form.end:
        return 0
    try:
        start = storage.data_ptr()
    except RuntimeError:  # autograd's own zeros have a size and no memory
        return 0
    return start and start + form.end - form.span
