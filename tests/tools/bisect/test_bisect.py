"""`pytest-msprobe bisect` on real repositories. Only one test pays for torch in every commit."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

from fixtures.small import scaled
from pytest_msprobe.repro.write import try_repro
from tests.tools.env.test_env import run_session

BISECT_SESSION = """\
$ pytest-msprobe bisect v1 HEAD -- tests/test_model.py
The first bad commit is ... Use the faster GELU
gelu (forward) computes another result from the same inputs
source       src/net/__init__.py:4
repro        pytest .../repros/test_act...
test         tests/test_model.py::test_act
report       .../report.html
commits      1 good, 1 bad
"""
PLAIN = "import net\n\ndef test_value():\n    assert net.VALUE == 1\n"
NET = "import torch.nn.functional as F\n\ndef act(x):\n    return F.gelu(x)\n"
NUMERICAL = """\
import net, torch

def test_act(msprobe):
    x = torch.randn(8, 8)
    with msprobe.golden({}):
        net.act(x)

def test_new(msprobe):
    test_act(msprobe)
"""
FAULT = "from fixtures.small import scaled, torch\n(f := scaled(torch.ops.aten.gelu.default)).__enter__()\n"
GOOD, BAD, BROKEN = "VALUE = 1\n", "VALUE = 2\n", "import nothing_of_the_kind\n"


class Repository:
    def __init__(self, path):
        self.path = path
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
        return subprocess.check_output(command, cwd=self.path, text=True).strip()

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text)

    def commit(self, subject, files=()):
        self.write(dict(files))
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def history(self, *sources, module="net.py", test=PLAIN):
        """The test is newer than every commit."""
        commits = [self.commit(f"Change {n}", {module: source}) for n, source in enumerate(sources)]
        self.write({"tests/test_net.py": test})
        return commits

    def state(self):
        """Every file and folder, those of git too."""
        return {path: path.is_file() and path.read_bytes() for path in self.path.rglob("*")}


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def repo(cli, tmp_path, temporary, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_msprobe.plugin")
    return Repository(tmp_path)


@pytest.fixture
def bisect(cli, repo, temporary):
    """Whatever the result, the repository is as it was, and no worktree is left."""

    def run(good, bad, *test, code=1):
        before = repo.state()
        done = cli("bisect", good, bad, "--json", "--", *(test or ["tests"]), code=code)
        assert repo.state() == before
        assert len(list(temporary.iterdir())) == bool(done.out)
        return json.loads(done.out) if done.out else done.err

    return run


def test_the_example_holds_golden_and_tolerances_fixed(cli, repo, project, temporary, monkeypatch):
    monkeypatch.chdir(repo.path)
    monkeypatch.syspath_prepend(repo.path / "src")  # as an editable install does
    files = {
        "src/net/__init__.py": NET,
        "tests/test_model.py": NUMERICAL.format(""),
        "pyproject.toml": "[tool.pytest-msprobe]\nshrink_seconds = 0\n",
    }
    repo.write(files)
    project.record("tests/test_model.py::test_act")
    [golden] = repo.path.rglob("*.msprobe")
    recorded = golden.read_bytes()
    repo.git("tag", "v1", repo.commit("Start"))
    golden.write_text("recorded again")
    loosened = {
        "src/net/__init__.py": NET + FAULT,
        "tests/test_model.py": NUMERICAL.format("tolerance={'rel_l2': 1}"),
        "pyproject.toml": "[[tool.pytest-msprobe.tolerance]]\nrel_l2 = 1\n",
    }
    repo.commit("Use the faster GELU", loosened)
    repo.write({name: files[name] for name in ("tests/test_model.py", "pyproject.toml")})
    golden.write_bytes(recorded)
    before = repo.state()
    assert "note: 1 golden was recorded at GOOD" in run_session(BISECT_SESSION, cli)  # that of test_new
    assert repo.state() == before
    [report] = temporary.glob("*/*/report.html")
    assert "gelu" in report.read_text()
    [repro] = report.parent.glob("repros/test_act*/*.py")
    assert not try_repro(repro)
    with scaled(torch.ops.aten.gelu.default):
        assert try_repro(repro)


def test_work_in_progress_is_left_alone(repo, bisect, monkeypatch):
    good, _, bad = repo.history(GOOD, BROKEN, BAD, module="project/src/net.py")
    repo.commit("Configure", {"project/pyproject.toml": "", "notes": "1"})
    repo.write({"notes": "stashed"})
    repo.git("stash", "--quiet")
    repo.git("bisect", "start", "--no-checkout", bad, good)
    repo.write({"notes": "staged", "project/checks/value.py": PLAIN, "project/ci.ini": "[pytest]"})
    repo.git("add", "notes")
    repo.write({"notes": "edited", "project/src/net.py": GOOD})
    for hook in ("post-checkout", "reference-transaction"):
        repo.write({f".git/hooks/{hook}": f"#!/bin/sh\ntouch {repo.path}/hooked\n"})
        (repo.path / ".git/hooks" / hook).chmod(0o755)
    monkeypatch.chdir("project/checks")
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.path / ".git/index"))  # as within a hook
    places = ["-c", "../ci.ini", f"--rootdir={Path.cwd().parent}"]
    found = bisect(good, bad, "python", "-m", "pytest", f"{Path.cwd()}/value.py::test_value", *places, code=2)
    assert found["commit"] is None
    skipped, last = found["suspects"]
    assert (last["hash"], skipped["verdict"]) == (bad, "skipped")
    assert "nothing_of_the_kind" in skipped["reason"]


def test_a_merge_of_two_good_branches(cli, repo):
    good = repo.commit(
        "Start", {"net.py": "import a, b\nVALUE = 1 + a.N * b.N", "a.py": "N=0", "b.py": "N=0"}
    )
    repo.git("update-ref", "refs/tags/-good", good)
    repo.commit("One side", {"a.py": "N=1", "test_net.py": ""})
    repo.git("checkout", "--quiet", "-b", "side", good)
    repo.commit("The other", {"b.py": "N=1"})
    repo.git("merge", "--quiet", "main", "--message", "Join them")
    repo.write({"test_net.py": f"import a, b\ndef test_fails_on_each_side(): assert a.N == b.N\n{PLAIN}"})
    out = cli("bisect", "--", "-good", "HEAD", "test_net.py", "-x", "--msprobe-out=out", code=1).out
    assert "Join them\nIt is a merge" in out
    assert "note: every commit ran your test_net.py" in out
    [log] = Path("out").rglob("pytest.log")
    assert str(log) in out


def test_a_fault_in_the_test_file_itself(repo, bisect):
    test = "def test_value():\n    assert {} == 1\n"
    good, bad = (repo.commit("Change", {"tests/test_net.py": test.format(n)}) for n in (1, 2))
    found = bisect(good, bad)
    assert found["commit"]["hash"] == bad
    assert "its own test files" in found["notes"][0]


@pytest.mark.parametrize(
    ("sources", "saying"),
    [
        ((BAD, BAD), ") fails: tests/test_net.py::test_value: AssertionError"),
        ((GOOD, GOOD), ") passes"),
    ],
)
def test_the_ends_are_checked_first(repo, bisect, sources, saying):
    assert saying in bisect(*repo.history(*sources), code=2)


def test_code_from_the_working_tree_does_not_count(repo, bisect):
    test = f"import sys\nsys.path.insert(0, {str(repo.path / 'lib')!r})\n{PLAIN}"
    commits = repo.history(GOOD, BAD, module="lib/net.py", test=test)
    assert "lib/net.py was imported from outside the worktree" in bisect(*commits, code=2)


def test_misuse(cli, repo, bisect, tmp_path_factory, monkeypatch):
    good, bad = repo.history(GOOD, BAD)
    assert "same commit" in bisect(bad, "HEAD", code=2)
    assert "ancestor" in bisect(bad, good, code=2)
    assert "BAD is 'v9', which names no commit" in bisect(good, "v9", code=2)
    assert "outside the repository" in bisect(good, bad, __file__, code=2)
    assert "only pytest" in bisect(good, bad, "python", "train.py", code=2)
    cli.refuses("bisect", "--", "--all", bad, "tests", saying="names no commit")
    monkeypatch.chdir(tmp_path_factory.mktemp("plain"))
    cli.refuses("bisect", good, bad, "tests", saying="no working tree")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(repo, temporary, tmp_path_factory, number):
    os.mkfifo(pipe := tmp_path_factory.mktemp("pipe") / "pipe")
    hanging = (
        f"import time\npipe = open({str(pipe)!r}, 'w')\nprint(1, file=pipe, flush=True)\ntime.sleep(600)"
    )
    searching = number == signal.SIGINT  # or else it is still at GOOD
    commits = [GOOD, hanging, BAD] if searching else [hanging, BAD]
    good, *_, bad = repo.history(*commits)
    before = repo.state()
    with (
        os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader,
        subprocess.Popen(
            [sys.executable, "-m", "pytest_msprobe", "bisect", good, bad, "tests"],
            # A run that a shell starts in the background ignores SIGINT, and so would its child.
            preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
        ) as command,
    ):
        while not reader.read() and command.poll() is None:
            time.sleep(0.05)
        command.send_signal(number)
        assert command.wait() == 128 + number
        os.set_blocking(reader.fileno(), True)
        assert not reader.read().strip()  # it ends once the test's process is gone
    assert repo.state() == before
    assert not list(temporary.iterdir())
