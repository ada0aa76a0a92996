"""Custom ops, ops in a process group and a device's own composites are judged as they run."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from pytest_msprobe import NumericalMismatch
from tests.test_simulated_npu import ON_DEVICE, needs_simulator, run_on_device


def culprit(check, work):
    with pytest.raises(NumericalMismatch) as caught, check:
        work()
    return caught.value.report.culprit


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
