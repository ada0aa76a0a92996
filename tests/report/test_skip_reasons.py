"""The sentences that say why a call was not compared."""

import pickle

import pytest

from pytest_msprobe.judge.call.replay import CannotReplay, WrongDraws
from pytest_msprobe.judge.skips import Skip, SkipReason
from pytest_msprobe.report.skip_reasons import sentence_for, wants_reference


@pytest.mark.parametrize("code", Skip)
def test_each_code_has_a_sentence(code):
    text = sentence_for(SkipReason(code, "gelu"))
    assert text and "{" not in text


def test_data_is_quoted_as_it_is():
    assert sentence_for(SkipReason(Skip.OTHER, "it takes {inner}")) == "it takes {inner}"


def test_the_reason_of_a_kernel_is_that_of_its_op():
    raised = SkipReason(Skip.KERNEL_SKIPPED, "mm", SkipReason(Skip.BASELINE_RAISED, "TypeError"))
    assert sentence_for(raised) == "of its kernel mm: the baseline raised TypeError"
    assert wants_reference(raised)
    assert not wants_reference(SkipReason(Skip.KERNEL_SKIPPED, "mm", SkipReason(Skip.SHARDED)))


def test_advice_does_not_depend_on_words():
    assert not wants_reference(SkipReason(Skip.OTHER, "it has no reference"))


@pytest.mark.parametrize("error", [CannotReplay(Skip.OP_RAISED, "TypeError"), WrongDraws("it keeps all")])
def test_a_refusal_comes_back_from_a_worker_process(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.reason) == (type(error), error.reason)
