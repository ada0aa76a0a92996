"""Run git, without the user's hooks and without background work on their repository."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from pytest_msprobe.errors import MsprobeError

_SETTINGS = (f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "submodule.recurse=false", "gc.auto=0")
# The keys of the user's configuration that a checkout needs, as for Git LFS.
_FOR_CHECKOUT = r"^(filter|lfs|remote|credential|http|url)\.|^core\.(autocrlf|eol|symlinks|sshcommand)$"
# Within a hook or an alias, these would lead every command back to the user's tree and index.
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
GIT = ("git", *(word for setting in _SETTINGS for word in ("-c", setting)))


def environment_without_repo() -> dict[str, str]:
    """Return this process's variables, without those that point git at a repository."""
    return {name: text for name, text in os.environ.items() if name not in _LOCATION_VARIABLES}


def run_git_unchecked(folder: Path, *words: str | Path) -> subprocess.CompletedProcess[bytes]:
    """Run git and return the finished process, whether it succeeded or not.

    It has its own session, so Ctrl-C does not reach it and the search can tidy up before it ends.
    """
    try:
        return subprocess.run(
            [*GIT, *words],
            cwd=folder,
            env=environment_without_repo(),
            input=b"",
            capture_output=True,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise MsprobeError("bisect needs git, which is not on the PATH. Install it.") from None


def git(folder: Path, *words: str | Path) -> str:
    """Run git and return what it printed. A failure raises MsprobeError."""
    done = run_git_unchecked(folder, *words)
    if done.returncode:
        why = done.stderr.decode(errors="replace").strip().partition("\n")[0].replace(str(Path.home()), "~")
        raise MsprobeError(f"git {words[0]} failed: {why}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def file_names(folder: Path, command: str, *words: str) -> list[str]:
    """Run a git command that lists files, and return their names."""
    return git(folder, command, "-z", *words).split("\0")[:-1]


def resolve_commit(folder: Path, revision: str, role: str) -> str:
    """Return the hash of the commit that a revision names. ``role`` is "GOOD" or "BAD", for the error."""
    found = revision
    for suffix in ("", "^{commit}"):  # in two steps, as :/text would take the suffix for part of its text
        done = run_git_unchecked(
            folder, "rev-parse", "--verify", "--quiet", "--end-of-options", found + suffix
        )
        found = done.stdout.decode().strip()
        if done.returncode or not found.isalnum():
            raise MsprobeError(f"{role} is {revision!r}, which names no commit. Give a hash, branch or tag.")
    return found


def create_worktree(top: Path, tree: Path) -> None:
    """Make a worktree with a repository of its own, which reads the user's objects.

    In one from ``git worktree add``, git 2.39's bisect runs the user's hooks whatever core.hooksPath says,
    and writes their packed-refs.
    """
    object_format = git(top, "rev-parse", "--show-object-format")
    git(top, "init", "--quiet", "--template=", f"--object-format={object_format}", tree)
    users_git = top / git(top, "rev-parse", "--git-common-dir")
    own_git = tree / ".git"
    (own_git / "objects/info/alternates").write_bytes(os.fsencode(users_git.resolve() / "objects"))
    if (users_git / "shallow").exists():
        shutil.copy(users_git / "shallow", own_git)
    found = run_git_unchecked(
        top, "config", "--local", "--includes", "-z", "--get-regexp", _FOR_CHECKOUT
    ).stdout
    for entry in [f"lfs.storage\n{users_git / 'lfs'}", *os.fsdecode(found).split("\0")[:-1]]:
        key, has_value, value = entry.partition("\n")
        git(tree, "config", "--file", own_git / "config", "--add", key, value if has_value else "true")
