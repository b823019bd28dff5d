"""Moves `mamba` weights from and to the layout of `transformers.MambaForCausalLM`."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from lmprep.errors import LmprepError
from lmprep.models.mamba.pretrained import CONFIG_KEYS, FIXED_CONFIG, find_file, read_json
from lmprep.models.mamba.settings import MambaSettings

_PREFIX = "backbone."
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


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


def _weight_files(pretrained: str, recipe_folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if path := find_file(pretrained, recipe_folder, name):
            return [path]
        if index := find_file(pretrained, recipe_folder, f"{name}.index.json"):
            # A part that is absent shows up below, as missing weights.
            parts = sorted(set(read_json(index).get("weight_map", {}).values()))
            return [path for part in parts if (path := find_file(pretrained, recipe_folder, part))]
    raise LmprepError(
        f"model.pretrained: {pretrained} has neither {' nor '.join(_WEIGHT_FILES)}; "
        "name a model with its weights"
    )


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise LmprepError(
            f"model.pretrained: {path} is damaged, or holds more than plain tensors; fetch it again"
        ) from error


def load_hugging_face(model: nn.Module, pretrained: str, recipe_folder: Path) -> None:
    """Replace every weight of `model`; the stored ones must match in name and shape."""
    stored: dict[str, Tensor] = {}
    for path in _weight_files(pretrained, recipe_folder):
        stored |= {name.removeprefix(_PREFIX): value for name, value in _read_weights(path).items()}
    if "embedding.weight" in stored:  # as the original checkpoints spell it
        stored["embeddings.weight"] = stored.pop("embedding.weight")
    if (head := stored.pop("lm_head.weight", None)) is not None and not torch.equal(
        head, stored.setdefault("embeddings.weight", head)
    ):
        raise LmprepError(
            f"model.pretrained: the head of {pretrained} differs from its embedding, and the "
            "mamba family ties the two; name a model with a tied head"
        )
    needed = model.state_dict()
    for name in sorted(needed.keys() | stored.keys()):
        ours, theirs = (list(t[name].shape) if name in t else "absent" for t in (needed, stored))
        if ours != theirs:
            raise LmprepError(
                f"model.pretrained: {name} is {theirs} in {pretrained}, but {ours} in this model; "
                "remove the sizes from [model], and check that the download is complete"
            )
    model.load_state_dict(stored)
