"""Run a test's function on several ranks, each a process of its own."""

from __future__ import annotations

import dataclasses
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import cloudpickle
import pytest

from pytest_msprobe import frameworks
from pytest_msprobe.check.rank_group import GRACE_SECONDS
from pytest_msprobe.check.rank_merge import describe_failure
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
_LAUNCHER_VARIABLES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_")


@dataclass
class _RankResult:
    """What one rank sends back: its checks, and the function's return value or its error."""

    checks: Checks | None = None
    value: Any = None
    error: BaseException | None = None
    traceback: str = ""
    skipped: bool = False
    failed_at: float = 0.0


class RankError(Exception):
    """Carries the traceback of a rank's process, as the cause of the error that is raised again here."""


def spawn_ranks(
    checks: Checks, function: Callable[..., Any], args: Sequence[Any], size: int, backend: str, *, alone: bool
) -> list[Any]:
    """Run the function on ``size`` ranks, and return what each of them returned.

    With ``alone``, the goldens are recorded by a single rank, and the ranks are checked against those.
    """
    __tracebackhide__ = True
    settings = checks.settings
    if alone and (settings.record or settings.record_missing):
        values = _run_ranks(checks, checks.for_rank(), function, args, 1, backend)
        if settings.record or checks.goldens.staged:
            return values
    rank_checks = checks.for_rank()
    rank_checks.goldens.single_process = alone
    return _run_ranks(checks, rank_checks, function, args, size, backend)


def _run_ranks(
    checks: Checks,
    rank_checks: Checks,
    function: Callable[..., Any],
    args: Sequence[Any],
    size: int,
    backend: str,
) -> list[Any]:
    """Start a process for each rank, wait for them, and merge their checks into ``checks``.

    Each rank gets a copy of ``rank_checks``.
    """
    __tracebackhide__ = True
    try:
        work = pickling.pickle_with_test_module((rank_checks, function, args), checks.facts.path)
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
    environment = {key: value for key, value in os.environ.items() if not key.startswith(_LAUNCHER_VARIABLES)}
    with tempfile.TemporaryDirectory(prefix="msprobe-ranks-") as name:
        folder = Path(name)
        (folder / "work").write_bytes(work)
        processes = [
            context.Process(target=_rank_main, args=(rank, size, backend, folder, environment))
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            died, stuck = _wait_for_ranks(processes, folder, checks.settings.project.rank_timeout)
        finally:
            for process in filter(BaseProcess.is_alive, processes):
                process.kill()
                process.join()
        results = {}
        for rank in range(size):
            if result := _read_result(folder, rank):
                results[rank] = result
            else:
                checks.goldens.remove_leftovers(processes[rank].pid)
            with suppress(OSError):
                for line in (folder / f"{rank}.log").read_text(errors="replace").splitlines():
                    print(f"[rank {rank}] {line}")
    checks.add_rank_results([result.checks for result in results.values() if result.checks])
    _raise_first_failure(results, died, stuck)
    return [result.value for result in results.values()]


def _wait_for_ranks(
    processes: list[BaseProcess], folder: Path, timeout: float
) -> tuple[dict[int, str], list[int]]:
    """Wait until all ranks have ended, one has died, or the rest are overdue.

    Returns how a rank died without leaving a result, by rank, and the ranks that are overdue.
    """
    running = dict(enumerate(processes))
    deadline = float("inf")
    while running and (left := deadline - time.monotonic()) > 0:
        wait([process.sentinel for process in running.values()], min(left, 60))
        for rank, process in list(running.items()):
            if process.is_alive():
                continue
            del running[rank]
            result = _read_result(folder, rank)
            if result is None:
                code = process.exitcode or 0
                how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                return {rank: how}, []
            deadline = min(deadline, time.monotonic() + (timeout if result.error is None else GRACE_SECONDS))
    return {}, list(running)


def _read_result(folder: Path, rank: int) -> _RankResult | None:
    file = folder / f"{rank}.result"  # safe to unpickle: only we and our children can write here
    result: _RankResult | None = pickle.loads(file.read_bytes()) if file.exists() else None
    return result


def _raise_first_failure(results: dict[int, _RankResult], died: dict[int, str], stuck: list[int]) -> None:
    """Raise the failure that best explains the others, if there is any.

    That is a mismatch on the rank at fault, or else a rank's death, or else the earliest error.
    """
    __tracebackhide__ = True
    failed = [(rank, result) for rank, result in results.items() if result.error]
    failed.sort(key=lambda pair: pair[1].failed_at)
    for rank, result in failed:
        error = result.error
        if isinstance(error, NumericalMismatch) and error.report.culprit.rank in (rank, None):
            raise error
    problems = [f"Rank {rank} {how}" for rank, how in died.items()]
    if not failed:  # otherwise the stuck ranks were only waiting for the one that failed
        problems += [f"Rank {rank} was still running long after another rank had ended" for rank in stuck]
    if problems:
        raise MsprobeError("; ".join(problems) + ".")
    if failed:
        rank, result = failed[0]
        assert result.error is not None
        if result.skipped:
            pytest.skip(str(result.error))
        if isinstance(result.error, MsprobeError | NumericalMismatch):
            raise result.error
        raise result.error from RankError(f"on rank {rank}\n{result.traceback}")


def _rank_main(rank: int, size: int, backend: str, folder: Path, environment: dict[str, str]) -> None:
    """Run in a rank's own process: join the group, call the function, and save the result to a file."""
    from pytest_msprobe.plugin.fixture import Msprobe

    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    result = _RankResult()
    try:
        checks, function, args = pickling.unpickle_with_test_module((folder / "work").read_bytes())
        result.checks = checks
        project = checks.settings.project
        with (
            frameworks.require_framework_for().joined(rank, size, folder, backend, project.rank_timeout),
            frameworks.seeder_of_all_generators() as seed,
        ):
            seed(project.seed)
            checks.start_as_rank()
            try:
                result.value = function(Msprobe(checks), *args)
            except BaseException as error:
                checks.end(error)
                raise
            checks.end(None)
    except BaseException as error:
        result.error = error
        result.traceback = traceback.format_exc()
        result.failed_at = time.time()
        if result.checks and result.checks.failed_at:
            result.failed_at = result.checks.failed_at
        result.skipped = isinstance(error, pytest.skip.Exception)
        if result.skipped or isinstance(error, pytest.fail.Exception):  # neither survives pickling
            result.error = AssertionError(str(error))
    with atomic_write(folder / f"{rank}.result") as partial:
        partial.write_bytes(_pickle_result(result))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # tearing a process group down can wait for ranks that are gone


def _pickle_result(result: _RankResult) -> bytes:
    """Pickle a rank's result. A value or an error that cannot be unpickled becomes a plain error."""
    if result.checks is not None:
        result.checks = result.checks.results_only()
    try:
        data = cloudpickle.dumps(result)
        pickle.loads(data)
    except Exception as problem:
        error: Exception = MsprobeError(f"spawn() cannot bring back what the function returned ({problem}).")
        if result.error is not None:
            error = AssertionError(describe_failure(result.error))
        data = cloudpickle.dumps(dataclasses.replace(result, value=None, error=error))
    return bytes(data)
