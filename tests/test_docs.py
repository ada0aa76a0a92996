"""The examples in the docs run, and the reference matches the code."""

import re
from dataclasses import fields

import pytest

import pytest_msprobe
from pytest_msprobe.project import Project, read_project
from pytest_msprobe.report.table import COLUMNS
from pytest_msprobe.trace.options import Options
from tests.manual import PAGES, examples, python_examples, run_example
from tests.support import ROOT


@pytest.mark.parametrize("code", python_examples("torch"))
def test_python_example(project, code):
    run_example(project, code)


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
