"""Collect a launch file's settings by name, including the options of its command lines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise

from pytest_msprobe import redact

_OPTION = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", re.S)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.-]*)=(.*)", re.S)  # Hydra's, or a variable for one command
_COMMAND_LINE = re.compile(r"(^|\s)--[A-Za-z]")
_PROGRAM = re.compile(r".*\.(py|sh)|python[\d.]*")
# The positional arguments that are kept. Any other may be a password.
_HARMLESS_WORD = re.compile(
    r"\d{1,4}(\.\d)?[kmb]|(bf|fp|tf|int|b?float)\d{1,2}|O[0-3]|true|false"
    r"|(pre)?train|finetune|sft|lora|eval|predict",
    re.I,
)
# Options that only introduce key=value pairs, and are no settings themselves.
_OVERRIDE_FLAGS = ("--set", "--override", "--overrides", "--opts", "--options", "--cfg-options", "--env")
_NOT_SETTINGS = ("-m", "-c", "-p", "-P", "-u", "-k", "-H")  # modules, ports, logins


class LaunchSyntaxError(Exception):
    """A launch file cannot be parsed. The message never quotes it, since it may hold a secret there."""


def has_options(text: str) -> bool:
    """Whether the text has a word like ``--option``, and so is part of a command line."""
    return bool(_COMMAND_LINE.search(text))


class LaunchSettings:
    """The settings found so far. Every value goes through ``add``, which redacts it."""

    def __init__(self) -> None:
        self._values: dict[str, dict[str, None]] = {}
        self.notes: list[str] = []
        self.seen = 0  # this counts the settings that were redacted away too

    def found(self) -> dict[str, str]:
        """Return the settings. One that was given several values has them all, joined by " | "."""
        return {name: " | ".join(values) for name, values in self._values.items()}

    def add(self, name: str, texts: Sequence[str]) -> None:
        self.seen += 1
        words = [word for text in texts for word in text.split()]
        if (value := redact.public_value(name, words)) is not None:
            self._values.setdefault(name, {})[value] = None

    def add_command(self, words: Sequence[str]) -> None:
        """Add the settings of a command: ``--k v``, ``--k=v``, ``--flag`` and ``k=v``.

        A positional word counts only if it is a number, or a harmless argument of a script.
        """
        words = [part for word in words for part in _split_command_line(word)]
        name = ""
        values = list[str]()
        after_script = False
        for word in [*words, "--"]:
            if _is_value(word, name, is_first=not values):
                values.append(word)
                continue
            option = _OPTION.fullmatch(word)
            override = _OVERRIDE.fullmatch(word)
            if values or not (override and name in _OVERRIDE_FLAGS):
                self._add_option(name, values, after_script)
            name = ""
            values = []
            after_script = after_script or bool(_PROGRAM.fullmatch(word))
            given = option or override
            if given and given[2] is not None:
                self._add_option(given[1], [given[2]])
            elif option:
                name = option[1]

    def _add_option(self, name: str, values: list[str], after_script: bool = False) -> None:
        """Add an option with the words that followed it. With no name, they are positional."""
        if name.startswith("--"):
            self.add(name, values or ["true"])
        elif not name:
            kept = []
            for before, word in pairwise(["", *values]):
                if redact.is_address(before):  # a port or a password may follow it
                    continue
                if redact.is_number(word) or (after_script and _HARMLESS_WORD.fullmatch(word)):
                    kept.append(word)
            if kept:
                self.add("arguments", kept)
        elif values and name not in _NOT_SETTINGS:
            self.add(name, values)


def _split_command_line(word: str) -> list[str]:
    """Split a word that holds a whole command line, as launchers take one, into its words."""
    if not has_options(word) or len(word.split()) == 1:
        return [word]
    parts = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", word)
    words = [re.sub("[\"']", "", part) for part in parts if part != "\\"]
    if not word.lstrip().startswith("-"):
        words.append("--")  # the inner command ends here, so later words are not values of its last option
    return words


def _is_value(word: str, option: str, *, is_first: bool) -> bool:
    """Whether a word is a value of the option before it, and starts no new setting or program.

    The first word after a secret's name may look like anything but a long option.
    """
    if option and is_first and redact.is_secret(option) and not word.startswith("--"):
        return True
    return not (
        word == "--" or _OPTION.fullmatch(word) or _OVERRIDE.fullmatch(word) or _PROGRAM.fullmatch(word)
    )
