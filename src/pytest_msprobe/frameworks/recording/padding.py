"""Find the elements of a call's outputs that lie at positions which its attention mask marks as padding.

To take a real position for padding would let a wrong result pass, so whatever is in doubt counts.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from pytest_msprobe.trace.records import Array

Shape = tuple[int, ...]

# Arguments that describe the positions of the main input, and are no sequence of their own.
_COMPANION = re.compile(r"mask|position|token_type|segment|label")
# Outputs whose layout is a convention: [batch, position, ...] or [batch, head, position, ...].
_BY_TOKEN = re.compile(r"(^|[._])(logits|last_hidden_state|hidden_states(\.\d+)?)$")
_BY_HEAD = re.compile(r"attentions\.\d+$")
_CACHED = re.compile(r"\.(keys|values|(key|value)_cache\.\d+|(past_key_values|cache)\.\d+\.[01])$")
# Outputs that are state or a pooled summary, and whose shape does not tell where the positions are.
_OTHER_STATE = re.compile(r"cache|past|state|pool|mems")
# The outputs of an encoder-decoder model that have the positions of its source, and of its target.
_OF_ENCODER = re.compile(r"\.encoder_|cross_attention_cache")
_OF_DECODER = re.compile(
    r"\.decoder_|self_attention_cache|\.cross_attentions|^out\.(logits|last_hidden_state)$"
)


@dataclass(frozen=True)
class _PaddedSequence:
    """A batch of sequences, some of which are padded. Its methods return masks that are false at padding."""

    real: Array  # [batch, position], false at padding
    whole: bool  # the input has every position; in a step with a cache it has only the newest

    def mask_along(self, shape: Shape, *axes: int) -> Array | None:
        """Return a mask that is false where all the axes are at padding. None if their lengths differ."""
        batch, length = self.real.shape
        if shape[0] != batch or not axes or any(shape[axis] != length for axis in axes):
            return None
        keep = np.zeros((), bool)
        for axis in axes:
            keep = keep | self.real.reshape(
                batch, *(length if n == axis else 1 for n in range(1, len(shape)))
            )
        return keep

    def mask_by_name(self, slot: str, shape: Shape) -> Array | None:
        """Return the mask for an output whose name tells its layout, such as ``logits``."""
        if len(shape) == 4 and (_CACHED.search(slot) or (self.whole and _BY_HEAD.search(slot))):
            return self.mask_along(shape, 2)
        by_token = len(shape) == 3 and _BY_TOKEN.search(slot)
        if self.whole and (by_token or (len(shape) == 2 and slot.endswith(("start_logits", "end_logits")))):
            return self.mask_along(shape, 1)
        return None

    def mask_by_shape(self, shape: Shape, *, inner: bool) -> Array | None:
        """Return the mask for an output whose shape alone tells where its positions are.

        ``inner`` marks what a submodule returns. That only helps to place the blame, so a guess will do.
        """
        batch, length = self.real.shape
        if inner and len(shape) == 2 and shape[0] == batch * length:
            return self.real.reshape(-1, 1)
        if len(shape) not in (3, 4) or (batch == length and not inner):
            return None
        axes = [axis for axis in range(1, len(shape)) if shape[axis] == length]
        if not axes or axes[0] == len(shape) - 1:  # the last axis alone may be features
            return None
        if inner:
            return self.mask_along(shape, 2 if len(shape) == 4 and 2 in axes else 1)
        return self.mask_along(shape, *axes)


@dataclass(frozen=True)
class Padding:
    """The padding of one call of a model."""

    source: _PaddedSequence | None  # from ``attention_mask``
    target: _PaddedSequence | None  # from ``decoder_attention_mask``
    alone: bool  # the call has a single sequence, so that what has its length has its positions
    widths: Collection[int]  # the dimensions of the model's parameters
    _masks: dict[tuple[str, Shape, bool], Array | None] = field(default_factory=dict)

    def counted(self, slot: str, shape: Shape, *, inner: bool) -> Array | None:
        """Return a mask that broadcasts to a float output and is false at padding. None if all counts."""
        if (slot, shape, inner) not in self._masks:
            self._masks[slot, shape, inner] = self._mask_of_real_positions(slot, shape, inner=inner)
        return self._masks[slot, shape, inner]

    def _mask_of_real_positions(self, slot: str, shape: Shape, *, inner: bool) -> Array | None:
        """Return which positions of the output in this slot are real, or None if that cannot be told."""
        if not self.alone:
            if _OF_ENCODER.search(slot):
                return self.source.mask_by_name(slot, shape) if self.source else None
            return self.target.mask_by_name(slot, shape) if self.target and _OF_DECODER.search(slot) else None
        assert self.source is not None
        if (keep := self.source.mask_by_name(slot, shape)) is not None:
            return keep
        if not self.source.whole or _OTHER_STATE.search(slot):
            return None
        if shape == self.source.real.shape:
            return None if self._may_be_pooled() else self.source.real
        return self.source.mask_by_shape(shape, inner=inner)

    def _may_be_pooled(self) -> bool:
        """Whether a [batch, length] output may be [batch, features], or several such side by side."""
        assert self.source is not None
        batch, length = self.source.real.shape
        widths = [width for width in self.widths if width > 2 or width == length]
        return batch == length or not widths or any(length % width == 0 for width in widths)


def find_padding(
    shapes: Mapping[str, Shape],
    read: Callable[[str], Array | None],
    describe: Callable[[], tuple[bool, Collection[int]]],
) -> Padding | None:
    """Find the padding of a call from the shapes of its tensor arguments, by name.

    ``read`` gives an argument's elements. ``describe`` tells whether the model has both an encoder and a
    decoder, and the dimensions of its parameters.
    """
    inputs = {name: shape for name, shape in shapes.items() if len(shape) > 1 and not _COMPANION.search(name)}
    of_decoder = [shape for name, shape in inputs.items() if name.startswith("decoder_")]
    others = [shape for name, shape in inputs.items() if not name.startswith("decoder_")]
    source = None
    if len(shapes.get("attention_mask", ())) == 2:
        source = _padded_sequence(read("attention_mask"), others)
    target = None
    if len(shapes.get("decoder_attention_mask", ())) == 2:
        target = _padded_sequence(read("decoder_attention_mask"), of_decoder or [shapes.get("labels", ())])
    if source is None and target is None:
        return None
    is_encoder_decoder, widths = describe()
    alone = (
        source is not None
        and len(others) == 1
        and not of_decoder
        and target is None
        and not is_encoder_decoder
    )
    return Padding(source, target, alone, {*widths, *(size for shape in others for size in shape[2:])})


def _padded_sequence(mask: Array | None, inputs: list[Shape]) -> _PaddedSequence | None:
    """Read an attention mask, given the shapes of the inputs that it may belong to.

    The result is None unless each row of the mask is one run of ones, with zeros around it in some rows.
    """
    if mask is None or not mask.size:
        return None
    real = mask == 1
    if real.all() or not (real | (mask == 0)).all():
        return None
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(axis=1)
    if (runs != 1).any():  # a row without ones suggests that ones mark the padding
        return None
    if real.shape[0] == real.shape[1] and real.diagonal().all():  # it may be [query, key]
        causal = np.tri(len(real), dtype=bool)
        if real.shape not in inputs or (real == causal).all() or (real == causal.T).all():
            return None
    return _PaddedSequence(real, any(shape[:2] == real.shape for shape in inputs))
