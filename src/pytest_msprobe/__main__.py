"""Run the command as ``python -m pytest_msprobe``."""

import sys

from pytest_msprobe.cli import command

if __name__ == "__main__":
    sys.exit(command())
