"""References for torch's products of quantized matrices, which have no float64 kernels."""

import torch
from torch import Tensor


def _int_mm(input: Tensor, mat2: Tensor) -> Tensor:
    return (input.double() @ mat2.double()).to(torch.int32)


def _weight_int8pack_mm(input: Tensor, mat2: Tensor, scales: Tensor) -> Tensor:
    return (input.double() @ mat2.double().T * scales.double()).to(input.dtype)


def _scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    rows = len(input)
    columns = mat2.shape[1]
    if scale_a.numel() not in (1, rows) or scale_b.numel() not in (1, columns) or scale_result is not None:
        raise NotImplementedError("The reference for _scaled_mm knows only scales by tensor, row and column.")
    product = input.double() @ mat2.double() * scale_a.double().reshape(-1, 1) * scale_b.double().reshape(-1)
    return (product if bias is None else product + bias.double()).to(out_dtype or input.dtype)


# Each is named after its op.
REFERENCES = (_int_mm, _scaled_mm, _weight_int8pack_mm)
