"""Follow a shell script from top to bottom, through every branch, for its options and variables."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field

from pytest_msprobe import redact
from pytest_msprobe.tools.env.launch.nested import read_nested
from pytest_msprobe.tools.env.launch.settings import LaunchSettings, LaunchSyntaxError, has_options
from pytest_msprobe.tools.env.launch.words import WordReader

_GAP = re.compile(r"([^\S\n]|\\\n)*(#.*)?")
_BLANK = re.compile(r"(\s|\\\n|#.*)*")
_BROKEN_CONTINUATION = re.compile(r"\\[ \t]+(?=\n|#)")
_END = re.compile(r"[\n;&|()]|\Z")
_CLOSE = re.compile(r"\)")
_ARITHMETIC = re.compile(r"\(\((.*?\)*)\)\)")
_UPDATE = re.compile(r"\s*([A-Za-z_]\w*)\s*([-+*/%]?)=(?!=)([^;]*)")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*(["']?)([A-Za-z_]\w*)\1""")
_REDIRECTION = re.compile(r"(\d*|&)[<>]+[&|]?[ \t]*")
_KEYWORD = re.compile(r"(if|then|elif|else|fi|case|esac|while|until|do|done|time|[!{}])(?=[\s;]|\Z)")
_DECLARATION = re.compile(r"(export|declare|local|readonly|typeset)([ \t]+-\w+)*(?=\s)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(\(?)")
_TESTS = ("[", "[[", "test")
_IGNORED_PROGRAMS = re.compile(
    r"echo|printf|cd|pushd|mkdir|rm|cp|mv|ln|ls|cat|tee|touch|chmod|set|shift|exit|return|sleep|wait|trap|read"
    r"|ulimit|unset|p?kill|ps|grep|sed|awk|cut|head|tail|sort|find|xargs|date|tar|unzip|git|curl|wget|scp|rsync"
    r"|sshpass|pip3?|conda|apt(-get)?|module|wandb|huggingface-cli|hf|aws|mysql|nvidia-smi|npu-smi|getopts?"
    r"|:|-.*"
)


def read_shell(text: str, settings: LaunchSettings) -> None:
    """Add the options and variables of a shell script to ``settings``."""
    _Script(text, settings).read()


@dataclass
class _Command:
    """The parts of one simple command that have been read so far."""

    keyword: str = ""  # the last keyword before it, such as "if"
    declaration: str = ""  # such as "export" or "local"
    assigned: list[str] = field(default_factory=list)  # the variables that are assigned before its words
    words: list[str] = field(default_factory=list)


class _Script:
    """Interprets one script as far as its settings go. Every branch is taken, and nothing is run."""

    def __init__(self, text: str, settings: LaunchSettings) -> None:
        self._settings = settings
        self._variables = dict[str, list[str]]()
        self._reader = WordReader(text, self._variables, set())
        self._passed_on: set[str] = set()  # variables that show in some other setting
        self._always_listed: set[str] = set()  # variables that are exported, or choose a branch
        self._in_documents: set[str] = set()  # variables that a here-document uses
        self._documents: list[str] = []  # the delimiters of the here-documents that start on the next line
        self._branch_depth = 0

    def read(self) -> None:
        """Read every command, then add the variables that no other setting already shows."""
        while self._reader.position < len(self._reader.text):
            self._read_command()
        runs_commands = bool(self._settings.seen)  # a script that runs none is meant to be sourced
        for name, value in self._variables.items():
            if name in self._passed_on - self._always_listed:
                continue
            if has_options(" ".join(value)):
                self._settings.add_command(value)
                if runs_commands and name not in self._always_listed | self._in_documents:
                    self._settings.add(f"use of {name}", ["never passed on"])
            else:
                self._settings.add(name, value)

    def _read_command(self) -> None:
        """Read one simple command, with its keywords, assignments and redirections."""
        reader = self._reader
        command = _Command()
        reader.used.clear()
        while reader.take(_GAP):
            if found := reader.take(_ARITHMETIC):
                self._assign_arithmetic(found[1])
            elif found := reader.take(_HERE_DOCUMENT):
                self._documents.append(found[2])
            elif reader.take(_REDIRECTION):
                reader.word()
            elif end := reader.take(_END):
                break
            elif reader.take(_BROKEN_CONTINUATION):
                self._settings.notes.append(
                    f"a space after the backslash ends the command in line {reader.line}"
                )
            elif command.words:
                command.words += reader.word()
            else:
                self._read_start_of(command)
        self._interpret(command)
        if end and end[0] == "\n":
            self._read_documents()

    def _read_start_of(self, command: _Command) -> None:
        """Read a keyword, a declaration or an assignment, or else the command's first word."""
        reader = self._reader
        if found := reader.take(_KEYWORD):
            command.keyword = found[1]
            if command.keyword in ("if", "case"):
                self._branch_depth += 1
            elif command.keyword in ("fi", "esac"):
                self._branch_depth -= 1
        elif found := reader.take(_DECLARATION):
            command.declaration = found[1]
        elif found := reader.take(_ASSIGNMENT):
            command.assigned.append(found[1])
            self._read_assignment(*found.groups())
        else:
            command.words += reader.word()

    def _interpret(self, command: _Command) -> None:
        """Note the variables that a whole command exports or tests, and take its settings."""
        words = command.words
        if command.declaration == "export" or (words and command.assigned):
            self._always_listed.update(command.assigned)  # as in `export A=1` or `A=1 command`
            if command.declaration:
                self._always_listed.update(words)
        if command.keyword == "case" or (words and (words[0] in _TESTS or words[-1] == "]]")):
            self._always_listed |= self._reader.used
        elif words and not command.declaration:
            self._add_command(words)

    def _add_command(self, words: list[str]) -> None:
        """Take the settings from a command's words, or the variable that it sets."""
        program = words[0].rpartition("/")[2]
        if program == "for" and words[2:3] == ["in"]:
            self._variables[words[1]] = ["|".join(words[3:])]
        elif program == "let":
            for word in words[1:]:
                self._assign_arithmetic(word)
        elif program in ("source", ".") and words[1:]:
            name = words[1].rpartition("/")[2]
            if name not in ("set_env.sh", "activate", "conda.sh", ".bashrc"):
                self._settings.notes.append(
                    f"{redact.redact_word(name.removesuffix('.sh'))} is sourced, and not read"
                )
        elif not _IGNORED_PROGRAMS.fullmatch(program):
            seen = self._settings.seen
            self._settings.add_command(words)
            if self._settings.seen > seen:  # `if $FP8` uses a variable, but passes nothing on
                self._passed_on |= self._reader.used

    def _assign_arithmetic(self, text: str) -> None:
        """Carry out an assignment such as ``((N *= 2))``."""
        if found := _UPDATE.fullmatch(text):
            name, sign, other = found.groups()
            self._reader.used.clear()
            self._set_variable(
                name, [self._reader.arithmetic(f"{name}{sign}({other})" if sign else f"({other})")]
            )

    def _read_assignment(self, name: str, appends: str, array: str) -> None:
        self._reader.used.clear()
        self._set_variable(
            name, self._read_array() if array else [" ".join(self._reader.word())], appends, array
        )

    def _set_variable(self, name: str, value: list[str], appends: str = "", array: str = "") -> None:
        """Assign a variable. Within a branch it keeps its earlier value too, as either may apply."""
        reader = self._reader
        earlier = self._variables.get(name)
        if redact.is_secret(name):  # so that it reaches no option with an innocent name
            value = [redact.HIDDEN]
        elif earlier and appends:
            value = earlier + value if array else [" ".join(earlier) + value[0]]
        elif earlier and self._branch_depth > 0 and name not in reader.used and earlier != value:
            lists = array or has_options(" ".join(earlier + value))
            value = earlier + value if lists else [f"{' '.join(earlier)}|{value[0]}"]
        self._passed_on = (self._passed_on | reader.used) - {name}
        self._variables[name] = value

    def _read_array(self) -> list[str]:
        reader = self._reader
        items = list[str]()
        line = reader.line
        while reader.take(_BLANK) and not reader.take(_CLOSE):
            start = reader.position
            items += reader.word()
            if reader.position == start:
                raise LaunchSyntaxError(f"the array in line {line} is never closed")
        return items

    def _read_documents(self) -> None:
        """Read the pending here-documents, and parse those that hold JSON or YAML.

        Scripts write DeepSpeed's configuration in this way.
        """
        reader = self._reader
        while self._documents:
            body = reader.take(re.compile(rf"(.*?)(^\s*{self._documents.pop(0)}[ \t]*$|\Z)", re.S | re.M))
            self._in_documents.update(re.findall(r"\$\{?(\w+)", body[1] if body else ""))
            if body and re.match(r'\s*(\{\s*"|[\w-]+:(\s*\n|[ \t]+\S+\n))', body[1]):
                with suppress(LaunchSyntaxError):
                    read_nested(reader.expanded(body[1]), self._settings)
