"""Write a single-op test for an op of a stored run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pytest_msprobe import frameworks
from pytest_msprobe.check.context import Context
from pytest_msprobe.check.op_check import OpCheck, OpReceiver
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.check.trial import Trial
from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.cotangents import Cotangents
from pytest_msprobe.frameworks.isolation import Crashed, run_in_worker
from pytest_msprobe.frameworks.protocol import Baseline, CapturedCall, Framework, LazyReplay
from pytest_msprobe.judge import limits, op_traits
from pytest_msprobe.judge.call.replay import CannotReplay, Outcome
from pytest_msprobe.judge.measure import exactly
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.run.port.dialects import framework_of
from pytest_msprobe.judge.verdict import Verdict
from pytest_msprobe.report.model import Report
from pytest_msprobe.repro import expect
from pytest_msprobe.repro.case import NoRepro
from pytest_msprobe.repro.write import try_repro, write_repro
from pytest_msprobe.store.msprobe import names
from pytest_msprobe.store.output import repro_files
from pytest_msprobe.store.runs import describe_numbers
from pytest_msprobe.tools.shadow.check import passing_builder
from pytest_msprobe.tools.stored import synthetic_values
from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.records import Array, Op, Trace, Value, numpy_dtype
from pytest_msprobe.trace.slots import is_gradient_slot

_SLICE = re.compile(r"<(-?\d*):(-?\d*):(-?\d*)>")
_LARGEST = 2**31  # elements that are drawn for one tensor


class _OpRaised(NoRepro):
    pass


@dataclass
class Written:
    files: list[Path] = field(default_factory=list)
    drawn: int = 0  # tensors that the run had not kept
    fails: bool = False  # on this machine, now
    stored_error: float | None = None  # of the result that the run kept, against the test's answer


class _Arguments:
    def __init__(self, trace: Trace, framework: Framework, device: str, seed: int) -> None:
        self._trace = trace
        self._framework = framework
        self._device = device
        self._random = np.random.default_rng(seed)
        self.drawn = 0

    def array(self, value: Value) -> Array:
        flat = self._trace.elements(value)
        kind = numpy_dtype(value.dtype)
        if flat is not None and flat.size == value.size * (1 + (kind.kind == "c")):
            return (flat.view(kind) if kind.kind == "c" else flat.astype(kind)).reshape(value.shape)
        if value.size > _LARGEST:
            raise NoRepro(f"an input of {value.describe()} is too large to draw")
        self.drawn += value.origin != "blank"
        return synthetic_values.draw(value, self._random)

    def of(self, op: Op, *, gradients: bool) -> dict[str, Any]:
        def tensor(slot: str) -> object:
            value = self._trace.values[op.inputs[slot]]
            figures = value.summary.statistics if value.summary else None
            frozen = value.origin == "buffer" or (figures is not None and figures.requires_grad is False)
            frozen |= op.op.endswith(("batch_norm", "instance_norm")) and slot in (
                "1",
                "2",
                "running_mean",
                "running_var",
            )
            wanted = gradients and value.dtype in FLOATS and not frozen and "mask" not in slot
            return self._framework.stored_ops.tensor(self.array(value), self._device, wanted)

        named = dict(op.arguments)
        for slot in op.inputs:
            key, _, position = slot.partition(".")
            if not position:
                named[key] = "<tensor>"
            elif key not in op.arguments and position.isdigit():  # a list of nothing but tensors
                named.setdefault(key, []).append("<tensor>")
        named = {key: item for key, item in named.items() if key != "device" and key != "out"}
        numbered = sorted((key for key in named if key.isdigit()), key=int)
        if numbered != [str(n) for n in range(len(numbered))]:
            raise NoRepro("one of its arguments was not recorded")
        ordered = {key: named[key] for key in (*numbered, *named)}
        built: dict[str, Any] = nests.rebuild(
            ordered, "", lambda slot, leaf: tensor(slot) if slot in op.inputs else self._literal(slot, leaf)
        )
        return {
            key: tuple(item) if op.op.endswith("item") and isinstance(item, list) else item
            for key, item in built.items()
        }

    def _literal(self, slot: str, leaf: Any) -> Any:
        if leaf in ("inf", "-inf", "nan"):
            return float(leaf)
        if not isinstance(leaf, str) or not leaf.startswith("<"):
            return leaf
        if found := _SLICE.fullmatch(leaf):
            return slice(*(int(part) if part else None for part in found.groups()))
        if leaf in ("<Ellipsis>", "<device>"):
            return ... if leaf == "<Ellipsis>" else self._device
        try:
            return self._framework.stored_ops.constant(leaf[1:-1])
        except LookupError:
            raise NoRepro(f"its argument {slot} was recorded only as {leaf}") from None


class _Writing(OpReceiver):
    """It is offered the call as that runs again here."""

    replays = True

    def __init__(self, setup: Setup, op: Op, stored: Trace, written: Written) -> None:
        self.builder = passing_builder(setup)
        self._context = setup.context
        self._op = op
        self._stored = stored
        self._written = written
        self.problem = "it has no backward pass" if op.phase == "backward" else "it gives no tensor"

    def receive(self, index: int, offer: LazyReplay, arrays: Mapping[int, Array]) -> None:
        op = self.builder.trace.ops[-1]
        if op.kind == "op" and op.phase == self._op.phase and not self._written.files:
            try:
                if (call := offer and offer()) is None:
                    raise CannotReplay("it cannot be run on its own")
                call.run_unwatched(lambda: self._write(op, call))
            except (NoRepro, CannotReplay) as reason:
                self.problem = str(reason)
            except OSError as error:
                self.problem = f"its folder cannot be written ({error.strerror})"

    def _write(self, op: Op, call: CapturedCall) -> None:
        baseline = Baseline()
        written = self._written
        attempt = Trial(op, self.builder.trace, call, baseline, RuleBook((), "")).as_it_ran()
        exact = call.against(baseline).redo("precise")
        slots = [slot for slot, outcome in attempt.outcomes.items() if outcome.ruling and slot in exact]
        if op.phase == "forward" and slots:
            self._check_stored(exact[slots[0]])
        for slot in slots[:8]:
            outcome = attempt.outcomes[slot]
            value = attempt.values[slot]
            if not outcome.failed:
                terms = limits.terms((self.builder.trace.values[v] for v in op.inputs.values()), value)
                limit = max(limits.blind(0.0, eps_of(value.dtype), terms), 8 * outcome.error)
                outcome = Outcome(None, want=exact[slot], limit=limit)
            case = call.case(slot, self._context.root)
            variant = re.sub(r"\W", "_", slot, flags=re.ASCII) if written.files else ""
            file = write_repro(
                self._context.repro, self._op, case, expect.from_baseline(outcome, value, case), variant
            )
            written.files.append(file)
            written.fails |= try_repro(file)

    def _check_stored(self, want: Array) -> None:
        if (value := next((self._stored.values[v] for v in self._op.outputs.values()), None)) is None:
            return
        if value.origin != "blank" and value.shape != want.shape:
            raise NoRepro(
                f"it gives {list(want.shape)} here and {list(value.shape)} there, so an argument is missing"
            )
        random = op_traits.is_random(self._op.op)
        if not self._written.drawn and not random and (flat := self._stored.elements(value)) is not None:
            with np.errstate(all="ignore"):
                wide = flat.astype(np.float64), flatten(want).astype(np.float64)
                self._written.stored_error = exactly(*wide, value).error

    def conclude(self) -> Report:
        return Report(Verdict(), recorded=True)


def write_entry(trace: Trace, op: Op, context: Context, device: str) -> Written:
    """The answer is the same call in float64 on the CPU. Raises NoRepro.

    The op may be given numbers that were drawn for it, so it runs in another process.
    """
    name = framework_of(trace) or "torch"
    frameworks.named(name, "a repro is tried as it is written")  # here, so that a fork need not import it
    work = partial(_write_or_refuse, name, trace, op, context, device)
    try:
        written = run_in_worker(work, device, lambda found: isinstance(found, Written) and found.fails)
    except Crashed as crash:
        _remove(context.repro)
        raise NoRepro(f"run on its own, the op {crash}") from None
    if isinstance(written, NoRepro):
        raise written
    return written


def _remove(folder: Path) -> None:
    """The folder itself may be one that the user named."""
    for file in repro_files(folder):
        file.unlink(missing_ok=True)


def _write_or_refuse(
    framework: str, trace: Trace, op: Op, context: Context, device: str
) -> Written | NoRepro:
    """Return a refusal that any process would give. An exception from the op may be this process's alone."""
    try:
        if framework != "torch":
            return _write_entry(trace, op, context, device)
        with ThreadPoolExecutor(1) as pool:  # after a fork, only a new thread has a working OpenMP pool
            return pool.submit(_write_entry, trace, op, context, device).result()
    except _OpRaised:
        raise
    except NoRepro as refusal:
        return refusal


def _write_entry(trace: Trace, op: Op, context: Context, device: str) -> Written:
    call = op if op.forward is None else trace.ops[op.forward]
    if call.kind != "op" or call.phase != "forward" or call.collective:
        raise NoRepro(
            "it takes several ranks"
            if call.collective
            else "it is not the call of one op, or that call is missing"
        )
    framework = frameworks.named(framework_of(trace) or "torch", "a repro is tried as it is written")
    if problem := framework.unavailable(device):
        raise NoRepro(problem)
    arguments = _Arguments(trace, framework, device, context.seed)
    written = Written()
    setup = Setup(
        Options(level="api"), RuleBook((), ""), replace(context, shrink_seconds=0), (), lambda _: None
    )
    writing = _Writing(setup, op, trace, written)
    try:
        stem = names.parse(call.name).stem if trace.options.get("dump") else ""
        with framework.on(device):
            named = arguments.of(call, gradients=call is not op)
            if not call.inputs or (function := framework.stored_ops.function(stem, call.op, named)) is None:
                raise NoRepro("it is not an op of the framework that takes tensors")
            args, kwargs = nests.split(named)
            incoming = [arguments.array(trace.values[v]) for s, v in op.inputs.items() if is_gradient_slot(s)]
            written.drawn = arguments.drawn
            with OpCheck(None, setup, lambda _: writing, framework) as check:
                check.recorder("repro").call(function, args, kwargs, Cotangents(incoming))
    except NoRepro:
        raise
    except Exception as error:
        _remove(context.repro)
        first = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise _OpRaised(f"running it with these arguments raises {type(error).__name__}: {first}") from None
    if not written.files:
        raise NoRepro(writing.problem)
    return written


def find_op(trace: Trace, name: str, shown: str) -> Op:
    """Return the op that the user named. The name may be a tensor's, or leave out ".forward"."""
    ops = [op for op in trace.ops if op.name in (name, f"{name}.forward")]
    if not ops:
        ops = [op for op in trace.ops if name.startswith((f"{op.name}.input.", f"{op.name}.output."))]
    if not ops:
        similar = [op.name for op in trace.ops if op.kind == "op" and op.op.lower() in name.lower()][:2000]
        raise MsprobeError(
            f"{shown} has no {name!r}. {suggest(name, similar or [op.name for op in trace.ops[:2000]])}"
        )
    steps = sorted({op.scope.step for op in ops})
    if len(steps) > 1:
        raise MsprobeError(
            f"{shown} has {name} in {describe_numbers('step', steps)}. Choose one with --step."
        )
    return ops[0]
