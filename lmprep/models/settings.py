"""What `plan` knows of a model family, without torch."""

from pathlib import Path
from typing import Any, ClassVar, Self, TypedDict

from pydantic import Field

from lmprep.errors import LmprepError
from lmprep.models.pretrained import Sizes, pretrained_sizes
from lmprep.storage.records import Record, added

RecipeTables = dict[str, dict[str, Any]]

BASE_WIDTH = 128  # default rates are given at this width, and fall as a power of the real one

# By family: what a stored run did that has no value for a key.
_BEFORE_THE_KEY: dict[str, dict[str, Any]] = {"symboliclight": {"silent_gradient": True}}


def as_stored(table: dict[str, Any]) -> dict[str, Any]:
    """A run's `[model]` table, with the keys that were added since it began."""
    return _BEFORE_THE_KEY.get(table["family"], {}) | table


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
    MOST_SPARE_IDS: ClassVar[int] = 1024  # by which pretrained weights may exceed their tokenizer
    WRAPPER_PREFIX: ClassVar[str] = ""  # what an export removes from the names of the weights
    TOKENS_AT_ONCE: ClassVar[int] = 16384  # in a micro-batch that is neither set nor measured

    family: str = Field(description='A built-in family, or "package.module:build" for your own.')
    preset: str = Field("tiny", description="A named set of sizes; other keys override it.")
    vocab_size: int | None = added(
        None, ge=1, description="Token ids that the model has, if more than the tokenizer's."
    )
    pretrained: str | None = added(
        None,
        description="Weights that a new run starts from, relative to the recipe: an export, or "
        "the script's checkpoint. Sizes that are left out come from there.",
    )

    @classmethod
    def implied(cls, table: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Values that follow from the user's keys; they go over the preset and under those keys.

        `table` has a valid `preset` but is otherwise unchecked. `folder` is the recipe's.
        """
        pretrained = table.get("pretrained")
        always_stored = {key for key, field in cls.model_fields.items() if not field.exclude_if}
        # A run's table has every size, so a resume never looks for the weights again.
        if not isinstance(pretrained, str) or {*always_stored, "vocab_size"} <= table.keys():
            return {}
        return pretrained_sizes(table["family"], pretrained, folder, cls.published_sizes)

    @classmethod
    def published_sizes(cls, config: dict[str, Any], path: Path) -> Sizes:
        """The family's keys for a `config.json` in transformers' layout, which is at `path`."""
        raise LmprepError(
            f"model.pretrained: {path} is not of a model of this family; "
            "name a folder made by `lmprep export --format safetensors`, or set model.family"
        )

    def brought_sizes(self, folder: Path) -> Sizes:
        """Those of the weights that `pretrained` names."""
        return pretrained_sizes(self.family, str(self.pretrained), folder, self.published_sizes)

    def unlike_pretrained(self, folder: Path) -> list[str]:
        """Each key that has another value than the pretrained model's, in words."""
        return [
            f"model.{key} is {getattr(self, key)} here and {value} there"
            for key, value in self.brought_sizes(folder).items()
            if key != "preset" and getattr(self, key, value) not in (value, None)
        ]

    def for_new_run(self, vocab_size: int) -> Self:
        """With any default that depends on the size of the tokenizer."""
        return self

    def padded(self, vocab_size: int) -> int:
        """The model's token ids, given the tokenizer's."""
        return self.vocab_size or vocab_size

    @property
    def windows_per_row(self) -> int:
        """Parts of a row between which the model carries its state."""
        return 1

    @property
    def stops_at_documents(self) -> bool:
        """Whether the model takes `position_ids`, and reads each document of a row as if alone."""
        return False

    @property
    def width_for_rates(self) -> int:
        return int(self.model_dump()["width"])

    def attention_flops(self, seq_len: int) -> int:
        """What a token costs, forward and back, in products with other tokens; 0 if not counted."""
        return 0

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
        if name == "layerwise_sgd":
            optimizer |= {"momentum": 0.9, "normalise": "model"}
        schedule = {"name": "cosine", "warmup_steps": min(steps // 20, 2000), "min_lr_ratio": 0.1}
        return {"optimizer": optimizer, "schedule": schedule}

    def faults(self, *, vocab_size: int, seq_len: int) -> list[str]:
        """Why this model cannot train on such data. Each message starts with its recipe key."""
        if self.padded(vocab_size) >= vocab_size:
            return []
        fix = f"shard with the tokenizer of {self.pretrained}" if self.pretrained else "remove it"
        return [
            f"model.vocab_size: the model has {self.vocab_size:,} token ids, "
            f"but the shards have {vocab_size:,}; {fix}"
        ]

    def parameter_count(self, vocab_size: int) -> int | None:
        """By formula; None for a user's own model."""
        return None

    def vocabulary_weights(self, vocab_size: int) -> tuple[int, int]:
        """The size of the embedding, or 0 if the head is tied to it; and the size of the head."""
        raise NotImplementedError

    @property
    def ties_head(self) -> bool:
        """False for a user's own model too, of which it is not known."""
        return self.parameter_count(1) is not None and not self.vocabulary_weights(1)[0]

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
