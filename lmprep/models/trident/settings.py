"""Settings of `trident`: a byte model that groups bytes into patches and carries a memory."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from lmprep.models.settings import ModelSettings

SYMBOLS = 257  # the byte values and the end of a document
FAST_CONTEXT = 4  # symbols that the fast head looks at

_MICRO = {
    "width": 128,
    "layers": 2,
    "heads": 4,
    "key_width": 32,
    "value_width": 32,
    "decoder_layers": 1,
    "code_width": 32,
    "max_patch_bytes": 8,
    "max_rounds": 2,
    "rounds": 1,
    "ring": 32,
    "chunk_size": 32,
}


class TridentSettings(ModelSettings):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": _MICRO | {"width": 96, "layers": 1, "key_width": 24, "value_width": 24, "ring": 16},
        "micro": _MICRO,
        "scout": {
            "width": 512,
            "layers": 12,
            "heads": 8,
            "key_width": 64,
            "value_width": 64,
            "decoder_layers": 2,
            "code_width": 64,
            "max_patch_bytes": 16,
            "max_rounds": 4,
            "rounds": "adaptive",
            "ring": 64,
            "chunk_size": 64,
        },
    }

    width: int = Field(ge=1, description="Channels per patch and per byte.")
    layers: int = Field(ge=1, description="Recurrent blocks over patches.")
    heads: int = Field(ge=1, description="Heads, in the recurrent blocks and in the decoder.")
    key_width: int = Field(ge=1, description="Rows of each head's memory matrix.")
    value_width: int = Field(ge=1, description="Columns of each head's memory matrix.")
    decoder_layers: int = Field(ge=1, description="Layers of the byte decoder.")
    code_width: int = Field(ge=1, description="Size of a byte's embedding.")
    max_patch_bytes: int = Field(ge=1, description="The longest patch.")
    patch_bits: float = Field(
        16, gt=0, allow_inf_nan=False, description="Bits of surprise that close a patch."
    )
    max_patches: int = Field(1024, ge=1, description="The most patches in one window of a row.")
    max_rounds: int = Field(ge=1, description="The most refinement rounds for a patch.")
    rounds: int | Literal["adaptive"] = Field(
        description='Refinement rounds for every patch, or "adaptive": more for surprising ones.'
    )
    ring: int = Field(ge=1, description="Latest bytes that the decoder reads verbatim.")
    fast_head_weight: float = Field(
        0.25, ge=0, allow_inf_nan=False, description="Weight of the fast head's loss."
    )
    min_retention: float = Field(
        0.5, gt=0, lt=1, description="The least share of the memory that survives a patch."
    )
    chunk_size: int = Field(ge=1, description="Patches per chunk of the scan; affects speed only.")
    tbptt_windows: int = Field(
        1, ge=1, description="Windows that a row is cut into; gradients flow through them all."
    )

    @property
    def windows_per_row(self) -> int:
        return self.tbptt_windows

    def faults(self, *, vocab_size: int, seq_len: int) -> list[str]:
        faults = super().faults(vocab_size=vocab_size, seq_len=seq_len)
        if vocab_size != SYMBOLS:
            faults.append(
                f"model.family: trident reads bytes, but the shards have {vocab_size:,} token ids; "
                "make them with `lmprep shard CORPUS --tokenizer bytes`"
            )
        if self.width % self.heads:
            faults.append(
                f"model.heads: {self.heads} does not divide model.width ({self.width}); change one"
            )
        if self.ring < (least := max(self.max_patch_bytes, FAST_CONTEXT)):
            faults.append(f"model.ring: it must hold a whole patch; set it to {least} or more")
        if self.rounds != "adaptive" and not 1 <= self.rounds <= self.max_rounds:
            faults.append(
                f'model.rounds: set "adaptive", or 1 to model.max_rounds ({self.max_rounds})'
            )
        window, rest = divmod(seq_len, self.tbptt_windows)
        if rest:
            faults.append(
                f"model.tbptt_windows: {self.tbptt_windows} does not divide data.seq_len "
                f"({seq_len}), which is the length of all the windows together; change one"
            )
        if self.max_patches < (needed := -(-window // self.max_patch_bytes)):
            faults.append(
                f"model.max_patches: a window of {window} bytes needs {needed} patches or more; "
                "raise it, or model.max_patch_bytes"
            )
        return faults

    def parameter_count(self, vocab_size: int) -> int:
        width, heads, code, patch = self.width, self.heads, self.code_width, self.max_patch_bytes
        mlp = 8 * width**2 + width
        memory = 2 * width * heads * (self.key_width + self.value_width) + self.value_width
        block = width + memory + heads * (width + 1) + mlp
        decoder = width + 2 * width**2 + 2 * code * width + heads * self.ring + mlp
        symbols = self.padded(SYMBOLS)
        inputs = (symbols + 1) * code + (FAST_CONTEXT + patch) * code * width
        outputs = 2 * symbols * width + width**2 + (patch + 2) * width
        return inputs + outputs + mlp + self.layers * block + self.decoder_layers * decoder

    def vocabulary_weights(self, vocab_size: int) -> tuple[int, int]:
        symbols = self.padded(SYMBOLS)
        return (symbols + 1) * self.code_width, 2 * symbols * self.width
