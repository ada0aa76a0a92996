"""What a failure looks like: on the screen, as objects, as JSON and in JUnit XML."""

import xml.etree.ElementTree as ET

import pytest

FAULTY = """
    def test(msprobe):
        model = MLP()
        with when_changed(scaled(aten.gelu.default)), msprobe.golden(model):
            model(torch.randn(8, 32)).square().sum().backward()
"""


def test_failure_fits_one_screen(project):
    project.write(FAULTY).record()
    result = project.run(changed=True, MKL_CBWR="AUTO")
    result.stdout.fnmatch_lines(
        [
            "E *NumericalMismatch: gelu (forward) computes another result from the same inputs",
            "E *op * act/gelu",
            "E *module * act (GELU)",
            "E *source * fixtures/small.py:*",
            "E *cause * kernel: *float64*",
            "E *error * ?.?e-0[23] > limit ?.?e-06 *",
            "E *limit set by rounding",
            "E *downstream * later ops differ as a result",
            "E *environment * MKL_CBWR unset -> AUTO",
            "E *repro * pytest .msprobe/repros/*",
            "E *The op is wrong on its own inputs*",
        ]
    )
    lines = [line for line in result.stdout.lines if line.startswith("E ")]
    assert len(lines) <= 20
    assert max(map(len, lines)) <= 120
    assert "pytest_msprobe/" not in result.stdout.str()


def test_report_objects(project):
    project.write("""
        import json
        from pytest_msprobe import NumericalMismatch

        def test(msprobe):
            model, x = MLP(), torch.randn(8, 32)
            with when_changed(pytest.raises(NumericalMismatch)) as caught:
                with when_changed(scaled(aten.gelu.default)), msprobe.golden(model, store="tensor") as check:
                    model(x)
                    finished = True
            report = check.report
            assert report.passed != CHANGED and finished
            assert json.dumps(report.to_dict(), allow_nan=False)
            if CHANGED:
                assert isinstance(caught.value, AssertionError) and caught.value.report is report
                culprit = report.culprit
                assert (culprit.op, culprit.step, culprit.rank, culprit.stage) == ("gelu", 0, None, None)
                assert report.repro.is_dir()
                table = report.to_dataframe()
                assert report.compared == len(table)
                [row] = table[table.status == "failed"].itertuples()
                right = model.act(model.fc1(x)).detach().double()
                assert row.euclidean == pytest.approx(0.01 * right.norm().item(), rel=1e-4)
                assert row.max_abs == pytest.approx(0.01 * right.abs().max().item(), rel=1e-4)
                assert row.max_rel == pytest.approx(0.01, rel=1e-4) and row.cosine == pytest.approx(1)
                assert 0.01 * 2**23 < row.ulp < 0.01 * 2**24 + 2
                assert (row.within_1e3, row.within_5e3) == (0, 0)
                assert row.gain == pytest.approx(0.01 * 2**23, rel=1e-3)
    """).record()
    project.run(changed=True).assert_outcomes(passed=1)


@pytest.mark.parametrize("workers", [[], ["-n2"]], ids=["serial", "xdist"])
def test_junit_properties(project, workers):
    project.write(FAULTY).record()
    result = project.run("--junitxml=junit.xml", *workers, changed=True, separately=bool(workers))
    result.assert_outcomes(failed=1, warnings=0)
    found = {
        node.get("name"): node.get("value") for node in ET.parse(project.path / "junit.xml").iter("property")
    }
    assert (found["msprobe_op"], found["msprobe_module"], found["msprobe_cause"]) == ("gelu", "act", "kernel")
    assert float(found["msprobe_error"]) > float(found["msprobe_limit"])
    assert (project.path / found["msprobe_repro"]).is_dir()


@pytest.mark.parametrize("arguments", [[], ["--msprobe-out=out"]])
def test_repros_are_not_collected_by_accident(project, arguments):
    project.pytester.makeini("[pytest]\nnorecursedirs = build")
    project.shrinking().write(FAULTY).record()
    project.run(*arguments, changed=True)
    [repro] = project.path.rglob("repros/*/test_*_small.py")
    project.run().assert_outcomes(passed=1)
    project.run(repro.parent.parent, "-p", "no:msprobe").assert_outcomes(passed=2, skipped=1)


def test_out_folder_that_cannot_be_written(project):
    project.write(FAULTY).record()
    result = project.error("*gelu (forward)*", arguments=["--msprobe-out=tox.ini/out"], changed=True)
    result.stdout.fnmatch_lines(["*repro*cannot write*--msprobe-out*", "*cannot write the report*"])


def test_names_stay_text(project):
    source = r"""
        def test(msprobe):
            name = 'x"\nraise SystemExit(9)\x1b[2J # coding: rot13'
            model = nn.ModuleDict({name: nn.GELU()})
            with when_changed(scaled(aten.gelu.default)), msprobe.golden(model, name=name):
                model[name](torch.randn(8, 32))
    """
    report = project.shrinking().blames(source, op="gelu")
    assert "\x1b" not in report["text"]
    project.run(report["repro"]).assert_outcomes(passed=3)


def test_silent_and_light_when_unused(project):
    project.configure("")
    project.pytester.makepyfile("""
        import sys

        def test(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("msprobe")
            assert not {"torch", "numpy", "pandas", "safetensors", "xxhash", "rapidfuzz"} & set(sys.modules)
            ours = {name.rpartition(".")[2] for name in sys.modules if name.startswith("pytest_msprobe.")}
            assert ours == set("errors plugin config hooks settings collector store output".split())
    """)
    result = project.run("-q", "-p", "no:hypothesispytest", separately=True)
    result.assert_outcomes(passed=1)
    assert "msprobe" not in result.stdout.str()
