"""Generators, precision switches and the facts about a machine that can explain a difference."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_VARIABLES = (
    "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE", "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS", "NVIDIA_TF32_OVERRIDE", "CUBLAS_WORKSPACE_CONFIG",
)  # fmt: skip
_ATTENTION = {
    "FLASH_ATTENTION": "flash",
    "EFFICIENT_ATTENTION": "mem_efficient",
    "CUDNN_ATTENTION": "cudnn",
    "MATH": "math",
}
_PRODUCTS = {
    "matmul": re.compile(r"mm_?$|matmul|linear|einsum|tensordot|attention|transformer_encoder|^(add)?mv$"),
    "conv": re.compile(r"conv"),
    "rnn": re.compile(r"lstm|gru|rnn"),
}


def _accelerators() -> Iterator[tuple[str, Any]]:
    """Only those in use: asking any other for its state would start it."""
    for name in ("cuda", "xpu", "npu"):
        module = getattr(torch, name, None)
        if getattr(module, "is_initialized", bool)():
            yield name, module


def generator_state(device: torch.device) -> torch.Tensor:
    module = getattr(torch, device.type, None)
    if device.type == "cpu" or module is None or not hasattr(module, "get_rng_state"):
        return torch.get_rng_state()
    state: torch.Tensor = module.get_rng_state(device)
    return state


def set_generator_state(state: torch.Tensor, device: torch.device) -> None:
    module = getattr(torch, device.type, None)
    if device.type == "cpu" or module is None or not hasattr(module, "set_rng_state"):
        torch.set_rng_state(state)
    else:
        module.set_rng_state(state, device)


@contextmanager
def preserved_generators() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for _, module in _accelerators():
            if hasattr(module, "get_rng_state_all"):
                stack.callback(module.set_rng_state_all, module.get_rng_state_all())
        yield


@contextmanager
def seeded() -> Iterator[Callable[[int], Any]]:
    with preserved_generators():
        yield torch.manual_seed


@contextmanager
def deterministic() -> Iterator[None]:
    with ExitStack() as stack:
        was = torch.are_deterministic_algorithms_enabled()
        warned = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, was, warn_only=warned)
        torch.use_deterministic_algorithms(True)
        for name, value in (("deterministic", True), ("benchmark", False)):
            stack.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
            setattr(torch.backends.cudnn, name, value)
        if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:  # cuBLAS refuses to be deterministic without it
            stack.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        yield


def family(op: str) -> str | None:
    """Which precision switch, if any, governs the op."""
    return next((name for name, pattern in _PRODUCTS.items() if pattern.search(op)), None)


def declared_precision(kind: str, device: str) -> str | None:
    """The coarser type in which the user allows float32 products to be computed."""
    backends: Any = torch.backends
    if device == "cuda":
        switch = backends.cuda.matmul if kind == "matmul" else getattr(backends.cudnn, kind, backends.cudnn)
        setting = getattr(switch, "fp32_precision", None) or ("tf32" if switch.allow_tf32 else "ieee")
    elif hasattr(backends.mkldnn, kind):
        setting = getattr(backends.mkldnn, kind).fp32_precision
    else:  # before torch 2.9
        setting = {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision(), "")
        setting = setting if kind == "matmul" else ""
    return {"tf32": "tf32", "bf16": "bfloat16"}.get(setting)


def switches(op: str) -> tuple[str, ...]:
    """The choices of kernel that the test has made, as context managers in source code."""
    backends: Any = torch.backends
    found = [
        f"torch.backends.{name}.flags(enabled=False)"
        for name in ("mkldnn", "cudnn")
        if not getattr(backends, name).enabled
    ]
    if op == "scaled_dot_product_attention":
        allowed = [
            name for name, switch in _ATTENTION.items() if getattr(backends.cuda, f"{switch}_sdp_enabled")()
        ]
        if len(allowed) < len(_ATTENTION):
            listed = ", ".join(f"torch.nn.attention.SDPBackend.{name}" for name in allowed)
            found.append(f"torch.nn.attention.sdpa_kernel([{listed}])")
    return tuple(found)


def describe() -> dict[str, str]:
    """An allow-list: a golden is committed, and must not carry the whole environment."""
    facts = {
        "torch": str(torch.__version__),
        "cpu capability": torch.backends.cpu.get_cpu_capability(),
        "threads": str(torch.get_num_threads()),
        "mkldnn": str(torch.backends.mkldnn.enabled),
        "deterministic": str(torch.are_deterministic_algorithms_enabled()),
        "default dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "cpu matmul precision": declared_precision("matmul", "cpu") or "float32",
    }
    for name, module in _accelerators():
        with suppress(AttributeError, RuntimeError):
            facts[f"{name} device"] = module.get_device_name()
        if name == "cuda":
            facts |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
            facts |= {
                f"cuda {kind} precision": declared_precision(kind, name) or "float32" for kind in _PRODUCTS
            }
    return facts | {name: os.environ[name] for name in _VARIABLES if name in os.environ}
