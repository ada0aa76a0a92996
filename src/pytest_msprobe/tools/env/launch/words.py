"""A shell's words: quotes, escapes, variables and sums. shlex would lose which parts were quoted."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable

from pytest_msprobe import redact
from pytest_msprobe.tools.env.launch.settings import Unreadable

COMPUTED = "<computed>"
_LONGEST = 1 << 20
_BARE = re.compile(r"""[^\s;&|()<>"'`$\\]+""")
_QUOTED = re.compile(r'[^"`$\\]+')
_SINGLE = re.compile(r"\$?'([^']*)'")
_BACKTICKS = re.compile(r"`[^`]*`")
_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?!$])")
_BRACED = re.compile(r"(\w+)(?:\[([@*]|\d+)\])?(?:(:?[-=+?])(.*))?", re.S)
_NESTING = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^'\n]*'|[(){}]""", re.S)
_SUMS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: int(math.pow(base, power)),  # which overflows instead of taking hours
}


class Words:
    """A variable is a list of words, as an array is. One that the text does not set stays as ``$NAME``."""

    def __init__(self, text: str, variables: dict[str, list[str]], used: set[str]) -> None:
        self.text = text
        self.at = 0
        self.variables = variables
        self.used = used

    @property
    def line(self) -> int:
        return self.text.count("\n", 0, self.at) + 1

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def word(self) -> list[str]:
        """What the next word becomes: a variable outside quotes may make it several, or none."""
        fields = [""]
        while self.at < len(self.text):
            first = self.text[self.at]
            if found := self.take(_BARE) or self.take(_SINGLE):
                parts = [found[found.lastindex or 0]]
            elif first == '"':
                parts = self._quoted()
            elif first in "$`":
                parts = re.split(r"\s+", " ".join(self._expansion()))
            elif first == "\\":
                parts = [self._escaped()]
            elif first == "'":
                raise Unreadable(f"the quote in line {self.line} is never closed")
            else:
                break
            self._extend(fields, parts)
        return [field for field in fields if field]

    def expanded(self, text: str) -> str:
        inner = Words(text, self.variables, self.used)
        fields = [""]
        while inner.at < len(text):
            self._extend(fields, inner._within_quotes())
        return " ".join(fields)

    def _extend(self, fields: list[str], parts: list[str]) -> None:
        fields[-1:] = [fields[-1] + "".join(parts[:1]), *parts[1:]]
        if sum(map(len, fields)) > _LONGEST:
            raise Unreadable(f"line {self.line} stands for over 1 MiB of text")

    def _escaped(self) -> str:
        self.at += 2
        return self.text[self.at - 1 : self.at].strip("\n")

    def _quoted(self) -> list[str]:
        start = self.at
        fields = [""]
        self.at += 1
        while not self.text.startswith('"', self.at):
            if self.at >= len(self.text):
                self.at = start
                raise Unreadable(f"the quote in line {self.line} is never closed")
            self._extend(fields, self._within_quotes())
        self.at += 1
        return fields

    def _within_quotes(self) -> list[str]:
        if found := self.take(_QUOTED):
            return [found[0]]
        if self.text[self.at] != "\\":
            return self._expansion()
        return [("" if (escaped := self._escaped()) in '"`$\\' else "\\") + escaped]

    def _expansion(self) -> list[str]:
        if found := self.take(_NAME):
            return [] if found[1] in "@*" else self._value(found[1]) or [found[0]]
        if self.text.startswith("${", self.at):
            return self._braced(self._enclosed("{}"))
        if self.text.startswith("$(", self.at):
            inside = self._enclosed("()")
            return [self.sum(inside) if inside.startswith("(") else COMPUTED]
        if self.take(_BACKTICKS):
            return [COMPUTED]
        self.at += 1
        return [self.text[self.at - 1]]

    def _value(self, name: str) -> list[str] | None:
        self.used.add(name)
        return (self.variables[name] or [""]) if name in self.variables else None

    def _enclosed(self, pair: str) -> str:
        depth = 0
        for found in _NESTING.finditer(self.text, self.at):
            depth += (found[0] == pair[0]) - (found[0] == pair[1])
            if not depth:
                start = self.at + 2
                self.at = found.end()
                return self.text[start : found.start()]
        raise Unreadable(f"the ${pair[0]} in line {self.line} is never closed")

    def _braced(self, inside: str) -> list[str]:
        if inside in ("@", "*"):
            return []
        if not (found := _BRACED.fullmatch(inside)):
            return [COMPUTED]
        name, index, how, other = found.groups("")
        value = self._value(name)
        if value and index.isdecimal():
            value = value[int(index) :][:1]
        is_set = value is not None and (any(value) or ":" not in how)
        if how.endswith("+") and not is_set:
            return []
        if how.endswith("+") or (how.endswith(("-", "=")) and not is_set):
            value = [self.expanded(other).strip("\"'")]
            if not how.endswith("+") and redact.is_secret(name):
                value = [redact.HIDDEN]
            if how.endswith("="):
                self.variables[name] = value
        return [f"${name}"] if value is None else value

    def sum(self, inside: str) -> str:
        text = self.expanded(inside)
        text = re.sub(
            r"(?<![\w$])[A-Za-z_]\w*", lambda name: " ".join(self._value(name[0]) or [name[0]]), text
        )
        try:
            return str(_worked_out(ast.parse(text, mode="eval").body))
        except (SyntaxError, ValueError, ArithmeticError, MemoryError):
            return "".join(text.split())


def _worked_out(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _SUMS:
        return _SUMS[type(node.op)](_worked_out(node.left), _worked_out(node.right))
    raise ValueError
