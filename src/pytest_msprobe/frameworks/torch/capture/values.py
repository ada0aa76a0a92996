"""Which value of the trace a tensor holds.

A tensor is known by its place in memory and checked by a hash of its bytes. Neither its identity nor its
version counter will do: both miss writes through ``.data``, NumPy and kernels that do not declare them.
"""

from __future__ import annotations

import math
import weakref
from bisect import bisect_right
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.capture import uninitialised
from pytest_msprobe.frameworks.torch.capture.on_device import DeviceSummaries
from pytest_msprobe.frameworks.torch.capture.reading import (
    LARGE,
    Binding,
    Form,
    Memory,
    Reading,
    address_of,
    form_of,
)
from pytest_msprobe.frameworks.torch.capture.write_origins import Leads
from pytest_msprobe.trace import fingerprint
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Array, Origin, Summary, Value

if TYPE_CHECKING:
    from pytest_msprobe.frameworks.torch.capture.unseen_writes import UnseenWrites


class ValueTable:
    def __init__(self, builder: Builder, *, samples: bool) -> None:
        self._samples = samples
        self.on_stranger: Callable[[torch.Tensor, Reading], Reading | None] | None = None
        self.on_outsider: Callable[[torch.Tensor, Reading], None] | None = None
        self.unseen: UnseenWrites | None = None
        # Otherwise torch's own code may write out of sight: a wrapper's, or a backward pass that is left out.
        options = builder.options
        self._sees_every_op = samples and not (options.filtered or options.phase or options.steps)
        self._builder = builder
        self._trace = builder.trace
        self._memories: dict[int, Memory] = {}
        self._unusual = Memory()  # sparse, nested and wrapped tensors, which are known by their bytes alone
        self.has_met_unreadable = False
        self._sweep_at = 1024
        self.on_device = DeviceSummaries(builder) if builder.options.summaries == "device" else None
        self._summarises = builder.options.store != "structure"
        self.hashes = self._summarises and self.on_device is None
        self.names: dict[int, tuple[Origin, str, torch.Tensor]] = {}  # by id()

    def locate(self, tensor: torch.Tensor) -> Reading:
        if type(tensor) in host.PLAIN and tensor.is_cpu:
            try:  # it takes longer to ask a tensor whether it is sparse, nested or wrapped
                if (reading := self._locate_strided(tensor)).address:
                    return reading
            except RuntimeError:
                pass
        tensor = host.unwrapped(tensor)
        return self._locate_strided(tensor) if host.is_strided(tensor) else self._read_unusual(tensor)

    def _locate_strided(self, tensor: torch.Tensor) -> Reading:
        storage = tensor.untyped_storage()
        form = form_of(
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.is_conj(),
            tensor.is_neg(),
        )
        memory = self._memories.get(id(storage))
        if memory is None or memory.reference() is not storage:
            if len(self._memories) >= self._sweep_at:
                self._memories = {key: m for key, m in self._memories.items() if m.reference() is not None}
                self._sweep_at = 1024 + 2 * len(self._memories)
            memory = self._memories[id(storage)] = Memory(weakref.ref(storage))
        elif memory.awaited is not None:
            memory.awaited()
        return Reading(tensor, memory, form, address_of(tensor, storage, form))

    def _read_unusual(self, tensor: torch.Tensor) -> Reading:
        read = host.read_as_in_format_4 if self._builder.has_old_golden else host.read
        array = read(tensor)
        dtype = host.dtype_name(tensor)
        self.has_met_unreadable |= array is None
        flat = None if array is None else fingerprint.flatten(array)
        digest = None if flat is None else fingerprint.digest(flat, dtype)
        shape = host.shape_of(tensor, array)
        form = Form((shape, dtype, digest), dtype, shape, math.prod(shape))
        return Reading(tensor, self._unusual, form, digest=digest, flat=flat)

    def _hash(self, reading: Reading) -> None:
        memory = reading.memory
        form = reading.form
        if (
            reading.digest
            or not self.hashes
            or memory.awaited
            or (memory.blank and uninitialised.is_blank(reading))
        ):
            return
        if reading.address:
            reading.guard = guard = reading.hash_span()
            if form.span >= LARGE and self._samples:
                reading.sample = reading.take_sample()
            if form.contiguous:
                reading.digest = guard
                return
            # Gathering the elements costs far more than hashing them where they lie.
            bound = memory.views.get(form.key)
            reading.digest = (
                bound.digest if bound and bound.guard == guard else self._trace.aliases.get(guard)
            )
        if reading.digest is None and (flat := reading.elements()) is not None:
            reading.digest = fingerprint.digest(flat, form.dtype)
            if reading.guard and form.span <= form.bytes and not self._builder.forgets:  # gaps hold anything
                self._trace.aliases[reading.guard] = reading.digest

    def _summary(self, reading: Reading) -> Summary | None:
        if reading.digest is None or not self._summarises:
            return None
        summary = self._builder.known(reading.digest)
        if summary is None and (flat := reading.elements()) is not None:
            summary = self._builder.learn(reading.digest, flat, reading.form.dtype)
        return summary

    def _add(
        self, reading: Reading, origin: Origin, name: str = "", parents: tuple[int, ...] = ()
    ) -> Reading:
        if reading.memory.blank and uninitialised.is_blank(reading):
            origin = "blank"
        form = reading.form
        value = Value(form.dtype, form.shape, self._summary(reading), origin, name, parents)
        reading.value = self._trace.add(value)
        if (
            self.on_device
            and origin != "blank"
            and reading.memory is not self._unusual
            and not reading.memory.awaited
        ):
            self.on_device.launch(reading.value, reading.tensor, form)
        return _bind(reading)

    def _recognise(self, reading: Reading) -> bool:
        """Hashes it, and says whether it is what it was."""
        self._hash(reading)
        bound = reading.memory.views.get(reading.form.key)
        if (
            bound is None
            or bound.digest != reading.digest
            or (bound.digest is None and bound.epoch != reading.memory.epoch)
        ):
            return False
        reading.value = bound.value
        bound.epoch = reading.memory.epoch
        bound.guard = reading.guard
        bound.sample = reading.sample
        return True

    def _recognise_by_sample(self, reading: Reading) -> bool:
        """For a large tensor that nothing is known to have written. NumPy's hold makes a storage fixed."""
        memory = reading.memory
        bound = memory.views.get(reading.form.key)
        if (
            bound is None
            or bound.sample is None
            or bound.epoch != memory.epoch
            or memory.doubtful
            or not reading.address
            or self._trace.values[bound.value].origin not in ("op", "parameter")
            or not reading.tensor.untyped_storage().resizable()
            or reading.take_sample() != bound.sample
        ):
            return False
        reading.value = bound.value
        reading.digest = bound.digest
        reading.guard = bound.guard
        reading.sample = bound.sample
        return True

    def look_up(self, tensor: torch.Tensor, *, trusting: bool = False, again: bool = False) -> Reading:
        """The value of a tensor that is being used.

        ``trusting`` skips the hash if no write has been seen. ``again`` promises ``is_unchanged`` after the
        call, which hashes every byte, so that a sample will do for now.
        """
        reading = self.locate(tensor)
        memory = reading.memory
        if memory.leads is not None and self.unseen is not None:
            self.unseen.check(reading, thorough=again)
        bound = memory.views.get(reading.form.key)
        if bound is not None:
            if trusting and bound.epoch == memory.epoch and self._can_trust(reading, bound):
                reading.value = bound.value
                reading.digest = bound.digest
                return reading
            if again and bound.sample and self._recognise_by_sample(reading):
                return reading
        if self._recognise(reading) or self._record_unseen_write(reading):
            return reading
        memory.doubtful |= bound is not None and bound.epoch == memory.epoch
        if self.on_stranger and (delivered := self.on_stranger(tensor, reading)):
            return delivered
        known = self.names.get(id(tensor)) or self.names.get(id(reading.tensor))
        name = known[1] if known else ""
        if bound is None and not known:
            self._meet(tensor, reading)
        if memory.unwatched:
            return self._add(reading, "unwatched", name)
        since = bisect_right(memory.writes, (bound.epoch, math.inf)) if bound else 0
        writes = tuple(value for _, value in memory.writes[since:])
        if writes and (bound or not name):
            return self._add(reading, "derived", parents=(bound.value, *writes) if bound else writes)
        return self._add(reading, known[0] if known else "input", name)

    def _can_trust(self, reading: Reading, bound: Binding) -> bool:
        """Whether a tensor that no op has written since is as it was, as far as a glance can tell."""
        if self._trace.values[bound.value].origin == "input":
            return False
        if not reading.address or bound.guard is None or self.unseen is None:
            return True
        if bound.sample is not None:
            return reading.take_sample() == bound.sample
        return reading.form.span >= LARGE or reading.hash_span() == bound.guard

    def _record_unseen_write(self, reading: Reading) -> bool:
        """For a tensor that is not what it was. Returns whether that has become an op's doing."""
        memory = reading.memory
        bound = memory.views.get(reading.form.key)
        if self.unseen is None or bound is None or bound.epoch != memory.epoch:
            return False
        if bound.digest is None or reading.digest is None or memory.reused or memory.unwatched:
            return False
        exposed = memory.leads is not None and memory.leads.exposed
        if not exposed and not (memory.made_inside and self._sees_every_op):
            return False
        memory.doubtful = True
        self.unseen.overwritten(reading, bound.value)
        return self._recognise(reading)

    def look_up_result(self, tensor: torch.Tensor) -> Reading:
        """The value of a tensor that the user gets back, which Python code may have made or written."""
        reading = self.locate(tensor)
        memory = reading.memory
        if memory.leads is not None and self.unseen is not None:
            self.unseen.check(reading, thorough=True)
        if self._recognise(reading) or self._record_unseen_write(reading):
            return reading
        bound = memory.views.get(reading.form.key)
        if memory is self._unusual or memory.unwatched or id(tensor) in self.names:
            return self.look_up(tensor)
        if bound is not None and bound.epoch == memory.epoch:
            memory.doubtful = True
            return self._add(reading, "python", parents=(bound.value,))
        if not memory.views and (memory.made_inside or not reading.tensor.untyped_storage().resizable()):
            return self._add(reading, "python")
        return self.look_up(tensor)

    def add_array(self, array: Array) -> Reading:
        """The value of a number, list or array among the results."""
        self._hash(reading := self.locate(host.to_torch(array)))
        return self._add(reading, "python")

    def add_masked(self, reading: Reading, keep: Array) -> Reading | None:
        """The value that a tensor would have with zeros wherever ``keep`` is false."""
        form = reading.form
        parents = (reading.value,)
        if self.on_device and host.is_ordinary(reading.tensor):
            padded = torch.from_numpy(~keep).to(reading.tensor.device)
            masked = self.locate(reading.tensor.detach().masked_fill(padded, 0))
            return self._add(masked, "derived", parents=parents)
        if reading.digest is None or reading.memory is self._unusual or form.dtype.startswith("complex"):
            return None
        # The same bytes under the same mask have the same summary as before, or as in the golden.
        alias = fingerprint.digest_bytes(keep.tobytes(), f"{reading.digest}{form.shape}{keep.shape}".encode())
        digest = self._trace.aliases.get(alias)
        options = self._builder.options
        summary = self._builder.known(digest) if digest else None
        if summary and options.store != "tensor" and not options.tensors:
            value = self._trace.add(Value(form.dtype, form.shape, summary, "derived", parents=parents))
            return Reading(reading.tensor, reading.memory, form, value=value)
        if (flat := reading.elements()) is None:
            return None
        zeroed = np.where(keep, flat.reshape(form.shape), np.zeros((), flat.dtype))
        self._hash(masked := self.locate(host.to_torch(zeroed)))
        if masked.digest:
            self._trace.aliases[alias] = masked.digest
        return self._add(masked, "derived", parents=parents)

    def digest(self, reading: Reading) -> str | None:
        self._hash(reading)
        return reading.digest

    def _meet(self, tensor: torch.Tensor, reading: Reading) -> None:
        memory = reading.memory
        if self.on_outsider and not (memory.made_inside or memory.unwatched or memory is self._unusual):
            self.on_outsider(tensor, reading)

    def note_alias(self, tensor: torch.Tensor) -> None:
        """The block takes its ``data`` or its NumPy array, and may write through that."""
        if host.is_ordinary(tensor) and not tensor.is_meta:
            self._meet(tensor, self.locate(tensor))

    def note_constructed(self, tensor: torch.Tensor) -> None:
        """The block has built it from Python data. Memory that is NumPy's may be older than the block."""
        if host.is_ordinary(tensor) and tensor.untyped_storage().resizable():
            self.locate(tensor).memory.made_inside = True

    def is_unchanged(self, before: Reading) -> bool:
        if before.digest is None:
            return True
        tensor = before.tensor
        if (
            before.guard
            and address_of(tensor, tensor.untyped_storage(), before.form) == before.address
            and before.hash_span() == before.guard
        ):
            return True
        self._hash(now := self.locate(tensor))
        return now.digest == before.digest

    def produce(
        self, tensor: torch.Tensor, *, view_of: Reading | None = None, blank: bool = False
    ) -> Reading:
        """The value of an op's result."""
        reading = self.locate(tensor)
        memory = reading.memory
        if blank and memory is self._unusual:
            reading.value = self._trace.add(Value(reading.form.dtype, reading.form.shape, None, "blank"))
            _bind(reading)
        elif not memory.views and memory is not self._unusual:
            memory.blank |= blank
            memory.made_inside = True
            self._hash(reading)
            memory.writes.append((0, self._add(reading, "op").value))
        elif view_of is not None and _same_elements(view_of, reading):
            self._reshape(view_of, reading)
        elif not self._recognise(reading):
            if view_of is None or view_of.memory is not memory:
                _note_reuse(memory)
            self._add(reading, "op")
        return reading

    def _reshape(self, base: Reading, reading: Reading) -> None:
        """The same elements in the same order have the same summary."""
        memory = reading.memory
        form = reading.form
        old = memory.views[base.form.key]
        bound = memory.views.get(form.key)
        reading.digest = base.digest
        reading.guard = old.guard
        reading.sample = old.sample
        if bound and bound.digest == base.digest and (base.digest or bound.epoch == memory.epoch):
            reading.value = bound.value
        else:
            origin: Origin = "blank" if memory.blank and uninitialised.is_blank(reading) else "op"
            summary = self._trace.values[base.value].summary
            reading.value = self._trace.add(Value(form.dtype, form.shape, summary, origin))
            if self.on_device:
                self.on_device.share(reading.value, base.value)
        _bind(reading)

    def overwrite(self, tensor: torch.Tensor, *, index: Any = ..., scattered: bool = False) -> Reading:
        """The value of a written argument. ``scattered`` means that it is not known where."""
        reading = self.locate(tensor)
        memory = reading.memory
        if memory is self._unusual:
            known = self._recognise(reading) and self._trace.values[reading.value].origin != "blank"
            return reading if known else self._add(reading, "op")
        if reading.form.key not in memory.views:  # it is filled without being read
            self._meet(tensor, reading)
        whole = reading.form.bytes >= reading.tensor.untyped_storage().nbytes()
        if memory.blank and not scattered:
            uninitialised.mark_written(reading, index, whole=whole)
        elif memory.blank and memory.leads is not None and memory.leads.allocation is not None:
            uninitialised.mark_overwritten(
                reading, memory.leads.allocation.view.tensor(), memory.leads.marker
            )
        memory.epoch += 1
        if not self._recognise(reading):
            self._add(reading, "op")
        if whole:
            memory.writes.clear()
            memory.unwatched = False
        memory.writes.append((memory.epoch, reading.value))
        return reading

    def replaced(self, tensor: torch.Tensor, name: str = "") -> Reading:
        """The value of a tensor that other ranks have filled, out of sight."""
        reading = self.locate(tensor)
        memory = reading.memory
        memory.blank = memory.unwatched = False
        _note_reuse(memory)
        self._hash(reading)
        return self._add(reading, "op", name)

    def alive(self) -> set[int]:
        """The values that someone still holds. A view or a write does not count: it shares its memory."""
        memories = [memory for memory in self._memories.values() if memory.reference() is not None]
        return {value for memory in memories for epoch, value in memory.writes[:1] if epoch == 0}

    def last_value(self, tensor: torch.Tensor) -> int | None:
        """What it held when it was last seen, whatever it holds now."""
        reading = self.locate(tensor)
        bound = reading.memory.views.get(reading.form.key)
        return bound.value if bound else None

    def grow(self, tensor: torch.Tensor) -> None:
        """``resize_`` leaves the new elements unwritten."""
        memory = self.locate(tensor).memory
        memory.blank = memory is not self._unusual
        memory.written = None
        memory.leads = None

    def gather(self, tensor: torch.Tensor, parts: list[int], *, complete: bool) -> Reading:
        """The value of a gradient that autograd has put together from ``parts``."""
        reading = self.locate(tensor)
        reading.memory.made_inside = True
        _note_reuse(reading.memory)
        if len(parts) == 1 and reading.form.span >= LARGE and self._recognise_by_sample(reading):
            return reading  # autograd has only passed it on
        # Autograd adds up in place, which without a hash looks like no change.
        known = self._recognise(reading) and (len(parts) <= 1 or not self.on_device)
        if known and len(parts) <= 1:
            return reading
        if len(parts) == 1 and not self.on_device:
            part = self._trace.values[parts[0]]
            if part.shape == reading.form.shape and (part.summary and part.summary.digest) == reading.digest:
                reading.value = parts[0]
                return _bind(reading)
        if not complete:
            return self._add(reading, "unwatched")
        if known and reading.value > max(parts):
            return reading
        return self._add(reading, "derived", parents=tuple(parts)) if parts else self.look_up(tensor)

    def lose_track(self, tensor: torch.Tensor, *, written: bool, blank: bool = False) -> None:
        """For a result of an op that a filter left out."""
        tensor = host.unwrapped(tensor)
        if host.is_strided(tensor):
            memory = self.locate(tensor).memory
            memory.unwatched = True
            memory.blank = blank or (memory.blank and not written)
            memory.epoch += written

    def was_changed(self, tensor: torch.Tensor, *, in_place: bool = False) -> bool:
        """Whether a watched op wrote it; or made it, unless ``in_place``."""
        memory = self.memory_of(tensor)
        return memory is not None and any(epoch or not in_place for epoch, _ in memory.writes)

    def leads_of(self, storage: torch.UntypedStorage) -> Leads | None:
        memory = self._memories.get(id(storage))
        return memory.leads if memory and memory.reference() is storage else None

    def memory_of(self, tensor: torch.Tensor) -> Memory | None:
        """None if the block has not touched it."""
        tensor = host.unwrapped(tensor)
        if not host.is_strided(tensor) or torch.nn.parameter.is_lazy(tensor):
            return None
        memory = self._memories.get(id(storage := tensor.untyped_storage()))
        return memory if memory and memory.reference() is storage else None


def _note_reuse(memory: Memory) -> None:
    """It has been filled anew without an epoch, so a change in it proves no unseen write."""
    memory.reused = True
    if memory.leads is not None:
        memory.leads.addressed.clear()


def _bind(reading: Reading) -> Reading:
    memory = reading.memory
    memory.views[reading.form.key] = Binding(
        reading.value, reading.digest, memory.epoch, reading.guard, reading.sample
    )
    return reading


def _same_elements(base: Reading, view: Reading) -> bool:
    a = base.form
    b = view.form
    alike = a.contiguous and b.contiguous and a.offset == b.offset and a.size == b.size and a.dtype == b.dtype
    return alike and base.memory is view.memory
