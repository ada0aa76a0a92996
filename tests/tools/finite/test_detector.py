"""The detector of NaN and infinity, and its excuses, on hand-built ops."""

from types import SimpleNamespace

import numpy as np
import pytest

from pytest_msprobe.tools.finite.detector import NonFiniteDetector, NonFiniteOrigin
from pytest_msprobe.tools.finite.diagnosis import is_cured_by_lower_scale
from pytest_msprobe.tools.finite.loss_scaling import LossScaling
from pytest_msprobe.tools.finite.range_trace import summarise
from pytest_msprobe.trace.records import Op, Scope, Trace, Value

INF = np.inf
NAN = np.nan


class Run:
    """A trace that is written by hand, and whose ops are judged as they are added."""

    def __init__(self):
        self.trace = Trace()
        self.notes = []
        self.detector = NonFiniteDetector(self.trace, self.notes.append)

    def tensor(self, elements, origin="op"):
        array = np.array(elements, np.float32)
        summary = summarise(array.ravel(), array.tobytes().hex())
        return self.trace.add(Value("float32", array.shape, summary, origin))

    def judge(self, name, inputs, result, **fields):
        """Return the detail of the op's fault, or None. ``inputs`` maps slots to tensors, or lists them."""
        if isinstance(inputs, list):
            inputs = {str(slot): tensor for slot, tensor in enumerate(inputs)}
        op = Op(name, name, Scope(), inputs=inputs, outputs={"out": result}, location="m.py:1", **fields)
        origin = self.detector.judge(op, *self.detector.nonfinite_tensors(op))
        return origin and origin.detail


def test_the_op_that_makes_nan_is_blamed_and_the_next_one_is_not():
    run = Run()
    root = run.tensor([NAN, 1])
    assert run.judge("sqrt", [run.tensor([-1, 1])], root) == "turns inputs without NaN into 1 NaN"
    assert run.judge("mul", [root], run.tensor([NAN, 2])) is None


@pytest.mark.parametrize(
    ("lowest", "is_mask"),
    [
        pytest.param(-998_244_352, True, id="-1e9 in bfloat16"),
        pytest.param(-5e8, False, id="merely large"),
        pytest.param(-65_472, True, id="the lowest float16 plus a score"),
        pytest.param(-65_376, False, id="near the lowest float16"),
    ],
)
def test_only_a_mask_may_overflow_to_minus_infinity(lowest, is_mask):
    run = Run()
    detail = run.judge("add", [run.tensor([lowest, 0]), run.tensor([-200, 1])], run.tensor([-INF, 1]))
    assert detail == (None if is_mask else "turns finite inputs into 1 infinite values")


def test_a_mask_does_not_excuse_an_overflow_beside_it():
    run = Run()
    inputs = [run.tensor([-INF, 0]), run.tensor([1, -3e4])]
    assert run.judge("add", inputs, run.tensor([-INF, -3e4])) is None
    assert (
        run.judge("add", inputs, run.tensor([-INF, -INF])) == "turns finite elements into 1 infinite values"
    )


def test_nan_from_an_input_may_be_moved_but_not_computed_with():
    run = Run()
    flipped = run.tensor([1, NAN])
    assert run.judge("flip", [run.tensor([NAN, 1], "input")], flipped) is None
    assert run.judge("mul", [flipped], run.tensor([2, NAN])) == "is given NaN in an input"


def test_a_model_may_return_nan_that_it_has_filled_in_but_not_nan_from_an_input():
    run = Run()
    filled = run.tensor([NAN, NAN])
    assert run.judge("full", [], filled, arguments={"1": "nan"}) is None
    assert run.judge("output", [], filled, kind="output") is None
    assert run.notes == ["the model returns NaN that was filled in by full at m.py:1"]
    assert run.judge("output", [], run.tensor([NAN, 1], "input"), kind="output") == "is given NaN in an input"


def test_a_gradient_from_outside_is_put_down_to_a_hook_or_the_caller():
    run = Run()
    gradient = run.tensor([INF, 1], "input")
    detail = run.judge("mul", {"grad.out": gradient}, run.tensor([INF, 2]), phase="backward")
    assert detail == "is given a gradient with infinity by a hook or by the caller"


@pytest.mark.parametrize(("gain", "cured"), [(2**25, True), (2**27, False)])
def test_a_lower_scale_cures_an_overflow_unless_the_op_magnifies_beyond_all_reason(gain, cured):
    call = SimpleNamespace(
        inputs=lambda: {"grad.out": np.array([1024.0, 1.0])},
        rerun=lambda way, inputs: {"grad.0": inputs["grad.out"] * gain},
    )
    origin = NonFiniteOrigin("grad.0", Value("float16", (2,)), "overflows")
    assert is_cured_by_lower_scale(origin, call) is cured


@pytest.mark.parametrize(
    ("skips", "expected"), [(20, None), (40, ("overflow", "the loss scaler skipped the last 40 steps"))]
)
def test_a_scaler_has_time_to_come_down_from_its_first_scale(skips, expected):
    scaling = LossScaling()
    scaling.note_backward()
    scaling.note_scaler_check([], [])
    for _ in range(skips):
        scaling.hold("overflow", [], doubtful=False)
        scaling.note_scaler_check([], [])
    assert scaling.unexcused_fault() == expected
