"""Run a test's function on several ranks, each a process of its own."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import cloudpickle
import pytest

from pytest_msprobe import frameworks
from pytest_msprobe.check.rank_group import GRACE
from pytest_msprobe.check.rank_merge import failure
from pytest_msprobe.errors import MsprobeError, NumericalMismatch
from pytest_msprobe.files import atomic_write
from pytest_msprobe.plugin import pickling
from pytest_msprobe.plugin.checks import Checks

# Each rank is forked from a process that has imported these, and has never started a thread or a device.
_PRELOADED = [
    __name__,
    "pytest_msprobe.tools.golden.check",
    "pytest_msprobe.frameworks.torch.distributed.preload",
]
_LAUNCHER = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_")


@dataclass
class _Result:
    checks: Checks | None = None
    value: Any = None
    error: BaseException | None = None
    trace: str = ""
    skipped: bool = False
    at: float = 0.0


class RankError(Exception):
    """The traceback of another process."""


def spawn(
    checks: Checks, function: Callable[..., Any], args: Sequence[Any], size: int, backend: str, *, alone: bool
) -> list[Any]:
    __tracebackhide__ = True
    settings = checks.settings
    if alone and (settings.record or settings.record_missing):
        values = _run(checks, checks.for_rank(), function, args, 1, backend)
        if settings.record or checks.goldens.staged:
            return values
    twin = checks.for_rank()
    twin.goldens.single = alone
    return _run(checks, twin, function, args, size, backend)


def _run(
    checks: Checks, twin: Checks, function: Callable[..., Any], args: Sequence[Any], size: int, backend: str
) -> list[Any]:
    __tracebackhide__ = True
    try:
        work = pickling.pack((twin, function, args), checks.facts.path)
    except Exception as error:
        why = "it uses the test's own msprobe" if isinstance(error, MsprobeError) else error
        raise MsprobeError(
            f"spawn() cannot send its function and arguments to the ranks: {why}. Make what cannot be "
            "pickled inside the function, and use the msprobe that it is given as its first argument."
        ) from None
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    if forks:
        context.set_forkserver_preload(_PRELOADED)
    environment = {key: value for key, value in os.environ.items() if not key.startswith(_LAUNCHER)}
    with tempfile.TemporaryDirectory(prefix="msprobe-ranks-") as name:
        folder = Path(name)
        (folder / "work").write_bytes(work)
        processes = [
            context.Process(target=_be_rank, args=(rank, size, backend, folder, environment))
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            lost = _supervise(processes, folder, checks.settings.project.rank_timeout)
        finally:
            for process in filter(BaseProcess.is_alive, processes):
                process.kill()
                process.join()
        results = {rank: found for rank in range(size) if (found := _result(folder, rank))}
        for rank in range(size):
            if rank not in results:
                checks.goldens.remove_leftovers(processes[rank].pid)
            with suppress(OSError):
                for line in (folder / f"{rank}.log").read_text(errors="replace").splitlines():
                    print(f"[rank {rank}] {line}")
    checks.absorb([result.checks for result in results.values() if result.checks])
    _raise_first(results, lost)
    return [result.value for result in results.values()]


def _supervise(processes: list[BaseProcess], folder: Path, timeout: float) -> dict[int, str]:
    """Waits for the ranks. Returns what became of those that left no result."""
    running = dict(enumerate(processes))
    lost = dict[int, str]()
    deadline = float("inf")
    while running and (left := deadline - time.monotonic()) > 0:
        wait([process.sentinel for process in running.values()], min(left, 60))
        for rank, process in list(running.items()):
            if process.is_alive():
                continue
            del running[rank]
            if (result := _result(folder, rank)) is None:
                code = process.exitcode or 0
                return {rank: f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"}
            deadline = min(deadline, time.monotonic() + (timeout if result.error is None else GRACE))
    return lost | dict.fromkeys(running, "was still running long after another rank had ended")


def _result(folder: Path, rank: int) -> _Result | None:
    file = folder / f"{rank}.result"  # by our own child, in a folder that only we can write to
    result: _Result | None = pickle.loads(file.read_bytes()) if file.exists() else None
    return result


def _raise_first(results: dict[int, _Result], lost: dict[int, str]) -> None:
    __tracebackhide__ = True
    failed = sorted(((rank, r) for rank, r in results.items() if r.error), key=lambda pair: pair[1].at)
    for rank, result in failed:
        error = result.error
        if isinstance(error, NumericalMismatch) and error.report.culprit.rank in (rank, None):
            raise error
    died = {rank: why for rank, why in lost.items() if not failed or "still running" not in why}
    if died:
        raise MsprobeError("; ".join(f"Rank {rank} {why}" for rank, why in died.items()) + ".")
    for rank, result in failed:
        assert result.error is not None
        if result.skipped:
            pytest.skip(str(result.error))
        if isinstance(result.error, MsprobeError | NumericalMismatch):
            raise result.error
        raise result.error from RankError(f"on rank {rank}\n{result.trace}")


def _be_rank(rank: int, size: int, backend: str, folder: Path, environment: dict[str, str]) -> None:
    from pytest_msprobe.plugin.fixture import Msprobe

    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    result = _Result()
    try:
        checks, function, args = pickling.unpack((folder / "work").read_bytes())
        result.checks = checks
        project = checks.settings.project
        with (
            frameworks.require().joined(rank, size, folder, backend, project.rank_timeout),
            frameworks.generators() as seed,
        ):
            seed(project.seed)
            checks.own_process()
            try:
                result.value = function(Msprobe(checks), *args)
            except BaseException as error:
                checks.end(error)
                raise
            checks.end(None)
    except BaseException as error:
        result.error = error
        result.trace = traceback.format_exc()
        result.at = (result.checks and result.checks.failed_at) or time.time()
        result.skipped = isinstance(error, pytest.skip.Exception)
        if result.skipped or isinstance(error, pytest.fail.Exception):  # neither survives pickling
            result.error = AssertionError(str(error))
    with atomic_write(folder / f"{rank}.result") as partial:
        partial.write_bytes(_pickled(result))
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(0)  # tearing a process group down can wait for ranks that are gone


def _pickled(result: _Result) -> bytes:
    if result.checks is not None:
        result.checks = result.checks.bare()
    try:
        pickle.loads(data := cloudpickle.dumps(result))
    except Exception as problem:
        error: Exception = MsprobeError(f"spawn() cannot bring back what the function returned ({problem}).")
        if result.error is not None:
            error = AssertionError(failure(result.error))
        data = cloudpickle.dumps(replace(result, value=None, error=error))
    return bytes(data)
