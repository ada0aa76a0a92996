"""What ``HistoryJudge`` blames, and in which words."""

import numpy as np
import pytest

from tests.tools.golden.hand_built import GRADIENT, UPDATE, WEIGHT, Run, culprit, judge, normal, off


def test_the_same_run_passes_in_every_row():
    verdict = judge(Run().step().step(), Run().step().step())
    assert not verdict.findings and not verdict.notes
    assert [row.status for row in verdict.rows] == ["passed"] * 7


def test_other_initial_weights_are_blamed_even_if_the_ops_are_judged():
    verdict = judge(Run(off(WEIGHT, 1e-3)).step(), Run().step(), judged_by_ops={0})
    assert culprit(verdict) == ("fc.weight.initial", 0)
    assert verdict.findings[0].cause == "parameters"


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ({"loss": 1.01}, "loss"),
        ({"mean": off(WEIGHT, 0.01)}, "norm.mean"),
        ({"gradients": off(GRADIENT, 0.01)}, "fc.weight.grad"),
        ({"state": off(GRADIENT, 0.01)}, "fc.weight.exp_avg"),
        ({"updates": off(UPDATE, 0.01)}, "fc.weight"),
        ({"lr": 0.02}, "Adam"),
    ],
)
def test_the_first_tensor_to_depart_is_blamed_and_later_steps_are_downstream(fault, name):
    healthy = {"mean": WEIGHT, "state": GRADIENT, "lr": 0.01}
    golden = Run().step(**healthy).step(**healthy).step(**healthy)
    verdict = judge(Run().step(**healthy).step(**healthy | fault).step(**healthy | {"loss": 2.0}), golden)
    assert culprit(verdict) == (name, 1)
    assert len(verdict.findings) == 1
    assert [row.status for row in verdict.rows if row.op.name == "loss"][2] == "downstream"


def test_a_first_step_whose_ops_are_judged_is_left_to_them():
    verdict = judge(Run().step(off(GRADIENT, 0.01)), Run().step(), judged_by_ops={0})
    assert not verdict.findings
    assert [row.op.name for row in verdict.rows if row.status == "not compared"] == ["fc.weight.grad"]


@pytest.mark.parametrize(
    ("gradient", "words"),
    [
        (2 * normal(2), "2 times the golden's"),
        (0 * GRADIENT, "all zeros"),
        (GRADIENT + normal(2), "zero_grad"),
    ],
)
def test_a_gradient_with_a_pattern_is_explained(gradient, words):
    verdict = judge(Run().step().step(gradient), Run().step().step(normal(2)))
    assert culprit(verdict) == ("fc.weight.grad", 1)
    assert words in verdict.findings[0].detail


def test_gradients_that_clipping_has_only_scaled_are_passed_over():
    golden = {"a.weight": normal(1), "b.weight": normal(2), "c.weight": normal(3)}
    faulty = golden | {"a.weight": off(normal(1), 1.5)}
    factor = np.linalg.norm([*golden.values()]) / np.linalg.norm([*faulty.values()])
    clipped = {name: factor * gradient for name, gradient in faulty.items()}
    verdict = judge(Run(golden).step(clipped, {}), Run(golden).step(golden, {}))
    assert culprit(verdict) == ("a.weight.grad", 0)
    assert "clipping does not account for" in verdict.findings[0].detail


def test_a_missing_gradient_is_a_fault_unless_the_goldens_is_zero():
    weights = {"fc.weight": WEIGHT, "fc.bias": WEIGHT}
    run = Run(weights).step()
    golden = Run(weights).step({"fc.weight": GRADIENT, "fc.bias": GRADIENT})
    assert culprit(judge(run, golden)) == ("fc.bias.grad", 0)
    assert culprit(judge(run, Run(weights).step({"fc.weight": GRADIENT, "fc.bias": 0 * GRADIENT}))) is None


def test_nan_is_a_fault_unless_the_golden_has_overflowed_too():
    run = Run().step(np.where(GRADIENT > 2, np.nan, GRADIENT))
    assert judge(run, Run().step()).findings[0].cause == "non-finite"
    assert culprit(judge(run, Run().step(np.where(GRADIENT > 1, np.inf, GRADIENT)))) is None


def test_a_missing_step_is_a_fault():
    [finding] = judge(Run().step(), Run().step().step()).findings
    assert finding.detail == "this run has 1 steps and the golden 2"


def test_a_renamed_parameter_is_still_compared():
    run = Run({"head.weight": WEIGHT}).step({"head.weight": off(GRADIENT, 0.01)}, {"head.weight": UPDATE})
    assert culprit(judge(run, Run().step())) == ("head.weight.grad", 0)


def test_optimizer_state_that_this_run_lacks_gets_a_note():
    verdict = judge(Run().step(), Run().step(state=GRADIENT))
    assert verdict.notes == ["not compared: the optimizer's exp_avg, which this run lacks"]


@pytest.mark.parametrize(
    ("rule", "error", "passes"),
    [
        ({"op": "grad", "rel_l2": 0.02}, 0.01, True),
        ({"op": "grad", "rel_l2": 1e-5}, 1e-4, False),
        ({"module": "fc", "rel_l2": 0.02}, 0.01, True),
        ({"module": "fc", "rel_l2": 1e-5}, 1e-4, True),
        ({"op": "grad", "ignore": True}, 0.5, True),
    ],
)
def test_a_rule_for_the_op_replaces_the_limit_and_one_for_the_module_only_widens_it(rule, error, passes):
    verdict = judge(Run().step(off(GRADIENT, error)), Run().step(), rules=[rule])
    assert (not verdict.findings) == passes
