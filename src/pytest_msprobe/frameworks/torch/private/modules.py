"""The private names of torch's modules and optimizers."""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import nn

# The attributes in which a module keeps its parameters, buffers and children.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# Those tables, by name. Unlike the public methods, they show a shared entry under each name, and None too.
own_parameters: Callable[[Any], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[Any], dict[str, Any]] = attrgetter("_buffers")
children: Callable[[Any], dict[str, Any]] = attrgetter("_modules")
CHILDREN_TABLE = "_modules"
# The name under which torch.compile's wrapper keeps the user's module, and that of each such wrapper.
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = (COMPILED_CHILD, "_checkpoint_wrapped_module")
# The name of the method that runs a module's hooks and its forward. ``Module.compile()`` compiles that.
MODULE_CALL = "_call_impl"
# The function with which an optimizer's module reads a step count: eagerly as a number, compiled as a tensor.
STEP_COUNT_READER = "_get_value"
# The tables of the hooks that run before and after one optimizer's step.
step_hooks: Callable[[Any], tuple[Any, Any]] = attrgetter(
    "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
)


def global_step_hooks() -> tuple[Any, Any]:
    """Return the tables of the hooks that run before and after every optimizer's step."""
    home = vars(sys.modules["torch.optim.optimizer"])
    return home["_global_optimizer_pre_hooks"], home["_global_optimizer_post_hooks"]


def is_module_call(function: object) -> bool:
    """Whether this is a module's bound ``__call__``, as torch defines it."""
    return getattr(function, "__func__", None) is nn.Module._wrapped_call_impl


def convert_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace each parameter and buffer of a module and its children, in the way that ``Module.to`` does."""
    module._apply(convert)


def is_dropout_layer(module: nn.Module) -> bool:
    """Whether the module is one of torch's dropout layers, all of which keep their rate in ``p``."""
    return isinstance(module, nn.modules.dropout._DropoutNd)


def layer_functions() -> Any:
    """Return the namespace through which torch's layers call functions such as ``lstm``."""
    return torch._VF
