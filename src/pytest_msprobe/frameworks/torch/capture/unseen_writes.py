"""Find the writes that no op has made, and record each as an op of its module.

They come from raw pointers, NumPy and extensions. A write is looked for when its tensor is next used, and at
the end of the step, so workspace that is freed unused is never compared.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.capture import uninitialised
from pytest_msprobe.frameworks.torch.capture.reading import Reading
from pytest_msprobe.frameworks.torch.capture.write_origins import Leads, Suspect, UnseenCall, View
from pytest_msprobe.trace import fingerprint
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.op_names import UNSEEN_WRITE
from pytest_msprobe.trace.records import Op, Scope

if TYPE_CHECKING:
    from pytest_msprobe.frameworks.torch.capture.recorder import Recorder

# The calls that hand out a tensor's memory, by their plain names.
POINTERS = frozenset(("data_ptr", "const_data_ptr", "untyped_storage", "storage"))
EXPOSING = POINTERS | {"numpy", "array", "dlpack", "__cuda_array_interface__"}

_HELD = 8  # tensors outside every module that are kept alive, as one may be the block's last result
_KEPT = 64  # open calls, and layouts of one storage
_RECENT = 8  # ops whose outputs stand in for the inputs of a write that has left no lead
_SEARCHED = 256  # ops among which the maker of a value is looked for


def contents(reading: Reading) -> str | None:
    """A hash of what the tensor holds now, whatever the check's store."""
    if reading.address:
        return reading.hash_span()
    array = host.read(reading.tensor)
    return None if array is None else fingerprint.digest(fingerprint.flatten(array), reading.form.dtype)


def is_called_by_torch() -> bool:
    """Whether torch's own Python code makes the current call. It asks for addresses only to compare them."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("pytest_msprobe."):
        frame = frame.f_back
    if frame is not None and frame.f_code.co_name == "handle_torch_function" and frame.f_back is not None:
        frame = frame.f_back.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("torch.")


class UnseenWrites:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._builder = recorder.builder
        self._values = recorder.values
        # An old golden has no such ops, so the run must be seen as that one was.
        self.enabled = not self._builder.has_old_golden
        self._calls: dict[Scope, UnseenCall] = {}
        self._held: deque[tuple[UnseenCall, torch.Tensor]] = deque()
        self._storages: weakref.WeakKeyDictionary[torch.UntypedStorage, None] = weakref.WeakKeyDictionary()

    def allocated(self, tensor: torch.Tensor, location: str) -> None:
        """Call it for the result of ``empty``."""
        if not self.enabled or not uninitialised.can_be_marked(tensor):
            return
        memory = self._values.locate(tensor).memory
        if not memory.blank:
            return
        marker = (
            uninitialised.first_bits(tensor) if uninitialised.torch_fills_it() else uninitialised.fill(tensor)
        )
        call = self._open_call(None)
        call.suspects.append(suspect := Suspect(View.of(tensor), call, location))
        memory.leads = Leads(suspect, marker)
        self._follow(tensor, call, hold=True)

    def exposed(self, tensor: torch.Tensor, how: str) -> None:
        """Call it when the block takes the tensor's address or its NumPy array, by the method ``how``."""
        if not self.enabled or not self._builder.selection.in_step:
            return
        if not host.is_ordinary(tensor) or tensor.is_meta or not tensor.numel():
            return
        is_new = self.claim(tensor)
        reading = self._values.look_up(tensor)
        call = self._open_call(-1 if is_new else reading.value)
        call.newest = max(call.newest, reading.value)
        if not is_new and reading.value not in call.inputs:
            call.inputs.append(reading.value)
        self.suspect(reading, call, self._recorder.locator.here(), contents(reading))
        self._follow(tensor, call, hold="storage" not in how)  # which is how a program asks if it is freed

    def suspect(self, reading: Reading, call: UnseenCall, location: str, digest: str | None) -> None:
        """Make the call the author of any change from ``digest`` that no op accounts for."""
        memory = reading.memory
        leads = memory.leads = memory.leads or Leads()
        leads.exposed = memory.doubtful = True  # so a sample of it will not do
        call.suspects.append(
            suspect := Suspect(View.of(reading.tensor), call, location, digest, memory.epoch)
        )
        leads.addressed[reading.form.key] = suspect
        if len(leads.addressed) > _KEPT:
            del leads.addressed[next(iter(leads.addressed))]

    def claim(self, tensor: torch.Tensor) -> bool:
        """Before unseen code is given marked memory, have it compared from now on, markers and all.

        Returns whether the tensor has elements that nothing has written.
        """
        memory = self._values.memory_of(tensor)
        if memory is None or memory.leads is None or not host.is_ordinary(tensor):
            return False
        self.check(reading := self._values.locate(tensor), thorough=True)
        if memory.leads is None or memory.leads.allocation is None:
            return False
        unwritten = uninitialised.is_blank(reading)
        whole = memory.leads.allocation.view.tensor()
        if uninitialised.torch_fills_it() and memory.written is None and whole is not None:
            uninitialised.fill(whole)  # its NaN would count as the kernel's
        memory.blank = False
        memory.written = None
        memory.leads.allocation = None
        memory.epoch += 1
        memory.writes += [(memory.epoch, value) for _, value in memory.writes[:1]]
        return unwritten

    def _open_call(self, value: int | None) -> UnseenCall:
        """The call that a tensor is for. One that is made after a call has written is for the next."""
        scope = self._recorder.scope()
        call = self._calls.get(scope)
        if call is not None and not call.over and (value is None or value > call.newest):
            waits = self._values.on_device is not None and not call.inputs  # for nothing, most likely
            call.over = not waits and any(self._has_changed(each, thorough=False) for each in call.suspects)
        if call is None or call.over:
            call = self._calls[scope] = UnseenCall(scope, UNSEEN_WRITE)
            if len(self._calls) > _KEPT:
                del self._calls[next(iter(self._calls))]
        return call

    def _follow(self, tensor: torch.Tensor, call: UnseenCall, *, hold: bool) -> None:
        """Have the tensor looked at when the step ends."""
        self._storages[tensor.untyped_storage()] = None
        if call.scope.call >= 0 or not hold:
            return
        self._held.append((call, tensor.detach()))
        if len(self._held) > _HELD:
            self.check(self._values.locate(self._held.popleft()[1]), thorough=True)

    def check(self, reading: Reading, *, thorough: bool) -> None:
        """Record the writes to this memory that its leads point to."""
        memory = reading.memory
        leads = memory.leads
        if leads is None or memory.awaited is not None:
            return
        if not memory.blank:
            leads.allocation = None
        if leads.allocation is not None and uninitialised.is_blank(reading):
            self._check_allocation(leads, leads.allocation, reading, thorough=thorough)
        if leads.addressed:
            self._check_addressed(leads)
        if leads.allocation is None and not leads.exposed:
            memory.leads = None

    def _check_allocation(self, leads: Leads, suspect: Suspect, reading: Reading, *, thorough: bool) -> None:
        memory = reading.memory
        if (self._values.on_device and not thorough) or (tensor := suspect.view.tensor()) is None:
            return
        if uninitialised.has_unseen_write(tensor, leads.marker, memory.written, thorough=thorough):
            memory.blank = False
            memory.written = None
            leads.allocation = None
            memory.doubtful = True
            self._record_call(suspect, tensor)

    def _check_addressed(self, leads: Leads) -> None:
        changed = []
        for suspect in leads.addressed.values():
            if (tensor := suspect.view.tensor()) is None:
                continue
            reading = self._values.locate(tensor)
            digest = contents(reading)
            if digest != suspect.digest and suspect.epoch == reading.memory.epoch:
                changed.append((suspect, tensor))
            suspect.digest = digest
            suspect.epoch = reading.memory.epoch
        if changed:
            leads.addressed.clear()
        for suspect, tensor in changed:
            self._record_call(suspect, tensor)

    def _record_call(self, suspect: Suspect, tensor: torch.Tensor) -> None:
        call = suspect.call
        call.over = True
        self._held = deque(entry for entry in self._held if entry[0] is not call)  # the rest is workspace
        own = self._values.last_value(tensor)
        # A kernel that was given no other address may have found its inputs in any way.
        unknown = all(value == own for value in call.inputs)
        inputs = [*call.inputs, *self._recent_values()] if unknown else list(call.inputs)
        self.record(call.name, call.scope, suspect.location, inputs, {"out": tensor}, partial=unknown)

    def overwritten(self, reading: Reading, old: int) -> None:
        """Record a write that has left no lead, over the value ``old``."""
        recorder = self._recorder
        ops = self._builder.trace.ops[-_SEARCHED:]
        maker = next((op for op in reversed(ops) if op.kind == "op" and old in op.outputs.values()), None)
        scope = recorder.thread.leaving or recorder.scope()
        location = recorder.locator.here()
        if maker is not None:  # the innermost module that was running both then and now
            running = [*recorder.thread.scopes, scope]
            around = [each for each in running if _contains(each.module, maker.scope.module)]
            scope = around[-1] if around else Scope(lane=scope.lane)
            if scope.module == maker.scope.module or not location:
                location = maker.location
        inputs = [old, *self._recent_values()]
        self.record(UNSEEN_WRITE, scope, location, inputs, {"out": reading.tensor}, partial=True)

    def _recent_values(self) -> list[int]:
        """What the latest ops have made. A write is likely to have read these, and inherits from them."""
        trace = self._builder.trace
        ops = [op for op in trace.ops[-8 * _RECENT :] if op.kind == "op"][-_RECENT:]
        made = (value for op in ops for value in op.outputs.values())
        return [v for v in made if trace.values[v].dtype in FLOATS and trace.values[v].origin != "blank"]

    def record(
        self,
        name: str,
        scope: Scope,
        location: str,
        inputs: Iterable[int],
        written: Mapping[str, torch.Tensor],
        *,
        partial: bool,
    ) -> None:
        """Add an op that has already written these tensors, and cannot be run again."""
        builder = self._builder
        values = self._values
        scope = replace(scope, step=builder.step)
        title = builder.name(scope, f"{scope.module}/{name}" if scope.module else name)
        if not builder.selection.admits(title, name, scope.module) or builder.options.phase == "backward":
            for tensor in written.values():
                values.lose_track(tensor, written=True)
            return
        op = Op(title, name, scope, location=location, partial=partial)
        op.inputs = {str(number): value for number, value in enumerate(dict.fromkeys(inputs))}
        readings = {slot: values.overwrite(tensor) for slot, tensor in written.items()}
        op.outputs = {slot: reading.value for slot, reading in readings.items()}
        op.device = next(iter(written.values())).device.type
        if scope.call < 0 and (outer := self._recorder.thread.outer) is not None:
            op.method = outer.method
            outer.ran_ops = True
        keeps = (
            builder.selection.keeps_tensors(title, name, scope.module) and builder.options.level != "module"
        )
        index = self._recorder.emit(op, None, list(readings.values()) if keeps else ())
        self._recorder.note_raw_writes(index, written.values())

    def end_step(self) -> None:
        """Record the writes that nothing has used, to memory that is still alive."""
        changed = [suspect for suspect in self._suspects() if self._has_changed(suspect, thorough=True)]
        held = {id(tensor.untyped_storage()) for _, tensor in self._held}
        if any(id(suspect.view.storage()) not in held for suspect in changed):
            gc.collect()  # or it would be up to the collector's timing whether garbage counts as alive
        for tensor in [suspect.view.tensor() for suspect in changed]:
            if tensor is not None:
                self.check(self._values.locate(tensor), thorough=True)
        self._held.clear()
        self._calls.clear()
        for storage in list(self._storages):
            leads = self._values.leads_of(storage)
            if leads is not None:
                leads.addressed.clear()
            if leads is None or leads.allocation is None:
                del self._storages[storage]

    def _suspects(self) -> Sequence[Suspect]:
        found: list[Suspect] = []
        for storage in list(self._storages):
            if (leads := self._values.leads_of(storage)) is not None:
                found += filter(None, [leads.allocation, *leads.addressed.values()])
        return found

    def _has_changed(self, suspect: Suspect, *, thorough: bool) -> bool:
        storage = suspect.view.storage()
        leads = None if storage is None else self._values.leads_of(storage)
        if leads is None or (tensor := suspect.view.tensor()) is None:
            return False
        reading = self._values.locate(tensor)
        memory = reading.memory
        if suspect is leads.allocation:
            return memory.blank and uninitialised.has_unseen_write(
                tensor, leads.marker, memory.written, thorough=thorough
            )
        is_current = leads.addressed.get(reading.form.key) is suspect and suspect.epoch == memory.epoch
        return is_current and contents(reading) != suspect.digest

    def close(self) -> None:
        self._held.clear()


def _contains(module: str, inner: str) -> bool:
    return not module or inner == module or inner.startswith(f"{module}.")
