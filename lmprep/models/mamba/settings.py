"""Settings of `mamba`: a selective state-space model."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from lmprep.models.mamba.pretrained import sizes_in_config
from lmprep.models.pretrained import Sizes
from lmprep.models.settings import ModelSettings
from lmprep.storage.records import added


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
    init: Literal["scaled", "script"] = added(
        "scaled", description="`script` starts the embedding at N(0, 1), and scales no output."
    )
    # Unlike other families' runs, these store the two keys even when they are unset.
    vocab_size: int | None = Field(
        None, ge=1, description="Token ids that the model has, if more than the tokenizer's."
    )
    pretrained: str | None = Field(
        None,
        description="Weights that a new run starts from, relative to the recipe: an export, the "
        "script's checkpoint, or a Hugging Face Mamba. Sizes that are left out come from there.",
    )

    @classmethod
    def published_sizes(cls, config: dict[str, Any], path: Path) -> Sizes:
        return sizes_in_config(config, path)

    @property
    def step_rank(self) -> int:
        return -(-self.width // 16) if self.dt_rank == "auto" else self.dt_rank

    def parameter_count(self, vocab_size: int) -> int:
        width, inner = self.width, self.expand * self.width
        per_channel = self.conv_width + self.conv_bias + 2 * self.step_rank + 3 * self.state_size
        block = 3 * width * inner + inner * (per_channel + 2) + width
        if self.bias:
            block += 2 * inner + width
        return self.padded(vocab_size) * width + width + self.layers * block

    def vocabulary_weights(self, vocab_size: int) -> tuple[int, int]:
        return 0, self.padded(vocab_size) * self.width
