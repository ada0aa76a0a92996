"""Save what the plugin does in every test, to show that a change to its code has changed none of it.

    pytest -p benchmarks.behaviour --behaviour=BEFORE -n 2      # and again, after the change, to AFTER
    diff -r BEFORE AFTER

Each test gets a text file with its reports, errors, printed text, repros and the hashes of its goldens.
"""

import hashlib
import json
import re
import zipfile
from pathlib import Path

import pytest

import pytest_msprobe
from pytest_msprobe.report.model import Report

# What differs between two runs of the same code, or with the place of a test's own file.
NOISE = [
    (r"/[\w./-]*/popen-gw\d+/[^/\s'\"]+|/[\w./-]*/pytest-\d+/[^/\s'\"]+", "TMP"),
    (re.escape(str(Path(__file__).resolve().parent.parent)), "ROOT"),
    (r"\btests/[\w/]+\.py(:\d+)?", "TEST"),
    (r"\b\d+(\.\d+)? ?(s|ms|µs|us)\b( \(\d+:\d+:\d+\))?", "TIME"),
    (r"0x[0-9a-f]{6,}", "ADDRESS"),
    (r"([-=_!])\1{2,}", r"\1"),
    (r"(?<=[._-])[0-9a-f]{8}\b", "HASH"),
]


def pytest_addoption(parser):
    parser.addoption("--behaviour", type=Path, required=True, help="the folder to save to")


def without_noise(text):
    for pattern, replacement in NOISE:
        text = re.sub(pattern, replacement, text)
    return text


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def describe_report(report):
    document = report.to_dict()
    rows = [json.dumps(row) for row in document["ops"]]
    document["ops"] = rows if len(rows) <= 300 else digest(without_noise("\n".join(rows)).encode())
    return json.dumps(document, indent=1)


def describe_golden(path):
    """The hash of each member. The manifest names lines of the test's file, which may move."""
    if not zipfile.is_zipfile(path):
        return f"{path.name}: {digest(path.read_bytes())}"
    hashes = []
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            data = archive.read(name)
            if name.endswith(".json"):
                data = without_noise(data.decode()).encode()
            hashes.append(f"{name} {digest(data)}")
    return f"{path.name}: {', '.join(hashes)}"


def describe_files(folder):
    for path in sorted(folder.rglob("*")):
        if path.suffix == ".msprobe" and path.is_file():
            yield describe(describe_golden, path)
        elif path.suffix == ".py" and "repros" in path.parts:
            yield describe(Path.read_text, path)


def describe(how, item):
    """Some tests damage their files on purpose."""
    try:
        return how(item)
    except Exception as error:
        return f"unreadable: {type(error).__name__}"


def listen(patch, reports, errors):
    """Collect each report whose outcome is read, and the message of each error."""
    passed = Report.passed.fget

    def noting_passed(report):
        reports[id(report)] = report
        return passed(report)

    patch.setattr(Report, "passed", property(noting_passed))
    for kind in (pytest_msprobe.MsprobeError, pytest_msprobe.NumericalMismatch):

        def noting_init(error, *args, init=kind.__init__):
            errors.append(str(args[0]) if args else "")
            init(error, *args)

        patch.setattr(kind, "__init__", noting_init)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item):
    reports, errors = {}, []
    try:
        with pytest.MonkeyPatch.context() as patch:
            listen(patch, reports, errors)
            return (yield)
    finally:
        parts = {describe(describe_report, report) for report in reports.values()} | set(errors)
        folders = [item.funcargs.get("tmp_path"), getattr(item.funcargs.get("pytester"), "path", None)]
        for folder in filter(None, folders):
            parts.update(describe_files(folder))
        parts.update(text for when, _, text in item._report_sections if when == "call")
        framework = item.path.parent.name if item.path.parent.name in ("mindspore", "porting") else "torch"
        test = item.nodeid.partition("::")[2]
        name = re.sub(r"\W+", "_", f"{framework}-{item.path.stem}-{test}")[:150] + digest(test.encode())[:6]
        out = item.config.rootpath / item.config.getoption("--behaviour")
        out.mkdir(parents=True, exist_ok=True)
        text = "\n\n".join(sorted({without_noise(part) for part in parts}))
        (out / f"{name}.txt").write_text(text + "\n", errors="replace")
