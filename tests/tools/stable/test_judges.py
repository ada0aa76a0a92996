"""The judges of precision, cancellation and repeatability, on calls that are NumPy functions."""

import ml_dtypes
import numpy as np
import pytest

from pytest_msprobe.judge.call.replay import CannotReplay
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.tools.stable.cancellation import CancellationRuling, judge_cancellation
from pytest_msprobe.tools.stable.disturb import perturb_inputs
from pytest_msprobe.tools.stable.lineage import Lineage
from pytest_msprobe.tools.stable.precision import PrecisionAndRangeJudge, RangeRuling
from pytest_msprobe.tools.stable.repeat import judge_repeatability
from pytest_msprobe.trace.records import Op, Scope, Trace, Value

NO_RULES = RuleBook((), "")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def between(low, high):
    return np.linspace(low, high, 256).astype(np.float32)


class NumpyCall:
    """A call whose true result is ``function`` of its inputs, and which has answered ``result``."""

    independent = False
    saturates = False

    def __init__(self, function, inputs, result, *, weak=False):
        self.function = function
        self.inputs = inputs
        self.result = result
        self.weak = weak

    def arguments(self):
        return self.inputs

    def answers(self):
        return {"out": self.result}

    def undeclared_writes(self):
        return {}

    def changed_since(self, recorded):
        return set()

    def overwritten_by_backward(self):
        return []

    def redo(self, way, inputs=None):
        if way in ("device", "again"):
            return self.answers()
        if way not in ("precise", "float64", "wide"):
            raise CannotReplay(Skip.OTHER, "it has no such form")
        arrays = self.inputs | dict(inputs or {})
        return {"out": self.function(*(array.astype(np.float64) for array in arrays.values()))}


class Formula:
    """Runs ops that are each correctly rounded, and collects those that the judge of cancellation blames."""

    def __init__(self):
        self.trace = Trace()
        self.lineage = Lineage(self.trace)
        self.arrays = {}
        self.blamed = []

    def tensor(self, array):
        index = self.trace.add(Value(array.dtype.name, array.shape))
        self.arrays[index] = array
        return index

    def call(self, name, function, *tensors):
        slots = {str(slot): tensor for slot, tensor in enumerate(tensors)}
        inputs = {slot: self.arrays[tensor] for slot, tensor in slots.items()}
        result = function(*(array.astype(np.float64) for array in inputs.values())).astype(inputs["0"].dtype)
        out = self.tensor(result)
        op = Op(name, name, Scope(), inputs=slots, outputs={"out": out})

        def blame(outcomes):
            for outcome in outcomes.values():
                assert outcome.failed and isinstance(outcome.ruling, CancellationRuling)
                self.blamed.append(name)

        blame(judge_cancellation(self.lineage.add(op, NumpyCall(function, inputs, result)), NO_RULES, blame))
        return out

    def one_pass_variance(self, rows):
        x = self.tensor(rows)
        mean_of_squares = self.call("mean", lambda a: a.mean(1), self.call("square", np.square, x))
        square_of_mean = self.call("square", np.square, self.call("mean", lambda a: a.mean(1), x))
        return self.call("sub", np.subtract, mean_of_squares, square_of_mean)

    def one_less_cosine(self):
        """Return a loss near zero that has lost most of its digits."""
        return self.call("rsub", lambda a: 1 - a, self.call("cos", np.cos, self.tensor(between(5e-4, 1e-3))))


@pytest.mark.parametrize(
    ("dtype", "offset", "blamed"),
    [(np.float32, 20, []), (np.float32, 50, ["sub"]), (ml_dtypes.bfloat16, 4, ["sub"])],
)
def test_a_one_pass_variance_fails_once_half_of_its_digits_are_lost(dtype, offset, blamed):
    formula = Formula()
    formula.one_pass_variance((offset + normal(64, 256)).astype(dtype))
    assert formula.blamed == blamed


@pytest.mark.parametrize(("power", "blamed"), [(1.6, []), (1.15, ["sub"])])
def test_cancellation_is_a_fault_only_if_the_data_holds_far_more_digits(power, blamed):
    """Near 1, rounding x moves ``x**power - x`` by ``power - 1`` times as much as rounding a term does."""
    formula = Formula()
    x = formula.tensor((1 + 1e-5 * normal(256)).astype(np.float32))
    formula.call(
        "sub", np.subtract, formula.call("pow", lambda a: a**power, x), formula.call("abs", np.abs, x)
    )
    assert formula.blamed == blamed


@pytest.mark.parametrize(("size", "blamed"), [(1.5e-4, []), (4e-5, ["sub"])])
def test_a_sum_with_one_computed_term_has_a_wider_limit(size, blamed):
    formula = Formula()
    formula.call(
        "sub", lambda a: a - 1, formula.call("exp", np.exp, formula.tensor(between(size, 1.3 * size)))
    )
    assert formula.blamed == blamed


def test_one_thing_computed_in_two_ways_may_differ_by_noise():
    formula = Formula()
    x = formula.tensor(between(1, 2))
    one = formula.call("mul", lambda a: a * 0.7, formula.call("mul", lambda a: a * 0.3, x))
    other = formula.call("mul", lambda a: a * 0.3, formula.call("mul", lambda a: a * 0.7, x))
    assert formula.arrays[formula.call("sub", np.subtract, one, other)].any()
    assert formula.blamed == []


@pytest.mark.parametrize(("divisor", "blamed"), [(0.25, []), (0.05, ["rsub"])])
def test_a_loss_near_zero_is_blamed_once_it_is_magnified(divisor, blamed):
    formula = Formula()
    formula.call("div", lambda a: a / divisor, formula.one_less_cosine())
    assert formula.blamed == blamed


@pytest.mark.parametrize(("added", "blamed"), [(3e-4, []), (5e-5, ["rsub"])])
def test_lost_digits_are_followed_through_a_small_epsilon_to_a_root(added, blamed):
    formula = Formula()
    formula.call("sqrt", np.sqrt, formula.call("add", lambda a: a + added, formula.one_less_cosine()))
    assert formula.blamed == blamed


@pytest.mark.parametrize(("offset", "blamed"), [(0.09, []), (0.19, ["sub"])])
def test_the_variance_of_a_quiet_channel_is_held_to_its_size_plus_a_norms_epsilon(offset, blamed):
    rows = normal(64, 256)
    rows[32:] = offset + 1e-3 * rows[32:]
    formula = Formula()
    formula.call("sqrt", np.sqrt, formula.one_pass_variance(rows.astype(np.float32)))
    assert formula.blamed == blamed


def judge_precision(call, name="my_op", phase="forward"):
    arrays = [*call.inputs.values(), call.result]
    values = [Value(array.dtype.name, array.shape) for array in arrays]
    inputs = {slot: index for index, slot in enumerate(call.inputs)}
    op = Op(name, name, Scope(), phase=phase, inputs=inputs, outputs={"out": len(inputs)})
    with np.errstate(all="ignore"):
        return PrecisionAndRangeJudge(op, values, call, NO_RULES).outcomes()["out"]


def judge_users_op(function, x, error):
    """Judge an op of the user's whose result has this relative error."""
    exact = function(x.astype(np.float64))
    result = (exact * (1 + error * normal(*exact.shape, seed=1))).astype(x.dtype)
    return judge_precision(NumpyCall(function, {"0": x}, result, weak=True))


def centre(x):
    return x - x.mean()


@pytest.mark.parametrize(
    ("function", "dtype", "offset", "healthy", "faulty"),
    [
        pytest.param(np.tanh, np.float32, 0, 1e-4, 3e-4, id="half of the digits of float32"),
        pytest.param(np.tanh, np.float16, 0, 2.5e-3, 8e-3, id="a few roundings in float16"),
        pytest.param(centre, np.float32, 1e4, 4e-3, 2e-2, id="ill-conditioned inputs"),
        pytest.param(centre, np.float16, 2000, 0.3, 1.0, id="inputs that float16 swamps"),
    ],
)
def test_a_users_op_may_lose_what_its_dtype_and_inputs_account_for(function, dtype, offset, healthy, faulty):
    x = (offset + normal(1024)).astype(dtype)
    assert judge_users_op(function, x, healthy).ruling.passed
    assert judge_users_op(function, x, faulty).failed


@pytest.mark.parametrize(("error", "passed"), [(1.8e-7, True), (5e-7, False)])
def test_the_gradient_of_a_converged_loss_may_carry_the_rounding_of_a_probability(error, passed):
    exact = np.array([[-2e-9, 1e-9, 1e-9]])
    inputs = {"grad.out": np.float32([1]), "0": np.float32([[20, 0, 0]])}
    result = (exact + np.array([[-0.5, 0.25, 0.25]]) * error).astype(np.float32)
    call = NumpyCall(lambda gradient, scores: gradient * exact, inputs, result)
    assert judge_precision(call, "cross_entropy", "backward").ruling.passed is passed


def test_an_overflow_is_ruled_out_of_range():
    call = NumpyCall(np.square, {"0": np.float16([2, 300])}, np.float16([4, np.inf]))
    outcome = judge_precision(call, "square")
    assert outcome.failed
    assert isinstance(outcome.ruling, RangeRuling)


def test_noise_changes_most_elements_but_only_in_their_last_bits():
    x = between(1, 1.2)
    noisy = perturb_inputs({"0": x}, "noise")["0"]
    assert (noisy != x).mean() > 0.6
    assert np.abs(noisy / x - 1).max() < 4e-7


class RacingCall(NumpyCall):
    """A call that has answered 1, and whose reruns give ``reruns`` and then repeat the last of those."""

    def __init__(self, reruns):
        super().__init__(None, {}, np.float32([1]))
        self.reruns = list(reruns)

    def redo(self, way, inputs=None):
        return {"out": np.float32([self.reruns.pop(0) if len(self.reruns) > 1 else self.reruns[0]])}


@pytest.mark.parametrize(
    ("reruns", "failed"),
    [
        pytest.param([1], False, id="the same bits"),
        pytest.param([1, 1.000001], True, id="the second rerun differs"),
        pytest.param([1.000001], False, id="all reruns round alike, unlike the run"),
        pytest.param([1.000001] * 5 + [1], True, id="a rare race"),
    ],
)
def test_reruns_must_agree(reruns, failed):
    outcomes = judge_repeatability(Op("sum", "sum", Scope()), RacingCall(reruns), NO_RULES, {})
    assert outcomes["out"].failed is failed
