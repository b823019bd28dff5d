"""The `latest.pth` and `neon230_final.pth` of the Neon230 script."""

from typing import Any

import torch

from lmprep.models.script_checkpoints import count_blocks, without_tied_head
from lmprep.models.weights import Weights

_IN_A_BLOCK = {
    "ln1": "attention_norm",
    "attn.c_attn": "qkv",
    "attn.w_delta": "delta",
    "attn.alpha_raw": "retention",
    "attn.c_proj": "out",
    "attn.conv_i.conv.weight": "intent_conv.taps",
    "ln2": "ffn_norm",
    "mlp.conv_gate.conv.weight": "gate_conv.taps",
    "mlp.c_gate_proj": "gate",
    "mlp.w1": "up",
    "mlp.w2": "down",
}
RENAMES = {
    "freqs_": None,
    "token_emb": "embedding",
    "ln_f": "norm",
    **{rf"(blocks\.\d+\.){theirs}": rf"\1{ours}" for theirs, ours in _IN_A_BLOCK.items()},
    r"(blocks\.\d+\.)attn\.": r"\1",
}


def sizes(weights: Weights, config: dict[str, Any]) -> dict[str, Any]:
    vocab_size, width = weights["embedding.weight"].shape
    return {
        "vocab_size": vocab_size,
        "width": width,
        "layers": count_blocks(weights, "blocks"),
        "heads": width // len(weights["blocks.0.q_norm.weight"]),
        "ffn_width": len(weights["blocks.0.up.weight"]),
    }


def adjusted(weights: Weights) -> Weights:
    """There, q, k and v have a kernel each, and a kernel's last tap is the newest position's."""
    weights = without_tied_head(weights, "head.weight", "embedding.weight")
    in_use = {int(weights.pop(name)) for name in list(weights) if name.endswith(".current_k")}
    if len(in_use) != 1:
        raise ValueError("its kernels have no single current_k")
    width = in_use.pop()
    for block in range(count_blocks(weights, "blocks")):
        kernels = [weights.pop(f"blocks.{block}.conv_{part}.conv.weight") for part in "qkv"]
        weights[f"blocks.{block}.qkv_conv.taps"] = torch.cat(kernels)
    for name in [name for name in weights if name.endswith(".taps")]:
        weights[name] = weights[name].squeeze(1).flip(1)
        weights[name][:, width:] = 0  # masked there; growth must not change the function
    return weights | {"kernel_width": torch.tensor(width)}
