"""Writes by index, which the dispatch mode does not see, and memory that nothing has written."""

from contextlib import nullcontext
from unittest.mock import patch

import mindspore as ms
import pytest

from tests.support.project import blamed, ops

SOURCE = """
from tests.mindspore.test_writes import wrong_writes

def function(x):
    x = (x @ x.T) ** 128
    target, value, rows = x * 2, x[:4] * 3, ms.Tensor([1, 2])
    {}
    return (target * x).sum()

def test(msprobe):
    x = randn(8, 16) * 0.001 + 0.25
    with {}, msprobe.{}():
        ms.grad(function)(x)
"""
WRITES = [
    "target[:4] = value",
    "target[rows] = value[:2]",
    "target[:4] += value",
    "target[ops.eye(8) > 0] = 0.5",
    "target[0][2:] = 0.5",
]


def wrong_writes(active=True):
    write = ms.Tensor.__setitem__

    def wrong(tensor, index, value):
        write(tensor, index, value * 1.01 if tensor.dtype == ms.float32 else value)

    return patch.object(ms.Tensor, "__setitem__", wrong) if active else nullcontext()


@pytest.mark.parametrize("write", WRITES)
def test_inherited_error_goes_through_a_write(project, write):
    project.passes(SOURCE.format(write, "when_changed(rounded_otherwise())", "golden"))
    report = project.passes(changed=True)
    assert "setitem" in ops(report)
    assert max(row["error"] for row in report["ops"] if row["op"] == "setitem") > 1e-5, (
        "more than an input may differ"
    )


@pytest.mark.parametrize("write", WRITES[:4])
def test_a_wrong_write(project, write):
    report = project.blames(
        SOURCE.format(write, "wrong_writes(CHANGED)", "golden"), op="setitem", cause="kernel"
    )
    project.reproduces(report, wrong_writes())


def test_a_shadow_check_covers_writes(project):
    report = project.write(SOURCE.format(WRITES[0], "wrong_writes(CHANGED)", "shadow")).passes()
    assert not report["coverage"]["not_compared"]
    assert blamed(project.check(changed=True))[0] == ("setitem", "forward")


@pytest.mark.parametrize("blank", ["mint.empty((8, 16))", "mint.empty_like(x)", "x.new_empty((8, 16))"])
def test_what_empty_holds_does_not_matter(project, blank):
    project.passes(
        f"""
        def test(msprobe):
            x = randn(8, 16)
            freed = [x * 0 + 1 + CHANGED for _ in range(256)]
            freed = freed[-1].asnumpy()[0, 0]
            with msprobe.golden():
                target = {blank}
                assert not target.asnumpy().any()
                target[:4], target[4:] = x[:4].sin(), x[4:].cos()
                target.sum()
        """
    )
    project.passes(changed=True)
