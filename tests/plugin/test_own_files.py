"""The plugin deletes, replaces and hides only what it wrote."""

import shutil

import pytest
import torch

from fixtures.faults import KERNELS
from pytest_msprobe import PrecisionDebugger, record
from tests.support.project import ROOT

GOLDEN = """
    def {}(msprobe):
        with msprobe.golden():
            torch.ones(3).exp()
"""
FAULTY = """
    def test(msprobe):
        with KERNELS["tail_unwritten"](), msprobe.shadow():
            torch.randn(32).tanh()
"""


def names(project):
    return sorted(path.name.partition(".")[0] for path in project.goldens())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def subproject(project, name, test):
    (project.path / name).mkdir(exist_ok=True)
    (project.path / name / "pytest.ini").write_text("[pytest]")
    project.write(GOLDEN.format(test), f"{name}/test_model")


@pytest.mark.parametrize("folder", ["goldens", "art"])
def test_pruning_keeps_what_scripts_recorded(project, folder):
    chosen = ["--msprobe-dir=art"] if folder == "art" else []
    project.write(GOLDEN.format("test_old")).record(*chosen)
    [old] = project.goldens()
    shutil.copy(old, old.with_suffix(".backup.msprobe"))
    for path in ("runs/npu", "test_model/npu", "test_model/test_script.0123abcd"):
        with record(f"{folder}/{path}.msprobe"):
            torch.ones(3).exp()
    debugger = PrecisionDebugger(task="statistics", dump_path=f"{folder}/dump")
    debugger.start()
    torch.ones(3).exp()
    debugger.stop()
    before = set(project.goldens())
    project.write(GOLDEN.format("test_new")).record(*chosen).stdout.fnmatch_lines(["1 unused golden;*"])
    project.run("--msprobe-prune", *chosen)
    assert before - set(project.goldens()) == {old}


def test_projects_that_share_a_folder_prune_only_their_own(project):
    for name, test in [("one", "test_both"), ("two", "test_both"), ("one", "test_old"), ("two", "test_two")]:
        subproject(project, name, test)
        project.record(name, "--msprobe-dir=shared")
    assert len(set(project.goldens().values())) == 1  # the bytes do not depend on the project
    subproject(project, "one", "test_new")
    project.record("one", "--msprobe-dir=shared", "--msprobe-prune")
    assert names(project) == ["test_both", "test_new", "test_two"]


def test_pruning_keeps_the_goldens_of_a_nested_project(project):
    subproject(project, "inner", "test_inner")
    project.record("inner")
    (project.path / "inner/test_model.py").unlink()
    project.write(GOLDEN.format("test_outer")).record("--msprobe-prune")
    assert names(project) == ["test_inner", "test_outer"]


@pytest.mark.parametrize(("folder", "left"), [("one/goldens", 0), ("one/art", 0), ("shared", 5)])
def test_goldens_of_a_release_are_pruned_where_their_place_shows_the_owner(project, folder, left):
    subproject(project, "one", "test_new")
    shutil.copytree(ROOT / "fixtures/formats/4/goldens", project.path / folder)
    options = [] if folder == "one/goldens" else [f"--msprobe-dir={folder}"]
    project.record("one", "--msprobe-prune", *options)
    assert len(names(project)) == 1 + left


def test_the_output_folder_may_hold_files_of_the_user(project):
    project.write(FAULTY)
    for name in ("report.md", "report.html", ".gitignore", "reports/mine.json", "repros/test_mine.py"):
        (project.path / name).parent.mkdir(exist_ok=True)
        (project.path / name).write_text("def test_mine(): pass")
    before = contents(project.path)
    for _ in range(2):
        result = project.run("--msprobe-out=.")
        result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["*pytest msprobe-repros/*", "report: msprobe-report.html, and msprobe-report.md*"]
    )
    assert before.items() <= contents(project.path).items()
    assert not list(project.path.glob("repros/.*")) + list(project.path.glob("msprobe2-*"))


def test_files_that_the_user_adds_to_the_output_are_kept(project):
    project.write(FAULTY).run()
    [repro] = project.path.glob(".msprobe/repros/*/")
    [report] = project.path.glob(".msprobe/reports/*")
    for file in (repro / "notes.txt", report, project.path / ".msprobe/.gitignore"):
        file.write_text("mine")
    project.run().stdout.fnmatch_lines([f"*pytest .msprobe/repros/msprobe-{repro.name}"])
    assert list(contents(project.path).values()).count(b"mine") == 3


def test_a_marked_folder_hides_only_repros(project):
    project.write(FAULTY).run("--msprobe-out=.")
    [repro] = project.path.glob("repros/*.*/")
    for file in (repro.parent / "test_mine.py", repro / "test_mine_too.py"):
        file.write_text("def test(): pass")
    project.run("--ignore=test_model.py").assert_outcomes(passed=2)


@pytest.mark.parametrize("arguments", [[], ["--msprobe-out=.msprobe"]])
def test_running_a_repro_keeps_its_report(project, arguments):
    project.configure("[tool.pytest-msprobe]\nshrink_seconds = 1e-9")
    project.write(FAULTY).run(*arguments)
    [repro] = project.path.glob(".msprobe/repros/*.*/")
    before = contents(project.path / ".msprobe")
    with KERNELS["tail_unwritten"]():
        project.run(repro, *arguments).assert_outcomes(failed=2)
    assert before.items() <= contents(project.path / ".msprobe").items()
    assert "nearby" in (project.path / ".msprobe/repro-report.md").read_text()
