"""Gather settings by name, from command lines too. Nothing private gets past ``add``."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise

from pytest_msprobe import redact

_OPTION = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", re.S)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.-]*)=(.*)", re.S)  # Hydra's, or a variable for one command
_COMMAND_LINE = re.compile(r"(^|\s)--[A-Za-z]")
_PROGRAM = re.compile(r".*\.(py|sh)|python[\d.]*")
# Any other bare word may be a password.
_PLAIN = re.compile(
    r"\d{1,4}(\.\d)?[kmb]|(bf|fp|tf|int|b?float)\d{1,2}|O[0-3]|true|false"
    r"|(pre)?train|finetune|sft|lora|eval|predict",
    re.I,
)
_CARRIERS = ("--set", "--override", "--overrides", "--opts", "--options", "--cfg-options", "--env")  # of k=v
_NOT_SETTINGS = ("-m", "-c", "-p", "-P", "-u", "-k", "-H")  # modules, ports, logins


class Unreadable(Exception):
    """The message never quotes the file, which may hold a secret at that very place."""


def has_options(text: str) -> bool:
    return bool(_COMMAND_LINE.search(text))


class Settings:
    def __init__(self) -> None:
        self._values: dict[str, dict[str, None]] = {}
        self.notes: list[str] = []
        self.seen = 0

    def found(self) -> dict[str, str]:
        """A setting that is given several times keeps all its values, as any of them may be the one."""
        return {name: " | ".join(values) for name, values in self._values.items()}

    def add(self, name: str, texts: Sequence[str]) -> None:
        self.seen += 1
        words = [word for text in texts for word in text.split()]
        if (value := redact.public(name, words)) is not None:
            self._values.setdefault(name, {})[value] = None

    def add_command(self, words: Sequence[str]) -> None:
        """``--k v``, ``--k=v``, ``--flag`` and ``k=v``. A bare word counts only as a script's argument."""
        words = [part for word in words for part in _unpacked(word)]
        name = ""
        values = list[str]()
        scripted = False
        for word in [*words, "--"]:
            option = _OPTION.fullmatch(word)
            override = _OVERRIDE.fullmatch(word)
            awaited = name and not values and redact.is_secret(name) and not word.startswith("--")
            if awaited or not (option or override or word == "--" or _PROGRAM.fullmatch(word)):
                values.append(word)
                continue
            if values or not (override and name in _CARRIERS):
                self._close(name, values, scripted)
            name = ""
            values = []
            scripted = scripted or bool(_PROGRAM.fullmatch(word))
            if (given := option or override) and given[2] is not None:
                self._close(given[1], [given[2]])
            elif option:
                name = option[1]

    def _close(self, name: str, values: list[str], scripted: bool = False) -> None:
        if name.startswith("--"):
            self.add(name, values or ["true"])
        elif not name:
            given = [b for a, b in pairwise(["", *values]) if not redact.is_address(a)]
            if kept := [w for w in given if redact.is_number(w) or (scripted and _PLAIN.fullmatch(w))]:
                self.add("arguments", kept)
        elif values and name not in _NOT_SETTINGS:
            self.add(name, values)


def _unpacked(word: str) -> list[str]:
    """Launchers take a whole command line as one argument."""
    if not has_options(word) or len(word.split()) == 1:
        return [word]
    parts = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", word)
    ending = ["--"] * (not word.lstrip().startswith("-"))
    return [re.sub("[\"']", "", part) for part in parts if part != "\\"] + ending
