"""What torch knows of this machine. It starts the devices, so it is for a process of its own."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from pytest_msprobe.frameworks.torch import devices, environment


def survey() -> Iterator[tuple[str, dict[str, str]]]:
    """Groups of facts. A golden that has the key as a fact has the group; none has that with no key."""
    yield "torch", (known := environment.describe())
    others = {}
    for name in ("cuda", "xpu", "npu"):
        if devices.unavailable(name):
            continue
        torch.empty(1, device=name)
        module = getattr(torch, name)
        facts = environment.describe()
        yield f"{name} device", {key: text for key, text in facts.items() if key not in known}
        known = facts
        others[f"{name} devices"] = str(module.device_count())
        if name == "cuda":
            others["cuda capability"] = ".".join(map(str, module.get_device_capability()))
    yield "", others
