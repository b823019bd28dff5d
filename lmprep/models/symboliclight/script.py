"""The `latest.pt` of the SymbolicLight script, and the released weights."""

from typing import Any

from lmprep.models.script_checkpoints import count_blocks
from lmprep.models.symboliclight.model import ANCHORS, ROPE_BASE
from lmprep.models.symboliclight.spikes import LEAK, THRESHOLD
from lmprep.models.weights import Weights

_IN_A_BLOCK = {
    "tcam.tcam_proj": "decay_in",
    "tcam.decay_raw": "decay_logit",
    "tcam.sparse_attn.q_proj": "attention.q",
    "tcam.sparse_attn.k_proj": "attention.k",
    "tcam.sparse_attn.v_proj": "attention.v",
    "tcam.attn_gate": "attention.gate",
    "tcam.out_proj": "out",
    "tcam.norm": "mix_norm",
    "ffn.up": "up",
    "ffn.down": "down",
    "ffn.norm": "ffn_norm",
}
RENAMES = {
    ".*(inv_freq|_cached_mask|v_mem)$": None,
    "spike_encoder.frontend.text_embedding": "embedding",
    "spike_encoder.norm": "norm",
    **{rf"(blocks\.\d+\.){theirs}": rf"\1{ours}" for theirs, ours in _IN_A_BLOCK.items()},
    "output_head.output_proj": "head.out",
    "output_head.prior_net.0": "head.prior_in",
    "output_head.prior_net.2": "head.prior_out",
    "output_head.log_prior": "head.prior_bias",
    "output_head.prior_weight": "head.prior_scale",
}
# Other values of these would be another function, with weights of the same shapes.
_FIXED_CONFIG = {
    "spike_threshold": THRESHOLD,
    "leak_factor": LEAK,
    "rope_theta": ROPE_BASE,
    "n_global_anchors": ANCHORS,
}


def _has_attention(weights: Weights) -> bool:
    return "blocks.0.attention.q.weight" in weights


def sizes(weights: Weights, config: dict[str, Any]) -> dict[str, Any]:
    for key, wanted in _FIXED_CONFIG.items():
        if config.get(key, wanted) != wanted:
            raise ValueError(f"its {key} is {config[key]!r}, not {wanted!r}")
    vocab_size, width = weights["embedding.weight"].shape
    learns_scale = "head.prior_scale" in weights  # as the 0.8B model does, and not the 194M one
    return {
        "vocab_size": vocab_size,
        "width": width,
        "layers": count_blocks(weights, "blocks"),
        "heads": len(weights["blocks.0.decay_logit"]),
        "ffn_width": len(weights["blocks.0.up.weight"]),
        "window": config.get("sparse_attn_window", 512 if learns_scale else 256),
        "dropout": config.get("dropout", 0.1),
        "attention": _has_attention(weights),
        "prior": "static" if "head.prior_bias" in weights else "dynamic",
        "learn_prior_scale": learns_scale,
        "encoder": "topk" if config.get("use_topk_mask") else "membrane",
        "topk_sparsity": config.get("topk_sparsity", 0.89),
    }


def adjusted(weights: Weights) -> Weights:
    """Without attention the script still keeps each block's gate, unused."""
    return {
        name: tensor.reshape(1) if name == "head.prior_scale" else tensor
        for name, tensor in weights.items()
        if _has_attention(weights) or not name.endswith("attention.gate")
    }
