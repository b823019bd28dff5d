"""What a ready recipe tells `lmprep init`."""

from collections.abc import Callable
from dataclasses import dataclass

from lmprep.curriculum.recipe.settings import PackingName
from lmprep.curriculum.recipe.tables import Table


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
    model: Table
    packing: PackingName
    seq_len: int
    batch_size: int
    steps: int
    tables: Callable[[Sizing], Table]  # every other key; it may lower `train.steps` further


def warmup(wanted: int, steps: int) -> int:
    """A short run would otherwise never leave the warm-up of a long one."""
    return min(wanted, steps // 10)
