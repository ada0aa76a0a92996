"""Read and write the .pt files of msprobe's dumps, each of which holds one tensor."""

from pathlib import Path

import numpy as np
import torch

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.trace.records import Array


def load_array(file: Path) -> Array:
    """Load a file's tensor as an array, without running any code in it. Raises ValueError if it has none."""
    loaded = torch.load(file, map_location="cpu", weights_only=True)
    if not isinstance(loaded, torch.Tensor) or (array := host.read_as_array(loaded)) is None:
        raise ValueError("it holds no tensor")
    return array


def save_array(file: Path, array: Array) -> None:
    with file.open("wb") as stream:
        torch.save(host.to_torch(np.array(array, order="C")), stream)
