"""MindSpore installed by itself, without the package autograd that its references need."""

import json

MESSAGE = (
    "MindSpore's ops are judged against NumPy references that need the package autograd, which is not "
    "installed. Run 'pip install autograd', or install 'pytest-msprobe[mindspore]'."
)
CONFTEST = """
import json
import sys
from pathlib import Path

sys.modules["autograd"] = None  # importing it now raises ModuleNotFoundError
outcomes = {}

def pytest_runtest_makereport(item, call):
    if call.when == "call":
        outcomes[item.name] = call.excinfo and f"{call.excinfo.typename}: {call.excinfo.value}"
        Path("outcomes.json").write_text(json.dumps(outcomes))
"""
SOURCE = """
from fixtures.mindspore_faults import plant

def run():
    ms.grad(lambda x: x.sigmoid().sum())(randn(8, 16))

def test_same_golden(msprobe):
    with msprobe.golden():
        run()

def test_finite(msprobe):
    with msprobe.finite():
        run()

def test_overflow(msprobe):
    with msprobe.finite():
        ms.grad(lambda x: (x * 1e-5 * 1000.0 * 1000.0).sum())(ms.Tensor(np.full(4, 200.0, np.float16)))

def test_other_golden(msprobe):
    with when_changed(plant("sigmoid")), msprobe.golden():
        run()

def test_shadow(msprobe):
    with msprobe.shadow():
        run()

def test_stable(msprobe):
    with msprobe.stable():
        run()

def test_fuzz(msprobe):
    msprobe.fuzz(ops.Sin(), randn(8, 16), examples=2)
"""


def test_only_checks_that_need_a_reference_fail_and_they_say_why(project):
    project.write(SOURCE).record("-k", "golden")
    project.pytester.makeconftest(CONFTEST)
    result = project.run(changed=True, separately=True)
    error = f"MsprobeError: {MESSAGE}"
    assert json.loads((project.path / "outcomes.json").read_text()) == {
        "test_same_golden": None,
        "test_finite": None,
        "test_overflow": error,
        "test_other_golden": error,
        "test_shadow": error,
        "test_stable": error,
        "test_fuzz": error,
    }
    result.assert_outcomes(passed=2, failed=5)
    result.stdout.no_fnmatch_line("*ModuleNotFoundError*")
