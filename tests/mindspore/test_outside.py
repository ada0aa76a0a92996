"""MindSpore and msprobe's formats: the debugger, export, a dump as a golden, and repros of entries."""

from contextlib import nullcontext
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest

from fixtures.mindspore_faults import plant
from fixtures.ports import MLP, step
from pytest_msprobe import PrecisionDebugger, seed_all
from tests.support.stored import sample

# The model and the numbers behind the MindSpore dumps in fixtures/dumps.
TEST = """
class Net(nn.Cell):
    def __init__(self, draw):
        super().__init__()
        self.fc1 = nn.Dense(4, 6, draw(6, 4), draw(6))
        self.fc2 = nn.Dense(6, 2, draw(2, 6), draw(2))

    def construct(self, x):
        y = ops.softmax(self.fc2(ops.gelu(self.fc1(x))), axis=-1)
        return (y * y).sum()

def test(msprobe):
    random = np.random.default_rng(0)
    draw = lambda *shape: ms.Tensor(random.standard_normal(shape).astype("float32"))
    net, x = Net(draw), draw(3, 4)
    with when_changed(plant("softmax")), msprobe.golden(net, dump={dump!r}):
        ms.value_and_grad(net, 0, net.trainable_params())(x)
"""


def test_the_debugger_and_export(cli, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    for name, fault in (("bench", nullcontext()), ("target", plant("tanh"))):
        seed_all()
        model = MLP()
        debugger = PrecisionDebugger(task="tensor", dump_path=name, level="mix")
        work = step(model, np.random.standard_normal((8, 32)).astype("float32"))
        with fault:
            debugger.start(model=model)
            debugger.save(work()[0], "loss", save_backward=False)
            debugger.stop()
        debugger.step()
        cli("export", name, f"{name}-exported", code=0)
    assert list(Path("bench-exported").rglob("Cell.up.Dense.forward.0.output.0.npy"))
    cli.agrees("bench-exported", "bench")
    for pair in (("target", "bench"), ("target-exported", "bench-exported")):
        cli.blames(*pair, op="tanh", module="act", cause="kernel")


def test_seed_all_turns_dropout_off():
    cell = ms.nn.Dropout(p=0.5).set_train()
    x = ms.Tensor(np.ones(100, "float32"))
    try:
        seed_all(rm_dropout=True)
        assert cell(x).asnumpy().all()
    finally:
        seed_all()
    assert not cell(x).asnumpy().all()


def test_a_dump_as_the_golden(project):
    project.write(TEST.format(dump=str(sample("mindspore-statistics-mix"))))
    assert project.passes()["compared"] > 15
    report = project.check(changed=True)
    assert report["culprit"]["op"] == "softmax"
    project.reproduces(report, plant("softmax"))


def test_a_dump_of_cells_with_tensors(project):
    assert project.write(TEST.format(dump=str(sample("mindspore-tensor-L0")))).passes()["compared"] > 5


@pytest.mark.parametrize(("name", "op"), [("Functional.softmax.0", "softmax"), ("Tensor.__mul__.0", "mul")])
def test_a_repro_of_an_entry(cli, project, name, op):
    cli("repro", sample("mindspore-statistics-mix"), name, "--out", project.path / "repro", code=0)
    project.reproduces({"repro": "repro"}, plant(op))
