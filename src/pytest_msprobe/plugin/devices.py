"""The ``msprobe_device`` fixture, and what it means for a test's name and golden."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.plugin.settings import Settings

if TYPE_CHECKING:
    from pytest_msprobe.frameworks.protocol import Framework

FIXTURE = "msprobe_device"
_ABSENT = pytest.StashKey[bool]()


def _marked(node: pytest.Item) -> Iterator[list[str]]:
    """The devices of each ``parametrize`` marker that names the fixture."""
    for marker in node.iter_markers("parametrize"):
        names, rows = (*marker.args, marker.kwargs.get("argnames"), marker.kwargs.get("argvalues"))[:2]
        rows = marker.kwargs.get("argvalues", rows)
        names = [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names or ())
        if FIXTURE in names:
            rows = [getattr(row, "values", row if isinstance(row, tuple | list) else [row]) for row in rows]
            yield [str(row[names.index(FIXTURE)]) for row in rows]


def parametrize(metafunc: pytest.Metafunc, settings: Settings) -> None:
    if next(_marked(metafunc.definition), None) is not None:
        return
    if all(definition.params is None for definition in metafunc._arg2fixturedefs.get(FIXTURE, ())):
        metafunc.parametrize(FIXTURE, settings.devices, indirect=True)


def provide(request: pytest.FixtureRequest, settings: Settings) -> str:
    __tracebackhide__ = True
    from pytest_msprobe import frameworks

    name = str(getattr(request, "param", settings.devices[0]))
    request.node.stash[_ABSENT] = True
    try:
        require(name, settings)
    except MsprobeError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    request.node.stash[_ABSENT] = False
    chosen = ExitStack()
    request.addfinalizer(chosen.close)
    chosen.enter_context(frameworks.require().on(name))
    return name


def require(name: str, settings: Settings, framework: Framework | None = None) -> None:
    """Skip the test if the device is absent. That would hide a mistake if it was asked for, or misspelt."""
    __tracebackhide__ = True
    from pytest_msprobe import frameworks

    framework = framework or frameworks.require()
    if (reason := framework.unavailable(name)) is None:
        return
    if name in settings.named_devices or name.partition(":")[0] in settings.named_devices:
        pytest.fail(f"--msprobe-device asks for {name}. {reason}", pytrace=False)
    if not framework.is_device(name):
        raise MsprobeError(reason)
    pytest.skip(reason)


def was_absent(item: pytest.Item) -> bool:
    return item.stash.get(_ABSENT, False)


def of(item: pytest.Item) -> str | None:
    params = getattr(getattr(item, "callspec", None), "params", {})
    return str(params[FIXTURE]) if FIXTURE in params else None


def listed(item: pytest.Item, settings: Settings) -> tuple[str, ...]:
    return tuple(next(_marked(item), settings.devices))


def recorder(device: str | None, among: tuple[str, ...], *, same_kind: bool) -> str | None:
    """Of the devices that share a golden, the first that is present records it."""
    from pytest_msprobe import frameworks

    if device is None or device not in among:
        return device
    sharing = [name for name in among if not same_kind or name.partition(":")[0] == device.partition(":")[0]]
    return next(name for name in sharing if name == device or not frameworks.require().unavailable(name))


def identity(item: pytest.Item, *, with_device: bool = False) -> tuple[str, str]:
    """The test's name within its file, and with the file. Unlike a node id, xdist adds nothing to it."""
    chain = item.listchain()
    file = max(position for position, node in enumerate(chain) if isinstance(node, pytest.File))
    *outer, name = (node.name for node in chain[file + 1 :])
    if (device := of(item)) is not None and not with_device:
        bare, _, ids = name.removesuffix("]").partition("[")
        parts = ids.split("-")
        if device in parts:
            parts.remove(device)
            name = f"{bare}[{'-'.join(parts)}]" if parts else bare
    label = "::".join([*outer, name])
    return label, f"{chain[file].nodeid}::{label}"
