"""What torch does that could make watching change a result, miss a call or misread a value."""

import pytest

from fixtures.faults import KERNELS, aten
from fixtures.small import scaled
from tests.support.project import ops

LEVELS = ["module", "api", "mix", "kernel"]


def unchanged(project, setup, level="mix", model="model"):
    """`setup` defines `work()`. Watching it, to record and to check, changes no bit."""
    body = "\n".join(f"    {line[8:]}" for line in setup.splitlines())
    call = f"    same_bits(msprobe.golden({model}, level={level!r}), work)"
    return project.passes(f"def test(msprobe):\n    model = None{body}\n{call}")


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", ["convnet", "llama_eager_padded", "bert", "lstm", "torch_transformer"])
def test_training_step_keeps_its_bits(project, name, level):
    setup = f"""
        from fixtures.architectures import ARCHITECTURES
        model, step = ARCHITECTURES[{name!r}](torch.float32)
        def work():
            model.zero_grad()
            step()
            return [p.grad for p in model.parameters() if p.grad is not None]
    """
    unchanged(project, setup, level)


@pytest.mark.parametrize("level", ["mix", "kernel"])
@pytest.mark.parametrize("padded", [False, True])
def test_fused_encoder_stays_fused(project, padded, level):
    setup = f"""
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()
        x, mask = torch.randn(2, 8, 32), torch.arange(8) >= torch.tensor([[8], [5]])
        @torch.no_grad()
        def work():
            return model(x, src_key_padding_mask=mask if {padded} else None)
    """
    assert ops(unchanged(project, setup, level)).count("_transformer_encoder_layer_fwd") == 2


def test_fault_in_fused_attention_is_reproduced(project):
    report = project.blames(
        """
        def test(msprobe):
            model, x = nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.randn(2, 8, 32)
            fault = when_changed(scaled(aten._native_multi_head_attention.default))
            with fault, msprobe.golden(model), torch.no_grad():
                model(x, x, x)
        """,
        op="_native_multi_head_attention",
    )
    project.reproduces(report, scaled(aten._native_multi_head_attention.default))


def test_attention_is_opened_up_in_training(project):
    setup = """
        model, x = nn.MultiheadAttention(32, 4), torch.randn(8, 2, 32)
        work = lambda: model(x, x, x)
    """
    assert {"linear", "bmm", "softmax"} <= set(ops(unchanged(project, setup)))


@pytest.mark.parametrize("level", ["mix", "kernel"])
def test_complex_and_conjugate(project, level):
    setup = """
        x = torch.randn(12, 9, dtype=torch.complex64)
        work = lambda: (torch.linalg.pinv(x), x.conj() * x, x.conj().imag + 1, torch.fft.fft(x.cdouble()))
    """
    unchanged(project, setup, level)


def test_kernel_level_says_where_it_changes_rounding(project):
    source = """
        def test(msprobe):
            with msprobe.golden(level="kernel"):
                torch.linalg.svdvals(torch.randn(8, 8))
    """
    assert "changes how torch rounds _linalg_svd" in project.passes(source)["text"]


@pytest.mark.parametrize("level", ["mix", "kernel"])
def test_compiled_model_runs_as_it_was_compiled(project, level):
    report = project.passes(f"""
        def test(msprobe):
            torch._dynamo.reset()
            runs = []
            def backend(graph, _):
                return lambda *args: runs.append(1) or graph(*args)
            model, x = torch.compile(MLP(), backend=backend, fullgraph=True), torch.randn(4, 32)
            model(x)
            with msprobe.golden(model, level={level!r}):
                model(x).sum().backward()
            model(x)
            assert len(runs) == 3
    """)
    assert "compiled" in {row["op"] for row in report["ops"]}


@pytest.mark.parametrize("level", ["mix", "kernel"])
def test_higher_order_ops(project, level):
    project.passes(f"""
        from torch.nn.attention.flex_attention import flex_attention

        def test(msprobe):
            x = torch.randn(1, 2, 16, 16)
            with msprobe.golden(level={level!r}):
                chosen = torch.cond(x.sum() > -1e9, torch.sin, torch.cos, (x,))
                attended = flex_attention(x, x, x)
            assert torch.equal(chosen, x.sin())
            torch.testing.assert_close(attended, F.scaled_dot_product_attention(x, x, x))
    """)


CHECKPOINTED = """
    from torch.utils.checkpoint import checkpoint

    def test(msprobe):
        model, x = nn.Sequential(MLP(), nn.Dropout(), MLP()), torch.randn(8, 32, requires_grad=True)
        def work():
            model.zero_grad()
            model[2](checkpoint(lambda x: model[1](model[0](x)).tanh(), x, use_reentrant={})).sum().backward()
            return [p.grad for p in model.parameters()]
        with when_changed(scaled(aten.tanh_backward.default)):
            same_bits(msprobe.golden(model, level={!r}), work)
"""


@pytest.mark.parametrize("level", ["mix", "kernel"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(project, reentrant, level):
    report = project.blames(
        CHECKPOINTED.format(reentrant, level), op="tanh", phase="backward", cause="kernel"
    )
    project.reproduces(report, scaled(aten.tanh_backward.default))


def test_modes_beneath_ours_still_work(project):
    project.passes("""
        def test(msprobe):
            with torch.device("meta"), msprobe.golden():
                assert torch.ones(3).is_meta
                torch.ones(4, device="cpu").unflatten(0, (2, 2)).exp()
    """)


@pytest.mark.parametrize("level", ["mix", "kernel"])
def test_function_transforms(project, level):
    source = f"""
        def test(msprobe):
            x = torch.randn(5, 80)
            work = lambda: torch.vmap(torch.func.grad(lambda row: F.gelu(row).square().sum()))(x)
            with when_changed(scaled(aten.gelu.default)):
                same_bits(msprobe.golden(level={level!r}), work)
    """
    project.blames(source, op="gelu", phase="forward")


_SCRIPTED = """
    class Fresh(MLP):  # TorchScript counts calls by class, and rewrites the graph at the second
        pass

    def test(msprobe):
        model, x = torch.jit.script(Fresh()), torch.randn(8, 32)
        for _ in range(int(os.environ["WARM"])):
            model(x).sum().backward()
        model.zero_grad()
        with when_changed(scaled(aten.{fault}.default)), msprobe.golden(model, level={level!r}):
            model(x).square().sum().backward()
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("then", "now"), ["00", "03", "30", "33"])
@pytest.mark.parametrize(
    ("level", "fault", "op", "phase"),
    [
        ("mix", "addmm", "Fresh", "forward"),
        ("mix", "mm", "Fresh", "backward"),
        ("kernel", "addmm", "addmm", "forward"),
        ("kernel", "gelu_backward", "gelu", "backward"),
    ],
)
def test_torchscript_cold_and_warm(project, level, fault, op, phase, then, now):
    project.write(_SCRIPTED.format(level=level, fault=fault)).record(WARM=then)
    report = project.passes(WARM=now)
    assert len(ops(report, "backward", "gradient")) == 6
    assert ("recorded as one op" in report["text"]) == (level == "mix")
    culprit = project.check(changed=True, WARM=now)["culprit"]
    assert (culprit["op"].removesuffix("_backward"), culprit["phase"]) == (op, phase)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("option", ["strict=True", "ops=['mm', 'sum']"])
def test_torchscript_has_settled_after_three_calls(project, option):
    project.write(_SCRIPTED.format(level="kernel", fault="mm").replace("level=", f"{option}, level="))
    project.record(WARM="3")
    assert ops(project.passes(WARM="6"), "backward", "gradient")
    assert project.check(changed=True, WARM="6")["culprit"]["op"] == "mm"


def test_gradient_of_a_parameter_that_no_kernel_is_given(project):
    source = """
        class Shift(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, bias):
                return x + torch.from_numpy(BIAS)  # as an extension does, it reads the memory itself

            @staticmethod
            def backward(ctx, grad):
                return grad, torch.from_numpy(grad.numpy().sum(0) * np.float32(1.1 if CHANGED else 1))

        def test(msprobe):
            global BIAS
            model = nn.Linear(4, 4)
            BIAS = model.bias.detach().numpy()
            with msprobe.golden(model, level="kernel"):
                Shift.apply(torch.randn(3, 4) @ model.weight, model.bias).square().sum().backward()
    """
    project.blames(source, name="bias.grad")


def test_copies_and_pickles_carry_nothing_of_ours(project):
    project.passes("""
        import copy, pickle

        def test(msprobe):
            model = MLP()
            with msprobe.golden(model):
                model(torch.randn(4, 32)).sum().backward()
                twin, pickled = copy.deepcopy(model), pickle.dumps(model)
            assert b"msprobe" not in pickled + pickle.dumps(twin)
    """)


@pytest.mark.parametrize("ending", ["pass", "1 / 0", "model(torch.ones(3))", "raise KeyboardInterrupt"])
def test_nothing_stays_patched(project, ending):
    source = f"""
        import concurrent.futures, contextlib, threading
        from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

        def state(model):
            owners = (torch.overrides, torch.autograd, F, nn.Module, *torch.autograd.Function.__mro__,
                      threading.Thread, concurrent.futures.ThreadPoolExecutor, torch._dynamo.eval_frame)
            return (
                [{{k: id(v) for k, v in vars(o).items() if callable(v) or k == "apply"}} for o in owners],
                torch.overrides._get_current_function_mode_stack(), _get_current_dispatch_mode_stack(),
                [bool(p._backward_hooks or p._post_accumulate_grad_hooks) for p in model.parameters()],
                torch.are_deterministic_algorithms_enabled(), dict(os.environ), threading.active_count(),
                torch._dynamo.eval_frame._stance.stance,
            )

        @pytest.mark.parametrize("level", ["mix", "kernel"])
        def test(msprobe, level):
            model = MLP()
            msprobe.register_op(F, "gelu")
            before = state(model)
            with contextlib.suppress(ZeroDivisionError, RuntimeError, KeyboardInterrupt):
                with msprobe.golden(model, level=level, deterministic=True):
                    loss = model(torch.randn(4, 32)).sum()
                    assert state(model) != before
                    {ending}
            assert state(model) == before
            loss.backward()
    """
    project.write(source).record().assert_outcomes(passed=2)


def test_storage_stays_resizable(project):
    project.passes("""
        def test(msprobe):
            with msprobe.golden():
                x = torch.ones(4).exp()
                x.resize_(5000)
                torch.arange(5000.0, out=x)
    """)


def test_tensors_are_freed(project):
    project.passes("""
        import gc
        from torch.multiprocessing.reductions import StorageWeakRef

        def test(msprobe):
            model = MLP()
            gc.disable()
            try:
                with msprobe.golden(model):
                    hidden = model(torch.randn(4, 32)).relu_().exp()
                    memory = StorageWeakRef(hidden.untyped_storage())
                    loss = hidden.sin().sum()
                    del hidden
                    loss.backward()
                    assert memory.expired()
            finally:
                gc.enable()
    """)


@pytest.mark.parametrize(
    ("write", "op"),
    [
        ("x.mul_(factor)", "mul_"),
        ("x[2] = factor", "setitem"),
        ("torch.mul(x, factor, out=x)", "mul"),
        ("torch._foreach_mul_([x], factor)", "_foreach_mul_"),
        ("x.data.mul_(factor)", "mul_"),
    ],
)
def test_changed_arguments_are_outputs(project, write, op):
    source = f"""
        def test(msprobe):
            x, factor = torch.randn(8, 40), 3.0 if CHANGED else 2.0
            with msprobe.golden():
                {write}
    """
    report = project.blames(source, op=op, cause="arguments")
    assert any(row["tensor"].startswith("after.0") or row["tensor"] == "after.out" for row in report["ops"])


def test_undeclared_write_to_running_statistics(project):
    source = """
        def wrong_variance(sound, x, weight, bias, mean, variance, *args):
            result = sound(x, weight, bias, mean, variance, *args)
            variance.data.mul_(1.01)
            return result

        def test(msprobe):
            model = nn.BatchNorm1d(16)
            with when_changed(plant(aten.native_batch_norm.default, wrong_variance)), msprobe.golden(model):
                model(torch.randn(8, 16))
    """
    report = project.blames(source, op="batch_norm", cause="kernel")
    assert report["repro"]
    assert "running_var" in {row["name"] for row in report["ops"]}


def test_write_through_numpy_is_not_the_next_ops_fault(project):
    source = """
        def test(msprobe):
            with msprobe.golden():
                x = torch.randn(200).exp()
                x.numpy()[:] *= 3 if CHANGED else 2
                x.sin()
    """
    project.blames(source, op="unseen_write", cause="kernel")


def test_write_through_a_view_reaches_the_base(project):
    source = """
        def test(msprobe):
            with when_changed(scaled(aten.exp_.default)), msprobe.golden():
                x = torch.randn(8, 40)
                x[2:4].exp_()
                x.sum(0)
    """
    assert not project.blames(source, op="exp_", cause="kernel")["other_faults"]


@pytest.mark.parametrize("level", ["mix", "kernel"])
def test_uninitialised_memory_is_never_compared(project, level):
    source = f"""
        def garbage(sound, *args, **kwargs):
            result = sound(*args, **kwargs)
            result.numpy()[...] = np.random.default_rng().normal(size=result.shape)
            return result

        def test(msprobe):
            x, outside = torch.randn(4, 100), torch.tensor(np.random.default_rng().random(100, 'f4'))
            with plant(aten.new_empty.default, garbage), msprobe.golden(level={level!r}):
                rows = x.new_empty(4, 100)
                rows[0] = x[0].exp()
                rows[1].copy_(x[1] * (3 if CHANGED else 2))
                rows[:2].sum(0)
                torch.sin(x[0], out=outside)
                F.dropout(x), nn.LSTM(100, 8)(x)
    """
    project.blames(source, op="mul")


def test_generator_is_left_alone_by_second_looks(project):
    source = """
        from pytest_msprobe import NumericalMismatch

        def test(msprobe):
            x, draws = torch.randn(50, 50), []
            try:
                with when_changed(scaled(aten.div_.Scalar)), msprobe.golden():
                    F.dropout(x)
                    draws.append(torch.rand(3))
            finally:
                torch.manual_seed(0)
                F.dropout(torch.randn(50, 50))
                assert torch.equal(draws[0], torch.rand(3))
    """
    report = project.blames(source, op="dropout", cause="kernel")
    assert "set_rng_state" in project.reproduces(report, scaled(aten.div_.Scalar))


def test_autocast_with_a_weight_used_twice(project):
    source = """
        def test(msprobe):
            model, x = MLP(), torch.randn(8, 32)
            def work():
                model.zero_grad()
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(model(x)).sum()
                loss.backward()
                return [p.grad for p in model.parameters()]
            with when_changed(scaled(aten.addmm.default, 1.1)):
                same_bits(msprobe.golden(model), work)
    """
    report = project.blames(source, op="linear", module="fc1", cause="kernel")
    assert "torch.autocast('cpu', torch.bfloat16)" in project.reproduces(
        report, scaled(aten.addmm.default, 1.1)
    )


@pytest.mark.parametrize("level", ["mix", "kernel"])
def test_inference_mode_matches_no_grad(project, level):
    project.write(f"""
        def test(msprobe):
            model, x = MLP(), torch.randn(2, 8, 32)
            with torch.inference_mode() if CHANGED else torch.no_grad():
                same_bits(msprobe.golden(model, level={level!r}), lambda: model(x))
    """).record()
    report = project.passes(changed=True)
    assert {"mix": "layer_norm", "kernel": "native_layer_norm"}[level] in ops(report)


CUBE = """
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(x.detach().numpy() ** 3) * ({0} if os.environ.get("CHANGED") else 1)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].square() * ({1} if os.environ.get("CHANGED") else 3)

    cube = Cube.apply

    def test(msprobe):
        x = torch.randn(10, 20, requires_grad=True)
        with msprobe.golden():
            cube(x.sin()).sum().backward()
"""


@pytest.mark.parametrize(("phase", "factors"), [("forward", (1.01, 3)), ("backward", (1, 2))])
def test_autograd_function_is_one_op(project, phase, factors):
    report = project.blames(CUBE.format(*factors), op="Cube", phase=phase, cause="kernel")
    assert "square" not in ops(report)
    project.run(report["repro"], changed=True).assert_outcomes(failed=1)
    project.run(report["repro"]).assert_outcomes(passed=1)


def test_library_op_is_one_op(project):
    source = """
        @torch.library.custom_op("hazards::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x.sin() * 2

        twice.register_autograd(lambda ctx, grad: grad * (2.1 if os.environ.get("CHANGED") else 2))

        def test(msprobe):
            with msprobe.golden():
                twice(torch.randn(100, requires_grad=True)).sum().backward()
    """
    report = project.blames(source, op="twice", phase="backward")
    assert "sin" not in ops(report)
    assert report["repro"]


def test_packed_lstm(project):
    source = """
        def test(msprobe):
            model, x = nn.LSTM(8, 16), torch.randn(6, 3, 8)
            with when_changed(scaled(aten.sigmoid_backward.default)), msprobe.golden(model):
                model(nn.utils.rnn.pack_padded_sequence(x, [6, 4, 2]))[0].data.sum().backward()
    """
    report = project.blames(source, op="lstm", phase="backward")
    project.reproduces(report, scaled(aten.sigmoid_backward.default))


OPTIMISED = """
    def test(msprobe):
        model = MLP()
        optimizer = torch.optim.AdamW(model.parameters(), **({} if CHANGED else dict(foreach=False)))
        with msprobe.golden(model):
            for _ in range(2):
                optimizer.zero_grad()
                model(torch.randn(8, 32)).square().mean().backward()
                optimizer.step()
"""


@pytest.mark.parametrize("variant", ["dict(foreach=True)", "dict(fused=True)"])
def test_optimizer_variants_agree(project, variant):
    project.write(OPTIMISED.format(variant)).record()
    report = project.passes(changed=True)
    assert {row["status"] for row in report["ops"] if row["kind"] == "state"} == {"passed"}


@pytest.mark.parametrize("variant", ["dict(fused=True, lr=2e-3)", "dict(foreach=False, eps=1e-4)"])
def test_other_optimizer_settings_do_not(project, variant):
    project.blames(OPTIMISED.format(variant), phase="forward", module="")


THREADED = """
    import threading
    from concurrent.futures import ThreadPoolExecutor

    def test(msprobe):
        model, batches = MLP(), torch.randn(4, 8, 32).unbind()
        work = lambda x: model(x).tanh()
        with ThreadPoolExecutor(3) as pool:
            pool.submit(int).result()
            with when_changed(scaled(aten.tanh.default)), msprobe.golden(model):
                {}
            assert not any(pool.map(lambda _: torch.overrides.has_torch_function(batches), range(9)))
"""


@pytest.mark.parametrize(
    "launch",
    [
        "list(pool.map(work, batches))",
        "threads = [threading.Thread(target=work, args=(x,)) for x in batches]; "
        "[t.start() for t in threads]; [t.join() for t in threads]",
    ],
)
def test_worker_threads(project, launch):
    report = project.blames(THREADED.format(launch), op="tanh", cause="kernel")
    assert sum(row["op"] == "gelu" for row in report["ops"]) == 4
    first = project.goldens()
    project.record()
    assert project.goldens() == first


def test_model_in_a_thread_that_was_already_running(project):
    source = """
        import queue, threading

        def test(msprobe):
            model, jobs, done = MLP(), queue.Queue(), queue.Queue()
            threading.Thread(target=lambda: done.put(model(jobs.get())), daemon=True).start()
            with when_changed(scaled(aten.gelu.default)), msprobe.golden(model):
                jobs.put(torch.randn(8, 32))
                done.get(timeout=60)
    """
    project.blames(source, op="gelu", module="act")


@pytest.mark.filterwarnings("ignore")
def test_forked_loader_workers_stay_out(project):
    project.passes("""
        def test(msprobe):
            model, data = MLP(), torch.utils.data.TensorDataset(torch.randn(16, 32))
            with msprobe.golden(model, store="tensor"):
                for (batch,) in torch.utils.data.DataLoader(data, batch_size=8, num_workers=1):
                    model(batch)
    """)


def test_forward_called_directly(project):
    source = """
        def test(msprobe):
            model = nn.GELU()
            with when_changed(scaled(aten.gelu.default)), msprobe.golden(model, level={!r}):
                model.forward(torch.randn(8, 32))
    """
    project.blames(source.format("mix"), op="gelu")
    project.blames(source.format("module"))


@pytest.mark.parametrize("inner", ["mix", "kernel"])
def test_stacked_recorders_do_not_see_each_other(project, inner):
    source = f"""
        def test(msprobe):
            model, x = MLP(), torch.randn(8, 32)
            with msprobe.golden(model, name="outer", strict=True):
                with when_changed(msprobe.golden(model, name="inner", level={inner!r}) if CHANGED else None):
                    model(x).sum().backward()
    """
    project.write(source).record()
    project.run("--msprobe-golden-missing", changed=True).assert_outcomes(passed=1)
    project.run(changed=True).assert_outcomes(passed=1)


def test_names_of_properties_and_operators(project):
    report = project.passes("""
        def test(msprobe):
            x = torch.randn(4, 4)
            with msprobe.golden():
                x.shape, x.size(), x.dim(), len(x), x.dtype, repr(x), x.tolist()
                x += 1 - (x.T @ x)[0]
    """)
    assert ops(report) == ["T", "matmul", "getitem", "rsub", "add_"]


@pytest.mark.parametrize("how", ["", "do_sample=True", "cache_implementation='static'"])
def test_generate(project, how):
    setup = f"""
        from fixtures.architectures import llama
        model, ids = llama(torch.float32)[0], torch.randint(256, (2, 5))
        work = lambda: model.generate(ids, max_new_tokens=3, min_new_tokens=3, pad_token_id=0, {how})
        work()
    """
    report = unchanged(project, setup)
    assert any("keys" in row["tensor"] for row in report["ops"] if row["kind"] == "output")


def test_other_path_through_the_mask_code(project):
    project.write("""
        from fixtures.architectures import llama_eager_padded

        def test(msprobe):
            model, ids = llama_eager_padded(torch.float32)[0], torch.randint(256, (2, 8))
            mask = torch.ones_like(ids) if CHANGED else None
            with msprobe.golden(model):
                model(ids, attention_mask=mask).logits.sum().backward()
    """).record()
    assert "the ops changed and the results agree" in project.passes(changed=True)["text"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        "x.relu().to_sparse()",
        "x.relu().to_sparse_csr()",
        "x.to_mkldnn()",
        "torch.nested.nested_tensor([x, x[:3]])",
        "torch.nested.nested_tensor([x, x[:3]], layout=torch.jagged)",
        "torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)",
        "x.bfloat16()",
        "x.to(torch.float8_e4m3fn)",
        "x.to(torch.float8_e5m2)",
        "(x.abs() * 100).to(torch.uint16)",
        "x > 0",
        "torch.complex(x, x.flip(0)).conj()",
        "torch.complex(x, x).cdouble()",
    ],
)
@pytest.mark.parametrize("store", ["fingerprint", "tensor"])
def test_unusual_values(project, make, store):
    source = f"""
        def test(msprobe):
            x = torch.randn(30, 40).roll(int(CHANGED), 0)
            value = {make}
            with msprobe.golden(store={store!r}) as check:
                check.save(value, "value")
    """
    assert project.blames(source, name="value", cause="inputs")["culprit"]["error"] > 0.1


def test_meta_and_empty_tensors(project):
    source = """
        def test(msprobe):
            with msprobe.golden():
                torch.ones(3, device="meta").exp(), torch.ones(0, 4).exp().sum(0), torch.ones(()).exp()
    """
    assert "not compared" in {row["status"] for row in project.passes(source)["ops"]}


@pytest.mark.parametrize("mask", ["torch.finfo(x.dtype).min", "-torch.inf", "-1e9", "-1e4"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_masks_do_not_drown_the_rest(project, mask, dtype):
    source = f"""
        pytestmark = pytest.mark.filterwarnings("error")

        def off(sound, *args):
            result = sound(*args)
            return torch.where(args[1], result, result * 1.001)

        def test(msprobe):
            x, mask = torch.randn(40, 40, dtype=torch.{dtype}), torch.ones(40, 40, dtype=torch.bool).triu(1)
            with when_changed(plant(aten.masked_fill.Scalar, off, dtypes=[x.dtype])), msprobe.golden():
                x.masked_fill(mask, {mask}).softmax(-1)
    """
    report = project.blames(source, op="masked_fill", cause="kernel")
    assert 5e-4 < report["culprit"]["error"] < 2e-3
    assert report["repro"]
    assert "non-finite" not in project.record().stdout.str()


def test_in_place_op_on_a_view_keeps_its_backward(project):
    source = """
        def test(msprobe):
            model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(inplace=True), nn.Linear(32, 4))
            with when_changed(scaled(aten.threshold_backward.default)), msprobe.golden(model):
                model(torch.randn(2, 8, 16)).sum().backward()
    """
    report = project.blames(source, op="relu", module="1", phase="backward")
    project.reproduces(report, scaled(aten.threshold_backward.default))
    assert ops(report, "backward").count("linear") == 2


def test_double_backward_and_unused_outputs(project):
    source = """
        def test(msprobe):
            model, x = MLP(), torch.randn(8, 32, requires_grad=True)
            def work():
                model.zero_grad()
                hidden = model(x)
                used, _ = hidden.tanh().chunk(2)
                slopes = torch.autograd.grad(used.sum(), [x, hidden], create_graph=True)
                sum(slope.square().sum() for slope in slopes).backward()
                return [p.grad for p in model.parameters()]
            with when_changed(scaled(aten.gelu_backward.default)):
                same_bits(msprobe.golden(model), work)
    """
    report = project.blames(source, op="gelu", phase="backward")
    assert not report["other_faults"]


def test_backward_of_a_graph_built_before_the_check(project):
    source = """
        def test(msprobe):
            model = MLP()
            loss = model(torch.randn(8, 32)).sum()
            with when_changed(scaled(aten.gelu_backward.default)), msprobe.golden(model):
                loss.backward()
    """
    project.blames(source, op="Gelu", phase="backward")


def test_gradient_hooks_and_accumulation(project):
    source = """
        def test(msprobe):
            model = MLP()
            with msprobe.golden(model):
                for _ in range(3):
                    output = model(torch.randn(8, 32))
                    output.register_hook(lambda grad: grad * (3 if CHANGED else 2))
                    output.square().sum().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    """
    project.blames(source, op="mul", cause="arguments")


def test_hook_that_changes_a_stored_gradient(project):
    source = """
        def halve(parameter):
            parameter.grad.div_(3 if CHANGED else 2)

        def test(msprobe):
            model = MLP()
            for parameter in model.parameters():
                parameter.register_post_accumulate_grad_hook(halve)
            with msprobe.golden(model):
                model(torch.randn(8, 32)).sum().backward()
    """
    project.blames(source, op="div_", cause="arguments")


def test_layout_fault_needs_its_strides(project):
    source = """
        def test(msprobe):
            x = torch.randn(20, 30)
            with when_changed(KERNELS["offset_ignored"]()), msprobe.golden():
                x[3:, ::2].t()[None].expand(2, -1, -1).sigmoid()
    """
    report = project.blames(source, op="sigmoid")
    assert "as_strided((2, 15, 17), (0, 2, 30), 90)" in project.reproduces(
        report, KERNELS["offset_ignored"]()
    )


def test_copying_tensors_leaves_no_addresses_in_the_golden(project):
    project.write("""
        import copy

        def test(msprobe):
            model = nn.BatchNorm1d(4)
            with msprobe.golden(model, strict=True):
                copy.deepcopy(model)(torch.randn(8, 4))
    """).record()
    first = project.goldens()
    project.passes()
    project.record()
    assert project.goldens() == first
