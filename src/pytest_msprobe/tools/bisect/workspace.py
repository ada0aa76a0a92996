"""Set up the worktree of a search and run processes in it. Both are gone afterwards, however it ends."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlparse

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.tools.bisect import git, pinned_files
from pytest_msprobe.tools.bisect.plan import Plan

_CONFIG_FLAGS = ("-c", "--config-file")
_PATH_FLAGS = (*_CONFIG_FLAGS, "--rootdir", "--confcutdir", "--ignore")


@dataclass(frozen=True)
class Request:
    """What the user asked for on the command line, besides the two commits."""

    arguments: Sequence[str]  # pytest's
    out: Path | None  # the value of --msprobe-out
    record_all: bool  # whether --msprobe-golden was given
    root: Path  # the project's, which may be below the repository's top
    tensor_store: str


class Interrupted(BaseException):
    """A signal has stopped the search."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


class Workspace:
    """Runs commands in the worktree, and stops them when a signal has arrived."""

    def __init__(self, plan: Plan, signals: list[int]) -> None:
        self.plan = plan
        self._signals = signals

    def run(self, command: Sequence[str], tick: Callable[[], None] = lambda: None) -> str:
        """Run a command, and return the last two lines of its output as one.

        ``tick`` is called while it runs. No process that it has started outlives it.
        """
        self.plan.save()
        with (self.plan.scratch / "log").open("w+b") as log:
            process = subprocess.Popen(
                command,
                cwd=self.plan.tree,
                env=git.environment_without_repo(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                while process.poll() is None and not self._signals:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(0.1)
                    tick()
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            if self._signals:
                raise Interrupted(self._signals[0])
            log.seek(0)
            return " ".join(log.read().decode(errors="replace").strip().splitlines()[-2:])


@contextmanager
def temporary_workspace(top: Path, request: Request) -> Iterator[Workspace]:
    """Yield a new workspace, and remove it afterwards.

    The ``kept`` folder stays, unless the block fails. Signals are only noted, so they cannot cut the cleanup
    short.
    """
    with ExitStack() as stack:
        signals = list[int]()
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(signal_number) != signal.SIG_IGN
            ):
                before = signal.signal(signal_number, lambda received, _: signals.append(received))
                stack.callback(signal.signal, signal_number, before)
        scratch = Path(tempfile.mkdtemp(prefix="msprobe-worktree-")).resolve()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        if request.out:
            request.out.mkdir(parents=True, exist_ok=True)
        kept = Path(tempfile.mkdtemp(prefix="msprobe-bisect-", dir=request.out)).resolve()
        on_failure = stack.enter_context(ExitStack())
        on_failure.callback(shutil.rmtree, kept, ignore_errors=True)
        plan = _make_plan(scratch, kept, top, request)
        git.create_worktree(top, plan.tree)
        yield Workspace(plan, signals)
        on_failure.pop_all()


def _relative_to_top(top: Path, path: Path | str) -> str:
    """Return a path relative to the working tree's root, or "" if it lies outside."""
    full = Path(path).resolve()
    return full.relative_to(top).as_posix() if full.is_relative_to(top) else ""


def _make_plan(scratch: Path, kept: Path, top: Path, request: Request) -> Plan:
    """Work out the import path and pytest's arguments for the worktree, and pin the user's tests."""
    tracked = [name for name in git.file_names(top, "ls-files") if name.endswith(".py")]
    installed, origins = _installed_from(top)
    roots = filter(None, (_relative_to_top(top, folder) for folder in (*origins, request.root, top)))
    folders = [_relative_to_top(top, entry) for entry in sys.path]
    folders += [f"{root}{tail}" for root in roots for tail in ("/src", "")]
    plan = Plan(
        scratch,
        kept,
        top,
        here=Path(_relative_to_top(top, Path.cwd())),
        arguments=[],
        import_path=[name for name in dict.fromkeys(folders) if name],
        foreign=[*(str(top / name) for name in tracked), *installed],
        store=_relative_to_top(top, request.tensor_store) if Path(request.tensor_store).is_absolute() else "",
        afresh=request.record_all,
    )
    for before, word in pairwise(["", *request.arguments]):
        flag, equals, value = word.partition("=")
        if equals and flag in _PATH_FLAGS:
            plan.arguments.append(f"{flag}={_redirect_argument(plan, flag, value, tracked)}")
        else:
            plan.arguments.append(_redirect_argument(plan, before, word, tracked))
    pinned_files.snapshot(plan)
    return plan


def _redirect_argument(plan: Plan, flag: str, word: str, tracked: list[str]) -> str:
    """Return an argument of pytest, with a path in the user's tree moved to the worktree.

    A Python or configuration file that it names is added to the files to pin. ``flag`` is the argument before
    it.
    """
    path, colons, test = word.partition("::")
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a word that is too long for a name)
        return word
    name = _relative_to_top(plan.top, path)
    if path.endswith(".py") and not name:
        raise MsprobeError(f"{Path(path).name} is outside the repository. Put it there, even untracked.")
    if name and (path.endswith(".py") or flag in _CONFIG_FLAGS):
        plan.named.append(name)
    is_code = name in (*plan.named, ".") or any(file.startswith(f"{name}/") for file in tracked)
    moves = path[0] == "/" and name and (is_code or flag in _PATH_FLAGS or pinned_files.is_test(f"{name}/"))
    return f"{plan.tree / name}{colons}{test}" if moves and flag != "--msprobe-dir" else word


def _installed_from(top: Path) -> tuple[list[str], list[Path]]:
    """Return the project's files as pip has installed them, and the folders that pip was given."""
    files = list[str]()
    origins = list[Path]()
    for package in metadata.distributions():
        with suppress(ValueError, KeyError):
            source = json.loads(package.read_text("direct_url.json") or "{}")
            url = urlparse(source["url"])
            if url.scheme == "file" and (origin := Path(unquote(url.path)).resolve()).is_relative_to(top):
                origins.append(origin)
                if "dir_info" in source and not source["dir_info"].get("editable"):
                    files += [os.path.realpath(f.locate()) for f in package.files or () if f.suffix == ".py"]
    return files, origins
