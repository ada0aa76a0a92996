"""Everything that a cell gives back is recorded. judge/run/test_results.py has the details, for torch."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

from fixtures.ports import randn
from pytest_msprobe import NumericalMismatch, record
from pytest_msprobe.store.golden import open_golden


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(4, 4)
        self.table = ms.Tensor(np.ones(4, "f4"))

    def construct(self, x):
        y = self.dense(x) * self.table
        self.aux = y.mean()
        return {"logits": y, "ids": y.argmax(-1).asnumpy().tolist(), "score": float(self.aux)}

    def encode(self, x):
        return self.dense(x).exp()

    def width(self):
        return 4


def test_values_methods_writes_and_attributes_are_recorded(tmp_path):
    model = Net()
    x = randn(2, 4)
    before = dict(vars(ms.Tensor))
    caches = [ms.Tensor(np.full((2, 4), 10 * n, "f4")) for n in range(4)]
    with record(tmp_path / "run.msprobe", model):
        model(x), model.width(), ops.zeros_like(x)
        caches[0][0] = model.encode(x)[0]
        caches[1].copy_(x * 0 + 2)
        ops.assign(caches[2], x * 3)
        caches.pop()[0] = 9
        own = x * 2
        own[0] = 0
    with open_golden(tmp_path / "run.msprobe", "") as trace:
        records = {op.name: op for op in trace.ops if op.kind in ("output", "state")}
    assert list(records) == ["output", "encode.output", "aux", "written0", "written1", "written2"]
    origins = {slot: trace.values[value].origin for slot, value in records["output"].outputs.items()}
    assert origins == {"out.logits": "op", "out.ids": "python", "out.score": "python"}
    assert trace.values[records["written1"].outputs["value"]].summary.whole.tolist() == [2] * 8
    assert [op.method for op in trace.ops if op.op == "exp"] == ["encode"]
    assert dict(vars(ms.Tensor)) == before


@pytest.mark.parametrize(
    ("rewrite", "reference"),
    [
        (lambda x: (x.sin(), x.cos()), lambda x: (x.cos(), x.sin())),
        (nn.Dropout(p=0.9).set_train(), nn.Dropout(p=0.1).set_train()),
        (lambda x: ops.dropout(x, 0.9), lambda x: ops.dropout(x, 0.1)),
    ],
    ids=["swapped", "rate of a cell", "rate of a function"],
)
def test_compare_fails_for_another_result(msprobe, rewrite, reference):
    assert msprobe.compare(reference, (randn(8, 4),), reference=reference).passed
    with pytest.raises(NumericalMismatch):
        msprobe.compare(rewrite, (randn(8, 4),), reference=reference)
