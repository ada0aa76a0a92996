"""The PyTorch adapter."""

from pytest_msprobe.frameworks.torch.aside import aside
from pytest_msprobe.frameworks.torch.environment import seeded
from pytest_msprobe.frameworks.torch.watch import Watch


class Torch:
    seeded = staticmethod(seeded)
    recorder = Watch
    aside = staticmethod(aside)
