"""The monitor's alarms, on hand-built tensors. Each limit has a healthy case below it and a fault above."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_msprobe.frameworks.optimizers import UpdateSettings
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.tools.monitor.alarms import Alarms
from pytest_msprobe.tools.monitor.log import SampleLog
from pytest_msprobe.tools.monitor.samples import compute_tensor_stats
from pytest_msprobe.tools.monitor.stalls import StallDetector, find_empty_moment
from pytest_msprobe.tools.monitor.updates import UpdateWatcher


def full(value, dtype=np.float32):
    return np.full(4, value, dtype)


def new_log(weights=None, *, optimized=()):
    """Return a log for a model that is a dict of NumPy arrays."""
    follower = SimpleNamespace(
        may_skip=True,
        unscaled_by=1.0,
        location=lambda: "train.py:1",
        read=lambda array: array,
        parameters=lambda: weights,
        optimized=lambda: set(optimized),
        rates=lambda names: dict.fromkeys(names, UpdateSettings(0.1)),
        state=dict,
    )
    return SampleLog(follower, Alarms(RuleBook((), "")))


def add(log, kind, name, value):
    array = full(value)
    return log.add(log.make_sample(kind, name, log.gradient_place(name), array, compute_tensor_stats(array)))


def faults(log):
    return [(finding.cause, finding.slot) for finding in log.alarms.verdict(log.samples).findings]


def faults_of_sizes(sizes, kind="gradient", peers=1.0):
    """Give the tensor "w" these sizes, one in each step, beside three steady tensors."""
    log = new_log()
    for size in sizes:
        tensors = {"a": peers, "b": peers, "w": size, "c": peers}
        log.alarms.check_growth([add(log, kind, name, value) for name, value in tensors.items()])
        log.next_step()
    return faults(log)


STEADY = [1] * 10
NOISE = [1e-6] * 10


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param([*STEADY, 3, 3, 3, 3], id="it trebles"),
        pytest.param([*STEADY, 6, 6, 1], id="two hard batches"),
        pytest.param([*STEADY, 16, 1], id="a last batch of one sample"),
        pytest.param([10, 10, 10, 1, 1, 1, 1, 1, 1, 1] * 3, id="large batches recur"),
        pytest.param([0.01, 1, 1, 1, 1, 1, 1], id="the first steps swing"),
        pytest.param([*NOISE, 0.02, 0.02, 0.02], id="noise wakes up"),
    ],
)
def test_healthy_gradients_do_not_jump(sizes):
    assert faults_of_sizes(sizes) == []


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param([*STEADY, 6, 6, 6], id="lasting"),
        pytest.param([*STEADY, 30, 1], id="once"),
        pytest.param([100] * 5 + [1] * 12 + [8] * 3, id="after a large start is forgotten"),
        pytest.param([*NOISE, 0.1, 0.1, 0.1], id="from noise to a tenth of its peers"),
    ],
)
def test_a_gradient_that_jumps_is_blamed(sizes):
    assert faults_of_sizes(sizes) == [("jump", "w")]


@pytest.mark.parametrize(("peers", "healthy", "faulty"), [(1.0, 0.6, 2.0), (1e-4, 0.02, 0.1)])
def test_an_activation_that_starts_near_zero_may_catch_up_but_not_overshoot(peers, healthy, faulty):
    assert faults_of_sizes(NOISE + [healthy] * 3, "activation", peers) == []
    assert faults_of_sizes(NOISE + [faulty] * 3, "activation", peers) == [("jump", "w")]


def test_a_jump_is_blamed_on_the_first_tensor_that_has_a_real_part_in_it():
    log = new_log()
    for a, b, c in [(1, 1, 1)] * 10 + [(3, 15, 100)]:
        tensors = {"a": a, "b": b, "c": c, "d": 1, "e": 1}
        log.alarms.check_growth([add(log, "gradient", name, value) for name, value in tensors.items()])
    assert faults(log) == [("jump", "b")]


@pytest.mark.parametrize(
    ("value", "expected"), [(5e11, []), (2e12, [("huge", "w")]), (np.nan, [("non-finite", "w")])]
)
def test_huge_and_nonfinite_values(value, expected):
    log = new_log()
    add(log, "activation", "w", value)
    assert faults(log) == expected


def test_masks_are_left_out_of_the_statistics_and_large_values_are_not():
    assert compute_tensor_stats(np.float32([1, -10_000, -np.inf]), masks=True).peak == 1
    assert compute_tensor_stats(np.float32([1, -5000]), masks=True).peak == 5000
    assert compute_tensor_stats(np.float32([1e6, -2e6]), masks=True).peak == 2e6


@pytest.mark.parametrize(
    ("steps", "fails"),
    [("s" * 16 + "u", False), ("s" * 30 + "u", True), ("ussssu", False), ("u" + "s" * 10 + "u", True)],
)
def test_a_loss_scaler_may_skip_only_a_few_steps_in_a_row(steps, fails):
    """Each "s" is a skipped step, and each "u" an update."""
    log = new_log()
    for step in steps:
        if step == "s":
            add(log, "micro_gradient", "w", np.inf)
        else:
            log.alarms.note_update()
        log.next_step()
    assert faults(log) == ([("non-finite", "w")] if fails else [])


def stalls_of(weights, settings, gradient=1.0, moments=None):
    """Return the stalls of a parameter that takes these values, one after each update."""
    detector = StallDetector()
    log = new_log()
    for before, after in pairwise(weights):
        sample = add(log, "gradient", "w", gradient)
        detector.note_update(sample, full(gradient), full(before), full(after), moments or {}, settings)
    return detector.conclude()


@pytest.mark.parametrize(
    ("weights", "stalled_updates"),
    [
        pytest.param([1, *[2] * 6, 3], [], id="a pause of 5"),
        pytest.param([1, *[2] * 13, 3], [12], id="a pause of 12"),
        pytest.param([1, 2, 2, 2], [], id="the run ends in a pause of 2"),
        pytest.param([1, *[2] * 5], [4], id="the run ends in a pause of 4"),
        pytest.param([1, *[2] * 5, *[3] * 5], [], id="it has paused as long before"),
        pytest.param([1, 1], [1], id="it never moves"),
    ],
)
def test_pauses(weights, stalled_updates):
    assert [stall.updates for stall in stalls_of(weights, UpdateSettings(0.1))] == stalled_updates


@pytest.mark.parametrize(
    ("gradient", "moments", "too_small", "large_enough"),
    [
        pytest.param(1e-3, None, 5e-4, 2e-3, id="SGD"),
        pytest.param(100.0, None, 5e-5, 2e-4, id="a gradient that may be clipped"),
        pytest.param(1.0, {"exp_avg": full(1), "exp_avg_sq": full(1)}, 1.6e-5, 6.4e-5, id="Adam"),
    ],
)
def test_a_weight_must_move_only_if_the_step_is_well_above_its_rounding(
    gradient, moments, too_small, large_enough
):
    assert not stalls_of([1, 1], UpdateSettings(too_small), gradient, moments)
    assert stalls_of([1, 1], UpdateSettings(large_enough), gradient, moments)


def test_weight_decay_alone_is_no_movement():
    settings = UpdateSettings(0.1, decay=0.1)
    [stall] = stalls_of([1, 0.99 + 1.2e-7], settings)
    assert stall.decays
    assert not stalls_of([1, 0.99 + 5e-7], settings)


@pytest.mark.parametrize(
    ("dtype", "too_small", "large_enough"), [(np.float16, 0.5, 1.0), (np.float32, 7e-17, 1.5e-16)]
)
def test_a_moment_may_stay_zero_only_if_its_share_of_the_gradient_underflows(dtype, too_small, large_enough):
    moments = {"exp_avg_sq": full(0, dtype)}
    assert find_empty_moment(full(too_small), moments) is None
    assert find_empty_moment(full(large_enough), moments) == "exp_avg_sq"


@pytest.mark.parametrize(("resets", "expected"), [(1, []), (4, [("stuck", "reset")])])
def test_a_weight_that_is_always_put_back_is_stuck(resets, expected):
    weights = {"learns": full(1), "reset": full(1)}
    log = new_log(weights, optimized=weights)
    watcher = UpdateWatcher(log, frozenset())
    watcher.begin()
    for _ in range(resets + 1):
        weights["reset"] = full(1)
        watcher.before_update({name: full(1) for name in weights})
        for weight in weights.values():
            weight -= 0.1
        watcher.after_update()
        log.next_step()
    watcher.conclude(optimized=True)
    assert faults(log) == expected


@pytest.mark.parametrize(("gradient", "expected"), [(5e-4, []), (2e-3, [("stuck", "still")])])
def test_without_an_optimizer_only_a_faint_gradient_excuses_a_weight_that_stays(gradient, expected):
    weights = {"learns": full(1), "still": full(1)}
    log = new_log(weights)
    watcher = UpdateWatcher(log, frozenset())
    watcher.begin()
    watcher.note_micro_gradient(add(log, "micro_gradient", "learns", 1.0))
    watcher.note_micro_gradient(add(log, "micro_gradient", "still", gradient))
    weights["learns"] -= 0.1
    watcher.conclude(optimized=False)
    assert faults(log) == expected
