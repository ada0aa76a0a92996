"""Split shell text into words, expanding quotes, escapes, variables and arithmetic.

shlex cannot do this, since it loses which parts were quoted.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable

from pytest_msprobe import redact
from pytest_msprobe.tools.env.launch.settings import LaunchSyntaxError

COMPUTED = "<computed>"  # stands for the output of a command, which is never run
_LONGEST = 1 << 20
_BARE = re.compile(r"""[^\s;&|()<>"'`$\\]+""")
_QUOTED = re.compile(r'[^"`$\\]+')
_SINGLE = re.compile(r"\$?'([^']*)'")
_BACKTICKS = re.compile(r"`[^`]*`")
_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?!$])")
_BRACED = re.compile(r"(\w+)(?:\[([@*]|\d+)\])?(?:(:?[-=+?])(.*))?", re.S)
_NESTING = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^'\n]*'|[(){}]""", re.S)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: int(math.pow(base, power)),  # which overflows instead of taking hours
}


class WordReader:
    """A cursor in shell text that reads one word at a time.

    Each variable is a list of words, as an array is. One that the text does not set stays as ``$NAME``. The
    names of the variables that are read are added to ``used``.
    """

    def __init__(self, text: str, variables: dict[str, list[str]], used: set[str]) -> None:
        self.text = text
        self.position = 0
        self.variables = variables
        self.used = used

    @property
    def line(self) -> int:
        return self.text.count("\n", 0, self.position) + 1

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Match the pattern at the cursor, and move past it if it matches."""
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def word(self) -> list[str]:
        """Read the next word and return its fields. An unquoted variable may give several, or none."""
        fields = [""]
        while self.position < len(self.text):
            first = self.text[self.position]
            if found := self.take(_BARE) or self.take(_SINGLE):
                parts = [found[found.lastindex or 0]]
            elif first == '"':
                parts = self._read_double_quoted()
            elif first in "$`":
                parts = re.split(r"\s+", " ".join(self._read_expansion()))
            elif first == "\\":
                parts = [self._read_escaped_character()]
            elif first == "'":
                raise LaunchSyntaxError(f"the quote in line {self.line} is never closed")
            else:
                break
            self._extend_fields(fields, parts)
        return [field for field in fields if field]

    def expanded(self, text: str) -> str:
        """Expand other text as if it stood in double quotes."""
        inner = WordReader(text, self.variables, self.used)
        fields = [""]
        while inner.position < len(text):
            self._extend_fields(fields, inner._within_quotes())
        return " ".join(fields)

    def _extend_fields(self, fields: list[str], parts: list[str]) -> None:
        """Join the first part to the last field, and append the other parts as new fields."""
        fields[-1:] = [fields[-1] + "".join(parts[:1]), *parts[1:]]
        if sum(map(len, fields)) > _LONGEST:
            raise LaunchSyntaxError(f"line {self.line} stands for over 1 MiB of text")

    def _read_escaped_character(self) -> str:
        self.position += 2
        return self.text[self.position - 1 : self.position].strip("\n")

    def _read_double_quoted(self) -> list[str]:
        start = self.position
        fields = [""]
        self.position += 1
        while not self.text.startswith('"', self.position):
            if self.position >= len(self.text):
                self.position = start
                raise LaunchSyntaxError(f"the quote in line {self.line} is never closed")
            self._extend_fields(fields, self._within_quotes())
        self.position += 1
        return fields

    def _within_quotes(self) -> list[str]:
        """Read one piece of double-quoted text: a literal run, an expansion or an escape."""
        if found := self.take(_QUOTED):
            return [found[0]]
        if self.text[self.position] != "\\":
            return self._read_expansion()
        escaped = self._read_escaped_character()
        return [escaped if escaped in '"`$\\' else "\\" + escaped]

    def _read_expansion(self) -> list[str]:
        """Read what starts with ``$`` or a backtick, and return its words."""
        if found := self.take(_NAME):
            return [] if found[1] in "@*" else self._look_up_variable(found[1]) or [found[0]]
        if self.text.startswith("${", self.position):
            return self._expand_braced_variable(self._read_bracketed_text("{}"))
        if self.text.startswith("$(", self.position):
            inside = self._read_bracketed_text("()")
            return [self.arithmetic(inside) if inside.startswith("(") else COMPUTED]
        if self.take(_BACKTICKS):
            return [COMPUTED]
        self.position += 1
        return [self.text[self.position - 1]]

    def _look_up_variable(self, name: str) -> list[str] | None:
        """Return a variable's words, or None if it is not set, and note that it was used."""
        self.used.add(name)
        return (self.variables[name] or [""]) if name in self.variables else None

    def _read_bracketed_text(self, pair: str) -> str:
        """Read ``${...}`` or ``$(...)`` up to the matching bracket, and return what is inside."""
        depth = 0
        for found in _NESTING.finditer(self.text, self.position):
            if found[0] == pair[0]:
                depth += 1
            elif found[0] == pair[1]:
                depth -= 1
            if not depth:
                start = self.position + 2
                self.position = found.end()
                return self.text[start : found.start()]
        raise LaunchSyntaxError(f"the ${pair[0]} in line {self.line} is never closed")

    def _expand_braced_variable(self, inside: str) -> list[str]:
        """Expand the inside of ``${...}``, with an index or a modifier such as ``:-default``."""
        if inside in ("@", "*"):
            return []
        if not (found := _BRACED.fullmatch(inside)):
            return [COMPUTED]
        name, index, modifier, alternative = found.groups("")
        value = self._look_up_variable(name)
        if value and index.isdecimal():
            value = value[int(index) :][:1]
        is_set = value is not None and (any(value) or ":" not in modifier)
        if modifier.endswith("+") and not is_set:
            return []
        if modifier.endswith("+") or (modifier.endswith(("-", "=")) and not is_set):
            value = [self.expanded(alternative).strip("\"'")]
            if not modifier.endswith("+") and redact.is_secret(name):
                value = [redact.HIDDEN]
            if modifier.endswith("="):
                self.variables[name] = value
        return [f"${name}"] if value is None else value

    def arithmetic(self, inside: str) -> str:
        """Evaluate integer arithmetic. What cannot be evaluated is returned as text."""
        text = self.expanded(inside)
        text = re.sub(
            r"(?<![\w$])[A-Za-z_]\w*",
            lambda name: " ".join(self._look_up_variable(name[0]) or [name[0]]),
            text,
        )
        try:
            return str(_evaluate_arithmetic(ast.parse(text, mode="eval").body))
        except (SyntaxError, ValueError, ArithmeticError, MemoryError):
            return "".join(text.split())


def _evaluate_arithmetic(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate_arithmetic(node.left), _evaluate_arithmetic(node.right))
    raise ValueError
