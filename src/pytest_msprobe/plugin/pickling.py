"""Send a test's function to a process of our own."""

from __future__ import annotations

import io
import marshal
import pickle
import runpy
import sys
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle


def pack(contents: object, test_file: Path) -> bytes:
    """The test's module goes by value, with its rewritten asserts and whatever the test has patched in it.

    Those of its globals that cannot be pickled go by name, and the other process runs the file for them.
    """
    found = (
        m for m in list(sys.modules.values()) if getattr(m, "__dict__", {}).get("__file__") == str(test_file)
    )
    module = next(found, None)
    file = io.BytesIO()
    own = vars(module) if module else {}
    names = {
        id(value): name for name, value in own.items() if getattr(value, "__module__", "") != own["__name__"]
    }

    @cache
    def stays_behind(name: str) -> bool:
        try:
            cloudpickle.dumps(own[name])
        except Exception:
            return True
        return False

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> tuple[str, str, str] | None:
            name = names.get(id(value))
            return (str(test_file), own["__name__"], name) if name and stays_behind(name) else None

        def reducer_override(self, value: object) -> Any:
            if isinstance(value, CodeType):  # cloudpickle would drop its file, which reports name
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


def unpack(data: bytes) -> Any:
    run = cache(runpy.run_path)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            file, module, name = key
            return run(file, run_name=module)[name]

    return Unpacker(io.BytesIO(data)).load()
