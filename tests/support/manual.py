"""Find the examples in the docs, and run them in an empty folder as a reader would.

A fenced block is one of three things:

- A file, if the line before it ends in a name and a colon, as in "Save this as `model.py`:". A `diff`
  block changes that file.
- A `console` block. Its commands are run, and must print the lines that follow them. The files and
  commands of one page make up its session, and share a folder.
- An example that stands alone. One in Python is a test file, which must record and then pass.
"""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_msprobe.cli import main
from tests.support.project import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

FENCED_BLOCK = re.compile(r"(?:`([\w.]+\.\w+)`:\n\n)?^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PYTEST_PREFIX = re.compile(r"^E +(pytest_msprobe\.errors\.)?")
DECIMAL = re.compile(r"-?\d+\.\d+(?:e[+-]\d+)?")


@dataclass(frozen=True)
class Block:
    """One fenced block of a page. `file` is empty unless the page gives it a name."""

    file: str
    language: str
    text: str


def page_id(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def blocks(page):
    return [Block(*groups) for groups in FENCED_BLOCK.findall(page.read_text("utf-8"))]


def examples(language):
    """The text of every standalone block in that language, as pytest parameters."""
    return [
        pytest.param(block.text, id=f"{page_id(page)}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page))
        if block.language == language and not block.file
    ]


def frameworks_of(code):
    """The frameworks that the code imports. Code that imports none runs in torch's environment."""
    return set(re.findall(r"^(?:import|from) (torch|mindspore)\b", code, re.MULTILINE)) or {"torch"}


def session_of(page):
    return [block for block in blocks(page) if block.file or block.language == "console"]


def runnable_examples(*frameworks):
    """The sessions and standalone Python examples that import just these frameworks, as lists of blocks."""
    found = {}
    for page in PAGES:
        if session := session_of(page):
            found[page_id(page)] = session
        for number, block in enumerate(blocks(page)):
            if block.language == "python" and not block.file:
                found[f"{page_id(page)}-{number}"] = [block]
    chosen = [
        pytest.param(example, id=name)
        for name, example in found.items()
        if frameworks_of("".join(block.text for block in example)) == set(frameworks)
    ]
    assert chosen
    return chosen


def commands(block):
    """Each command of a console block, with the lines that are shown after it."""
    for part in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]:
        command, *shown = part.splitlines()
        yield command, shown


def without_figures(line):
    """The line with its decimal figures made alike, and with them the widths of a table's columns."""
    return " ".join(DECIMAL.sub("0.0", line).split())


def assert_shown(shown, output):
    """Check that the shown lines were printed, in that order.

    Three dots stand for any text. Decimal figures may differ, since they depend on the machine's kernels.
    """
    printed = (without_figures(PYTEST_PREFIX.sub("", line)) for line in output.splitlines())
    for line in shown:
        pattern = ".*".join(map(re.escape, without_figures(line).split("...")))
        assert any(re.fullmatch(pattern, candidate) for candidate in printed), f"{line!r} is not in\n{output}"


class Reader:
    """Follows a page in an empty folder, from which nothing of this repository can be imported."""

    def __init__(self, project, monkeypatch, capsys):
        self._project = project
        self._capsys = capsys
        for file in project.path.iterdir():
            if file.is_file():
                file.unlink()

        def outside_checkout(folders):
            return [folder for folder in folders if folder and Path(folder).resolve() != ROOT.resolve()]

        python_path = outside_checkout(os.environ["PYTHONPATH"].split(os.pathsep))
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(python_path))
        monkeypatch.setattr(sys, "path", outside_checkout(sys.path))
        for name in list(sys.modules):
            if name.partition(".")[0] == "fixtures":
                monkeypatch.setitem(sys.modules, name, None)  # importing it now raises
        monkeypatch.setitem(sys.modules, "fixtures", None)

        # A page may change a file within the second in which its bytecode was cached.
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        for role in ("AUTHOR", "COMMITTER"):
            monkeypatch.setenv(f"GIT_{role}_NAME", "Reader")
            monkeypatch.setenv(f"GIT_{role}_EMAIL", "reader@example.com")

    def follow(self, example):
        for block in example:
            if block.language == "console":
                for command, shown in commands(block):
                    self.run_command(command, shown)
            elif block.language == "diff":
                self._apply_diff(Path(block.file), block.text.splitlines(keepends=True))
            elif block.file:
                Path(block.file).write_text(block.text, "utf-8")
            else:
                self._record_and_pass(block.text)

    def _record_and_pass(self, code):
        Path("test_example.py").write_text(code, "utf-8")
        self._project.record()
        result = self._project.run()
        assert result.ret == 0
        assert result.parseoutcomes()["passed"] >= code.count("def test_") > 0
        assert "warning" not in result.stdout.str()

    def run_command(self, command, shown):
        """A command may fail only where the page shows its output."""
        program, *arguments = shlex.split(command)
        if program == "pytest":  # in this process, to import the framework only once
            result = self._project.run(*arguments)
            output = result.stdout.str()
            shows_failure = any(re.search(r"Mismatch:|Error:|[1-9]\d* failed", line) for line in shown)
            assert result.ret == int(shows_failure), output
            assert shows_failure or "warning" not in output
        elif program == "pytest-msprobe":
            self._capsys.readouterr()
            status = main(arguments)
            output = "".join(self._capsys.readouterr())
            assert status == 0 or (status == 1 and shown), output
        else:
            done = subprocess.run(command, shell=True, capture_output=True, text=True)
            assert (done.returncode, done.stderr) == (0, ""), done.stderr
            output = done.stdout
        assert_shown(shown, output)
        return output

    @staticmethod
    def _apply_diff(file, lines):
        old = "".join(line[1:] for line in lines if not line.startswith("+"))
        new = "".join(line[1:] for line in lines if not line.startswith("-"))
        text = file.read_text("utf-8")
        assert text.count(old) == 1
        file.write_text(text.replace(old, new), "utf-8")
