"""The automatic limits between two runs: each admits what correct kernels do, and no fault of a real size."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from pytest_msprobe.judge import limits, standards
from pytest_msprobe.judge.measure import measure_difference
from pytest_msprobe.trace.records import Masked, NonFinite, Summary, Value

EPS64, EPS32, EPS16, EPS_BF16 = 2.0**-52, 2.0**-23, 2.0**-10, 2.0**-7
X = np.random.default_rng(0).uniform(0.6, 1.35, 4096)
X32 = X.astype(np.float32)


def error(ours, theirs):
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def power_error(exponent, inherited):
    """The error of ``X**exponent`` if X is ``inherited`` off."""
    return error((X * (1 + inherited)) ** exponent, X**exponent)


def chained(steps):
    """Return X after so many float32 roundings that all err upwards, by one unit each."""
    result = X32
    for _ in range(steps):
        result = np.nextafter(result, np.float32(2))
    return result


def test_a_cube_is_no_suspect_and_a_tenth_power_is():
    assert power_error(3, 1e-4) < limits.suspect_threshold(1e-4, "float32") < power_error(10, 1e-4)


def test_on_equal_inputs_only_rounding_is_no_suspect():
    assert error(chained(8), X32) < limits.suspect_threshold(0.0, "float32") < error(X * (1 + 5e-6), X)


def test_integers_have_no_tolerance():
    assert (
        limits.suspect_threshold(1e-3, "int64")
        == limits.for_inputs("int64")
        == limits.output_drift_ceiling(0.0)
        == 0
    )


def test_half_kernels_may_differ_in_their_last_bit_but_not_by_two_percent():
    ours = X.astype(bfloat16)
    next_up = (ours.view(np.uint16) + 1).view(bfloat16)
    assert error(next_up, ours) < limits.rounding_error_limit(EPS_BF16) < error(X * 1.02, X)


def test_float32_kernels_may_differ_by_a_dozen_roundings():
    assert error(chained(12), X32) < limits.rounding_error_limit(EPS32) < error(X * (1 + 5e-6), X)


def test_a_long_sum_may_be_made_in_any_order_but_not_lose_a_term():
    terms = np.random.default_rng(0).uniform(0, 1, (16, 40_000)).astype(np.float32)
    pairwise = terms.sum(1)
    limit = limits.rounding_error_limit(EPS32, limits.estimate_sum_length([terms], pairwise))
    assert error(terms.cumsum(1)[:, -1], pairwise) < limit < error(terms[:, 4:].sum(1), pairwise)


def test_a_short_sum_that_cancels_may_keep_its_roundings_but_not_lose_three_bits():
    # Each of five additions can lose half an epsilon of the terms' magnitudes.
    assert 5 * 0.5 < limits.partial_sums(6) < 8


def test_an_op_without_a_rerun_may_magnify_as_a_softmax_of_large_scores_does():
    def exponential_error(scale):
        return error(np.exp(scale * X * (1 + 1e-5)), np.exp(scale * X))

    assert exponential_error(15) < limits.without_rerun(1e-5, EPS32) < error(X * 1.001, X)


def test_an_op_without_a_rerun_may_be_a_fused_chain():
    assert error(chained(50), X32) < limits.without_rerun(0.0, EPS32) < error(X * (1 + 2e-5), X)
    assert 2 * EPS16 < limits.without_rerun(0.0, EPS16) < error(X * 1.005, X)


def test_inputs_may_differ_as_two_instruction_sets_draw_them():
    assert error(chained(32), X32) < limits.for_inputs("float32") < error(X * (1 + 2e-5), X)


@pytest.mark.parametrize(
    ("eps", "drift", "fault"),
    [(EPS64, 4e-9, error(X32, X)), (EPS32, 1e-3, 5e-3), (EPS16, 0.04, 0.25), (EPS_BF16, 0.2, 1.0)],
    ids=["float64", "float32", "float16", "bfloat16"],
)
def test_the_ceiling_lies_between_drift_and_a_fault(eps, drift, fault):
    assert drift < limits.output_drift_ceiling(eps) < fault


def value_with(digest, **fields):
    return Value("float32", (4096,), Summary(digest, norm=1.0, sketch=np.ones(32), **fields))


@pytest.mark.parametrize(
    ("size", "shift", "same"), [(1, 0.02, True), (1, 0.15, False), (5e4, 0.25, True), (5e4, 1.0, False)]
)
def test_a_device_sketch_of_nan_places_allows_rounding_but_no_move(size, shift, same):
    counts = NonFinite(nan=5, posinf=0, neginf=0, positions="")
    ours = value_with("ours", nonfinite=counts, holes=np.full(32, size + shift))
    golden = value_with("golden", nonfinite=counts, holes=np.full(32, float(size)))
    assert (measure_difference(ours, golden).mismatch is None) == same


@pytest.mark.parametrize(("shift", "same"), [(5e-13, True), (3e-12, False)])
def test_huge_masks_agree_if_their_sketches_differ_only_by_rounding(shift, same):
    ours = value_with("ours", masked=Masked("here", 1e38, np.full(32, 1e38 * (1 + shift))))
    golden = value_with("golden", masked=Masked("there", 1e38, np.full(32, 1e38)))
    assert (measure_difference(ours, golden).error == 0) == same


@pytest.mark.parametrize(("too_high", "healthy"), [(58, True), (85, False)])
def test_the_benchmark_standard_allows_an_imbalance_of_chance(too_high, healthy):
    exact = X[:100]
    ours = exact + np.where(np.arange(100) < too_high, 1e-7, -1e-7)
    baseline = exact + np.resize([1e-7, -1e-7], 100)
    figures = standards.compute_standard_figures("benchmark", ours, exact, baseline, "float32")
    assert all(figure.passed for figure in figures) == healthy
