"""What `plan` knows of a model family, without torch."""

from pathlib import Path
from typing import Any, ClassVar, TypedDict

from pydantic import Field

from lmprep.storage.records import Record

RecipeTables = dict[str, dict[str, Any]]

BASE_WIDTH = 128  # default rates are given at this width, and fall as a power of the real one


class ModelSize(TypedDict):
    """None for a user's own model, until it is built."""

    parameters: int | None
    non_embedding_parameters: int | None  # without the embedding and the head
    flops: int | None


def model_size(parameters: int, embedding: int, head: int, tokens: int) -> ModelSize:
    """A token costs 6 operations for each weight that it is multiplied by, forward and back."""
    return {
        "parameters": parameters,
        "non_embedding_parameters": parameters - embedding - head,
        "flops": 6 * (parameters - embedding) * tokens,
    }


class ModelSettings(Record):
    """A recipe's resolved `[model]` table. Every family names its sizes `width` and `layers`."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]]  # every family has "tiny"
    WRAPPER_PREFIX: ClassVar[str] = ""  # what an export removes from the names of the weights

    family: str = Field(description='A built-in family, or "package.module:build" for your own.')
    preset: str = Field("tiny", description="A named set of sizes; other keys override it.")

    @classmethod
    def implied(cls, table: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Values that follow from the user's keys; they go over the preset and under those keys.

        `table` has a valid `preset` but is otherwise unchecked. `folder` is the recipe's.
        """
        return {}

    @property
    def stops_at_documents(self) -> bool:
        """Whether the model takes `position_ids`, and reads each document of a row as if alone."""
        return False

    @property
    def width_for_rates(self) -> int:
        return int(self.model_dump()["width"])

    def scaled_rate(self, at_base_width: float, power: float) -> float:
        narrowing = BASE_WIDTH / max(self.width_for_rates, BASE_WIDTH)
        return float(f"{at_base_width * narrowing**power:.2g}")

    def training_defaults(
        self, optimizer_name: str | None, *, steps: int, batch_tokens: int
    ) -> RecipeTables:
        """Tables to lay under the user's own keys; docs/gpt.md says where the numbers come from.

        Only Muon gets a rate for each role, so with the others a user's `lr` is every weight's.
        """
        name, adam = optimizer_name or "adamw", self.scaled_rate(3e-3, 0.75)
        optimizer = {"name": name, "lr": adam, "weight_decay": 0.1, "betas": [0.9, 0.95]}
        if name == "muon":
            optimizer |= {"lr": 0.01, "embedding_lr": adam, "head_lr": adam}
        schedule = {"name": "cosine", "warmup_steps": min(steps // 20, 2000), "min_lr_ratio": 0.1}
        return {"optimizer": optimizer, "schedule": schedule}

    def faults(self, *, vocab_size: int, seq_len: int) -> list[str]:
        """Why this model cannot train on such data. Each message starts with its recipe key."""
        return []

    def parameter_count(self, vocab_size: int) -> int | None:
        """By formula; None for a user's own model."""
        return None

    def vocabulary_weights(self, vocab_size: int) -> tuple[int, int]:
        """The size of the embedding, or 0 if the head is tied to it; and the size of the head."""
        raise NotImplementedError

    def size(self, vocab_size: int, tokens: int) -> ModelSize:
        if (parameters := self.parameter_count(vocab_size)) is None:
            return {"parameters": None, "non_embedding_parameters": None, "flops": None}
        return model_size(parameters, *self.vocabulary_weights(vocab_size), tokens)


def rotary_head_faults(width: int, heads: int) -> list[str]:
    """Rotary positions turn a head's channels in pairs."""
    if width % (2 * heads) == 0:
        return []
    return [
        f"model.heads: a width of {width} does not split into {heads} heads of even size; "
        f"make model.width a multiple of {2 * heads}, or change model.heads"
    ]
