"""Checkpoints in the three scripts' layouts, and their logits by plain loops over their names."""

import sys
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from tests.models.helpers import attend, turned

WIDTH, HEADS, FFN, LAYERS, WINDOW = 16, 2, 24, 2, 5


def _weights(shapes, block_prefix, block_shapes):
    torch.manual_seed(0)
    for layer in range(LAYERS):
        shapes |= {f"{block_prefix}.{layer}.{name}": size for name, size in block_shapes.items()}
    gains = [name for name in shapes if name.endswith("weight") and len(shapes[name]) == 1]
    return {name: 0.3 * torch.randn(size) + (name in gains) for name, size in shapes.items()}


def _inside(weights, prefix):
    return {n.removeprefix(prefix): t for n, t in weights.items() if n.startswith(prefix)}


def _rms(x, gain, eps):
    return gain * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def _conv(x, kernel):
    """[positions, channels]; the kernel's last tap meets the newest position."""
    lags = kernel[:, 0].flip(1).T
    return torch.stack(
        [sum(tap * x[t - lag] for lag, tap in enumerate(lags[: t + 1])) for t in range(len(x))]
    )


def symboliclight_checkpoint(ids):
    matrices = ["tcam_proj", "out_proj", *(f"sparse_attn.{part}_proj" for part in "qkv")]
    block = {f"tcam.{name}.weight": (WIDTH, WIDTH) for name in matrices}
    block |= {f"{p}.norm.{n}": (WIDTH,) for p in ("tcam", "ffn") for n in ("weight", "bias")}
    block |= {
        "tcam.decay_raw": (HEADS,),
        "tcam.attn_gate": (1,),
        "tcam.sparse_attn.rope.inv_freq": (4,),
        "tcam.sparse_attn._cached_mask": (8, 8),
        "ffn.up.weight": (FFN, WIDTH),
        "ffn.down.weight": (WIDTH, FFN),
    }
    ends = {
        "spike_encoder.frontend.text_embedding.weight": (ids, WIDTH),
        "spike_encoder.norm.weight": (WIDTH,),
        "spike_encoder.norm.bias": (WIDTH,),
        "output_head.output_proj.weight": (ids, WIDTH),
        "output_head.prior_weight": (),
        "output_head.prior_net.0.weight": (WIDTH // 4, WIDTH),
        "output_head.prior_net.2.weight": (ids, WIDTH // 4),
    }
    config = {"sparse_attn_window": WINDOW, "leak_factor": 0.95, "n_global_anchors": 4}
    return {"model": _weights(ends, "blocks", block), "config": config, "spike_encoder_vmem": None}


def _layer_norm(x, w, name):
    return F.layer_norm(x, (WIDTH,), w[f"{name}.weight"], w[f"{name}.bias"])


def _spiking_block(w, spikes, c):
    half, decay = torch.arange(WIDTH // HEADS // 2), w["tcam.decay_raw"].sigmoid()[:, None]
    q, k, v = (
        (c @ w[f"tcam.sparse_attn.{part}_proj.weight"].T).view(len(c), HEADS, -1) for part in "qkv"
    )
    q, k = ([turned(x, t, half, half + len(half)) for t, x in enumerate(xs)] for xs in (q, k))
    m, mixed, gate = 0, [], w["tcam.attn_gate"].sigmoid()
    for t in range(len(c)):
        m = decay * m + (1 - decay) * (w["tcam.tcam_proj.weight"] @ spikes[t]).view(HEADS, -1)
        seen = [j for j in range(t + 1) if spikes[j].any() and (t - j <= WINDOW or j < 4)]
        o = attend(q[t], [k[j] for j in seen], [v[j] for j in seen]) if spikes[t].any() else 0
        mixed.append(gate * o + (1 - gate) * m.flatten())
    c = _layer_norm(c + torch.stack(mixed) @ w["tcam.out_proj.weight"].T, w, "tcam.norm")
    fired = (c @ w["ffn.up.weight"].T >= 1).double()
    c = _layer_norm(c + fired @ w["ffn.down.weight"].T, w, "ffn.norm")
    return (c >= 1).double(), c


def symboliclight_logits(w, row):
    c = _layer_norm(w["spike_encoder.frontend.text_embedding.weight"][row], w, "spike_encoder.norm")
    membrane, spikes = 0, torch.zeros_like(c)
    for t in range(len(row)):
        potential = (0.95 * membrane + c[t]).clamp(-3, 3)
        spikes[t], membrane = potential >= 1, potential * (potential < 1)
    for layer in range(LAYERS):
        spikes, c = _spiking_block(_inside(w, f"blocks.{layer}."), spikes, c)
    head = _inside(w, "output_head.")
    prior = F.gelu(c @ head["prior_net.0.weight"].T) @ head["prior_net.2.weight"].T
    return c @ head["output_proj.weight"].T + head["prior_weight"] * prior


@dataclass
class MambaLMConfig:
    """The script pickles such an object beside the weights."""

    d_model: int = WIDTH

    def __setstate__(self, state):
        sys.exit("code from the checkpoint was run")


def mamba_checkpoint(ids):
    inner = 2 * WIDTH
    block = {
        "norm.weight": (WIDTH,),
        "mixer.A_log": (inner, 3),
        "mixer.D": (inner,),
        "mixer.in_proj.weight": (2 * inner, WIDTH),
        "mixer.conv1d.weight": (inner, 1, 4),
        "mixer.conv1d.bias": (inner,),
        "mixer.x_proj.weight": (1 + 2 * 3, inner),
        "mixer.dt_proj.weight": (inner, 1),
        "mixer.dt_proj.bias": (inner,),
        "mixer.out_proj.weight": (WIDTH, inner),
    }
    ends = {"embedding.weight": (ids, WIDTH), "norm_f.weight": (WIDTH,)}
    weights = _weights(ends, "mamba.layers", block)
    weights["lm_head.weight"] = weights["embedding.weight"]
    return {
        "model": {f"_orig_mod.{name}": tensor for name, tensor in weights.items()},
        "model_args": MambaLMConfig(),
        "config": {"grad_clip": np.float64(0.5)},
        "grad_norm_history": [0.5],
    }


def mamba_logits(w, row):
    x = w["embedding.weight"][row]
    for layer in range(LAYERS):
        b = _inside(w, f"mamba.layers.{layer}.mixer.")
        y = _rms(x, w[f"mamba.layers.{layer}.norm.weight"], 1e-5)
        a, z = (y @ b["in_proj.weight"].T).chunk(2, dim=1)
        u, h, read = F.silu(b["conv1d.bias"] + _conv(a, b["conv1d.weight"])), 0, []
        for now in u:
            delta, into, out_of = (b["x_proj.weight"] @ now).split([1, 3, 3])
            step = F.softplus(b["dt_proj.weight"] @ delta + b["dt_proj.bias"])[:, None]
            h = (-step * b["A_log"].exp()).exp() * h + step * into * now[:, None]
            read.append(h @ out_of + b["D"] * now)
        x = x + (torch.stack(read) * F.silu(z)) @ b["out_proj.weight"].T
    return _rms(x, w["norm_f.weight"], 1e-5) @ w["embedding.weight"].T


_KERNELS = [*(f"attn.conv_{part}" for part in "qkvi"), "mlp.conv_gate"]
_NORMS = "ln1", "ln2", "attn.delta_norm", "attn.intent_norm"
TAPS = 5


def neon_checkpoint(ids):
    block = {f"{name}.conv.weight": (WIDTH, 1, 21) for name in _KERNELS}
    block |= {f"{name}.weight": (WIDTH,) for name in _NORMS}
    block |= {f"attn.{part}_norm.weight": (WIDTH // HEADS,) for part in "qk"}
    block |= {
        "attn.alpha_raw": (WIDTH,),
        "attn.c_attn.weight": (3 * WIDTH, WIDTH),
        "attn.w_delta.weight": (WIDTH, WIDTH),
        "attn.c_proj.weight": (WIDTH, WIDTH),
        "mlp.c_gate_proj.weight": (FFN, WIDTH),
        "mlp.w1.weight": (FFN, WIDTH),
        "mlp.w2.weight": (WIDTH, FFN),
    }
    ends = {"token_emb.weight": (ids, WIDTH), "ln_f.weight": (WIDTH,), "freqs_cos": (256, 4)}
    weights = _weights(ends, "blocks", block)
    weights["head.weight"] = weights["token_emb.weight"]
    for layer in range(LAYERS):
        weights |= {f"blocks.{layer}.{name}.current_k": torch.tensor(TAPS) for name in _KERNELS}
    return {f"_orig_mod.{name}": tensor for name, tensor in weights.items()}


def _neon_block(w, x, z):
    def conv(name, values):
        return _conv(values, w[f"{name}.conv.weight"][..., -TAPS:])

    def norm(name, values):
        return _rms(values, w[f"{name}.weight"], 1e-6)

    y, even = norm("ln1", x), torch.arange(0, WIDTH // HEADS, 2)
    parts = zip("qkv", (y @ w["attn.c_attn.weight"].T).chunk(3, dim=1), strict=True)
    q, k, v = (conv(f"attn.conv_{name}", part).view(len(x), HEADS, -1) for name, part in parts)
    q, k = (
        [turned(value, t, even, even + 1) for t, value in enumerate(norm(name, values))]
        for name, values in (("attn.q_norm", q), ("attn.k_norm", k))
    )
    keep = w["attn.alpha_raw"].sigmoid()
    z = keep * z + (1 - keep) * (norm("attn.delta_norm", y) @ w["attn.w_delta.weight"].T)
    intent = conv("attn.conv_i", norm("attn.intent_norm", z)).sigmoid()
    attended = torch.stack([attend(q[t], k[: t + 1], list(v[: t + 1])) for t in range(len(x))])
    x = x + (intent * attended) @ w["attn.c_proj.weight"].T
    y = norm("ln2", x)
    gate = F.silu(conv("mlp.conv_gate", y) @ w["mlp.c_gate_proj.weight"].T)
    return x + (gate * (y @ w["mlp.w1.weight"].T)) @ w["mlp.w2.weight"].T, z


def neon_logits(w, row):
    x, z = w["token_emb.weight"][row], 0
    for layer in range(LAYERS):
        x, z = _neon_block(_inside(w, f"blocks.{layer}."), x, z)
    return _rms(x, w["ln_f.weight"], 1e-6) @ w["token_emb.weight"].T


SCRIPTS = {
    "symboliclight": (symboliclight_checkpoint, symboliclight_logits),
    "mamba": (mamba_checkpoint, mamba_logits),
    "neon": (neon_checkpoint, neon_logits),
}


def reference_logits(family, checkpoint, row):
    weights = checkpoint.get("model", checkpoint)
    plain = {name.removeprefix("_orig_mod."): tensor.double() for name, tensor in weights.items()}
    return SCRIPTS[family][1](plain, row)
