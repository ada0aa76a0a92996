"""Mistakes where ops have no counterparts, since torch's side is fused or written otherwise."""

import pytest

SOURCE = """
import torch
import torch.nn.functional as F

class Original(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = torch.nn.Linear(16, 16), Theirs(), torch.nn.Linear(16, 4)

    def forward(self, x):
        return self.last(self.inner(self.first(x)))

class Theirs(torch.nn.Module):
    def forward(self, x):
        return {theirs}

class Port(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = nn.Dense(16, 16), Ours(), nn.Dense(16, 4)

    def construct(self, x):
        return self.last(self.inner(self.first(x)))

class Ours(nn.Cell):
    def construct(self, x):
        return ({wrong}) if CHANGED else ({right})

def attend(x, scale=4.0, diagonal=1, axis=-1, mask="built"):
    future = {{
        "built": lambda: ops.triu(ops.ones((8, 8)), diagonal) > 0,
        "sliced": lambda: ms.Tensor(np.tri(32, k=diagonal - 1, dtype="f"))[:8, :8] == 0,
        "counted": lambda: ops.arange(8.0)[None] - ops.arange(8.0)[:, None] >= diagonal,
    }}[mask]()
    scores = (ops.matmul(x, x.swapaxes(1, 2)) / scale).masked_fill(future, -1e9)
    return ops.matmul(ops.softmax(scores, axis), x)

def test(msprobe):
    msprobe.compare(Port(), (randn(2, 8, 16),), reference=Original(), backward=True)
"""
ATTENTION = "F.scaled_dot_product_attention(x, x, x, is_causal=True)"
CASES = [
    *(
        (ATTENTION, f"attend(x, mask={m!r})", f"attend(x, 4.01, mask={m!r})")
        for m in ("built", "sliced", "counted")
    ),
    (ATTENTION, "attend(x)", "attend(x, diagonal=2)"),
    (ATTENTION, "attend(x)", "attend(x, axis=1)"),
    ("F.leaky_relu(x)", "nn.LeakyReLU(0.01)(x)", "nn.LeakyReLU()(x)"),
    ("F.silu(x)", "x * x.sigmoid()", "x * (1.001 * x).sigmoid()"),
    ("F.relu(x)", "ops.maximum(x, 0)", "ops.maximum(x, 1e-3)"),
    ("x / x.std(-1, keepdim=True)", "x / ops.std(x, -1, 1, True)", "x / ops.std(x, -1, 0, True)"),
    (
        "F.rms_norm(x, (16,), eps=1e-6)",
        "x * ops.rsqrt(x.square().mean(-1, True) + 1e-6)",
        "x * ops.rsqrt(x.square().mean(-1, True) + 1e-4)",
    ),
    (
        "torch.cat([-x[..., 8:], x[..., :8]], -1)",
        "ops.cat([-x[..., 8:], x[..., :8]], -1)",
        "ops.cat([-x[..., :8], x[..., 8:]], -1)",
    ),
    ("x * x.detach()", "x * ops.stop_gradient(x)", "x * x"),
    ("x * x", "x * x", "x * ops.stop_gradient(x)"),
    ("x + x.sin().detach()", "x + ops.stop_gradient(x.sin())", "x + x.sin()"),
    ("x + x.sin()", "x + x.sin()", "x + ops.stop_gradient(x.sin())"),
    ("x.transpose(0, 1).reshape(2, 8, 16)", "x.swapaxes(0, 1).reshape(2, 8, 16)", "x.reshape(2, 8, 16) * 1"),
]


@pytest.mark.parametrize(("theirs", "right", "wrong"), CASES, ids=[case[2] for case in CASES])
def test_mistake(project, theirs, right, wrong):
    project.write(SOURCE.format(theirs=theirs, right=right, wrong=wrong)).passes()
    assert project.check(changed=True)["culprit"]["module"] == "inner"
