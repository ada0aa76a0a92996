"""The command's outputs, and its other subcommands."""

import csv
import math
import os
import pty
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import openpyxl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures.architectures import ARCHITECTURES
from fixtures.faults import KERNELS, aten, plant
from fixtures.small import MLP, net_step, scaled
from pytest_msprobe import record
from tests.support.project import ROOT
from tests.support.stored import GELU, RELEASES, edited, file_of, renamed, sample


def table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def recorded(path, fault=None, **options):
    torch.manual_seed(0)
    model, x = MLP(), torch.randn(8, 32)
    with fault or nullcontext(), record(path, model, **options) as run:
        run.save(y := model(x), "y")
        y.square().sum().backward()
    return f"{path}.msprobe"


def test_both_ways_to_start_it_and_progress_on_a_terminal_only():
    pair = [str(sample(f"statistics-mix/{side}")) for side in ("target", "bench")]
    done = subprocess.run(
        [Path(sys.executable).with_name("pytest-msprobe"), "compare", *pair], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.startswith("gelu (forward) computes another result")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-X", "importtime", "-m", "pytest_msprobe", "compare", pair[1], pair[1]]
    with subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        seen = b""
        with pytest.raises(OSError, match="Input/output"):
            while True:
                seen += os.read(ours, 65536)
    os.close(ours)
    assert process.returncode == 0
    assert b"judging" in seen
    assert b" torch" not in seen  # statistics need no framework


def test_misuse(cli):
    cli.refuses(saying="COMMAND")
    cli.refuses("compare", "one", saying="BENCH")
    cli.refuses("show", sample("debug"), "--step", "first", saying="--step")


class TestSheets:
    @pytest.mark.parametrize("pair", ["statistics-mix", "tensor-L1", "md5-L1"])
    def test_it_is_msprobes_own_but_for_the_verdict(self, cli, pair):
        cli("compare", sample(f"{pair}/target"), sample(f"{pair}/bench"), "--csv", "out/a.csv", code=1)
        ours, theirs = table("out/a.csv"), table(sample(pair) / "compare_result.csv")
        assert list(ours[0]) == list(theirs[0])
        expected = {row["NPU Name"]: row for row in theirs if row["NPU Dtype"].startswith("torch")}
        assert {row["NPU Name"] for row in ours} == expected.keys()
        for row in ours:
            for column in row.keys() - {"Result", "Err_message", "NPU_Stack_Info"}:
                mine, its = row[column].rstrip("%"), expected[row["NPU Name"]][column].rstrip("%")
                if mine != its and its != "unsupported":
                    assert float(mine) == pytest.approx(float(its), rel=1e-5, abs=1e-11), (
                        row["NPU Name"],
                        column,
                    )
        assert [row["NPU Name"] for row in ours if row["Result"] == "error"] == [f"{GELU}.output.0"]

    def test_xlsx_has_the_same_cells(self, cli):
        cli(
            "compare",
            sample("two-rank"),
            sample("statistics-mix/bench"),
            "--csv",
            "a.csv",
            "--xlsx",
            "a.xlsx",
            code=1,
        )
        header, *rows = openpyxl.load_workbook("a.xlsx").active.iter_rows(values_only=True)
        plain = table("a.csv")
        assert list(header) == list(plain[0])
        for column in ("NPU Name", "Result", "Rank"):
            assert [str(row[header.index(column)]) for row in rows] == [row[column] for row in plain]
        assert {row["Rank"] for row in plain if row["Result"] == "error" and GELU in row["NPU Name"]} == {"1"}

    @pytest.mark.parametrize("name", ["=1+1", "@SUM(A1)", "-2", "+3", "{=1+1}", "http://x"])
    def test_names_stay_text(self, cli, name):
        target = edited("statistics-mix/bench", "target", renamed(GELU, name))
        cli("compare", target, target, "--csv", "a.csv", "--xlsx", "a.xlsx", code=0)
        [cell] = (
            row[0] for row in openpyxl.load_workbook("a.xlsx").active if row[0].value == f"{name}.output.0"
        )
        assert (cell.data_type, cell.hyperlink) == ("s", None)
        assert f"{name}.output.0" in [row["NPU Name"].removeprefix("'") for row in table("a.csv")]
        assert not any(
            cell[:1] in "=+-@" for row in table("a.csv") for cell in (row["NPU Name"], row["Bench Name"])
        )

    def test_an_output_overwrites_no_dump(self, cli):
        file = file_of(edited("statistics-mix/bench", "target", lambda data: None))
        before = file.read_bytes()
        cli.refuses("compare", file, file, "--csv", file, saying="would overwrite")
        cli.refuses("compare", file, file, "--html", file / "a.html", saying="Cannot write")
        Path("Makefile").write_text("all:")
        cli.refuses("compare", file, file, "--csv", "Makefile", saying="would overwrite")
        cli.refuses("compare", file, file, "--csv", "a.xlsx", saying="another kind")
        cli.refuses("compare", file, file, "--csv", "a", "--html", "a", saying="another kind")
        cli.refuses("compare", file, file, "--html", "a" * 300, saying="too long")
        assert file.read_bytes() == before

    def test_the_error_is_on_the_culprit_when_that_was_traced_back(self, cli):
        for name, factor in (("target", 3), ("bench", 2)):
            torch.manual_seed(0)
            model, x = MLP(), torch.randn(8, 32)
            with record(name, model):
                model(x * factor)
        cli.blames("target.msprobe", "bench.msprobe", "--csv", "a.csv", cause="arguments")
        assert [row["NPU Name"] for row in table("a.csv") if row["Result"] == "error"] == ["mul.output.0"]


class TestGoldens:
    @pytest.mark.parametrize("store", ["fingerprint", "tensor", "checksum"])
    @pytest.mark.parametrize(
        ("op", "culprit"),
        [
            (aten.gelu.default, {"name": "act/gelu", "phase": "forward"}),
            (aten.native_layer_norm_backward.default, {"op": "layer_norm", "phase": "backward"}),
        ],
    )
    def test_two_goldens(self, cli, store, op, culprit):
        bench = recorded("bench", store=store)
        cli.agrees(recorded("same", store=store), bench)
        report = cli.blames(
            recorded("target", scaled(op, 1.001), store=store), bench, "--csv", "a.csv", **culprit
        )
        assert bool(report["culprit"]["error_map"]) == (store == "tensor")
        assert sum(row["Result"] == "error" for row in table("a.csv")) == 1

    @pytest.mark.parametrize("options", [[], ["--statistics"]])
    def test_a_golden_of_zeros_allows_nothing_else(self, cli, options):
        x = torch.arange(100.0)
        for name, fault in (
            ("bench", nullcontext()),
            ("target", plant(aten.sub.Tensor, lambda _, a, b, **k: a + b)),
        ):
            with fault, record(name):
                x - x
        cli.blames("target.msprobe", "bench.msprobe", *options, op="sub")

    def test_two_last_bits_in_a_bfloat16_activation(self, cli):
        x = torch.linspace(-3, 3, 4096).bfloat16()
        for name, fault in (("bench", nullcontext()), ("target", scaled(aten.gelu.default, 1.015))):
            with fault, record(name):
                torch.nn.functional.gelu(x)
        cli.blames("target.msprobe", "bench.msprobe", op="gelu")

    def test_they_must_be_recorded_alike(self, cli):
        pair = recorded("a", level="module"), recorded("b")
        cli.refuses("compare", *pair, saying=["level='module'", "--statistics"])
        cli.agrees(*pair, "--statistics")

    @pytest.mark.parametrize("name", ["statistics-mix", "tensor-L1", "md5-L1"])
    def test_a_golden_and_a_dump(self, cli, name):
        for path, fault in (("sound", nullcontext()), ("wrong", scaled(aten.gelu.default))):
            net, step = net_step()
            with fault, record(path, net):
                step()
        options = ["--statistics"] if name == "md5-L1" else []  # the sample has the bits of another CPU
        for release in RELEASES:
            cli.agrees("sound.msprobe", sample(f"{name}/bench", release), *options)
            cli.agrees(sample(f"{name}/bench", release), "sound.msprobe", *options)
            cli.blames("wrong.msprobe", sample(f"{name}/bench", release), *options, name="gelu")
        if name != "md5-L1":  # its fault shows in checksums only
            cli.blames(sample(f"{name}/target"), "sound.msprobe", name=GELU)

    def test_a_golden_is_held_to_the_checksums_of_a_dump(self, cli):
        first = "Functional.linear.0.forward"

        def keep_the_checksum_of_the_input(data):
            """No kernel has made it, so it has the same bits on every CPU."""
            for entry in data.values():
                for tensor in (t for key in ("input_args", "input", "output") for t in entry.get(key, [])):
                    if tensor and tensor is not data[first]["input_args"][0]:
                        del tensor["md5"]

        bench = edited("md5-L1/bench", "bench", keep_the_checksum_of_the_input)
        x = torch.load(file_of(sample("tensor-L1/bench"), f"{first}.input.0.pt"), weights_only=True).detach()
        for path, rows in (("sound", [0, 1, 2]), ("swapped", [1, 0, 2])):
            net, given = net_step()[0], x[rows].requires_grad_()
            with record(path, net):
                y = net(given)
                (y * y).sum().backward()
        cli.agrees("sound.msprobe", bench)
        cli.blames("swapped.msprobe", bench, name="fc1/linear", cause="inputs")
        cli.agrees("swapped.msprobe", bench, "--statistics")

    @pytest.mark.slow
    def test_other_kernels_raise_no_alarm(self, cli):
        script = (
            "import sys, torch, pytest_msprobe\n"
            "from fixtures.architectures import ARCHITECTURES\n"
            "for name in sys.argv[1:]:\n"
            "    torch.manual_seed(0)\n"
            "    model, step = ARCHITECTURES[name](torch.float32)\n"
            "    with pytest_msprobe.record(f'other-{name}', model):\n"
            "        step()\n"
        )
        names = ["convnet_adamw", "torch_transformer", "gru"]
        other = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}
        subprocess.run(
            [sys.executable, "-c", script, *names],
            env=os.environ | other | {"PYTHONPATH": str(ROOT)},
            check=True,
        )
        for name in names:
            torch.manual_seed(0)
            model, step = ARCHITECTURES[name](torch.float32)
            with record(name, model):
                step()
            for options in ([], ["--statistics"]):
                report = cli.agrees(f"other-{name}.msprobe", f"{name}.msprobe", *options)
                assert any(row["error"] for row in report["ops"])

    def test_the_ranks_of_a_stored_sample(self, cli):
        first = next(ROOT.glob("fixtures/formats/2/goldens/*/*.rank0of2.msprobe"))
        every = first.with_name(first.name.replace(".rank0of2", ""))
        assert cli.agrees(every, every)["compared"] > cli.agrees(first, first)["compared"]
        cli.refuses("show", first.parent, saying="several runs")


class TestShow:
    def test_a_dump(self, cli):
        text = cli("show", sample("arg-types"), "pad", code=0).out
        assert "mode='constant'" in text
        assert "bfloat16[2, 5]" in text
        assert "gelu" not in text
        cli.refuses("show", sample("arg-types"), "gleu", saying="Did you mean 'gelu'")
        assert "choose another with --rank" in cli("show", sample("two-rank"), code=0).out
        rows = cli.report("show", sample("two-rank"), "--rank", "1", code=0)["ops"]
        assert next(row["max"] for row in rows if row["name"] == GELU) == "inf"

    @given(st.lists(st.floats(width=32), min_size=1, max_size=100))
    def test_statistics_are_those_of_torch(self, numbers):
        import numpy as np

        from pytest_msprobe.trace.fingerprint import extremes_and_mean

        tensor = torch.tensor(numbers, dtype=torch.float64)
        size = float(tensor[tensor.isfinite()].abs().sum())
        found = extremes_and_mean(np.array(numbers, np.float32), "float32")
        assert found == pytest.approx(
            [float(tensor.max()), float(tensor.min()), float(tensor.mean())], abs=1e-6 * size, nan_ok=True
        )

    def test_a_golden(self, cli):
        with record("run"):
            torch.arange(-3.0, 997.0).abs()
        [_, row] = cli.report("show", "run.msprobe", code=0)["ops"]
        assert (row["name"], row["max"], row["min"], row["mean"]) == ("abs", 996, 0, pytest.approx(496.512))


class TestOverflow:
    @pytest.mark.parametrize("release", RELEASES)
    def test_dumps(self, cli, release):
        report = cli.report("overflow", sample("nan-inf", release), code=1)
        assert (report["culprit"]["name"], report["culprit"]["cause"]) == (GELU, "non-finite")
        assert [fault["op"] for fault in report["other_faults"]] == ["log", "div", "mul"]
        cli("overflow", sample("statistics-mix/target", release), code=0)
        assert (
            cli.report("overflow", sample("two-rank", release), "--rank", "0", code=1)["culprit"]["op"]
            == "all_reduce"
        )

    def test_what_no_entry_has_made(self, cli):
        def change(data):
            data[GELU]["input_args"][0]["Max"] = math.inf

        assert "is given infinity" in cli("overflow", edited("tensor-L1/bench", "target", change), code=1).out

    def test_modules_alone(self, cli):
        def change(data):
            data["Cell.fc2.Dense.forward.0"]["output"][0].update(Max=math.nan, Min=math.nan)

        assert (
            cli.report("overflow", edited("mindspore-tensor-L0", "target", change), code=1)["culprit"][
                "module"
            ]
            == "fc2"
        )

    def test_a_mask_is_none_and_the_backward_pass_counts(self, cli):
        x = torch.zeros(100, requires_grad=True)
        with record("masked"):
            x.masked_fill(torch.arange(100) > 50, -math.inf).softmax(0)
        cli("overflow", "masked.msprobe", code=0)
        with pytest.warns(RuntimeWarning, match="non-finite"), record("root"):
            x.sqrt().sum().backward()
        culprit = cli.report("overflow", "root.msprobe", code=1)["culprit"]
        assert (culprit["op"], culprit["phase"]) == ("sqrt", "backward")

    @pytest.mark.parametrize(
        "last", [lambda x: x.sum(), lambda x: torch.nn.functional.cross_entropy(x, torch.tensor(99))]
    )
    def test_a_mask_that_reaches_the_loss(self, cli, last):
        with pytest.warns(RuntimeWarning, match="minus infinity"), record("run"):
            last(torch.zeros(100).masked_fill(torch.arange(100) > 50, -math.inf))
        assert cli.report("overflow", "run.msprobe", code=1)["culprit"]["op"] in ("sum", "cross_entropy")

    def test_a_dump_with_no_inputs(self, cli):
        def change(data):
            data[GELU]["output"][0]["Min"] = -math.inf
            return {name: {"output": entry["output"]} for name, entry in data.items()}

        cli("overflow", edited("md5-L1/bench", "target", change), code=0)

    def test_checksums_cannot_tell(self, cli):
        cli.refuses("overflow", recorded("run", store="checksum"), saying="holds no figures")


class TestRepro:
    @pytest.mark.parametrize(
        ("dump", "name", "op", "tensors"),
        [
            ("tensor-L1/target", GELU, aten.gelu.default, "as they were saved"),
            ("statistics-mix/target", f"{GELU}.output.0", aten.gelu.default, "1 drawn"),
            (
                "tensor-L1/bench",
                "Functional.gelu.0.backward",
                aten.gelu_backward.default,
                "as they were saved",
            ),
            (
                "statistics-mix/bench",
                "Functional.softmax.0.backward",
                aten._softmax_backward_data.default,
                "2 drawn",
            ),
        ],
    )
    def test_it_fails_with_the_fault_and_passes_without(self, cli, project, dump, name, op, tensors):
        assert tensors in cli("repro", sample(dump), name, "--out", project.path / "repro", code=0).out
        assert "pytest_msprobe" not in project.reproduces({"repro": "repro"}, scaled(op, 1.001))

    def test_the_command_in_a_report_works(self, cli):
        report = cli.blames(
            recorded("target", KERNELS["tail_unwritten"](), store="tensor"), recorded("bench")
        )
        with KERNELS["tail_unwritten"]():
            assert "it fails on cpu" in cli(*report["repro_command"].split()[1:], code=0).out
        assert Path(".msprobe/repros/.msprobe-repros").exists()

    def test_every_op_of_the_sample_with_many_kinds_of_arguments(self, cli, project):
        names = {row["name"] for row in cli.report("show", sample("arg-types"), code=0)["ops"]}
        for name in names - {"Torch.abs.0.forward"}:  # of an empty tensor
            cli(
                "repro",
                sample("arg-types"),
                name,
                "--out",
                project.path / f"{name.replace('.', '_')}",
                code=0,
            )
        assert project.run().parseoutcomes() == {"passed": len(list(project.path.rglob("test_*.py")))}

    @given(st.floats(-1e3, 1e3), st.floats(1e-3, 1e3), st.sampled_from(["float32", "float64", "int64"]))
    def test_drawn_values_keep_within_the_statistics(self, low, span, dtype):
        import numpy as np

        from pytest_msprobe.tools.stored.synthetic_values import draw_from_statistics
        from pytest_msprobe.trace.records import Statistics, Summary, Value

        real = np.random.default_rng(1).triangular(low, low + span / 3, low + span, 4000).astype(dtype)
        wide = real.astype(float)
        figures = Statistics(wide.max(), wide.min(), wide.mean(), np.linalg.norm(wide))
        drawn = draw_from_statistics(
            Value(dtype, (40, 100), Summary("", statistics=figures)), np.random.default_rng(0)
        )
        assert (drawn.dtype, drawn.shape, drawn.max(), drawn.min()) == (
            dtype,
            (40, 100),
            real.max(),
            real.min(),
        )
        assert dtype == "int64" or abs(drawn.mean(dtype=float) - wide.mean()) < span / 20

    @pytest.mark.parametrize(
        "api",
        [
            "Torch.save",
            "Torch.load",
            "Torch.from_file",
            "Torch.hub.load",
            "Tensor.apply_",
            "Torch.__import__",
        ],
    )
    def test_only_ops_are_run(self, cli, api):
        def change(data):
            data[GELU]["input_args"].append({"type": "str", "value": "written"})
            return renamed("Functional.gelu", api)(data)

        cli.refuses(
            "repro", edited("tensor-L1/bench", "dump", change), f"{api}.0.forward", saying="not an op"
        )
        assert not Path("written").exists()

    def test_text_stays_text(self, cli, project):
        dump = edited("statistics-mix/bench", "dump", lambda data: None)
        for file in dump.rglob("*.json"):
            file.write_text(
                file.read_text().replace("fc1", r"x\nraise SystemExit\n'''").replace("train.py", r"\rraise")
            )
        cli("repro", dump, "Functional.linear.0", "--out", project.path / "repro", code=0)
        project.run("repro").assert_outcomes(passed=1)

    def test_refusals(self, cli):
        dump = sample("statistics-mix/bench")
        cli.refuses("repro", dump, "Functional.gelu.1.forward", saying=f"Did you mean '{GELU}'")
        cli.refuses("repro", dump, "Module.fc1.Linear.forward.0", saying="not the call of one op")
        cli.refuses("repro", dump, GELU, "--device", "npu", saying="npu")
        cli.refuses("repro", dump, GELU, "--out", dump, saying="exists")
        cli.refuses("repro", sample("two-rank"), GELU, saying="--rank")
        cli.refuses("repro", sample("arg-types", "8.2.1"), "Tensor.to.0.forward", saying="argument 1")


class TestExport:
    @pytest.mark.parametrize("options", [{}, {"store": "tensor"}, {"level": "api"}, {"level": "module"}])
    def test_it_reads_back(self, cli, options):
        for name, fault in (("bench", None), ("target", scaled(aten.gelu.default))):
            assert "step0/rank" in cli("export", recorded(name, fault, **options), name, code=0).out
        cli.agrees("bench", "bench.msprobe")
        cli.agrees("bench.msprobe", "bench")
        module = "" if options.get("level") == "api" else "act"
        cli.blames(
            "target", "bench", module=module, op="GELU" if options.get("level") == "module" else "gelu"
        )
        assert bool(list(Path("bench").rglob("*.pt"))) == ("store" in options)

    def test_the_names_are_msprobes(self, cli):
        net, step = net_step()
        with record("run", net):
            step()
        cli("export", "run.msprobe", "out", code=0)
        names = [
            {row["name"] for row in cli.report("show", run, code=0)["ops"]}
            for run in ("out", sample("statistics-mix/bench"))
        ]
        assert names[0] - {"Torch.ones_like.0.forward"} == {
            name for name in names[1] if "Linear.backward" not in name
        }
        cli.blames(sample("statistics-mix/target"), "out", name=GELU)
        cli.agrees("out", sample("statistics-mix/bench"))

    def test_a_negative_number(self, cli):
        with record("run"):
            torch.arange(9.0).log_softmax(0).mean()
        cli("export", "run.msprobe", "out", code=0)
        cli.agrees("out", "run.msprobe")

    def test_names_that_msprobe_refuses_stay_apart(self, cli):
        model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in "层头"})
        with record("run", model):
            model["头"](model["层"](torch.ones(2))).sum().backward()
        cli("export", "run.msprobe", "out", code=0)
        assert sum(row["kind"] == "gradient" for row in cli.report("show", "out", code=0)["ops"]) == 4

    def test_a_name_stays_in_the_folder(self, cli):
        model = torch.nn.ModuleDict({"/up/ and": torch.nn.Linear(2, 2)})
        with record("run", model, store="tensor") as run:
            run.save(model["/up/ and"](torch.ones(2)), "../../saved")
        cli("export", "run.msprobe", "out", code=0)
        assert {file.parent.name for file in Path().rglob("*.pt")} == {"dump_tensor_data"}

    def test_a_stored_sample_keeps_its_statistics(self, cli):
        golden = next(ROOT.glob("fixtures/formats/3/goldens/*/*fingerprint*"))
        assert "record it again" not in cli("export", golden, "out", code=0).out
        rows = cli.report("show", "out", "Functional.linear.0.forward", code=0)["ops"]
        assert (rows[0]["max"], rows[0]["min"]) == (50 / 32, -50 / 32)

    def test_an_older_golden(self, cli):
        golden = next(ROOT.glob("fixtures/formats/1/goldens/*/*fingerprint*"))
        assert "record it again" in cli("export", golden, "out", code=0).out

    def test_refusals(self, cli):
        cli.refuses("export", sample("debug"), "out", saying="already")
        cli.refuses("export", recorded("run"), ".", saying="exists")
