"""Each constant behind the training limits, between a healthy case that needs it and a fault to catch."""

import numpy as np
import pytest

from tests.tools.golden.hand_built import GRADIENT, UPDATE, WEIGHT, Run, culprit, judge, normal, off

FIRST_GRADIENT = ("fc.weight.grad", 0)
SECOND_GRADIENT = ("fc.weight.grad", 1)
FIRST_UPDATE = ("fc.weight", 0)
WITH_BIAS = {"fc.weight": WEIGHT, "fc.bias": WEIGHT}


@pytest.mark.parametrize(("error", "blamed"), [(5e-5, None), (8.5e-5, SECOND_GRADIENT)])
def test_a_gradient_may_round_as_a_sum_over_a_large_batch_does(error, blamed):
    assert culprit(judge(Run().step().step(off(GRADIENT, error)), Run().step().step())) == blamed


@pytest.mark.parametrize(("error", "blamed"), [(1e-3, None), (4e-3, FIRST_GRADIENT)])
def test_the_first_step_on_other_kernels_is_held_to_the_ceiling(error, blamed):
    assert culprit(judge(Run().step(off(GRADIENT, error)), Run().step())) == blamed


@pytest.mark.parametrize(("error", "blamed"), [(8e-3, None), (3e-2, SECOND_GRADIENT)])
def test_an_error_may_grow_from_step_to_step_but_not_leap(error, blamed):
    run = Run().step(off(GRADIENT, 1e-3)).step(off(GRADIENT, error))
    assert culprit(judge(run, Run().step().step())) == blamed


@pytest.mark.parametrize(("quiet_steps", "blamed"), [(2, None), (4, ("fc.weight.grad", 5))])
def test_an_error_is_remembered_over_a_few_quiet_steps_but_not_for_good(quiet_steps, blamed):
    run = Run()
    golden = Run()
    for error in [1e-3, *[1e-6] * quiet_steps, 5e-3]:
        run.step(off(GRADIENT, error))
        golden.step()
    assert culprit(judge(run, golden)) == blamed


@pytest.mark.parametrize(
    ("dtype", "size", "blamed"),
    [
        ("float32", 4e-6, None),
        ("float32", 1.6e-5, ("fc.bias.grad", 0)),
        ("float16", 5e-4, None),
        ("float16", 2e-3, ("fc.bias.grad", 0)),
    ],
)
def test_a_gradient_that_should_be_zero_may_hold_the_noise_of_the_largest(dtype, size, blamed):
    golden = Run(WITH_BIAS, dtype=dtype).step({"fc.weight": off(GRADIENT, 1e-3), "fc.bias": 0 * GRADIENT})
    run = Run(WITH_BIAS, dtype=dtype).step({"fc.weight": GRADIENT, "fc.bias": size * normal(2)})
    assert culprit(judge(run, golden)) == blamed


@pytest.mark.parametrize(("error", "blamed"), [(0.05, None), (0.16, FIRST_GRADIENT)])
def test_a_few_of_a_relus_elements_may_flip(error, blamed):
    """Each flip among 10,000 elements changes the gradient by about 0.01."""
    assert culprit(judge(Run().step(off(GRADIENT, error)), Run(relu=10_000).step())) == blamed


@pytest.mark.parametrize(("error", "blamed"), [(0.05, None), (0.2, SECOND_GRADIENT)])
def test_more_elements_flip_once_the_weights_have_drifted(error, blamed):
    run = Run().step(off(GRADIENT, 1e-4), off(UPDATE, 0.01)).step(off(GRADIENT, error))
    assert culprit(judge(run, Run(relu=10**8).step().step())) == blamed


def test_no_element_flips_while_every_bit_agrees():
    run = Run().step().step(off(GRADIENT, 0.01))
    assert culprit(judge(run, Run(relu=10_000).step().step())) == SECOND_GRADIENT


@pytest.mark.parametrize(("error", "blamed"), [(0.18, None), (0.35, FIRST_GRADIENT)])
def test_a_model_whose_ops_were_not_watched_may_have_a_small_relu(error, blamed):
    assert culprit(judge(Run().step(off(GRADIENT, error)), Run(watched=False).step())) == blamed


@pytest.mark.parametrize(("relu", "has_note"), [(576, False), (144, True)])
def test_limits_that_would_pass_half_a_gradient_get_a_note(relu, has_note):
    verdict = judge(Run().step(off(GRADIENT, 1e-3)), Run(relu=relu).step())
    assert any("could be off by half and pass" in note for note in verdict.notes) == has_note


@pytest.mark.parametrize(("size", "blamed"), [(4, None), (16, FIRST_GRADIENT)])
def test_a_factor_gets_no_allowance_for_ties_unless_the_tensor_is_tiny(size, blamed):
    run = Run(WEIGHT[:size]).step(1.05 * GRADIENT[:size], UPDATE[:size])
    golden = Run(WEIGHT[:size], relu=10_000).step(GRADIENT[:size], UPDATE[:size])
    assert culprit(judge(run, golden)) == blamed


@pytest.mark.parametrize(("factor", "noise", "blamed"), [(1.03, 0.03, None), (1.05, 0.006, FIRST_GRADIENT)])
def test_a_factor_must_explain_most_of_the_error_but_not_all(factor, noise, blamed):
    run = Run().step(factor * off(GRADIENT, noise))
    assert culprit(judge(run, Run(relu=10_000).step())) == blamed


@pytest.mark.parametrize(("gradient_error", "blamed"), [(2e-4, None), (5e-5, FIRST_UPDATE)])
def test_one_element_may_step_the_other_way_unless_its_gradient_is_precise(gradient_error, blamed):
    flipped = np.concatenate([-UPDATE[:1], UPDATE[1:64]])
    run = Run(WEIGHT[:64]).step(off(GRADIENT[:64], gradient_error), flipped)
    assert culprit(judge(run, Run(WEIGHT[:64]).step(GRADIENT[:64], UPDATE[:64]))) == blamed


@pytest.mark.parametrize(("size", "blamed"), [(5e-6, None), (2e-5, FIRST_UPDATE)])
def test_elements_whose_gradient_is_only_rounding_may_step_the_other_way(size, blamed):
    gradient = np.concatenate([np.full(16, size), GRADIENT[16:]])
    run = Run().step(off(gradient, 5e-6), np.concatenate([-UPDATE[:16], UPDATE[16:]]))
    assert culprit(judge(run, Run().step(gradient))) == blamed


@pytest.mark.parametrize(("times", "blamed"), [(10, None), (30, ("fc.bias", 0))])
def test_an_update_from_noise_may_be_several_times_the_goldens_but_not_any_size(times, blamed):
    """Adam's epsilon damps the update from the golden's tiny gradient more than that from this run's."""
    golden = Run(WITH_BIAS).step({"fc.weight": GRADIENT, "fc.bias": 1e-10 * normal(2)}, {"fc.bias": UPDATE})
    run = Run(WITH_BIAS).step(
        {"fc.weight": GRADIENT, "fc.bias": 1e-7 * normal(3)}, {"fc.bias": times * UPDATE}
    )
    assert culprit(judge(run, golden)) == blamed


@pytest.mark.parametrize(("share", "blamed"), [(0.07, None), (0.3, ("fc.weight", 1))])
def test_weight_decay_may_remove_a_small_share_of_the_drift(share, blamed):
    drift = off(UPDATE, 0.1) - UPDATE
    run = Run().step(off(GRADIENT, 1e-3), UPDATE + drift).step(GRADIENT, UPDATE - share * drift)
    assert culprit(judge(run, Run().step().step())) == blamed


@pytest.mark.parametrize(
    ("gradient_error", "share", "blamed"),
    [(0.15, 0, FIRST_UPDATE), (0.15, 1 / 16, FIRST_UPDATE), (0.15, 1 / 4, None), (0.5, 1 / 16, None)],
)
def test_an_update_is_skipped_if_little_is_left_of_it_though_the_gradient_agrees(
    gradient_error, share, blamed
):
    """The limit on the update is above 1 here, so only the symptom can fail it."""
    verdict = judge(Run().step(off(GRADIENT, gradient_error), share * UPDATE), Run(relu=144).step())
    assert culprit(verdict) == blamed
    assert all("skipped its update" in finding.detail for finding in verdict.findings)


@pytest.mark.parametrize(("moved", "blamed"), [(64, None), (1024, FIRST_UPDATE)])
def test_in_a_half_type_a_few_elements_may_move_in_only_one_run(moved, blamed):
    ones = np.ones(65_536)
    by_one_ulp = np.where(np.arange(ones.size) < moved, 2.0**-10, 0)
    golden = Run(ones, dtype="float16").step(ones, by_one_ulp)
    assert culprit(judge(Run(ones, dtype="float16").step(ones, 0 * ones), golden)) == blamed


@pytest.mark.parametrize(
    ("drift", "key", "golden", "ours", "passes"),
    [
        pytest.param(0, "lr", 0.1, 0.10000005, True, id="schedule in float32"),
        pytest.param(0, "lr", 0.1, 0.1000002, False, id="more than rounding"),
        pytest.param(0.01, "lr", 0.123456, 0.123462, True, id="rate from tensors"),
        pytest.param(0.01, "lr", 0.123456, 0.123481, False, id="long schedule off by a step"),
        pytest.param(0.01, "d", 0.123456, 0.126543, True, id="estimate from gradients"),
        pytest.param(0.01, "d", 0.123456, 0.137173, False, id="wrong estimate"),
        pytest.param(1e-4, "d", 0.123456, 0.123555, True, id="estimate within the drift"),
        pytest.param(1e-4, "d", 0.123456, 0.123876, False, id="estimate beyond the drift"),
        pytest.param(0.01, "d", 0.1234, 0.1235, False, id="typed number"),
    ],
)
def test_only_a_setting_that_may_come_from_tensors_has_their_drift(drift, key, golden, ours, passes):
    run = Run().step(off(GRADIENT, drift)).step(**{key: ours})
    verdict = judge(run, Run(relu=10_000).step().step(**{key: golden}))
    assert culprit(verdict) == (None if passes else ("Adam", 1))
