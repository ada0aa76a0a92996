"""Read the messages in a log of plain text or JSON, leaving out the source code that tracebacks quote."""

from __future__ import annotations

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from pytest_msprobe.errors import MsprobeError

Line = tuple[int, str, bool]  # its number, its text, and whether it ends a traceback

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")
_JSON = re.compile(r'\s*(?:\[\s*)?(?:\{\s*)?"')
_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)(\s*:)?')
_EXCEPTION_CLASS = re.compile(r"[\w.]+(?:Error|Exception)")
_LEVELS = ("ERROR", "CRITICAL", "FATAL")
_BETWEEN_STRINGS = re.compile(r"[\s\[\]{},:\d.E+-]+|true|false|null|NaN|Infinity|e")
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_PASTED = str.maketrans("\u2018\u2019\u201c\u201d\xa0", "''\"\" ")  # undoes typographic quotes and spaces
_RANK = re.compile(r"\[(?:rank|default)?\d+\]: ?")
_FRAME = re.compile(r'File "[^"]*", line \d')
_SECTION = re.compile(r"_{3,} .* _{3,}$|_ \S+ _$")
_PARAMETERS = re.compile(r"(\.py::[\w:]{1,200}|^_+ [\w.]{1,200})\[.{0,500}?\](?= |$)")  # in a test's id
_QUOTED_BY_PYTEST = re.compile(r"    |>|\w+ += ")
_CODE = re.compile(r"(?:^|  |│|❱)\s?(?:\d+ )?(?:raise [\w.]+\(|except [\w.(]|print\(|log\w{0,4}\.\w+\()")


def read(stream: io.BufferedReader, shown: str) -> Iterator[Line]:
    """Yield the messages of a log of any size. ``shown`` names it in an error.

    A log may mix encodings, and a crash leaves stray bytes in it. So it is read as Unicode, and other bytes
    stay as surrogates: they spoil no other text, and an excerpt decodes them.
    """
    head = stream.peek(512)[:512]
    if not head:
        raise MsprobeError(f"{shown} is empty. Errors go to stderr: save it too, with 2>&1.")
    encoding = json.detect_encoding(head)
    start = head.decode(encoding, "replace")
    if ("\0" in start and "\ufffd" in start) or len(_CONTROL.findall(start)) > 3 + len(start) / 32:
        raise MsprobeError(f"{shown} is not text. Name a log, and unpack it first if it is compressed.")
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    text = io.TextIOWrapper(stream, encoding, errors, newline="\n")
    try:
        yield from extract_message_lines(text)
    finally:
        if not stream.closed:
            text.detach()  # the caller's stream stays open


def extract_message_lines(lines: Iterable[str]) -> Iterator[Line]:
    """Yield the lines that are messages, without colours and without the parameters in tests' ids.

    Each rank, and each field of JSON, has its own tracker, because their tracebacks may be interleaved.
    """
    trackers: dict[str, _TracebackTracker] = defaultdict(_TracebackTracker)
    prefix = ""  # an exception's class or a record's level, where JSON keeps that apart from the message
    for number, line in enumerate(lines, 1):
        # The message comes last, so that the class and level in the same record can be put before it.
        entries = sorted(_json_strings(line), key=_is_message) if _is_json(line) else [("", line)]
        for field, text in entries:
            if field and _EXCEPTION_CLASS.fullmatch(text):
                prefix += f"{text}: "
                continue
            if field in ("level", "levelname", "severity") and text.upper() in _LEVELS:
                prefix = f"{text.upper()}: {prefix}"
                continue
            if prefix and _is_message((field, text)):
                text = prefix + text
                prefix = ""
            for message, raised in _unquoted_lines(text, field, trackers):
                if raised:
                    prefix = ""  # the traceback's last line names the exception itself
                yield number, message, raised
        if prefix and (len(prefix) > 400 or line.rstrip(" ,]\r\n").endswith("}")):
            yield number, prefix, False  # the record has ended without a message
            prefix = ""
        if len(trackers) > 100_000:
            trackers.clear()
    if prefix:
        yield number, prefix, False


def _unquoted_lines(
    text: str, field: str, trackers: dict[str, _TracebackTracker]
) -> Iterator[tuple[str, bool]]:
    """Yield each line of the text that is not quoted source, and whether it ends a traceback."""
    if not text.isascii():
        text = text.translate(_PASTED)
    if "\x1b" in text:
        text = _ESCAPE.sub("", text)
    for line in text.splitlines():
        rank = _RANK.match(line)
        tracker = trackers[field + rank[0] if rank else field]
        if tracker.is_quoted_source(line[rank.end() :] if rank else line):
            continue
        raised = tracker.ends_traceback(line)
        if ".py::" in line or line.startswith("_"):
            line = _PARAMETERS.sub(r"\1[…]", line)
        yield line, raised


def _is_message(entry: tuple[str, str]) -> bool:
    """Whether a JSON field, given as its name and its text, is the message of a record."""
    return entry[0].endswith(("message", "msg", "value", "event"))


def _is_json(line: str) -> bool:
    """Whether a line is JSON. Plain text may start with a quote too, but has more outside its quotes."""
    return bool(_JSON.match(line)) and not _BETWEEN_STRINGS.sub("", _STRING.sub("", line))


def _json_strings(line: str) -> Iterator[tuple[str, str]]:
    """Yield each string value in a line of JSON, with the name of its field.

    The document is not parsed as a whole, so it may be cut off, or spread over many lines.
    """
    field = ""
    for found in _STRING.finditer(line):
        try:
            text = json.loads(found[1], strict=False)
        except ValueError:
            text = found[1].replace("\\n", "\n")
        if found[2]:
            field = text
        elif text[:1].isdigit() and len(text) < 40:
            yield field, f"{field}: {text}"  # it may be a version, which is found by the name before it
        else:
            yield field, text


class _TracebackTracker:
    """Follows one stream of lines, to tell the source that tracebacks quote from messages."""

    def __init__(self) -> None:
        self._frame_column = -1  # where "File" starts in the frame above, whose source is indented more
        self._in_pytest_failure = False
        self._in_traceback = False

    def ends_traceback(self, line: str) -> bool:
        """Whether a line, which is no quoted source, is the first after the frames."""
        if "Traceback (most recent call last)" in line:
            self._in_traceback = True
        elif self._in_traceback and self._frame_column < 0 and line.strip() and "[Previous line" not in line:
            self._in_traceback = False
            return True
        return False

    def is_quoted_source(self, line: str) -> bool:
        """Whether the next line is code that Python, pytest or rich quotes."""
        if self._frame_column >= 0 and line[self._frame_column : self._frame_column + 2].isspace():
            return True
        frame = _FRAME.search(line) if 'File "' in line else None
        self._frame_column = frame.start() if frame else -1
        if line.startswith(("_", "---", "===")) and not line.startswith("_ _ "):
            self._in_pytest_failure = bool(_SECTION.match(line[:400]))
        if self._in_pytest_failure and _QUOTED_BY_PYTEST.match(line):
            return True
        return ("(" in line or "except " in line) and bool(_CODE.search(line, 0, 200))
