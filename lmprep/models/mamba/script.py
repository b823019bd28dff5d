"""The `ckpt.pt` of the chess script, which holds the `MambaLM` of mamba.py."""

from typing import Any

from lmprep.models.script_checkpoints import count_blocks, without_tied_head
from lmprep.models.weights import Weights

RENAMES = {r"embedding\.": "embeddings.", r"mamba\.": ""}


def sizes(weights: Weights, config: dict[str, Any]) -> dict[str, Any]:
    vocab_size, width = weights["embeddings.weight"].shape
    inner, state_size = weights["layers.0.mixer.A_log"].shape
    return {
        "vocab_size": vocab_size,
        "width": width,
        "layers": count_blocks(weights, "layers"),
        "state_size": state_size,
        "expand": inner // width,
        "conv_width": weights["layers.0.mixer.conv1d.weight"].shape[-1],
        "dt_rank": weights["layers.0.mixer.dt_proj.weight"].shape[-1],
        "bias": "layers.0.mixer.in_proj.bias" in weights,
        "conv_bias": "layers.0.mixer.conv1d.bias" in weights,
    }


def adjusted(weights: Weights) -> Weights:
    return without_tied_head(weights, "lm_head.weight", "embeddings.weight")
