"""Where `trident` ends its patches: an integer rule, so it runs on the CPU without gradients."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lmprep.models.trident.settings import SYMBOLS, TridentSettings

END_OF_DOCUMENT = SYMBOLS - 1
UNITS_PER_BIT = 16  # surprise is a whole number of these


@dataclass(frozen=True)
class Patches:
    """The closed patches of each row, padded to one count with patches of length 0."""

    ends: Tensor  # [rows, patches]: the position of each patch's last symbol
    lengths: Tensor
    surprises: Tensor
    closed: Tensor  # [rows, positions]: the patches closed up to and including this position
    offsets: Tensor  # [rows, positions]: the next symbol's place in its patch
    still_open: Tensor  # [rows, 2]: the surprise and the length of the open patch
    capped: int  # closings that `max_patches` held back


@dataclass
class _Row:
    surprise: int  # of the open patch, like `length`
    length: int
    patches: list[tuple[int, int, int]] = field(default_factory=list)  # end, length, surprise
    capped: int = 0

    def read(
        self, symbols: list[int], surprises: list[int], window: range, settings: TridentSettings
    ) -> None:
        longest, enough = settings.max_patch_bytes, math.ceil(UNITS_PER_BIT * settings.patch_bits)
        surprise, length, room = self.surprise, self.length, settings.max_patches
        for at in range(window.start, min(window.stop, len(symbols))):
            surprise += surprises[at]
            length += 1
            if length < longest:
                if surprise < enough and symbols[at] != END_OF_DOCUMENT:
                    continue
                # Room is kept for the closings that length alone may force later in the window.
                if 1 + (window.stop - 1 - at) // longest > room:
                    self.capped += 1
                    continue
            self.patches.append((at, length, surprise))
            surprise, length, room = 0, 0, room - 1
        self.surprise, self.length = surprise, length


def find_patches(
    symbols: Tensor,
    surprises: Tensor,
    valid: Tensor,
    still_open: Tensor,
    window: int,
    settings: TridentSettings,
) -> Patches:
    """Read the first `valid[row]` symbols of each row; `max_patches` holds for each `window`."""
    positions, device = symbols.shape[1], symbols.device
    rows = [_Row(*carried) for carried in still_open.tolist()]
    for row, row_symbols, row_surprises, count in zip(
        rows, symbols.tolist(), surprises.tolist(), valid.tolist(), strict=True
    ):
        del row_symbols[count:]
        for start in range(0, count, window):
            span = range(start, min(start + window, positions))
            row.read(row_symbols, row_surprises, span, settings)
    most = max(1, *(len(row.patches) for row in rows))
    padded = [row.patches + [(positions, 0, 0)] * (most - len(row.patches)) for row in rows]
    ends, lengths, totals = torch.tensor(padded, device=device).unbind(-1)
    places = torch.arange(positions, device=device).repeat(len(rows), 1)
    closed = torch.searchsorted(ends.contiguous(), places, right=True)
    last_end = torch.cat((-1 - still_open[:, 1:], ends), dim=1).gather(1, closed)
    return Patches(
        ends=ends.clamp(max=positions - 1),
        lengths=lengths,
        surprises=totals,
        closed=closed,
        offsets=(places - last_end).clamp(max=settings.max_patch_bytes - 1),  # padding runs on
        still_open=torch.tensor([(row.surprise, row.length) for row in rows], device=device),
        capped=sum(row.capped for row in rows),
    )
