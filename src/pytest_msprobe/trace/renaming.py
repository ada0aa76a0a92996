"""Give a reference's modules and parameters the names that they have in the model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial

from msgspec import structs

from pytest_msprobe.errors import MsprobeError, suggest_choice
from pytest_msprobe.trace.records import Trace


def _prefix_pattern(path: str) -> re.Pattern[str]:
    """Compile a pattern for names that begin with this path. Each ``*`` captures one part of it."""
    return re.compile("([^./]+)".join(map(re.escape, path.split("*"))) + r"(?=$|[./])")


def _paths_in(trace: Trace) -> set[str]:
    """Return the dotted paths of a trace's modules, parameters and buffers."""
    return {*trace.modules, *(value.name for value in trace.values)} - {""}


class Renaming:
    """The ``mapping=`` option, which translates the reference's names into the model's.

    The mapping's keys are dotted paths in the model, and its values those in the reference. A ``*`` carries
    over one part of a path. The longest path that matches wins.
    """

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
            (_prefix_pattern(theirs), ours.replace("%", "%%").replace("*", "%s"))
            for ours, theirs in self._pairs
        ]

    def renamed(self, name: str, paths: Container[str] | None = None) -> str:
        """Return the model's name for a name in the reference.

        If the name may be an op's, pass the reference's ``paths``, so that only a real module or parameter
        matches.
        """
        for pattern, template in self._rules:
            if (found := pattern.match(name)) and (paths is None or found.group() in paths):
                return template % found.groups() + name[found.end() :]
        return name

    def applied(self, reference: Trace) -> Trace:
        """Return a copy of the reference's trace, with the model's names."""
        if not self._pairs:
            return reference
        _require_paths((theirs for _, theirs in self._pairs), reference, "value", "reference")
        rename = partial(self.renamed, paths=_paths_in(reference))
        return self._rename_all(reference, rename)

    def _rename_all(self, reference: Trace, rename: Callable[[str], str]) -> Trace:
        """Return a copy of a trace and of its history, with every op, module and value renamed."""
        ops = []
        for op in reference.ops:
            scope = structs.replace(op.scope, module=rename(op.scope.module))
            ops.append(structs.replace(op, name=rename(op.name), scope=scope))
        return dataclasses.replace(
            reference,
            history=self._rename_all(reference.history, rename) if reference.history else None,
            ops=ops,
            values=[structs.replace(value, name=rename(value.name)) for value in reference.values],
            modules={rename(path): kind for path, kind in reference.modules.items()},
        )

    def require_targets(self, model: Trace) -> None:
        """Raise if a key of the mapping names nothing in the model's trace."""
        _require_paths((ours for ours, _ in self._pairs), model, "key", "model")


def _require_paths(names: Iterable[str], trace: Trace, role: str, owner: str) -> None:
    for name in names:
        if not any(map(_prefix_pattern(name).match, _paths_in(trace))):
            raise MsprobeError(
                f"mapping= has the {role} {name!r}, and the {owner} has no such module or parameter. "
                "Keys name the model's parts, values the reference's. "
                f"{suggest_choice(name, _paths_in(trace))}"
            )
