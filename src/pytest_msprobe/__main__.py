import sys

from pytest_msprobe.cli import command

if __name__ == "__main__":
    sys.exit(command())
