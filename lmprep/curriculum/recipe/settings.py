"""The recipe: its data and phase tables, and the whole that a run stores once resolved."""

from fractions import Fraction
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SerializeAsAny, field_validator

from lmprep.curriculum.recipe.training_settings import (
    CheckpointSettings,
    EvalSettings,
    GuardSettings,
    LogSettings,
    OptimizerSettings,
    ScheduleSettings,
    TrainSettings,
)
from lmprep.models.settings import ModelSettings
from lmprep.storage.records import Record, added

BUDGET_KEYS = ("tokens", "steps", "epochs")

Weight = Annotated[float, Field(ge=0)]
PackingName = Literal["windows", "documents", "streams", "bestfit"]
Crop = Literal["start", "end", "random"]
Seed = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


@lru_cache(maxsize=4096)
def exact(number: float) -> Fraction:
    """The decimal that the user wrote: 0.1 is one tenth, not the float nearest to it."""
    return Fraction(repr(number))


class _StrictTable(Record):
    model_config = ConfigDict(allow_inf_nan=False, strict=True)


class SourceSettings(_StrictTable):
    """Settings of one source."""

    max_epochs: float | None = Field(
        default=None, gt=0, description="This source's cap. Unset: `data.max_epochs`."
    )
    train_on: Literal["assistant", "all"] | None = added(
        None, description="Which turns of conversations are targets. Unset: the assistant's."
    )


class DataSettings(_StrictTable):
    """Which tokens to train on, how to cut them into rows, and how often they may repeat."""

    shards: str | Annotated[list[str], Field(min_length=1)] = Field(
        description="A shard folder, or a list of them, relative to the recipe."
    )
    seq_len: int = Field(ge=1, lt=2**31, description="Targets in a full row.")
    packing: PackingName = Field(
        "windows",
        description="A row is a window that crosses documents, one padded document, "
        "the next window of a stream, or whole documents side by side.",
    )
    max_epochs: float | None = Field(
        None,
        gt=0,
        description="Cap for every source; 1 means no repeats. Unset: `train.epochs`, else 1.",
    )
    on_exhausted: Literal["error", "rebalance"] = Field(
        "error",
        description="When a phase asks for more than a cap allows: refuse the recipe, "
        "or give that source's share to the others.",
    )
    max_oversample: float | None = Field(
        None,
        ge=1,
        description="Cap a weight at this many times the source's share of its phase's tokens.",
    )
    val_tail: float = Field(
        0.0,
        ge=0,
        lt=1,
        description="A source without one held-out window gives up this last part of its tokens.",
    )
    warn_epochs: float = Field(
        0.8, ge=0, description="Warn when a source reaches this many epochs; 0 is never."
    )
    min_tokens: int = Field(
        2, ge=2, description="For `documents`: leave out shorter ones. Separators count."
    )
    crop: Crop | dict[Crop, Weight] = Field(
        "start",
        description="For `documents`: the part of a long one to keep, or weights for the three. "
        "Required if any is too long.",
    )
    stream_windows: int = Field(
        64, ge=1, description="For `streams`: consecutive windows that a row follows."
    )
    sources: dict[str, SourceSettings] = Field({}, description="Settings by source name.")
    withhold: str | None = added(
        None,
        min_length=1,
        description="JSON Lines with `file` and `row`, relative to the recipe: documents that "
        "keep their place in the order and are not trained on.",
    )

    @field_validator("crop")
    @classmethod
    def _some_crop(cls, crop: Any) -> Any:
        if isinstance(crop, dict) and not any(crop.values()):
            raise ValueError("at least one of start, end and random needs a weight above 0")
        return crop

    @property
    def folders(self) -> list[str]:
        return [self.shards] if isinstance(self.shards, str) else self.shards

    def cap(self, source: str, budget_epochs: int | None) -> tuple[float, bool]:
        """The epochs that a source allows, and whether that is a setting of its own."""
        own = self.sources.get(source, SourceSettings()).max_epochs
        return own or self.max_epochs or budget_epochs or 1, own is not None

    def train_on(self, source: str) -> str | None:
        return self.sources.get(source, SourceSettings()).train_on


class Phase(_StrictTable):
    """A stretch of the run with one mixture."""

    name: str | None = Field(
        None, min_length=1, description="Shown in the ledger. Unset: `phase-1`, `phase-2`..."
    )
    until: float | None = Field(
        None, gt=0, le=1, description="Where it ends, as a fraction of the run. The last has none."
    )
    weights: Literal["natural"] | dict[str, Weight] = Field(
        "natural",
        description="Relative weights by source; a source left out gets nothing. "
        "`natural` is by size.",
    )


class Recipe(Record):
    """What to train, on which data, in which order."""

    seed: Seed = Field(0, description="Decides the data order and the initial weights.")
    data: DataSettings
    phase: list[Phase] = Field([Phase()], min_length=1, description="The phases, in order.")
    model: SerializeAsAny[ModelSettings]
    train: TrainSettings
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    guard: GuardSettings
    checkpoint: CheckpointSettings
    eval: EvalSettings
    log: LogSettings

    @property
    def micro_batch_size(self) -> int:
        """For when no GPU's memory has been measured."""
        usual = max(self.model.TOKENS_AT_ONCE // self.data.seq_len, 1)
        return self.train.micro_batch_size or usual

    def training_defaults(self, steps: int) -> dict[str, dict[str, Any]]:
        """The tables that its model would choose, for its optimizer and batch."""
        batch_tokens = self.train.batch_size * self.data.seq_len
        return self.model.training_defaults(
            self.optimizer.name, steps=steps, batch_tokens=batch_tokens
        )
