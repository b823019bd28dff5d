"""Settings of `gpt`, the default family: a decoder in the shape of Qwen3."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from lmprep.errors import LmprepError
from lmprep.models.pretrained import Sizes
from lmprep.models.settings import ModelSettings, RecipeTables, rotary_head_faults

NORM_EPS = 1e-6
# Our key -> its name in `transformers.Qwen3Config`.
CONFIG_KEYS = {
    "width": "hidden_size",
    "ffn_width": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "rope_base": "rope_theta",  # as transformers 4 spells it; 5 reads that too
}
FIXED_CONFIG = {
    "model_type": "qwen3",
    "hidden_act": "silu",
    "rms_norm_eps": NORM_EPS,
    "attention_bias": False,
    "tie_word_embeddings": False,
}
QUIET_BATCH = 16  # tokens in a batch, per step of the run; with fewer, gradient noise piles up


def _by_length(steps: int) -> tuple[float, float, float]:
    """Muon's rate and momentum, and Adam's first beta. A short run cannot wait for long means."""
    if steps < 300:
        return 0.06, 0.8, 0.4
    return (0.05, 0.9, 0.6) if steps < 2000 else (0.035, 0.95, 0.8)


def _ffn_width(width: int) -> int:
    """About 8/3 of the width, where SwiGLU costs what a plain feed-forward of 4 widths does."""
    multiple = 128 if width >= 512 else 32
    return max(1, round(8 * width / 3 / multiple)) * multiple


class GptSettings(ModelSettings):
    # Names count the blocks and one table of 50,304 tokens, as GPT-2's do.
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {"width": 128, "layers": 4, "heads": 4},
        "20m": {"width": 256, "layers": 8, "heads": 4},
        "50m": {"width": 512, "layers": 8, "heads": 8},
        "124m": {"width": 768, "layers": 12, "heads": 12},
        "350m": {"width": 1024, "layers": 24, "heads": 16},
        "1b": {"width": 2048, "layers": 18, "heads": 16},
    }

    family: Literal["gpt"] = Field("gpt", description="The model family.")
    width: int = Field(gt=0, description="Size of the residual stream.")
    layers: int = Field(gt=0, description="Number of blocks.")
    heads: int = Field(gt=0, description="Attention heads; each has width / heads channels.")
    kv_heads: int = Field(gt=0, description="Key and value heads. Default: as many as `heads`.")
    ffn_width: int = Field(gt=0, description="Feed-forward size. Default: about 8/3 of `width`.")
    rope_base: float = Field(10_000.0, gt=1, description="Base of the rotary position angles.")
    restart_at_documents: bool = Field(
        False, description="Attention and positions start afresh after each end of document."
    )

    @classmethod
    def implied(cls, table: dict[str, Any], folder: Path) -> dict[str, Any]:
        sizes = cls.PRESETS[table["preset"]] | table
        width, heads = (
            value if type(value := sizes[key]) is int and value > 0 else 1
            for key in ("width", "heads")
        )
        return {"kv_heads": heads, "ffn_width": _ffn_width(width)} | super().implied(table, folder)

    @classmethod
    def published_sizes(cls, config: dict[str, Any], path: Path) -> Sizes:
        keys = CONFIG_KEYS | {"vocab_size": "vocab_size"}
        other = [key for key, wanted in FIXED_CONFIG.items() if config.get(key) != wanted]
        if other := other or [key for key in keys.values() if key not in config]:
            raise LmprepError(
                f"model.pretrained: {path} has another {other[0]} than the export of a gpt model; "
                'name its family, which is "hf" for a published model'
            )
        return {ours: config[theirs] for ours, theirs in keys.items()}

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def stops_at_documents(self) -> bool:
        return True

    def attention_flops(self, seq_len: int) -> int:
        """Of the whole square, though the mask hides half: published utilisations count so."""
        return 12 * self.layers * self.width * seq_len

    def training_defaults(
        self, optimizer_name: str | None, *, steps: int, batch_tokens: int
    ) -> RecipeTables:
        if optimizer_name and optimizer_name != "muon":
            return super().training_defaults(optimizer_name, steps=steps, batch_tokens=batch_tokens)
        damping = min(1.0, batch_tokens / (QUIET_BATCH * max(steps, 1))) ** 0.25
        rate, momentum, beta = _by_length(steps)
        optimizer = {
            "name": "muon",
            "lr": self.scaled_rate(rate * damping, 0.33),
            "embedding_lr": self.scaled_rate(0.2 * damping, 0),
            "head_lr": self.scaled_rate(0.012 * damping, 0.75),
            "weight_decay": 0.01,
            "embedding_weight_decay": 0.0,
            "betas": [beta, 0.95],
            "momentum": momentum,
        }
        # The head and each block's outputs start at zero, so there is nothing to warm up.
        schedule = {"name": "wsd", "warmup_steps": 0, "decay_fraction": 0.6, "min_lr_ratio": 0.05}
        return {"optimizer": optimizer, "schedule": schedule}

    def faults(self, *, vocab_size: int, seq_len: int) -> list[str]:
        faults = super().faults(vocab_size=vocab_size, seq_len=seq_len)
        faults += rotary_head_faults(self.width, self.heads)
        if self.heads % self.kv_heads:
            faults.append(f"model.kv_heads: {self.kv_heads} must divide model.heads ({self.heads})")
        return faults

    def parameter_count(self, vocab_size: int) -> int:
        vocab_size = self.padded(vocab_size)
        attention = 2 * self.width * self.head_size * (self.heads + self.kv_heads)
        gains = 2 * self.width + 2 * self.head_size
        block = attention + 3 * self.width * self.ffn_width + gains
        return 2 * vocab_size * self.width + self.width + self.layers * block

    def vocabulary_weights(self, vocab_size: int) -> tuple[int, int]:
        vocab_size = self.padded(vocab_size)
        return vocab_size * self.width, vocab_size * self.width
