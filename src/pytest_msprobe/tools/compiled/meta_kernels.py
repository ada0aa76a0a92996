"""Hold custom ops to what they tell the compiler: their meta kernel and their schema."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import catalog, environment, host, private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.capture.modes import WatchingMode
from pytest_msprobe.frameworks.torch.distributed import callers
from pytest_msprobe.frameworks.torch.replay import source_code
from pytest_msprobe.repro.case import Case, NoRepro
from pytest_msprobe.tools.compiled.repro_definitions import Definitions, is_custom_op
from pytest_msprobe.tools.compiled.subgraph import tensor_source
from pytest_msprobe.trace.records import Array, Op, Scope

_FORMS = 8  # of each op, that are tried
_ASPECTS: dict[str, Callable[[torch.Tensor], object]] = {
    "shape": lambda t: list(t.shape),
    "dtype": host.dtype_name,
    "device": lambda t: t.device.type,
}


@dataclass
class CustomCall:
    op: Op
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    test: str = "test_faketensor"  # the one of opcheck's that it fails

    def is_named_in(self, error: Exception) -> bool:
        name = re.escape(self.function._name).replace("::", r"(::|\.)")
        return re.search(rf"\b{name}\b", str(error)) is not None

    def problem(self) -> tuple[str, str] | None:
        """The stage that it breaks, and how. One with no meta kernel is left to the stages themselves."""
        with environment.preserved_generators():
            tests = ("test_faketensor", "test_schema")
            found = torch.library.opcheck(
                self.function, self.args, self.kwargs, test_utils=tests, raise_exception=False
            )
            fake, schema = (found.get(test) for test in tests)
            if isinstance(fake, Exception) and (wrong := self._wrong_form(fake)):
                return "dynamo", wrong
        if isinstance(schema, Exception) and (told := re.search(r".*(mutat|alias).*", str(schema))):
            self.test = tests[1]
            return "aot", f"it breaks its schema: {told.group().strip()}"
        return None

    def _wrong_form(self, error: Exception) -> str:
        mode = private.probe("torch._subclasses.fake_tensor:FakeTensorMode")()
        try:
            args, kwargs = _copied((self.args, self.kwargs))
            real = arguments.tensors_in(self.function(*args, **kwargs), "out")
            args, kwargs = nests.rebuild(
                (self.args, self.kwargs), "", lambda _, t: mode.from_tensor(t) if torch.is_tensor(t) else t
            )
            with mode:
                fake = arguments.tensors_in(self.function(*args, **kwargs), "out")
        except Exception:
            return ""
        if real.keys() != fake.keys():
            return f"its meta kernel gives {len(fake)} tensors, and the op {len(real)}"
        for slot, tensor in real.items():
            for aspect, of in _ASPECTS.items():
                if (told := of(fake[slot])) != (true := of(tensor)):
                    return f"its meta kernel gives {slot} the {aspect} {told}, and the op {true}"
            if "stride" in str(error).lower() and (told := fake[slot].stride()) != tensor.stride():
                return f"its meta kernel gives {slot} the strides {told}, and the op {tensor.stride()}"
        return ""

    def case(self, root: Path) -> Case:
        """Raises NoRepro."""
        data: dict[str, Array] = {}
        if any(
            arguments.may_be_private(leaf, False) for _, leaf in nests.leaves([self.args, self.kwargs], "")
        ):
            raise NoRepro("one of its arguments is text that may be private, and repros get passed around")
        tensors = arguments.tensors_in({"args": self.args, "kwargs": self.kwargs}, "")
        names = {slot: tensor_source(slot, tensor, data) for slot, tensor in tensors.items()}
        callee = (definitions := Definitions(root)).spell(self.function)
        body = [
            *definitions.lines,
            f"args = {source_code.source(self.args, 'args', names, data)}",
            f"kwargs = {source_code.source(self.kwargs, 'kwargs', names, data)}",
            f"options = {{'test_utils': {self.test!r}, 'raise_exception': False}}",
            f"result = torch.library.opcheck({callee}, args, kwargs, **options)",
            f"assert result[{self.test!r}] == 'SUCCESS'",
        ]
        imported = ["import torch", *["import torch_npu"] * (self.op.device == "npu")]
        imported.append("from safetensors.torch import load_file")
        return Case(imported, body, "result", "", data, search_path=definitions.search_path)


def _copied(value: Any) -> Any:
    return nests.rebuild(value, "", lambda _, t: t.detach().clone() if isinstance(t, torch.Tensor) else t)


@contextmanager
def custom_calls(root: Path) -> Iterator[list[CustomCall]]:
    """Forward and backward, with a copy of their arguments."""
    calls = list[CustomCall]()
    seen = dict[Any, set[Hashable]]()
    locator = callers.locator(root)

    def on_kernel(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if is_custom_op(function):
            tensors = arguments.tensors_in([args, kwargs], "").values()
            form = tuple((t.dtype, t.shape, t.device) for t in tensors)
            forms = seen.setdefault(function, set())
            if form not in forms and len(forms) < _FORMS:
                forms.add(form)
                name = catalog.describe(function).name
                phase = ("forward", "backward")[private.graph_task() >= 0]
                op = Op(name, name, Scope(), phase=phase, location=locator.here(), kernel=str(function))
                op.device = next((t.device.type for t in tensors if not t.is_cpu), "cpu")
                calls.append(CustomCall(op, function, *_copied((args, kwargs))))
        return function(*args, **kwargs)

    with WatchingMode(on_kernel):
        yield calls
