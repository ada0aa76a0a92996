"""The worktree of a search and the processes in it. Both are gone afterwards, however the search ends."""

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

_CONFIGURES = ("-c", "--config-file")
_PLACES = (*_CONFIGURES, "--rootdir", "--confcutdir", "--ignore")


@dataclass(frozen=True)
class Request:
    arguments: Sequence[str]  # pytest's
    out: Path | None
    afresh: bool
    root: Path  # the project's, which may be below the repository's top
    tensor_store: str


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


class Workspace:
    def __init__(self, plan: Plan, signals: list[int]) -> None:
        self.plan = plan
        self._signals = signals

    def run(self, command: Sequence[str], tick: Callable[[], None] = lambda: None) -> str:
        """Returns the last line that it printed. Nothing that it has started outlives it."""
        self.plan.save()
        with (self.plan.scratch / "log").open("w+b") as log:
            process = subprocess.Popen(
                command,
                cwd=self.plan.tree,
                env=git.environment(),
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
def workspace(top: Path, request: Request) -> Iterator[Workspace]:
    """Its ``kept`` folder stays, unless the block fails. A signal is only noted, so tidying is never cut."""
    with ExitStack() as stack:
        signals = list[int]()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(number) != signal.SIG_IGN
            ):
                before = signal.signal(number, lambda received, _: signals.append(received))
                stack.callback(signal.signal, number, before)
        scratch = Path(tempfile.mkdtemp(prefix="msprobe-worktree-")).resolve()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        if request.out:
            request.out.mkdir(parents=True, exist_ok=True)
        kept = Path(tempfile.mkdtemp(prefix="msprobe-bisect-", dir=request.out)).resolve()
        failing = stack.enter_context(ExitStack())
        failing.callback(shutil.rmtree, kept, ignore_errors=True)
        plan = _plan(scratch, kept, top, request)
        git.borrow(top, plan.tree)
        yield Workspace(plan, signals)
        failing.pop_all()


def _within(top: Path, path: Path | str) -> str:
    """From the top; empty for a path outside the working tree."""
    full = Path(path).resolve()
    return full.relative_to(top).as_posix() if full.is_relative_to(top) else ""


def _plan(scratch: Path, kept: Path, top: Path, request: Request) -> Plan:
    tracked = [name for name in git.names(top, "ls-files") if name.endswith(".py")]
    installed, origins = _installed_from(top)
    roots = filter(None, (_within(top, folder) for folder in (*origins, request.root, top)))
    folders = [_within(top, entry) for entry in sys.path]
    folders += [f"{root}{tail}" for root in roots for tail in ("/src", "")]
    plan = Plan(
        scratch,
        kept,
        top,
        here=Path(_within(top, Path.cwd())),
        arguments=[],
        import_path=[name for name in dict.fromkeys(folders) if name],
        foreign=[*(str(top / name) for name in tracked), *installed],
        store=_within(top, request.tensor_store) if Path(request.tensor_store).is_absolute() else "",
        afresh=request.afresh,
    )
    for before, word in pairwise(["", *request.arguments]):
        flag, equals, value = word.partition("=")
        if equals and flag in _PLACES:
            plan.arguments.append(f"{flag}={_moved(plan, flag, value, tracked)}")
        else:
            plan.arguments.append(_moved(plan, before, word, tracked))
    pinned_files.hold(plan)
    return plan


def _moved(plan: Plan, flag: str, word: str, tracked: list[str]) -> str:
    """An argument that leads into the user's tree must lead into the worktree. A file it names is held."""
    path, colons, test = word.partition("::")
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a word that is too long for a name)
        return word
    name = _within(plan.top, path)
    if path.endswith(".py") and not name:
        raise MsprobeError(f"{Path(path).name} is outside the repository. Put it there, even untracked.")
    if name and (path.endswith(".py") or flag in _CONFIGURES):
        plan.named.append(name)
    is_code = name in (*plan.named, ".") or any(file.startswith(f"{name}/") for file in tracked)
    moves = path[0] == "/" and name and (is_code or flag in _PLACES or pinned_files.is_test(f"{name}/"))
    return f"{plan.tree / name}{colons}{test}" if moves and flag != "--msprobe-dir" else word


def _installed_from(top: Path) -> tuple[list[str], list[Path]]:
    """The copies that pip has made of the project's files, and the folders that it was given."""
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
