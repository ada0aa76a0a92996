"""The messages of a log, as plain text or inside JSON, without the source code that tracebacks quote."""

from __future__ import annotations

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import IO

from pytest_msprobe import files
from pytest_msprobe.errors import MsprobeError

Line = tuple[int, str, bool]  # its number, its text, and whether it ends a traceback

_BLOCK_BYTES = 64 << 20  # a longer log is decoded in blocks, so that it need not fit in memory
# Any bytes are valid Latin-1, so the stray bytes that a crash leaves in a log do not make it unreadable.
_ENCODINGS = (*files.ENCODINGS, "latin_1")

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")
_JSON = re.compile(r'\s*(?:\[\s*)?(?:\{\s*)?"')
_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)(\s*:)?')
_KIND = re.compile(r"[\w.]+(?:Error|Exception)")
_LEVELS = ("ERROR", "CRITICAL", "FATAL")
_BETWEEN_STRINGS = re.compile(r"[\s\[\]{},:\d.E+-]+|true|false|null|NaN|Infinity|e")
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_PASTED = str.maketrans("\u2018\u2019\u201c\u201d\xa0", "''\"\" ")  # as a chat or an editor leaves it
_RANK = re.compile(r"\[(?:rank|default)?\d+\]: ?")
_FRAME = re.compile(r'File "[^"]*", line \d')
_SECTION = re.compile(r"_{3,} .* _{3,}$|_ \S+ _$")
_PARAMETERS = re.compile(r"(\.py::[\w:]{1,200}|^_+ [\w.]{1,200})\[.{0,500}?\](?= |$)")  # in a test's id
_QUOTED_BY_PYTEST = re.compile(r"    |>|\w+ += ")
_CODE = re.compile(r"(?:^|  |│|❱)\s?(?:\d+ )?(?:raise [\w.]+\(|except [\w.(]|print\(|log\w{0,4}\.\w+\()")


def read(stream: IO[bytes], shown: str) -> Iterator[Line]:
    """Yield the messages of a log of any size. ``shown`` names it in an error."""
    return messages(_text_lines(stream, shown))


def _text_lines(stream: IO[bytes], shown: str) -> Iterator[str]:
    block = _next_block(stream, shown)
    if not block:
        raise MsprobeError(f"{shown} is empty. Errors go to stderr: save it too, with 2>&1.")
    start = block[:512]
    if len(_CONTROL.findall(start)) > 3 + len(start) / 32:
        raise MsprobeError(f"{shown} is not text. Name a log, and unpack it first if it is compressed.")
    while block:
        yield from io.StringIO(block, newline="\n")
        block = _next_block(stream, shown)


def _next_block(stream: IO[bytes], shown: str) -> str:
    """Read and decode the next block of whole lines. It is empty at the end of the log."""
    return files.decode(stream.read(_BLOCK_BYTES) + stream.readline(), shown, _ENCODINGS)


def messages(lines: Iterable[str]) -> Iterator[Line]:
    """Each rank, and each field of JSON, is followed by itself: their tracebacks may be interleaved."""
    writers: dict[str, _Writer] = defaultdict(_Writer)
    kind = ""  # an exception's class or a record's level, where JSON keeps that apart from the message
    for number, line in enumerate(lines, 1):
        for field, text in sorted(_strings(line), key=_is_message) if _is_json(line) else (("", line),):
            if field and _KIND.fullmatch(text):
                kind += f"{text}: "
                continue
            if field in ("level", "levelname", "severity") and text.upper() in _LEVELS:
                kind = f"{text.upper()}: {kind}"
                continue
            if kind and _is_message((field, text)):
                text = kind + text
                kind = ""
            text = text if text.isascii() else text.translate(_PASTED)
            for part in (_ESCAPE.sub("", text) if "\x1b" in text else text).splitlines():
                rank = _RANK.match(part)
                writer = writers[field + rank[0] if rank else field]
                if not writer.quotes(part[rank.end() :] if rank else part):
                    raised = writer.raises(part)
                    kind = "" if raised else kind  # the traceback says it better
                    named = ".py::" in part or part.startswith("_")
                    yield number, _PARAMETERS.sub(r"\1[…]", part) if named else part, raised
        if kind and (len(kind) > 400 or line.rstrip(" ,]\r\n").endswith("}")):
            yield number, kind, False
            kind = ""
        if len(writers) > 100_000:
            writers.clear()
    if kind:
        yield number, kind, False


def _is_message(entry: tuple[str, str]) -> bool:
    return entry[0].endswith(("message", "msg", "value", "event"))


def _is_json(line: str) -> bool:
    """Text may start with a quote too, but has more outside its quotes."""
    return bool(_JSON.match(line)) and not _BETWEEN_STRINGS.sub("", _STRING.sub("", line))


def _strings(line: str) -> Iterator[tuple[str, str]]:
    """The document is not parsed, so it may be cut off, or spread over many lines."""
    field = ""
    for found in _STRING.finditer(line):
        try:
            text = json.loads(found[1], strict=False)
        except ValueError:
            text = found[1].replace("\\n", "\n")
        if found[2]:
            field = text
        else:
            yield field, f"{field}: {text}" if text[:1].isdigit() and len(text) < 40 else text


class _Writer:
    def __init__(self) -> None:
        self._column = -1  # of the word File in the frame above; its source is indented further
        self._in_pytest_failure = self._in_traceback = False

    def raises(self, line: str) -> bool:
        """Whether a line that is not quoted is the first after a traceback's frames."""
        if "Traceback (most recent call last)" in line:
            self._in_traceback = True
        elif self._in_traceback and self._column < 0 and line.strip() and "[Previous line" not in line:
            self._in_traceback = False
            return True
        return False

    def quotes(self, line: str) -> bool:
        if self._column >= 0 and line[self._column : self._column + 2].isspace():
            return True
        self._column = frame.start() if 'File "' in line and (frame := _FRAME.search(line)) else -1
        if line.startswith(("_", "---", "===")) and not line.startswith("_ _ "):
            self._in_pytest_failure = bool(_SECTION.match(line[:400]))
        if self._in_pytest_failure and _QUOTED_BY_PYTEST.match(line):
            return True
        return ("(" in line or "except " in line) and bool(_CODE.search(line, 0, 200))
