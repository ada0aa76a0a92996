"""Training histories built from NumPy arrays, for testing the judges without a framework."""

import numpy as np

from pytest_msprobe.judge.rules import RuleBook, parse_rules
from pytest_msprobe.tools.golden.history.judge import HistoryJudge
from pytest_msprobe.trace.fingerprint import estimate_norm, summarise
from pytest_msprobe.trace.history import HistoryBuilder
from pytest_msprobe.trace.records import Op, Scope, Trace, Value


def normal(seed, size=1024):
    return np.random.default_rng(seed).standard_normal(size)


def off(array, error, seed=99):
    """Add random noise to an array, so that its fingerprint shows exactly this relative L2 error."""
    noise = normal(seed, array.size)
    return array + noise * error * np.linalg.norm(array) / estimate_norm(summarise(noise, "float64").sketch)


WEIGHT = normal(0)
GRADIENT = normal(1)
UPDATE = 0.01 * np.sign(GRADIENT)  # Like Adam's, it moves each element by the learning rate.


class Run:
    """A run whose gradients and updates are given, and not computed, so that each can be off on its own.

    Tensors go by parameter name, and a bare array is that of ``fc.weight``. ``relu`` is the size of the
    model's ReLU, if it has one. With ``watched`` off, the trace has no ops, so nothing is known of the model.
    """

    def __init__(self, weights=WEIGHT, *, dtype="float32", relu=None, watched=True):
        self.dtype = dtype
        self.weights = by_name(weights)
        self.history = HistoryBuilder()
        self.trace = Trace(history=self.history.trace)
        self.steps = 0
        if watched:
            output = self.trace.add(Value(dtype, (relu or 1,)))
            op = "relu" if relu else "linear"
            self.trace.append(Op(f"{op}.backward", op, Scope(), phase="backward", outputs={"grad.0": output}))
        for name, weight in self.weights.items():
            self.history.add("parameter", name, -1, "", {"value": self.add(weight)}, {})

    def add(self, array):
        return self.history.value(np.asarray(array, self.dtype))

    def step(self, gradients=GRADIENT, updates=UPDATE, *, loss=1.0, mean=None, state=None, **settings):
        """Add a step. ``mean`` is a buffer, and ``state`` is the optimizer's ``exp_avg``."""
        gradients = by_name(gradients)
        history = self.history
        groups = dict.fromkeys(gradients, 0)
        history.add("loss", "loss", self.steps, "", {"value": history.value(np.asarray(loss))}, {})
        history.add("optimizer", "Adam", self.steps, "", {}, settings)
        history.add("update", "Adam", self.steps, "", {}, settings | {"groups": groups})
        for name, update in by_name(updates).items():
            self.weights[name] = self.weights[name] + update
        for name, weight in self.weights.items():
            values = {"value": self.add(weight)}
            shares = {}
            if name in gradients:
                values["grad"] = self.add(gradients[name])
                shares = history.measure_near_zeros(gradients[name].astype(self.dtype), values["grad"])
            if state is not None:
                values["state.exp_avg"] = self.add(state)
            history.add("parameter", name, self.steps, "", values, shares)
        if mean is not None:
            history.add("buffer", "norm.mean", self.steps, "", {"value": self.add(mean)}, {})
        self.steps += 1
        return self


def by_name(tensors):
    return dict(tensors) if isinstance(tensors, dict) else {"fc.weight": tensors}


def rule_book(rules=()):
    return RuleBook(parse_rules(list(rules), "the test"), "test")


def judge(run, golden, *, rules=(), judged_by_ops=()):
    return HistoryJudge(run.trace, golden.trace, rule_book(rules), judged_by_ops=judged_by_ops).judge()


def culprit(verdict):
    """Return the name and the step of the first fault, or None if the run passes."""
    if not verdict.findings:
        return None
    op = verdict.findings[0].op
    return op.name, op.scope.step
