"""A check whose block is in a fixture, around the test."""

import pytest

SOURCE = """
    @pytest.fixture(autouse=True)
    def watched(msprobe):
        with when_changed(scaled(aten.{faulty}.default)), msprobe.golden(), torch.device("cpu"):
            yield
            torch.randn(64).exp()

    @pytest.fixture
    def later():
        exec(os.environ.get("SETUP", ""))

    def test(later):
        torch.randn(64).tanh()
        exec(os.environ.get("BODY", ""))
"""


@pytest.mark.parametrize("faulty", ["tanh", "exp"])
def test_a_mismatch_fails_the_test(project, faulty):
    project.write(SOURCE.format(faulty=faulty)).record().assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=1)
    result = project.error(f"E *NumericalMismatch: {faulty} (forward)*", "FAILED *::test *", changed=True)
    result.assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("spoiler", "outcome"),
    [
        ({"BODY": "1 / 0"}, "failed"),
        ({"BODY": "pytest.skip()"}, "skipped"),
        ({"SETUP": "1 / 0"}, "errors"),
        ({"SETUP": "pytest.skip()"}, "skipped"),
    ],
)
def test_a_test_that_does_not_pass_records_nothing(project, spoiler, outcome):
    project.write(SOURCE.format(faulty="tanh"))
    project.run("--msprobe-golden", **spoiler).assert_outcomes(**{outcome: 1})
    project.record("--setup-only")
    assert not list(project.path.glob("goldens/*/*"))


def test_a_failed_unittest_case_gets_no_second_failure(project):
    project.write("""
        import unittest

        @pytest.fixture(autouse=True)
        def watched(msprobe):
            with msprobe.golden():
                yield

        class Case(unittest.TestCase):
            def test(self):
                self.assertFalse(CHANGED)
                torch.ones(3).exp()
    """).record()
    project.run(changed=True).assert_outcomes(failed=1)
