"""Custom ops, ops in a process group and a device's own composites are judged as they run."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fixtures.custom_ops import CALLS, off_by_a_tenth
from fixtures.subclasses import Backend
from pytest_msprobe import NumericalMismatch
from tests.frameworks.torch.test_simulated_npu import ON_DEVICE, needs_simulator, run_on_device


def culprit(check, work):
    with pytest.raises(NumericalMismatch) as caught, check:
        work()
    return caught.value.report.culprit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "context", "rows"), [("mix", torch.inference_mode, 1100), ("kernel", torch.no_grad, 8)]
)
@pytest.mark.parametrize("spelling", CALLS)
def test_a_shadow_check_verifies_what_a_custom_op_writes(msprobe, spelling, level, context, rows):
    name, call, reference = CALLS[spelling]
    msprobe.register_reference(name, reference)
    with context():
        a, b = torch.randn(rows, 16), torch.randn(16, 8)
        with msprobe.shadow(level=level) as check:
            call(torch.empty(rows, 8), a, b)
        assert name in set(check.report.to_dataframe().query("status == 'passed'").op)
        with off_by_a_tenth():
            assert culprit(msprobe.shadow(level=level), lambda: call(torch.empty(rows, 8), a, b)).op == name


def test_a_golden_blames_a_custom_op_for_what_it_writes_and_not_for_junk(project):
    project.write("""
        from fixtures.custom_ops import CALLS, off_by_a_tenth
        from pytest_msprobe import NumericalMismatch

        INSIDE = [(spelling, "mix", "inside") for spelling in CALLS] + [("packet", "kernel", "inside")]
        OUTSIDE = [(spelling, "mix", "outside") for spelling in ("keywords", "hidden", "list")]

        @pytest.mark.parametrize(("spelling", "level", "allocated"), INSIDE + OUTSIDE)
        def test(msprobe, spelling, level, allocated):
            (name, call, _), a, b = CALLS[spelling], torch.randn(8, 16), torch.randn(16, 8)
            junk = torch.full((8, 8), float(os.environ["JUNK"]))
            with when_changed(pytest.raises(NumericalMismatch)) as caught, when_changed(off_by_a_tenth()):
                with msprobe.golden(level=level, strict=True), torch.inference_mode():
                    out = torch.empty(8, 8) if allocated == "inside" else junk
                    call(out, a, b)
                    out[:4].tanh()
            if CHANGED:
                assert (caught.value.report.culprit.op, caught.value.report.culprit.cause) == (name, "kernel")

        def test_contents_that_are_read_still_count(msprobe):
            total, a, b = torch.full((8, 8), 2.0 + CHANGED), torch.randn(8, 16), torch.randn(16, 8)
            with when_changed(pytest.raises(NumericalMismatch, match="other inputs")), msprobe.golden():
                torch.ops.writing.accumulate(total, a, b)
    """).record(JUNK="3")
    project.run(JUNK="nan").assert_outcomes(passed=len(CALLS) + 5)
    project.run(JUNK="1e30", changed=True).assert_outcomes(passed=len(CALLS) + 5)


def test_users_ops_are_verified_on_two_ranks_unless_they_communicate(project):
    project.write("""
        import torch.distributed as dist
        from pytest_msprobe import NumericalMismatch

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2.2)

        class Summed(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                dist.all_reduce(total := x.clone())
                return total

        class Waiting(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                dist.barrier()
                return x * 2

        def run(msprobe):
            @torch.library.custom_op("ranks::fused_all_reduce", mutates_args=())
            def fused_all_reduce(x: torch.Tensor) -> torch.Tensor:
                calls.append("raw")  # as a kernel that calls HCCL itself
                return x * 2

            class Fused(torch.autograd.Function):
                forward = staticmethod(lambda ctx, x: fused_all_reduce(x))

            x, calls = torch.randn(8, 8), []
            msprobe.register_reference(Double, lambda x: x * 2)
            with pytest.raises(NumericalMismatch) as caught, msprobe.shadow():
                Double.apply(x), Summed.apply(x), Waiting.apply(x), Fused.apply(x), fused_all_reduce(x)
            assert "Double (forward)" in str(caught.value)
            assert calls == ["raw", "raw"]

        def test(msprobe):
            msprobe.spawn(run, ranks=2)
    """).run().assert_outcomes(passed=1)


@pytest.mark.slow
@needs_simulator
def test_on_the_simulated_device():
    run_on_device(f"{__file__}::TestOnDevice")


@contextmanager
def kernel(namespace, name, function, **options):
    with torch.library._scoped_library(namespace, "IMPL") as library:
        library.impl(name, function, "PrivateUse1", **options)
        yield


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid", "ignore:Warning only once")
class TestOnDevice:
    __test__ = ON_DEVICE

    @pytest.fixture
    def group(self, tmp_path):
        dist.init_process_group(
            "gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
        )
        yield
        dist.destroy_process_group()

    def test_a_fused_op_is_verified_in_a_group(self, group, msprobe):
        x, gain = torch.randn(8, 64).to("npu").requires_grad_(), torch.randn(64).to("npu")
        sound = torch.library.get_kernel("npu::npu_rms_norm", "PrivateUse1")

        def faulty(keys, *args):
            result, statistics = sound.call_boxed(keys, *args)
            return result * 1.5, statistics

        def work():
            torch.ops.npu.npu_rms_norm(x, gain)[0].sum().backward()

        with msprobe.shadow() as check:
            work()
        assert not check.report.coverage["not_compared"]
        with kernel("npu", "npu_rms_norm", faulty, with_keyset=True):
            assert culprit(msprobe.shadow(), work).op == "npu_rms_norm"

    @pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
    def test_the_devices_own_kernel_for_a_composite_runs_and_is_judged(self, msprobe, context):
        x, weight, results = torch.randn(8, 8).to("npu"), torch.randn(8, 8).to("npu"), []

        def work():
            results.append(F.linear(x, weight))

        with kernel("aten", "linear", lambda x, weight, bias=None: x @ weight.t() * 1.5), context():
            work()
            assert culprit(msprobe.shadow(level="kernel"), work).op == "linear"
        assert torch.equal(results[0].cpu(), results[1].cpu())
        sound = kernel("aten", "linear", lambda x, weight, bias=None: x @ weight.t())
        with sound, context(), msprobe.shadow(level="kernel") as check:
            work()
        assert list(check.report.to_dataframe().op) == ["linear"]

    def test_a_backend_whose_tensors_are_wrappers_is_checked_against_the_cpu(self, msprobe, monkeypatch):
        a, b = (Backend(torch.randn(16, 32).to("npu")) for _ in range(2))

        def work():
            F.dropout(a + b, 0.5).mul_(b).sum(1)

        with msprobe.shadow() as check:
            work()
        assert check.report.coverage["compared"] == 4
        monkeypatch.setattr(Backend, "faulty", torch.ops.aten.add.Tensor)
        assert culprit(msprobe.shadow(), work).op == "add"
