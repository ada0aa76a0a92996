"""Checks around code under torch.compile, which runs as it is shipped."""

import dataclasses
import itertools
import random
import shutil
from collections import Counter

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from fixtures.compiled_models import Net, program
from fixtures.compiler_faults import remembering, too_large, widening
from pytest_msprobe import MsprobeError, record
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.tools.compiled.follow_up import follow_up
from pytest_msprobe.tools.debugger.recording import setup_for
from pytest_msprobe.tools.golden import check as golden
from pytest_msprobe.trace.options import Options
from tests.support.in_process import op_names, report_of
from tests.support.project import ROOT

CALLS = Counter()


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def no_search(monkeypatch):
    """The search for the node takes seconds, and has tests of its own."""
    monkeypatch.setattr("pytest_msprobe.tools.compiled.follow_up._name_node", lambda *_, **__: None)


def recorded(path, model, step, **options):
    with record(path, model, **options):
        step()
    return path


def against(path, model, step, **options):
    torch.compiler.reset()
    setup = dataclasses.replace(setup_for(Options.parse(options), None), follow_up=follow_up)
    return report_of(golden.make_judging_check(model, setup, path, Baseline(), strict=False), step)


def culprit(report):
    fault = report.to_dict()["culprit"]
    return fault and (fault["name"], fault["phase"], fault["stage"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "level"),
    [(way, "mix") for way in ("function", "during", "in place", "part", "break", "step")]
    + [("module", "kernel")],
)
def test_watching_changes_no_bit_and_compiles_nothing_more(msprobe, way, level):
    def run(check):
        torch.compiler.reset()
        counters.clear()
        model, step = program(way, widening if way != "step" else "eager")
        results = []
        if check:
            report = report_of(check(model, level=level), lambda: results.append(step()))
            assert report.passed
            assert not report.verdict.coverage.skipped
            assert any(name.endswith("compiled") for name in op_names(report))
        results += [step() for _ in range(2 - len(results))]
        return [*results, *model.state_dict().values()], counters["frames"]["total"]

    (wanted, frames), (got, watched_frames) = run(None), run(msprobe.shadow)
    assert all(map(torch.equal, wanted, got))
    assert frames == watched_frames > 0


def counted(x):
    CALLS["helper"] += 1
    return x


def test_the_eager_form_repeats_no_side_effect(msprobe, capsys):
    log, numbers, ticks, calls = [], iter(range(1, 9)), itertools.count(), 0

    class Stateful(nn.Linear):
        count = 0

        def forward(self, x, cache):
            nonlocal calls
            calls += 1
            Stateful.count += 1
            cache["keys"] = torch.cat([cache["keys"], x])
            cache["total"] += x.sum()
            print("called")
            hidden = checkpoint(super().forward, counted(x), use_reentrant=False)
            hidden.register_hook(lambda _: log.append("backward"))
            return (
                hidden * next(numbers) * random.random() * torch.rand(4) + next(ticks) + cache["keys"].sum()
            )

    CALLS.clear()
    model, x, cache = (
        torch.compile(Stateful(4, 4), backend="eager"),
        torch.ones(2, 4),
        {"keys": torch.ones(0, 4)},
    )
    cache["total"] = torch.zeros(())
    with msprobe.shadow(model) as check:
        for _ in range(2):
            model(x, cache).sum().backward()
    assert not check.report.verdict.coverage.skipped
    assert (calls, Stateful.count, CALLS["helper"], len(log), next(ticks), next(numbers)) == (
        2,
        2,
        2,
        2,
        2,
        3,
    )
    assert (len(cache["keys"]), cache["total"]) == (4, 16)
    assert capsys.readouterr().out == "called\n" * 2


@pytest.mark.parametrize(
    ("way", "phase", "name"), [("part", "forward", "1.act"), ("module", "backward", "act")]
)
def test_a_mismatch_names_the_stage_and_the_node(msprobe, way, phase, name):
    model, step = program(way, too_large(phase))
    report = report_of(msprobe.shadow(model), step)
    assert culprit(report) == (f"{name}/gelu", phase, "backend")
    assert report.to_dict()["repro"]
    compiled_frames = counters["frames"]["total"]
    step()
    assert counters["frames"]["total"] == compiled_frames > 0  # the search has left the caches alone


def test_a_number_from_an_earlier_call(msprobe):
    def capped(x, limit):
        return (x * limit).clamp(max=limit)

    fast, x = torch.compile(capped, backend=remembering, dynamic=True), torch.arange(-9, 9)
    report = report_of(msprobe.shadow(), lambda: [fast(x, limit) for limit in (4, 4, 2)])
    assert culprit(report) == ("clamp", "forward", "backend")
    assert "is given 2, and computes with 4" in report.verdict.findings[0].detail


def test_a_change_that_dynamo_has_no_guard_for(msprobe):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(2, 4)
    fast = torch.compile(model, backend="eager")
    fast(x)
    model[1].register_forward_hook(lambda *given: given[-1] * 2)
    assert culprit(report_of(msprobe.shadow(model), lambda: fast(x))) == ("compiled", "forward", "dynamo")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_golden_judges_compiled_and_eager_runs_alike(tmp_path, no_search, dtype):
    of_compiled = recorded(tmp_path / "compiled.msprobe", *program("module", "eager", dtype))
    of_eager = recorded(tmp_path / "eager.msprobe", *program("module", None, dtype))
    assert against(of_compiled, *program("module", None, dtype)).passed
    for path in (of_compiled, of_eager):
        assert against(path, *program("module", widening, dtype)).passed
        report = against(path, *program("module", too_large("backward"), dtype))
        assert culprit(report)[:2] == ("compiled.backward", "backward")


def test_a_golden_sees_a_change_within_compiled_code(tmp_path, no_search):
    path = recorded(tmp_path / "run.msprobe", *program("module", "eager"))
    model, step = program("module", "eager")
    model.act.approximate = "tanh"
    assert culprit(against(path, model, step))[:2] == ("compiled", "forward")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["module", "function", "break", "step"])
def test_a_released_golden_holds_the_eager_ops(tmp_path, no_search, way):
    path = tmp_path / "old.msprobe"
    shutil.copy(ROOT / f"fixtures/goldens/eager/{way}.msprobe", path)
    assert against(path, *program(way, "eager" if way == "step" else widening)).passed
    assert culprit(against(path, *program(way, too_large("forward"))))[:2] == ("compiled", "forward")


def own_draws(backend):
    """Like Inductor, it does not draw eager mode's random numbers."""

    def compile_graph(graph, inputs):
        compiled = backend(graph, inputs)
        draws = any("dropout" in node.name or "drop" in str(node.target) for node in graph.graph.nodes)
        return lambda *args: (torch.rand(int(draws)), compiled(*args))[1]

    return compile_graph


@pytest.mark.parametrize("phase", [None, "forward"])
def test_other_random_numbers_hide_no_fault(msprobe, phase):
    model, step = program("dropout", own_draws(too_large(phase)))
    assert culprit(report_of(msprobe.shadow(model), step)) == (phase and ("act/gelu", phase, "backend"))


def test_a_filter_that_looks_inside_still_has_the_compiler_checked(msprobe):
    model, step = program("module", too_large("forward"))
    report = report_of(msprobe.shadow(model, modules="first"), step)
    assert "first/linear" in op_names(report)
    assert culprit(report) == ("act/gelu", "forward", "backend")


def test_a_value_saved_within_compiled_code(tmp_path):
    with record(tmp_path / "run.msprobe") as check:

        @torch.compile(backend="eager")
        def forward(x):
            check.save(x.sin(), "inner")
            return x.cos()

        forward(torch.ones(3))
    assert "inner" in {row["name"] for row in check.report.to_dict()["ops"]}


def test_finite_names_the_op_within(msprobe):
    fast = torch.compile(lambda x: (x - 2).log() + 1, backend="eager")
    assert culprit(report_of(msprobe.finite(), lambda: fast(torch.ones(3)))) == ("log", "forward", "eager")


def test_stable_and_compare_see_a_wrong_result(msprobe, no_search):
    model, step = program("module", too_large("forward"))
    assert report_of(msprobe.stable(model), step).culprit.op == "compiled"
    eager = Net()
    with pytest.raises(AssertionError, match="compiled"):
        msprobe.compare(
            torch.compile(eager, backend=too_large("forward")), (torch.randn(8, 16),), reference=eager
        )


def test_a_compiled_adam_rounds_its_bias_correction(msprobe):
    weight = nn.Parameter(torch.zeros(32))
    weight.grad = torch.randn(32)
    step = torch.compile(torch.optim.Adam([weight]).step, backend="eager")
    assert report_of(msprobe.shadow(), step).passed
    assert weight.all()


def test_a_monitor_follows_a_compiled_optimizer(msprobe):
    model, x = nn.Linear(4, 4), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    forward, update = torch.compile(model, backend="eager"), torch.compile(optimizer.step, backend="eager")

    def step():
        forward(x).sum().backward()
        update()

    step()
    with torch.compiler.set_stance("fail_on_recompile"):
        report = report_of(msprobe.monitor(model, optimizer), lambda: [step(), step()])
    assert "keeps its old gradient" in report.verdict.findings[0].headline


@torch.library.custom_op("compiled_code::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2.2


twice.register_fake(torch.empty_like)


def test_a_reference_holds_within_compiled_code(msprobe):
    fast = torch.compile(lambda x: twice(x).sin(), backend="eager")
    with pytest.raises(MsprobeError, match=r'register_reference\("twice"'), msprobe.shadow(name="without"):
        fast(torch.randn(8))
    msprobe.register_reference(twice, lambda x: x * 2)
    assert culprit(report_of(msprobe.shadow(), lambda: fast(torch.randn(8)))) == ("twice", "forward", "eager")
