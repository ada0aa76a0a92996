"""Record a golden with no test around it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pytest_msprobe import frameworks
from pytest_msprobe.check.context import Context
from pytest_msprobe.check.op_check import OpCheck, Unwatched
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.config import nearest_project
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.protocol import CustomOp, Network
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.store import location
from pytest_msprobe.tools.golden import check as golden
from pytest_msprobe.trace.options import Options


def connect_rank_network(stack: ExitStack) -> Network | None:
    """Return a network that sees this rank's collectives and waits for no other rank, if there is a group."""
    network = next(
        filter(None, (framework.connect() for framework in frameworks.installed_frameworks())), None
    )
    if network is not None:
        stack.callback(network.close)
    return network


def rank_and_size(network: Network | None) -> tuple[int, int] | None:
    """Return this process's rank and the number of ranks. Without a group, a launcher's variables tell."""
    if network is not None:
        return network.rank, network.size
    for names in (("RANK", "WORLD_SIZE"), ("RANK_ID", "RANK_SIZE")):
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return None


def setup_for(options: Options, network: Network | None, custom: Sequence[CustomOp] = ()) -> Setup:
    """Return the setup of a check that runs outside pytest, with no rules and no one to report to."""
    root, project = nearest_project(Path.cwd())
    context = Context.outside_pytest(root, project.tensor_store, project.tensor_cache)
    return Setup(options, RuleBook((), ""), context, custom, lambda _: None, network=network)


@contextmanager
def record(
    path: str | os.PathLike[str], model: object = None, *, optimizer: object = None, **capture: Any
) -> Iterator[OpCheck]:
    """Record a ``with`` block as the golden ``path``. It takes the capture options of ``msprobe.golden``.

    If the block raises, what ran until then is kept beside that, under a name with ``.interrupted``.
    """
    if not isinstance(path, str | os.PathLike) or not Path(path).name:
        raise MsprobeError(
            f"record() takes the path of a file first, and then the model, not {type(path).__name__}."
        )
    options = Options.parse(capture, ("optimizer",))
    file = Path(path).expanduser().absolute()
    stem = file.name.removesuffix(location.SUFFIX)
    interrupted = False

    def golden_path() -> Path:
        mark = ".interrupted" if interrupted else ""
        named = file.with_name(stem + mark + location.SUFFIX)
        return location.of_rank(named, *ranks) if ranks and ranks[1] > 1 else named

    with ExitStack() as stack:
        network = connect_rank_network(stack)
        ranks = rank_and_size(network)
        setup = dataclasses.replace(setup_for(options, network), optimizer=optimizer)
        if ranks and options.ranks and ranks[0] not in options.ranks:
            check = OpCheck(model, setup, lambda _: Unwatched(setup, recorded=True))
        else:
            check = golden.make_recording_check(
                model,
                setup,
                golden_path(),
                lambda staged: dataclasses.replace(staged, path=golden_path()).commit(),
            )
        check.__enter__()
        try:
            yield check
        except BaseException:
            interrupted = check.builder.trace.options["interrupted"] = True
            with suppress(Exception):  # the script's own error is the one to show
                check.__exit__(None, None, None)
            raise
        check.__exit__(None, None, None)
