"""Settings of `mamba`: a selective state-space model."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from lmprep.models.mamba.pretrained import CONFIG_KEYS, pretrained_sizes
from lmprep.models.settings import ModelSettings


class MambaSettings(ModelSettings):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {"width": 128, "layers": 2, "state_size": 8},
        "70m": {"width": 768, "layers": 12},
        "130m": {"width": 768, "layers": 24},
    }

    width: int = Field(ge=1, description="Channels per position.")
    layers: int = Field(ge=1, description="Number of blocks.")
    state_size: int = Field(16, ge=1, description="State values per inner channel.")
    expand: int = Field(2, ge=1, description="Inner channels per channel.")
    conv_width: int = Field(4, ge=1, description="Taps of the causal convolution.")
    dt_rank: PositiveInt | Literal["auto"] = Field(
        "auto", description='Rank of the step-size projection; "auto" is width / 16, rounded up.'
    )
    bias: bool = Field(False, description="Biases in each block's input and output projections.")
    conv_bias: bool = Field(True, description="A bias in the convolution.")
    scan: Literal["parallel", "loop"] = Field(
        "parallel", description="How each chunk of positions is scanned; affects speed only."
    )
    vocab_size: int | None = Field(
        None, ge=1, description="Rows of the embedding, if more than the tokenizer needs."
    )
    pretrained: str | None = Field(
        None,
        description="Hugging Face Mamba weights that a new run starts from: a folder, relative "
        "to the recipe, or a Hub name. Sizes that are left out come from there.",
    )

    @classmethod
    def implied(cls, table: dict[str, Any], folder: Path) -> dict[str, Any]:
        """A run's stored table has every size, so a resume never looks for the weights again."""
        pretrained = table.get("pretrained")
        if not isinstance(pretrained, str) or CONFIG_KEYS.keys() <= table.keys():
            return {}
        return pretrained_sizes(pretrained, folder)

    @property
    def step_rank(self) -> int:
        return -(-self.width // 16) if self.dt_rank == "auto" else self.dt_rank

    def faults(self, *, vocab_size: int, seq_len: int) -> list[str]:
        if self.vocab_size is None or self.vocab_size >= vocab_size:
            return []
        fix = f"shard with the tokenizer of {self.pretrained}" if self.pretrained else "remove it"
        return [
            f"model.vocab_size: the model has {self.vocab_size:,} token ids, "
            f"but the shards have {vocab_size:,}; {fix}"
        ]

    def parameter_count(self, vocab_size: int) -> int:
        width, inner = self.width, self.expand * self.width
        per_channel = self.conv_width + self.conv_bias + 2 * self.step_rank + 3 * self.state_size
        block = 3 * width * inner + inner * (per_channel + 2) + width
        if self.bias:
            block += 2 * inner + width
        return (self.vocab_size or vocab_size) * width + width + self.layers * block

    def vocabulary_weights(self, vocab_size: int) -> tuple[int, int]:
        return 0, (self.vocab_size or vocab_size) * self.width
