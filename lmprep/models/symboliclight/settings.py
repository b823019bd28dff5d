"""Settings of `symboliclight`: spiking activations, a decay path and windowed attention."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from lmprep.models.settings import ModelSettings, RecipeTables, rotary_head_faults

# The 0.8B model has more ids than its tokenizer has pieces.
PUBLISHED_PIECES, PUBLISHED_IDS = 55_296, 57_344


class SymbolicLightSettings(ModelSettings):
    MOST_SPARE_IDS: ClassVar[int] = PUBLISHED_IDS - PUBLISHED_PIECES
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {
            "width": 128,
            "layers": 2,
            "heads": 4,
            "ffn_width": 384,
            "window": 64,
            "dropout": 0.0,
        },
        "194m": {
            "width": 768,
            "layers": 12,
            "heads": 12,
            "ffn_width": 4096,
            "window": 256,
            "learn_prior_scale": False,
        },
        "0.8b": {"width": 1536, "layers": 22, "heads": 24, "ffn_width": 6144, "window": 512},
    }

    width: int = Field(ge=4, description="Channels per position.")
    layers: int = Field(ge=1, description="Number of blocks.")
    heads: int = Field(ge=1, description="Heads of the decay path and of attention.")
    ffn_width: int = Field(ge=1, description="Spiking units in each feed-forward layer.")
    window: int = Field(
        ge=1, description="How far back attention reaches, besides the first 4 positions."
    )
    dropout: float = Field(0.1, ge=0, lt=1, description="Dropout before each output matrix.")
    attention: bool = Field(True, description="False leaves the decay path alone in each block.")
    prior: Literal["dynamic", "static"] = Field(
        "dynamic", description="What is added to the logits: a small network's output, or a bias."
    )
    learn_prior_scale: bool = Field(
        True, description="Whether the prior's weight, which starts at 0.1, is trained."
    )
    encoder: Literal["membrane", "topk"] = Field(
        "membrane", description="The first spikes: leaky integrate-and-fire, or a top-k mask."
    )
    topk_sparsity: float = Field(
        0.89, ge=0, lt=1, description="Share of channels that the `topk` encoder leaves silent."
    )
    silent_gradient: bool = Field(
        False, description="Let the decay path pass a gradient to positions without a spike."
    )

    def for_new_run(self, vocab_size: int) -> Self:
        published = self.preset == "0.8b" and PUBLISHED_PIECES <= vocab_size < PUBLISHED_IDS
        return self.changed(vocab_size=PUBLISHED_IDS) if published and not self.vocab_size else self

    def training_defaults(
        self, optimizer_name: str | None, *, steps: int, batch_tokens: int
    ) -> RecipeTables:
        tables = super().training_defaults(optimizer_name, steps=steps, batch_tokens=batch_tokens)
        return tables | {"guard": {"z_loss": 1e-4}}  # part of the published model's loss

    def faults(self, *, vocab_size: int, seq_len: int) -> list[str]:
        faults = super().faults(vocab_size=vocab_size, seq_len=seq_len)
        return faults + rotary_head_faults(self.width, self.heads)

    def parameter_count(self, vocab_size: int) -> int:
        vocab_size = self.padded(vocab_size)
        width = self.width
        block = 2 * width**2 + 2 * width * self.ffn_width + 4 * width + self.heads
        if self.attention:
            block += 3 * width**2 + 1
        prior = width // 4 * (width + vocab_size) if self.prior == "dynamic" else vocab_size
        ends = 2 * vocab_size * width + 2 * width + prior + self.learn_prior_scale
        return ends + self.layers * block

    def vocabulary_weights(self, vocab_size: int) -> tuple[int, int]:
        vocab_size = self.padded(vocab_size)
        prior = self.width // 4 if self.prior == "dynamic" else 0
        return vocab_size * self.width, vocab_size * (self.width + prior)
