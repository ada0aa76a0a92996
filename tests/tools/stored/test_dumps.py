"""Comparing msprobe's dumps."""

import copy
import json
import math
import shutil
from itertools import product
from pathlib import Path

import pytest

from tests.support.stored import (
    FIGURES,
    GELU,
    RELEASES,
    copied,
    edit,
    edited,
    file_of,
    renamed,
    sample,
    scale,
)

BENCH = "statistics-mix/bench"


@pytest.mark.parametrize("pair", ["statistics-mix", "tensor-L1", "md5-L1"])
@pytest.mark.parametrize(("ours", "theirs"), list(product(RELEASES, RELEASES)))
def test_sample_pairs_blame_gelu_alone(cli, pair, ours, theirs):
    bench = sample(f"{pair}/bench", theirs)
    expected = {"name": GELU, "op": "gelu", "phase": "forward", "cause": "kernel", "location": "train.py:32"}
    assert cli.blames(sample(f"{pair}/target", ours), bench, **expected)["other_faults"] == []
    cli.agrees(sample(f"{pair}/bench", ours), bench)


@pytest.mark.parametrize(("ours", "theirs"), [("statistics-mix", "tensor-L1"), ("tensor-L1", "md5-L1")])
def test_tasks_and_levels_mix(cli, ours, theirs):
    cli.blames(sample(f"{ours}/target"), sample(f"{theirs}/bench", "8.2.1"), name=GELU)
    cli.agrees(sample(f"{ours}/bench"), sample(f"{theirs}/bench", "8.2.1"))


def test_every_form_of_path(cli):
    target, bench = sample("statistics-mix/target"), sample(BENCH, "8.2.1")
    forms = [[root, root / "step0", file_of(root).parent, file_of(root)] for root in (target, bench)]
    for ours, theirs in product(*forms):
        cli.blames(ours, theirs, name=GELU)


def test_statistics_alone_cannot_see_a_swap_and_say_so(cli):
    report = cli.blames(sample("md5-L1/target"), sample("md5-L1/bench"), "--statistics", cause="kernel")
    assert report["culprit"]["name"] != GELU
    assert "changed places" in report["notes"][0]


@pytest.mark.parametrize("name", ["debug", "arg-types", "nan-inf", "two-rank"])
def test_the_releases_agree(cli, name):
    cli.agrees(sample(name, "8.2.1"), sample(name))
    cli.agrees(sample(name), sample(name, "8.2.1"))


@pytest.mark.parametrize(
    ("name", "change", "culprit"),
    [
        (
            "mindspore-statistics-mix",
            "Primitive.bias_add.BiasAdd.1.forward",
            {"op": "biasadd", "module": "fc2"},
        ),
        ("mindspore-statistics-mix", "Functional.gelu.0.backward", {"op": "gelu", "phase": "backward"}),
        (BENCH, "Functional.softmax.0.backward", {"op": "softmax", "phase": "backward"}),
        (BENCH, "Module.fc2.Linear.forward.0", {"op": "Linear", "module": "fc2"}),
    ],
)
def test_any_entry_can_be_blamed(cli, name, change, culprit):
    target = edited(name, "target", lambda data: scale(data[change]["output"][0], 1.001))
    cli.blames(target, sample(name), name=change, **culprit)


def test_saved_values(cli):
    def change(data):
        data["bag.0.debug"]["pair"][1]["value"] = 0.6

    edit(file_of(target := copied("debug", "target"), "debug.json"), change)
    cli.blames(target, sample("debug"), op="bag", tensor="value.pair.1")
    edit(file_of(target, "debug.json"), lambda data: {"probs.0.debug": data["probs.0.debug"]})
    cli.blames(target, sample("debug"), cause="structure")


def test_npy_tensors(cli):
    import numpy as np

    target = copied("mindspore-tensor-L0", "target")
    cli.agrees(target, sample("mindspore-tensor-L0"))
    file = file_of(target, "Cell.fc2.Dense.forward.0.output.0.npy")
    np.save(file, np.load(file)[::-1])
    cli.blames(target, sample("mindspore-tensor-L0"), op="Dense", module="fc2", cause="kernel")


def test_rounding_passes_and_the_limit_is_close(cli):
    def drift(factor):
        return lambda data: scale(data[GELU]["output"][0], factor)

    cli.agrees(edited(BENCH, "rounded", drift(1 + 1e-6)), sample(BENCH))
    cli.blames(edited(BENCH, "wrong", drift(1 + 5e-5)), sample(BENCH), name=GELU)


def test_a_dump_that_starts_midway_allows_for_what_came_before(cli):
    def from_gelu(factor, number):
        def change(data):
            for tensor in (*data[GELU]["input_args"], *data[GELU]["output"]):
                scale(tensor, factor)
            return {f"Functional.gelu.{number}.forward": data[GELU]}

        return edited(BENCH, f"{factor}-{number}", change)

    cli.agrees(from_gelu(1.0002, 30), from_gelu(1, 30))
    cli.blames(from_gelu(1.01, 30), "1-30", cause="inputs")
    cli.blames(from_gelu(1.0002, 0), from_gelu(1, 0), cause="inputs")


def test_a_rule_applies(cli):
    Path("pyproject.toml").write_text('[[tool.pytest-msprobe.tolerance]]\nop = "gelu"\nrel_l2 = 0.03')
    for pair in ("statistics-mix", "tensor-L1"):
        cli.agrees(sample(f"{pair}/target"), sample(f"{pair}/bench"))
    Path("pyproject.toml").write_text('[[tool.pytest-msprobe.tolerance]]\nop = "gelu"\nrel_l2 = 0.003')
    cli.blames(sample("tensor-L1/target"), sample("tensor-L1/bench"), name=GELU, limit=0.003)
    Path("pyproject.toml").write_text('[[tool.pytest-msprobe.tolerance]]\nop = "gleu"\nrel_l2 = 0.03')
    notes = cli.blames(sample("tensor-L1/target"), sample("tensor-L1/bench"), name=GELU)["notes"]
    assert any("matches nothing" in note and "gleu" in note for note in notes)


def tensor(**figures):
    plain = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4, 8]}
    return plain | {"Max": 1.5, "Min": -1.0, "Mean": 0.1, "Norm": 3.0} | figures


def call(*outputs, given=None):
    return {"input_args": [given or tensor()], "input_kwargs": {}, "output": list(outputs)}


def written(name, data):
    Path(name).mkdir(exist_ok=True)
    document = {"task": "statistics", "level": "L1", "framework": "pytorch", "data": data}
    Path(name, "dump.json").write_text(json.dumps(document))
    return name


MASK = {"Min": -1e9, "Mean": -5e8, "Norm": 4e9}
LOWEST = {"Min": -3.4e38, "Mean": -1e37, "Norm": math.inf}
INFINITE = {"Min": -math.inf, "Mean": -math.inf, "Norm": math.inf}
COMPLEX = {"dtype": "torch.complex64", "Min": 0.1, "Norm": None}
NO_FIGURES = dict.fromkeys(FIGURES)


class TestDumpsThatDiffer:
    @pytest.mark.parametrize(
        ("one", "other"),
        [
            (tensor(**MASK, Max=1.51), tensor(**MASK)),
            (tensor(**MASK | {"Min": -2e9}), tensor(**MASK)),
            (tensor(**LOWEST | {"Min": -1e9}), tensor(**LOWEST)),
            (tensor(**LOWEST | {"Mean": -2e37}), tensor(**LOWEST)),
            (tensor(**INFINITE, Max=500.0), tensor(**INFINITE)),
            (tensor(Max=1e9, Norm=1e9, Min=-9.0), tensor(Max=1e9, Norm=1e9)),
            (tensor(Norm=math.inf), tensor()),
            (tensor(Mean=math.nan), tensor()),
            (tensor(Mean=0.9, Norm=None), tensor()),
            (tensor(Max=None, Min=None, Norm=30.0), tensor()),
            (tensor(**NO_FIGURES), tensor()),
            (tensor(**COMPLEX, Max=100.0), tensor(**COMPLEX)),
            (tensor(**COMPLEX, Mean=0.2), tensor(**COMPLEX)),
            (None, tensor()),
            ([tensor(), None], [tensor(), tensor()]),
            ({"type": "float", "value": 1.5}, tensor()),
            ({"type": "float", "value": 1.5}, {"type": "float", "value": 1.6}),
            ({"type": "bool", "value": True}, {"type": "bool", "value": False}),
        ],
    )
    def test_one_result(self, cli, one, other):
        first, name = {"Torch.tanh.0.forward": call(tensor(Max=0.9))}, "Torch.foo.0.forward"
        sides = written("a", first | {name: call(one)}), written("b", first | {name: call(other)})
        cli.blames(*sides, name=name)
        cli.blames(*reversed(sides), name=name)
        cli.agrees("a", "a")

    def test_rounding_beside_a_mask_passes(self, cli):
        sides = [{GELU: call(tensor(**MASK, Max=high))} for high in (1e-6, 1.1e-6)]
        cli.agrees(written("a", sides[0]), written("b", sides[1]))

    @pytest.mark.parametrize("kept", [[0, 99], [*range(40), *range(60, 100)]])
    def test_many_entries_that_one_side_lacks(self, cli, kept):
        entries = [(f"Torch.op{n}.0.forward", call(tensor(Max=2.5 + n))) for n in range(100)]
        whole, part = written("whole", dict(entries)), written("part", dict(entries[n] for n in kept))
        cli.blames(part, whole, cause="structure")
        cli.blames(whole, part, cause="structure")
        others = {(name if n in kept else f"NPU.{name}"): entry for n, (name, entry) in enumerate(entries)}
        cli.blames(written("others", others), whole, cause="structure")

    @staticmethod
    def chain(name, ops, errors):
        """Each op takes the result of the one before, and its own is off by its error."""
        data, given = {}, tensor()
        for n, (op, error) in enumerate(zip(ops, errors, strict=True)):
            scale(made := tensor(Max=1.6 + n / 100), 1 + error)
            data[f"Torch.{op}.{n}.forward"], given = call(made, given=given), made
        return written(name, data)

    def test_many_calls_fused_into_one_pass(self, cli):
        plain = self.chain("plain", ["abs", *["mul"] * 8, "tanh"], [0] * 10)
        first, *middle, last = json.loads(Path(plain, "dump.json").read_text())["data"].items()
        fused = call(*middle[-1][1]["output"], given=middle[0][1]["input_args"][0])
        cli.agrees(written("fused", dict([first, ("NPU.npu_fused.0.forward", fused), last])), plain)

    def test_an_error_that_grows_from_op_to_op(self, cli):
        bench = self.chain("bench", ["mul"] * 5, [0] * 5)
        cli.agrees(self.chain("slow", ["mul"] * 5, [1e-6, 2e-6, 4e-6, 8e-6, 2e-5]), bench)
        cli.blames(self.chain("fast", ["mul"] * 5, [2e-6, 4e-5, 8e-4, 1e-2, 0.2]), bench, cause="drift")

    @pytest.mark.parametrize(("error", "code"), [(1e-4, 0), (1e-2, 1)])
    def test_after_cancellation_the_results_decide(self, cli, error, code):
        def run(name, noise, error):
            scale(large := tensor(), 1e4 * (1 + noise))
            scale(small := tensor(Max=1.7), 1 + 1e-2 * bool(noise))
            scale(result := tensor(Max=1.8), 1 + error)
            data = {"Torch.sub.0.forward": call(small, given=large), GELU: call(result, given=small)}
            return written(name, data)

        report = cli.report("compare", run("target", 2e-7, error), run("bench", 0, 0), code=code)
        [row] = (row for row in report["ops"] if (row["op"], row["tensor"]) == ("sub", "out"))
        assert row["status"] == ("failed" if code else "not compared")


class TestSortedKeys:
    @staticmethod
    def sort(root, files):
        for file in root.rglob("*.json"):
            if file.stem in files:
                file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True))
            elif files == ["dump"]:
                file.unlink()
        return root

    @pytest.mark.parametrize("files", [["dump"], ["dump", "stack"], ["dump", "stack", "construct"]])
    @pytest.mark.parametrize("releases", [RELEASES, RELEASES[::-1], RELEASES[:1] * 2, RELEASES[1:] * 2])
    def test_the_same_op_is_blamed(self, cli, files, releases):
        target, bench = sample("statistics-mix/target", releases[0]), sample(BENCH, releases[1])
        ours, theirs = (
            self.sort(Path(shutil.copytree(root, to)), files) for root, to in ((target, "t"), (bench, "b"))
        )
        for pair in ((ours, bench), (target, theirs), (ours, theirs)):
            report = cli.blames(*pair, name=GELU, cause="kernel")
            assert report["other_faults"] == []
            assert any("keys were sorted" in note for note in report["notes"])
        cli.agrees(theirs, sample(BENCH, releases[0]))

    def test_the_first_infinity(self, cli):
        root = self.sort(copied("nan-inf", "sorted"), ["dump", "stack", "construct"])
        file_of(root).write_text(
            file_of(root).read_text().replace("Infinity", "1.7976931348623157e+308")
        )  # jq
        assert cli.report("overflow", root, code=1)["culprit"]["name"] == GELU

    def test_an_order_that_cannot_be_known(self, cli):
        def run(name, factor):
            data = {}
            for op, high in (("tanh", 1.1), ("abs", 1.2)):
                given = tensor(Max=high * factor)
                data[f"Torch.{op}.0.forward"] = call(given, given=given)
            return self.sort(Path(written(name, data)), ["dump"])

        assert "cannot be known" in cli.blames(run("target", 2), run("bench", 1))["culprit"]["detail"]


class TestCauses:
    def test_parameters(self, cli):
        def change(data):
            scale(data["Functional.linear.1.forward"]["input_args"][1], 1.1)
            scale(data["Module.fc2.Linear.forward.0"]["parameters"]["weight"], 1.1)

        cli.blames(edited(BENCH, "target", change), sample(BENCH), cause="parameters", module="fc2")

    def test_inputs(self, cli):
        target = edited(
            BENCH, "target", lambda data: scale(data["Functional.linear.0.forward"]["input_args"][0], 2)
        )
        cli.blames(target, sample(BENCH), cause="inputs", module="fc1")

    def test_arguments(self, cli):
        def change(data):
            data["Functional.softmax.0.forward"]["input_kwargs"]["dim"]["value"] = 0
            scale(data["Functional.softmax.0.forward"]["output"][0], 0.7)

        changed = {"dim": {"golden": -1, "now": 0}}
        cli.blames(
            edited(BENCH, "target", change), sample(BENCH), cause="arguments", changed_arguments=changed
        )

    def test_another_op(self, cli):
        target = edited("statistics-mix/target", "target", renamed("gelu", "relu"))
        assert (
            "has gelu in its place"
            in cli.blames(target, sample(BENCH), op="relu", cause="structure")["culprit"]["detail"]
        )

    def test_a_gradient_from_a_node_that_the_dump_lacks(self, cli):
        def hide(data):
            data["Functional.linear.1.backward"]["output"] = []
            del data["Module.fc2.Linear.backward.0"]

        bench = edited(BENCH, "bench", hide)
        edit(
            file_of(target := Path(shutil.copytree(bench, "target"))),
            lambda data: scale(data["Functional.gelu.0.backward"]["input"][0], 1.01),
        )
        cli.blames(target, bench, name="Functional.linear.1.backward", cause="kernel")

    def test_a_gradient_that_is_gone(self, cli):
        def change(data):
            data["Functional.linear.1.backward"]["output"][2] = None

        cli.blames(
            edited("md5-L1/bench", "target", change), sample("md5-L1/bench"), cause="structure", op="linear"
        )

    def test_wrong_indexes_are_no_near_tie(self, cli):
        def ranked(name, factor, top):
            def change(data):
                scores = data[GELU]["output"][0] | {"shape": [8, 8000]}
                scale(scores, factor)
                indexes = {"dtype": "torch.int64", "shape": [8], "Max": top, "Min": 3}
                return {"Torch.argmax.0.forward": {"input_args": [scores], "output": [indexes]}}

            return edited(BENCH, name, change)

        cli.blames(ranked("target", 1 + 2e-7, 3500), ranked("bench", 1, 7000), op="argmax")

    def test_a_buffer_that_is_filled_in_and_then_read(self, cli):
        def filled(name, factor):
            def change(data):
                scale(buffer := dict(tensor := data[GELU]["output"][0]), 2 * factor)
                scale(result := dict(tensor), 3 * factor)
                return {
                    "Tensor.scatter_.0.forward": {"input_args": [buffer, tensor], "output": [result]},
                    "Tensor.abs.0.forward": {"input_args": [result], "output": [result]},
                }

            return edited(BENCH, name, change)

        cli.blames(filled("target", 3), filled("bench", 1), op="scatter_", cause="inputs")

    def test_dtypes(self, cli):
        file = file_of(target := copied(BENCH, "target"))
        file.write_text(file.read_text().replace("float32", "bfloat16"))
        assert "--any-dtype" in cli("compare", target, sample(BENCH), code=1).out
        cli.agrees(target, sample(BENCH), "--any-dtype")

    def test_uninitialised_memory_is_no_fault(self, cli):
        def with_garbage(factor):
            def change(data):
                tensor = data[GELU]["output"][0]
                scale(garbage := dict(tensor), factor)
                entries = {
                    "Torch.empty_like.0.forward": ([tensor], garbage),
                    "Tensor.index_copy_.0.forward": ([garbage, tensor], tensor),
                    "Distributed.all_gather_into_tensor.0.forward": ([garbage, tensor], tensor),
                }
                data |= {
                    name: {"input_args": given, "output": [made]} for name, (given, made) in entries.items()
                }

            return change

        cli.agrees(edited(BENCH, "target", with_garbage(1e30)), edited(BENCH, "bench", with_garbage(3)))


class TestTraining:
    """Two steps. In the second, training has moved every weight by 1%, and the runs differ by rounding."""

    @staticmethod
    def run(name, change=None, factor=1 + 2e-7):
        root = edited(BENCH, name, lambda data: scale(data[GELU]["output"][0], factor))
        shutil.copytree(root / "step0", root / "step1")

        def second(data):
            linear = data["Functional.linear.0.forward"]["input_args"]
            weights = data["Module.fc1.Linear.forward.0"]["parameters"]
            for tensors, extra in zip(
                ((linear[1], weights["weight"]), (linear[2], weights["bias"])), change or (1, 1), strict=True
            ):
                for tensor in tensors:
                    scale(tensor, 1.001 * extra)

        edit(file_of(root / "step1"), second)
        return root

    def test_a_wrong_update_is_small_against_the_weight_and_large_against_the_step(self, cli):
        bench = self.run("bench", factor=1)
        cli.agrees(self.run("sound", (1.00005, 1)), bench)
        cli.blames(self.run("doubled", (1.001, 1)), bench, cause="parameters", step=1, module="fc1")

    def test_a_bias_may_take_steps_on_noise_but_no_leap(self, cli):
        bench, noisy = self.run("bench", factor=1), self.run("noisy", (1, 1.002))
        cli.agrees(noisy, bench)
        cli.agrees(noisy, bench, "--step", "1")
        cli.blames(self.run("leap", (1, 5)), bench, cause="parameters")
        edit(
            file_of(noisy / "step1"),
            lambda data: scale(data["Functional.softmax.0.forward"]["output"][0], 1.001),
        )
        cli.blames(noisy, bench, op="softmax", step=1)


class TestPairing:
    @staticmethod
    def insert(data, before, entry, name):
        names = list(data)
        place = names.index(before)
        return {n: data[n] for n in names[:place]} | {name: entry} | {n: data[n] for n in names[place:]}

    @pytest.mark.parametrize("before", [GELU, "Functional.linear.1.forward"])
    def test_an_extra_call_of_the_same_op_and_shape(self, cli, before):
        def change(data):
            extra = copy.deepcopy(data[GELU])
            scale(extra["input_args"][0], 3)
            scale(extra["output"][0], 3)
            return self.insert(data, before, extra, "Functional.gelu.7.forward")

        longer = edited(BENCH, "longer", change)
        assert any("gelu.7" in note for note in cli.agrees(longer, sample(BENCH))["notes"])
        cli.agrees(sample(BENCH), longer)
        cli.blames(sample("statistics-mix/target"), longer, name=GELU)

    def test_like_calls_in_another_order(self, cli):
        def twins(order):
            def change(data):
                entries = [copy.deepcopy(data[GELU]) for _ in order]
                for entry, factor in zip(entries, order, strict=True):
                    scale(entry["input_args"][0], factor)
                    scale(entry["output"][0], factor)
                return {f"Functional.gelu.{n}.forward": entry for n, entry in enumerate(entries)}

            return change

        cli.agrees(edited(BENCH, "target", twins([3, 1, 2])), edited(BENCH, "bench", twins([1, 2, 3])))

    def test_a_run_that_ends_early_does_not_pass(self, cli):
        short, whole = sample("mindspore-interrupted", "8.2.1"), sample("mindspore-statistics-mix")
        cli.blames(short, whole, cause="structure", op="mul")
        forward = edited(BENCH, "forward", lambda data: {n: e for n, e in data.items() if "forward" in n})
        cli.blames(forward, sample(BENCH), cause="structure", phase="backward")

    def test_the_releases_differ_on_a_module_that_works_in_place(self, cli):
        def change(data):
            entry = data["Module.fc1.Linear.forward.0"]
            entry["input_args"] = entry["output"]

        cli.agrees(edited(BENCH, "target", change), sample(BENCH, "8.2.1"))

    def test_release_26_adds_gradients_up_and_release_8_does_not(self, cli):
        def change(data):
            total = copy.deepcopy(first := data["Module.fc1.Linear.parameters_grad.0"])
            scale(first["weight"][0], 3)
            scale(total["weight"][0], 4)
            data["Module.fc1.Linear.parameters_grad.1"] = total

        cli.agrees(edited(BENCH, "target", change), sample(BENCH, "8.2.1"))

    def test_a_lost_gradient(self, cli):
        def change(data):
            data["Module.fc2.Linear.parameters_grad.0"]["bias"] = [None]

        cli.blames(edited(BENCH, "target", change), sample(BENCH), cause="structure", module="fc2")


class TestRanksAndSteps:
    @staticmethod
    def healthy(to):
        root = copied("two-rank", to)
        shutil.rmtree(root / "step0/rank1")

        def finite(data):
            grad = data["Distributed.all_reduce.0.forward"]["input_args"][0]
            scale(total := dict(grad), 2)
            data["Distributed.all_reduce.0.forward"]["output"] = [total]
            data["Torch.abs.0.forward"] |= {"input_args": [total], "output": [total]}

        edit(root / "step0/rank0/dump.json", finite)
        shutil.copytree(root / "step0/rank0", root / "step0/rank1")
        return root

    @pytest.mark.parametrize("release", RELEASES)
    def test_two_rank_blames_rank_1(self, cli, release):
        for bench in (self.healthy("bench"), sample(BENCH)):
            report = cli.blames(sample("two-rank", release), bench, name=GELU, rank=1, cause="non-finite")
            assert report["other_faults"] == []
        assert cli.report("overflow", sample("two-rank", release), code=1)["culprit"]["rank"] == 1

    def test_a_collective_is_blamed_only_if_no_rank_is(self, cli):
        bench, target = self.healthy("bench"), self.healthy("target")
        for file in target.rglob("dump.json"):
            edit(file, lambda data: scale(data["Distributed.all_reduce.0.forward"]["output"][0], 0.5))
        cli.blames(target, bench, op="all_reduce", cause="communication")

    def test_a_missing_rank(self, cli):
        bench, target = self.healthy("bench"), self.healthy("target")
        shutil.rmtree(target / "step0/rank1")
        cli.refuses("compare", target, bench, saying=["lacks rank 1", "--rank"])
        cli.agrees(target, bench, "--rank", "0")
        cli.agrees(target / "step0/rank0", bench)

    def test_a_rank_that_dumped_nothing(self, cli):
        bench, target = self.healthy("bench"), self.healthy("target")
        edit(bench / "step0/rank1/dump.json", dict.clear)
        edit(target / "step0/rank1/dump.json", dict.clear)
        cli.refuses("compare", target, bench, saying=["nothing of rank 1", "--rank"])

    def test_steps(self, cli):
        bench, target = copied(BENCH, "bench"), copied(BENCH, "target")
        for step in (2, 10):
            shutil.copytree(sample(BENCH) / "step0", bench / f"step{step}")
            shutil.copytree(sample("statistics-mix/target") / "step0", target / f"step{step}")
        report = cli.blames(target, bench, name=GELU, step=2)
        assert report["repro_command"].endswith("--step 2")
        cli.blames(target, bench, "--step", "3-10", step=10)
        cli.agrees(target, bench, "--step", "0")
        cli.agrees(target / "step0", bench / "step10")
        cli.refuses("compare", target, bench, "--step", "5", saying="It has steps 0,2,10")

    def test_empty_steps(self, cli):
        bench, target = copied(BENCH, "bench"), copied(BENCH, "target")
        for root in (bench, target):
            (root / "step1/rank").mkdir(parents=True)
        assert "bench/step1 is empty" in cli.agrees(target, bench)["notes"]
        shutil.copy(file_of(sample(BENCH)), bench / "step1/rank")
        cli.refuses("compare", target, bench, saying="lacks step 1")
        (target / "step1/rank/dump.json").write_text('{"task": "statistics", "data": {}}')
        cli.refuses("compare", target, bench, saying="has nothing in step 1")
        cli.refuses("compare", target / "step1", bench / "step1", saying="has no entries")

    def test_two_runs_in_one_folder(self, cli):
        target = copied(BENCH, "target")
        shutil.copytree(file_of(target).parent, target / "step0/proc1")
        cli.refuses("compare", target, sample(BENCH), saying=["several runs", "proc1"])


class TestMappings:
    @pytest.fixture
    def other(self):
        """The faulty run, with other names for its layers and for gelu."""
        root = copied("statistics-mix/target", "target")
        for file in root.rglob("*.json"):
            text = file.read_text().replace("fc1.Linear", "up.Dense").replace("fc2.Linear", "down.Dense")
            file.write_text(text.replace("Functional.gelu", "NPU.npu_gelu"))
        return root

    @staticmethod
    def paired(report):
        return {row["name"] for row in report["ops"] if row["status"] in ("passed", "failed", "downstream")}

    @pytest.mark.parametrize(
        ("flag", "text"),
        [
            ("-cm", "up.Dense: fc1.Linear\ndown.Dense: fc2.Linear"),
            ("-lm", "Net:\n  up: fc1\n  down: fc2"),
            ("--layer-mapping", "TopLayer: {up: fc1, down: fc2}"),
        ],
    )
    def test_modules(self, cli, other, flag, text):
        wanted = {"Module.up.Dense.forward.0", "Module.down.Dense.parameters_grad.0.weight"}
        assert not wanted & self.paired(cli.blames(other, sample(BENCH)))
        Path("map.yaml").write_text(text)
        assert wanted <= self.paired(cli.blames(other, sample(BENCH), flag, "map.yaml"))

    def test_a_name_that_does_not_occur_gets_a_note(self, cli):
        Path("map.yaml").write_text("Net: {fc3: fc1}")
        assert (
            "map.yaml: the target has no fc3"
            in cli.agrees(sample(BENCH), sample(BENCH), "-lm", "map.yaml")["notes"]
        )

    def test_layers_go_by_their_parent(self, cli):
        def nested(kind, child):
            def change(data):
                data[f"Module.blocks.0.{kind}.forward.0"] = data["Module.fc2.Linear.forward.0"]
                return renamed("fc2.", f"blocks.0.{child}.")(data)

            return change

        target, bench = (
            edited(BENCH, "target", nested("Mlp", "proj")),
            edited(BENCH, "bench", nested("MLP", "dense")),
        )
        Path("map.yaml").write_text("Mlp:\n  proj: dense")
        assert "Module.blocks.0.proj.Linear.forward.0" in self.paired(
            cli.agrees(target, bench, "-lm", "map.yaml")
        )

    @pytest.mark.parametrize(
        ("flag", "text"),
        [
            ("-dm", f"NPU.npu_gelu.0.forward.output.0: {GELU}.output.0"),
            ("-am", "- {ms_api: NPU.npu_gelu, pt_api: Functional.gelu, ms_args: [0], pt_args: [0]}"),
            ("-am", "ms_api: NPU.npu_gelu\npt_api: Functional.gelu\nms_output:\n- 0\npt_output:\n- 0"),
        ],
    )
    def test_ops(self, cli, other, flag, text):
        cli.blames(other, sample(BENCH), op="npu_gelu", cause="structure")
        Path("map.yaml").write_text(text)
        cli.blames(other, sample(BENCH), flag, "map.yaml", op="npu_gelu", cause="kernel")

    def test_arguments_in_another_order(self, cli):
        def change(data):
            for name in ("Functional.linear.0.forward", "Functional.linear.1.forward"):
                data[name]["input_args"].reverse()
            return renamed("Functional.linear", "Mint.affine")(data)

        Path("map.yaml").write_text(
            "- {ms_api: Mint.affine, pt_api: Functional.linear, ms_args: [2, 1, 0], pt_args: [0, 1, 2]}"
        )
        assert "Mint.affine.1.forward" in self.paired(
            cli.agrees(edited(BENCH, "target", change), sample(BENCH), "-am", "map.yaml")
        )

    def test_the_two_frameworks_need_none(self, cli):
        def as_mindspore(name, to):
            file = file_of(root := copied(name, to))
            text = file.read_text().replace("pytorch", "mindspore").replace("torch.float32", "Float32")
            for old, new in (
                ("Module.", "Cell."),
                ("Linear", "Dense"),
                ('"bias"', '"beta"'),
                ("Functional.gelu", "Primitive.act.GeLU"),
            ):
                text = text.replace(old, new)
            file.write_text(text)
            return root

        report = cli.agrees(as_mindspore(BENCH, "port"), sample(BENCH), "-am", "-cm")
        assert "Cell.fc1.Dense.parameters_grad.0.beta" in self.paired(report)
        cli.blames(as_mindspore("statistics-mix/target", "wrong"), sample(BENCH), op="gelu")

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
    def test_as_people_save_them(self, cli, encoding):
        target = edited(BENCH, "target", renamed("fc1.", "升维层."))
        Path("map.yaml").write_bytes("# 映射\r\n升维层.Linear:\tfc1.Linear \r\n".encode(encoding))
        assert "Module.升维层.Linear.forward.0" in self.paired(
            cli.agrees(target, sample(BENCH), "-cm", "map.yaml")
        )

    @pytest.mark.parametrize(
        ("flag", "text", "words"),
        [
            ("-cm", "up.Dense:fc1.Linear", "space missing"),
            ("-cm", "up.Dense: fc1.Linear\nup.Dense: fc2.Linear", "line 2: 'up.Dense' is given twice"),
            ("-cm", "fc1.Linear: up.Dense", "the target has no 'fc1.Linear'"),
            ("-cm", "up.Dense: [a", "not valid YAML"),
            ("-cm", "up.Dense: !!python/object/apply:os.getcwd []", "needs one name"),
            ("-dm", f"NPU.npu_gelu.0.forward.output.0: {GELU}.output.7", f"Did you mean '{GELU}.output.0'"),
            ("-am", "- {ms_api: a, pt_api: b, ms_args: [0]}", "equally long"),
            ("-am", "- {ms_api: a, pt_apii: b}", "unknown key 'pt_apii'"),
            ("-lm", "up: fc1", "'up' holds no"),
        ],
    )
    def test_bad_files(self, cli, other, flag, text, words):
        Path("map.yaml").write_text(text)
        cli.refuses("compare", other, sample(BENCH), flag, "map.yaml", saying=["map.yaml", words])


class TestBadDumps:
    def test_a_file_that_breaks_off(self, cli):
        for name, code in (("statistics-mix/target", 1), (BENCH, 2)):
            file = file_of(copied(name, f"cut{code}"))
            file.write_bytes(file.read_bytes()[:7000])
            done = cli("compare", file, sample(BENCH), code=code)
            assert "breaks off" in done.out + done.err
            assert (GELU in done.out) == (code == 1)
        cli.refuses("compare", file, file, saying="breaks off")
        cli.refuses("overflow", file, saying="breaks off")

    def test_lost_companions(self, cli):
        target = copied("tensor-L1/target", "target")
        file_of(target, "stack.json").write_text('{"0": [')
        file_of(target, "construct.json").unlink()
        file_of(target, f"{GELU}.output.0.pt").unlink()
        notes = " ".join(cli.blames(target, sample("tensor-L1/bench"), name=GELU)["notes"])
        assert "stack.json" in notes
        assert "tensors are missing" in notes

    def test_a_byte_order_mark(self, cli):
        file = file_of(copied(BENCH, "target"))
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
        cli.agrees(file, sample(BENCH))

    @pytest.mark.parametrize("text", ["[]", '{"task": "statistics"}', "\0\1\2", "[" * 100_000])
    def test_other_files(self, cli, text):
        Path("dump.json").write_text(text)
        cli.refuses("compare", "dump.json", sample(BENCH), saying="dump.json is not a msprobe dump")

    @pytest.mark.parametrize("change", [{"shape": [-1]}, {"shape": [[2]]}, {"Max": "large"}, {"Norm": []}])
    def test_a_malformed_entry_is_named(self, cli, change):
        target = edited(BENCH, "target", lambda data: data[GELU]["output"][0].update(change))
        cli.refuses("compare", target, sample(BENCH), saying=["dump.json", GELU])

    def test_paths(self, cli):
        cli.refuses("compare", "nowhere", sample(BENCH), saying="nowhere does not exist")
        cli.refuses("compare", ".", sample(BENCH), saying="holds no dump")
        cli.refuses("compare", sample("debug"), sample(BENCH), saying="Nothing was compared")

    @pytest.mark.parametrize("name", ["../dump.json", "/x.pt", "a\\..\\x.pt", ".."])
    def test_a_data_name_stays_in_its_folder(self, cli, name):
        target = edited(
            "tensor-L1/bench", "target", lambda data: data[GELU]["output"][0].update(data_name=name)
        )
        cli.refuses("compare", target, sample("tensor-L1/bench"), saying=["data_name", GELU])

    def test_so_does_a_link(self, cli):
        file = file_of(target := copied("tensor-L1/bench", "target"), f"{GELU}.output.0.pt")
        file.rename("outside.pt")
        file.symlink_to(Path("outside.pt").absolute())
        cli.refuses("compare", target, sample("tensor-L1/bench"), saying="leaves its folder")

    @pytest.mark.parametrize("name", ["tensor-L1/bench", "mindspore-tensor-L0"])
    def test_nothing_is_unpickled(self, cli, name):
        import numpy as np
        import torch

        class Touch:
            def __reduce__(self):
                return Path.touch, (Path("unpickled").absolute(),)

        file = min((target := copied(name, "target")).rglob("*.forward*output.0.*"))
        torch.save(Touch(), file) if file.suffix == ".pt" else np.save(file, np.array([Touch()]))
        cli.refuses("compare", target, sample(name), saying=[file.name, "more than a plain tensor"])
        assert not Path("unpickled").exists()

    def test_figures_that_overflow_are_no_fault(self, cli):
        def masked(mean):
            return lambda data: data[GELU]["output"][0].update(Min=-3.4e38, Mean=mean, Norm=math.inf)

        cli.agrees(edited(BENCH, "target", masked(-math.inf)), edited(BENCH, "bench", masked(-1e38)))
        cli("overflow", "target", code=0)

    def test_no_home_paths(self, cli):
        report = cli.blames(sample("statistics-mix/target"), sample(BENCH))
        assert "/home/user" not in json.dumps(report)
