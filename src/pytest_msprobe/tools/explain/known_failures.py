"""What the table of known failures, known_failures.toml, says of a log or an exception."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from itertools import islice
from typing import Any, Literal

import msgspec

from pytest_msprobe.tools.explain.excerpt import excerpt
from pytest_msprobe.tools.explain.log import Line, messages

_ROLES = ("cause", "wrapper", "slowdown")
_NEAR = 60  # lines between a wrapper and what it wraps
_QUOTED = 3  # unknown errors
_NO_METRIC = r"(?! *\d+(?:\.\d+|e-\d+)(?![.\w]*\.\d))"  # as in "Mean Squared Error: 0.9"
_EXCEPTION = re.compile(
    rf"(?<![\w.])[\w.]+(?:Error|Exception|\.exc\.\w+)(?:: {_NO_METRIC}|$)|\bE[A-Z\d]\d{{4}}: "
)
_COMPLAINT = re.compile(
    rf"\b(?:Error|Exception)(?:: {_NO_METRIC}|$)|\bFATAL\b|^FAILED \S+::|^Killed$"
    rf"|(?<![\w=])(?:ERROR|CRITICAL)(?::{_NO_METRIC}|[\]|]| +[-|\[]| \d\d-| {{2,}}\S)"
)
_SIGNS = ("Error", "Exception", ".exc.", "ERROR", "CRITICAL", "FATAL", "FAILED", "Killed", ": [PID", "999: ")
_PACKAGES = {
    "python": "python",
    "torch": "torch",
    "torch_npu": "torch[_-]npu",
    "torchair": "torchair",
    "cann": "cann",
    "mindspore": "mindspore",
    "transformers": "transformers",
    "triton": "triton",
}
# "torch==2.6.0", "PyTorch version: 2.6.0" or a row of a table; not "deprecated in torch 2.4".
_VERSION = (
    r"(?:[ _.]{1,3}version_{0,2}`?[ :=]{1,9}| {0,40}[:=|]=? {0,9}|-| {2,60}| (?=\d+\.\d+\.\w))"
    r"v?(\d{1,3}\.\d[\w.+]{0,30})"
)
_PROSE = re.compile(r"(?:\b(?:in|since|to|than|before|after|requires?|of) (?:py)?|(?<!py)(?<=[\w-]))\Z")
_FOLDERS = {"python": r"/python(3\.\d+)/", "cann": r"ascend-toolkit/(\d[\w.]{1,30})/"}


class Known(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The head of the table's file says what the fields mean."""

    id: str
    title: str
    stage: Literal["eager", "dynamo", "aot", "convert", "backend", "any"]
    cause: str
    remedy: str
    basis: Literal["provoked", "source", "reports"]
    exact: tuple[str, ...]
    guess: tuple[str, ...] = ()
    role: Literal["cause", "wrapper", "slowdown"] = "cause"


@cache
def table() -> list[Known]:
    text = resources.files("pytest_msprobe.tools.explain").joinpath("known_failures.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, list[Known]])["failure"]


@dataclass
class Match:
    known: Known
    exact: bool
    line: int
    evidence: str
    count: int = 1


@dataclass
class Explanation:
    found: dict[str, Match] = field(default_factory=dict)
    unknown: dict[str, int] = field(
        default_factory=dict
    )  # the first errors that match nothing, and their lines
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def matches(self) -> list[Match]:
        """The likeliest root cause first."""
        return sorted(self.found.values(), key=lambda m: (_ROLES.index(m.known.role), not m.exact, m.line))

    @property
    def has_cause(self) -> bool:
        return any(match.known.role == "cause" for match in self.found.values())

    def stage(self, match: Match) -> str:
        """What can happen anywhere happened in the stage whose exception wraps it."""
        near = [m for m in self.matches if m.known.role == "wrapper" and abs(m.line - match.line) <= _NEAR]
        stages = [m.known.stage for m in (match, *near) if m.known.stage != "any"]
        return stages[0] if stages else "eager"

    def to_dict(self) -> dict[str, Any]:
        keys = ("id", "title", "role", "cause", "remedy", "basis")
        matches = [
            {key: getattr(match.known, key) for key in keys}
            | {"stage": self.stage(match), "match": "exact" if match.exact else "guess"}
            | {"line": match.line, "count": match.count, "evidence": match.evidence}
            for match in self.matches
        ]
        unknown = [{"line": line, "evidence": text} for text, line in self.unknown.items()]
        return {"matches": matches, "unknown": unknown, "versions": self.versions}


Phrase = tuple[Known, bool, list[str]]


def explain(lines: Iterable[Line]) -> Explanation:
    """Few phrases occur in any stretch of a log, so each stretch is first searched as a whole."""
    phrases = [(known, True, phrase.split("…")) for known in table() for phrase in known.exact]
    phrases += [(known, False, phrase.split("…")) for known in table() for phrase in known.guess]
    result = Explanation()
    rest = iter(lines)
    exceptions = _Quotes()
    complaints = _Quotes()
    while stretch := list(islice(rest, 2000)):
        text = "\n".join(line for _, line, _ in stretch)
        _note_versions(text.lower(), result.versions)
        present = [phrase for phrase in phrases if all(part in text for part in phrase[2])]
        signs = [sign for sign in _SIGNS if sign in text]
        for number, line, raised in stretch:
            if (present and _note_matches(number, line, present, result.found)) or exceptions.full:
                continue
            if not raised and not (signs and any(sign in line for sign in signs)):
                continue
            if (error := _EXCEPTION.search(line)) or raised:
                exceptions.add(number, line, error.start() if error else 0)
            elif not complaints.full and (error := _COMPLAINT.search(line)):
                complaints.add(number, line, error.start())
    result.unknown = dict(islice((exceptions.lines | complaints.lines).items(), _QUOTED))
    return result


class _Quotes:
    """The first few distinct lines of one sort."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self.full = False
        self._seen = set[int]()

    def add(self, number: int, line: str, position: int) -> None:
        if hash(line) not in self._seen:
            self._seen.add(hash(line))
            self.lines.setdefault(excerpt(line, position), number)
            self.full = len(self.lines) >= _QUOTED


def _note_matches(number: int, line: str, phrases: list[Phrase], found: dict[str, Match]) -> bool:
    """A line has at most one entry of each role: the first in the table."""
    roles = set()
    for known, exact, parts in phrases:
        if known.role not in roles and (position := _find(parts, line)) >= 0:
            roles.add(known.role)
            earlier = found.get(known.id)
            count = earlier.count + 1 if earlier else 1
            if earlier is None or exact > earlier.exact:
                found[known.id] = Match(known, exact, number, excerpt(line, position))
            found[known.id].count = count
    return bool(roles)


def _find(parts: list[str], line: str) -> int:
    start = end = line.find(parts[0])
    for part in parts:
        if end < 0 or (end := line.find(part, end)) < 0:
            return -1
        end += len(part)
    return start


def _note_versions(text: str, versions: dict[str, str]) -> None:
    for name, spelled in _PACKAGES.items():
        stated = re.finditer(spelled + _VERSION, text)
        plain = (m for m in stated if not _PROSE.search(text, max(0, m.start() - 16), m.start()))
        found = next(plain, None) or (name in _FOLDERS and re.search(_FOLDERS[name], text))
        if found and (version := found[1].rstrip(".")).startswith(versions.get(name, "")):
            versions[name] = version.replace("rc", "RC") if name == "cann" else version


def advice_for(error: BaseException) -> list[str]:
    """A few lines for a failure's message, none of which quotes the exception."""
    result = explain(messages(line for link in _chain(error) for line in _text(link).splitlines()))
    if not result.has_cause:
        return ["The table of known failures has no cause for this error."]
    match = result.matches[0]
    label = "Known failure" if match.exact else "A guess"
    return [f"{label}: {match.known.title}. {match.known.cause}", f"Remedy: {match.known.remedy}"]


def _chain(error: BaseException) -> Iterator[BaseException]:
    """From the root cause outwards."""
    chain: list[BaseException] = []
    link: object = error
    while isinstance(link, BaseException) and not any(link is other for other in chain):
        chain.append(link)
        context = None if link.__suppress_context__ else link.__context__
        link = getattr(link, "inner_exception", None) or link.__cause__ or context
    return reversed(chain)


def _text(error: BaseException) -> str:
    name = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
    try:
        return f"{name}: {error}"
    except Exception:
        return name
