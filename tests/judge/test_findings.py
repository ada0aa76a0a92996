"""The bookkeeping that the judges share, on hand-built findings and arrays."""

from pathlib import Path

import numpy as np
import pytest

import pytest_msprobe
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.judge.findings import Findings, rule_on_elements, rule_on_stored, rule_on_summaries
from pytest_msprobe.judge.measure import Difference, measure_elements
from pytest_msprobe.judge.rules import RuleBook, parse_rules
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.trace.records import Op, Scope, Value

FORM = Value("float32", (100,))


def fault(name, *, position=0, step=0):
    return Finding(Op(name, name, Scope(step=step)), "kernel", "", position=position)


def failed_row(finding):
    return Row(finding.op, "out", FORM, status="failed")


def names(findings):
    return [finding.op.name for finding in findings.verdict.findings]


def rule(**table):
    return parse_rules(table, "tolerance=")[0]


def modules_with(text):
    package = Path(pytest_msprobe.__file__).parent
    found = (path for path in package.rglob("*.py") if text in path.read_text(encoding="utf-8"))
    return sorted(path.relative_to(package).as_posix() for path in found)


def test_only_one_module_applies_rules():
    assert modules_with("apply_rule") == ["judge/findings.py"]


def test_only_a_rule_knows_how_ignoring_is_spelled():
    assert modules_with('"ignore" in ') == ["judge/rules.py"]


def test_each_key_is_blamed_once():
    findings = Findings()
    statuses = [findings.blame_once(fault(name), key=name) for name in ("relu", "relu", "gelu")]
    assert statuses == ["failed", "downstream", "failed"]
    assert names(findings) == ["relu", "gelu"]


def test_faults_beyond_the_most_are_downstream():
    findings = Findings()
    statuses = [findings.blame_once(fault(name), key=name, most=1) for name in ("relu", "gelu")]
    assert statuses == ["failed", "downstream"]
    assert names(findings) == ["relu"]


def test_only_faults_like_the_first_are_blamed():
    findings = Findings()
    faults = [fault("a", step=1), fault("b", step=1), fault("c", step=2)]
    statuses = [findings.blame_if_like_first(one, lambda f: f.op.scope.step) for one in faults]
    assert statuses == ["failed", "failed", "downstream"]
    assert names(findings) == ["a", "b"]


def test_the_earliest_fault_of_a_key_is_kept():
    findings = Findings()
    findings.blame_earliest(fault("other", position=3), key="huge")
    for name, position in (("first seen", 5), ("earliest", 2), ("later", 4)):
        findings.blame_earliest(fault(name, position=position), key="jump")
    findings.sort_by_position()
    assert names(findings) == ["earliest", "other"]


def test_a_withdrawn_fault_leaves_a_downstream_row():
    findings = Findings()
    cause = fault("all_reduce")
    effect = fault("weight.grad")
    for finding in (cause, effect):
        findings.blame(finding)
        findings.rows.append(failed_row(finding))
    findings.withdraw([effect])
    assert names(findings) == ["all_reduce"]
    assert [row.status for row in findings.verdict.rows] == ["failed", "downstream"]


def test_a_failed_row_that_no_fault_names_is_downstream():
    blamed = fault("relu")
    rows = [failed_row(blamed), failed_row(fault("gelu"))]
    Findings(Verdict([blamed])).mark_unblamed_downstream(rows)
    assert [row.status for row in rows] == ["failed", "downstream"]


def test_amending_a_verdict_does_not_make_its_deferred_table():
    verdict = Verdict.deferred(7, lambda: pytest.fail("the table was made"))
    findings = Findings(verdict)
    findings.note("a note")
    findings.note("a note")
    findings.withdraw([])
    assert (verdict.compared, verdict.notes) == (7, ["a note"])


def test_rtol_holds_each_element_or_else_the_norm():
    golden = np.ones(100)
    ours = golden.copy()
    ours[0] = 1.05
    difference = measure_elements(ours, golden, FORM)
    loose = rule(rtol=0.01)
    assert not rule_on_elements(loose, difference, FORM, ours, golden).passed
    assert not rule_on_stored(loose, difference, FORM, lambda: (ours, golden)).passed
    assert rule_on_summaries(loose, difference, FORM).passed


def test_elements_that_were_not_measured_are_not_loaded():
    ruling = rule_on_stored(rule(rel_l2=0.1), Difference(0.2), FORM, lambda: pytest.fail("they were loaded"))
    assert (ruling.passed, ruling.error, ruling.limit) == (False, 0.2, 0.1)


@pytest.mark.parametrize("limit", [{"cosine": 0.9}, {"ulp": 4}, {"standard": "absolute"}])
def test_a_limit_on_elements_is_an_error_on_summaries(limit):
    with pytest.raises(MsprobeError, match="cannot evaluate"):
        rule_on_summaries(rule(**limit), Difference(1e-9), FORM)


def test_only_the_last_matching_rule_can_ignore_an_op():
    rules = RuleBook([rule(ignore=True), rule(op="gelu", rel_l2=0.1)], "")
    assert rules.ignores(fault("relu").op, "float32")
    assert not rules.ignores(fault("gelu").op, "float32")
