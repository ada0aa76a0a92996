"""Fused attention. Every layout is cut into sequences of shape (heads, length, width)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from pytest_msprobe.frameworks.torch.references.masks import Masking, of_sequence
from pytest_msprobe.frameworks.torch.references.shared import at_least_single, gradients

_UNLIMITED = 2**31 - 1
_COPIES = 8  # of each row's maximum and sum, along a last axis


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, None, None, None, None]:
    """The output, and softmax's maximum and sum. The rest are a reserved tensor and dropout's state."""
    _refuse_extras(keep_prob < 1 or dropout_mask is not None, padding_mask)
    layout = _Layout(input_layout, head_num, actual_seq_qlen, actual_seq_kvlen, softmax_layout)
    if "N" in input_layout and query.shape[input_layout.index("N")] != head_num:
        raise NotImplementedError("head_num is not the number of the query's heads")
    masking = Masking(atten_mask, sparse_mode, pre_tockens, next_tockens, prefix)
    outputs = []
    peaks = []
    totals = []
    for scores, values in _scores(query, key, value, pse, sink, scale, layout, masking):
        peak = scores.detach().amax(-1, keepdim=True)
        outputs.append(_mix(scores.softmax(-1), values))
        peaks.append(peak)
        totals.append((scores.detach() - peak).exp().sum(-1, keepdim=True))
    return layout.join(outputs), layout.join_rows(peaks), layout.join_rows(totals), None, None, None, None


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, None, Tensor | None]:
    """The gradients of query, key, value, pse (unspecified) and sink.

    The forward results are taken as given, not redone: ring attention passes those of the whole sequence
    along with one block of the keys.
    """
    _refuse_extras(keep_prob < 1, padding_mask)
    if softmax_max is None or softmax_sum is None or attention_in is None:
        raise NotImplementedError("softmax_max, softmax_sum and attention_in are all needed")
    layout = _Layout(input_layout, head_num, actual_seq_qlen, actual_seq_kvlen, softmax_layout)
    masking = Masking(atten_mask, sparse_mode, pre_tockens, next_tockens, prefix)

    def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        outputs = []
        for (scores, values), peak, total, output in zip(
            _scores(q, k, v, pse, sinks, scale_value, layout, masking),
            layout.split_rows(softmax_max),
            layout.split_rows(softmax_sum),
            layout.split(attention_in, layout.heads, layout.query_ends),
            strict=True,
        ):
            # Copies, since autograd cannot save a tensor that was made in inference mode.
            total = total.clone()
            output = output.clone()
            weights = (scores - peak).exp() / total
            # With `total` held still, the second term stands for the slope that it would have.
            outputs.append(_mix(weights, values) - weights.sum(-1, keepdim=True) * output)
        return layout.join(outputs)

    dq, dk, dv, *dsink = gradients(forward, dy, query, key, value, *([] if sink is None else [sink]))
    return dq, dk, dv, None, dsink[0] if dsink else None


def _refuse_extras(dropout: bool, padding_mask: Tensor | None) -> None:
    if dropout:
        raise NotImplementedError("dropout draws on the device's own random numbers")
    if padding_mask is not None:
        raise NotImplementedError("torch_npu documents padding_mask as unsupported")


@dataclass(frozen=True)
class _Layout:
    name: str
    heads: int
    query_ends: Sequence[int] | None
    key_ends: Sequence[int] | None
    softmax_layout: str

    def __post_init__(self) -> None:
        if self.name not in ("BSH", "SBH", "BSND", "BNSD", "TND"):
            raise NotImplementedError(f"input_layout={self.name!r} is not modelled")
        if (self.name == "TND") != bool(self.query_ends and self.key_ends):
            raise NotImplementedError("actual_seq_qlen and actual_seq_kvlen go with TND, and only with TND")

    def split(self, tensor: Tensor, heads: int, ends: Sequence[int] | None) -> Sequence[Tensor]:
        if self.name == "TND":
            return tensor.transpose(0, 1).split_with_sizes(_lengths(ends, len(tensor)), 1)
        if self.name == "SBH":
            tensor = tensor.transpose(0, 1)
        if self.name.endswith("H"):
            tensor = tensor.unflatten(-1, (heads, -1))
        return (tensor if self.name == "BNSD" else tensor.transpose(1, 2)).unbind()

    def join(self, sequences: list[Tensor]) -> Tensor:
        if self.name == "BNSD":
            return torch.stack(sequences)
        sequences = [sequence.transpose(0, 1) for sequence in sequences]
        if self.name == "TND":
            return torch.cat(sequences)
        joined = torch.stack(sequences, self.name.index("B"))
        return joined.flatten(2) if self.name.endswith("H") else joined

    def join_rows(self, sequences: list[Tensor]) -> Tensor:
        """Lay out one number for each row of scores."""
        if self.name != "TND":
            joined = torch.stack(sequences)
        elif self.softmax_layout == "TND":
            joined = self.join(sequences)
        else:  # the shape says (tokens, heads), yet each sequence lies in it head by head
            joined = torch.cat([sequence.reshape(-1, self.heads, 1) for sequence in sequences])
        return joined.repeat_interleave(_COPIES, -1)

    def split_rows(self, tensor: Tensor) -> Sequence[Tensor]:
        tensor = tensor[..., :1]
        if self.name != "TND":
            return tensor.unbind()
        if self.softmax_layout == "TND":
            return self.split(tensor, self.heads, self.query_ends)
        parts = tensor.reshape(-1, self.heads)
        return [p.reshape(self.heads, len(p), 1) for p in parts.split(_lengths(self.query_ends, len(parts)))]


def _lengths(ends: Sequence[int] | None, tokens: int) -> list[int]:
    # Zeros at the end stand for sequences that are left out.
    lengths = [max(end - start, 0) for start, end in pairwise([0, *(ends or ())])]
    if sum(lengths) != tokens:
        raise NotImplementedError("the result is unspecified for tokens outside every sequence")
    return lengths


def _scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pse: Tensor | None,
    sink: Tensor | None,
    scale: float,
    layout: _Layout,
    masking: Masking,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sequence's masked scores, with any sink as a last column, and its values for every head."""
    key_heads = layout.heads * key.shape[-1] // query.shape[-1]  # counts only where heads share an axis
    sequences = zip(
        layout.split(query, layout.heads, layout.query_ends),
        layout.split(key, key_heads, layout.key_ends),
        layout.split(value, key_heads, layout.key_ends),
        strict=True,
    )
    for index, (q, k, v) in enumerate(sequences):
        k, v = (part.repeat_interleave(len(q) // len(part), 0) for part in (k, v))
        scores = at_least_single((q * scale) @ k.mT)  # scaled first, or float16 could overflow
        if pse is not None:
            if layout.name == "TND" or pse.dim() != 4 or pse.shape[2] not in (1, q.shape[1]):
                raise NotImplementedError("a compressed or variable-length pse is not modelled")
            scores = scores + of_sequence(pse, index) * scale
        scores = scores.masked_fill(masking.hidden(index, q.shape[1], k.shape[1]), -torch.inf)
        if sink is not None:
            scores = torch.cat((scores, sink.view(-1, 1, 1).expand(-1, q.shape[1], 1)), -1)
        # An empty sequence gets a column too, since a maximum needs one.
        yield scores if scores.shape[-1] else scores.sum(-1, keepdim=True), v


def _mix(weights: Tensor, values: Tensor) -> Tensor:
    return weights[..., : values.shape[1]].to(values.dtype) @ values
