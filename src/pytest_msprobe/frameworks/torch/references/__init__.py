"""CPU references for torch_npu's fused ops and for quantized products, in plain torch.

A reference has its op's signature and is called with float64 tensors, or with the op's own dtypes to learn
how much rounding is normal. It returns None for an output that the op leaves unspecified, and raises
NotImplementedError, worded for the user, for arguments that it cannot model.

Repros import this package, so it imports nothing but torch.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from pytest_msprobe.frameworks.torch.references import (
    activations,
    attention,
    layers,
    optimizers,
    quantized,
    ranking,
)

_REFERENCES: tuple[Callable[..., Any], ...] = (
    activations.npu_fast_gelu,
    activations.npu_fast_gelu_backward,
    activations.npu_mish,
    activations.npu_mish_backward,
    activations.npu_scaled_masked_softmax,
    activations.npu_scaled_masked_softmax_backward,
    activations.npu_swiglu,
    activations.npu_swiglu_backward,
    attention.npu_fusion_attention,
    attention.npu_fusion_attention_grad,
    layers.matmul_backward,  # in the aten namespace, where it has no CPU kernel
    layers.npu_confusion_transpose,
    layers.npu_confusion_transpose_backward,
    layers.npu_group_norm_silu,
    layers.npu_layer_norm_eval,
    layers.npu_linear,
    layers.npu_linear_backward,
    layers.npu_rms_norm,
    layers.npu_rms_norm_backward,
    layers.npu_rotary_mul,
    layers.npu_rotary_mul_backward,
    optimizers.npu_apply_adam,
    optimizers.npu_apply_adam_w,
    ranking.npu_moe_gating_top_k_softmax,
    ranking.npu_sort_v2,
)

FUSED: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {reference.__name__: reference for reference in _REFERENCES} | {"fast_gelu": activations.npu_fast_gelu}
)

_QUANTIZED = (quantized._int_mm, quantized._scaled_mm, quantized._weight_int8pack_mm)
BUILT_IN: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {**FUSED, **{reference.__name__: reference for reference in _QUANTIZED}}
)

# These read `out` and then write it. Their schemas admit to neither: they say just `Tensor[] out`.
UPDATES_OUT: frozenset[str] = frozenset({"npu_apply_adam", "npu_apply_adam_w"})
