"""Cheap references for a large call, a piece at a time, with no float64 copy of a whole tensor.

The arithmetic is NumPy's, or torch's in float64, so that no kernel under test vouches for itself. A piece
that disagrees only sends the call to the full check, so a call that is misread here costs time and no more.
"""

from __future__ import annotations

from collections.abc import Iterator

from pytest_msprobe.frameworks.torch.replay.screen import (
    axes,
    blocks,
    convolutions,
    embeddings,
    frozen_norms,
    lists,
    products,
    views,
)
from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands
from pytest_msprobe.judge.call.replay import Piece


def pieces(call: Operands, *, rough: bool) -> Iterator[Piece]:
    """Yields nothing if it has no cheap check."""
    if views.only_aliases(call):
        yield from views.pieces(call)
    elif (product := products.parse(call)) is not None:
        yield from products.pieces(call.after_autocast(), product, fold=rough)
    elif (convolution := convolutions.parse(call)) is not None:
        yield from convolutions.pieces(call.after_autocast(), convolution, fold=rough)
    elif (lookup := embeddings.parse(call)) is not None:
        yield from embeddings.pieces(call, lookup)
    elif rough and frozen_norms.covers(call):
        yield from frozen_norms.pieces(call)
    elif lists.covers(call):
        yield from lists.pieces(call)
    elif (split := axes.find(call)) is not None:
        yield from blocks.pieces(call, split)
