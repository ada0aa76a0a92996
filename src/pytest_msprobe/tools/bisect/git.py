"""Run git, without the user's hooks and without background work on their repository."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from pytest_msprobe.errors import MsprobeError

_SETTINGS = (f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "submodule.recurse=false", "gc.auto=0")
_FOR_CHECKOUT = r"^(filter|lfs|remote|credential|http|url)\.|^core\.(autocrlf|eol|symlinks|sshcommand)$"
# Within a hook or an alias, these would lead every command back to the user's tree and index.
_PLACES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
GIT = ("git", *(word for setting in _SETTINGS for word in ("-c", setting)))


def environment() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if name not in _PLACES}


def attempt(folder: Path, *words: str | Path) -> subprocess.CompletedProcess[bytes]:
    """Ctrl-C does not reach it: the search ends in its own time, and tidies up."""
    try:
        return subprocess.run(
            [*GIT, *words],
            cwd=folder,
            env=environment(),
            input=b"",
            capture_output=True,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise MsprobeError("bisect needs git, which is not on the PATH. Install it.") from None


def git(folder: Path, *words: str | Path) -> str:
    if (done := attempt(folder, *words)).returncode:
        why = done.stderr.decode(errors="replace").strip().partition("\n")[0].replace(str(Path.home()), "~")
        raise MsprobeError(f"git {words[0]} failed: {why}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def names(folder: Path, command: str, *words: str) -> list[str]:
    return git(folder, command, "-z", *words).split("\0")[:-1]


def resolve(folder: Path, revision: str, role: str) -> str:
    found = revision
    for suffix in ("", "^{commit}"):  # in two steps, as :/text would take the suffix for part of its text
        done = attempt(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", found + suffix)
        found = done.stdout.decode().strip()
        if done.returncode or not found.isalnum():
            raise MsprobeError(f"{role} is {revision!r}, which names no commit. Give a hash, branch or tag.")
    return found


def borrow(top: Path, tree: Path) -> None:
    """Make a worktree with a repository of its own, which reads the user's objects.

    In one from ``git worktree add``, git 2.39's bisect runs the user's hooks whatever core.hooksPath says,
    and writes their packed-refs.
    """
    kind = git(top, "rev-parse", "--show-object-format")
    git(top, "init", "--quiet", "--template=", f"--object-format={kind}", tree)
    theirs = top / git(top, "rev-parse", "--git-common-dir")
    ours = tree / ".git"
    (ours / "objects/info/alternates").write_bytes(os.fsencode(theirs.resolve() / "objects"))
    if (theirs / "shallow").exists():
        shutil.copy(theirs / "shallow", ours)
    found = attempt(top, "config", "--local", "--includes", "-z", "--get-regexp", _FOR_CHECKOUT).stdout
    for entry in [f"lfs.storage\n{theirs / 'lfs'}", *os.fsdecode(found).split("\0")[:-1]]:
        key, has_value, value = entry.partition("\n")
        git(tree, "config", "--file", ours / "config", "--add", key, value if has_value else "true")
