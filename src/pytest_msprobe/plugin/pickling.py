"""Pickle a test's function and arguments for a spawned rank."""

from __future__ import annotations

import io
import marshal
import pickle
import runpy
import sys
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle


def _module_of(file: Path) -> ModuleType | None:
    """Find the imported module of a file. Only ``__dict__`` is read, so that no lazy module is loaded."""
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(file):
            return module
    return None


def pickle_with_test_module(contents: object, test_file: Path) -> bytes:
    """Pickle ``contents``, which may refer to the test's own module.

    That module goes by value, with its rewritten asserts and whatever the test has patched in it. Those of
    its globals that cannot be pickled go by name, and the other process runs the file to get them.
    """
    module = _module_of(test_file)
    file = io.BytesIO()
    test_globals = vars(module) if module else {}
    # The names of the globals that the test's module does not define itself, by the identity of their values.
    names = {
        id(value): name
        for name, value in test_globals.items()
        if getattr(value, "__module__", "") != test_globals["__name__"]
    }

    @cache
    def cannot_be_pickled(name: str) -> bool:
        try:
            cloudpickle.dumps(test_globals[name])
        except Exception:
            return True
        return False

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        """Pickles code objects whole, and the test's unpicklable globals by name."""

        def persistent_id(self, value: object) -> tuple[str, str, str] | None:
            name = names.get(id(value))
            if name and cannot_be_pickled(name):
                return str(test_file), test_globals["__name__"], name
            return None

        def reducer_override(self, value: object) -> Any:
            if isinstance(value, CodeType):  # cloudpickle would drop its file name, which reports show.
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    if module:
        cloudpickle.register_pickle_by_value(module)
    try:
        Packer(file).dump(contents)
    finally:
        if module:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def unpickle_with_test_module(data: bytes) -> Any:
    """Load what ``pickle_with_test_module`` has pickled."""
    run = cache(runpy.run_path)

    class Unpacker(pickle.Unpickler):
        """Gets a global that was sent by name from a run of the test's file."""

        def persistent_load(self, key: Any) -> Any:
            file, module, name = key
            return run(file, run_name=module)[name]

    return Unpacker(io.BytesIO(data)).load()
