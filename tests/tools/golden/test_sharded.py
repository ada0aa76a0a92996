"""``WholeTensorJudge`` on hand-built shards: what it blames, and each constant behind its limits."""

import numpy as np
import pytest

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.tools.golden.sharded import WholeTensorJudge
from pytest_msprobe.trace.fingerprint import summarise
from pytest_msprobe.trace.records import Op, Scope, Trace, Value
from pytest_msprobe.trace.shards import ShardSummary
from tests.tools.golden.hand_built import GRADIENT, UPDATE, WEIGHT, by_name, culprit, normal, off, rule_book

WRONG_GRADIENT = ("fc.weight.grad", 0)


def one_step(gradients=GRADIENT, updates=UPDATE, initial=WEIGHT):
    """Return the tensors of one training step, by role and parameter name."""
    tensors = {}
    for name, gradient in by_name(gradients).items():
        tensors["initial", name] = initial
        tensors["gradient", name] = gradient
        tensors["parameter", name] = initial + by_name(updates).get(name, UPDATE)
    return tensors


def golden_of(tensors, dtype="float32"):
    golden = Trace()
    for (role, name), array in tensors.items():
        summary = summarise(array, dtype)
        if role == "initial":
            golden.add(Value(dtype, array.shape, summary, origin="parameter", name=name))
            continue
        outputs = {"out": golden.add(Value(dtype, array.shape, summary))}
        if role == "gradient":
            golden.append(Op(f"{name}.grad", "grad", Scope(), kind="gradient", outputs=outputs))
        else:
            golden.append(Op(name, "state", Scope(), kind="state", outputs=outputs))
    return golden


def shards_of(replicas, dtype="float32", ways=1):
    """Give each replica's tensors to ``ways`` ranks, each of which holds every ``ways``-th element."""
    shards = {rank: [] for rank in range(len(replicas) * ways)}
    for rank in shards:
        replica, part = divmod(rank, ways)
        sharers = tuple(range(replica * ways, (replica + 1) * ways)) if ways > 1 else None
        for (role, name), array in replicas[replica].items():
            own = np.where(np.arange(array.size) % ways == part, array, 0)
            sketch = summarise(own, dtype).sketch.tolist()
            nonfinite = int(np.count_nonzero(~np.isfinite(own)))
            shards[rank].append(ShardSummary(0, name, role, dtype, array.shape, sketch, nonfinite, sharers))
    return shards


def judge(*replicas, golden=None, dtype="float32", ways=1):
    trace = golden_of(golden or one_step(), dtype)
    return WholeTensorJudge(trace, shards_of(replicas, dtype, ways), rule_book()).judge()


@pytest.mark.parametrize("ways", [1, 4])
def test_the_shards_of_the_same_run_add_up_and_pass(ways):
    verdict = judge(one_step(), one_step(), ways=ways)
    assert [(row.slot, row.status) for row in verdict.rows] == [
        ("initial", "passed"),
        ("gradient", "passed"),
        ("parameter", "passed"),
    ]


def test_a_missing_shard_is_refused():
    shards = shards_of([one_step()], ways=2)
    with pytest.raises(MsprobeError, match="must name every rank"):
        WholeTensorJudge(golden_of(one_step()), {0: shards[0]}, rule_book())


@pytest.mark.parametrize(
    ("run", "name", "words"),
    [
        (one_step(initial=off(WEIGHT, 1e-3)), "fc.weight", "before the first step"),
        (one_step(off(GRADIENT, 0.01)), "fc.weight.grad", "not with the single process"),
        (one_step(np.where(GRADIENT > 2, np.nan, GRADIENT)), "fc.weight.grad", "NaN"),
        (one_step(GRADIENT[:512]), "fc.weight.grad", "only a DTensor"),
        ({("initial", "fc.weight"): WEIGHT}, "fc.weight.grad", "this run has none"),
        (one_step({"fc.weight": GRADIENT, "fc.bias": GRADIENT}), "fc.bias.grad", "the golden has none"),
    ],
)
def test_a_fault_is_blamed_once_and_explained(run, name, words):
    [finding] = judge(run).findings
    assert finding.op.name == name
    assert words in finding.detail


@pytest.mark.parametrize(("size", "blamed"), [(4e-6, None), (1.6e-5, ("fc.bias.grad", 0))])
def test_a_gradient_that_should_be_zero_may_hold_the_noise_of_the_largest(size, blamed):
    golden = one_step({"fc.weight": GRADIENT, "fc.bias": 0 * GRADIENT})
    run = one_step({"fc.weight": GRADIENT, "fc.bias": size * normal(2)})
    assert culprit(judge(run, golden=golden)) == blamed


@pytest.mark.parametrize(("size", "status"), [(1.5e-5, "not compared"), (6e-5, "failed")])
def test_an_update_is_excused_only_if_its_gradient_is_mostly_noise(size, status):
    gradients = {"fc.weight": GRADIENT, "fc.bias": size * normal(2)}
    verdict = judge(one_step(gradients, {"fc.bias": -UPDATE}), golden=one_step(gradients))
    assert (verdict.rows[-1].op.name, verdict.rows[-1].status) == ("fc.bias", status)


@pytest.mark.parametrize(("error", "blamed"), [(0.12, None), (0.5, ("fc.weight", 0))])
def test_a_parameter_may_be_off_by_a_small_share_of_its_updates(error, blamed):
    assert culprit(judge(one_step(updates=off(UPDATE, error)))) == blamed


@pytest.mark.parametrize(
    ("factor", "noise", "blamed"),
    [(1.05, 0, None), (1.2, 0, WRONG_GRADIENT), (1.15, 0.15, None), (1.3, 0.05, WRONG_GRADIENT)],
)
def test_a_clear_factor_fails_even_within_the_ceiling_of_bfloat16(factor, noise, blamed):
    assert culprit(judge(one_step(factor * off(GRADIENT, noise)), dtype="bfloat16")) == blamed


@pytest.mark.parametrize(
    ("factor", "detail"),
    [
        (2.02, "it is 2.02 times the golden, as with a sum in place of a mean"),
        (0.25, "it is 0.25 times the golden, as with a mean in place of a sum"),
        (2.08, "it is 2.08 times the golden"),
    ],
)
def test_only_a_whole_factor_is_put_down_to_the_number_of_ranks(factor, detail):
    assert judge(one_step(factor * GRADIENT)).findings[0].detail == detail


@pytest.mark.parametrize(
    ("ways", "error", "blamed"), [(2, 1.3e-5, None), (2, 2.6e-5, WRONG_GRADIENT), (1, 1.3e-5, WRONG_GRADIENT)]
)
def test_replicas_may_round_differently_only_in_a_sharded_model(ways, error, blamed):
    assert culprit(judge(one_step(), one_step(off(GRADIENT, error)), ways=ways)) == blamed


@pytest.mark.parametrize(("other_error", "rank"), [(1e-4, 1), (5e-4, None)])
def test_a_rank_is_named_only_if_the_others_are_much_closer(other_error, rank):
    replicas = [one_step(off(GRADIENT, other_error, seed=7)), one_step(off(GRADIENT, 1e-3))]
    whole_judge = WholeTensorJudge(golden_of(one_step()), shards_of(replicas), rule_book())
    assert "without an all-reduce" in whole_judge.judge().findings[0].detail
    assert whole_judge.rank == rank
