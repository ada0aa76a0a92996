"""Recording outside pytest: record, PrecisionDebugger and seed_all."""

import json
import os
import random
import subprocess
import sys
import types
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from fixtures.faults import aten
from fixtures.small import MLP, net_step, same_bits, scaled
from pytest_msprobe import MsprobeError, PrecisionDebugger, record, seed_all
from tests.support.project import ROOT
from tests.support.stored import edited

pytestmark = pytest.mark.filterwarnings("ignore:.*holds an earlier run")


def configured(**config):
    Path("config.json").write_text(json.dumps({"dump_path": "dump"} | config))
    return PrecisionDebugger(config_path="config.json")


def train(debugger, steps=1, fault=None, **start):
    torch.manual_seed(0)
    model = MLP()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        x = torch.randn(8, 32)
        debugger.start(model=model, **start)
        with fault() if fault and step == steps - 1 else nullcontext():
            model(x).square().mean().backward()
        debugger.stop()
        optimizer.step()
        optimizer.zero_grad()
        debugger.step()


def files(folder="dump"):
    return sorted(file.relative_to(folder).as_posix() for file in Path(folder).rglob("*") if file.is_file())


def names(cli, run="dump", **wanted):
    rows = cli.report("show", run, code=0)["ops"]
    wanted = {"kind": "op", "phase": "forward"} | wanted
    return list(dict.fromkeys(row["name"] for row in rows if wanted.items() <= row.items()))


class TestRecord:
    def test_steps_and_saved_values(self, cli):
        for name, fault in (("bench", nullcontext), ("target", lambda: scaled(aten.gelu.default))):
            torch.manual_seed(0)
            model = MLP()
            with record(f"runs/{name}.msprobe", model) as run:
                for step in range(3):
                    with fault() if step == 2 else nullcontext():
                        run.save(model(torch.randn(8, 32)), "y")
                    run.step()
            assert run.report.passed
        cli.blames("runs/target.msprobe", "runs/bench.msprobe", name="act/gelu", step=2)
        cli.agrees("runs/target.msprobe", "runs/bench.msprobe", "--step", "1")

    def test_it_changes_no_bit(self, cli):
        same_bits(record("run"), lambda: MLP()(torch.randn(8, 32)))

    def test_an_error_loses_nothing(self, cli):
        with record("run"):
            torch.ones(3).exp()
        before = Path("run.msprobe").read_bytes()
        with pytest.raises(ZeroDivisionError), record("run"):
            torch.ones(3).cos()
            raise ZeroDivisionError
        assert Path("run.msprobe").read_bytes() == before
        assert names(cli, "run.interrupted.msprobe") == ["ones", "cos"]
        cli.refuses("compare", "run.interrupted.msprobe", "run.interrupted.msprobe", saying="breaks off")

    def test_mistakes(self, cli):
        with pytest.raises(MsprobeError, match="path of a file first"), record(MLP()):
            pass
        with pytest.raises(MsprobeError, match="Did you mean 'level'"), record("run", levle="api"):
            pass
        with pytest.raises(MsprobeError, match="recorded nothing"), record("run"):
            pass
        assert not list(Path().iterdir())


class TestDebugger:
    @pytest.mark.parametrize("task", ["statistics", "tensor"])
    @pytest.mark.parametrize("level", ["L0", "L1", "mix"])
    def test_two_runs(self, cli, task, level):
        for name, fault in (("bench", None), ("same", None), ("target", lambda: scaled(aten.gelu.default))):
            train(PrecisionDebugger(task=task, dump_path=name, level=level), 3, fault)
        assert files("bench") == [f"step{n}/rank.msprobe" for n in range(3)]
        cli.agrees("same", "bench")
        cli.blames("target", "bench", op="gelu", module="act", step=2, cause="kernel")
        cli.blames("target/step2", "bench", op="gelu", step=2)

    def test_weights_that_changed_between_steps(self, cli):
        for name, factor in (("bench", 1), ("target", 5)):
            torch.manual_seed(0)
            debugger, model = PrecisionDebugger(dump_path=name), MLP()
            for _ in range(2):
                debugger.start(model)
                model(torch.ones(32))
                debugger.step()
                model.norm.weight.data *= factor
        cli.blames("target", "bench", cause="parameters", module="norm", step=1)

    def test_steps_and_the_first_one(self, cli):
        debugger = configured(step=[1, "101-102"])
        debugger.set_init_step(100)
        train(debugger, 4)
        assert files() == ["step101/rank.msprobe", "step102/rank.msprobe"]

    def test_ranks_without_a_group(self, cli):
        for rank in range(3):
            debugger = configured(rank=["1-2"])
            debugger.set_init_step(np.int64(0))
            train(debugger, rank_id=rank)
        assert files() == ["step0/rank1.msprobe", "step0/rank2.msprobe"]

    @pytest.mark.parametrize(
        ("task", "expected"),
        [
            ({"list": ["linear"]}, ["fc1/linear", "fc2/linear"]),
            ({"list": ["Functional.linear.1.forward", "gelu"]}, ["act/gelu", "fc2/linear"]),
            ({"list": ["Module.norm.LayerNorm", "Tensor.__add__"]}, ["norm/layer_norm", "add"]),
            (
                {"scope": ["Functional.gelu.0.forward", "Functional.linear.1.forward"]},
                ["act/gelu", "norm/layer_norm", "fc2/linear"],
            ),
            (
                {
                    "scope": ["Module.norm.LayerNorm.forward.0", "Module.fc2.Linear.forward.0"],
                    "list": ["Linear"],
                },
                ["fc2/linear"],
            ),
        ],
    )
    def test_list_and_scope(self, cli, task, expected):
        train(configured(level="mix", statistics=task))
        assert names(cli) == expected
        assert names(cli, phase="backward") == [f"{name}.backward" for name in reversed(expected)]

    @pytest.mark.parametrize(
        ("task", "entry", "code"),
        [
            ({"list": ["gelu"]}, "gelu", 0),
            ({"list": ["gelu"]}, "gelu.0.forward", 1),
            ({"list": ["Functional.gelu.0.forward"]}, "gelu.0.forward", 0),
            ({"scope": ["Functional.gelu.0.forward"] * 2}, "gelu.0.forward", 0),
        ],
    )
    def test_a_dump_may_lack_backward_only_if_forward_entries_were_chosen(self, cli, task, entry, code):
        (net, step), debugger = net_step(), configured(statistics=task)
        debugger.start(model=net)
        step()
        debugger.stop()
        edited("tensor-L1/bench", "theirs", lambda data: {k: v for k, v in data.items() if entry in k})
        assert ("this run ends without" in cli("compare", "theirs", "dump", code=code).out) == bool(code)

    def test_data_mode_and_tensor_list(self, cli):
        train(configured(statistics={"data_mode": ["forward"], "tensor_list": ["gelu"]}))
        assert names(cli, phase="backward") == []
        assert "as they were saved" in cli("repro", "dump", "act/gelu", code=0).out
        assert "drawn" in cli("repro", "dump", "fc1/linear", code=0).out

    def test_md5_means_every_bit(self, cli):
        for mode, code in (("statistics", 0), ("md5", 1)):
            for name, fault in (("bench", None), ("target", lambda: scaled(aten.gelu.default, 1 + 2e-7))):
                train(configured(dump_path=name, statistics={"summary_mode": mode}), fault=fault)
            cli("compare", "target", "bench", code=code)

    def test_made_anew_in_a_loop_it_counts_on(self, cli):
        for _ in range(2):
            train(configured())
        assert files() == ["step0/rank.msprobe", "step1/rank.msprobe"]

    def test_an_earlier_run_in_the_folder_is_named(self, cli):
        train(configured(step=["0-1"]), 2)
        with pytest.warns(UserWarning, match="holds an earlier run"):
            train(configured())
        assert "several runs" in cli.agrees("dump", "dump")["notes"][0]

    def test_a_list_of_models_is_named_as_in_msprobe(self, cli):
        debugger, chunks = configured(), [MLP(), MLP()]
        debugger.start(chunks)
        chunks[1](torch.ones(32))
        debugger.stop()
        assert names(cli, op="gelu") == ["1.act/gelu"]

    def test_gradients_that_add_up_over_several_starts(self, cli):
        debugger, model = configured(level="mix"), MLP()
        for _ in range(2):
            debugger.start(model)
            model(torch.randn(8, 32)).sum().backward()
            debugger.stop()
        cli("export", "dump", "out", code=0)
        assert "Module.fc1.Linear.parameters_grad.1.bias" in names(
            cli, "out", kind="gradient", phase="backward"
        )
        cli.agrees("out", "dump")

    def test_tokens(self, cli):
        debugger, model = configured(), torch.nn.Sequential(torch.nn.Tanh())
        debugger.start(model, token_range=[1, 2])
        for _ in range(4):
            model(torch.ones(2))
        debugger.stop()
        assert names(cli, op="tanh") == ["0/tanh#1", "0/tanh#2"]

    def test_several_starts_in_a_step(self, cli):
        def run(name, parts, fault=nullcontext):
            debugger = PrecisionDebugger(dump_path=name)
            for part in range(parts):
                debugger.start()
                with fault() if part else nullcontext():
                    torch.nn.functional.gelu(torch.arange(9.0) + part)
                debugger.stop()

        run("bench", 3)
        run("bench", 2)
        assert files("bench") == ["step0/rank.msprobe", "step0/rank.part1.msprobe"]
        run("target", 2, lambda: scaled(aten.gelu.default))
        cli.blames("target", "bench", op="gelu", cause="kernel")

    def test_saving_from_inside_a_model(self, cli):
        class Saving(torch.nn.Linear):
            def forward(self, x):
                PrecisionDebugger.save({"x": x, "n": 3}, "given", save_backward=False)
                PrecisionDebugger.save(y := super().forward(x), "made")
                return y

        debugger = PrecisionDebugger(dump_path="dump", level="debug")
        Saving(2, 2)(torch.ones(2, requires_grad=True)).square().sum().backward()
        debugger.step()
        assert {row["name"] for row in cli.report("show", "dump", code=0)["ops"]} == {
            "given",
            "made",
            "made.grad",
        }

    def test_custom_apis(self, cli):
        library = types.SimpleNamespace(swish=lambda x: x * x.sigmoid())
        debugger, x = configured(), torch.ones(3)
        for change in (debugger.register_custom_api, debugger.restore_custom_api):
            change(library, "swish")
            debugger.start()
            library.swish(x)
            debugger.step()
        rows = cli.report("show", "dump", code=0)["ops"]
        assert [(row["step"], row["op"]) for row in rows] == [(0, "swish"), (1, "sigmoid"), (1, "mul")]
        with pytest.raises(MsprobeError, match="Did you mean 'swish'"):
            debugger.register_custom_api(library, "swich")

    @pytest.mark.slow
    def test_ranks_and_a_crash(self, cli):
        Path("train.py").write_text(
            "import sys, torch, torch.distributed as dist\n"
            "from contextlib import nullcontext\n"
            "from fixtures.faults import aten\n"
            "from fixtures.small import MLP, scaled\n"
            "from pytest_msprobe import PrecisionDebugger, seed_all\n"
            "rank = int(sys.argv[1])\n"
            "store = dist.FileStore('store', 2)\n"
            "dist.init_process_group('gloo', store=store, rank=rank, world_size=2)\n"
            "for name in ('bench', 'target'):\n"
            "    seed_all()\n"
            "    model = torch.nn.parallel.DistributedDataParallel(MLP())\n"
            "    debugger, x = PrecisionDebugger(dump_path=name), torch.randn(8, 32) + rank\n"
            "    for step in range(2):\n"
            "        debugger.start(model)\n"
            "        wrong = (name, rank, step) == ('target', 1, 1)\n"
            "        with scaled(aten.gelu.default) if wrong else nullcontext():\n"
            "            model(x).sum().backward()\n"
            "        if (name, step) == ('target', 1):\n"
            "            raise ZeroDivisionError\n"
            "        debugger.stop()\n"
            "        debugger.step()\n"
        )
        environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [
            subprocess.Popen([sys.executable, "train.py", str(rank)], env=environment) for rank in range(2)
        ]
        assert [rank.wait(200) for rank in ranks] == [1, 1]
        assert cli.blames("target", "bench", op="gelu", rank=1, step=1)["other_faults"] == []
        cli.agrees("target", "bench", "--step", "0")
        cli.refuses("compare", "target", "target", saying="step1/rank0.msprobe breaks off")


class TestConfig:
    STOCK = {  # noqa: RUF012
        "task": "statistics",
        "dump_path": "./转储",
        "rank": [],
        "step": [],
        "level": "L1",
        "async_dump": False,
        "statistics": {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": "statistics"},
        "tensor": {"scope": [], "list": [], "data_mode": ["all"]},
    }

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
    def test_as_people_save_it(self, cli, encoding):
        text = json.dumps(self.STOCK, indent=4, ensure_ascii=False).replace("\n", "\r\n")
        Path("config.json").write_bytes(text.encode(encoding))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            train(PrecisionDebugger("config.json"))
        assert files("转储") == ["step0/rank.msprobe"]

    @pytest.mark.parametrize(
        ("config", "words"),
        [
            ({"levle": "L1"}, "'levle' is not supported. Did you mean 'level'"),
            ({"statistics": {"lists": []}}, "'statistics.lists' is not supported"),
            ({"task": "run_ut"}, "run_ut is not supported; use msprobe.shadow"),
            ({"enable_dataloader": True}, "enable_dataloader is not supported"),
            ({"task": "tensor", "tensor": {"bench_path": "x"}}, "tensor.bench_path is not supported"),
            ({"statistics": {"list": ["name-regex(a)"]}}, "statistics.list: name-regex"),
            ({"statistics": {"list": "gelu"}}, "statistics.list takes a list"),
            ({"statistics": {"scope": ["gelu"]}}, "statistics.scope takes the full names"),
            ({"statistics": {"scope": ["Torch.a.0.forward", "Torch.a.0.backward"]}}, "Name the forward call"),
            ({"statistics": {"data_mode": ["fwd"]}}, "unknown statistics.data_mode 'fwd'"),
            ({"statistics": []}, "statistics takes an object"),
            ({"step": ["3-1"]}, "step takes numbers"),
            ({"level": "L3"}, "unknown level 'L3'"),
            ({"dump_path": "C:\temp"}, "write a backslash twice"),
        ],
    )
    def test_what_cannot_be_done_is_an_error(self, cli, config, words):
        with pytest.raises(MsprobeError, match=f"config.json: .*{words}"):
            configured(**config)

    @pytest.mark.parametrize(
        ("config", "words"),
        [
            ({"async_dump": True}, "async_dump has no effect"),
            ({"risk_level": "CORE"}, "risk_level has no effect"),
            ({"acc_check": {"white_list": []}}, "acc_check has no effect"),
            ({"statistics": {"data_mode": ["input"]}}, "input in statistics.data_mode has no effect"),
            ({"statistics": {"list": ["gelu", "gleu"]}}, "'gleu' in the configuration has matched nothing"),
        ],
    )
    def test_what_changes_nothing_is_a_warning(self, cli, config, words):
        with pytest.warns(UserWarning, match=words):
            train(configured(**config))
        assert files()

    @pytest.mark.parametrize(
        ("text", "words"),
        [
            ('{"level": "L1",}', "line 1 column"),
            ('{"level": "L0", "level": "L1"}', "'level' is given twice"),
            ("[]", "object"),
        ],
    )
    def test_broken_json(self, cli, text, words):
        Path("config.json").write_text(text)
        with pytest.raises(MsprobeError, match=f"config.json.*{words}"):
            PrecisionDebugger("config.json")


def test_seed_all(monkeypatch):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    monkeypatch.setenv("PYTHONHASHSEED", "0")
    x = torch.ones(100)
    try:
        seed_all(7, mode=True, rm_dropout=True)
        first = draws()
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.nn.Dropout(0.5)(x).all()
        assert torch.nn.functional.dropout(x).all()
        lstm = torch.nn.LSTM(100, 8, 2, dropout=0.5)
        assert torch.equal(lstm(x[None])[0], lstm(x[None])[0])
    finally:
        PrecisionDebugger.seed_all(7)
    assert draws() == first
    assert not torch.are_deterministic_algorithms_enabled()
    assert not torch.nn.Dropout(0.5)(x).all()
