"""Import, once before ranks are forked, the modules that each of them would spend seconds importing."""

import importlib

from pytest_msprobe.frameworks.torch import private

for _name in private.SLOW_IMPORTS:
    importlib.import_module(_name)
