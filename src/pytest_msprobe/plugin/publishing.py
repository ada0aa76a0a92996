"""The HTML and Markdown reports of a whole run, from the JSON that each check has left."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_msprobe.plugin.results import CheckResults
from pytest_msprobe.plugin.settings import PluginSettings
from pytest_msprobe.store.location import display_path, shell_quote_path
from pytest_msprobe.store.output import free_name, starts_with

Document = dict[str, Any]
ResultsByTest = Sequence[tuple[str, CheckResults]]  # with each test's node id

# How the files that we wrote begin.
_PAGE = r"(?s)\s*<!doctype html>.*Content-Security-Policy[^\n]*\n<title>pytest-msprobe: "
_MARKDOWN = r"# pytest-msprobe: .*\n\n\| Check \| Result \|"


def page_file(settings: PluginSettings, name: str) -> Path:
    """Return the path for the HTML report, which never overwrites a file that is not ours."""
    return free_name(settings.out_dir / f"{name}.html", lambda file: starts_with(file, _PAGE))


def write_reports(
    settings: PluginSettings, name: str, tests: ResultsByTest, failures: Mapping[str, str]
) -> str:
    """Write both reports, and return a line for the summary."""
    from pytest_msprobe.report import markdown, page  # Jinja is slow to import

    html = page_file(settings, name)
    text = free_name(settings.out_dir / f"{name}.md", lambda file: starts_with(file, _MARKDOWN))
    try:
        documents = list(_report_documents(settings, tests, failures))
        settings.out_dir.mkdir(parents=True, exist_ok=True)
        html.write_text(page.render(documents), "utf-8", "backslashreplace")
        text.write_text(markdown.render(documents), "utf-8", "backslashreplace")
    except (OSError, ValueError) as error:
        return f"cannot write {html.name} ({getattr(error, 'strerror', None) or error})"
    return f"report: {display_path(html, settings.root)}, and {text.name} for a bug report"


def _report_documents(
    settings: PluginSettings, tests: ResultsByTest, failures: Mapping[str, str]
) -> Iterator[Document]:
    """Yield a document for each check, and one for each test that failed although its checks passed."""
    for test, results in tests:
        for passed, compared, files in results["checks"]:
            found = {"passed": passed, "compared": compared} | _report_of_rank_at_fault(
                settings.out_dir / "reports", files
            )
            yield found | {"test": test, "command": _rerun_command(settings, test)}
        if test in failures and all(passed for passed, *_ in results["checks"]):
            problem = failures[test] or "The test failed outside its checks."
            yield {"test": test, "passed": False, "compared": 0, "problem": problem}


def _report_of_rank_at_fault(folder: Path, files: str) -> Document:
    """Read the JSON reports that the ranks wrote for one check, and return that of the rank at fault."""
    first: Document = {}
    for name in files.split():
        document: Document = json.loads((folder / name).read_bytes())
        culprit = document["culprit"]
        if not culprit or culprit["rank"] in (document["rank"], None):
            return document
        first = first or document
    return first


def _rerun_command(settings: PluginSettings, test: str) -> str:
    """Return the command that runs this test again from the rootdir."""
    words = ["pytest", shell_quote_path(test)]
    if settings.golden_dir:
        words += ["--msprobe-dir", shell_quote_path(display_path(settings.golden_dir, settings.root))]
    if settings.named_devices:
        words.append(f"--msprobe-device={','.join(settings.named_devices)}")
    return " ".join(words)
