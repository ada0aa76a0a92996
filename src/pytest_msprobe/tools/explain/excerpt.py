"""A piece of a log that is fit to paste into a bug report."""

from __future__ import annotations

import re

from pytest_msprobe.redact import HIDDEN, PATH, cleaned, is_secret
from pytest_msprobe.report.terminal import printable

_WIDTH = 240
_LEAD = 100
_REACH = 1000
_SETTING = re.compile(r"""(?<![\w.-])([\w.-]+)["']?(\s*[=:]\s*| +)(?=("[^"]*"|'[^']*'|\S+))""")
_SCHEME = re.compile(r"\b(Bearer|Basic) +\S+")
_PATH = re.compile(
    r"""(?<=["'])/[^"']+(?=["'])|"""  # in quotes it may hold spaces
    r"(?:(?<![\w./\\])(?!(?<=:)//)|(?<=-[IL])|(?=/(?:home|Users|root)/))"  # within a word too, but no URL
    r"""(?:~\w*|file://)?/[^\s"',:)]+|\b[A-Za-z]:[\\/][^"',:)]+"""
)
_FILE = re.compile(r"[\w-]+\.(py|cc|cpp|h|so|json)\b")
_WORD = re.compile(r"""[^\s"'()\[\]{},]+""")
_NAME = re.compile(r"aclnn\w+|(?:[A-Z][a-z]{2,}){3,}\w{0,3}")


def excerpt(line: str, position: int) -> str:
    """What surrounds ``position``, without secrets, addresses, folders or control characters."""
    start = max(0, position - _REACH)
    before = line[start:position].partition(" ")[2] if start else line[:position]
    lead = len(_public(before))
    text = _public(before + line[position : position + _REACH])
    if len(text) > _WIDTH and lead > _LEAD:
        text = "... " + text[lead - _LEAD :].split(" ", 1)[-1]
    return printable(text if len(text) <= _WIDTH else text[:_WIDTH] + " ...")


def _public(text: str) -> str:
    text = _SCHEME.sub(HIDDEN, " ".join(text.split()))
    for setting in reversed(list(_SETTING.finditer(text))):
        name = setting[1]
        assigned = setting[2].strip() or name.startswith("--")
        if assigned and name != "key" and is_secret(name):
            text = text[: setting.start(3)] + HIDDEN + text[setting.end(3) :]
    return _WORD.sub(_word, _PATH.sub(_file, text))


def _file(path: re.Match[str]) -> str:
    name = _FILE.match(re.split(r"[/\\]", path[0])[-1])
    return f"{PATH}/{name[0]}" if name else PATH


def _word(word: re.Match[str]) -> str:
    hidden = (
        cleaned(word[0].replace(HIDDEN, "").rstrip("=:"), random=bool(_NAME.fullmatch(word[0]))) == HIDDEN
    )
    return HIDDEN if hidden else word[0]
