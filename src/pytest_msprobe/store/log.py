"""The messages of a log, as plain text or inside JSON, without the source code that tracebacks quote."""

from __future__ import annotations

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from pytest_msprobe.errors import MsprobeError

Line = tuple[int, str]

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")
_JSON = re.compile(r'\s*(?:\[\s*)?(?:\{\s*)?"')
_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)(\s*:)?')
_KIND = re.compile(r"[\w.]+(?:Error|Exception)")
_PASTED = str.maketrans("\u2018\u2019\u201c\u201d\xa0", "''\"\" ")  # as a chat or an editor leaves it
_RANK = re.compile(r"\[(?:rank|default)?\d+\]: ?")
_FRAME = re.compile(r'File "[^"]*", line \d')
_SECTION = re.compile(r"_{3,} .* _{3,}$|_ \S+ _$")
_QUOTED_BY_PYTEST = re.compile(r"    |>|\w+ += ")
_CODE = re.compile(r"(?:^|  |│|❱)\s?(?:\d+ )?(?:raise [\w.]+\(|except [\w.(]|print\(|log\w{0,4}\.\w+\()")


def read(stream: io.BufferedReader, shown: str) -> Iterator[Line]:
    """Line by line, whatever the size. Bytes that are not of the encoding stay, as surrogates."""
    head = stream.peek(512)[:512]
    encoding = json.detect_encoding(head)
    start = head.decode(encoding, "replace")
    if not head:
        raise MsprobeError(f"{shown} is empty. Errors go to stderr: save it too, with 2>&1.")
    if "\0" in start and "\ufffd" in start:
        raise MsprobeError(f"{shown} is not text. Name a log, and unpack it first if it is compressed.")
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    text = io.TextIOWrapper(stream, encoding, errors, newline="\n")
    try:
        yield from messages(text)
    finally:
        if not stream.closed:
            text.detach()


def messages(lines: Iterable[str]) -> Iterator[Line]:
    """Each rank, and each field of JSON, is followed by itself: their tracebacks may be interleaved."""
    writers: dict[str, _Writer] = defaultdict(_Writer)
    kind = ""  # of an exception, where JSON keeps that apart from its message
    for number, line in enumerate(lines, 1):
        for field, text in _strings(line) if _JSON.match(line) else (("", line),):
            if field and _KIND.fullmatch(text):
                kind = f"{text}: "
                continue
            if field.endswith(("message", "msg", "value")):
                text, kind = kind + text, ""
            text = text if text.isascii() else text.translate(_PASTED)
            for part in (_ESCAPE.sub("", text) if "\x1b" in text else text).splitlines():
                rank = _RANK.match(part)
                writer = writers[field + rank[0] if rank else field]
                if not writer.quotes(part[rank.end() :] if rank else part):
                    yield number, part
        if len(writers) > 100_000:
            writers.clear()
    if kind:
        yield number, kind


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
        self._in_pytest_failure = False

    def quotes(self, line: str) -> bool:
        if self._column >= 0 and line[self._column : self._column + 2].isspace():
            return True
        self._column = frame.start() if 'File "' in line and (frame := _FRAME.search(line)) else -1
        if line.startswith(("_", "---", "===")) and not line.startswith("_ _ "):
            self._in_pytest_failure = bool(_SECTION.match(line[:400]))
        if self._in_pytest_failure and _QUOTED_BY_PYTEST.match(line):
            return True
        return ("(" in line or "except " in line) and bool(_CODE.search(line, 0, 200))
