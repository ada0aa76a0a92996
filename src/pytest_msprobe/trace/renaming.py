"""Give a reference's modules and parameters the names that they have in the model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.trace.records import Trace


def _prefix(path: str) -> re.Pattern[str]:
    return re.compile("([^./]+)".join(map(re.escape, path.split("*"))) + r"(?=$|[./])")


def _paths(trace: Trace) -> set[str]:
    return {*trace.modules, *(value.name for value in trace.values)} - {""}


class Renaming:
    """From dotted paths in the model to those in the reference. A ``*`` carries over one part of a path."""

    def __init__(self, mapping: object) -> None:
        given = {} if mapping is None else mapping
        pairs = list(given.items()) if isinstance(given, Mapping) else [("", "")]
        for ours, theirs in pairs:
            if not (isinstance(ours, str) and isinstance(theirs, str) and ours and theirs):
                raise MsprobeError(
                    "mapping= takes a dict from the model's module names to the reference's, "
                    "as in {'layers.*.attn': 'h.*.attention'}."
                )
            if ours.count("*") != theirs.count("*"):
                raise MsprobeError(f"mapping=: {ours!r} and {theirs!r} need the same number of stars.")
        self._pairs: list[tuple[str, str]] = sorted(pairs, key=lambda pair: -pair[1].count("."))
        self._rules = [
            (_prefix(theirs), ours.replace("%", "%%").replace("*", "%s")) for ours, theirs in self._pairs
        ]

    def renamed(self, name: str, paths: Container[str] | None = None) -> str:
        """``paths`` holds the reference's modules and parameters, if the name may be an op's too."""
        for pattern, template in self._rules:
            if (found := pattern.match(name)) and (paths is None or found.group() in paths):
                return template % found.groups() + name[found.end() :]
        return name

    def applied(self, reference: Trace) -> Trace:
        if not self._pairs:
            return reference
        _require((theirs for _, theirs in self._pairs), reference, "value", "reference")
        rename = partial(self.renamed, paths=_paths(reference))
        return self._with(reference, rename)

    def _with(self, reference: Trace, rename: Callable[[str], str]) -> Trace:
        return dataclasses.replace(
            reference,
            course=reference.course and self._with(reference.course, rename),
            ops=[
                replace(op, name=rename(op.name), scope=replace(op.scope, module=rename(op.scope.module)))
                for op in reference.ops
            ],
            values=[replace(value, name=rename(value.name)) for value in reference.values],
            modules={rename(path): kind for path, kind in reference.modules.items()},
        )

    def require_targets(self, model: Trace) -> None:
        _require((ours for ours, _ in self._pairs), model, "key", "model")


def _require(names: Iterable[str], trace: Trace, role: str, owner: str) -> None:
    for name in names:
        if not any(map(_prefix(name).match, _paths(trace))):
            raise MsprobeError(
                f"mapping= has the {role} {name!r}, and the {owner} has no such module or parameter. "
                f"Keys name the model's parts, values the reference's. {suggest(name, _paths(trace))}"
            )
