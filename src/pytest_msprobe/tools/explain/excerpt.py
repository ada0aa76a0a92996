"""Cut a short piece from a line of a log, made safe to paste into a bug report."""

from __future__ import annotations

import re

from pytest_msprobe import files
from pytest_msprobe.redact import HIDDEN, PATH, is_secret, redact_word
from pytest_msprobe.report.terminal import escape_control_chars

_WIDTH = 240  # the most characters in an excerpt
_LEAD = 100  # the most that come before the match, in one that has to be cut
_REACH = 1000  # how far the line is read on each side of the match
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


def redacted_excerpt(line: str, position: int) -> str:
    """Return the text around ``position``, without secrets, addresses, folders or control characters."""
    start = max(0, position - _REACH)
    before = line[start:position].partition(" ")[2] if start else line[:position]
    lead = len(_redact_private_text(before))
    text = _redact_private_text(before + line[position : position + _REACH])
    if len(text) > _WIDTH and lead > _LEAD:
        text = "... " + text[lead - _LEAD :].split(" ", 1)[-1]
    return escape_control_chars(text if len(text) <= _WIDTH else text[:_WIDTH] + " ...")


def _decode_non_utf8_bytes(text: str) -> str:
    """Decode the bytes that were not UTF-8, which the log's reader has kept as surrogates."""
    if not re.search("[\udc80-\udcff]", text):
        return text
    raw = re.sub("[\ud800-\udc7f\udd00-\udfff]", "?", text).encode("utf-8", "surrogateescape")
    return files.decode_text(raw, "the log", ("gb18030", "latin_1"))  # any bytes are valid Latin-1


def _redact_private_text(text: str) -> str:
    text = _decode_non_utf8_bytes(text)
    text = _SCHEME.sub(HIDDEN, " ".join(text.split()))
    for setting in reversed(list(_SETTING.finditer(text))):
        name = setting[1]
        assigned = setting[2].strip() or name.startswith("--")
        if assigned and name != "key" and is_secret(name):
            text = text[: setting.start(3)] + HIDDEN + text[setting.end(3) :]
    return _WORD.sub(_redact_word, _PATH.sub(_redact_path, text))


def _redact_path(path: re.Match[str]) -> str:
    """Replace a path by a placeholder, keeping the file's name if it is code or JSON."""
    name = _FILE.match(re.split(r"[/\\]", path[0])[-1])
    return f"{PATH}/{name[0]}" if name else PATH


def _redact_word(match: re.Match[str]) -> str:
    """Replace a word that looks like a secret. The long name of a kernel or a class is none."""
    word = match[0]
    bare = word.replace(HIDDEN, "").rstrip("=:")
    if redact_word(bare, allow_random=bool(_NAME.fullmatch(word))) == HIDDEN:
        return HIDDEN
    return word
