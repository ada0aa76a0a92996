"""What MindSpore knows of this machine."""

from __future__ import annotations

from collections.abc import Iterator

import mindspore as ms

from pytest_msprobe.frameworks.mindspore import devices, environment


def survey() -> Iterator[tuple[str, dict[str, str]]]:
    """Groups of facts. A golden that has the key as a fact has the group; none has that with no key."""
    facts = environment.describe()
    on_device = {key: facts.pop(key) for key in list(facts) if key.startswith("npu ")}
    yield "mindspore", facts
    if on_device:
        yield "npu device", on_device
    if (kind := devices.current()) != "cpu":
        count = getattr(ms.device_context, devices.TARGETS[kind].lower()).device_count()
        yield "", {f"{kind} devices": str(count)}
