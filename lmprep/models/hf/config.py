"""Reads a published model's `config.json`, and counts its weights, without torch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from lmprep.errors import LmprepError
from lmprep.models.pretrained import CONFIG_NAME, find_file
from lmprep.storage.files import read_json

Config = dict[str, Any]

# Their logits are the final states times the head, and their weights are counted by formula.
KNOWN_ARCHITECTURES = ("llama", "qwen2", "qwen3", "gpt_neox")

# These say where a model came from, which may be a path, or how its weights were stored.
_NOT_KEPT = ("name_or_path", "auto_map", "custom_pipelines", "dtype", "torch_dtype")


class WeightCounts(NamedTuple):
    parameters: int
    embedding: int  # 0 if the head is tied to it
    head: int


def published_config(pretrained: str, recipe_folder: Path) -> str:
    """The configuration of a folder, a Hub model or an export of either format, as JSON."""
    path = find_file(pretrained, recipe_folder, CONFIG_NAME)
    if path is None:
        raise LmprepError(
            f"model.pretrained: found no {CONFIG_NAME} for {pretrained}; name a folder that "
            "transformers saved, or a Hub model while the Hub is in reach"
        )
    config = read_json(path)
    if isinstance(table := config.get("model"), dict) and "config" in table:
        return str(table["config"])
    if fault := config_fault(config):
        raise LmprepError(f"model.pretrained: {path} {fault}")
    kept = {k: v for k, v in config.items() if k not in _NOT_KEPT and not k.startswith("_")}
    return json.dumps(kept, sort_keys=True)


def config_fault(config: Any) -> str | None:
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        return "has no model_type; name a transformers model, or use `export --format hf`"
    if type(config.get("vocab_size")) is not int:
        return "has no vocab_size; name a language model that reads only text"
    if config.get("quantization_config"):
        return "describes quantized weights, which cannot be trained; name the original model"
    return None


def first_of(config: Config, *keys: str) -> int | None:
    """Architectures spell one size in several ways."""
    return next((config[key] for key in keys if type(config.get(key)) is int), None)


def counts_by_formula(config: Config) -> WeightCounts | None:
    """None for another architecture, or if a size is left to transformers' default."""
    sizes = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    if config["model_type"] not in KNOWN_ARCHITECTURES or not all(map(config.get, sizes)):
        return None
    width, neox = config["hidden_size"], config["model_type"] == "gpt_neox"
    block, last_norm = (_neox_block(config), 2 * width) if neox else (_llama_block(config), width)
    head = config["vocab_size"] * width
    embedding = 0 if config.get("tie_word_embeddings") else head
    body = config["num_hidden_layers"] * block + last_norm
    return WeightCounts(body + embedding + head, embedding, head)


def _neox_block(config: Config) -> int:
    width, ffn_width = config["hidden_size"], config["intermediate_size"]
    attention = 4 * width * (width + config.get("attention_bias", True))
    return attention + 2 * width * ffn_width + ffn_width + width + 4 * width


def _llama_block(config: Config) -> int:
    kind, width = config["model_type"], config["hidden_size"]
    heads, ffn_width = config["num_attention_heads"], config["intermediate_size"]
    head_size = config.get("head_dim") or (128 if kind == "qwen3" else width // heads)
    queries, keys = heads * head_size, (config.get("num_key_value_heads") or heads) * head_size
    count = 2 * width * (queries + keys) + 3 * width * ffn_width + 2 * width
    if kind == "qwen2":
        count += queries + 2 * keys
    elif config.get("attention_bias"):
        count += queries + 2 * keys + width
    if kind == "qwen3":
        count += 2 * head_size
    if kind == "llama" and config.get("mlp_bias"):
        count += 2 * ffn_width + width
    return count
