"""Finds published Mamba weights and reads their sizes, without torch."""

import json
import re
from pathlib import Path
from typing import Any

from lmprep.errors import LmprepError
from lmprep.storage.hub import download_file

NORM_EPS = 1e-5

# Our key -> its name in `transformers.MambaConfig`, and the value that is meant if it is absent.
CONFIG_KEYS: dict[str, tuple[str, Any]] = {
    "width": ("hidden_size", 768),
    "layers": ("num_hidden_layers", 32),
    "vocab_size": ("vocab_size", 50280),
    "state_size": ("state_size", 16),
    "expand": ("expand", 2),
    "conv_width": ("conv_kernel", 4),
    "dt_rank": ("time_step_rank", "auto"),
    "bias": ("use_bias", False),
    "conv_bias": ("use_conv_bias", True),
}
# Other values of these would be another function, even where the weights have the same shapes.
FIXED_CONFIG = {
    "model_type": "mamba",
    "hidden_act": "silu",
    "layer_norm_epsilon": NORM_EPS,
    "tie_word_embeddings": True,
}
_FIXED_ORIGINAL_CONFIG = {"rms_norm": True, "ssm_cfg": {}, "tie_embeddings": True}

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find_file(pretrained: str, recipe_folder: Path, name: str) -> Path | None:
    """A file of a folder or of a Hub model; None if it has no such file."""
    folder = recipe_folder / Path(pretrained).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    missing = f"model.pretrained: {folder} is not a folder"
    if not _HUB_NAME.fullmatch(pretrained):
        raise LmprepError(f"{missing}; name one, relative to the recipe, or a Hub model")
    return download_file(pretrained, name, not_local=missing, fix="check the name")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise LmprepError(f"model.pretrained: cannot read {path} ({error}); restore it") from None


def pretrained_sizes(pretrained: str, recipe_folder: Path) -> dict[str, Any]:
    """Our keys for the model's `config.json`, in the Hugging Face or the original layout."""
    path = find_file(pretrained, recipe_folder, "config.json")
    if path is None:
        raise LmprepError(
            f"model.pretrained: found no config.json for {pretrained}; name a Mamba model's "
            "folder, or a Hub model while the Hub is in reach"
        )
    config = read_json(path)
    original = "model_type" not in config
    for key, wanted in (_FIXED_ORIGINAL_CONFIG if original else FIXED_CONFIG).items():
        if config.get(key, wanted) != wanted:
            raise LmprepError(
                f"model.pretrained: {path} has {key} = {config[key]!r}, but the mamba family "
                f"needs {wanted!r}; name a first-generation Mamba model"
            )
    if original:
        config = _from_original(config, path)
    return {ours: config.get(theirs, absent) for ours, (theirs, absent) in CONFIG_KEYS.items()}


def _from_original(config: dict[str, Any], path: Path) -> dict[str, Any]:
    try:
        multiple = config.get("pad_vocab_size_multiple", 8)
        return {
            "hidden_size": config["d_model"],
            "num_hidden_layers": config["n_layer"],
            "vocab_size": -(-config["vocab_size"] // multiple) * multiple,
        }
    except (KeyError, TypeError, ZeroDivisionError):
        raise LmprepError(
            f'model.pretrained: {path} has neither model_type = "mamba" nor the numbers d_model, '
            "n_layer and vocab_size; name a Mamba model"
        ) from None
