"""Gives a `gpt` model the layout of `transformers.Qwen3ForCausalLM`."""

from typing import Any

from torch import Tensor

from lmprep.models.gpt.settings import CONFIG_KEYS, FIXED_CONFIG, GptSettings


def to_hugging_face(
    settings: GptSettings, weights: dict[str, Tensor], seq_len: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of `config.json`, and the weights by name."""
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        **FIXED_CONFIG,
        "vocab_size": len(weights["lm_head.weight"]),
        **{theirs: getattr(settings, ours) for ours, theirs in CONFIG_KEYS.items()},
        "head_dim": settings.head_size,
        "max_position_embeddings": seq_len,
    }
    weights = {f"model.{name}": tensor for name, tensor in weights.items()}
    weights["lm_head.weight"] = weights.pop("model.lm_head.weight")
    return config, weights


def our_weights(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix("model."): tensor for name, tensor in stored.items()}


def from_hugging_face(config: dict[str, Any]) -> dict[str, Any] | None:
    """The `[model]` table behind a `config.json`; None for another architecture."""
    if config["model_type"] != "qwen3":
        return None
    return {ours: config[theirs] for ours, theirs in CONFIG_KEYS.items()}
