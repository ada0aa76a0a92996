"""The examples in the docs. Each is run where the frameworks that it imports are installed."""

import re
import shutil

import pytest

from tests.support.project import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        )
    ]


def python_examples(*frameworks):
    def imported(code):
        return set(re.findall(r"^(?:import|from) (torch|mindspore)\b", code, re.M)) or {"torch"}

    tests = [example for example in examples("python") if "def test_" in example.values[0]]
    found = [example for example in tests if imported(*example.values) == set(frameworks)]
    assert found
    return found


def run_example(project, code):
    project.pytester.makepyfile(test_example=code)
    if "dump=" in code:
        shutil.copytree(ROOT / "fixtures/dumps/26.2.0", project.path, dirs_exist_ok=True)
    project.record()
    result = project.run()
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] >= code.count("def test_")
    assert "warning" not in result.stdout.str()
