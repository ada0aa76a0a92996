"""Collect what torch knows about this machine. That starts the devices, so run it in its own process."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from pytest_msprobe.frameworks.torch import devices, environment


def survey() -> Iterator[tuple[str, dict[str, str]]]:
    """Yield groups of facts about the machine, each after a key.

    A golden that holds the key as one of its facts holds the whole group. The last group has the key "", and
    is in no golden.
    """
    known = environment.describe_environment()
    yield "torch", known
    others = {}
    for name in ("cuda", "xpu", "npu"):
        if devices.unavailable(name):
            continue
        torch.empty(1, device=name)
        module = getattr(torch, name)
        facts = environment.describe_environment()
        yield f"{name} device", {key: text for key, text in facts.items() if key not in known}
        known = facts
        others[f"{name} devices"] = str(module.device_count())
        if name == "cuda":
            others["cuda capability"] = ".".join(map(str, module.get_device_capability()))
    yield "", others
