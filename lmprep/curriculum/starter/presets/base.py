"""What a ready recipe tells `lmprep init`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from lmprep.curriculum.recipe.settings import PackingName
from lmprep.curriculum.recipe.tables import Table


@dataclass(frozen=True)
class Sizing:
    """A run that one epoch of the shards can feed."""

    windows: dict[str, int]  # of each source that has any; documents, under that packing
    seq_len: int
    batch_size: int
    steps: int
    vocab_size: int = 1
    packing: PackingName = "windows"


class ScriptValue(NamedTuple):
    """What a script has for a key, and why the recipe may have something else."""

    value: object  # None: the key is unset
    reason: str


Script = dict[str, ScriptValue]  # by "table.key"

NO_HELD_OUT: Script = {"data.val_tail": ScriptValue(0.0, "Here some text is held out, to score.")}
DECAYS_ALL: Script = {
    "optimizer.other_weight_decay": ScriptValue(
        0.1, "Here gains, biases and the weights that set dynamics are not pulled towards 0."
    )
}


def script_sizes(*, seq_len: int, batch_size: int, steps: int, warmup_steps: int = 0) -> Script:
    sizes = {
        "data.seq_len": seq_len,
        "train.batch_size": batch_size,
        "train.steps": steps,
        "schedule.warmup_steps": warmup_steps,
    }
    return {key: ScriptValue(value, "Here it fits the data.") for key, value in sizes.items()}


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
    script: Script = field(default_factory=dict)  # a comment shows each one that the recipe lacks
    remarks: dict[str, str] = field(default_factory=dict)  # by table: what no key restores
    if_refused: Table = field(default_factory=dict)  # laid over a recipe that cannot be planned
    shortest_seq_len: int = 32  # to which little data may halve the rows
    takes_samples: bool = False  # whether imported samples are rows, in place of `packing`


def warmup(wanted: int, steps: int) -> int:
    """A short run would otherwise never leave the warm-up of a long one."""
    return min(wanted, steps // 10)
