"""Kernels that crash or hang on inputs that the plugin makes up."""

import os
import xml.etree.ElementTree as ET

import pytest
import torch

from pytest_msprobe.check import reproduce
from pytest_msprobe.tools.shadow import fuzz
from tests.support.project import blamed

SOURCE = """
    import ctypes
    import time

    def faulty(sound, x):
        if {}:
            {}
        return sound(x) * {}

    def test(msprobe):
        with plant(aten.tanh.default, faulty):
            {}

    def test_later():
        pass
"""
SHADOW = "with msprobe.shadow(): torch.randn(4).tanh()"
FUZZ = "msprobe.fuzz(torch.tanh, torch.randn(4, 16))"
ENDINGS = [
    ("ctypes.string_at(0)", "crashed (SIGSEGV)"),
    ("os.abort()", "crashed (SIGABRT)"),
    ("time.sleep(600)", "hung"),
]


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setattr(fuzz, "HANG_SECONDS", 2.0)
    monkeypatch.setattr(reproduce, "_HANG_SECONDS", 0.2)
    return project.shrinking()


@pytest.mark.parametrize(("ending", "said"), ENDINGS)
def test_the_verdict_survives_shrinking(project, ending, said):
    project.write(SOURCE.format("x.numel() == 1 and x.item() == 1", ending, 1.01, SHADOW))
    report = project.check("--junitxml=junit.xml")
    assert blamed(report) == [("tanh", "forward")]
    assert f"to 1: float32[1]; the op {said}" in report["text"]
    assert list((project.path / report["repro"]).glob("*_small.py"))
    suite = ET.parse(project.path / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")


def test_a_repro_that_crashes_is_kept(project):
    report = project.write(SOURCE.format(f"os.getpid() != {os.getpid()}", "os.abort()", 1.01, SHADOW)).check()
    assert "the op crashed (SIGABRT) when the repro was tried" in report["text"]
    project.run(report["repro"]).assert_outcomes(passed=1)


@pytest.mark.parametrize(("ending", "said"), ENDINGS[::2])
def test_fuzz_blames_a_crash(project, ending, said):
    report = project.write(SOURCE.format("x.shape[-1] % 8", ending, 1, FUZZ)).check()
    assert blamed(report) == [("tanh", "forward")]
    assert f"tanh (forward) {said}" in report["text"]
    assert "it was given float32[" in report["culprit"]["detail"]


def test_fuzz_does_not_blame_the_op_for_its_reference(project):
    report = project.write("""
        def reference(x):
            return os.abort() if x.shape[-1] % 2 else x.tanh()

        def test(msprobe):
            msprobe.fuzz(torch.tanh, torch.randn(4, 16), reference=reference, examples=8)
    """).check()
    assert report["passed"]
    assert "the op's reference crashed (SIGABRT)" in report["notes"][0]


def test_an_op_that_refuses_a_fork_is_tried_in_a_fresh_process(project):
    """As on an accelerator."""
    project.pytester.makepyfile(
        vector_kernels="""
        import os
        import torch

        LOADED_IN = os.getpid()

        @torch.library.custom_op("vector_kernels::squash", mutates_args=())
        def squash(x: torch.Tensor) -> torch.Tensor:
            if os.getpid() != LOADED_IN:
                raise RuntimeError("Cannot re-initialize the device in a forked subprocess")
            return os.abort() if x.shape[-1] % 8 else x.tanh()

        def plain_squash(x):
            return x.tanh()
        """
    )
    report = project.write("""
        from vector_kernels import plain_squash

        def test(msprobe):
            msprobe.fuzz(torch.ops.vector_kernels.squash, torch.randn(4, 16), reference=plain_squash)
    """).check()
    assert "squash (forward) crashed (SIGABRT)" in report["text"]
    assert "gave no result" in (project.path / "out/report.md").read_text()
    [repro] = (project.path / report["repro"]).glob("*.py")
    assert "import vector_kernels" in repro.read_text()


def test_a_crash_of_an_op_without_a_reference_gets_no_repro(project):
    """Its repro would be a search, which might compare nothing once the crash is gone."""
    project.pytester.makepyfile(
        fragile_kernels="""
        import os

        def squash(x):
            return os.abort() if x.shape[-1] % 8 else x.tanh()
        """
    )
    report = project.write("""
        from fragile_kernels import squash

        def test(msprobe):
            msprobe.fuzz(squash, torch.randn(4, 16))
    """).check()
    assert "squash (forward) crashed (SIGABRT)" in report["text"]
    assert report["repro"] is None


def test_a_running_thread_pool_does_not_hang_the_search(msprobe):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        report = msprobe.fuzz(torch.tanh, torch.randn(256, 256).tanh(), examples=5)
    finally:
        torch.set_num_threads(threads)
    assert report.compared > 1
    assert not report.notes
