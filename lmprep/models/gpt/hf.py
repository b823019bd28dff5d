"""Gives a `gpt` model the layout of `transformers.Qwen3ForCausalLM`."""

from typing import Any

from torch import Tensor

from lmprep.models.gpt.model import NORM_EPS
from lmprep.models.gpt.settings import GptSettings


def to_hugging_face(
    settings: GptSettings, weights: dict[str, Tensor], seq_len: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of `config.json`, and the weights by name."""
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": len(weights["lm_head.weight"]),
        "hidden_size": settings.width,
        "intermediate_size": settings.ffn_width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.kv_heads,
        "head_dim": settings.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPS,
        "rope_theta": settings.rope_base,  # as transformers 4 spells it; 5 reads that too
        "max_position_embeddings": seq_len,
        "attention_bias": False,
        "tie_word_embeddings": False,
    }
    weights = {f"model.{name}": tensor for name, tensor in weights.items()}
    weights["lm_head.weight"] = weights.pop("model.lm_head.weight")
    return config, weights
