"""Moves `mamba` weights from and to the layout of `transformers.MambaForCausalLM`."""

from typing import Any

from torch import Tensor

from lmprep.models.mamba.pretrained import CONFIG_KEYS, FIXED_CONFIG
from lmprep.models.mamba.settings import MambaSettings
from lmprep.models.script_checkpoints import without_tied_head

_PREFIX = "backbone."


def to_hugging_face(
    settings: MambaSettings, weights: dict[str, Tensor], seq_len: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of `config.json`, and the weights by name. The tied head is not repeated."""
    sizes = settings.model_dump() | {
        "vocab_size": len(weights["embeddings.weight"]),
        "dt_rank": settings.step_rank,
    }
    config = {"architectures": ["MambaForCausalLM"], **FIXED_CONFIG}
    config |= {theirs: sizes[ours] for ours, (theirs, _) in CONFIG_KEYS.items()}
    config["intermediate_size"] = settings.expand * settings.width
    config["pad_vocab_size_multiple"] = 1  # else llama.cpp expects rows that are not there
    return config, {_PREFIX + name: tensor for name, tensor in weights.items()}


def from_hugging_face(config: dict[str, Any]) -> dict[str, Any] | None:
    """The `[model]` table behind a `config.json`; None for another architecture."""
    if config["model_type"] != FIXED_CONFIG["model_type"]:
        return None
    return {ours: config[theirs] for ours, (theirs, _) in CONFIG_KEYS.items()}


def our_weights(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {name.removeprefix(_PREFIX): tensor for name, tensor in stored.items()}
    if "embedding.weight" in weights:  # as the original checkpoints spell it
        weights["embeddings.weight"] = weights.pop("embedding.weight")
    return without_tied_head(weights, "lm_head.weight", "embeddings.weight")
