"""Everything that the user gets back is recorded: values of any type, methods, writes and attributes."""

import copy
import dataclasses
import gc
import inspect
import pickle
import queue
import sys
import threading
from functools import partial
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_msprobe import MsprobeError, NumericalMismatch, record
from pytest_msprobe.store.golden import open_golden
from pytest_msprobe.trace.options import Options


class Net(nn.Module):
    def __init__(self, head=None):
        super().__init__()
        self.a, self.b, self.head = nn.Linear(16, 4), nn.Linear(16, 4), head

    def forward(self, x):
        return self.head(self, self.a(x)) if self.head else self.a(x)

    def encode(self, x):
        return self.a(x), self.spread(x)

    def spread(self, x):
        return self.b(x).exp()

    def twice(self, x):
        return self(x) + self(x)

    def width(self):
        return self.a.in_features


class Recorded:
    """The records of a block, by name."""

    def __init__(self, path):
        with open_golden(path, "") as self.trace:
            self.ops = {op.name: op for op in self.trace.ops}

    def names(self, kind):
        return [op.name for op in self.trace.ops if op.kind == kind]

    def value(self, name, slot="out"):
        return self.trace.values[self.ops[name].outputs[slot]]

    def elements(self, name, slot="out"):
        return self.value(name, slot).summary.whole.tolist()


@pytest.fixture
def watch(tmp_path):
    def run(model, block, **options):
        with record(tmp_path / "run.msprobe", model, **options) as check:
            block(*[check][: len(inspect.signature(block).parameters)])
        return Recorded(tmp_path / "run.msprobe")

    return run


X = torch.linspace(-1, 1, 128).reshape(8, 16)


@dataclasses.dataclass(slots=True)
class Answer:
    logits: torch.Tensor
    score: float
    _seconds: float


class Cache:
    def __init__(self, keys):
        self.keys, self.length = keys, 8


def test_numbers_arrays_lists_and_text_are_results(watch, tmp_path):
    def head(_, y):
        return {
            "answer": Answer(y, 0.5, 3.0),
            "array": np.arange(3.0),
            "rows": [[1, 2], [3, 4]],
            "ragged": [[1], [2, 3]],
            "text": "a secret answer",
            "cache": Cache(y + 1),
        }

    model = Net(head)
    run = watch(model, lambda: model(X))
    origins = {slot: run.value("output", slot).origin for slot in run.ops["output"].outputs}
    python = ["answer.score", "array", "rows", "ragged.0", "ragged.1", "text"]
    assert origins == {"out.cache.keys": "op", "out.answer.logits": "op"} | {
        f"out.{s}": "python" for s in python
    }
    assert run.value("output", "out.rows").shape == (2, 2)
    assert run.elements("output", "out.ragged.1") == [2, 3]
    assert run.value("output", "out.text").shape == (8,)


def test_a_returned_tensor_is_read_again(watch):
    def head(_, y):
        y = y.detach()
        y.numpy()[:] = 7
        return y

    model = Net(head)
    run = watch(model, lambda: model(X))
    assert (run.value("output").origin, run.elements("output")) == ("op", [7] * 32)


@pytest.mark.parametrize("level", ["mix", "api"])
def test_methods_give_results_when_the_block_calls_them(watch, level):
    model = nn.ModuleDict({"sub": Net()})
    model.sub.halved = partial(lambda self, x: self.a(x) / 2, model.sub)

    def block():
        model.sub.encode(X), model.sub.width(), model.state_dict(), model.sub.halved(X)
        model.sub.forward(X), model.sub.a(X)

    run = watch(model, block, level=level)
    assert run.names("output") == [
        "sub.encode.output",
        "sub.halved.output",
        "sub.forward.output",
        "sub.a.output#3",
    ]
    inner = ["sub.a.output", "sub.b.output", "sub.a.output#1", "sub.a.output#2"]
    assert run.names("module") == (inner if level == "mix" else [])
    assert (run.ops["exp"].method, run.ops["sub.a/linear"].method) == ("encode", "")


def test_each_call_of_the_whole_model_stays_a_result(watch):
    model = Net()
    assert watch(model, lambda: model.twice(X)).names("output") == ["output", "output#1", "twice.output"]


def test_watched_methods_can_be_copied_and_inspected_and_are_put_back(watch):
    model, before = Net(), dict(vars(Net))
    model.own = own = partial(Net.spread, model)

    def block():
        assert list(inspect.signature(model.encode).parameters) == ["x"]
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert type(twin.own) is partial
            assert twin.own.args[0] is twin
        model.own(X)

    assert watch(model, block).names("output") == ["own.output"]
    assert (dict(vars(Net)), model.own) == (before, own)


def test_tensors_from_outside_that_were_written(watch):
    model, given = Net(), [torch.zeros(4, 4) for _ in range(6)]

    def block(check):
        given[0][:2] = model(X)[:2].detach()
        given[1].data.fill_(2)
        given[2].numpy()[:] = 3
        given[3].data = given[3] + 1
        given[4].sum()
        given.pop().add_(1)
        given.append(torch.tensor([1.0]).add_(1))
        check.step()
        given[1][0].zero_()

    run = watch(model, block)
    records = [(op.name, op.op, op.scope.step) for op in run.trace.ops if op.kind == "state"]
    assert records == [
        (f"written{n}", "written", step) for n, step in ((0, 0), (1, 0), (2, 0), (3, 0), (1, 1))
    ]
    assert run.elements("written1", "value") == [0] * 4 + [2] * 12
    assert run.elements("written2", "value") == [3] * 16


@pytest.mark.parametrize("collect", [gc.collect, lambda: None], ids=["collected", "not yet"])
def test_garbage_is_no_result(watch, collect):
    cycles = [[torch.zeros(4)]]
    cycles[0].append(cycles[0])
    assert watch(None, lambda: (cycles.pop()[0].add_(1).sum(), None)[1] or collect()).names("state") == []


def test_tensors_left_in_attributes(watch):
    def head(model, y):
        model.a.losses = {"aux": y.square().mean()}
        model.memory[:8] = y.detach()
        return y * model.scale

    model = Net(head)
    model.memory, model.scale = torch.zeros(16, 4), torch.ones(4)
    run = watch(model, lambda check: (model(X), check.step()))
    records = [(op.name, op.op, list(op.outputs)) for op in run.trace.ops if op.kind == "state"]
    assert records == [("memory", "attribute", ["value"]), ("a.losses", "attribute", ["value.aux"])]


MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
IDS = torch.arange(12).reshape(2, 6)


class Tagger(nn.Module):
    def __init__(self, width=8, at_padding=0.0):
        super().__init__()
        self.embed, self.at_padding = nn.Embedding(12, width), at_padding

    def forward(self, ids, attention_mask, target=None):
        hidden = self.embed(ids)
        pooled = hidden[:, -1] * 2
        return hidden * (1 + self.at_padding * (attention_mask == 0)[..., None]), pooled


@pytest.mark.parametrize(
    ("width", "arguments", "options", "counted"),
    [
        (8, (IDS, MASK), {}, ["out.0"]),
        (6, (IDS, MASK), {}, ["out.0"]),  # the pooled output is as wide as the mask is long
        (8, (IDS, MASK), {"positions": "all"}, []),
        (8, (IDS, torch.ones_like(MASK)), {}, []),
        (8, (IDS, 1 - MASK), {}, []),  # ones mark the padding
        (8, (IDS, (1 - MASK) * -1e9), {}, []),
        (8, (IDS, MASK, IDS), {}, []),  # a second sequence, whose positions these may be
        (8, (IDS, torch.ones_like(MASK)), {"positions": [True, False]}, ["out.0", "out.1"]),
    ],
)
def test_which_outputs_have_positions_that_do_not_count(watch, width, arguments, options, counted):
    model = Tagger(width)
    assert list(watch(model, lambda: model(*arguments), **options).ops["output"].counted) == counted


def test_padding_is_zeroed_in_a_language_model(watch):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=12, attn_implementation="eager", **sizes)).eval()
    results = []
    run = watch(model, lambda: results.append(model(IDS, MASK, output_attentions=True)))
    [result] = results
    cache = next(key for key in result if key in ("cache", "past_key_values"))
    layer, by_head = result[cache].layers[0], MASK[:, None, :, None]
    expected = {
        "out.logits": result.logits * MASK[..., None],
        f"out.{cache}.layers.0.keys": layer.keys * by_head,
        f"out.{cache}.layers.0.values": layer.values * by_head,
        "out.attentions.0": result.attentions[0] * by_head,
    }
    norms = {slot: run.trace.values[value].summary.norm for slot, value in run.ops["output"].counted.items()}
    assert norms == pytest.approx({slot: tensor.norm().item() for slot, tensor in expected.items()}, rel=1e-5)
    assert list(run.ops["model.layers.0.mlp.output"].counted) == ["out"]

    run = watch(model, lambda: model.generate(IDS, attention_mask=MASK, max_new_tokens=2, do_sample=False))
    assert run.names("output") == ["output", "output#1", "generate.output"]
    assert [slot.rpartition(".")[2] for slot in run.ops["output#1"].counted] == ["keys", "values"]


@pytest.mark.filterwarnings("ignore:.*non-finite")  # T5 takes the logarithm of a distance of 0
def test_an_encoders_mask_says_nothing_of_the_decoder(watch):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=12, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = T5ForConditionalGeneration(config).eval()
    run = watch(model, lambda: model(IDS, attention_mask=MASK, labels=IDS, use_cache=False))
    assert list(run.ops["output"].counted) == ["out.encoder_last_hidden_state"]
    masked = {op.scope.module.partition(".")[0] for op in run.trace.ops if op.counted}
    assert "encoder" in masked
    assert not masked & {"decoder", "lm_head"}


def test_outputs_chooses_by_key_or_position():
    options = Options.parse({"outputs": ["logits", "hidden_*", 1]})
    slots = ["out", "out.logits", "out.hidden_states.2", "out.1.0", "out.10", "out.loss"]
    assert [slot for slot in slots if not options.counts(slot)] == ["out.10", "out.loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "logit"}, "matches nothing that was returned. Did you mean 'logits'"),
        ({"positions": [True] * 3}, "no output's shape begins so"),
        ({"positions": [0, 2]}, "other than 0 and 1"),
        ({"positions": [False]}, "false everywhere"),
        ({"positions": "real"}, "takes a boolean mask"),
    ],
)
def test_bad_choices_of_results(watch, options, message):
    model = Net(lambda _, y: {"logits": y})
    with pytest.raises(MsprobeError, match=message):
        watch(model, lambda: model(X), **options)


@pytest.mark.parametrize(
    ("rewrite", "reference"),
    [
        (lambda x: (x.sin(), x.cos()), lambda x: (x.cos(), x.sin())),
        (lambda x: (F.normalize(x), x)[1], F.normalize),
        (lambda x: x.softmax(-1).T, lambda x: x.softmax(-1)),
        (lambda x: (x.softmax(-1), None)[1], lambda x: x.softmax(-1)),
        (lambda x: x.sum().item() + 1, lambda x: x.sum().item()),
        (lambda x: F.relu(x).T, nn.ReLU()),
        (nn.Dropout(0.9), nn.Dropout(0.1)),
        (lambda x: F.dropout(x, 0.1, training=False) * 2, lambda x: F.dropout(x, 0.1) * 2),
        (
            lambda x: F.dropout(x, 0.1) + F.dropout(-x, 0.2) * 2,
            lambda x: F.dropout(x, 0.2) + F.dropout(-x, 0.1) * 2,
        ),
        (lambda x: F.dropout(x, 0.1) + x * 2, lambda x: F.dropout(x, 0.1) + F.dropout(x * 2, 0.1)),
    ],
    ids=[
        "swapped",
        "input",
        "transposed",
        "none",
        "number",
        "module",
        "rate",
        "off",
        "rates swapped",
        "one less",
    ],
)
def test_compare_fails_for_another_result(msprobe, rewrite, reference):
    with pytest.raises(NumericalMismatch):
        msprobe.compare(rewrite, (X,), reference=reference)


@pytest.mark.parametrize(
    ("rewrite", "reference"),
    [
        (lambda x: F.dropout(x, 0.1), nn.Dropout(0.1)),
        (lambda x: torch.cat([F.dropout(half, 0.1) for half in x.chunk(2)]), nn.Dropout(0.1)),
        (nn.Dropout(0.9).eval(), nn.Dropout(0.1).eval()),
        (
            lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
            lambda x: F.dropout((x @ x.T / 4).softmax(-1), 0.1) @ x,
        ),
    ],
    ids=["function", "split", "inference", "fused"],
)
def test_compare_passes_for_equal_dropout_rates(msprobe, rewrite, reference):
    assert msprobe.compare(rewrite, (X,), reference=reference).passed


def on_a_daemon(work, items):
    threads = [threading.Thread(target=work, args=(item,), daemon=True) for item in items]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def in_a_pool(method):
    def run(work, items):
        with ThreadPool(2) as pool:
            if method == "apply":
                return [pool.apply(work, (item,)) for item in items]
            return list(getattr(pool, method)(work, zip(items) if method == "starmap" else iter(items)))

    return run


class Workers:
    """Two daemons that take jobs from one queue."""

    def __init__(self):
        self.jobs = queue.Queue()
        self.threads = [threading.Thread(target=self.serve, daemon=True) for _ in range(2)]
        for thread in self.threads:
            thread.start()

    def serve(self):
        while job := self.jobs.get():
            job()
            self.jobs.task_done()

    def __call__(self, work, items):
        for item in items:
            self.jobs.put(partial(work, item))
        self.jobs.join()

    def close(self):
        for _ in self.threads:
            self.jobs.put(None)


@pytest.mark.parametrize(
    ("launch", "lane"),
    [
        (on_a_daemon, "daemon{}"),
        (in_a_pool("map"), "pool0.{}"),
        (in_a_pool("starmap"), "pool0.{}"),
        (in_a_pool("imap_unordered"), "pool0.{}"),
        (in_a_pool("apply"), "pool{}"),
    ],
    ids=["daemon", "map", "starmap", "imap_unordered", "apply"],
)
def test_work_on_daemons_and_pools_has_stable_lanes(watch, launch, lane):
    run = watch(None, lambda: launch(lambda n: X * n, range(4)))
    assert [(op.scope.lane, op.arguments["1"]) for op in run.trace.ops] == [
        (lane.format(n), n) for n in range(4)
    ]


@pytest.mark.parametrize("level", ["mix", "kernel"])
@pytest.mark.parametrize("earlier", [False, True], ids=["started in the block", "already waiting"])
def test_queue_workers_are_watched_and_left_as_they_were(watch, earlier, level):
    teams = [Workers()] if earlier else []

    def block():
        teams[:] = teams or [Workers()]
        teams[0](lambda n: X * n, range(4))

    run = watch(None, block, level=level)
    lanes = [(op.scope.lane, op.arguments["1"]) for op in run.trace.ops]
    assert lanes == [(f"queue0.job{n}", n) for n in range(4)]

    left, both = [], threading.Barrier(2)

    def look(_):
        both.wait(60)
        left.append(
            (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack(), sys.getprofile())
        )

    teams[0](look, range(2))
    teams[0].close()
    assert left == [(0, 0, None)] * 2
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()  # which can turn torch.compile off


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(16, 4)

    def forward(self, x):
        return F.gelu(self.encode(x)).view(x.size(0), -1)

    @torch.jit.export
    def encode(self, x):
        return self.a(x) * 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert", [lambda model: torch.jit.trace(model, X), torch.jit.script], ids=["trace", "script"]
)
def test_torchscript_is_made_inside_a_check(watch, convert):
    model, made = Exported(), []
    run = watch(model, lambda: (made.append(convert(model)), model(X)))
    assert "gelu" in run.ops
    assert torch.equal(made[0](X[:3]), model(X[:3]))
    assert made[0].code == convert(model).code


def test_compare_takes_a_function_that_wraps_another_runtime(msprobe):
    model = nn.Linear(16, 4)
    answer = model(X).detach().numpy()
    assert msprobe.compare(lambda x: torch.from_numpy(answer), (X,), reference=model).passed
    with pytest.raises(NumericalMismatch):
        msprobe.compare(lambda x: torch.from_numpy(answer * 2), (X,), reference=model)


class Int8Weight(torch.Tensor):
    """Keeps integers and a scale for each row, as torchao's weights do."""

    @staticmethod
    def __new__(cls, weight):
        self = torch.Tensor._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype)
        self.scale = weight.abs().amax(1, keepdim=True) / 127
        self.integers = (weight / self.scale).round().to(torch.int8)
        return self

    def dequantize(self):
        return self.integers * self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*(x.dequantize() if isinstance(x, cls) else x for x in args), **kwargs or {})


def test_a_quantized_subclass_is_read_as_the_numbers_it_stands_for(watch):
    weight = Int8Weight(X)
    run = watch(None, lambda: F.linear(X, weight))
    value = run.trace.values[run.ops["linear"].inputs["1"]]
    assert (value.shape, value.summary.norm) == ((8, 16), pytest.approx(X.norm().item(), rel=0.01))


def test_optimizer_state_and_earlier_gradients_are_not_recorded_twice(watch):
    model = Net()
    optimizer = torch.optim.Adam(model.a.parameters())

    def step():
        optimizer.zero_grad(set_to_none=False)
        model(X).sum().backward()
        optimizer.step()

    step()
    assert {op.op for op in watch(model, step).trace.ops if op.kind == "state"} == {"state"}


WRONG_RESULTS = """
    import threading
    from multiprocessing.pool import ThreadPool

    from tests.judge.run.test_results import Net

    def array(model, y):
        return y.detach().numpy() * (100 if CHANGED else 1)

    def number(model, y):
        return {"logits": y, "loss": y.square().mean().item() * (1.01 if CHANGED else 1)}

    def tokens(model, y):
        return [token + CHANGED for token in y.argmax(-1).tolist()]

    def text(model, y):
        return y, "no" if CHANGED else "yes"

    def through_numpy(model, y):
        y = y.detach()
        y.numpy()[0] *= 2 if CHANGED else 1
        return y

    def cache_write(model, y):
        if not CHANGED:
            model.store.keys[:8] = y.detach()
        return y

    def attribute(model, y):
        model.aux = y.square().mean() if CHANGED else y.square().mean() * 0.01
        return y

    class Store:
        def __init__(self):
            self.keys = torch.zeros(16, 4)

    @pytest.mark.parametrize("head", [array, number, tokens, text, through_numpy, cache_write, attribute])
    def test_head(msprobe, head):
        model, x = Net(head), torch.randn(8, 16)
        model.store = Store()
        with msprobe.golden(model):
            model(x)

    class Swapping(Net):
        def encode(self, x):
            return super().encode(x)[:: -1 if CHANGED else 1]

    def test_method(msprobe):
        model, x = Swapping(), torch.randn(8, 16)
        with msprobe.golden(model):
            model.encode(x)

    @pytest.mark.parametrize("pooled", [False, True])
    def test_thread(msprobe, pooled):
        model, x = Net(), torch.randn(8, 16)
        work = lambda: model(x).detach() * (3 if CHANGED else 2)
        with ThreadPool(1) as pool, msprobe.golden(model):
            if pooled:
                pool.apply(work)
            else:
                thread = threading.Thread(target=work, daemon=True)
                thread.start()
                thread.join()
"""


def test_a_golden_fails_for_each_kind_of_wrong_result(project):
    project.write(WRONG_RESULTS).record()
    first = project.goldens()
    project.record()
    assert project.goldens() == first
    project.run().assert_outcomes(passed=10)
    result = project.run("-rf", changed=True)
    result.assert_outcomes(failed=10)
    assert sum(line.startswith("FAILED") and "NumericalMismatch" in line for line in result.outlines) == 10


def test_a_golden_goes_by_what_counts(project):
    project.write("""
        from tests.judge.run.test_results import IDS, MASK, Net, Tagger, X

        @pytest.mark.parametrize("positions", [None, "all"])
        def test_padding(msprobe, positions):
            model = Tagger(at_padding=5.0 if CHANGED else 1.0)
            with msprobe.golden(model, positions=positions if CHANGED else None):
                model(IDS, MASK)

        def test_more_padding(msprobe):
            model, mask = Tagger(at_padding=1.0), MASK.clone()
            mask[1, 2] = 0 if CHANGED else 1
            with msprobe.golden(model):
                model(IDS, mask)

        @pytest.mark.parametrize("outputs", ["logits", "extra"])
        def test_outputs(msprobe, outputs):
            model = Net(lambda _, y: {"logits": y, "extra": y * (3 if CHANGED else 2)})
            with msprobe.golden(model, outputs=outputs if CHANGED else None):
                model(X)
    """).record()
    result = project.run("-rf", changed=True)
    failed = [line.split("::")[1].split()[0] for line in result.outlines if line.startswith("FAILED")]
    assert failed == ["test_padding[all]", "test_more_padding", "test_outputs[extra]"]


def test_compare_sends_no_gradient_into_what_does_not_count(msprobe):
    reference = Tagger()
    rewrite = copy.deepcopy(reference)
    rewrite.at_padding = 5.0
    assert msprobe.compare(rewrite, (IDS, MASK), reference=reference, backward=True).passed
    options = {"reference": reference, "backward": True, "positions": "all"}
    assert msprobe.compare(rewrite, (IDS, MASK), outputs=1, **options).passed
    with pytest.raises(NumericalMismatch):
        msprobe.compare(rewrite, (IDS, MASK), **options)
