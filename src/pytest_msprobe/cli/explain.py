"""Look up the failures in a log: their likely stage, cause and remedy."""

from __future__ import annotations

import argparse
import io
import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import cast

from pytest_msprobe.cli import common
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.report.terminal import escape_control_chars
from pytest_msprobe.store.location import display_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", metavar="LOG", help="a log as text, JSON or JSON lines; - reads standard input"
    )
    parser.add_argument("--json", action="store_true", help="print the explanation as JSON")
    parser.epilog = "Exit status: 0 no failure found, 1 a known one, 2 only unknown errors or no log."


def run(args: argparse.Namespace) -> int:
    """Explain the log, and return 1 for a known failure, 2 for only unknown errors, and 0 for neither."""
    from pytest_msprobe.tools.explain import log, wording
    from pytest_msprobe.tools.explain.known_failures import explain

    piped = args.log == "-"
    path = common.parse_absolute_path(args.log or ".")
    shown = "standard input" if piped else display_path(path, Path.cwd())
    if piped and (sys.stdin is None or sys.stdin.isatty()):
        raise MsprobeError("Nothing is piped to standard input. Pipe a log into it, or name a file.")
    try:
        with nullcontext(sys.stdin.buffer) if piped else path.open("rb") as stream:
            explanation = explain(log.read(cast(io.BufferedReader, stream), shown))
    except OSError as error:
        raise MsprobeError(
            f"Cannot read {shown}: {error.strerror}. Name a log file, or - for a pipe."
        ) from None
    common.print_result(
        json.dumps(explanation.to_dict())
        if args.json
        else wording.render(explanation, escape_control_chars(shown))
    )
    if explanation.matches:
        return 1
    return 2 if explanation.unknown else 0
