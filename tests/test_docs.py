"""The examples in the docs run, and the reference matches the code."""

import re
from dataclasses import fields

import pytest

import pytest_msprobe
from pytest_msprobe.plugin.settings import Project, read_project
from pytest_msprobe.report.table import COLUMNS
from pytest_msprobe.trace.options import Options
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        )
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_python_example(project, code):
    project.pytester.makepyfile(test_example=code)
    project.record()
    result = project.run()
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] >= code.count("def test_")
    assert "warning" not in result.stdout.str()


@pytest.mark.parametrize("code", examples("toml"))
def test_toml_example(tmp_path, code):
    (tmp_path / "pyproject.toml").write_text(code)
    assert read_project(tmp_path / "pyproject.toml") != Project()


def test_reference_names_everything(project):
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    flags = re.findall(r"--msprobe[\w-]+", project.run("--help").stdout.str())
    assert flags
    for name in (*flags, *pytest_msprobe.__all__, *COLUMNS, *(field.name for field in fields(Options))):
        assert re.search(rf"`{name}[`=]", reference), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text("utf-8")):
        text = (page.parent / target if target else page).read_text("utf-8")
        assert not anchor or anchor in [
            re.sub("[',]", "", title.lower().replace(" ", "-"))
            for title in re.findall(r"^#+ (.*)", text, re.M)
        ]
