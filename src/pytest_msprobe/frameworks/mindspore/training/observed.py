"""Tell a monitor of a model's calls, gradients and updates."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import nn

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.mindspore import environment, host, private
from pytest_msprobe.frameworks.mindspore.capture.cells import is_optimizer
from pytest_msprobe.frameworks.mindspore.copies import cells_in
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.private import executor
from pytest_msprobe.frameworks.mindspore.training.state import MindSporeTrainingState
from pytest_msprobe.frameworks.optimizers import UpdateSettings
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.protocol import Observer, RecorderContext
from pytest_msprobe.trace.source import Locator


class MindSporeObservedTraining(MindSporeTrainingState):
    """Patches a MindSpore model and its optimizers, and tells an observer what happens to them.

    The protocol in frameworks/protocol.py describes its public methods.
    """

    scale = unscaled_by = 1.0

    def __init__(self, model: object, optimizer: object, context: RecorderContext) -> None:
        super().__init__(model, optimizer)
        self._locator = Locator(context.root, [Path(ms.__file__).parent])
        self._paths: dict[int, tuple[str, Any]] = {}  # each cell with its path, by id()
        for prefix, root in self._roots.items():
            for path, cell in cells_in(root, prefix):
                if not is_optimizer(cell):
                    self._paths.setdefault(id(cell), (path, cell))
        self.may_skip = bool(self._optimizers)  # MindSpore loops skip a step without telling us

    def modules(self) -> dict[str, str]:
        return {path: type(cell).__name__ for path, cell in self._paths.values()}

    def location(self) -> str:
        return self._locator.here()

    def floats(self, value: object, slot: str) -> dict[str, Any]:
        return {name: leaf for name, leaf in nests.leaves(value, slot) if host.is_float_tensor(leaf)}

    def version(self, tensor: Tensor) -> int | None:
        """Return the number of the tensor's autograd node, which changes when an op overwrites it."""
        node = private.grad_node(tensor)
        return None if node is None or node.is_leaf() else int(private.node_number(node))

    def on_gradient(self, tensor: Tensor, hook: Callable[[Any], None]) -> None:
        def pass_on(gradient: Tensor) -> None:
            hook(gradient)

        tensor.register_hook(pass_on)

    def optimized(self) -> set[str]:
        return {name for optimizer in self._optimizers.values() for name in self._parameter_names(optimizer)}

    def rates(self, names: Collection[str]) -> dict[str, UpdateSettings]:
        """Return the learning rate and the like, for the optimizers that hold these parameters.

        Other optimizers are not asked, since their schedules may have run out.
        """
        found: dict[str, UpdateSettings] = {}
        for optimizer in self._optimizers.values():
            own = self._parameter_names(optimizer)
            if any(name in names for name in own):
                found.update(zip(own, self._update_settings(optimizer), strict=True))
        return found

    def _update_settings(self, optimizer: Any) -> list[UpdateSettings]:
        """Return the settings for each of an optimizer's parameters, in its own order."""

        def setting_as_float(value: Any, default: float = 0.0) -> float:
            value = self._current_value(optimizer, value)
            array = self.read(value)
            value = value if array is None or array.size != 1 else array.item()
            return float(value) if isinstance(value, int | float) else default

        if groups := getattr(optimizer, "param_groups", None):
            own = {
                id(parameter): UpdateSettings(
                    setting_as_float(g.get("lr")),
                    setting_as_float(g.get("weight_decay")),
                    setting_as_float(g.get("eps"), 1e-8),
                )
                for g in groups
                for parameter in g["params"]
            }
            return [own[id(parameter)] for parameter in optimizer.parameters]
        epsilon = setting_as_float(getattr(optimizer, "eps", None), 1e-8)
        rate = optimizer.learning_rate
        if optimizer.is_group_lr:
            return [UpdateSettings(setting_as_float(own), epsilon=epsilon) for own in rate]
        return [UpdateSettings(setting_as_float(rate), epsilon=epsilon)] * len(optimizer.parameters)

    @contextmanager
    def reporting_to(
        self, observer: Observer, *, calls: bool, passes: bool, collectives: bool
    ) -> Iterator[None]:
        """Tell the observer of updates within the block, and if asked of cell calls and gradients."""
        with ExitStack() as stack:
            stack.enter_context(environment.in_order())
            stack.enter_context(self.updates(observer.updating))
            for kind in {type(optimizer) for optimizer in self._optimizers.values()}:
                stack.enter_context(self._after_updates(observer, kind))
            if calls:
                stack.enter_context(self._patch_cell_calls(observer))
            if passes:
                stack.enter_context(self._patch_backward_passes(observer))
            yield

    def _after_updates(self, observer: Observer, kind: Any) -> AbstractContextManager[None]:
        """Return a patch that tells the observer when an optimizer of this class has stepped."""
        original = vars(kind)["__call__"]
        names = {
            id(optimizer): name for name, optimizer in self._optimizers.items() if type(optimizer) is kind
        }

        def on_call(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = original(cell, *args, **kwargs)
            if id(cell) in names and not environment.thread.unrecorded:
                observer.updated(names[id(cell)], False)
            return result

        return patched(kind, "__call__", on_call)

    def _patch_cell_calls(self, observer: Observer) -> AbstractContextManager[None]:
        """Return a patch that tells the observer when each of the model's cells is entered and left."""
        original = nn.Cell.__call__

        def on_call(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
            """Call a cell, and report the call if the cell is part of the model."""
            __tracebackhide__ = True
            if id(cell) not in self._paths or environment.thread.unrecorded:
                return original(cell, *args, **kwargs)
            inputs = (args, kwargs)
            result = None
            observer.entered(self._paths[id(cell)][0], type(cell).__name__, inputs, executor.requires_grad())
            try:
                result = original(cell, *args, **kwargs)
            finally:
                observer.left(result)
            return result

        return patched(nn.Cell, "__call__", on_call)

    def _patch_backward_passes(self, observer: Observer) -> AbstractContextManager[None]:
        """Return a patch that gives the observer the parameters' gradients after each backward pass.

        Hooks on parameters would be compiled into graphs, so gradients are read as they are returned.
        """
        original = executor.grad

        def run_and_report_gradients(function: Any, operation: Any, weights: Any, *rest: Any) -> Any:
            """Run a backward pass, and report the gradient of each of the model's parameters in it."""
            __tracebackhide__ = True
            result = original(function, operation, weights, *rest)
            if operation.get_by_list and not environment.thread.unrecorded:
                names = {id(parameter): name for name, parameter in self.parameters().items()}
                wanted = [leaf for _, leaf in nests.leaves(weights, "") if isinstance(leaf, ms.Parameter)]
                # The inputs' gradients, if any, come first, so pair from the end. That also reports the last
                # layer first, in the order in which the gradients were made.
                given = [leaf for _, leaf in nests.leaves(result, "") if host.is_numeric(leaf)]
                for parameter, gradient in zip(reversed(wanted), reversed(given), strict=False):
                    if id(parameter) in names and gradient.shape == parameter.shape:
                        observer.arrived(names[id(parameter)], gradient)
            return result

        return patched(executor, "grad", run_and_report_gradients)
