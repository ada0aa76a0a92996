"""The run judge's verdicts on tiny programs in NumPy. docs/internals/tolerances.md specifies them."""

from functools import partial

import numpy as np
import pytest

from tests.support.traces import (
    apply_ops,
    at_element,
    blamed,
    check,
    counts,
    noise,
    normal,
    scaled,
    statuses,
    uniform,
)

OTHER_BITS = noise(2e-7)  # as from a sound kernel on another machine
ANOTHER_MACHINE = dict.fromkeys(["x", "fc.weight", "fc/matmul", "act/tanh", "head/matmul"], OTHER_BITS)


def tanh(run, x):
    return run.op("tanh", x)


def mlp(run, activation=tanh, backward=False):
    x = run.input("x", normal(16, 12))
    with run.module("fc"):
        x = run.op("matmul", x, run.parameter("fc.weight", normal(12, 10, seed=1) / 4))
    with run.module("act"):
        x = activation(run, x)
    with run.module("head"):
        x = run.op("matmul", x, run.parameter("head.weight", normal(10, 6, seed=2)))
    run.output(x)
    if backward:
        run.backward(run.op("sum", x))


training = partial(mlp, backward=True)


def mlp_with(*calls):
    """The MLP with other ops as its activation."""
    return partial(mlp, activation=partial(apply_ops, calls=calls))


def times(factor):
    return "mul", {"other": factor}


def tanh_from_sigmoid(factor=2.0):
    return mlp_with(times(factor), "sigmoid", times(2.0), ("sub", {"other": 1.0}))


def with_unused_op(run):
    def activation(run, x):
        run.op("exp", x)
        return run.op("tanh", x)

    mlp(run, activation)


def router(run, margin=1e-7):
    """Picks one expert for each token. For the first token, the two best scores are ``margin`` apart."""
    scores = uniform(1, 2, 8, 4)
    scores[0] = 3.0, 3.0 * (1 - margin), 1.0, 1.0
    choice = run.op("argmax", run.op("clone", run.input("scores", scores)))
    run.output(run.op("embedding", run.parameter("experts", normal(4, 6)), choice))


FLIPS_THE_TIE = {"clone": at_element(1, scaled(3e-7))}


def powers(run, exponent=10, calls=4):
    """Each op multiplies a relative error by ``exponent``, and is right to do so."""
    x = run.input("x", uniform(0.9999, 1.0001, 8, 8))
    for _ in range(calls):
        x = run.op("pow", x, exponent=exponent)
    run.output(x)


class TestSameProgramWithRightOps:
    def test_the_same_bits_pass(self):
        verdict = check(training)
        assert blamed(verdict) == []
        assert set(counts(verdict)) == {"passed"}
        assert verdict.compared == len(verdict.rows) == 20
        assert verdict.notes == []

    @pytest.mark.parametrize("stored", [False, True])
    def test_other_rounding_passes(self, stored):
        verdict = check(training, errors=ANOTHER_MACHINE, stored=stored)
        assert blamed(verdict) == []
        assert set(counts(verdict)) == {"passed"}
        assert verdict.notes == []

    def test_an_op_may_amplify_the_error_of_its_input(self):
        verdict = check(powers, errors={"x": noise(1e-7)})
        assert blamed(verdict) == []
        assert set(counts(verdict)) == {"passed"}

    def test_an_output_that_has_grown_too_far_is_drift(self):
        verdict = check(partial(powers, exponent=3, calls=7), errors={"x": noise(4e-6)})
        assert blamed(verdict) == [("pow#6", "drift")]

    def test_growth_that_a_rerun_has_measured_passes_with_a_note(self):
        verdict = check(powers, errors={"x": noise(4e-6)})
        assert blamed(verdict) == []
        assert verdict.notes

    def test_a_near_tie_passes_with_a_note(self):
        verdict = check(router, errors=FLIPS_THE_TIE)
        assert blamed(verdict) == []
        assert statuses(verdict)["embedding"] == "not compared"
        assert verdict.notes

    def test_a_near_tie_does_not_excuse_a_wrong_kernel_behind_it(self):
        verdict = check(router, errors=FLIPS_THE_TIE | {"embedding": scaled(0.01)})
        assert blamed(verdict) == [("embedding", "kernel")]

    def test_a_near_tie_does_not_excuse_a_wrong_choice_elsewhere(self):
        verdict = check(router, errors=FLIPS_THE_TIE | {"argmax": at_element(5, lambda best: 3 - best)})
        assert blamed(verdict) == [("argmax", "kernel")]

    def test_another_choice_without_a_tie_fails(self):
        second_best = {"argmax": at_element(0, lambda best: 1)}
        verdict = check(partial(router, margin=0.01), errors=FLIPS_THE_TIE, float64_errors=second_best)
        assert blamed(verdict) == [("argmax", "kernel")]


class TestWrongOps:
    @pytest.mark.parametrize("name", ["fc/matmul", "act/tanh", "head/matmul", "act/tanh.backward"])
    @pytest.mark.parametrize("stored", [False, True])
    def test_the_wrong_op_alone_is_blamed(self, name, stored):
        verdict = check(training, errors=ANOTHER_MACHINE | {name: noise(1e-3)}, stored=stored)
        assert blamed(verdict) == [(name, "kernel")]

    def test_what_follows_a_fault_is_downstream(self):
        assert statuses(check(mlp, errors={"act/tanh": noise(1e-3)})) == {
            "fc/matmul": "passed",
            "fc.output": "passed",
            "act/tanh": "failed",
            "act.output": "downstream",
            "head/matmul": "downstream",
            "head.output": "downstream",
            "output": "downstream",
        }

    def test_a_wrong_op_fails_though_the_results_agree(self):
        assert blamed(check(with_unused_op, errors={"act/exp": noise(1e-3)})) == [("act/exp", "kernel")]

    def test_a_wrong_op_fails_in_a_changed_program(self):
        verdict = check(tanh_from_sigmoid(), mlp, errors={"act/sigmoid": noise(1e-3)})
        assert blamed(verdict) == [("act/sigmoid", "kernel")]

    def test_a_call_is_blamed_once_for_its_forward_and_its_backward(self):
        verdict = check(training, errors={"act/tanh": noise(1e-3), "act/tanh.backward": noise(0.5)})
        assert blamed(verdict) == [("act/tanh", "kernel")]

    def test_a_call_is_blamed_once_for_two_wrong_outputs(self):
        verdict = check(training, errors={"fc/matmul.backward": noise(1e-3)})
        assert blamed(verdict) == [("fc/matmul.backward", "kernel")]
        assert counts(verdict)["failed"] == 2
        assert statuses(verdict)["fc.weight.grad"] == "downstream"
        assert statuses(verdict)["head.weight.grad"] == "passed"

    def test_a_larger_fault_behind_the_first_is_listed_too(self):
        verdict = check(mlp, errors={"fc/matmul": noise(1e-4), "head/matmul": noise(0.1)})
        assert blamed(verdict) == [("fc/matmul", "kernel"), ("head/matmul", "kernel")]

    def test_only_the_golden_shows_a_fault_that_float64_shares(self):
        verdict = check(mlp, errors=ANOTHER_MACHINE, float64_errors={"act/tanh": scaled(1e-3)})
        assert blamed(verdict) == [("act/tanh", "kernel")]
        assert not verdict.findings[0].is_wrong

    def test_a_fault_that_the_golden_has_too_is_not_blamed(self):
        fault = {"act/tanh": scaled(1e-3)}
        assert blamed(check(mlp, errors=ANOTHER_MACHINE | fault, golden_errors=fault)) == []

    @pytest.mark.parametrize("number", [np.nan, np.inf])
    @pytest.mark.parametrize("stored", [False, True])
    def test_a_new_nan_or_infinity(self, number, stored):
        verdict = check(mlp, errors={"act/tanh": at_element(7, lambda x: number)}, stored=stored)
        assert blamed(verdict) == [("act/tanh", "non-finite")]

    def test_a_result_of_another_shape(self):
        verdict = check(mlp, errors={"head/matmul": lambda x: x[1:]})
        assert blamed(verdict) == [("head/matmul", "kernel")]


REFACTORS = {
    "an idle op is inserted": (mlp_with("clone", "tanh"), mlp),
    "an idle op is removed": (mlp, mlp_with("clone", "tanh")),
    "an unused op is inserted": (with_unused_op, mlp),
    "an unused op is removed": (mlp, with_unused_op),
    "one op becomes several": (tanh_from_sigmoid(), mlp),
    "two ops undo each other": (mlp_with("neg", "tanh", "neg"), mlp),
    "a product becomes a quotient": (mlp_with(("div", {"other": 3.0})), mlp_with(times(1 / 3))),
    "a default is spelled out": (mlp_with(("layer_norm", {"eps": 1e-5})), mlp_with("layer_norm")),
}


@pytest.mark.parametrize(("program", "golden"), REFACTORS.values(), ids=REFACTORS)
class TestRefactors:
    @pytest.mark.parametrize("stored", [False, True])
    def test_it_passes_with_a_note(self, program, golden, stored):
        verdict = check(program, golden, errors={"fc/matmul": OTHER_BITS}, stored=stored)
        assert blamed(verdict) == []
        assert statuses(verdict)["head/matmul"] == statuses(verdict)["output"] == "passed"
        assert len(verdict.notes) == 1

    def test_it_fails_if_strict(self, program, golden):
        [finding] = check(program, golden, strict=True).findings
        assert finding.op.scope.module == "act"
        assert finding.cause in ("structure", "arguments")

    def test_a_later_op_is_still_paired_and_blamed(self, program, golden):
        verdict = check(program, golden, float64_errors={"head/matmul": scaled(1e-3)})
        assert blamed(verdict) == [("head/matmul", "kernel")]


def test_strict_allows_other_rounding():
    assert blamed(check(training, errors=ANOTHER_MACHINE, strict=True)) == []


def test_a_later_module_may_make_up_for_an_edit():
    def two_factors(run, first, second):
        x = run.input("x", normal(8, 8))
        for path, factor in (("a", first), ("b", second)):
            with run.module(path):
                x = run.op("mul", x, other=factor)
        run.output(x)

    golden = partial(two_factors, first=3.0, second=7.0)
    assert blamed(check(partial(two_factors, first=7.0, second=3.0), golden)) == []
    assert blamed(check(partial(two_factors, first=7.0, second=3.001), golden))[0] == ("a/mul", "arguments")


def test_the_rows_of_ops_that_only_one_side_has():
    verdict = check(mlp_with("clone", "tanh"), with_unused_op)
    assert statuses(verdict)["act/clone"] == "not compared"
    assert [row.op.name for row in verdict.rows if row.status == "missing"] == ["act/exp"]


def test_ops_are_paired_by_their_inputs_when_their_order_changes():
    def branches(run, order):
        given = {name: run.input(name, normal(8, 8, seed=seed)) for seed, name in enumerate("ab")}
        made = {name: run.op("tanh", given[name]) for name in order}
        run.output(run.op("sub", made["a"], made["b"]))

    verdict = check(partial(branches, order="ba"), partial(branches, order="ab"), errors={"a": OTHER_BITS})
    assert blamed(verdict) == []
    assert set(counts(verdict)) == {"passed"}


EDITS = {
    "an op is inserted": (mlp_with("tanh", "relu"), mlp, ("act/relu", "structure")),
    "an op is removed": (mlp, mlp_with("tanh", "relu"), ("act/relu", "structure")),
    "an op is replaced": (mlp_with("sigmoid"), mlp, ("act/sigmoid", "structure")),
    "a rewrite is wrong": (tanh_from_sigmoid(2.002), mlp, ("act/mul", "structure")),
    "a factor changes": (mlp_with(times(0.501)), mlp_with(times(0.5)), ("act/mul", "arguments")),
    "a factor is no longer 1": (mlp_with(times(1.1)), mlp_with(times(1.0)), ("act/mul", "arguments")),
    "an epsilon changes": (
        mlp_with(("layer_norm", {"eps": 1e-6})),
        mlp_with(("layer_norm", {"eps": 1e-5})),
        ("act/layer_norm", "arguments"),
    ),
}


class TestChangedResults:
    @pytest.mark.parametrize(("program", "golden", "culprit"), EDITS.values(), ids=EDITS)
    @pytest.mark.parametrize("stored", [False, True])
    def test_the_edit_is_blamed(self, program, golden, culprit, stored):
        verdict = check(program, golden, errors={"fc/matmul": OTHER_BITS}, stored=stored)
        assert blamed(verdict) == [culprit]
        assert statuses(verdict)["fc/matmul"] == "passed"

    def test_the_finding_holds_the_old_and_the_new_argument(self):
        [finding] = check(mlp_with(times(0.6)), mlp_with(times(0.5))).findings
        assert finding.changes == {"other": (0.5, 0.6)}

    def test_an_edit_that_is_smaller_than_bfloat16_rounding(self):
        verdict = check(mlp_with(times(0.501)), mlp_with(times(0.5)), dtype="bfloat16")
        assert blamed(verdict) == [("act/mul", "arguments")]

    def test_swapped_operands(self):
        def difference(run, order):
            x = run.input("x", normal(8, 8))
            made = {name: run.op(name, x) for name in ("tanh", "exp")}
            run.output(run.op("sub", *(made[name] for name in order)))

        verdict = check(
            partial(difference, order=["exp", "tanh"]), partial(difference, order=["tanh", "exp"])
        )
        assert blamed(verdict) == [("sub", "structure")]

    def test_another_input(self):
        assert blamed(check(mlp, errors={"x": noise(1e-3)})) == [("fc/matmul", "inputs")]

    def test_another_weight(self):
        assert blamed(check(mlp, errors={"head.weight": noise(1e-3)})) == [("head/matmul", "parameters")]

    def test_another_state_of_the_generator(self):
        program, golden = (mlp_with(("dropout", {"generator": state})) for state in "ab")
        verdict = check(program, golden, float64_errors={"act/dropout": at_element(3, lambda x: 0.0)})
        assert blamed(verdict) == [("act/dropout", "randomness")]

    def test_a_lost_gradient(self):
        assert [finding.cause for finding in check(mlp, training).findings] == ["structure"]

    def test_an_op_that_no_longer_communicates(self):
        golden = mlp_with(("clone", {"ranks": (0, 1)}))
        verdict = check(mlp_with("clone"), golden, golden_errors={"act/clone": scaled(1.0)})
        assert blamed(verdict) == [("act/clone", "communication")]

    def test_a_missing_zero_grad(self):
        def two_steps(run, zeroes=True):
            weight = run.parameter("weight", normal(4, 4))
            for seed in (1, 2):
                if zeroes:
                    run.zero_grad()
                y = run.op("matmul", run.input("x", normal(8, 4, seed=seed)), weight)
                run.output(y)
                run.backward(run.op("sum", y))
                run.next_step()

        assert blamed(check(partial(two_steps, zeroes=False), two_steps)) == [("weight.grad", "training")]

    def test_a_lost_output_fails_and_a_new_one_is_a_note(self):
        def two_outputs(run):
            x = run.input("x", normal(8, 8))
            run.output(run.op("tanh", x), extra=run.op("exp", x))

        def one_output(run):
            run.output(run.op("tanh", run.input("x", normal(8, 8))))

        assert blamed(check(one_output, two_outputs)) == [("exp", "structure")]
        verdict = check(two_outputs, one_output)
        assert blamed(verdict) == []
        assert verdict.notes

    def test_another_mask_value_vanishes_in_a_softmax(self):
        def attention(run, value):
            mask = run.input("mask", np.triu(np.ones((8, 8), bool), 1))
            scores = run.op("masked_fill", run.input("x", normal(8, 8)), mask, value=value)
            run.output(run.op("softmax", scores))

        golden = partial(attention, value=-1e4)
        assert blamed(check(partial(attention, value=-1e9), golden, errors={"x": OTHER_BITS})) == []
        assert blamed(check(partial(attention, value=-10.0), golden)) == [("masked_fill", "arguments")]


class TestRules:
    def wrong_tanh(self, **rule):
        return check(mlp, errors={"act/tanh": noise(1e-3)}, rules=rule)

    def test_an_ignored_op_is_not_blamed(self):
        verdict = self.wrong_tanh(op="tanh", ignore=True)
        assert blamed(verdict) == []
        assert statuses(verdict)["act/tanh"] == "ignored"
        assert statuses(verdict)["head/matmul"] == "passed"

    def test_a_rule_for_another_op_does_not_help(self):
        assert blamed(self.wrong_tanh(op="matmul", ignore=True)) == [("act/tanh", "kernel")]

    def test_rel_l2_takes_the_place_of_the_automatic_limit(self):
        assert blamed(self.wrong_tanh(module="act", rel_l2=2e-3)) == []
        assert blamed(self.wrong_tanh(module="act", rel_l2=5e-4)) == [("act/tanh", "kernel")]

    def test_an_accepted_error_hides_no_later_fault(self):
        errors = {"act/tanh": noise(1e-2), "head/matmul": scaled(1e-3)}
        verdict = check(mlp, errors=errors, rules={"op": "tanh", "rel_l2": 0.1})
        assert blamed(verdict) == [("head/matmul", "kernel")]

    def test_exact_refuses_other_bits(self):
        rule = {"op": "tanh", "exact": True}
        assert blamed(check(mlp, rules=rule)) == []
        assert blamed(check(mlp, errors={"act/tanh": OTHER_BITS}, rules=rule)) == [("act/tanh", "kernel")]

    def test_a_sound_op_whose_inputs_break_its_rule(self):
        verdict = check(mlp, errors={"fc/matmul": OTHER_BITS}, rules={"op": "tanh", "exact": True})
        assert blamed(verdict) == [("act/tanh", "inputs")]

    def test_a_rule_accepts_an_edit_up_to_its_limit(self):
        golden = mlp_with(times(0.5))
        rule = {"op": "mul", "rel_l2": 0.01}
        assert blamed(check(mlp_with(times(0.501)), golden, rules=rule)) == []
        assert blamed(check(mlp_with(times(0.52)), golden, rules=rule)) == [("act/mul", "arguments")]

    def test_nothing_is_compared_if_every_op_is_ignored(self):
        assert self.wrong_tanh(ignore=True).compared == 0


class TestPorts:
    def test_other_ops_that_give_the_same_values_pass(self):
        verdict = check(tanh_from_sigmoid(), mlp, errors=ANOTHER_MACHINE, port=True)
        assert blamed(verdict) == []
        assert statuses(verdict)["act/sigmoid"] == "not compared"
        assert statuses(verdict)["act/sub"] == statuses(verdict)["output"] == "passed"

    def test_gradients_are_compared(self):
        verdict = check(training, errors=ANOTHER_MACHINE, port=True)
        assert blamed(verdict) == []
        assert statuses(verdict)["fc.weight.grad"] == "passed"

    def test_the_first_op_after_the_last_agreement_is_blamed(self):
        verdict = check(tanh_from_sigmoid(2.002), mlp, port=True)
        assert blamed(verdict) == [("act/mul", "port")]
        assert statuses(verdict)["output"] == "downstream"

    @pytest.mark.parametrize("name", ["act/tanh", "act/tanh.backward"])
    def test_a_wrong_kernel(self, name):
        assert blamed(check(training, errors={name: noise(1e-3)}, port=True)) == [(name, "kernel")]

    def test_another_weight(self):
        verdict = check(mlp, errors={"head.weight": noise(1e-3)}, port=True)
        assert blamed(verdict) == [("head/matmul", "parameters")]

    def test_another_input(self):
        assert blamed(check(mlp, errors={"x": noise(1e-3)}, port=True)) == [("fc/matmul", "inputs")]

    def test_an_epsilon_is_compared_as_a_number(self):
        program = mlp_with(("layer_norm", {"eps": 1e-7}))
        verdict = check(program, mlp_with("layer_norm"), dtype="bfloat16", port=True)
        assert blamed(verdict) == [("act/layer_norm", "arguments")]

    def test_a_lost_gradient(self):
        assert [finding.cause for finding in check(mlp, training, port=True).findings] == ["structure"]
