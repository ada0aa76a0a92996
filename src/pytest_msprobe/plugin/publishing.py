"""The HTML and Markdown reports of a whole run, from the JSON that each check has left."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_msprobe.plugin.settings import Settings
from pytest_msprobe.report import markdown, page
from pytest_msprobe.store.location import quoted, show

Document = dict[str, Any]
Outcomes = Sequence[tuple[str, Mapping[str, Any]]]


def publish(settings: Settings, outcomes: Outcomes, failures: Mapping[str, str]) -> str:
    """Returns a line for the summary."""
    out = settings.out_dir
    try:
        documents = list(_documents(settings, outcomes, failures))
        out.mkdir(parents=True, exist_ok=True)
        (out / "report.html").write_text(page.render(documents), "utf-8", "backslashreplace")
        (out / "report.md").write_text(markdown.render(documents), "utf-8", "backslashreplace")
    except (OSError, ValueError) as error:
        return f"cannot write report.html ({getattr(error, 'strerror', None) or error})"
    return f"report: {show(out / 'report.html', settings.root)}, and report.md for a bug report"


def _documents(settings: Settings, outcomes: Outcomes, failures: Mapping[str, str]) -> Iterator[Document]:
    for test, outcome in outcomes:
        for passed, compared, files in outcome["checks"]:
            found = {"passed": passed, "compared": compared} | _leading(settings.out_dir / "reports", files)
            yield found | {"test": test, "command": _command(settings, test)}
        if test in failures and all(passed for passed, *_ in outcome["checks"]):
            problem = failures[test] or "The test failed outside its checks."
            yield {"test": test, "passed": False, "compared": 0, "problem": problem}


def _leading(folder: Path, files: str) -> Document:
    """Of the reports that the ranks have written for one check, that of the rank at fault."""
    first: Document = {}
    for name in files.split():
        document: Document = json.loads((folder / name).read_bytes())
        if (document["culprit"] or document)["rank"] in (document["rank"], None):
            return document
        first = first or document
    return first


def _command(settings: Settings, test: str) -> str:
    """From the rootdir."""
    words = ["pytest", quoted(test)]
    if settings.golden_dir:
        words += ["--msprobe-dir", quoted(show(settings.golden_dir, settings.root))]
    if settings.named_devices:
        words.append(f"--msprobe-device={','.join(settings.named_devices)}")
    return " ".join(words)
