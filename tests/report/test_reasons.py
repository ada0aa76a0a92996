"""The sentences for the judge's reasons, and how a report uses them."""

import ast
import string
from pathlib import Path

import pytest

import pytest_msprobe
from pytest_msprobe.check.reproduce import attempt_repro
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.reasons import Reason, Why
from pytest_msprobe.judge.verdict import Finding, Verdict
from pytest_msprobe.report import terminal
from pytest_msprobe.report.model import Report
from pytest_msprobe.report.reasons import SENTENCES, format_reason
from pytest_msprobe.tools.bisect.wording import Bisection, Commit
from pytest_msprobe.trace.records import Op, Scope, Value

GELU = Op("act/gelu", "gelu", Scope("act"))


def placeholders(code):
    return {name for _, name, _, _ in string.Formatter().parse(SENTENCES[code]) if name} - {"other"}


def test_every_code_has_a_sentence():
    assert set(SENTENCES) == set(Why)


def test_every_reason_in_the_source_has_the_data_of_its_sentence():
    checked = 0
    for file in Path(pytest_msprobe.__file__).parent.rglob("*.py"):
        text = file.read_text("utf-8")
        if "Reason(Why." not in text:
            continue
        for node in ast.walk(ast.parse(text)):
            is_reason = isinstance(node, ast.Call) and ast.unparse(node.func) == "Reason"
            if is_reason and isinstance(node.args[0], ast.Attribute):
                given = {keyword.arg for keyword in node.keywords}
                assert given == placeholders(Why[node.args[0].attr]), f"{file.name}:{node.lineno}"
                checked += 1
    assert checked > 50


def test_a_list_of_names_is_shortened_and_a_tuple_is_not():
    assert format_reason(Reason(Why.ONLY_IN_RUN, names=[*"abcde"])) == "only this run has a, b, c and 2 more"
    assert format_reason(Reason(Why.UNWATCHED_RANKS, ranks=(0, 1, 2, 3))).endswith("watched: 0, 1, 2, 3")


def test_the_other_side_is_renamed_in_sentences_and_not_in_their_data():
    lost = Reason(Why.RESULT_LOST, name="the golden ratio")
    finding = Finding.because(GELU, "structure", lost, Reason(Why.SEEN_AT, name="output"), position=0)
    remark = Reason(Why.REMARK_ON_OP, op="sum", phase="forward", remark=Reason(Why.GOLDEN_IS_OFF))
    report = Report(Verdict([finding], [remark, "a tool's own note"]))
    assert finding.detail == "the golden has the golden ratio and this run does not; seen at output"
    report.name_other_side("the reference")
    assert finding.detail == "the reference has the golden ratio and this run does not; seen at output"
    assert report.notes == [
        "sum (forward): this run is right in float64, and the reference is not",
        "a tool's own note",
    ]


@pytest.mark.parametrize(("golden", "opening"), [("a.msprobe", "If the change"), ("", "To accept this")])
def test_bisect_leaves_out_the_ways_to_accept_a_change(golden, opening):
    finding = Finding(GELU, "kernel", "", 0, value=Value("float32", (4,)))
    finding.ruling = Ruling(passed=False, error=1e-3, limit=1e-6, rule="rounding")
    report = Report(Verdict([finding]), golden=golden)
    document = {"text": terminal.render(report), "ways_to_accept": terminal.ways_to_accept(report)}
    assert f"\n{opening}" in document["text"]
    commit = Commit("0" * 40, "Break it", merge=False, verdict="bad", reason="differs")
    text = Bisection([commit], [commit], "test_it", document, "out", []).render()
    assert "limit set by rounding" in text
    assert opening not in text
    assert "rel_l2" not in text


def test_a_repro_that_cannot_be_tried_gives_our_own_message(tmp_path):
    def fails():
        raise MsprobeError("Install the extra first.")

    assert attempt_repro(tmp_path / "repro", fails) == "Install the extra first."
