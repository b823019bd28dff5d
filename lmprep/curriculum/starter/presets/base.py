"""What a ready recipe tells `lmprep init`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lmprep.curriculum.recipe.settings import PackingName

Tables = dict[str, Any]  # recipe keys, nested as in the file


@dataclass(frozen=True)
class Sizing:
    """A run that one epoch of the shards can feed."""

    windows: dict[str, int]  # of each source that has any; documents, under that packing
    seq_len: int
    batch_size: int
    steps: int


@dataclass(frozen=True)
class Preset:
    """`seq_len`, `batch_size` and `steps` are upper limits, which `init` lowers to fit the data."""

    summary: str
    model: Tables
    packing: PackingName
    seq_len: int
    batch_size: int
    steps: int
    tables: Callable[[Sizing], Tables]  # every other key; it may lower `train.steps` further


def warmup(wanted: int, steps: int) -> int:
    """A short run would otherwise never leave the warm-up of a long one."""
    return min(wanted, steps // 10)
