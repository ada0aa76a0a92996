"""Drive a small user's project through pytester: record it, change something, check it."""

import json
import os
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]

_HEADER = """\
import os
from contextlib import nullcontext

import numpy as np
import pytest
{}
CHANGED = bool(os.environ.get("CHANGED"))


def when_changed(context):
    return context if CHANGED else nullcontext()

"""
HEADER = _HEADER.format("""\
import torch
import torch.nn.functional as F
from torch import nn

from fixtures.faults import KERNELS, aten, plant
from fixtures.small import MLP, same_bits, scaled
""")
MINDSPORE_HEADER = _HEADER.format("""\
import mindspore as ms
from mindspore import mint, nn, ops

from fixtures import ports
from fixtures.mindspore_faults import plant, plant_backward, rounded_otherwise
from fixtures.ports import MLP, randn, step
""")


class KeepLibraries:
    """pytester forgets the modules that a run imports, and torch's cannot be imported twice."""

    def __init__(self):
        self._modules = {}

    def pytest_unconfigure(self, config):
        for name, module in list(sys.modules.items()):
            if not str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(config.rootpath)):
                self._modules[name] = module

    def keep_installed(self):
        """It also forgets those that the test itself has imported."""
        for name, module in list(sys.modules.items()):
            if "site-packages" in str(getattr(module, "__dict__", {}).get("__file__")):
                self._modules[name] = module

    def restore(self):
        for name, module in self._modules.items():
            sys.modules.setdefault(name, module)


class Project:
    def __init__(self, pytester, monkeypatch, libraries, header=HEADER):
        self._libraries, self._header = libraries, header
        self.pytester, self.path, self._monkeypatch = pytester, pytester.path, monkeypatch
        monkeypatch.setenv(
            "PYTHONPATH", os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        )
        monkeypatch.setenv("COLUMNS", "200")
        pytester.makeini("[pytest]")
        self.configure("[tool.pytest-msprobe]\nshrink_seconds = 0")

    def write(self, source, name="test_model"):
        self.pytester.makepyfile(**{name: self._header + textwrap.dedent(source)})
        return self

    def configure(self, text):
        (self.path / "pyproject.toml").write_text(textwrap.dedent(text))

    def shrinking(self):
        """It takes seconds for each failure, and so is on only where it is the subject."""
        self.configure("")
        return self

    def run(self, *arguments, changed=False, separately=False, **environment):
        with self._monkeypatch.context() as patch:
            for key, value in {"CHANGED": "1" if changed else "", **environment}.items():
                patch.setenv(key, value)
            if separately:
                return self.pytester.runpytest_subprocess(*arguments, timeout=300)
            self._libraries.restore()
            return self.pytester.runpytest_inprocess(*arguments, plugins=[self._libraries])

    def record(self, *arguments, **options):
        result = self.run("--msprobe-golden", *arguments, **options)
        assert result.ret == 0
        return result

    def check(self, *arguments, **options):
        """Runs the project's only check. Returns its report as a dict, with the printed text under "text"."""
        for stale in self.path.glob("out/reports/*"):
            stale.unlink()
        result = self.run("--msprobe-out=out", *arguments, **options)
        [file] = self.path.glob("out/reports/*.json")
        report = json.loads(file.read_text())
        assert result.ret == (0 if report["passed"] else 1)
        compared = [
            row["calls"] for row in report["ops"] if row["status"] in ("passed", "failed", "downstream")
        ]
        assert report["compared"] == sum(compared)
        return report | {"text": result.stdout.str()}

    def passes(self, source=None, **options):
        """Records, then checks."""
        if source is not None:
            self.write(source).record()
        report = self.check(**options)
        assert report["passed"]
        assert report["compared"] > 0
        return report

    def blames(self, source, **expected):
        """Records, passes unchanged, and fails with CHANGED set."""
        self.passes(source)
        report = self.check(changed=True)
        assert not report["passed"]
        assert {key: report["culprit"][key] for key in expected} == expected
        return report

    def shadow(self, body, options="", setup="", fault="nullcontext()", **run):
        """The report of a shadow check on a few lines. `x` is a batch, and `model` an MLP."""
        self.write(
            "def test(msprobe):\n"
            "    model, x = MLP(), torch.randn(64, 32, requires_grad=True)\n"
            f"{textwrap.indent(textwrap.dedent(setup), ' ' * 4)}\n"
            f"    with {fault}, msprobe.shadow(model, {options}):\n"
            f"{textwrap.indent(textwrap.dedent(body), ' ' * 8)}"
        )
        return self.check(**run)

    def reproduces(self, report, fault):
        """The repro fails on an assertion under the fault, a context manager, and passes without it."""
        assert report["repro"]
        with fault:
            result = self.run(report["repro"])
        files = sorted((self.path / report["repro"]).glob("*.py"))
        result.assert_outcomes(failed=len(files))
        result.stdout.fnmatch_lines(["E *AssertionError*"])
        self.run(report["repro"]).assert_outcomes(passed=len(files))
        return files[0].read_text()

    def error(self, *patterns, arguments=(), **options):
        """One test fails, or the run is refused, with a message and none of our frames."""
        result = self.run(*arguments, **options)
        assert result.ret in (1, 4)
        result.stdout.lines.extend(result.stderr.lines)
        for pattern in patterns:
            result.stdout.fnmatch_lines([pattern])
        assert not any("pytest_msprobe/" in line and ".py:" in line for line in result.stdout.lines)
        return result

    def goldens(self):
        return {path: path.read_bytes() for path in sorted(self.path.rglob("*.msprobe")) if path.is_file()}


def blamed(report):
    """The op and phase of every fault in a report."""
    faults = [report["culprit"], *report["other_faults"]] if report["culprit"] else []
    return [(fault["op"], fault["phase"]) for fault in faults]


def ops(report, phase="forward", kind="op"):
    """The names of the ops in a report, in order."""
    rows = [row for row in report["ops"] if (row["phase"], row["kind"]) == (phase, kind)]
    return [op for _, _, op in dict.fromkeys((row["step"], row["name"], row["op"]) for row in rows)]


def only_rounding(row):
    """Whether it is the gradient of a bias before a norm or a softmax, which is zero but for rounding."""
    return "bias" in row["name"] and row["status"] == "not compared" and row["norm"] < 1e-3
