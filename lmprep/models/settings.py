"""What `plan` knows of a model family, without torch."""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from lmprep.storage.records import Record


class ModelSettings(Record):
    """A recipe's resolved `[model]` table. Every family names its sizes `width` and `layers`."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]]  # every family has "tiny"

    family: str = Field(description='A built-in family, or "package.module:build" for your own.')
    preset: str = Field("tiny", description="A named set of sizes; other keys override it.")

    @classmethod
    def implied(cls, table: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Values that follow from the user's keys; they go over the preset and under those keys.

        `table` has a valid `preset` but is otherwise unchecked. `folder` is the recipe's.
        """
        return {}

    def faults(self, *, vocab_size: int, seq_len: int, packing: str) -> list[str]:
        """Why this model cannot train on such data. Each message starts with its recipe key."""
        return []

    def parameter_count(self, vocab_size: int) -> int | None:
        """By formula; None for a user's own model."""
        return None


def rotary_head_faults(width: int, heads: int) -> list[str]:
    """Rotary positions turn a head's channels in pairs."""
    if width % (2 * heads) == 0:
        return []
    return [
        f"model.heads: a width of {width} does not split into {heads} heads of even size; "
        f"make model.width a multiple of {2 * heads}, or change model.heads"
    ]
