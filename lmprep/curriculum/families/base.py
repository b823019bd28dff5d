"""What `plan` knows of a model family, without torch."""

from typing import Any, ClassVar

from lmprep.manifests import Record


class ModelSettings(Record):
    """A recipe's resolved `[model]` table. Every family names its sizes `width` and `layers`."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]]  # every family has "tiny"

    family: str
    preset: str = "tiny"

    def faults(self, *, vocab_size: int, seq_len: int, packing: str) -> list[str]:
        """Why this model cannot train on such data. Each message starts with its recipe key."""
        return []

    def parameter_count(self, vocab_size: int) -> int | None:
        """By formula; None for a user's own model."""
        return None
