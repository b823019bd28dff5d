"""Reads the sizes of a published Mamba model, without torch."""

from pathlib import Path
from typing import Any

from lmprep.errors import LmprepError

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


def sizes_in_config(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Our keys for the model's `config.json`, in the Hugging Face or the original layout."""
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
