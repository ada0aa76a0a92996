"""Autograd's sums of gradients. They are made in C++, so a hook stands in for a faulty add there."""

import mindspore as ms
import pytest

from fixtures.mindspore_faults import plant
from fixtures.ports import randn
from pytest_msprobe import NumericalMismatch


@pytest.mark.parametrize("place", ["node", "argument", "parameter"])
def test_a_sum_is_blamed_if_the_add_is_wrong_and_a_hook_is_not(msprobe, monkeypatch, place):
    monkeypatch.setattr("pytest_msprobe.check.reproduce.Reproducer._add_variants", lambda *_: None)
    weight = ms.Parameter(randn(8, 16), name="weight")

    def loss(x):
        h = {"node": lambda: x * 2, "argument": lambda: x, "parameter": lambda: weight}[place]()
        h.register_hook(lambda grad: grad * 1.01)
        return (h.tanh() * h.sigmoid()).sum()

    def run():
        with msprobe.shadow():
            ms.grad(loss, 0, [weight])(randn(8, 16) * 0.5)

    run()
    with (
        pytest.raises(NumericalMismatch, match="the sum that its gradient goes into") as failure,
        plant("add"),
    ):
        run()
    assert failure.value.report.culprit.name == "tanh.backward"
