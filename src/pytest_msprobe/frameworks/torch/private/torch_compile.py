"""The private names of torch.compile: those of Dynamo, AOTAutograd and Inductor.

Dynamo takes seconds to import, so only calling a function here imports it.
"""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.torch.private.lookup import probe

# The name of the module that holds the wrappers which torch.compile puts around functions and graphs.
EVAL_FRAME = "torch._dynamo.eval_frame"
_NATIVE = "torch:_C._dynamo.eval_frame"
# The packages whose objects belong to the compiler or the dispatcher.
PACKAGES = ("torch._dynamo", "torch._inductor", "torch._ops", "torch._library")
# The package of ``torch.cond`` and its like, which call torch.compile only to trace a function.
HIGHER_ORDER_PACKAGE = "torch._higher_order_ops"
# The module of Inductor's settings, as a repro imports it.
INDUCTOR_CONFIG = "torch._inductor.config"
# The logger of the compiler's structured traces.
TRACE_LOGGER = "torch.__trace"
# The attribute in which a wrapper keeps the function that it wraps.
UNCOMPILED_FUNCTION = "_torchdynamo_orig_callable"
# How the attributes begin that ``mark_dynamic`` and its like put on a tensor.
TENSOR_MARK_PREFIX = "_dynamo_"
# How the names begin by which Dynamo's bytecode calls a graph, and the rest of a function after a break.
GRAPH_CALL_PREFIX = "__compiled_fn"
RESUME_CALL_PREFIX = "__resume_at"

# Set the callback that Dynamo calls for each new frame, and return the previous one. None turns Dynamo off.
set_callback: Callable[[Any], Any] = probe(f"{_NATIVE}.set_eval_frame")


def import_dynamo() -> Any:
    """Import Dynamo, and return its package."""
    return importlib.import_module("torch._dynamo")


def inductor_config() -> Any:
    """Return the module of Inductor's settings."""
    return importlib.import_module(INDUCTOR_CONFIG)


def aot_autograd_module() -> Any:
    """Return AOTAutograd's module, which makes an ``AOTConfig`` for each graph."""
    return importlib.import_module("torch._functorch.aot_autograd")


def current_stance() -> str:
    """Return the stance that ``torch.compiler.set_stance`` has set."""
    return str(sys.modules[EVAL_FRAME]._stance.stance)


def skip_code(code: CodeType) -> None:
    """Have Dynamo leave this code alone, but not what it calls."""
    probe(f"{EVAL_FRAME}:skip_code")(code)


def never_trace(code: CodeType) -> None:
    """Have Dynamo leave this code alone, and all that it calls."""
    set_strategy = probe(f"{_NATIVE}.set_code_exec_strategy", None)
    if set_strategy is None:
        skip_code(code)
        return
    skip = probe(f"{_NATIVE}._FrameAction.SKIP")
    set_strategy(code, probe(f"{_NATIVE}._FrameExecStrategy")(skip, skip))


def count_compiled_frame() -> None:
    """Count one frame as compiled, in the releases where ``fullgraph=True`` raises if there was none."""
    count = probe(f"{_NATIVE}.set_fullgraph_compiled_frame_count", None)
    if count is not None and (before := count(-1)) >= 0:
        count(before + 1)


def callback_chooser() -> Any:
    """Return the function that each wrapper asks for its callback, just before it calls what it wraps."""
    return probe(f"{EVAL_FRAME}:_callback_from_stance")


def patch_callback_chooser(replacement: Any) -> AbstractContextManager[None]:
    """Return a patch that replaces the function that ``callback_chooser`` returns."""
    return patched(sys.modules[EVAL_FRAME], "_callback_from_stance", replacement, liftable=False)


def context_class() -> Any:
    """Return the class of the decorator that torch.compile makes. Calling one wraps a function."""
    return probe(f"{EVAL_FRAME}:_TorchDynamoContext")


def dynamic_argument(context: Any) -> bool | None:
    """Return the ``dynamic=`` argument that such a decorator was made with."""
    return getattr(context, "_dynamic", None)


def backend_of(context: Any) -> Any:
    """Return the backend of such a decorator, from beneath Dynamo's own wrappers."""
    found = getattr(context, "callback", None)
    while True:
        attributes = vars(found)
        inner = attributes.get("_torchdynamo_orig_backend") or attributes.get(UNCOMPILED_FUNCTION)
        if not inner:
            return found
        found = inner


def module_initializer() -> Any:
    """Return the method in which the wrapper of a compiled module wraps that module's call."""
    return probe(f"{EVAL_FRAME}:OptimizedModule._initialize")


def patch_module_initializer(replacement: Any) -> AbstractContextManager[None]:
    """Return a patch that replaces the method that ``module_initializer`` returns."""
    return patched(probe(f"{EVAL_FRAME}:OptimizedModule"), "_initialize", replacement)


def frame_compiler() -> Any:
    """Return the function with which Dynamo compiles one frame."""
    return probe("torch._dynamo.convert_frame:_compile")


def patch_frame_compiler(replacement: Any) -> AbstractContextManager[None]:
    """Return a patch that replaces the function that ``frame_compiler`` returns."""
    return patched(sys.modules["torch._dynamo.convert_frame"], "_compile", replacement, liftable=False)


def unsupported_class() -> Any:
    """Return the class of the error that Dynamo raises at code which it cannot trace."""
    return probe("torch._dynamo.exc:Unsupported")


def unsupported_counter() -> Any:
    """Return the method ``add_to_stats``, which each such error calls as it is made."""
    return probe("torch._dynamo.exc:Unsupported.add_to_stats")


def original_codes() -> Any:
    """Return Dynamo's table from each code object that it has made to the one that it was made from."""
    return probe("torch._dynamo.utils:orig_code_map")


def guard_failures() -> Any:
    """Return Dynamo's table from a code object to the guards whose failure had it compiled again."""
    return probe("torch._dynamo.utils:guard_failures")


def graph_break_reasons() -> Any:
    """Return Dynamo's list of all graph breaks so far."""
    return probe("torch._dynamo.utils:graph_break_reasons")


def lookup_backend(name: str) -> Any:
    """Return the backend that is registered under this name."""
    return probe("torch._dynamo.backends.registry:lookup_backend")(name)


def wrapped_backend(backend: Any, mode: Any, options: Any, dynamic: Any) -> Any:
    """Return a backend, or the one of this name, bound to its settings as torch.compile binds it."""
    if backend == "inductor":
        return probe("torch:_TorchCompileInductorWrapper")(mode, options, dynamic)
    return probe("torch:_TorchCompileWrapper")(backend, mode, options, dynamic)


def aot_eager_backend(decompositions: dict[Any, Any] | None) -> Any:
    """Return a backend that applies AOTAutograd with these decompositions, and runs the result eagerly."""
    run_as_it_is = probe("torch._dynamo.backends.debugging:boxed_nop")
    aot_autograd = probe("torch._dynamo.backends.common:aot_autograd")
    return aot_autograd(fw_compiler=run_as_it_is, decompositions=decompositions)
