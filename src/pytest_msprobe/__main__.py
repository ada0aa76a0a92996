import sys

from pytest_msprobe.cli import main

if __name__ == "__main__":
    sys.exit(main())
