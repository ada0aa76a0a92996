"""What msprobe.monitor costs, and how it judges healthy and faulty training.

pytest benchmarks/monitor.py -s -k overhead
pytest benchmarks/monitor.py -s -k "healthy or jumps"
"""

from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import product
from statistics import median
from time import process_time

import pytest
import torch
import torch.nn.functional as F

from fixtures import originals
from fixtures.architectures import ARCHITECTURES
from pytest_msprobe import NumericalMismatch

ROUNDS, STEPS, SEEDS = 5, 4, 3
WATCHES = {"cheap": {"watch": ("gradients", "weights")}, "everything": {}}
OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.05),
    "momentum": partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=1e-4),
    "Adam": partial(torch.optim.Adam, lr=3e-3),
    "AdamW": partial(torch.optim.AdamW, lr=1e-3),
    "RMSprop": partial(torch.optim.RMSprop, lr=3e-4),
    "Adagrad": partial(torch.optim.Adagrad, lr=5e-3),
}


@pytest.mark.parametrize("watch", WATCHES)
def test_overhead(msprobe, watch):
    """CPU time on one thread. Watched and unwatched blocks take turns, and each step is timed."""
    torch.set_num_threads(1)
    model, forward_and_backward = ARCHITECTURES["distilgpt2"](torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    times, ends = {False: [], True: []}, []

    def step():
        start = process_time()
        optimizer.zero_grad()
        forward_and_backward()
        optimizer.step()
        return process_time() - start

    step()
    for watched in (False, True) * ROUNDS:
        start = process_time()
        with msprobe.monitor(model, optimizer, **WATCHES[watch]) if watched else nullcontext():
            times[watched] += [step() for _ in range(STEPS)]
        if watched:
            ends.append(process_time() - start - sum(times[True][-STEPS:]))
    plain = median(times[False])
    print(f"\n{watch}: {median(times[True]) / plain - 1:+.1%} on {plain:.2f} s a step", end="")
    print(f" ({min(times[True]) / min(times[False]) - 1:+.1%} at best), and {median(ends):.2f} s a block")


def task(kind, size):
    """A model, and batches with something to learn."""
    if kind == "convnet":
        patterns = torch.randn(10, 3, 16, 16)

        def images():
            labels = torch.randint(10, (size,))
            return 0.3 * patterns[labels] + torch.randn(size, 3, 16, 16), labels

        return originals.ConvNet(), images

    def tokens():
        ids = torch.randint(originals.VOCABULARY, (size, 8))
        return ids, ids[:, :1].expand_as(ids).where(ids % 2 == 0, ids)

    return originals.Transformer(width=32), tokens


def culprit(msprobe, kind, optimizer, seed, size, steps, factor=1):
    torch.manual_seed(seed)
    model, batch = task(kind, size)
    optimizer, step = OPTIMIZERS[optimizer](model.parameters()), 0
    model.get_parameter(JUMPING[kind]).register_hook(lambda grad: grad * (factor if step >= 20 else 1))
    try:
        with msprobe.monitor(model, optimizer):
            for step in range(steps):  # noqa: B007
                x, y = batch()
                optimizer.zero_grad()
                F.cross_entropy(model(x).flatten(0, -2), y.flatten()).backward()
                optimizer.step()
    except NumericalMismatch as mismatch:
        return mismatch.report.culprit
    return None


JUMPING = {"convnet": "down.conv.weight", "transformer": "blocks.1.up.weight"}


@pytest.mark.parametrize(("size", "steps"), [(2, 60), (16, 200)])
def test_healthy(msprobe, size, steps):
    runs = list(product(JUMPING, OPTIMIZERS, range(SEEDS)))
    alarms = {run: found for run in runs if (found := culprit(msprobe, *run, size, steps))}
    print(f"\nbatches of {size}, {steps} steps: {len(alarms)} alarms in {len(runs)} healthy runs")
    for run, found in alarms.items():
        print(run, found)


@pytest.mark.parametrize("factor", [5, 10, 100])
def test_jumps(msprobe, factor):
    counts = Counter()
    for kind, optimizer, seed in product(JUMPING, OPTIMIZERS, range(SEEDS)):
        found = culprit(msprobe, kind, optimizer, seed, 8, 26, factor)
        right = found and (found.name, found.step) == (f"{JUMPING[kind]}.grad", 20)
        counts["missed" if not found else "blamed rightly" if right else f"{found.name} at {found.step}"] += 1
    print(f"\na gradient {factor} times as large from step 20: {dict(counts)}")
