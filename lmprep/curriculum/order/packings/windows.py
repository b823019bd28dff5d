"""`windows` and `streams`: a source is cut every `seq_len` tokens, across document ends."""

import numpy as np

from lmprep.curriculum.order.packings.base import (
    HeldOutTokens,
    Packing,
    RowSpans,
    SourceCut,
    before_tail,
    spread,
)
from lmprep.curriculum.order.plan import Pin
from lmprep.curriculum.recipe.settings import DataSettings
from lmprep.shards.reader import TokenSequence
from lmprep.shards.stretches import Stretches, ranges_joined


class WindowPacking(Packing):
    UNIT = "windows"

    @classmethod
    def cut(cls, train: TokenSequence, val: TokenSequence, data: DataSettings) -> SourceCut:
        kept = train.tokens if val.tokens > data.seq_len else before_tail(train.tokens, data)
        windows = max(kept - 1, 0) // data.seq_len
        windows -= windows % cls.run_length(data)
        available = windows * data.seq_len
        return SourceCut(train.tokens - kept, windows, available, edge_tokens=kept - available)

    @classmethod
    def why_empty(cls, pin: Pin, data: DataSettings) -> str:
        return _too_short(pin, "window", data.seq_len, "data.seq_len")

    def spans(self, source: str, windows: np.ndarray, samples: np.ndarray) -> RowSpans:
        return RowSpans.one_each(windows * self.plan.seq_len, self.plan.seq_len + 1)

    def windows_over(self, source: str, wanted: Stretches) -> np.ndarray:
        firsts = np.maximum(wanted.starts - 1, 0) // self.plan.seq_len
        stops = np.minimum(-(-wanted.stops // self.plan.seq_len), self.plan.pin(source).windows)
        return np.unique(ranges_joined(firsts, stops)[1])

    def targets(self, source: str, windows: int) -> int:
        return windows * self.plan.seq_len

    def held_out_spans(self, held_out: HeldOutTokens, limit: int) -> RowSpans:
        """The end that fills no window is a padded row, and is left out of a sample."""
        seq_len = self.plan.seq_len
        whole, rest = divmod(self.held_out_targets(held_out), seq_len)
        offsets = self._choose(whole + (rest > 0 and limit > whole), limit) * seq_len
        lengths = np.minimum(held_out.tokens - offsets, seq_len + 1)
        return RowSpans.one_each(held_out.start + offsets, lengths)

    def held_out_targets(self, held_out: HeldOutTokens) -> int:
        return max(held_out.tokens - 1, 0)

    def _choose(self, windows: int, limit: int) -> np.ndarray:
        return spread(windows, limit)


class StreamPacking(WindowPacking):
    """A row follows `data.stream_windows` consecutive windows, one each step."""

    UNIT = "runs"
    CONTINUES = True

    @classmethod
    def run_length(cls, data: DataSettings) -> int:
        return data.stream_windows

    @classmethod
    def why_empty(cls, pin: Pin, data: DataSettings) -> str:
        targets = data.seq_len * data.stream_windows
        return _too_short(pin, "run of windows", targets, "data.seq_len or data.stream_windows")

    def _choose(self, windows: int, limit: int) -> np.ndarray:
        return np.arange(min(windows, limit))


def _too_short(pin: Pin, unit: str, targets: int, keys: str) -> str:
    return (
        f"has {pin.tokens - pin.tail_tokens:,} training tokens, and one {unit} needs "
        f"{targets + 1:,}; lower {keys}{' or data.val_tail' if pin.tail_tokens else ''}"
    )
