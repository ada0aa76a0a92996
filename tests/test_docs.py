"""The examples in the docs run, and the reference matches the code."""

import os
import re
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

import pytest_msprobe
from pytest_msprobe.cli import SUBCOMMANDS, main
from pytest_msprobe.config import Project, read_project
from pytest_msprobe.report.table import COLUMNS
from pytest_msprobe.trace.options import Options
from tests.support.manual import PAGES, Reader, blocks, examples, page_id, runnable_examples, session_of
from tests.support.project import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=page_id)


@pytest.fixture
def reader(project, monkeypatch, capsys):
    return Reader(project, monkeypatch, capsys)


@pytest.mark.parametrize("example", runnable_examples("torch"))
@pytest.mark.slow
def test_example(reader, example):
    reader.follow(example)


@pytest.mark.parametrize("command", ["pytest", "python test_import.py"])
def test_an_example_cannot_import_this_repository(reader, command):
    Path("test_import.py").write_text("import fixtures.small\ndef test_nothing(): pass")
    with pytest.raises(AssertionError, match="ModuleNotFoundError"):
        reader.run_command(command, [])


def test_output_that_is_not_printed_is_noticed(reader):
    reader.run_command("echo error 1.5e-03", ["error 2.0e-03"])
    with pytest.raises(AssertionError, match="is not in"):
        reader.run_command("echo error 1.5e-03", ["limit 1.5e-03"])


@each_page
def test_no_example_mentions_fixtures(page):
    for block in blocks(page):
        assert not re.search(r"\bfixtures[./ ]", block.text)


@each_page
def test_every_python_file_is_used(page):
    """A later command runs the file, or another file imports it."""
    session = session_of(page)
    for position, block in enumerate(session):
        if not block.file.endswith(".py"):
            continue
        module = block.file.removesuffix(".py")
        later = "".join(other.text for other in session[position + 1 :])
        run = re.search(rf"^\$ .* {block.file}", later, re.MULTILINE)
        collected = module.startswith("test_") and re.search(r"^\$ pytest( -\S+)*$", later, re.MULTILINE)
        imported = any(f"from {module} import" in other.text for other in session)
        assert run or collected or imported, block.file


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
    reference = "".join((ROOT / f"docs/reference/{name}.md").read_text("utf-8") for name in ("api", "cli"))
    flags = re.findall(r"--msprobe[\w-]+", project.run("--help").stdout.str())
    for module in SUBCOMMANDS:
        capsys.readouterr()
        main([module.__name__.rpartition(".")[2], "--help"])
        flags += {*re.findall(r"--[\w-]+", capsys.readouterr().out)} - {"--help"}
    assert {"--msprobe-out", "--xlsx"} <= set(flags)
    for name in (*flags, *pytest_msprobe.__all__, *COLUMNS, *(field.name for field in fields(Options))):
        assert re.search(rf"`{name}[`=(]", reference), name


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text("utf-8"))


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def links(page):
    """The file and the anchor of each relative link."""
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", without_code):
        target, _, anchor = link.partition("#")
        if target:
            yield (page.parent / target).resolve(), anchor
        else:
            yield page, anchor


@each_page
def test_links_lead_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.is_file() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    linked = {target for target, _ in links(readme)}
    assert [page_id(page) for page in others if page.resolve() not in linked] == []


def test_the_architecture_names_what_exists():
    page = (ROOT / "docs/internals/architecture.md").read_text("utf-8")
    places = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)(?::([\w.]+))?`", page)
    assert len(places) > 50
    for path, names in places:
        file = ROOT / path if path.startswith("src/") else ROOT / "src/pytest_msprobe" / path
        assert file.exists()
        for name in filter(None, names.split(".")):
            assert re.search(rf"(class|def) {name}\b", file.read_text("utf-8")), f"{path}:{name}"
