"""Gives a `gpt` model the layout of `transformers.Qwen3ForCausalLM`."""

from typing import Any

from torch import Tensor

from lmprep.models.gpt.model import NORM_EPS
from lmprep.models.gpt.settings import GptSettings

_SIZES = {
    "width": "hidden_size",
    "ffn_width": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "rope_base": "rope_theta",  # as transformers 4 spells it; 5 reads that too
}


def to_hugging_face(
    settings: GptSettings, weights: dict[str, Tensor], seq_len: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of `config.json`, and the weights by name."""
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": len(weights["lm_head.weight"]),
        **{theirs: getattr(settings, ours) for ours, theirs in _SIZES.items()},
        "head_dim": settings.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPS,
        "max_position_embeddings": seq_len,
        "attention_bias": False,
        "tie_word_embeddings": False,
    }
    weights = {f"model.{name}": tensor for name, tensor in weights.items()}
    weights["lm_head.weight"] = weights.pop("model.lm_head.weight")
    return config, weights


def from_hugging_face(config: dict[str, Any]) -> dict[str, Any] | None:
    """The `[model]` table behind a `config.json`; None for another architecture."""
    if config["model_type"] != "qwen3":
        return None
    return {ours: config[theirs] for ours, theirs in _SIZES.items()}
