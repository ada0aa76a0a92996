"""msprobe.monitor on real training: healthy runs pass, and planted faults are named."""

import textwrap

import pytest

TRAINING = """
from functools import partial
from fixtures.faults import inplace_skips_strided
from fixtures.originals import ConvNet, Transformer
from pytest_msprobe import MsprobeError, NumericalMismatch
from torch.optim import SGD, Adam, AdamW

def small():
    return Transformer(width=16, length=8)

def loss_of(model, size=4):
    if isinstance(model, ConvNet):
        x = torch.randn(size, 3, 16, 16)
        return F.cross_entropy(model(x), x[:, 0, 0, :10].argmax(1))
    ids = torch.randint(100, (size, 8))
    return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

def train(model, optimizer, steps, before=lambda step: None, between=lambda step: None):
    for step in range(steps):
        before(step)
        optimizer.zero_grad()
        loss_of(model).backward()
        between(step)
        optimizer.step()

def from_step(first, plant):
    return lambda step: step == first and plant()

def failure(msprobe, model, optimizer, steps, before=lambda step: None, between=lambda step: None, **options):
    with pytest.raises(NumericalMismatch) as caught, msprobe.monitor(model, optimizer, **options):
        train(model, optimizer, steps, before, between)
    print(caught.value)
    culprit = caught.value.report.culprit
    return culprit.name, culprit.cause, culprit.step
"""


@pytest.fixture
def write(project):
    return lambda source: project.write(TRAINING + textwrap.dedent(source))


@pytest.fixture
def passes(write):
    def run(source, count=1):
        result = write(source).run("-s")
        result.assert_outcomes(passed=count, warnings=0)
        return result

    return run


def test_healthy_training_raises_no_alarm(passes):
    passes(
        """
        @pytest.mark.parametrize("seed, make, optimizer", [
            (0, small, partial(AdamW, lr=3e-3)),
            (1, ConvNet, partial(SGD, lr=0.01, momentum=0.9, weight_decay=1e-4)),
        ])
        def test(msprobe, seed, make, optimizer):
            torch.manual_seed(seed)
            model = make()
            optimizer = optimizer(model.parameters())
            with msprobe.monitor(model, optimizer) as monitor:
                train(model, optimizer, 50)
            assert set(monitor.history.step) == set(range(50))

        def test_warm_up_from_zeros_with_a_frozen_layer(msprobe):
            model = ConvNet()
            nn.init.zeros_(model.head.weight)
            model.stem.conv.requires_grad_(False)
            optimizer = AdamW(model.parameters())
            def schedule(step):
                optimizer.param_groups[0]["lr"] = 0 if step < 12 else 1e-3 * (step - 11) / 10
            with msprobe.monitor(model, optimizer):
                train(model, optimizer, 25, schedule)

        def test_masks(msprobe):
            class Mask(nn.Module):
                def forward(self, x):
                    x = x.masked_fill(torch.arange(8) == 0, -torch.inf)
                    return x.masked_fill(torch.arange(8) == 1, torch.finfo().min)
            model = nn.Sequential(nn.Linear(8, 8), Mask(), nn.Softmax(1))
            with msprobe.monitor(model):
                model(torch.randn(4, 8))[:, 2].sum().backward()

        def test_two_optimizers_that_pass_through_each_other(msprobe):
            maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
            optimizers = [Adam(critic.parameters()), Adam(maker.parameters())]
            with msprobe.monitor({"maker": maker, "critic": critic}, optimizers) as monitor:
                for _ in range(4):
                    for sign, optimizer in zip((1, -1), optimizers):
                        optimizer.zero_grad()
                        (sign * critic(maker(torch.randn(8, 4))).mean()).backward()
                        optimizer.step()
            assert monitor.history.step.max() == 3
        """,
        count=5,
    )


def test_a_skipped_update_is_blamed_on_its_parameter(passes):
    passes(
        """
        @pytest.mark.parametrize("watch", [{}, {"watch": ("gradients", "weights")}])
        @pytest.mark.parametrize("kind", [Adam, AdamW])
        @pytest.mark.parametrize("op", [aten.addcmul_.default, aten.addcdiv_.default])
        def test(msprobe, op, kind, watch):
            model = small()
            layer = model.blocks[1].up
            layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T)
            with plant(op, inplace_skips_strided.faulty):
                found = failure(msprobe, model, kind(model.parameters()), 3, **watch)
            assert found == ("blocks.1.up.weight", "stuck", 0)

        def test_left_out(msprobe):
            model = ConvNet()
            optimizer = Adam([p for name, p in model.named_parameters() if name != "head.bias"])
            assert failure(msprobe, model, optimizer, 2) == ("head.bias", "stuck", 0)
            rule = {"module": "head", "op": "state", "ignore": True}
            with msprobe.monitor(model, optimizer, tolerance=rule):
                train(model, optimizer, 2)

        def test_zeroed_too_early(msprobe):
            model = ConvNet()
            clear = lambda _: model.stem.norm.zero_grad()
            found = failure(msprobe, model, Adam(model.parameters()), 2, between=clear)
            assert found[0].startswith("stem.norm.") and found[1:] == ("stuck", 0)

        def test_stops_later(msprobe):
            model = ConvNet().to(memory_format=torch.channels_last)
            def faulty(sound, self, *args, **kwargs):
                return self if broken and not self.is_contiguous() else sound(self, *args, **kwargs)
            broken = []
            switch = from_step(4, lambda: broken.append(1))
            with plant(aten.addcdiv_.default, faulty):
                found = failure(msprobe, model, Adam(model.parameters()), 8, switch)
            assert found == ("down.conv.weight", "stuck", 4)
        """,
        count=11,
    ).stdout.fnmatch_lines_random(
        ["*exp_avg_sq stays zero*", "*by weight decay alone*", "*no optimizer has it*"]
    )


def test_a_jump_is_reported_in_one_screen(write):
    report = write(
        """
        def test(msprobe):
            model = small()
            optimizer = AdamW(model.parameters())
            hook = partial(model.blocks[0].up.weight.register_hook, lambda grad: grad * 10)
            with msprobe.monitor(model, optimizer):
                train(model, optimizer, 24, from_step(20, hook))
        """
    ).check()
    culprit = report["culprit"]
    assert [culprit[key] for key in ("name", "module", "phase", "cause", "step")] == [
        *("blocks.0.up.weight.grad", "blocks.0.up", "backward", "jump", 20)
    ]
    assert culprit["location"].startswith("fixtures/originals.py:")
    assert "the gradient of blocks.0.up.weight jumps" in report["text"]
    [own] = report["curves"][0]["lines"].values()
    assert own[20] > 5 * own[19]


def test_values_that_blow_up_are_blamed_on_their_maker(passes):
    passes(
        """
        def spoiled(op, factor, first):
            on = []
            def faulty(sound, *args, **kwargs):
                return sound(*args, **kwargs) * (factor if on else 1)
            return plant(op, faulty), from_step(first, lambda: on.append(1))

        @pytest.mark.parametrize("op, factor, expected", [
            (aten.gelu.default, torch.nan, ("blocks.0.act.output", "non-finite", 7)),
            (aten.gelu.default, 1e15, ("blocks.0.act.output", "huge", 7)),
            (aten.gelu.default, 300, ("blocks.0.act.output", "jump", 7)),
            (aten.gelu_backward.default, torch.nan, ("blocks.1.act.backward", "non-finite", 7)),
            (aten.gelu_backward.default, 100, ("blocks.1.act.backward", "jump", 7)),
        ])
        def test_kernel(msprobe, op, factor, expected):
            model, (fault, switch) = small(), spoiled(op, factor, 7)
            optimizer = Adam(model.parameters())
            clip = lambda step: nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with fault:
                assert failure(msprobe, model, optimizer, 10, switch, clip) == expected

        def test_between_modules(msprobe):
            model = small()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, **_: q.log())
                found = failure(msprobe, model, Adam(model.parameters()), 1)
            assert found == ("blocks.0.attention.output", "non-finite", 0)

        def test_batch(msprobe):
            model = MLP()
            with pytest.raises(NumericalMismatch, match="the input of the model"), msprobe.monitor(model):
                model(torch.full((2, 32), torch.nan))

        def test_gradient_written_after_backward(msprobe):
            model = ConvNet()
            spoil = from_step(2, lambda: model.down.norm.weight.grad[3].fill_(torch.inf))
            found = failure(msprobe, model, Adam(model.parameters()), 4, between=spoil)
            assert found == ("down.norm.weight.grad", "non-finite", 2)

        def test_the_tests_own_assertion_gets_the_culprit(msprobe):
            model = ConvNet()
            model.head.bias.data[0] = torch.nan
            with pytest.raises(AssertionError) as caught, msprobe.monitor(model) as monitor:
                assert loss_of(model).isfinite()
            assert not isinstance(caught.value, NumericalMismatch)
            assert monitor.report.culprit.name == "head.bias"
        """,
        count=9,
    )


def test_accumulation_is_told_from_a_missing_zero_grad(passes):
    passes(
        """
        def accumulate(model, optimizer, clear, end=lambda: None):
            for _ in range(3):
                for _ in range(2):
                    loss_of(model).backward()
                optimizer.step()
                clear()
                with torch.no_grad():
                    loss_of(model)
                end()

        @pytest.mark.parametrize("by_hand", [False, True])
        def test_accumulation(msprobe, by_hand):
            model = ConvNet()
            optimizer = Adam(model.parameters())
            with msprobe.monitor(model, optimizer) as monitor:
                clear = partial(optimizer.zero_grad, set_to_none=by_hand)
                accumulate(model, optimizer, clear, monitor.step if by_hand else lambda: None)
            rows = monitor.history.query("kind == 'micro_gradient' and name == 'head.bias'")
            assert list(zip(rows.step, rows.micro_batch)) == [(s, m) for s in range(3) for m in range(2)]

        def test_missing(msprobe):
            model = ConvNet()
            optimizer = Adam(model.parameters())
            monitor = msprobe.monitor(model, optimizer)
            with pytest.raises(NumericalMismatch, match="zero_grad"), monitor:
                accumulate(model, optimizer, lambda: None)
            assert (monitor.report.culprit.cause, monitor.report.culprit.step) == ("stale", 1)
        """,
        count=3,
    )


def test_a_loss_scaler_may_skip_steps_but_not_all(passes):
    passes(
        """
        def scaled_run(model, optimizer, steps, overflows):
            scaler = torch.amp.GradScaler("cpu", init_scale=2.0**60, growth_interval=2)
            model.head.weight.register_hook(lambda grad: grad * (torch.inf if step in overflows else 1))
            for step in range(steps):
                optimizer.zero_grad()
                scaler.scale(loss_of(model)).backward()
                scaler.step(optimizer)
                scaler.update()

        @pytest.mark.parametrize("fused", [False, True])
        def test_some(msprobe, fused):
            model = ConvNet()
            optimizer = Adam(model.parameters(), fused=fused)
            with msprobe.monitor(model, optimizer) as monitor:
                scaled_run(model, optimizer, 8, {0, 1, 4, 7})
            rows = monitor.history.query("name == 'head.bias'").set_index("step")
            own, taken = (rows[rows.kind == kind].norm for kind in ("micro_gradient", "gradient"))
            assert list(taken.index) == [2, 3, 5, 6]
            assert np.allclose(own[taken.index], taken) and taken.max() < 10
            assert "overflowed in 4 steps" in monitor.report.to_dict()["notes"][0]

        def test_all(msprobe):
            model = ConvNet()
            optimizer = Adam(model.parameters())
            with pytest.raises(NumericalMismatch), msprobe.monitor(model, optimizer) as monitor:
                scaled_run(model, optimizer, 12, range(3, 12))
            assert (monitor.report.culprit.name, monitor.report.culprit.step) == ("head.weight.grad", 3)
        """,
        count=3,
    )


def test_the_history_is_right_and_survives_a_failure(passes):
    passes(
        """
        import pandas as pd

        @pytest.fixture
        def run(msprobe):
            model = nn.ModuleDict({"=a,b": nn.Linear(300, 300)})
            layer, optimizer, kept = model["=a,b"], Adam(model.parameters()), []
            with pytest.raises(NumericalMismatch), msprobe.monitor(model, optimizer) as monitor:
                for loss in (1.0, torch.nan):
                    optimizer.zero_grad()
                    layer(torch.randn(4, 300)).square().mean().backward()
                    optimizer.step()
                    kept.append((layer.weight.detach().clone(), layer.weight.grad.clone()))
                    monitor.step(loss)
            assert monitor.report.culprit.name == "loss"
            return monitor, kept, optimizer.state[layer.weight]["exp_avg_sq"]

        def test_figures(run):
            monitor, [(old, first), (new, second)], moment = run
            rows = monitor.history.query("step == 1").set_index(["kind", "name"])
            weight, grad = rows.loc["weight", "=a,b.weight"], rows.loc["gradient", "=a,b.weight"]
            found = [weight.norm, weight["min"], weight["max"], weight["mean"], weight.update_ratio]
            wanted = [new.norm(), new.min(), new.max(), new.mean(), (new - old).norm() / old.norm()]
            assert np.allclose(found, wanted, rtol=1e-3, atol=0)
            assert np.isclose(grad.sign_agreement, (first * second > 0).float().mean())
            assert np.isclose(rows.loc["moment", "=a,b.weight.exp_avg_sq"].norm, moment.norm(), atol=0)

        def test_csv(run, tmp_path):
            run[0].to_csv(tmp_path / "new" / "history.csv")
            table = pd.read_csv(tmp_path / "new" / "history.csv")
            assert np.allclose(table.norm, run[0].history.norm) and "'=a,b.weight" in set(table.name)
            with pytest.raises(MsprobeError, match="cannot write new"):
                run[0].to_csv(tmp_path / "new")

        def test_tensorboard(run, tmp_path):
            from importlib.util import find_spec
            if find_spec("tensorboard") is None:
                with pytest.raises(MsprobeError, match="pip install"):
                    run[0].to_tensorboard(tmp_path)
                return
            from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
            run[0].to_tensorboard(tmp_path)
            points = EventAccumulator(str(tmp_path)).Reload().Scalars("weight.norm/=a,b.weight")
            wanted = [(step, weight.norm()) for step, (weight, _) in enumerate(run[1])]
            assert np.allclose([(point.step, point.value) for point in points], wanted)
        """,
        count=3,
    )


def test_it_changes_no_bit_and_nests_with_a_golden(write):
    project = write(
        """
        @pytest.mark.parametrize("outside", [False, True])
        def test(msprobe, outside):
            model = nn.Sequential(nn.Embedding(100, 8), nn.Dropout(), nn.ReLU(True), nn.Linear(8, 100))
            optimizer, call = Adam(model.parameters()), nn.Module.__call__
            checks = [msprobe.golden(model, store="checksum", strict=True)]
            checks.insert(not outside, msprobe.monitor(model, optimizer) if CHANGED else nullcontext())
            with checks[0], checks[1]:
                train(model, optimizer, 3)
            assert nn.Module.__call__ is call and not model[0].weight._backward_hooks
        """
    )
    project.record()
    project.run(changed=True).assert_outcomes(passed=2)


def test_the_rank_that_made_a_nan_is_blamed(passes):
    passes(
        """
        def work(msprobe):
            model = ConvNet()
            wrapped, optimizer = nn.parallel.DistributedDataParallel(model), Adam(model.parameters())
            spoil = lambda grad: grad * (torch.nan if (torch.distributed.get_rank(), step) == (1, 1) else 1)
            model.stem.norm.bias.register_hook(spoil)
            with pytest.raises(NumericalMismatch), msprobe.monitor(wrapped, optimizer) as monitor:
                for step in range(2):
                    optimizer.zero_grad()
                    wrapped(torch.randn(2, 3, 16, 16)).square().mean().backward()
                    optimizer.step()
            culprit, rows = monitor.report.culprit, monitor.history.query("kind == 'collective'")
            return culprit.name, culprit.rank, culprit.step, set(rows.name[rows.nans > 0])

        def test(msprobe):
            assert msprobe.spawn(work)[0] == ("stem.norm.bias.grad", 1, 1, {"all_reduce.output"})
        """
    )


def test_misuse_is_explained(passes):
    passes(
        """
        @pytest.mark.parametrize("options, words", [
            ({"wach": 1}, "Did you mean 'watch'"),
            ({"watch": "gradient"}, "Did you mean 'gradients'"),
            ({"watch": []}, "watch= takes"),
            ({"jump": 1}, "jump= takes a number above 1"),
            ({"huge": "1e9"}, "huge= takes a number"),
            ({"optimizer": "adam"}, "optimizer takes"),
            ({"model": None}, "takes a module or a cell"),
            ({"tolerance": {"rel_l2": 1}}, "can only ignore"),
        ])
        def test_options(msprobe, options, words):
            with pytest.raises(MsprobeError, match=words):
                msprobe.monitor(**{"model": MLP(), **options})

        def test_nothing(msprobe):
            model = MLP()
            with pytest.raises(MsprobeError, match="saw no training"), msprobe.monitor(model) as monitor:
                monitor.step()
            with pytest.raises(MsprobeError, match="only inside"):
                monitor.step()

        def test_no_step(msprobe):
            model = ConvNet()
            with pytest.raises(NumericalMismatch, match="never took a step"):
                with msprobe.monitor(model, Adam(model.parameters())):
                    loss_of(model).backward()
        """,
        count=10,
    )


def test_faults_outside_the_optimizer_need_no_watching(passes):
    passes(
        """
        def test_an_update_that_is_undone(msprobe):
            model = small()
            first = model.head.weight.detach().clone()
            optimizer = AdamW(model.parameters())
            optimizer.zero_grad = lambda: (model.zero_grad(), model.head.weight.data.copy_(first))
            with pytest.raises(NumericalMismatch, match="head.weight never moves"):
                with msprobe.monitor(model, optimizer, watch="weights"):
                    train(model, optimizer, 3)

        def test_a_missing_zero_grad(msprobe):
            model = small()
            optimizer = AdamW(model.parameters())
            optimizer.zero_grad = lambda: None
            assert failure(msprobe, model, optimizer, 2, watch="weights")[1:] == ("stale", 1)
        """,
        2,
    )
