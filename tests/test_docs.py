"""The examples in the docs run, and the reference matches the code."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

import pytest_msprobe
from pytest_msprobe.cli import main
from pytest_msprobe.config import Project, read_project
from pytest_msprobe.report.table import COLUMNS
from pytest_msprobe.trace.options import Options
from tests.support.manual import PAGES, examples, python_examples, run_example
from tests.support.project import ROOT


@pytest.mark.parametrize("code", python_examples("torch"))
def test_python_example(project, code):
    run_example(project, code)


@pytest.mark.parametrize("code", [code for code in examples("python") if "def test_" not in code.values[0]])
def test_script_example(cli, code):
    [config] = examples("json")
    Path("config.json").write_text(*config.values)
    Path("script.py").write_text(code)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    [run] = (folder for folder in Path().iterdir() if folder.is_dir())
    assert {row["step"] for row in cli.report("show", run, code=0)["ops"]} == {0, 1}


@pytest.mark.parametrize("session", examples("console"))
def test_console_example(cli, capsys, session):
    shutil.copytree(ROOT / "fixtures/dumps/26.2.0", ".", dirs_exist_ok=True)
    for command, *lines in (part.splitlines() for part in session.split("$ ")[1:]):
        assert main(command.split()[1:]) in (0, 1)
        assert set(lines) <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("recipe", examples("yaml"))
def test_ci_recipe(project, recipe):
    [job] = yaml.safe_load(recipe)["jobs"].values()
    *_, check, summary, upload = job["steps"]
    project.write("def test(msprobe): msprobe.wrap(MLP())(torch.ones(32) + CHANGED)").record()
    assert project.run(*check["run"].split()[1:], changed=True).ret == 1
    subprocess.run(
        summary["run"], shell=True, check=True, env=os.environ | {"GITHUB_STEP_SUMMARY": "summary"}
    )
    assert "1 failed" in (project.path / "summary").read_text()
    assert (project.path / upload["with"]["path"] / "report.html").exists()


@pytest.mark.parametrize("code", examples("toml"))
def test_toml_example(tmp_path, code):
    (tmp_path / "pyproject.toml").write_text(code)
    assert read_project(tmp_path / "pyproject.toml") != Project()


def test_reference_names_everything(project, capsys):
    reference = (ROOT / "docs/reference/api.md").read_text("utf-8")
    flags = re.findall(r"--msprobe[\w-]+", project.run("--help").stdout.str())
    for command in (
        "compare",
        "show",
        "overflow",
        "repro",
        "export",
        "env",
        "checkpoints",
        "bisect",
        "explain",
    ):
        capsys.readouterr()
        main([command, "--help"])
        flags += {*re.findall(r"--[\w-]+", capsys.readouterr().out)} - {"--help"}
    assert {"--msprobe-out", "--xlsx"} <= set(flags)
    for name in (*flags, *pytest_msprobe.__all__, *COLUMNS, *(field.name for field in fields(Options))):
        assert re.search(rf"`{name}[`=(]", reference), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        text = (page.parent / target if target else page).read_text("utf-8", "replace")
        assert not anchor or anchor in [
            re.sub("[',`]", "", title.lower().replace(" ", "-"))
            for title in re.findall(r"^#+ (.*)", text, re.M)
        ]
