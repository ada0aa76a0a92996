"""What is known about a torch function before it runs."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from pytest_msprobe.frameworks.torch import environment, private
from pytest_msprobe.frameworks.torch.distributed import communication
from pytest_msprobe.frameworks.torch.references import UPDATES_OUT
from pytest_msprobe.trace.op_names import plain


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They compute nothing. Skipping them unseen matters: a quarter of the calls in generate() are of this sort.
_IGNORED = _names("""
    size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point
    is_complex is_signed is_conj is_neg is_inference is_same_size is_set_to is_shared is_pinned is_coalesced
    get_device data_ptr const_data_ptr untyped_storage storage _typed_storage _is_view dim_order len hash
    dir item tolist numpy array array_wrap dlpack dlpack_device repr format bool_ float_ int_ index_
    complex_ contains is_nonzero equal allclose result_type promote_types can_cast device set delete
    setstate reduce_ex requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook
    share_memory_ detach_ record_stream _set_grad_enabled _has_compatible_shallow_copy_type _parse_to
    _record_function_enter _record_function_enter_new _record_function_exit _local_scalar_dense lift_fresh
    lift_fresh_copy sym_size sym_stride sym_numel
    deepcopy wait_tensor _wrap_tensor_autograd
""")
_TORCH_NAMESPACES = re.compile(r"aten|prims?|profiler|_?c10d\w*|_dtensor")
_OWN_PACKAGES = ("torch", "torch_npu")
_TENSOR_PROPERTIES = _names("T mT H mH real imag")
# They take Python data, so what they return is an input to the run, and no kernel's work.
_CONSTRUCTORS = _names("tensor as_tensor asarray new_tensor from_numpy frombuffer from_dlpack")
_BLANK = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_VIEWS = _names("""
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose t T mT permute expand
    expand_as narrow select slice split split_with_sizes chunk unbind detach alias as_strided movedim
    swapaxes _unsafe_view
""")
# Their gradients do not depend on the values of their floating-point inputs.
_LINEAR = _VIEWS | _names("""
    add add_ sub sub_ neg cat concat stack sum mean to float half bfloat16 type_as clone contiguous getitem
    pad repeat roll flip
""")
_SCALES = _names("mul mul_ div div_ dropout")
_OVERWRITE = _names("""
    copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ cauchy_ geometric_ log_normal_
    constant_ kaiming_uniform_ _foreach_zero_ _foreach_copy_ resize_ resize_as_
""")
_FORM_OF_SECOND = _names("type_as view_as reshape_as expand_as to resize_as_")
_IGNORES_INPUT_AT_BETA_0 = _names("addmm addmv addr addbmm baddbmm")
_RANDOM = re.compile(
    r"rand|dropout|bernoulli|normal|uniform|nomial|poisson|exponential|geometric|cauchy|gumbel|rrelu|gamma"
    r"|dirichlet|fractional|attention|lstm|gru|rnn"
)
READS_STRIDES = re.compile(r"strided|^set_?$|^resize_|_reshape_alias")
_SCATTERS = re.compile(r"^_?(index_|scatter|masked_|put_|fill_diagonal_|tri[lu]_|resize_)")
# Outputs that are workspace, in part unwritten.
_SCRATCH = {
    "mkldnn_rnn_layer": ("out.3",),
    "_cudnn_rnn": ("out.3", "out.4"),
    "_ctc_loss": ("out.1",),
    "_embedding_bag": ("out.1", "out.2", "out.3"),
    "_embedding_bag_forward_only": ("out.1", "out.2", "out.3"),
    "cudnn_batch_norm": ("out.3",),
    "_scaled_dot_product_efficient_attention": ("out.1", "out.2", "out.3"),
    "_scaled_dot_product_flash_attention": ("out.6", "out.7", "out.8"),
    "_scaled_dot_product_cudnn_attention": ("out.6", "out.7", "out.8"),
}


@dataclass(frozen=True)
class Function:
    name: str
    kernel: str = ""
    native: bool = True  # torch's own, so free of side effects beyond its arguments
    foreign: bool = False  # neither torch's nor torch_npu's, so its name says nothing of what it does
    raw: bool = False  # it hands the addresses of its tensors to a kernel
    partly_unseen: bool = False  # it runs code, such as a custom op's kernel, with the recorder's mode off
    ignored: bool = False
    constructor: bool = False
    view: bool = False
    blank: bool = False
    random: bool = True
    scatters: bool = False  # it writes only some elements of its first argument
    writes: frozenset[str] = frozenset()  # "first", or the arguments themselves
    unread: frozenset[str] = frozenset()
    scratch: tuple[str, ...] = ()
    family: str | None = None
    tracks: tuple[str, ...] = ()  # running statistics, which it writes without saying so
    functional: bool = False  # a collective that returns before its result is there
    communicates: bool = False  # by its name or its schema, it talks to other ranks
    overloaded: bool = False  # a packet whose overloads write different arguments
    linear: bool = False
    scales: bool = False  # linear if it takes only one tensor
    simple: bool = False  # given neither out= nor inplace=, it reads every argument and writes none

    def reads(self, argument: str, first: str, kwargs: dict[str, Any]) -> bool:
        if argument == first and self.name in _IGNORES_INPUT_AT_BETA_0:
            return bool(kwargs.get("beta", 1) != 0)
        return argument not in self.unread and not (argument == first and "first" in self.unread)

    def declares_write(self, argument: str, first: str, kwargs: dict[str, Any]) -> bool:
        if argument == first and ("first" in self.writes or kwargs.get("inplace") is True):
            return True
        return argument in self.writes


def custom(name: str) -> Function:
    return Function(name, native=False, foreign=True, communicates=communication.names_collective(name))


def registered(name: str, func: Any) -> Function:
    """A function that the user asks to have recorded as one op."""
    return replace(custom(name), foreign=_is_foreign(func))


def _is_foreign(func: Any) -> bool:
    if isinstance(func, private.OpOverload | private.OpPacket):
        return is_extension(func) and not str(func).startswith("npu.")
    home = getattr(getattr(func, "__objclass__", func), "__module__", None) or ""
    return home.partition(".")[0] not in _OWN_PACKAGES


def given(op: Any) -> Function:
    """A function that the user names, which unlike one that a mode shows us need not be torch's."""
    owner = getattr(op, "__self__", op)
    if isinstance(owner, type) and issubclass(owner, private.FunctionBase):
        return custom(owner.__name__)
    home = getattr(getattr(op, "__objclass__", op), "__module__", None) or ""
    if isinstance(op, private.OpOverload | private.OpPacket) or home.partition(".")[0] == "torch":
        return describe(getattr(op, "_opoverload", op))  # a custom_op holds the op that is dispatched
    return custom(getattr(getattr(op, "func", op), "__name__", type(op).__name__))


def _statistics(func: Any, name: str) -> tuple[str, ...]:
    if not re.search(r"(batch|instance)_norm(_legit)?$", name):
        return ()
    functional = getattr(func, "__module__", None) == "torch.nn.functional"
    return "running_mean", "running_var", *(("1", "2") if functional else ("3", "4"))


def _schemas(func: Any) -> list[Any]:
    if isinstance(func, private.OpOverload):
        return [func._schema]
    return [getattr(func, overload)._schema for overload in func.overloads()]


def _written(schema: Any) -> frozenset[str]:
    """The arguments that a schema marks as written, both by position and by name."""
    found: set[str] = set()
    for position, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            found |= {argument.name} if argument.kwarg_only else {str(position), argument.name}
    return frozenset(found)


def _results_by_keyword(schema: Any) -> set[str]:
    """The arguments that follow torch's convention for ``out=``: they are filled, and then returned."""
    return {argument.name for argument in schema.arguments if argument.is_out and schema.returns}


def is_extension(func: Any) -> bool:
    """Whether it is an op of ``torch.ops`` that a library or the user has defined."""
    if not isinstance(func, private.OpOverload | private.OpPacket):
        return False
    return not _TORCH_NAMESPACES.fullmatch(str(func).partition(".")[0])


def is_composite_extension(func: Any) -> bool:
    """Whether it is a custom op that is written in other ops."""
    if not is_extension(func):
        return False
    names = [".".join(filter(None, (schema.name, schema.overload_name))) for schema in _schemas(func)]
    return all(
        torch._C._dispatch_has_kernel(name) and private.has_kernel(name, "CompositeImplicitAutograd")
        for name in names
    )


def _extension(op: Any, kernel_level: bool) -> Function:
    """Describe a custom op by its schema. Its name says nothing: it may be called ``split`` or ``size``."""
    schemas = _schemas(op)
    name = plain(schemas[0].name.partition("::")[2])
    writes = frozenset.intersection(*map(_written, schemas))
    if name in UPDATES_OUT:
        writes |= {"out"}
    if name.endswith("_") and not any(map(_written, schemas)):
        writes |= {"first"}
    return Function(
        name,
        str(op) if kernel_level else "",
        native=False,
        foreign=_is_foreign(op),
        writes=writes,
        unread=frozenset() if name in UPDATES_OUT else frozenset().union(*map(_results_by_keyword, schemas)),
        family=environment.family(name),
        tracks=_statistics(op, name),
        communicates=any(map(communication.declares_collective, schemas)),
        overloaded=len(set(map(_written, schemas))) > 1,
    )


def as_in_format_4(func: Any, function: Function) -> Function:
    """Goldens up to that format know a packet's writes only by its name and by the keyword ``out``."""
    if not is_extension(func):
        return function
    writes = {"out", *(function.writes if isinstance(func, private.OpOverload) else ())}
    if function.name.endswith("_"):
        writes.add("first")
    unread = function.unread if function.name in UPDATES_OUT else function.unread | {"out"}
    return replace(function, writes=frozenset(writes), unread=unread)


def of_overload(packet: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function:
    """Describe the overload that a packet chooses for these arguments."""
    try:
        with private.no_function_modes():
            chosen = private.resolve_packet(packet._qualified_op_name, *args, **kwargs)
    except RuntimeError:  # none fits, as the call itself is about to say
        return describe(packet)
    return describe(getattr(packet, chosen))


@lru_cache(maxsize=4096)
def describe(func: Any, kernel_level: bool = False) -> Function:
    if is_extension(func):
        return _extension(func, kernel_level)
    if inspect.isfunction(func) and _is_foreign(func):  # a library's, which calls handle_torch_function
        return replace(custom(func.__name__), partly_unseen=True)
    name = getattr(func, "__name__", type(func).__name__)
    native = True
    kernel = ""
    writes = {"out"}
    unread = {"out"}
    if (
        getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"
        or getattr(func, "namespace", "") == "c10d"
    ):
        return Function(name, ignored=True)  # collectives are seen further down, where DDP's pass too
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
        if name not in _TENSOR_PROPERTIES:
            return Function(name, ignored=True)
    elif isinstance(func, private.OpOverload):
        name = func.overloadpacket.__name__
        native = func.namespace in ("aten", "prims")
        kernel = str(func) if kernel_level else ""
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                writes |= {str(position), argument.name}
                unread |= {argument.name} if argument.is_out else set()
    elif isinstance(func, private.OpPacket):
        native = str(func).startswith(("aten.", "prims."))
    elif isinstance(func, private.HigherOrderOp) or "distributed" in (
        getattr(func, "__module__", None) or ""
    ):
        native = False
    name = plain(name)
    if name.endswith("_") or name == "setitem":
        writes |= {"first", "2", "3", "4"} if name.startswith("_fused_") else {"first"}  # optimizer state
    if name in _OVERWRITE or name.endswith("_like") or name.startswith("new_") or name == "new":
        unread.add("first")
    if name in _FORM_OF_SECOND:
        unread |= {"1", "other"}
    return Function(
        name,
        kernel,
        native,
        ignored=name in _IGNORED or (kernel_level and name in ("detach", "alias")),
        constructor=name in _CONSTRUCTORS,
        view=name in _VIEWS,
        blank=name in _BLANK,
        random=not native or bool(_RANDOM.search(name)),
        scatters=bool(_SCATTERS.search(name)),
        writes=frozenset(writes),
        unread=frozenset(unread),
        scratch=_SCRATCH.get(name, ()),
        family=environment.family(name),
        tracks=_statistics(func, name),
        functional=isinstance(func, private.OpOverload | private.OpPacket) and "c10d_functional" in str(func),
        communicates=not native and not isinstance(func, private.HigherOrderOp),
        linear=native and name in _LINEAR,
        scales=native and name in _SCALES,
        simple=writes == unread == {"out"} and name not in _IGNORES_INPUT_AT_BETA_0,
    )
