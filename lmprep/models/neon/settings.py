"""Settings of `neon`: gated attention with causal convolutions that widen during training."""

from itertools import pairwise
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from lmprep.models.settings import ModelSettings, rotary_head_faults

# The published stages, which fall on steps 15,000 to 29,500 of 30,000.
_GROWTH = (0.5, 0.666667, 0.766667, 0.833333, 0.866667, 0.9, 0.933333, 0.95, 0.966667, 0.983333)


class NeonSettings(ModelSettings):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {"width": 128, "layers": 2, "heads": 4, "ffn_width": 344},
        "39m": {"width": 384, "layers": 8, "heads": 6, "ffn_width": 1502},
    }

    width: int = Field(ge=2, description="Channels per position.")
    layers: int = Field(ge=1, description="Number of blocks.")
    heads: int = Field(ge=1, description="Attention heads.")
    ffn_width: int = Field(ge=1, description="Hidden size of each feed-forward layer.")
    growth: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        list(_GROWTH),
        description="Fractions of the run at which every kernel, 1 tap at first, gains 2 taps.",
    )

    @field_validator("growth")
    @classmethod
    def _in_order(cls, growth: list[float]) -> list[float]:
        if any(later < earlier for earlier, later in pairwise(growth)):
            raise ValueError("list the fractions from the smallest to the largest")
        return growth

    @property
    def widest_kernel(self) -> int:
        return 1 + 2 * len(self.growth)

    def kernel_width(self, steps_done: int, total_steps: int) -> int:
        """The taps in use for the step that follows `steps_done`."""
        return 1 + 2 * sum(steps_done >= round(at * total_steps) for at in self.growth)

    def faults(self, *, vocab_size: int, seq_len: int) -> list[str]:
        faults = super().faults(vocab_size=vocab_size, seq_len=seq_len)
        return faults + rotary_head_faults(self.width, self.heads)

    def parameter_count(self, vocab_size: int) -> int:
        vocab_size = self.padded(vocab_size)
        width = self.width
        matrices = 5 * width**2 + 3 * width * self.ffn_width
        vectors = 5 * self.widest_kernel * width + 5 * width + 2 * width // self.heads
        return vocab_size * width + width + self.layers * (matrices + vectors)

    def vocabulary_weights(self, vocab_size: int) -> tuple[int, int]:
        vocab_size = self.padded(vocab_size)
        return 0, vocab_size * self.width
