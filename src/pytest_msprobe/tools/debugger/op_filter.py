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


class _Call(NamedTuple):
    """A forward op, as far as msprobe's names can tell it from others."""

    op: str
    number: int
    modules: tuple[str, ...]  # the entries of those that it runs in


@dataclass(frozen=True)
class Choice:
    scope: tuple[str, ...]
    listed: tuple[str, ...]
    tensors: tuple[str, ...]

    @classmethod
    def parse(cls, scope: tuple[str, ...], listed: tuple[str, ...], tensors: tuple[str, ...]) -> Choice:
        entries = [names.parse(name) for name in scope]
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
        return bool(self.scope or self.listed)


def _names(part: str, call: _Call) -> bool:
    """A trace does not say whether an op was called as a function or a method, so any prefix will do."""
    if numbered := _API.fullmatch(part):
        return (names.op_of(numbered[1]), int(numbered[2])) == (call.op, call.number)
    prefix, _, api = part.partition(".")
    if api and (prefix in _PREFIXES or prefix in ("Distributed", "Primitive")):
        return (
            call.op == names.op_of(part[:-1]) if api.endswith(".") else call.op.startswith(names.op_of(part))
        )
    entry = f"{names.stem_of(Op('', call.op, Scope()), 'torch')}.{call.number}.forward"
    spelled = (entry, call.op, *call.modules)
    return any(part in name for name in spelled) or names.op_of(f"Tensor.{part}") == call.op


class ByMsprobeNames(Selection):
    def __init__(self, builder: Builder, choice: Choice) -> None:
        super().__init__(builder.options)
        self._builder = builder
        self._choice = choice
        self._counts: Counter[str] = Counter()
        self._latest = _Call("", 0, ())
        self._where = "before" if choice.scope else "inside"
        self.matched: set[str] = set()

    def _call(self, op: str, number: int, module: str) -> _Call:
        kinds = self._builder.trace.modules
        parts = module.split(".")
        entries = []
        for path in (".".join(parts[: n + 1]) for n in range(len(parts))):
            if path and path in kinds:
                turn = max(self._builder.counted("module", "", path) - 1, 0)
                entries += [f"{prefix}.{path}.{kinds[path]}.forward.{turn}" for prefix in ("Module", "Cell")]
        return _Call(op, number, tuple(entries))

    def _named(self, parts: tuple[str, ...], call: _Call, *, whole: bool = False) -> bool:
        hits = [
            part
            for part in parts
            if (part in call.modules if whole and not _API.fullmatch(part) else _names(part, call))
        ]
        self.matched.update(hits)
        return bool(hits)

    def admits(self, name: str, op: str, module: str) -> bool:
        call = self._latest = self._call(op, self._counts[op], module)
        self._counts[op] += 1
        if scope := self._choice.scope:
            if self._where == "before" and self._named(scope[:1], call, whole=True):
                self._where = "inside"
            if self._where in ("inside", "last"):
                last = self._named(scope[1:], call, whole=True)
                self._where = "last" if last else "after" if self._where == "last" else "inside"
        chosen = self._where in ("inside", "last") and (
            not self._choice.listed or self._named(self._choice.listed, call)
        )
        return super().admits(name, op, module) and chosen

    def keeps_tensors(self, name: str, op: str, module: str) -> bool:
        call = self._latest if self._latest.op == op else self._call(op, -1, module)
        return self._named(self._choice.tensors, call) or self._builder.options.store == "tensor"

    def require_all_used(self) -> None:
        """A script goes on; the debugger warns."""
