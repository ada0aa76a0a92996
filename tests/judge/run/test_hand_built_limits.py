"""Each limit of the run judge, between a healthy case that needs it and a fault that it must not hide.

The two cases lie about a factor of 2 on either side of the limit, so that a test fails if the limit is made
4 times tighter or looser. The numbers are literal on purpose. Most tensors have at most 64 elements, which a
golden keeps whole, so their errors are exact and not a fingerprint's estimates.
"""

from functools import partial

import numpy as np
import pytest

from tests.support.traces import (
    apply_ops,
    at_element,
    blamed,
    check,
    noise,
    normal,
    scaled,
    statuses,
    uniform,
)

X = uniform(1, 2, 8, 8)
ONES = np.ones((8, 8))


def chain(*calls, x=X):
    """A program that passes one tensor through some ops."""
    return lambda run: run.output(apply_ops(run, run.input("x", x), calls))


def by(name, other):
    return name, {"other": other}


def power(exponent):
    return "pow", {"exponent": exponent}


def inheriting(error, program, golden=None, *, errors=None, **machine):
    """Check a program whose first op, a clone, stands for all the layers that have built up this error."""
    errors = {"clone": noise(error) if isinstance(error, float) else error} | (errors or {})
    return check(program, golden, errors=errors, rules={"op": "clone", "ignore": True}, **machine)


class TestValuesFromOutside:
    @pytest.mark.parametrize(
        ("dtype", "healthy", "wrong"),
        [("float64", 7e-15, 3e-14), ("float32", 4e-6, 1.5e-5), ("bfloat16", 4e-3, 1.6e-2)],
    )
    def test_a_weight_may_have_other_last_bits(self, dtype, healthy, wrong):
        def program(run):
            run.output(run.op("neg", run.parameter("weight", X)))

        assert blamed(check(program, errors={"weight": noise(healthy)}, dtype=dtype)) == []
        assert blamed(check(program, errors={"weight": noise(wrong)}, dtype=dtype)) == [("neg", "parameters")]

    @pytest.mark.parametrize(
        ("dtype", "healthy", "wrong"),
        [("float64", 5e-9, 2e-8), ("float32", 1e-3, 4e-3), ("float16", 0.05, 0.2), ("bfloat16", 0.25, 1.0)],
    )
    def test_unwatched_ops_may_drift_up_to_the_ceiling(self, dtype, healthy, wrong):
        def program(run):
            run.output(run.op("neg", run.unwatched("hidden", X)))

        assert blamed(check(program, errors={"hidden": noise(healthy)}, dtype=dtype)) == []
        assert blamed(check(program, errors={"hidden": noise(wrong)}, dtype=dtype)) == [("neg", "inputs")]

    def test_an_input_may_have_been_computed_from_an_earlier_value(self):
        def program(run):
            run.op("clone", run.input("x", X))
            run.output(run.op("neg", run.input("squared in NumPy", X**2)))

        assert blamed(inheriting(1e-4, program, errors={"squared in NumPy": noise(2e-4)})) == []
        assert blamed(inheriting(1e-4, program, errors={"squared in NumPy": noise(8e-4)})) == [
            ("neg", "inputs")
        ]

    def test_unwatched_steps_may_move_a_bias_on_noise(self):
        def program(run):
            run.next_step()
            run.output(run.op("add", run.input("x", 100 * X), run.trained("bias", np.zeros(8))))

        assert blamed(check(program, errors={"bias": lambda bias: bias + 0.025})) == []
        assert blamed(check(program, errors={"bias": lambda bias: bias + 0.1})) == [("add", "parameters")]


class TestOpsThatCanBeRerun:
    """These faults are in float64 too, so that only the distance from the golden can show them."""

    def test_rounding_on_the_same_inputs(self):
        assert blamed(check(chain("tanh"), float64_errors={"tanh": noise(1.2e-6)})) == []
        assert blamed(check(chain("tanh"), float64_errors={"tanh": noise(4.5e-6)})) == [("tanh", "kernel")]

    def test_an_op_that_damps_errors_is_examined_at_8_times_its_input_error(self):
        verdict = inheriting(1e-4, chain("clone", by("add", 100.0)), float64_errors={"add": noise(8e-4)})
        assert blamed(verdict) == [("add", "kernel")]

    def test_disturbed_inputs_tell_a_steep_op_from_a_wrong_one(self):
        assert blamed(inheriting(1e-5, chain("clone", power(30)))) == []
        verdict = inheriting(1e-5, chain("clone", "neg"), float64_errors={"neg": noise(3e-4)})
        assert blamed(verdict) == [("neg", "kernel")]

    @pytest.mark.parametrize("row", range(8))
    def test_a_tie_is_found_when_one_element_has_all_the_error(self, row):
        scores = uniform(0.9, 0.99, 8, 8)
        scores[row, :2] = 1.0, 1.0 - 7e-5
        verdict = inheriting(at_element(8 * row + 1, scaled(1e-4)), chain("clone", "argmax", x=scores))
        assert blamed(verdict) == []
        assert verdict.notes

    def test_errors_that_all_lean_one_way_add_up_in_a_sum(self):
        centred = normal(200, 200) - normal(200, 200).mean()
        program = chain("clone", "sum", x=centred + 0.01)
        run = partial(inheriting, lambda x: x + 1e-5, program, options={"store": "tensor"})
        assert blamed(run()) == []
        assert blamed(run(float64_errors={"sum": scaled(3e-3)})) == [("sum", "kernel")]

    def test_an_error_may_lie_where_the_other_operand_is_large(self):
        def program(run):
            x = run.op("clone", run.input("x", np.ones((128, 128))))
            gate = run.input("gate", at_element(5, lambda x: 1e4)(np.ones((128, 128))))
            run.output(run.op("mul", x, gate))

        run = partial(inheriting, at_element(5, scaled(1e-4)), program, options={"store": "tensor"})
        assert blamed(run()) == []
        assert blamed(run(float64_errors={"mul": scaled(8e-4)})) == [("mul", "kernel")]

    def test_an_output_that_is_mostly_noise_is_not_compared(self):
        def leaving(rest):
            return chain("clone", by("sub", 1.0), x=1 + rest * ONES)

        verdict = inheriting(1e-5, leaving(1.5e-4))
        assert blamed(verdict) == []
        assert statuses(verdict)["sub"] == "not compared"
        verdict = inheriting(1e-5, leaving(6e-4), float64_errors={"sub": lambda x: x + 1e-3})
        assert blamed(verdict) == [("sub", "kernel")]

    @pytest.mark.parametrize(("terms", "healthy", "wrong"), [(1024, 3e-5, 1.2e-4), (40_000, 2.5e-4, 1e-3)])
    def test_the_golden_may_have_lost_what_a_running_sum_can(self, terms, healthy, wrong):
        program = chain("sum", x=uniform(1, 2, terms))
        verdict = check(program, golden_errors={"sum": scaled(-healthy)})
        assert blamed(verdict) == []
        assert verdict.notes
        assert blamed(check(program, golden_errors={"sum": scaled(-wrong)})) == [("sum", "kernel")]

    def test_a_fault_of_the_golden_is_accepted_until_it_grows(self):
        run = partial(inheriting, 3e-4, chain("clone", "neg"), golden_errors={"neg": scaled(1e-3)})
        assert blamed(run(errors={"neg": scaled(1e-3)})) == []
        assert blamed(run(errors={"neg": scaled(2e-3)})) == [("neg", "kernel")]

    def test_one_eigenvector_in_a_hundred_may_change_its_sign(self):
        program = chain("eigvecs", x=normal(100, 100))
        one_flipped = np.where(np.arange(100) == 3, -1, 1)
        assert blamed(check(program, float64_errors={"eigvecs": lambda v: v * one_flipped})) == []
        assert blamed(check(program, float64_errors={"eigvecs": noise(0.05)})) == [("eigvecs", "kernel")]

    def test_a_second_fault_is_listed_at_32_times_the_error_of_the_first(self):
        verdict = check(chain("neg", "exp"), errors={"neg": noise(1e-4), "exp": noise(3.2e-3)})
        assert blamed(verdict) == [("neg", "kernel"), ("exp", "kernel")]

    def test_one_wrong_element_among_many_shows_if_tensors_are_stored(self):
        program = chain("neg", x=np.ones((400, 400)))
        verdict = check(program, errors={"neg": at_element(5, scaled(6e-4))}, options={"store": "tensor"})
        assert blamed(verdict) == [("neg", "kernel")]


class TestOpsThatCannotBeRerun:
    @pytest.mark.parametrize(
        ("dtype", "healthy", "wrong"),
        [("float64", 8e-15, 3.3e-14), ("float32", 4.5e-6, 1.8e-5), ("float16", 1.5e-3, 6e-3)],
    )
    def test_rounding_on_the_same_inputs(self, dtype, healthy, wrong):
        run = partial(check, chain("tanh"), no_replay=["tanh"], dtype=dtype)
        assert blamed(run(errors={"tanh": noise(healthy)})) == []
        assert blamed(run(errors={"tanh": noise(wrong)})) == [("tanh", "kernel")]

    def test_a_long_sum_rounds_more(self):
        run = partial(check, chain("sum", x=np.ones(250_000)), no_replay=["sum"])
        assert blamed(run(errors={"sum": scaled(1.2e-4)})) == []
        assert blamed(run(errors={"sum": scaled(5e-4)})) == [("sum", "kernel")]

    def test_it_may_amplify_the_error_of_its_input(self):
        run = partial(inheriting, 1e-5, chain("clone", power(16)), no_replay=["pow"])
        assert blamed(run()) == []
        assert blamed(run(errors={"pow": scaled(6.4e-4)})) == [("pow", "kernel")]

    def test_a_kernel_that_could_have_a_reference_is_excused_only_a_few_percent(self):
        assert blamed(inheriting(1e-3, chain("clone", power(16)), opaque=["pow"])) == []
        verdict = inheriting(4e-3, chain("clone", "neg"), errors={"neg": scaled(0.06)}, opaque=["neg"])
        assert blamed(verdict) == [("neg", "kernel")]

    @pytest.mark.parametrize(
        ("dtype", "small", "large"), [("float32", 1.2e-4, 5e-4), ("float16", 0.03, 0.12)]
    )
    def test_a_note_says_when_inherited_error_blunts_the_check(self, dtype, small, large):
        def notes(error):
            program = chain("clone", "neg", by("add", 100.0))
            return inheriting(error, program, no_replay=["neg"], dtype=dtype).notes

        assert notes(small) == []
        assert len(notes(large)) == 1


class TestStoredRuns:
    @staticmethod
    def router(run, tokens, margin):
        """All experts are alike, so the choice among them changes no result."""
        scores = uniform(1, 2, tokens, 4)
        scores[0, :2] = 3.0, 3.0 - margin
        choice = run.op("argmax", run.input("scores", scores))
        run.output(run.op("embedding", run.parameter("experts", np.ones((4, 6))), choice))

    def test_another_index_is_a_tie_only_where_one_is_likely(self):
        errors = {"scores": lambda scores: scores * (1 + 4e-6 * np.array([-1, 1, -1, 1]))}
        verdict = check(partial(self.router, tokens=128, margin=1e-6), errors=errors, stored=True)
        assert blamed(verdict) == []
        assert statuses(verdict)["argmax"] == "not compared"
        errors["argmax"] = at_element(0, lambda best: 1)
        verdict = check(partial(self.router, tokens=32, margin=0.5), errors=errors, stored=True)
        assert blamed(verdict) == [("argmax", "kernel")]

    @pytest.mark.parametrize(
        ("dtype", "error", "healthy", "wrong"),
        [("float32", 5e-6, (10, 10), (10, 30)), ("bfloat16", 2**-7, (4, 4), (4, 11))],
    )
    def test_results_must_agree_though_no_op_fails(self, dtype, error, healthy, wrong):
        def verdict(exponents):
            program = chain(*map(power, exponents), x=ONES)
            return check(program, errors={"x": scaled(error)}, dtype=dtype, stored=True)

        assert blamed(verdict(healthy)) == []
        assert [finding.cause for finding in verdict(wrong).findings] == ["drift"]

    def test_the_worst_element_of_an_elementwise_op(self):
        run = partial(check, chain("neg", x=np.ones((256, 256))), stored=True, options={"store": "tensor"})
        assert blamed(run(errors={"neg": at_element(5, scaled(7e-5))})) == []
        assert blamed(run(errors={"neg": at_element(5, scaled(2.2e-4))})) == [("neg", "kernel")]


class TestChangedArguments:
    def test_a_change_that_moves_the_result_by_a_few_last_bits(self):
        def norm(eps):
            return chain(("layer_norm", {"eps": eps}), x=np.sign(normal(1, 64)))

        assert blamed(check(norm(1.05e-5), norm(1e-5))) == []
        assert blamed(check(norm(1.2e-5), norm(1e-5))) == [("layer_norm", "arguments")]

    @pytest.mark.parametrize(
        ("error", "healthy", "wrong"), [(0.0, 8e-7, 3.2e-6), (1e-3, 8e-3, 0.032), (0.02, 0.025, 0.1)]
    )
    def test_a_number_from_item_inherits_the_error_of_small_tensors(self, error, healthy, wrong):
        def verdict(change):
            program, golden = (chain("clone", by("mul", np.pi * factor)) for factor in (1 + change, 1))
            return inheriting(error, program, golden)

        assert blamed(verdict(healthy)) == []
        assert blamed(verdict(wrong)) == [("mul", "arguments")]

    def test_a_number_of_four_digits_was_typed(self):
        def verdict(old, new):
            return inheriting(1e-3, chain("clone", by("mul", new)), chain("clone", by("mul", old)))

        assert blamed(verdict(1.2345, 1.2356)) == []
        assert blamed(verdict(1.234, 1.235)) == [("mul", "arguments")]

    @pytest.mark.parametrize(
        ("dtype", "offset", "vanished", "diluted"),
        [("float32", 8e3, 1.005, 1.001), ("float16", 256.0, 1.1, 1.025), ("bfloat16", 64.0, 1.2, 1.06)],
    )
    def test_a_change_has_vanished_only_if_it_was_far_above_rounding(self, dtype, offset, vanished, diluted):
        def verdict(factor):
            def program(run, factor):
                with run.module("scale"):
                    x = run.op("mul", run.input("x", X), other=factor)
                run.output(run.op("add", x, other=offset))

            return check(partial(program, factor=factor), partial(program, factor=1.0), dtype=dtype)

        assert blamed(verdict(vanished)) == []
        assert blamed(verdict(diluted)) == [("scale/mul", "arguments")]


def tanh_from_sigmoid(x, factor=2.0):
    """For small inputs the subtraction cancels, so this form rounds far more than tanh does."""
    return chain(by("mul", factor), "sigmoid", by("mul", 2.0), by("sub", 1.0), x=x)


class TestRewrites:
    @pytest.mark.parametrize(("dtype", "size", "wrong"), [("float32", 0.01, 2.0006), ("float16", 0.1, 2.05)])
    def test_a_rewrite_is_allowed_its_measured_rounding(self, dtype, size, wrong):
        x = size * X
        assert blamed(check(tanh_from_sigmoid(x), chain("tanh", x=x), dtype=dtype)) == []
        verdict = check(tanh_from_sigmoid(x, wrong), chain("tanh", x=x), dtype=dtype)
        assert blamed(verdict) == [("mul", "structure")]

    @pytest.mark.parametrize(
        ("dtype", "healthy", "wrong"), [("float32", 7e-7, 3e-6), ("float16", 7e-4, 3e-3)]
    )
    def test_the_golden_has_rounded_too(self, dtype, healthy, wrong):
        """The subtraction leaves a twentieth, so the last bits of the product are what counts."""
        x = -uniform(0.99, 1.01, 8, 8)
        program = chain(by("div", 3.0), by("add", 0.95 / 3), x=x)
        golden = chain(by("mul", 1 / 3), by("sub", -0.95 / 3), x=x)
        run = partial(check, program, golden, dtype=dtype)
        assert blamed(run(golden_errors={"mul": noise(healthy)})) == []
        assert blamed(run(golden_errors={"mul": noise(wrong)})) == [("div", "structure")]

    def test_a_long_sum_in_a_rewrite_rounds_more(self):
        x = uniform(1, 2, 10_000, 16)
        total = "sum", {"dim": 0}
        run = partial(check, chain("neg", total, "neg", x=x), chain(total, x=x))
        assert blamed(run(golden_errors={"sum": noise(6e-6)})) == []
        assert blamed(run(golden_errors={"sum": noise(2.4e-5)}))[0] == ("neg", "structure")

    @staticmethod
    def cancelling(rest):
        """The ops of a rewrite and of its golden, which both leave only ``rest`` of a 1."""
        return ["neg", by("add", 1 - rest), "neg"], [by("sub", 1 - rest)]

    def test_a_rewrite_may_move_an_output_by_a_quarter_of_the_ceiling(self):
        def verdict(rest):
            program, golden = (chain("clone", *calls, x=ONES) for calls in self.cancelling(rest))
            return check(program, golden, errors={"x": scaled(2**-22)})

        assert blamed(verdict(1e-3)) == []
        assert blamed(verdict(2.4e-4)) == [("neg", "structure")]

    def test_a_single_number_outside_the_model_may_lie_near_zero(self):
        def with_loss(run, calls):
            x = run.op("clone", run.input("x", np.ones(1)))
            run.output(x)
            apply_ops(run, x, calls)

        def verdict(rest):
            program, golden = (partial(with_loss, calls=calls) for calls in self.cancelling(rest))
            return check(program, golden, errors={"x": scaled(2**-22)})

        assert blamed(verdict(1e-5)) == []
        assert blamed(verdict(2.4e-6)) == [("neg", "structure")]

    @staticmethod
    def doubled(run, largest, offset=None):
        """Doubles a tensor with one large element, which a gate removes. An offset makes it a rewrite."""
        x = run.input("x", at_element(0, lambda x: largest)(X))
        with run.module("double"):
            if offset is None:
                x = run.op("mul", x, other=2.0)
            else:
                x = run.op("div", run.op("add", x, other=offset), other=0.5)
        run.output(run.op("mul", x, run.input("gate", at_element(0, lambda x: 0.0)(ONES))))

    def test_an_outlier_does_not_hide_a_wrong_rewrite(self):
        golden = partial(self.doubled, largest=150.0)
        verdict = check(partial(golden, offset=0.02), golden, dtype="float16")
        assert blamed(verdict) == [("double/add", "structure")]

    def test_a_heavy_tail_is_not_yet_an_outlier(self):
        golden = partial(self.doubled, largest=35.0)
        verdict = check(partial(golden, offset=0.001), golden, dtype="float16")
        assert blamed(verdict) == []
        assert statuses(verdict)["double.output"] == "passed"

    def test_a_fully_masked_row_does_not_hide_a_wrong_rewrite(self):
        def attention(run, *calls):
            mask = np.where(np.arange(8)[:, None] == 0, -1e9, np.zeros((8, 8)))
            x = apply_ops(run, run.input("x", X), calls)
            run.output(run.op("softmax", run.op("add", x, run.input("mask", mask))))

        def verdict(divisor):
            return check(
                lambda run: attention(run, by("div", divisor), by("div", 3.0)),
                lambda run: attention(run, by("mul", 1 / 9)),
            )

        assert blamed(verdict(3.0)) == []
        assert blamed(verdict(3.01)) == [("div", "structure")]
