"""The judge of one call, on hand-built NumPy data.

Most tests give one healthy case and one fault on either side of a limit, so that the limit can move neither
way by much.
"""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from pytest_msprobe.judge.call.flat_replay import FlatReplay
from pytest_msprobe.judge.call.judge import CallJudge
from pytest_msprobe.judge.call.replay import CannotReplay, OutputPart
from pytest_msprobe.judge.rules import RuleBook, parse_rules
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.trace.records import Op, Scope, Trace, Value

EPS32, EPS16, EPS_BF16 = 2.0**-23, 2.0**-10, 2.0**-7
N = 1 << 14


class NumpyCall:
    """A ``ReplayableCall`` with one output.

    ``exact`` and each of ``ways`` is an array, or a function of the float64 inputs. Other ways are refused.
    """

    independent = weak = saturates = False

    def __init__(self, ours, exact, inputs=(), slot="out", **ways):
        self.slot = slot
        self.ours = ours
        self.inputs = {str(number): x for number, x in enumerate(inputs)}
        self.ways = {"precise": exact, **ways}
        self.reruns = 0

    def arguments(self):
        return self.inputs

    def answers(self):
        return {self.slot: self.ours}

    def undeclared_writes(self):
        return {}

    def redo(self, way, inputs=None):
        if way not in self.ways:
            raise CannotReplay(Skip.NO_OTHER_CODE)
        self.reruns += 1
        result = self.ways[way]
        if callable(result):
            result = result(*(x.astype(np.float64) for x in {**self.inputs, **(inputs or {})}.values()))
        return {} if result is None else {self.slot: result}

    def screen(self, slots, *, rough):
        return iter(())

    def parts(self):
        return iter(())


def recorded(call, name="kernel", **fields):
    """Return the op and the values that a trace would hold of the call."""
    op = Op(name, name, Scope(), outputs={call.slot: 0}, **fields)
    return op, [Value(call.ours.dtype.name, call.ours.shape)]


def judge_of(call, rule=None, **fields):
    return CallJudge(*recorded(call, **fields), call, RuleBook(parse_rules(rule, "a test"), ""))


def outcome_of(call, **fields):
    with np.errstate(all="ignore"):
        return judge_of(call, **fields).outcomes()[call.slot]


def passes(ours, exact, inputs=(), **ways):
    return outcome_of(NumpyCall(ours, exact, inputs, **ways)).ruling.passed


def values(size=N):
    """Distinct numbers whose root mean square is about 1. The first is exactly 1."""
    found = np.random.default_rng(0).uniform(0.6, 1.35, size)
    found[0] = 1
    return found


def signs(size=N, seed=1):
    return np.random.default_rng(seed).choice([-1.0, 1.0], size)


def noisy(exact, error, dtype=np.float32, seed=1):
    """Make each element wrong by ``error`` times itself, up or down, and round it."""
    return (exact * (1 + error * signs(exact.size, seed))).astype(dtype)


def first_off_by(exact, error, dtype):
    ours = exact.copy()
    ours[0] += error
    return ours.astype(dtype)


def summing(terms, size=N):
    """Inputs, taking no memory, whose shape says that each result is a sum of so many terms."""
    return [np.broadcast_to(np.int8(1), (size, terms))]


def with_bits(exact, bits):
    mantissa, exponent = np.frexp(exact)
    return np.ldexp(np.round(np.ldexp(mantissa, bits)), exponent - bits)


# ---- The L2 error


@pytest.mark.parametrize(("epsilons", "healthy"), [(10, True), (40, False)])
def test_a_float32_kernel_may_be_a_few_epsilons_off(epsilons, healthy):
    assert passes(noisy(values(), epsilons * EPS32), values()) == healthy


@pytest.mark.parametrize(("epsilons", "healthy"), [(60, True), (250, False)])
def test_a_long_sum_may_be_further_off(epsilons, healthy):
    assert passes(noisy(values(), epsilons * EPS32), values(), summing(10_000)) == healthy


@pytest.mark.parametrize(("times", "healthy"), [(2, True), (8, False)])
def test_float32_may_be_a_few_times_as_far_off_as_its_plain_form(times, healthy):
    plain = noisy(values(), 100 * EPS32, seed=2)
    assert passes(noisy(values(), times * 100 * EPS32), values(), plain=plain) == healthy


def test_a_half_kernel_may_round_three_times():
    once = (values() * 1.3).astype(np.float16).astype(np.float64)
    twice = (once * 1.17).astype(np.float16).astype(np.float64)
    assert passes((twice / 1.3 / 1.17).astype(np.float16), values())


def test_a_half_kernel_may_not_have_noise_of_a_whole_epsilon():
    assert not passes(noisy(values(), EPS16, np.float16), values())


# ---- The worst element


@pytest.mark.parametrize(("error", "healthy"), [(0.045, True), (0.15, False)])
def test_one_element_in_bfloat16(error, healthy):
    assert passes(first_off_by(values(), error, bfloat16), values()) == healthy


@pytest.mark.parametrize(("error", "healthy"), [(0.02, True), (0.05, False)])
def test_one_element_under_tf32(error, healthy):
    call = NumpyCall(first_off_by(values(), error, np.float32), values())
    assert outcome_of(call, precision="tf32").ruling.passed == healthy


@pytest.mark.parametrize(("error", "healthy"), [(7e-4, True), (4e-3, False)])
def test_one_element_of_a_long_float32_sum(error, healthy):
    assert passes(first_off_by(values(), error, np.float32), values(), summing(1_000_000)) == healthy


@pytest.mark.parametrize(("error", "healthy"), [(6e-5, True), (2.5e-4, False)])
def test_one_element_in_a_golden_of_whole_tensors(error, healthy):
    call = NumpyCall(first_off_by(values(), error, np.float32), values(), summing(1_000_000))
    op, [value] = recorded(call)
    trace = Trace()
    trace.options["store"] = "tensor"
    trace.add(value)
    replay = FlatReplay(SimpleNamespace(inputs=call.arguments, outputs=call.answers), lambda: call)
    assert replay.call_judge(op, trace).outcome("out").ruling.passed == healthy


@pytest.mark.parametrize(("error", "healthy"), [(0.09, True), (0.4, False)])
def test_one_element_of_an_ill_conditioned_op(error, healthy):
    plain = noisy(values(), 5e-3)
    assert passes(first_off_by(values(), error, np.float32), values(), plain=plain) == healthy


@pytest.mark.parametrize(("size", "healthy"), [(4, True), (16, False)])
def test_only_a_tiny_tensor_may_be_a_whole_unit_off_throughout(size, healthy):
    assert passes(np.full(size, 1 + EPS16, np.float16), np.full(size, 1 + EPS16 / 20)) == healthy


# ---- Jumps


def off_in_every(step, start, error):
    answer = values()
    answer[start::step] += error
    return answer.astype(np.float32)


def test_an_element_may_land_on_either_side_of_a_jump():
    assert passes(off_in_every(1000, 0, 0.5), values(), plain=off_in_every(1000, 0, 0.5))


@pytest.mark.parametrize(("error", "healthy"), [(8e-3, True), (3e-2, False)])
def test_a_jump_excuses_no_other_element_but_a_long_tail_does(error, healthy):
    assert passes(off_in_every(16, 1, error), values(), plain=off_in_every(16, 0, error)) == healthy


@pytest.mark.parametrize(("step", "healthy"), [(4, True), (16, False)])
def test_large_errors_in_many_elements_are_no_jumps(step, healthy):
    assert passes(off_in_every(step, 1, 0.1), values(), plain=off_in_every(step, 0, 0.1)) == healthy


# ---- Faults that the rounding of a half type hides


@pytest.mark.parametrize(("scale", "healthy"), [(1.0004, True), (1.002, False)])
def test_a_wrong_scale_in_bfloat16(scale, healthy):
    assert passes((values() * scale).astype(bfloat16), values()) == healthy


def test_a_wrong_offset_is_named():
    exact = values() * signs()
    outcome = outcome_of(NumpyCall((exact + 0.002).astype(bfloat16), exact))
    assert outcome.failed and outcome.ruling.metric == "offset error"


def test_noise_is_not_taken_for_a_bias():
    exact = values(256)
    plain = noisy(exact, 3 * EPS16, np.float16, seed=0)
    assert all(passes(noisy(exact, 5 * EPS16, np.float16, seed), exact, plain=plain) for seed in range(1, 30))


def test_a_wrong_scale_shows_through_noise():
    exact = values(1024)
    plain = noisy(exact, 3 * EPS16, np.float16, seed=0)
    assert not passes(noisy(exact * 1.0013, 3 * EPS16, np.float16), exact, plain=plain)


def test_a_wrong_scale_shows_in_two_dozen_values():
    exact = values(24)
    plain = (exact * (1 + 5 * EPS16 * np.resize([1, -1], 24))).astype(np.float16)
    assert not passes((exact * 1.01).astype(np.float16), exact, plain=plain)


def test_three_values_may_all_round_upwards():
    exact = np.array([1.0, 1.25, 1.5]) + EPS16 / 50
    assert passes((exact + EPS16).astype(np.float16), exact)


@pytest.mark.parametrize(("bits", "healthy"), [(10, True), (8, False)])
def test_lost_bits_show_beside_a_noisy_plain_form(bits, healthy):
    exact = values(64)
    plain = noisy(exact, 5 * EPS16, np.float16)
    assert passes(with_bits(exact, bits).astype(np.float16), exact, plain=plain) == healthy


def test_a_few_values_may_be_round_by_chance():
    ours = 1 + np.arange(8) / 8
    assert passes(ours.astype(np.float16), ours + 0.6 * EPS16 * np.resize([1, -1], 8))


def test_a_half_output_need_not_have_the_bits_of_a_float64_answer():
    x = np.tile(values().astype(bfloat16), 2)
    ours = (1e-6 + 4 * EPS32 * values() * signs()).astype(bfloat16)
    assert passes(ours, lambda x: x[:N] - x[N:] + 1e-6, [x])


def with_outliers(size):
    exact = values()
    exact[::64] *= size
    return exact


def test_outliers_do_not_hide_noise_in_the_other_elements():
    exact = with_outliers(100)
    ours = noisy(exact, 2 * EPS_BF16, bfloat16)
    ours[::64] = exact[::64]
    assert outcome_of(NumpyCall(ours, exact)).ruling.metric == "error beside its outliers"


def test_a_sum_may_be_equally_far_off_in_its_large_and_small_results():
    exact = with_outliers(24)
    assert passes((exact + EPS_BF16 * signs()).astype(bfloat16), exact)


@pytest.mark.parametrize(("error", "healthy"), [(8e-6, True), (3.5e-5, False)])
def test_probabilities_near_zero_have_an_absolute_error(error, healthy):
    large = np.arange(N) % 5 < 2
    exact = values() * np.where(large, 1, 1e-9)
    plain = noisy(exact, 2 * EPS_BF16, bfloat16)
    assert passes(np.where(large, exact, error * signs()).astype(bfloat16), exact, plain=plain) == healthy


@pytest.mark.parametrize(("exact", "healthy"), [(65400.0, True), (65000.0, False)])
def test_float16_may_overflow_only_right_at_its_edge(exact, healthy):
    assert passes(np.array([np.inf, 1], np.float16), np.array([exact, 1])) == healthy


# ---- Experiments on the call's own inputs


@pytest.mark.parametrize(("epsilons_of_terms", "healthy"), [(7, True), (22, False)])
def test_a_difference_may_keep_the_rounding_of_its_terms(epsilons_of_terms, healthy):
    def difference(x):
        return x[:N] - x[N:]

    terms = np.concatenate([1000 + values(), np.full(N, 1000)]).astype(np.float32)
    ours = noisy(difference(terms), 1000 * epsilons_of_terms * EPS32)
    assert passes(ours, difference, [terms]) == healthy


@pytest.mark.parametrize(("size", "healthy"), [(-5e7, True), (-2e8, False)])
def test_the_rounding_of_a_mask_excuses_nothing(size, healthy):
    terms = [np.full(N, size, np.float32)] * 2
    assert passes(noisy(values(), 0.5), lambda a, b: a - b + values(), terms) == healthy


def test_a_plain_form_that_is_exact_by_luck_is_tried_on_nearby_inputs():
    def plain(x):
        return (x.astype(np.float16) + np.float16(64)) - np.float16(64)

    x = np.round(values() * 16) / 16
    assert passes(noisy(x, 2 * EPS16, np.float16), lambda x: x, [x.astype(np.float16)], plain=plain)


@pytest.mark.parametrize(("jitter", "healthy"), [(5e-10, True), (2.5e-9, False)])
def test_a_kernel_that_is_noisy_in_float64_gets_no_wider_limit(jitter, healthy):
    runs = count()
    ours = noisy(values(), 100 * EPS32)
    assert passes(ours, lambda: values() * (1 + jitter * next(runs)), plain=ours) == healthy


@pytest.mark.parametrize(("error", "confirmed"), [(2e-7, True), (1e-6, False)])
def test_other_code_confirms_a_reference_up_to_a_float32_constant(error, confirmed):
    call = NumpyCall(values().astype(np.float32), values(), **{"other code": values() * (1 + error)})
    assert judge_of(call).is_confirmed("out") == confirmed


# ---- Arguments that are written


def step_passes(units, due, elements=N):
    """Judge a step of so many units in the last place, where ``due`` are right, in the first elements."""
    before = np.full(N, 1.5, np.float32)
    unit = EPS32 * (np.arange(N) < elements)
    return passes((1.5 + units * unit).astype(np.float32), 1.5 + due * unit, [before], slot="after.0")


@pytest.mark.parametrize(("units", "healthy"), [(4, True), (5, True), (8, False), (0, False)])
def test_a_step_within_rounding_is_judged_by_its_own_size(units, healthy):
    assert step_passes(units, due=4) == healthy


@pytest.mark.parametrize(("elements", "healthy"), [(16, True), (64, False)])
def test_a_few_updated_elements_may_all_round_the_other_way(elements, healthy):
    assert step_passes(2, due=1.4, elements=elements) == healthy


@pytest.mark.parametrize(("epsilons", "healthy"), [(2, True), (10, False)])
def test_an_argument_may_be_written_back_with_rounding(epsilons, healthy):
    before = values().astype(np.float32)
    call = NumpyCall(noisy(before, epsilons * EPS32), None, [before], slot="after.0")
    call.undeclared_writes = lambda: {"0": True}
    assert outcome_of(call).failed != healthy


# ---- The screening


def roughly_screened(epsilons, estimate):
    """A large call that is ``epsilons`` off, and whose rough part shows only ``estimate``."""
    exact = values(4 * N)
    call = NumpyCall(noisy(exact, epsilons * EPS32), exact)
    part = OutputPart("out", noisy(exact, estimate * EPS32), exact, rough=True)
    call.screen = lambda slots, rough: iter([part] if rough else [])
    return call


def test_a_rough_part_clears_a_healthy_call_without_a_rerun():
    call = roughly_screened(5, estimate=5)
    assert outcome_of(call).ruling.passed and call.reruns == 0


def test_a_rough_part_that_understates_a_fault_does_not_clear_it():
    assert outcome_of(roughly_screened(24, estimate=14)).failed


# ---- Calls that are not compared


def test_an_ignored_output_is_skipped_without_a_rerun():
    call = NumpyCall(np.zeros(3, np.float32), np.ones(3))
    assert outcome_of(call, rule={"ignore": True}).skip_reason.code is Skip.IGNORED
    assert call.reruns == 0


def test_a_norm_of_single_elements_cannot_be_blamed():
    call = NumpyCall(np.ones((3, 1), np.float32), np.zeros((3, 1)), [np.ones((3, 1), np.float32)])
    with pytest.raises(CannotReplay) as refusal:
        outcome_of(call, name="layer_norm")
    assert refusal.value.reason.code is Skip.NORM_OF_ONE_ELEMENT
