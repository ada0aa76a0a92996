"""One adapter per framework, behind one protocol. Only an adapter imports its framework."""

from importlib.util import find_spec

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.protocol import Framework


def installed() -> list[Framework]:
    if find_spec("torch") is None:
        return []
    from pytest_msprobe.frameworks.torch import Torch

    return [Torch()]


def require() -> Framework:
    for framework in installed():
        return framework
    raise MsprobeError(
        "No framework is installed. Install torch 2.6 or later, or this package's torch extra."
    )
