"""What dynamo compiles and runs within a block. It only looks: caches and settings stay as they are."""

from __future__ import annotations

import dis
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from traceback import FrameSummary
from types import CodeType, FrameType
from typing import Any

from torch import nn

from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.compiling.entry import compiled_name, switches
from pytest_msprobe.frameworks.torch.distributed import callers
from pytest_msprobe.tools.explain.excerpt import excerpt

_RESUMED = re.compile(r"^(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")
_STUCK = "step_unsupported"
_SHUFFLES = ("SWAP", "ROT_", "POP_TOP")
_GAVE_UP = "dynamo gave up on this function before the block, so it runs eagerly"
_AROUND = "its forward runs eagerly, and only the modules inside it are compiled, each on its own"


@dataclass(frozen=True)
class Event:
    function: str
    location: str
    module: str | None  # the path, if it is in a module
    kind: str  # the module's class
    caller: str  # the place of the call of the compiled code
    reason: str = ""


class Activity:
    def __init__(self, root: Path) -> None:
        self._locator = callers.locator(root)
        self._originals = private.probe("torch._dynamo.utils:orig_code_map")
        self._failures = private.probe("torch._dynamo.utils:guard_failures")
        self._reasons = private.probe("torch._dynamo.utils:graph_break_reasons")
        self.compiles: list[Event] = []  # the reason is the guard that failed, if any
        self.calls: Counter[str] = Counter()
        self.idle: Counter[str] = Counter()  # the calls in which no graph ran
        self._open: dict[int, tuple[str, bool]] = {}  # by the wrapper's frame; whether a graph has run
        self._breaks: dict[str, Event] = {}
        self._traced: dict[int, CodeType] = {}  # by id, as not all of dynamo's code can be hashed
        self._ran: dict[int, tuple[CodeType, Event]] = {}
        self._refusal: tuple[str, list[FrameSummary]] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        original = private.probe("torch._dynamo.convert_frame:_compile")
        unsupported = private.probe("torch._dynamo.exc:Unsupported")
        count = private.probe("torch._dynamo.exc:Unsupported.add_to_stats")

        def counting(error: Any, *args: Any, **kwargs: Any) -> Any:
            self._refusal = error.msg, list(error.real_stack or ())
            return count(error, *args, **kwargs)

        def compiling(code: CodeType, names: object, values: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            event = self._event(code, values.get("self"), sys._getframe(1))
            failures = len(self._failures.get(code, ()))
            reasons = len(self._reasons)
            made = None
            self._refusal = None
            try:
                result = original(code, names, values, *args, **kwargs)
                made = getattr(result, "guarded_code", result)
                return result
            finally:
                self._compiled(code, event, made, self._failures.get(code, [])[failures:], reasons)

        with (
            patched(sys.modules["torch._dynamo.convert_frame"], "_compile", compiling, liftable=False),
            patched(unsupported, "add_to_stats", counting, liftable=False),
            switches(self._switched),
        ):
            yield

    def _compiled(self, code: CodeType, event: Event, made: Any, failures: list[str], since: int) -> None:
        result = made.code if made else code
        self._traced[id(result)] = result
        if made or failures:
            guards = list(dict.fromkeys(map(_guard, failures)))  # one for each variant of the warm-up
            self.compiles.append(replace(event, reason="; ".join(guards[:8])))
        stops = [(reason.reason, reason.user_stack) for reason in self._reasons[since:]]
        if self._refusal and (not made or any(why == _STUCK for why, _ in stops)):
            stops = [self._refusal]  # as in a loop, where there is no way to resume
        for why, stack in stops:  # a break in a callee comes again with the callee's own frame
            found = self._break(event, why, stack)
            self._breaks[found.location] = found

    def _switched(self, wrapper: FrameType, on: bool) -> None:
        self._open.pop(id(wrapper), None)
        if on:
            name = compiled_name(wrapper)
            self._open[id(wrapper)] = name, False
            self.calls[name] += 1
            self.idle[name] += 1
        elif (caller := wrapper.f_back) and _has(caller.f_code, "__compiled_fn"):
            self._graph_runs(caller)

    def _graph_runs(self, caller: FrameType) -> None:
        between: list[FrameType] = []
        outermost = 0
        for frame in _outwards(caller):
            between.append(frame)
            if id(frame) in self._open and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
                name, counted = self._open[id(frame)]
                self._open[id(frame)], outermost = (name, True), len(between)
                self.idle[name] -= not counted
        for frame in between[:outermost]:
            if id(code := frame.f_code) not in self._ran:
                self._ran[id(code)] = code, self._event(code, frame.f_locals.get("self"), frame)

    def breaks(self) -> list[Event]:
        """Those met while tracing in the block, and then those in older code that ran in it."""
        older = [self._older_break(*ran) for key, ran in self._ran.items() if key not in self._traced]
        # The callers of a function that breaks do so at the same place, and its own module is the deepest.
        places = {event.location: event for event in sorted(filter(None, older), key=_depth)}
        found = self._breaks | places | self._breaks
        return sorted(found.values(), key=lambda event: event.reason in ("", _GAVE_UP, _AROUND))

    def _older_break(self, code: CodeType, event: Event) -> Event | None:
        """Dynamo's bytecode shows whether it breaks, and dynamo keeps the reasons for as long as the code."""
        if code not in self._originals:
            if self._start(code):
                return replace(event, reason=_GAVE_UP)
            return replace(event, reason=_AROUND) if _is_forward_of_a_layer(code) else None
        own, whole = ({line for *_, line in each.co_lines()} for each in (code, self._originals[code]))
        reasons = [
            reason
            for reason in reversed(self._reasons)
            if any(at.filename == code.co_filename and at.lineno in whole for at in reason.user_stack[:1])
        ]
        resumes = _has(code, "__resume_at")
        if not resumes and not _returns_eagerly(code):  # it may still go on eagerly, in its own old bytecode
            reasons = [r for r in reasons if r.reason == _STUCK and r.user_stack[0].lineno in own]
        if not reasons:
            return event if resumes else None
        ran = {(other.co_filename, seen.function) for other, seen in self._ran.values()}

        def likelihood(reason: Any) -> tuple[bool, ...]:
            """The same code may have broken elsewhere, further on or for another model."""
            first = reason.user_stack[0]
            last = reason.user_stack[-1]
            return first.name == code.co_name, first.lineno in own, (last.filename, _plain(last.name)) in ran

        best = max(reasons, key=likelihood)
        return self._break(event, best.reason, best.user_stack)

    def _break(self, event: Event, why: str, stack: Sequence[FrameSummary]) -> Event:
        places = [(at, self._locator.innermost([(Path(at.filename), at.lineno)])) for at in reversed(stack)]
        own = next(
            ((_plain(at.name), place) for at, place in places if place), (event.function, event.location)
        )
        return replace(event, function=own[0], location=own[1], reason=_reason(why))

    def _start(self, code: CodeType) -> str:
        return self._locator.innermost([(Path(code.co_filename), code.co_firstlineno)])

    def _event(self, code: CodeType, owner: object, frame: FrameType) -> Event:
        frames = list(_outwards(frame))
        wrappers = [
            n for n, each in enumerate(frames) if id(each) in self._open and "fn" in each.f_code.co_freevars
        ]
        outside = frames[wrappers[-1] if wrappers else 0 :]
        caller = self._locator.innermost(
            [(Path(f.f_code.co_filename), f.f_lineno) for f in reversed(outside)]
        )
        owners = [owner, *(f.f_locals.get("self") for f in frames if f.f_code.co_name == "_call_impl")]
        modules = [getattr(each, "_orig_mod", each) for each in owners if isinstance(each, nn.Module)]
        start = self._start(code)
        name = _plain(code.co_name) if start or not wrappers else self._open[id(frames[wrappers[0]])][0]
        if not modules:
            return Event(name, start or caller, None, "", caller)
        paths = (
            path for top in reversed(modules) for path, part in top.named_modules() if part is modules[0]
        )
        path = ".".join(part for part in next(paths).split(".") if part != "_orig_mod")
        return Event(name, start or caller, path, type(modules[0]).__name__, caller)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _has(code: CodeType, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in code.co_names)


def _returns_eagerly(code: CodeType) -> bool:
    """A break in what is returned needs no resuming. A whole graph ends by tidying up its outputs."""
    names = (each.opname for each in dis.get_instructions(code))
    work = [name for name in takewhile("RETURN_VALUE".__ne__, names) if not name.startswith(_SHUFFLES)]
    return work[-1].startswith(("CALL", "BINARY_"))


def _is_forward_of_a_layer(code: CodeType) -> bool:
    """Such as Sequential's, and unlike that of a wrapper such as DistributedDataParallel."""
    return code.co_name == "forward" and Path(code.co_filename).parent == Path(nn.modules.__file__).parent


def _depth(event: Event) -> int:
    return -1 if event.module is None else len(event.module)


def _plain(name: str) -> str:
    return _RESUMED.sub(r"\1", name)


def _guard(reason: str) -> str:
    """Without the number of the compilation, and the comments that hold this machine's paths."""
    return re.sub(r"^\S*\d+/\d+\S*: |\s+# .*", "", reason.strip().partition("\n")[0])[:300]


def _reason(why: str) -> str:
    if why.startswith("generic_jump"):
        return "a branch depends on a tensor's value"
    if why == _STUCK:
        return "dynamo cannot trace this statement, so the rest of the function runs eagerly"
    title, *rest = why.strip().splitlines() or [""]
    said = [line.partition("Explanation: ")[2] for line in rest if "Explanation: " in line]
    return excerpt(". ".join([title.rstrip("."), *said[:1]]), 0)
