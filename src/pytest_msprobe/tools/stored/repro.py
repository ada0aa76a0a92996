"""Write a single-op test for an op of a stored run."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pytest_msprobe import frameworks
from pytest_msprobe.check.context import Context
from pytest_msprobe.check.op_check import OpCheck, OpReceiver
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.check.trial import Trial
from pytest_msprobe.errors import MsprobeError, suggest_choice
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.cotangents import Cotangents
from pytest_msprobe.frameworks.isolation import Crashed, run_in_worker
from pytest_msprobe.frameworks.protocol import Baseline, CapturedCall, Framework, LazyReplay
from pytest_msprobe.judge import limits, op_traits
from pytest_msprobe.judge.call.replay import CannotReplay, Outcome
from pytest_msprobe.judge.measure import measure_elements
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.run.port.dialects import framework_of
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.judge.verdict import Verdict
from pytest_msprobe.report import skip_reasons
from pytest_msprobe.report.model import Report
from pytest_msprobe.repro import expect
from pytest_msprobe.repro.case import NoRepro
from pytest_msprobe.repro.write import try_repro, write_repro
from pytest_msprobe.store.msprobe import names
from pytest_msprobe.store.output import repro_files
from pytest_msprobe.store.runs import describe_numbers
from pytest_msprobe.tools.shadow.check import streaming_builder
from pytest_msprobe.tools.stored import synthetic_values
from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.records import Array, Op, Trace, Value, numpy_dtype
from pytest_msprobe.trace.slots import is_gradient_slot

_SLICE = re.compile(r"<(-?\d*):(-?\d*):(-?\d*)>")
_MOST_DRAWN_ELEMENTS = 2**31  # for one tensor
_MOST_TESTS = 8  # one is written for each output of the op
_RUNNING_STATISTICS = ("1", "2", "running_mean", "running_var")  # of batch_norm and instance_norm

# The repro of an op that is sound here must pass here, and on similar machines. So it allows this many times
# the error that was just measured, if that is more than rounding.
_MEASURED_ERROR_MARGIN = 8


class _OpRaised(NoRepro):
    """The op raised when it was run with the rebuilt arguments."""


@dataclass
class WrittenRepro:
    """The test files that were written for an op, and what trying them showed."""

    files: list[Path] = field(default_factory=list)
    drawn: int = 0  # how many tensors the run had not kept, so that they were drawn
    fails: bool = False  # one of the tests fails on this machine
    stored_error: float | None = None  # of the result that the run kept, against the test's answer


class _ArgumentBuilder:
    """Rebuilds the arguments of a stored call, and draws the tensors that were not kept."""

    def __init__(self, trace: Trace, framework: Framework, device: str, seed: int) -> None:
        self._trace = trace
        self._framework = framework
        self._device = device
        self._random = np.random.default_rng(seed)
        self.drawn = 0

    def array(self, value: Value) -> Array:
        """Return the value's stored elements, or drawn ones."""
        flat = self._trace.elements(value)
        dtype = numpy_dtype(value.dtype)
        is_complex = dtype.kind == "c"
        if flat is not None and flat.size == (2 * value.size if is_complex else value.size):
            return (flat.view(dtype) if is_complex else flat.astype(dtype)).reshape(value.shape)
        if value.size > _MOST_DRAWN_ELEMENTS:
            raise NoRepro(f"an input of {value.describe()} is too large to draw")
        if value.origin != "blank":
            self.drawn += 1
        return synthetic_values.draw_from_statistics(value, self._random)

    def build(self, op: Op, *, gradients: bool) -> dict[str, Any]:
        """Return a forward call's arguments by position or name. With ``gradients``, its tensors need one."""

        def build_leaf(slot: str, leaf: Any) -> object:
            if slot not in op.inputs:
                return self._parse_stored_literal(slot, leaf)
            value = self._trace.values[op.inputs[slot]]
            requires_grad = gradients and _takes_gradient(op, slot, value)
            return self._framework.stored_ops.tensor(self.array(value), self._device, requires_grad)

        named = dict(op.arguments)
        for slot in op.inputs:
            key, _, position = slot.partition(".")
            if not position:
                named[key] = "<tensor>"
            elif key not in op.arguments and position.isdigit():  # a list of nothing but tensors
                named.setdefault(key, []).append("<tensor>")
        named = {key: item for key, item in named.items() if key not in ("device", "out")}
        numbered = sorted((key for key in named if key.isdigit()), key=int)
        if numbered != [str(n) for n in range(len(numbered))]:
            raise NoRepro("one of its arguments was not recorded")
        ordered = {key: named[key] for key in (*numbered, *named)}
        built: dict[str, Any] = nests.map_leaves(ordered, "", build_leaf)
        if op.op.endswith(
            "item"
        ):  # a stored index does not tell x[a, b] from x[[a, b]], and the first is usual
            return {key: tuple(item) if isinstance(item, list) else item for key, item in built.items()}
        return built

    def _parse_stored_literal(self, slot: str, leaf: Any) -> Any:
        """Return the object that a stored argument stands for, such as a slice for ``<1:3:>``."""
        if leaf in ("inf", "-inf", "nan"):
            return float(leaf)
        if not isinstance(leaf, str) or not leaf.startswith("<"):
            return leaf
        if found := _SLICE.fullmatch(leaf):
            return slice(*(int(part) if part else None for part in found.groups()))
        if leaf == "<Ellipsis>":
            return ...
        if leaf == "<device>":
            return self._device
        try:
            return self._framework.stored_ops.constant(leaf[1:-1])
        except LookupError:
            raise NoRepro(f"its argument {slot} was recorded only as {leaf}") from None


def _takes_gradient(op: Op, slot: str, value: Value) -> bool:
    """Whether this input of a call may have needed a gradient in the stored run."""
    if value.dtype not in FLOATS or value.origin == "buffer" or "mask" in slot:
        return False
    if op.op.endswith(("batch_norm", "instance_norm")) and slot in _RUNNING_STATISTICS:
        return False
    statistics = value.summary.statistics if value.summary else None
    return statistics is None or statistics.requires_grad is not False


class _ReproWriter(OpReceiver):
    """Receives the stored call as it is run again here, and writes its repro."""

    replays = True

    def __init__(self, setup: Setup, op: Op, stored: Trace, written: WrittenRepro) -> None:
        self.builder = streaming_builder(setup)
        self._context = setup.context
        self._op = op
        self._stored = stored
        self._written = written
        # Why no repro was written, if none is.
        self.problem = "it has no backward pass" if op.phase == "backward" else "it gives no tensor"

    def receive(self, index: int, lazy_replay: LazyReplay, arrays: Mapping[int, Array]) -> None:
        """Write the repro from the first op of the wanted phase that can be rerun on its own."""
        op = self.builder.trace.ops[-1]
        if op.kind == "op" and op.phase == self._op.phase and not self._written.files:
            try:
                call = lazy_replay() if lazy_replay else None
                if call is None:
                    raise CannotReplay(Skip.OTHER, "it cannot be run on its own")
                call.run_unwatched(lambda: self._write_and_try_tests(op, call))
            except NoRepro as reason:
                self.problem = str(reason)
            except CannotReplay as refusal:
                self.problem = skip_reasons.sentence_for(refusal.reason)
            except OSError as error:
                self.problem = f"its folder cannot be written ({error.strerror})"

    def _write_and_try_tests(self, op: Op, call: CapturedCall) -> None:
        """Write and try a test for each output of the call, against the same call in float64."""
        baseline = Baseline()
        written = self._written
        attempt = Trial(op, self.builder.trace, call, baseline, RuleBook((), "")).as_it_ran()
        exact = call.against(baseline).redo("precise")
        slots = [slot for slot, outcome in attempt.outcomes.items() if outcome.ruling and slot in exact]
        if op.phase == "forward" and slots:
            self._compare_with_stored(exact[slots[0]])
        for slot in slots[:_MOST_TESTS]:
            outcome = attempt.outcomes[slot]
            value = attempt.values[slot]
            if not outcome.failed:
                inputs = [self.builder.trace.values[index] for index in op.inputs.values()]
                terms = limits.estimate_sum_length(inputs, value)
                limit = max(
                    limits.without_rerun(0.0, eps_of(value.dtype), terms),
                    _MEASURED_ERROR_MARGIN * outcome.error,
                )
                outcome = Outcome(None, want=exact[slot], limit=limit)
            case = call.case(slot, self._context.root)
            variant = re.sub(r"\W", "_", slot, flags=re.ASCII) if written.files else ""
            file = write_repro(
                self._context.repro, self._op, case, expect.from_baseline(outcome, value, case), variant
            )
            written.files.append(file)
            written.fails |= try_repro(file)

    def _compare_with_stored(self, want: Array) -> None:
        """Measure the stored result against the test's answer. Another shape shows a missing argument."""
        if not self._op.outputs:
            return
        value = self._stored.values[next(iter(self._op.outputs.values()))]
        if value.origin != "blank" and value.shape != want.shape:
            raise NoRepro(
                f"it gives {list(want.shape)} here and {list(value.shape)} there, so an argument is missing"
            )
        random = op_traits.is_random(self._op.op)
        if not self._written.drawn and not random and (flat := self._stored.elements(value)) is not None:
            with np.errstate(all="ignore"):
                wide = flat.astype(np.float64), flatten(want).astype(np.float64)
                self._written.stored_error = measure_elements(*wide, value).error

    def conclude(self) -> Report:
        return Report(Verdict(), recorded=True)


def write_stored_repro(trace: Trace, op: Op, context: Context, device: str) -> WrittenRepro:
    """Write a test of one stored op against the same call in float64 on the CPU, or raise NoRepro.

    The op runs in another process, since numbers that were drawn for it may crash it.
    """
    name = framework_of(trace) or "torch"
    frameworks.require_framework_named(
        name, "a repro is tried as it is written"
    )  # here, so that a fork need not import it
    work = partial(_write_or_refuse, name, trace, op, context, device)
    try:
        written = run_in_worker(work, device, lambda found: isinstance(found, WrittenRepro) and found.fails)
    except Crashed as crash:
        _remove_repro_files(context.repro)
        raise NoRepro(f"run on its own, the op {crash}") from None
    if isinstance(written, NoRepro):
        raise written
    return written


def _remove_repro_files(folder: Path) -> None:
    """Remove a repro's files and keep the folder, which may be one that the user named."""
    for file in repro_files(folder):
        file.unlink(missing_ok=True)


def _write_or_refuse(
    framework: str, trace: Trace, op: Op, context: Context, device: str
) -> WrittenRepro | NoRepro:
    """Write the repro in a worker process, or return the reason why there is none.

    An exception from the op itself is raised instead, since another kind of process may not get it.
    """
    try:
        if framework != "torch":
            return _rerun_and_write(trace, op, context, device)
        with ThreadPoolExecutor(1) as pool:  # after a fork, only a new thread has a working OpenMP pool
            return pool.submit(_rerun_and_write, trace, op, context, device).result()
    except _OpRaised:
        raise
    except NoRepro as refusal:
        return refusal


def _rerun_and_write(trace: Trace, op: Op, context: Context, device: str) -> WrittenRepro:
    """Run the op with rebuilt arguments under a check, whose receiver writes the repro."""
    call = op if op.forward is None else trace.ops[op.forward]
    if call.collective:
        raise NoRepro("it takes several ranks")
    if call.kind != "op" or call.phase != "forward":
        raise NoRepro("it is not the call of one op, or that call is missing")
    framework = frameworks.require_framework_named(
        framework_of(trace) or "torch", "a repro is tried as it is written"
    )
    if problem := framework.unavailable(device):
        raise NoRepro(problem)
    arguments = _ArgumentBuilder(trace, framework, device, context.seed)
    written = WrittenRepro()
    setup = Setup(
        Options(level="api"),
        RuleBook((), ""),
        dataclasses.replace(context, shrink_seconds=0),
        (),
        lambda _: None,
    )
    writer = _ReproWriter(setup, op, trace, written)
    try:
        stem = names.parse_entry_name(call.name).stem if trace.options.get("dump") else ""
        with framework.on(device):
            named = arguments.build(call, gradients=call is not op)
            function = framework.stored_ops.function(stem, call.op, named) if call.inputs else None
            if function is None:
                raise NoRepro("it is not an op of the framework that takes tensors")
            args, kwargs = nests.split_args_and_kwargs(named)
            incoming = [
                arguments.array(trace.values[value])
                for slot, value in op.inputs.items()
                if is_gradient_slot(slot)
            ]
            written.drawn = arguments.drawn
            with OpCheck(None, setup, lambda _: writer, framework) as check:
                check.recorder("repro").call(function, args, kwargs, Cotangents(incoming))
    except NoRepro:
        raise
    except Exception as error:
        _remove_repro_files(context.repro)
        first = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise _OpRaised(f"running it with these arguments raises {type(error).__name__}: {first}") from None
    if not written.files:
        raise NoRepro(writer.problem)
    return written


def find_op(trace: Trace, name: str, shown: str) -> Op:
    """Return the op that the user named. The name may be a tensor's, or leave out ".forward"."""
    ops = [op for op in trace.ops if op.name in (name, f"{name}.forward")]
    if not ops:
        ops = [op for op in trace.ops if name.startswith((f"{op.name}.input.", f"{op.name}.output."))]
    if not ops:
        similar = [op.name for op in trace.ops if op.kind == "op" and op.op.lower() in name.lower()][:2000]
        raise MsprobeError(
            f"{shown} has no {name!r}. "
            f"{suggest_choice(name, similar or [op.name for op in trace.ops[:2000]])}"
        )
    steps = sorted({op.scope.step for op in ops})
    if len(steps) > 1:
        raise MsprobeError(
            f"{shown} has {name} in {describe_numbers('step', steps)}. Choose one with --step."
        )
    return ops[0]
