"""The table of kernels whose sound versions round on the way, with a function for the error of each.

Such a function takes the kernel's arguments in float64 through the stock kernel's steps, and rounds where
that rounds. It returns the error of each result, or nothing for a call that rounds only once.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np
import torch

from pytest_msprobe.frameworks.torch import host, private
from pytest_msprobe.frameworks.torch.replay.correctly_rounded import KernelStep, widen_arguments
from pytest_msprobe.frameworks.torch.replay.plain import attention, norms, positions, sums
from pytest_msprobe.frameworks.torch.replay.plain.call import Errors, KernelCall

# Each pattern must match the whole name of an ATen kernel. The first match counts.
FORMS: list[tuple[str, Callable[[KernelCall], Errors]]] = [
    ("native_layer_norm_backward", norms.layer_norm_backward),
    ("native_batch_norm|_native_batch_norm_legit|_batch_norm_with_update", norms.batch_norm),
    ("native_batch_norm_backward", norms.batch_norm_backward),
    ("linalg_vector_norm", norms.vector_norm),
    ("sum|mean", sums.sum_of_all),
    ("_log_softmax", norms.log_softmax),
    ("nll_loss(2d)?_forward", sums.mean_loss),
    ("prod", sums.running_product_error),
    ("_ctc_loss", sums.ctc_loss),
    ("div_?", positions.rounded_quotient),
    ("arange|linspace", positions.evenly_spaced),
    ("_adaptive_avg_pool3d", sums.average_pool),
    ("embedding_dense_backward", sums.embedding_backward),
    ("(index_add|scatter_add|(_unsafe_)?index_put|_index_put_impl)_?", sums.indexed_add),
    ("convolution", sums.transposed_conv_error),
    ("convolution_backward", sums.convolution_backward),
    (r"_?upsample_\w+", positions.resampling_error),
    (r"\w*(pool\dd|pad\dd|unfold|embedding_bag)\w*_backward|col2im", sums.scattered_gradient),
    ("_scaled_dot_product_flash_attention_for_cpu", attention.attention_weights_error),
    ("_scaled_dot_product_flash_attention_for_cpu_backward", attention.attention_backward),
]


def known_rounding_errors(step: KernelStep, random: np.random.Generator) -> Errors:
    """Return the errors that a sound version of this kernel makes, or nothing if it is not in the table."""
    form = next((form for pattern, form in FORMS if re.fullmatch(pattern, step.name)), None)
    floats = [tensor for tensor in step.own.values() if tensor.is_floating_point()]
    if form is None or step.kernel.namespace != "aten" or step.exact is None:
        return {}
    if not floats or not floats[0].numel():
        return {}
    given = {}
    wide = widen_arguments(step.named)
    for position, argument in enumerate(private.schema_of(step.kernel).arguments):
        value = wide.get(str(position), wide.get(argument.name, argument.default_value))
        given[argument.name] = host.read_as_array(value) if isinstance(value, torch.Tensor) else value
    return form(KernelCall(step, given, step.exact, np.dtype(host.numpy_type(floats[0])), random))
