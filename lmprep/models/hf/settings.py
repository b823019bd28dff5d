"""Settings of `hf`: a causal language model of transformers, published or only in its shape."""

import json
import math
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from lmprep.errors import LmprepError
from lmprep.models.hf.config import (
    Config,
    WeightCounts,
    config_fault,
    counts_by_formula,
    first_of,
    published_config,
)
from lmprep.models.settings import ModelSettings, RecipeTables

# AdamW's rate for trained weights, at this width and batch. A wider model or a smaller batch
# gets less. It is a cautious rule of thumb, not the result of a sweep.
_RATE, _RATE_WIDTH, _RATE_BATCH_TOKENS = 1e-4, 512, 1 << 18
_MUON_OVER_ADAM = 5  # their updates are then of about one size


class HfSettings(ModelSettings):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"published": {}}
    WRAPPER_PREFIX: ClassVar[str] = "net."
    TOKENS_AT_ONCE: ClassVar[int] = 2048  # all their logits exist at once

    family: Literal["hf"] = Field("hf", description="The model family.")
    preset: str = Field("published", description="The sizes are always the published model's.")
    pretrained: str | None = Field(
        None, description="A model of transformers: a Hub name, or a folder relative to the recipe."
    )
    from_scratch: bool = Field(False, description="Take only its shape, with random weights.")
    vocab_size: int | None = Field(
        None, ge=1, description="Rows of the embedding, if more than the model has."
    )
    config: str = Field(
        description="The model's config.json. It is filled in, so that a run stands alone."
    )

    @field_validator("config")
    @classmethod
    def _describes_a_model(cls, config: str) -> str:
        if fault := config_fault(json.loads(config)):
            raise ValueError(fault)
        return config

    @classmethod
    def implied(cls, table: dict[str, Any], folder: Path) -> dict[str, Any]:
        if "config" in table:
            return {}
        if not isinstance(pretrained := table.get("pretrained"), str):
            raise LmprepError(
                "model.pretrained: the hf family needs a folder or a Hub name here, "
                'such as "HuggingFaceTB/SmolLM2-135M"'
            )
        return {"config": published_config(pretrained, folder)}

    @property
    def published(self) -> Config:
        return dict(json.loads(self.config))

    @property
    def context(self) -> int | None:
        """The positions that the model has; None if it sets no limit."""
        return first_of(self.published, "max_position_embeddings", "n_positions")

    @property
    def stops_at_documents(self) -> bool:
        return True  # a model that does not fails the probe

    @property
    def width_for_rates(self) -> int:
        return first_of(self.published, "hidden_size", "n_embd", "d_model") or 2048

    def config_for(self, vocab_size: int) -> Config:
        """For shards of so many ids. From scratch, another tokenizer gets an embedding to fit."""
        config = self.published
        rows = config["vocab_size"]
        if self.from_scratch:
            rows = rows if 0 <= rows - vocab_size <= self.MOST_SPARE_IDS else vocab_size
            config |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        return config | {"vocab_size": self.vocab_size or rows}

    def training_defaults(
        self, optimizer_name: str | None, *, steps: int, batch_tokens: int
    ) -> RecipeTables:
        tables = super().training_defaults(optimizer_name, steps=steps, batch_tokens=batch_tokens)
        if self.from_scratch:
            return tables
        narrowing = min(_RATE_WIDTH / self.width_for_rates, 1)
        quietness = min(math.sqrt(batch_tokens / _RATE_BATCH_TOKENS), 1)
        adam = float(f"{_RATE * narrowing * quietness:.2g}")
        tables["optimizer"] |= {"lr": adam, "weight_decay": 0.01}
        if optimizer_name == "muon":
            muon = float(f"{_MUON_OVER_ADAM * adam:.2g}")
            tables["optimizer"] |= {"lr": muon, "embedding_lr": adam, "head_lr": adam}
        # Fresh moments make the first updates the largest, so even a short run warms up.
        tables["schedule"]["warmup_steps"] = min(max(steps // 20, 10), steps // 2, 2000)
        return tables

    def faults(self, *, vocab_size: int, seq_len: int) -> list[str]:
        faults, rows = [], self.published["vocab_size"]
        least = vocab_size if self.from_scratch else rows
        if self.vocab_size is not None and self.vocab_size < least:
            faults.append(f"model.vocab_size: the model needs at least {least:,} ids; remove it")
        if not self.from_scratch and rows < vocab_size:
            faults.append(
                f"model.pretrained: it has {rows:,} token ids, but the shards have {vocab_size:,}; "
                f"shard with the tokenizer of {self.pretrained}"
            )
        if self.context and seq_len > self.context:
            faults.append(f"data.seq_len: the model has only {self.context:,} positions; lower it")
        try:
            self._counts(vocab_size)
        except LmprepError as error:
            faults.append(str(error))
        return faults

    def _counts(self, vocab_size: int) -> WeightCounts:
        config = self.config_for(vocab_size)
        if counts := counts_by_formula(config):
            return counts
        from lmprep.models.hf.networks import outline, weight_counts  # it loads torch

        return weight_counts(outline(config))

    def parameter_count(self, vocab_size: int) -> int:
        return self._counts(vocab_size).parameters

    def vocabulary_weights(self, vocab_size: int) -> tuple[int, int]:
        counts = self._counts(vocab_size)
        return counts.embedding, counts.head
