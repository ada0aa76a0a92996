"""What a check needs to know about the test that it runs in."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_msprobe.store.location import quoted, show
from pytest_msprobe.store.output import free_name, holds_only_a_repro

if TYPE_CHECKING:
    from pytest_msprobe.store.remote import Remote

_LIBRARIES = ("numpy", "transformers", "torchvision", "timm", "diffusers", "triton", "torch_npu")


@dataclass(frozen=True)
class Context:
    root: Path
    repro: Path
    dumps: Path
    seed: int
    shrink_seconds: float
    started_in: Path
    topic: str = ""  # what all ranks call this check
    tensor_store: str = ""
    tensor_cache: Path = Path()

    @classmethod
    def outside_pytest(cls, root: Path, tensor_store: str, tensor_cache: str) -> Context:
        """Paths are shown from the current folder. ``root`` is the project's."""
        here = Path.cwd()
        out = root / ".msprobe"
        return cls(here, out / "repros", out / "kernels", 0, 0.0, here, "", tensor_store, root / tensor_cache)

    def remote(self) -> Remote | None:
        from pytest_msprobe.store.remote import Remote

        return Remote(self.tensor_store, self.tensor_cache) if self.tensor_store else None

    def with_suffix(self, suffix: str) -> Context:
        folder = self.repro.with_name(self.repro.name + suffix)
        return replace(self, repro=free_name(folder, holds_only_a_repro))

    def show(self, path: Path) -> str:
        return show(path, self.root)

    def command(self, test: Path) -> str:
        """To run a test from where pytest was started."""
        return f"pytest {quoted(show(test, self.started_in))}"

    def environment(self) -> dict[str, str]:
        facts = {"python": platform.python_version(), "machine": f"{platform.system()} {platform.machine()}"}
        return (
            facts
            | ({"seed": str(self.seed)} if self.topic else {})  # outside a test, seeding is not ours
            | {name: version for name in _LIBRARIES if (version := _installed(name))}
        )


@cache  # each answer takes a search of the import path
def _installed(name: str) -> str | None:
    """Installed, and not merely imported: what other tests have loaded must not change a golden's bytes."""
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
