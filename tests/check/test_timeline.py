"""--msprobe-trace. No test rests on how long anything takes: they look at what lies within what."""

import json
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from pytest_msprobe.check import chrome_trace
from pytest_msprobe.check.timeline import Timeline
from pytest_msprobe.frameworks.torch.capture.timing import events_to_activities
from pytest_msprobe.trace.records import Op, Scope
from pytest_msprobe.trace.stopwatch import Activity, OpTimeSpans, Stopwatch, TimeSpan
from tests.frameworks.torch.test_simulated_npu import ON_DEVICE
from tests.support.timelines import encloses, kernels_of, load, named, times, traced

STEP = """
    def step(model, device="cpu"):
        model(torch.randn(8, 32).to(device)).sum().backward()
"""
GOLDEN = (
    STEP
    + """
    def test(msprobe):
        model = nn.Sequential(MLP(), nn.Dropout()).to(device := os.environ.get("DEVICE", "cpu"))
        with msprobe.golden(model, level=os.environ.get("LEVEL", "mix")):
            step(model, device)
"""
)


def test_a_golden_check(project):
    project.write(GOLDEN).record()
    goldens = project.goldens()
    assert set(times(project.check()).values()) == {None}
    assert not (project.path / "out/timelines").exists()
    for flags in (["--msprobe-golden"], []):
        [(report, slices)] = traced(project, *flags).values()
        assert project.goldens() == goldens
        assert report["notes"] == []
        ops, modules = named(slices, "op"), named(slices, "module")
        assert times(report) == {name: op["args"]["time"] for name, op in ops.items()}
        assert all(times(report).values())
        assert encloses(modules["0.fc1"], ops["0.fc1/linear"])
        assert encloses(modules["0"], modules["0.fc1"])
        assert encloses(modules["Sequential.backward"], ops["0.act/gelu.backward"])
        assert not encloses(modules["Sequential"], ops["sum"])
        assert kernels_of(slices, "0.act/gelu") == ["aten::gelu"]
        assert "aten::gelu_backward" in kernels_of(slices, "0.act/gelu.backward")
        assert kernels_of(slices, "0.fc2/linear.backward").count("aten::mm") == 2
        assert "aten::copy_" in named(slices, "copy")
    assert {row["error"] for row in report["ops"]} <= {0, None}
    text = next(project.path.glob("out/timelines/*")).read_text()
    assert not any(
        word in text for word in (str(project.path), f"{Path.home()}/", f'"{socket.gethostname()}"')
    )
    page = (project.path / "out/report.html").read_text()
    columns = json.loads(page.partition('"application/json">')[2].partition("</script>")[0])
    expected = [row["time"] or 0 for row in report["ops"]]
    assert [time or 0 for time in columns["time"]] == pytest.approx(expected, rel=0.01)


def test_the_kernel_level(project):
    [(report, slices)] = traced(project.write(GOLDEN), "--msprobe-golden", LEVEL="kernel").values()
    assert all(times(report).values())
    [name] = (name for name in times(report) if name.endswith("gelu_backward"))
    assert kernels_of(slices, name) == ["aten::gelu_backward"]


def test_each_check_has_a_file_without_its_reruns(project):
    project.write(
        STEP
        + """
    def test(msprobe):
        model = MLP()
        for check in (msprobe.shadow, msprobe.finite, msprobe.stable):
            with check(model):
                step(model)
        report = msprobe.compare(model, torch.randn(8, 32), target="float64", backward=True)
        assert (report.to_dataframe().query("kind == 'op'").time > 0).all()
    """
    )
    found = traced(project)
    assert len(found) == 4
    for _, slices in found.values():
        names = [event["name"] for event in slices]
        assert [names.count(name) for name in ("act/gelu", "aten::gelu", "aten::gelu_backward")] == [1, 1, 1]
    assert all(times(found["test-shadow"][0]).values())


def test_nested_checks_and_the_tests_own_profiler(project):
    project.write(
        STEP
        + """
    from torch.profiler import profile, schedule

    def gelus(profiler):
        return sum(event.name == "aten::gelu" for event in profiler.events())

    def test_nested(msprobe):
        with msprobe.finite(model := MLP()), msprobe.shadow(model):
            step(model)

    def test_around(msprobe):
        with profile() as profiler, msprobe.finite(model := MLP()):
            step(model)
        assert gelus(profiler) == 1

    def test_later(msprobe):
        with msprobe.finite(model := MLP()):
            step(model)
            (profiler := profile()).start()
            step(model)
        profiler.stop()
        assert gelus(profiler) == 1

    def test_scheduled(msprobe):
        with profile(schedule=schedule(wait=1, warmup=1, active=1)) as profiler:
            for last in (False, False, True):
                with msprobe.finite(model := MLP()):
                    step(model)
                last or profiler.step()
        assert gelus(profiler) == 1

    def test_legacy(msprobe):
        with msprobe.finite(model := MLP()), torch.autograd.profiler_legacy.profile() as profiler:
            step(model)
        assert "aten::gelu" in [event.name for event in profiler.function_events]

    def test_ended(msprobe):
        with profile(schedule=schedule(wait=1, warmup=1, active=1)) as profiler:
            profiler.step()
        with msprobe.finite(model := MLP()):
            step(model)
    """
    )
    found = traced(project)
    assert all(named(slices, "op")["act/gelu.backward"]["dur"] for _, slices in found.values())
    assert "the enclosing check has the profiler" in found["test_nested-shadow"][0]["notes"][0]
    assert kernels_of(found["test_nested-finite"][1], "act/gelu") == ["aten::gelu"]
    for name in ("test_around-finite", "test_later-finite"):
        assert "a profiler of its own" in found[name][0]["notes"][0]
    for name in ("test_later-finite", "test_ended-finite"):
        assert kernels_of(found[name][1], "act/gelu") == ["aten::gelu"]


@pytest.mark.parametrize("method", ["start", "stop"])
def test_a_profiler_that_fails(project, monkeypatch, method):
    stop = torch.profiler.profile.stop

    def broken(profiler):
        if method == "stop":
            stop(profiler)
        raise RuntimeError("no")

    monkeypatch.setattr(torch.profiler.profile, method, broken)
    [(report, slices)] = traced(project.write(GOLDEN), "--msprobe-golden").values()
    assert report["notes"] == [
        "timeline: torch.profiler failed (RuntimeError), so times are the host's alone"
    ]
    assert all(times(report).values())
    assert not named(slices, "kernel")


def test_a_block_that_raises_and_a_folder_that_cannot_be_made(project):
    name = '"</script>\u00e9'
    project.write(
        f"""
        def test(msprobe):
            model = nn.ModuleDict({{{name!a}: nn.ReLU()}})
            with msprobe.shadow(model):
                model[{name!a}](torch.ones(3))
                assert not CHANGED
        """
    )
    project.run("--msprobe-trace", changed=True).assert_outcomes(failed=1)
    [file] = project.path.glob(".msprobe/timelines/*")
    assert f"{name}/relu" in named(load(file), "op")
    assert not torch.autograd._profiler_enabled()
    (project.pytester.mkdir("out") / "timelines").touch()
    result = project.run("--msprobe-trace", "--msprobe-out=out")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*cannot write the timeline*"])


def test_ranks(project):
    project.write(
        """
        def run(msprobe):
            with msprobe.golden():
                torch.distributed.all_reduce(torch.ones(4).exp())

        def test(msprobe):
            msprobe.spawn(run)
        """
    )
    found = traced(project, "--msprobe-golden")
    assert found.keys() == {"test-rank0", "test-rank1"}
    for report, slices in found.values():
        assert times(report)["all_reduce"]
        assert named(slices, "collective")["gloo:all_reduce"]["track"] == "collectives"


def test_our_own_work_is_cut_out():
    """The op is interrupted from 400 to 600, and another thread's op runs while we work."""
    stopwatch, op, other = Stopwatch([]), Op("a", "a", Scope()), Op("b", "b", Scope())
    stopwatch.ours = [TimeSpan(0, 100, 1), TimeSpan(400, 600, 1), TimeSpan(800, 2000, 1), TimeSpan(0, 1, 2)]
    stopwatch.charges = {
        1: OpTimeSpans(op, [TimeSpan(100, 800, 1)]),
        2: OpTimeSpans(other, [TimeSpan(1000, 1500, 2)]),
    }
    seen = {"first": (150, 350), "wrapper": (120, 790), "ours": (450, 500), "second": (650, 750)}
    stopwatch.activities = [Activity(name, "kernel", *span, 1) for name, span in seen.items()]
    timeline = Timeline(stopwatch)
    assert [timed.seconds for timed in timeline.ops] == [300e-9, 500e-9]
    events = chrome_trace.render(timeline, {}, "")["traceEvents"]
    slices = {event["name"]: (event["ts"], event["dur"]) for event in events if event["ph"] == "X"}
    assert slices == {"a": (0, 0.3), "first": (0, 0.2), "second": (0.2, 0.1), "b": (0.3, 0.5)}


def test_a_cuda_kernel_belongs_to_the_op_that_launched_it():
    def event(name, start, end, own, linked=0, device=DeviceType.CPU):
        facts = {"name": name, "start_ns": start, "duration_ns": end - start, "device_type": device}
        facts |= {"correlation_id": own, "linked_correlation_id": linked, "is_user_annotation": False}
        facts |= {"device_index": 0, "device_resource_id": 1}
        return SimpleNamespace(**{key: lambda value=value: value for key, value in facts.items()})

    stopwatch = Stopwatch([])
    stopwatch.ours, stopwatch.charges = (
        [TimeSpan(200, 900, 1)],
        {0: OpTimeSpans(Op("a", "a", Scope()), [TimeSpan(0, 200, 1)])},
    )
    stopwatch.activities += events_to_activities(
        [
            event("aten::mm", 100, 150, 1),
            event("cudaLaunchKernel", 110, 120, 2, 1),
            event("aten::copy_", 210, 800, 2),
            event("sgemm", 300, 700, 2, 1, DeviceType.CUDA),
            event("Memcpy DtoH", 700, 790, 3, 2, DeviceType.CUDA),
        ]
    )
    timeline = Timeline(stopwatch)
    assert [(seen.name, seen.stream) for seen, _ in timeline.activities] == [
        ("aten::mm", ""),
        ("sgemm", "cuda:0 stream 1"),
    ]
    assert timeline.ops[0].seconds == 400e-9


class TestMspti:
    __test__ = ON_DEVICE

    def test_kernels_and_collectives(self, project):
        project.write(
            STEP
            + """
    def test(msprobe):
        with msprobe.shadow(model := MLP().to("npu")):
            step(model, "npu")
            with __import__("mspti").activity("communication", "hcom_allReduce"):
                pass
    """
        )
        [(report, slices)] = traced(project).values()
        on_device = [event for event in slices if event["track"] == "npu:0 stream 2"]
        assert kernels_of(on_device, "act/gelu.backward") == ["gelu_backward"]
        assert times(report)["act/gelu"] == pytest.approx(named(on_device, "kernel")["gelu"]["dur"] / 1e6)
        assert [event["name"] for event in on_device].count("gelu") == 1
        assert list(named(on_device, "collective")) == ["hcom_allReduce"]
        assert sys.modules["mspti"].state.starts == 0

    @pytest.mark.parametrize("words", ["MULTIPLE_SUBSCRIBERS", "mspti cannot be imported"])
    def test_without_records(self, project, monkeypatch, words):
        state = sys.modules["mspti"].state
        monkeypatch.setattr(state, "taken", True)
        if "imported" in words:
            monkeypatch.setitem(sys.modules, "mspti", None)
        [(report, slices)] = traced(project.write(GOLDEN), "--msprobe-golden", DEVICE="npu").values()
        assert words in " ".join(report["notes"])
        assert all(times(report).values())
        assert not any(event["track"].startswith("npu") for event in slices)
        assert state.starts == 0
