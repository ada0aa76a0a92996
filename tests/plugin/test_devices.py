"""The msprobe_device fixture, on a machine whose only devices are `cpu` and its alias `cpu:0`."""

import pytest
import torch

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or hasattr(torch, "npu"), reason="it needs absent devices"
)

GOLDEN = """
    @pytest.mark.parametrize("width", [8])
    def test(msprobe, msprobe_device, width):
        with msprobe.golden({}):
            torch.randn(width).to(msprobe_device).exp()
"""


def test_absent_devices_skip_with_their_reasons(project):
    result = project.write("def test(msprobe_device): assert msprobe_device == 'cpu'").run("-rs")
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines_random(
        ["SKIPPED*test_model.py*[Cc][Uu][Dd][Aa]*", "SKIPPED*needs torch_npu*"]
    )


def test_a_named_device_must_be_there(project):
    result = project.write("def test(msprobe_device): pass").run("--msprobe-device=cpu, NPU")
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["--msprobe-device asks for npu. *needs torch_npu*"])


@pytest.mark.parametrize(
    "call", ["compare(torch.exp, torch.ones(2), target='npu')", "shadow(baseline='npu')"]
)
def test_a_check_on_an_absent_device(project, call):
    project.write(f"def test(msprobe): msprobe.{call}").run().assert_outcomes(skipped=1)
    project.run("--msprobe-device=npu").assert_outcomes(failed=1)


def test_devices_from_the_project_and_from_a_marker(project):
    project.configure('[tool.pytest-msprobe]\ndevices = ["cpu:0", "xpu"]')
    result = project.write("""
        def test_all(msprobe_device): pass

        @pytest.mark.parametrize("msprobe_device", ["npu"], indirect=True)
        def test_one(msprobe_device): pass
    """).run("-v")
    result.stdout.fnmatch_lines(
        ["*test_all?cpu:0? PASSED*", "*test_all?xpu? SKIPPED*", "*test_one?npu? SKIPPED*"]
    )
    result.assert_outcomes(passed=1, skipped=2)


@pytest.mark.parametrize(
    ("setting", "flag", "message"),
    [
        ("", "--msprobe-device=cpu;npu", "*--msprobe-device takes device names, as in cpu,npu*"),
        ("", "--msprobe-device=", "*--msprobe-device takes device names*"),
        ("", "--msprobe-device=gpu", "*'gpu' is not a torch device*"),
        ('devices = ["gpu"]', "-q", "*'gpu' is not a torch device*"),
        ('devices = "cpu"', "-q", "*pyproject.toml*devices takes device names*"),
        ('shrink_seconds = "5s"', "-q", "*pyproject.toml*shrink_seconds takes a number*"),
    ],
)
def test_mistakes(project, setting, flag, message):
    project.configure(f"[tool.pytest-msprobe]\n{setting}")
    project.write("def test(msprobe_device): pass").error(message, arguments=[flag])


def test_the_first_device_records_for_all(project):
    result = project.write(GOLDEN.format("")).record("--msprobe-device=cpu,cpu:0")
    result.stdout.fnmatch_lines(["recorded 1 golden*", "*cpu records this golden for every device*"])
    [golden] = project.goldens()
    assert golden.name.startswith("test-8.")
    project.run("--msprobe-device=cpu:0").assert_outcomes(passed=1)


def test_pruning_spares_the_goldens_of_absent_devices(project):
    project.write(GOLDEN.format("per_device=True")).record()
    [own] = project.goldens()
    theirs, stale = own.with_name(own.name.replace(".cpu.", ".npu.")), own.with_name("gone.0123abcd.msprobe")
    for path in (theirs, stale):
        path.write_bytes(own.read_bytes())
    project.run("--msprobe-prune").assert_outcomes(passed=1, skipped=2)
    assert set(project.goldens()) == {own, theirs}
    project.configure('[tool.pytest-msprobe]\ndevices = ["npu"]')
    project.run("--msprobe-prune").stdout.fnmatch_lines(["pruned nothing*none of its devices*"])


def test_per_device_needs_the_fixture(project):
    project.write("def test(msprobe): msprobe.golden(per_device=True)").error(
        "*needs*msprobe_device fixture*"
    )
