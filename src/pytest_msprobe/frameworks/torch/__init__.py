"""The PyTorch adapter."""

from contextlib import AbstractContextManager, nullcontext

from pytest_msprobe.frameworks.torch import catalog, devices, dumped, network, sides, weights
from pytest_msprobe.frameworks.torch.environment import for_good, seeded
from pytest_msprobe.frameworks.torch.watch import Watch


class Torch:
    seeded = staticmethod(seeded)
    recorder = Watch
    dumped = dumped
    for_good = staticmethod(for_good)
    connect = staticmethod(network.connect)
    joined = staticmethod(network.joined)
    backends = staticmethod(network.backends)
    prepare = staticmethod(sides.prepare)
    unavailable = staticmethod(devices.unavailable)
    is_device = staticmethod(devices.is_device)
    array = staticmethod(weights.array)
    tensor = staticmethod(weights.tensor)
    load = staticmethod(weights.load)
    training = staticmethod(weights.training)
    dropouts = staticmethod(weights.dropouts)
    weights = staticmethod(weights.weights)

    @staticmethod
    def current() -> None:
        return None

    @staticmethod
    def on(device: str) -> AbstractContextManager[None]:
        return nullcontext()

    @staticmethod
    def name_of(op: object) -> str:
        return catalog.given(op).name
