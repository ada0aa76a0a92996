"""Report what MindSpore knows of this machine, for the ``env`` command."""

from __future__ import annotations

from collections.abc import Iterator

import mindspore as ms

from pytest_msprobe.frameworks.mindspore import devices, environment


def survey() -> Iterator[tuple[str, dict[str, str]]]:
    """Yield groups of facts, each with the key that shows whether a golden has recorded that group.

    A golden that has the key among its facts has the whole group. No golden has the group whose key is
    empty.
    """
    facts = environment.describe_machine()
    on_device = {key: facts.pop(key) for key in list(facts) if key.startswith("npu ")}
    yield "mindspore", facts
    if on_device:
        yield "npu device", on_device
    if (kind := devices.current()) != "cpu":
        count = getattr(ms.device_context, devices.TARGETS[kind].lower()).device_count()
        yield "", {f"{kind} devices": str(count)}
