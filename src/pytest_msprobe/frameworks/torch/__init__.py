"""The PyTorch adapter."""

from pytest_msprobe.frameworks.torch import catalog, devices, network, sides
from pytest_msprobe.frameworks.torch.aside import aside
from pytest_msprobe.frameworks.torch.environment import seeded
from pytest_msprobe.frameworks.torch.watch import Watch


class Torch:
    seeded = staticmethod(seeded)
    recorder = Watch
    aside = staticmethod(aside)
    connect = staticmethod(network.connect)
    joined = staticmethod(network.joined)
    backends = staticmethod(network.backends)
    prepare = staticmethod(sides.prepare)
    unavailable = staticmethod(devices.unavailable)
    is_device = staticmethod(devices.is_device)

    @staticmethod
    def name_of(op: object) -> str:
        return catalog.given(op).name
