"""Choose ops by msprobe's names, as its scope, list and tensor_list do."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.store.msprobe import names
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Op, Scope
from pytest_msprobe.trace.selection import Selection

_API = re.compile(
    r"((?:Functional|Torch|Tensor|VF|Aten|NPU|Distributed|Mint\w*|Primitive)\.[A-Za-z_][\w.]*?)\.(\d+)(\.\w*)?"
)
_PREFIXES = ("Functional", "Torch", "Tensor", "VF", "Aten", "NPU", "Mint", "MintFunctional")


class _ForwardCall(NamedTuple):
    """What msprobe's names can say of a forward op: which op, which call, and in which modules."""

    op: str
    number: int
    modules: tuple[str, ...]  # msprobe's names for the module calls that it runs in


@dataclass(frozen=True)
class OpFilter:
    """The values of msprobe's ``scope``, ``list`` and ``tensor_list``."""

    scope: tuple[str, ...]
    listed: tuple[str, ...]
    tensors: tuple[str, ...]

    @classmethod
    def parse(cls, scope: tuple[str, ...], listed: tuple[str, ...], tensors: tuple[str, ...]) -> OpFilter:
        """Validate the three lists of names. Regular expressions and backward calls are refused."""
        entries = [names.parse_entry_name(name) for name in scope]
        if len(scope) not in (0, 2) or not all(entry.number.isdecimal() for entry in entries):
            raise MsprobeError(
                "scope takes the full names of a first and a last entry, as in Functional.gelu.0.forward, "
                f"not {[*scope]}."
            )
        for key, given in (("scope", scope), ("list", listed), ("tensor_list", tensors)):
            for name in given:
                if name.startswith("name-regex("):
                    raise MsprobeError(f"{key}: name-regex() is not supported. Give a part of the name.")
                if "backward" in name.split("."):
                    raise MsprobeError(
                        f"{key}: {name!r} is not supported. Name the forward call, which brings its "
                        "backward pass."
                    )
        return cls(scope, listed, tensors)

    @property
    def narrows(self) -> bool:
        """Whether the filter leaves some ops out of the recording."""
        return bool(self.scope or self.listed)


def _name_matches_call(part: str, call: _ForwardCall) -> bool:
    """Whether one of msprobe's names, or a part of one, matches the call.

    A trace does not say whether an op was called as a function or a method, so any prefix will do.
    """
    if numbered := _API.fullmatch(part):
        return (names.op_of(numbered[1]), int(numbered[2])) == (call.op, call.number)
    prefix, _, api = part.partition(".")
    if api and (prefix in _PREFIXES or prefix in ("Distributed", "Primitive")):
        if api.endswith("."):
            return call.op == names.op_of(part[:-1])
        return call.op.startswith(names.op_of(part))
    entry = f"{names.stem_of(Op('', call.op, Scope()), 'torch')}.{call.number}.forward"
    spelled = (entry, call.op, *call.modules)
    return any(part in name for name in spelled) or names.op_of(f"Tensor.{part}") == call.op


class MsprobeNameSelection(Selection):
    """Selects the ops to record by an ``OpFilter``, and notes which of its names have matched."""

    def __init__(self, builder: Builder, choice: OpFilter) -> None:
        super().__init__(builder.options)
        self._builder = builder
        self._choice = choice
        self._counts: Counter[str] = Counter()
        self._latest = _ForwardCall("", 0, ())
        # Where the run is in the scope: "before", "inside", "last" (in its last entry) or "after".
        self._position = "before" if choice.scope else "inside"
        self.matched: set[str] = set()

    def _describe_call(self, op: str, number: int, module: str) -> _ForwardCall:
        kinds = self._builder.trace.modules
        parts = module.split(".")
        entries = []
        for path in (".".join(parts[: n + 1]) for n in range(len(parts))):
            if path and path in kinds:
                turn = max(self._builder.counted("module", "", path) - 1, 0)
                entries += [f"{prefix}.{path}.{kinds[path]}.forward.{turn}" for prefix in ("Module", "Cell")]
        return _ForwardCall(op, number, tuple(entries))

    def _any_matches(self, parts: tuple[str, ...], call: _ForwardCall, *, whole: bool = False) -> bool:
        """Whether any of the names matches the call. With ``whole``, a module's name must match in full."""
        found = False
        for part in parts:
            is_module_name = whole and not _API.fullmatch(part)
            if part in call.modules if is_module_name else _name_matches_call(part, call):
                self.matched.add(part)
                found = True
        return found

    def _advance_in_scope(self, call: _ForwardCall) -> None:
        scope = self._choice.scope
        if self._position == "before" and self._any_matches(scope[:1], call, whole=True):
            self._position = "inside"
        if self._position in ("inside", "last"):
            if self._any_matches(scope[1:], call, whole=True):
                self._position = "last"
            elif self._position == "last":
                self._position = "after"

    def admits(self, name: str, op: str, module: str) -> bool:
        call = self._latest = self._describe_call(op, self._counts[op], module)
        self._counts[op] += 1
        if self._choice.scope:
            self._advance_in_scope(call)
        chosen = self._position in ("inside", "last") and (
            not self._choice.listed or self._any_matches(self._choice.listed, call)
        )
        return super().admits(name, op, module) and chosen

    def keeps_tensors(self, name: str, op: str, module: str) -> bool:
        call = self._latest if self._latest.op == op else self._describe_call(op, -1, module)
        return self._any_matches(self._choice.tensors, call) or self._builder.options.store == "tensor"

    def require_all_used(self) -> None:
        """Do nothing: a name that matches no op must not stop a script.

        The debugger warns of such names instead.
        """
