"""Follow a shell script from top to bottom, through every branch, for its options and variables."""

from __future__ import annotations

import re
from contextlib import suppress

from pytest_msprobe import redact
from pytest_msprobe.tools.env.launch.nested import read_nested
from pytest_msprobe.tools.env.launch.settings import Settings, Unreadable, has_options
from pytest_msprobe.tools.env.launch.words import Words

_GAP = re.compile(r"([^\S\n]|\\\n)*(#.*)?")
_BLANK = re.compile(r"(\s|\\\n|#.*)*")
_BROKEN = re.compile(r"\\[ \t]+(?=\n|#)")
_END = re.compile(r"[\n;&|()]|\Z")
_CLOSE = re.compile(r"\)")
_ARITHMETIC = re.compile(r"\(\((.*?\)*)\)\)")
_UPDATE = re.compile(r"\s*([A-Za-z_]\w*)\s*([-+*/%]?)=(?!=)([^;]*)")
_DOCUMENT = re.compile(r"""<<-?[ \t]*(["']?)([A-Za-z_]\w*)\1""")
_REDIRECTION = re.compile(r"(\d*|&)[<>]+[&|]?[ \t]*")
_KEYWORD = re.compile(r"(if|then|elif|else|fi|case|esac|while|until|do|done|time|[!{}])(?=[\s;]|\Z)")
_DECLARATION = re.compile(r"(export|declare|local|readonly|typeset)([ \t]+-\w+)*(?=\s)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(\(?)")
_TESTS = ("[", "[[", "test")
_CHORES = re.compile(
    r"echo|printf|cd|pushd|mkdir|rm|cp|mv|ln|ls|cat|tee|touch|chmod|set|shift|exit|return|sleep|wait|trap|read"
    r"|ulimit|unset|p?kill|ps|grep|sed|awk|cut|head|tail|sort|find|xargs|date|tar|unzip|git|curl|wget|scp|rsync"
    r"|sshpass|pip3?|conda|apt(-get)?|module|wandb|huggingface-cli|hf|aws|mysql|nvidia-smi|npu-smi|getopts?"
    r"|:|-.*"
)


def read_shell(text: str, settings: Settings) -> None:
    _Script(text, settings).read()


class _Script:
    def __init__(self, text: str, settings: Settings) -> None:
        self._settings = settings
        self._variables = dict[str, list[str]]()
        self._words = Words(text, self._variables, set())
        self._passed_on: set[str] = set()  # variables that show in some other setting
        self._kept: set[str] = set()  # exported, or choosing a branch
        self._written: set[str] = set()  # into a here-document
        self._documents: list[str] = []
        self._branches = 0

    def read(self) -> None:
        while self._words.at < len(self._words.text):
            self._command()
        starts = bool(self._settings.seen)  # or else it is there to be sourced
        for name, value in self._variables.items():
            if name in self._passed_on - self._kept:
                continue
            if has_options(" ".join(value)):
                self._settings.add_command(value)
                if starts and name not in self._kept | self._written:
                    self._settings.add(f"use of {name}", ["never passed on"])
            else:
                self._settings.add(name, value)

    def _command(self) -> None:
        source = self._words
        words = list[str]()
        keyword = ""
        assigned = list[str]()
        declares = ""
        source.used.clear()
        while source.take(_GAP):
            if found := source.take(_ARITHMETIC):
                self._update(found[1])
            elif found := source.take(_DOCUMENT):
                self._documents.append(found[2])
            elif source.take(_REDIRECTION):
                source.word()
            elif end := source.take(_END):
                break
            elif source.take(_BROKEN):
                self._settings.notes.append(
                    f"a space after the backslash ends the command in line {source.line}"
                )
            elif not words and (found := source.take(_KEYWORD)):
                keyword = found[1]
                self._branches += (keyword in ("if", "case")) - (keyword in ("fi", "esac"))
            elif not words and (found := source.take(_DECLARATION)):
                declares = found[1]
            elif not words and (found := source.take(_ASSIGNMENT)):
                assigned.append(found[1])
                self._assign(*found.groups())
            else:
                words += source.word()
        if declares == "export" or (words and assigned):
            self._kept.update(assigned, words if declares else ())
        if keyword == "case" or (words and (words[0] in _TESTS or words[-1] == "]]")):
            self._kept |= source.used
        elif words and not declares:
            self._run(words)
        if end and end[0] == "\n":
            self._read_documents()

    def _run(self, words: list[str]) -> None:
        program = words[0].rpartition("/")[2]
        if program == "for" and words[2:3] == ["in"]:
            self._variables[words[1]] = ["|".join(words[3:])]
        elif program == "let":
            for word in words[1:]:
                self._update(word)
        elif program in ("source", ".") and words[1:]:
            name = words[1].rpartition("/")[2]
            if name not in ("set_env.sh", "activate", "conda.sh", ".bashrc"):
                self._settings.notes.append(
                    f"{redact.cleaned(name.removesuffix('.sh'))} is sourced, and not read"
                )
        elif not _CHORES.fullmatch(program):
            seen = self._settings.seen
            self._settings.add_command(words)
            if self._settings.seen > seen:  # and not as in `if $FP8`
                self._passed_on |= self._words.used

    def _update(self, text: str) -> None:
        """As in ``((N *= 2))``."""
        if found := _UPDATE.fullmatch(text):
            name, sign, other = found.groups()
            self._words.used.clear()
            self._set(name, [self._words.sum(f"{name}{sign}({other})" if sign else f"({other})")])

    def _assign(self, name: str, appends: str, array: str) -> None:
        self._words.used.clear()
        self._set(name, self._array() if array else [" ".join(self._words.word())], appends, array)

    def _set(self, name: str, value: list[str], appends: str = "", array: str = "") -> None:
        source = self._words
        earlier = self._variables.get(name)
        if redact.is_secret(name):  # so that it reaches no option with an innocent name
            value = [redact.HIDDEN]
        elif earlier and appends:
            value = earlier + value if array else [" ".join(earlier) + value[0]]
        elif earlier and self._branches > 0 and name not in source.used and earlier != value:
            lists = array or has_options(" ".join(earlier + value))
            value = earlier + value if lists else [f"{' '.join(earlier)}|{value[0]}"]
        self._passed_on = (self._passed_on | source.used) - {name}
        self._variables[name] = value

    def _array(self) -> list[str]:
        source = self._words
        items = list[str]()
        line = source.line
        while source.take(_BLANK) and not source.take(_CLOSE):
            start = source.at
            items += source.word()
            if source.at == start:
                raise Unreadable(f"the array in line {line} is never closed")
        return items

    def _read_documents(self) -> None:
        """Scripts write DeepSpeed's JSON with a here-document."""
        source = self._words
        while self._documents:
            body = source.take(re.compile(rf"(.*?)(^\s*{self._documents.pop(0)}[ \t]*$|\Z)", re.S | re.M))
            self._written.update(re.findall(r"\$\{?(\w+)", body[1] if body else ""))
            if body and re.match(r'\s*(\{\s*"|[\w-]+:(\s*\n|[ \t]+\S+\n))', body[1]):
                with suppress(Unreadable):
                    read_nested(source.expanded(body[1]), self._settings)
