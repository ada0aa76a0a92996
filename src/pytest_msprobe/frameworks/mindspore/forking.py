"""Fork a process that uses MindSpore, whose worker threads would otherwise be missing in the child."""

import os

from pytest_msprobe.frameworks.mindspore.private import native


def fork() -> int:
    """Like ``os.fork``, with the callbacks that ``mindspore.multiprocessing`` makes."""
    native.fork_utils.prepare_before_fork()
    child = -1
    try:
        child = os.fork()
    finally:
        if child != 0:
            native.fork_utils.parent_at_fork()
    return child


def restart_threads() -> None:
    """Start MindSpore's worker threads again in a forked child, before it runs any op."""
    native.fork_utils.child_at_fork()
