"""Which keys a query may not see, under each of fused attention's sparse modes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_TILE = 2048


@dataclass(frozen=True)
class Masking:
    """True hides a key.

    The kernel skips whole blocks by the mode and reads the mask in the rest. Where the two disagree the
    result depends on the size of a block, so we refuse.
    """

    mask: Tensor | None
    mode: int
    before: int
    after: int
    prefix: Sequence[int] | None

    def __post_init__(self) -> None:
        if self.mask is None:  # the mode is then ignored
            return
        if self.mode not in range(7):
            raise NotImplementedError(f"sparse_mode={self.mode} is not modelled")
        if self.mode in (5, 6) and not self.prefix:
            raise NotImplementedError(f"sparse_mode={self.mode} is unspecified without a prefix")
        if self.mode in (2, 3, 4, 6):
            tile = torch.ones(_TILE, _TILE, dtype=torch.bool).triu(1)
            if self.mode == 6:
                tile = torch.cat((tile, (torch.arange(_TILE) >= _TILE // 2).expand(_TILE // 2, -1)))
            if not torch.equal(self.mask.bool().squeeze(), tile):
                raise NotImplementedError(
                    f"sparse_mode={self.mode} is unspecified without its {len(tile)}x{_TILE} atten_mask"
                )

    def hidden(self, sequence: int, queries: int, keys: int) -> Tensor:
        """For one sequence of the batch; it broadcasts to (heads, queries, keys)."""
        hidden = self._by_mode(sequence, queries, keys)
        if self.mask is not None and self.mode in (0, 1, 5):
            given = of_sequence(self.mask, sequence)[..., :queries, :keys].bool()
            if (hidden != given if self.mode == 5 else hidden & ~given).any():
                span = "prefix" if self.mode == 5 else "pre_tockens and next_tockens"
                raise NotImplementedError(f"atten_mask disagrees with {span}")
            hidden = hidden | given
        if hidden.all(-1).any():
            raise NotImplementedError("the result is unspecified for a query that sees no key")
        return hidden

    def _by_mode(self, sequence: int, queries: int, keys: int) -> Tensor:
        if self.mask is None or self.mode == 1:
            return torch.zeros(queries, keys, dtype=torch.bool)
        # Modes 0 and 2 start the diagonal at the top left; the others end it at the bottom right.
        diagonal = torch.arange(queries)[:, None] + (0 if self.mode in (0, 2) else keys - queries)
        ahead = torch.arange(keys) - diagonal
        if self.mode in (0, 4):
            return (ahead > self.after) | (ahead < -self.before)
        prefix = self.prefix[sequence] if self.prefix and self.mode in (5, 6) else 0
        return (ahead > 0) & (torch.arange(keys) >= prefix)


def of_sequence(tensor: Tensor, sequence: int) -> Tensor:
    """One sequence's share of a mask or a bias, which the whole batch may have in common."""
    return tensor[sequence if len(tensor) > 1 else 0] if tensor.dim() == 4 else tensor
