"""The judge of compiled results, on hand-built arrays. Each limit has a healthy case and a fault."""

import numpy as np
import pytest

from pytest_msprobe.tools.compiled.judge import CompiledJudge, TieAllowance
from pytest_msprobe.trace.records import Op, Scope

FLOAT32_EPS = 2.0**-23
BFLOAT16_EPS = 2.0**-7
EXACT = np.random.default_rng(0).standard_normal(4096)
NO_TIES = TieAllowance()


def off_by(error, seed=1):
    """Return the exact result in float32, with this relative error in each element."""
    signs = np.random.default_rng(seed).choice([-1, 1], EXACT.size)
    return (EXACT * (1 + error * signs)).astype(np.float32)


def judge(ours, *, eager_error=0.0, slot="out", ties=NO_TIES, nudged=lambda seed: None):
    eager = {slot: off_by(eager_error, seed=2)}
    return CompiledJudge(eager, {slot: EXACT}, nudged, FLOAT32_EPS).judge({slot: ours}, ties)[slot]


def ties_of(name, size):
    return TieAllowance.of([(Op(name, name, Scope()), size)], FLOAT32_EPS)


def test_a_model_may_have_the_rounding_of_long_sums():
    assert judge(off_by(2e-5)).outcome.ruling.passed
    assert judge(off_by(3e-5)).outcome.failed


@pytest.mark.parametrize(("eager_error", "doubtful"), [(2e-5, False), (7e-5, True)])
def test_a_pass_under_a_wide_limit_is_doubtful(eager_error, doubtful):
    result = judge(off_by(5e-5), eager_error=eager_error)
    assert result.outcome.ruling.passed
    assert result.doubtful is doubtful


def test_an_effect_of_rounding_counts_although_the_first_tries_miss_it():
    def nudged(seed):
        return {"out": off_by(1e-3 if seed == 2 else 0.0, seed=3).astype(np.float64)}

    assert judge(off_by(5e-4), nudged=nudged).outcome.ruling.passed
    assert judge(off_by(3e-2), nudged=nudged).outcome.failed


def test_near_ties_excuse_a_few_flipped_choices():
    ties = ties_of("topk", 10_000)
    assert judge(off_by(0.04), ties=ties).outcome.ruling.passed
    assert judge(off_by(0.15), ties=ties).outcome.failed


def test_a_small_relu_excuses_part_of_a_gradient_and_nothing_of_the_output():
    ties = ties_of("relu", 16)
    assert judge(off_by(0.3), slot="grad.0", ties=ties).outcome.ruling.passed
    assert judge(off_by(1.0), slot="grad.0", ties=ties).outcome.failed
    assert judge(off_by(0.01), ties=ties).outcome.failed


@pytest.mark.parametrize(
    ("wrong", "ties", "passed"), [(3, NO_TIES, True), (12, NO_TIES, False), (1, None, False)]
)
def test_a_bfloat16_model_may_flip_a_few_integers_and_a_single_call_none(wrong, ties, passed):
    eager = {"out": np.arange(100)}
    ours = np.arange(100)
    ours[:wrong] += 1
    results = CompiledJudge(eager, eager, lambda seed: None, BFLOAT16_EPS).judge({"out": ours}, ties)
    assert results["out"].outcome.ruling.passed is passed


@pytest.mark.parametrize(("size", "passed"), [(4e-6, True), (2e-5, False)])
def test_a_gradient_that_should_be_zero_may_be_the_noise_of_the_largest(size, passed):
    eager = {"grad.0": off_by(0), "grad.1": np.zeros(4096, np.float32)}
    ours = eager | {"grad.1": off_by(0) * np.float32(size)}
    exact = {slot: array.astype(np.float64) for slot, array in eager.items()}
    results = CompiledJudge(eager, exact, lambda seed: None, FLOAT32_EPS).judge(ours, NO_TIES)
    assert results["grad.1"].outcome.ruling.passed is passed


@pytest.mark.parametrize(
    ("ours", "detail"),
    [
        (off_by(0)[:8], "its shape is [8] and should be [4096]"),
        (off_by(0).astype(np.float16), "its dtype is float16 and should be float32"),
        (None, "only eager mode gives this result"),
    ],
)
def test_a_result_of_the_wrong_form_fails(ours, detail):
    outcome = judge(ours).outcome
    assert outcome.failed
    assert outcome.detail == detail
