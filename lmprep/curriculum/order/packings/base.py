"""What every packing answers: which tokens of a source make up each row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple, TypedDict

import numpy as np

from lmprep.curriculum.order.plan import Pin, Plan
from lmprep.curriculum.recipe.settings import DataSettings, exact
from lmprep.shards.reader import TokenSequence
from lmprep.shards.stretches import Stretches


class RowSpans(NamedTuple):
    """The stretches of tokens in some rows, in the order of row and column. Fields are int64.

    A span of n tokens fills n - 1 slots: all but its last are inputs, and all but its first are
    targets. A row has one span or more, side by side from column 0, and then padding.
    """

    row: np.ndarray  # indexes the rows that were asked for
    column: np.ndarray  # its first slot
    start: np.ndarray  # its first token, in its source
    length: np.ndarray

    @classmethod
    def one_each(cls, starts: np.ndarray, lengths: np.ndarray | int) -> "RowSpans":
        zeros = np.zeros(len(starts), np.int64)
        return cls(np.arange(len(starts)), zeros, starts, zeros + lengths)

    @classmethod
    def joined(cls, parts: Iterable[tuple[np.ndarray, "RowSpans"]]) -> "RowSpans":
        """Each part comes with the places that its rows have in the whole."""
        stacked = [np.array([places[spans.row], *spans[1:]]) for places, spans in parts]
        fields = np.concatenate([np.zeros((len(cls._fields), 0), np.int64), *stacked], axis=1)
        return cls(*fields[:, fields[0].argsort(kind="stable")])

    def chosen(self, which: np.ndarray) -> "RowSpans":
        return RowSpans(*(field[which] for field in self))

    def target_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Each span's first target in its source, and the place after its last."""
        return self.start + 1, self.start + self.length

    def targets(self) -> np.ndarray:
        """The filled slots of each row."""
        return np.bincount(self.row, self.length - 1).astype(np.int64)


class HeldOutTokens(NamedTuple):
    """A source's held-out tokens: those of `sequence` from `start` on. There may be none."""

    sequence: TokenSequence
    start: int

    @property
    def tokens(self) -> int:
        return self.sequence.tokens - self.start


class SourceCut(NamedTuple):
    """How a packing divides a source's training tokens. `Pin` explains the fields."""

    tail_tokens: int
    windows: int
    available_tokens: int
    edge_tokens: int
    short_tokens: int = 0
    cropped_tokens: int = 0
    rows_hash: str | None = None


class PackingLosses(TypedDict, total=False):
    """The ledger's keys for a packing that pads rows or leaves tokens out."""

    short_tokens: int
    cropped_tokens: int
    padding_tokens: int


class Packing(ABC):
    """The class methods serve planning; an instance serves one plan.

    A source's rows of one epoch are its *windows*, numbered from 0. Document ends come from the
    index, never from an id.
    """

    UNIT: ClassVar[str]  # what a draw takes, in the plural, for messages
    PADS: ClassVar[bool] = False  # whether a training row can fall short
    SEPARATES: ClassVar[bool] = False  # whether attention must stop between the spans of a row
    CONTINUES: ClassVar[bool] = False  # whether a row goes on with its text of the step before

    def __init__(self, plan: Plan, sequence: Callable[[str], TokenSequence]) -> None:
        self.plan, self.sequence = plan, sequence

    @classmethod
    def run_length(cls, data: DataSettings) -> int:
        """The steps that one draw lasts."""
        return 1

    @classmethod
    @abstractmethod
    def cut(cls, train: TokenSequence, val: TokenSequence, data: DataSettings) -> SourceCut: ...

    @classmethod
    @abstractmethod
    def why_empty(cls, pin: Pin, data: DataSettings) -> str:
        """Why a source has no window, and the fix."""

    @abstractmethod
    def spans(self, source: str, windows: np.ndarray, samples: np.ndarray) -> RowSpans:
        """What these windows hold, when they are drawn as these samples."""

    @abstractmethod
    def windows_over(self, source: str, wanted: Stretches) -> np.ndarray:
        """The windows that may hold any of these tokens, each once."""

    @abstractmethod
    def targets(self, source: str, windows: int) -> int:
        """The targets in the first `windows` that are sampled of a source."""

    @abstractmethod
    def held_out_spans(self, held_out: HeldOutTokens, limit: int) -> RowSpans:
        """Every held-out target once, if `limit` rows hold them; else the same sample each time."""

    @abstractmethod
    def held_out_targets(self, held_out: HeldOutTokens) -> int:
        """The targets of `held_out_spans` without a limit."""

    def losses(self, pin: Pin, padding_tokens: int) -> PackingLosses:
        return {}


def before_tail(tokens: int, data: DataSettings) -> int:
    """The tokens that `data.val_tail` leaves for training."""
    return int(tokens * (1 - exact(data.val_tail)))


def spread(total: int, limit: int) -> np.ndarray:
    """Up to `limit` numbers below `total`, evenly apart."""
    count = min(total, limit)
    return np.array([n * total // count for n in range(count)], np.int64)
