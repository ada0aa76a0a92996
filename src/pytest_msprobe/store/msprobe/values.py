"""A dump's descriptions of tensors and other arguments, as the values and literals of a trace."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.dtypes import canonical
from pytest_msprobe.trace.records import Array, NonFinite, Statistics, Summary, Trace, Value

TENSORS = "dump_tensor_data"
TorchLoader = Callable[[Path], Array]

_LARGEST = sys.float_info.max
_NUMBERS = {bool: "bool", int: "int64", float: "float64"}


class Values:
    """A tensor is described anew for every op that takes it. Equal descriptions become one value."""

    def __init__(self, trace: Trace, folder: Path) -> None:
        self._values = trace.values
        self._folder = f"{folder / TENSORS}/"
        self._known: dict[tuple[Any, ...], int] = {}
        self._dtypes: dict[str, str] = {}
        self._shapes: dict[tuple[Any, ...], tuple[int, ...]] = {}

    def tensor(self, item: dict[str, Any]) -> int:
        get = item.get
        key = (
            get("Max"), get("Min"), get("Mean"), get("Norm"), get("md5"), get("data_name"),
            get("requires_grad"), get("dtype"), tuple(item["shape"]),
        )  # fmt: skip
        if (index := self._known.get(key)) is None:
            index = self._known[key] = len(self._values)
            self._values.append(self._value(*key))
        return index

    def _value(
        self,
        high: Any,
        low: Any,
        mean: Any,
        norm: Any,
        crc: Any,
        file: Any,
        grad: Any,
        dtype: Any,
        shape: Any,
    ) -> Value:
        if not type(high) is type(low) is type(mean) is type(norm) is float:
            high, low, mean, norm = (None if x is None else float(x) for x in (high, low, mean, norm))
        if high == _LARGEST or low == -_LARGEST:  # jq writes an infinity as the largest float
            high, low, mean, norm = (
                x * math.inf if x and abs(x) == _LARGEST else x for x in (high, low, mean, norm)
            )
        nonfinite = None
        if high is not None and low is not None and not math.isfinite(high - low):
            flags = math.isnan(high) or math.isnan(low), high == math.inf, low == -math.inf
            nonfinite = NonFinite(*map(int, flags), "") if any(flags) else None  # type: ignore[call-arg,arg-type]
        if dtype not in self._dtypes:
            self._dtypes[dtype] = canonical(dtype)
        if shape not in self._shapes:
            if not all(type(size) is int and 0 <= size < 2**63 for size in shape) or len(shape) > 64:
                raise ValueError(f"{list(shape)[:8]} is no shape")
            self._shapes[shape] = shape
        figures = Statistics(
            high, low, mean, norm, str(crc) if crc else "", self._file(file) if file else "", grad
        )
        size = abs(norm) if norm is not None and abs(norm) < math.inf else 0.0
        summary = Summary("", size, None, None, nonfinite, None, False, None, figures)
        return Value(self._dtypes[dtype], self._shapes[shape], summary)

    def _file(self, name: object) -> str:
        if name in ("-1", -1):  # msprobe's word for a tensor that it did not save
            return ""
        if not isinstance(name, str) or "/" in name or "\\" in name or "\0" in name or name in (".", ".."):
            raise ValueError(f"its data_name {name!r} is not the name of a file in {TENSORS}")
        return self._folder + name

    def take(self, item: Any, slot: str, tensors: dict[str, int], *, numbers: bool = False) -> Any:
        """Puts the item's tensors under their slots, and returns the rest as a recorder would spell it."""
        if type(item) is list:
            return [self.take(part, f"{slot}.{n}", tensors, numbers=numbers) for n, part in enumerate(item)]
        if type(item) is not dict:
            return item
        if "shape" in item and "dtype" in item and type(item["shape"]) is list:
            tensors[slot] = self.tensor(item)
            return "<tensor>"
        if not isinstance(kind := item.get("type"), str):
            for key, part in item.items():
                self.take(part, f"{slot}.{key}", tensors, numbers=numbers)
            return "<object>"
        value = item.get("value", item.get("group_ranks"))
        if numbers and type(value) in _NUMBERS:
            figures = dict.fromkeys(("Max", "Min"), value)
            tensors[slot] = self.tensor(figures | {"dtype": _NUMBERS[type(value)], "shape": []})
        return _literal(kind, value, item)


def _literal(kind: str, value: Any, item: dict[str, Any]) -> Any:
    if kind in ("int", "bool", "str", "torch.Size", "torch.ProcessGroup"):
        return value
    if isinstance(value, int | float):
        return value if math.isfinite(value) else str(value)
    if kind == "slice":
        return f"<{':'.join('' if part is None else str(part) for part in value)}>"
    if kind == "torch.memory_format":
        return f"<torch.{item.get('format')}>"
    return {"ellipsis": "<Ellipsis>", "torch.device": "<device>"}.get(kind, f"<{value or kind}>")


def load(file: Path, shown: str, read_torch: TorchLoader) -> Array | None:
    """None if the file is not there. Nothing is unpickled."""
    if not file.is_file():
        return None
    if file.resolve().parent != file.parent.resolve():
        raise MsprobeError(f"{shown} is a link that leaves its folder. Put the file itself there.")
    try:
        array: Array = read_torch(file) if file.suffix == ".pt" else np.load(file, allow_pickle=False)
        if array.dtype.kind in "OSUMm" or array.dtype.names:
            raise ValueError("it holds no numbers")
    except MsprobeError:
        raise
    except Exception as error:
        raise MsprobeError(
            f"{shown} is damaged, or holds more than a plain tensor ({type(error).__name__}). "
            "Delete it to go by the tensor's statistics, or dump again."
        ) from None
    return array
