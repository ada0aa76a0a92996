"""Look up the failures in a log: their likely stage, cause and remedy."""

from __future__ import annotations

import argparse
import json
import sys
import textwrap
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from pytest_msprobe.cli import common
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.report.terminal import printable
from pytest_msprobe.store.location import show

_ROLES = {
    "cause": "",
    "wrapper": "; a consequence, not the cause",
    "slowdown": "; it costs time, and stops nothing",
}
_BASES = {
    "provoked": "",
    "source": "TorchAir's source and manual; we have not seen it on hardware",
    "reports": "other people's reports; we have not seen it on hardware",
}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", metavar="LOG", help="a log as text, JSON or JSON lines; - reads standard input"
    )
    parser.add_argument("--json", action="store_true", help="print the explanation as JSON")
    parser.epilog = "Exit status: 0 no failure found, 1 a known one, 2 only unknown errors or no log."


def run(given: argparse.Namespace) -> int:
    from pytest_msprobe.tools.explain import log
    from pytest_msprobe.tools.explain.known_failures import explain

    piped = given.log == "-"
    path = common.path(given.log or ".")
    shown = "standard input" if piped else show(path, Path.cwd())
    if piped and (sys.stdin is None or sys.stdin.isatty()):
        raise MsprobeError("Nothing is piped to standard input. Pipe a log into it, or name a file.")
    try:
        with nullcontext(sys.stdin.buffer) if piped else path.open("rb") as stream:
            found = explain(log.read(stream, shown))
    except OSError as error:
        raise MsprobeError(
            f"Cannot read {shown}: {error.strerror}. Name a log file, or - for a pipe."
        ) from None
    document = found.to_dict()
    common.say(json.dumps(document) if given.json else _render(document, printable(shown), found.has_cause))
    return 1 if found.found else 2 if found.unknown else 0


def _render(document: dict[str, Any], shown: str, has_cause: bool) -> str:
    matches = document["matches"]
    unknown = document["unknown"]
    blocks = [_entry(match, brief=has_cause and match["role"] == "wrapper") for match in matches]
    if unknown:
        title = (
            "Other errors, which the table does not know"
            if has_cause
            else "The table does not know these errors"
        )
        block = "\n".join([f"{title}:", *(_row(f"line {e['line']}", e["evidence"]) for e in unknown)])
        blocks.insert(len(blocks) if has_cause else 0, block)
    if not matches:
        blocks.insert(
            0, f"No known failure in {shown}{'' if unknown else ', and no line that looks like an error'}."
        )
    elif not has_cause and any(match["role"] == "wrapper" for match in matches):
        blocks.insert(0, f"The root cause in {shown} is not a known one.")
    versions = ", ".join(f"{name} {version}" for name, version in document["versions"].items())
    return "\n\n".join([*blocks, _row("versions", versions or "none in the log")])


def _entry(match: dict[str, Any], *, brief: bool) -> str:
    more = f" (and {match['count'] - 1} more)" * (match["count"] > 1)
    how = "exact match" if match["match"] == "exact" else "a guess"
    rows = [
        ("stage", f"probably {match['stage']}" * (match["role"] != "wrapper")),
        ("cause", match["cause"]),
        ("remedy", match["remedy"]),
        ("known from", _BASES[match["basis"]]),
    ]
    lines = [f"{match['title']} ({how}{_ROLES[match['role']]})"]
    lines.append(_row(f"line {match['line']}", match["evidence"] + more))
    for label, text in () if brief else rows:
        parts = textwrap.wrap(text, 96, break_on_hyphens=False)
        lines += [_row(label * (not n), part) for n, part in enumerate(parts)]
    return "\n".join(lines)


def _row(label: str, text: str) -> str:
    return f"{label:<12} {text}"
