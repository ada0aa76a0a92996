"""Batch norm by its running statistics, which scales and shifts each channel. Float32 is enough for that."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands, spans
from pytest_msprobe.judge.call.replay import Piece
from pytest_msprobe.trace.slots import gradient_slot


def covers(call: Operands) -> bool:
    snapshot = call.snapshot
    if call.name != "batch_norm" or getattr(snapshot.func, "__module__", None) != "torch.nn.functional":
        return False
    if not call.is_plain or call.option(5, "training") or call.given["0"].ndim < 3:
        return False
    if snapshot.backward and not call.has_every_gradient():
        return False
    shape = call.given["0"].shape
    forms = [(x.dtype, x.shape) for x in (*call.given.values(), *call.answers.values())]
    return all(dtype == np.float32 and form in (shape, shape[1:2]) for dtype, form in forms)


def pieces(call: Operands) -> Iterator[Piece]:
    given = call.given
    answers = call.answers
    image = call.given["0"]
    weight = call.slot(3, "weight")
    bias = call.slot(4, "bias")
    channels = image.shape[1]
    mean = given[call.slot(1, "running_mean")]
    variance = given[call.slot(2, "running_var")]
    inverse = 1 / np.sqrt(variance.astype(np.float64) + call.option(7, "eps", 1e-5))
    scale = (inverse * given.get(weight, 1)).astype(np.float32)
    shift = given.get(bias, np.zeros(channels, np.float32))
    totals = np.zeros((2, channels))
    for batch in spans(len(image), image[0].size):
        for run in spans(channels, image[batch, 0].size):
            block = image[batch, run]
            centred = block.reshape(*block.shape[:2], -1) - mean[run, None]
            if not call.snapshot.backward:
                centred *= scale[run, None]
                centred += shift[run, None]
                yield Piece("out", answers["out"][batch, run], centred.reshape(block.shape), rough=True)
                continue
            incoming = given["grad.out"][batch, run].reshape(centred.shape)
            if "grad.0" in answers:
                exact = (incoming * scale[run, None]).reshape(block.shape)
                yield Piece("grad.0", answers["grad.0"][batch, run], exact, rough=True)
            centred *= incoming
            totals[0, run] += centred.sum(2).sum(0, dtype=np.float64)
            totals[1, run] += incoming.sum(2).sum(0, dtype=np.float64)
    for slot, total in ((gradient_slot(weight), totals[0] * inverse), (gradient_slot(bias), totals[1])):
        if slot in answers:
            yield Piece(slot, answers[slot], total, rough=True)
