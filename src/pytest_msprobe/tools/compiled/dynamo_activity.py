"""Observe what Dynamo compiles and runs within a block, leaving its caches and settings as they are."""

from __future__ import annotations

import dataclasses
import dis
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from traceback import FrameSummary
from types import CodeType, FrameType
from typing import Any

from torch import nn

from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.compiling.entry import compiled_name, watch_dynamo_switches
from pytest_msprobe.frameworks.torch.distributed import callers
from pytest_msprobe.frameworks.torch.private import torch_compile
from pytest_msprobe.tools.explain.excerpt import redacted_excerpt

_RESUMED = re.compile(r"^(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")
_CANNOT_RESUME = "step_unsupported"  # Dynamo's reason for a break after which it traces no more
_STACK_SHUFFLES = ("SWAP", "ROT_", "POP_TOP")
_GAVE_UP = "dynamo gave up on this function before the block, so it runs eagerly"
_ONLY_CHILDREN_COMPILED = (
    "its forward runs eagerly, and only the modules inside it are compiled, each on its own"
)


@dataclass(frozen=True)
class CompileEvent:
    """One compilation or graph break, and the function and module that it happened in."""

    function: str
    location: str
    module: str | None  # the path, if it is in a module
    kind: str  # the module's class
    caller: str  # the place of the call of the compiled code
    reason: str = ""


class DynamoActivity:
    """Collects Dynamo's compilations, graph breaks and calls of compiled code while it is watching."""

    def __init__(self, root: Path) -> None:
        self._locator = callers.make_user_line_locator(root)
        self._originals = torch_compile.original_codes()
        self._failures = torch_compile.guard_failures()
        self._reasons = torch_compile.graph_break_reasons()
        self.compiles: list[CompileEvent] = []  # the reason is the guard that failed, if any
        self.calls: Counter[str] = Counter()  # of each compiled function, by its name
        self.idle: Counter[str] = Counter()  # the calls in which no graph ran
        # The compiled calls under way, by the id() of their wrapper's frame: name, and whether a graph ran.
        self._running: dict[int, tuple[str, bool]] = {}
        self._breaks: dict[str, CompileEvent] = {}  # by location
        self._traced: dict[int, CodeType] = {}  # by id, as not all of dynamo's code can be hashed
        self._ran: dict[int, tuple[CodeType, CompileEvent]] = {}
        self._unsupported: tuple[str, list[FrameSummary]] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Patch Dynamo for the length of the block, so that it tells us what it does."""
        original = torch_compile.frame_compiler()
        unsupported = torch_compile.unsupported_class()
        count = torch_compile.unsupported_counter()

        def counting(error: Any, *args: Any, **kwargs: Any) -> Any:
            self._unsupported = error.msg, list(error.real_stack or ())
            return count(error, *args, **kwargs)

        def compiling(code: CodeType, names: object, values: Any, *args: Any, **kwargs: Any) -> Any:
            """Stand in for Dynamo's compilation of a frame, and note the failures and breaks that it adds."""
            __tracebackhide__ = True
            event = self._build_compile_event(code, values.get("self"), sys._getframe(1))
            failures = len(self._failures.get(code, ()))
            reasons = len(self._reasons)
            made = None
            self._unsupported = None
            try:
                result = original(code, names, values, *args, **kwargs)
                made = getattr(result, "guarded_code", result)
                return result
            finally:
                self._on_compiled(code, event, made, self._failures.get(code, [])[failures:], reasons)

        with (
            torch_compile.patch_frame_compiler(compiling),
            patched(unsupported, "add_to_stats", counting, liftable=False),
            watch_dynamo_switches(self._on_switch),
        ):
            yield

    def _on_compiled(
        self, code: CodeType, event: CompileEvent, made: Any, failures: list[str], since: int
    ) -> None:
        """Record one compilation and its graph breaks.

        ``made`` is the guarded code, or None if Dynamo gave up. ``failures`` are the guards that caused it,
        and ``since`` is where its entries start in Dynamo's list of break reasons.
        """
        result = made.code if made else code
        self._traced[id(result)] = result
        if made or failures:
            guards = list(dict.fromkeys(map(_guard_text, failures)))  # one for each variant of the warm-up
            self.compiles.append(dataclasses.replace(event, reason="; ".join(guards[:8])))
        stops = [(reason.reason, reason.user_stack) for reason in self._reasons[since:]]
        if self._unsupported and (not made or any(why == _CANNOT_RESUME for why, _ in stops)):
            stops = [self._unsupported]  # as in a loop, where there is no way to resume
        for why, stack in stops:  # a break in a callee comes again with the callee's own frame
            found = self._break_event(event, why, stack)
            self._breaks[found.location] = found

    def _on_switch(self, wrapper: FrameType, on: bool) -> None:
        """Hear that a wrapper turns Dynamo on for a compiled call, or off, as it does to run a graph."""
        self._running.pop(id(wrapper), None)
        if on:
            name = compiled_name(wrapper)
            self._running[id(wrapper)] = name, False
            self.calls[name] += 1
            self.idle[name] += 1
        elif (caller := wrapper.f_back) and _uses_name(caller.f_code, torch_compile.GRAPH_CALL_PREFIX):
            self._on_graph_run(caller)

    def _on_graph_run(self, caller: FrameType) -> None:
        """Credit a graph to every compiled call under way, and remember the frames that led to it."""
        between: list[FrameType] = []
        outermost = 0
        for frame in _frames_outwards(caller):
            between.append(frame)
            if id(frame) in self._running and frame.f_globals.get("__name__") == torch_compile.EVAL_FRAME:
                name, counted = self._running[id(frame)]
                self._running[id(frame)] = name, True
                outermost = len(between)
                if not counted:
                    self.idle[name] -= 1
        for frame in between[:outermost]:
            code = frame.f_code
            if id(code) not in self._ran:
                self._ran[id(code)] = code, self._build_compile_event(code, frame.f_locals.get("self"), frame)

    def breaks(self) -> list[CompileEvent]:
        """Return the graph breaks met while tracing in the block, then those in older code that ran in it."""
        older = [self._older_break(*ran) for key, ran in self._ran.items() if key not in self._traced]
        # The callers of a function that breaks do so at the same place, and its own module is the deepest.
        places = {event.location: event for event in sorted(filter(None, older), key=_module_path_length)}
        found = self._breaks | places | self._breaks  # the block's own come first, and win at the same place
        return sorted(
            found.values(), key=lambda event: event.reason in ("", _GAVE_UP, _ONLY_CHILDREN_COMPILED)
        )

    def _older_break(self, code: CodeType, event: CompileEvent) -> CompileEvent | None:
        """Return the graph break in code that was compiled before the block, if it has one.

        Dynamo's bytecode shows whether it breaks, and Dynamo keeps the reasons for as long as the code.
        """
        if code not in self._originals:
            if self._first_line(code):
                return dataclasses.replace(event, reason=_GAVE_UP)
            return (
                dataclasses.replace(event, reason=_ONLY_CHILDREN_COMPILED)
                if _is_forward_of_a_layer(code)
                else None
            )
        own, whole = ({line for *_, line in each.co_lines()} for each in (code, self._originals[code]))
        reasons = [
            reason
            for reason in reversed(self._reasons)
            if any(at.filename == code.co_filename and at.lineno in whole for at in reason.user_stack[:1])
        ]
        resumes = _uses_name(code, torch_compile.RESUME_CALL_PREFIX)
        if not resumes and not _returns_eagerly(code):  # it may still go on eagerly, in its own old bytecode
            reasons = [r for r in reasons if r.reason == _CANNOT_RESUME and r.user_stack[0].lineno in own]
        if not reasons:
            return event if resumes else None
        ran = {(other.co_filename, seen.function) for other, seen in self._ran.values()}

        def reason_match_key(reason: Any) -> tuple[bool, ...]:
            """Rank a reason, since the same code may have broken further on, or for another model."""
            first = reason.user_stack[0]
            last = reason.user_stack[-1]
            return (
                first.name == code.co_name,
                first.lineno in own,
                (last.filename, _original_name(last.name)) in ran,
            )

        best = max(reasons, key=reason_match_key)
        return self._break_event(event, best.reason, best.user_stack)

    def _break_event(self, event: CompileEvent, why: str, stack: Sequence[FrameSummary]) -> CompileEvent:
        """Return the event with a break's reason, placed at the innermost line of the user's code."""
        places = [(at, self._locator.innermost([(Path(at.filename), at.lineno)])) for at in reversed(stack)]
        in_users_code = ((_original_name(at.name), place) for at, place in places if place)
        function, location = next(in_users_code, (event.function, event.location))
        return dataclasses.replace(event, function=function, location=location, reason=_reason_text(why))

    def _first_line(self, code: CodeType) -> str:
        return self._locator.innermost([(Path(code.co_filename), code.co_firstlineno)])

    def _build_compile_event(self, code: CodeType, owner: object, frame: FrameType) -> CompileEvent:
        """Describe code that is running or being compiled: its function, its module, and who called it."""
        frames = list(_frames_outwards(frame))
        wrappers = [
            n
            for n, each in enumerate(frames)
            if id(each) in self._running and "fn" in each.f_code.co_freevars
        ]
        outside = frames[wrappers[-1] if wrappers else 0 :]
        caller = self._locator.innermost(
            [(Path(f.f_code.co_filename), f.f_lineno) for f in reversed(outside)]
        )
        owners = [owner, *(f.f_locals.get("self") for f in frames if f.f_code.co_name == private.MODULE_CALL)]
        modules = [
            getattr(each, private.COMPILED_CHILD, each) for each in owners if isinstance(each, nn.Module)
        ]
        start = self._first_line(code)
        name = (
            _original_name(code.co_name)
            if start or not wrappers
            else self._running[id(frames[wrappers[0]])][0]
        )
        if not modules:
            return CompileEvent(name, start or caller, None, "", caller)
        paths = (
            path for top in reversed(modules) for path, part in top.named_modules() if part is modules[0]
        )
        path = ".".join(part for part in next(paths).split(".") if part != private.COMPILED_CHILD)
        return CompileEvent(name, start or caller, path, type(modules[0]).__name__, caller)


def _frames_outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _uses_name(code: CodeType, prefix: str) -> bool:
    """Whether the code refers to a name with this prefix, as Dynamo's does to its graphs."""
    return any(name.startswith(prefix) for name in code.co_names)


def _returns_eagerly(code: CodeType) -> bool:
    """Whether Dynamo's bytecode ends in a call or an operator that it did not compile.

    A break in the returned expression needs no resume function to show it. Code that is one whole graph
    ends only by tidying up its outputs.
    """
    names = (each.opname for each in dis.get_instructions(code))
    work = [name for name in takewhile("RETURN_VALUE".__ne__, names) if not name.startswith(_STACK_SHUFFLES)]
    return work[-1].startswith(("CALL", "BINARY_"))


def _is_forward_of_a_layer(code: CodeType) -> bool:
    """Whether this is ``forward`` of a torch layer such as Sequential, and not of a wrapper such as DDP."""
    return code.co_name == "forward" and Path(code.co_filename).parent == Path(nn.modules.__file__).parent


def _module_path_length(event: CompileEvent) -> int:
    return -1 if event.module is None else len(event.module)


def _original_name(name: str) -> str:
    """Return a function's own name from that of the continuation that Dynamo makes after a break."""
    return _RESUMED.sub(r"\1", name)


def _guard_text(reason: str) -> str:
    """Return a failed guard without the compilation's number, and without comments that hold local paths."""
    return re.sub(r"^\S*\d+/\d+\S*: |\s+# .*", "", reason.strip().partition("\n")[0])[:300]


def _reason_text(why: str) -> str:
    """Put Dynamo's reason for a graph break into one short line."""
    if why.startswith("generic_jump"):
        return "a branch depends on a tensor's value"
    if why == _CANNOT_RESUME:
        return "dynamo cannot trace this statement, so the rest of the function runs eagerly"
    title, *rest = why.strip().splitlines() or [""]
    said = [line.partition("Explanation: ")[2] for line in rest if "Explanation: " in line]
    return redacted_excerpt(". ".join([title.rstrip("."), *said[:1]]), 0)
