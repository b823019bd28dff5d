"""Toy models, in float64 and with noise on every weight."""

import json
import random

import torch

from lmprep.models.building import build_model
from lmprep.models.registry import resolve_model

TIED_NET = """
from torch import nn
def build(config, vocab_size, seq_len):
    net = nn.Sequential(nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size))
    net[1].weight = net[0].weight
    return net
"""
TOY = {
    "symboliclight": {"width": 16, "layers": 2, "heads": 2, "ffn_width": 24, "window": 5},
    "mamba": {"width": 16, "layers": 2, "state_size": 4},
    "neon": {"width": 16, "layers": 2, "heads": 2, "ffn_width": 24},
    "trident": {
        "width": 16,
        "layers": 2,
        "heads": 2,
        "key_width": 5,
        "value_width": 6,
        "decoder_layers": 2,
        "code_width": 4,
        "max_patch_bytes": 4,
        "patch_bits": 24,
        "ring": 6,
        "chunk_size": 3,
        "max_rounds": 4,
        "rounds": "adaptive",
    },
}
VOCAB = 257
HF_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
WORDS = [
    "the",
    "of",
    "a",
    "model",
    "reads",
    "every",
    "byte",
    "and",
    "learns",
    "which",
    "is",
    "next",
]


def texts(count, seed, words=30):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(3, words))) + "." for _ in range(count)]


def least_table(family):
    """The shortest `[model]` of a family. `hf` has no sizes of its own."""
    config = json.dumps({"model_type": "gpt_neox", **HF_SIZES})
    return {"family": family} | ({"config": config, "from_scratch": True} if family == "hf" else {})


def fresh_model(family, *, token_ids=VOCAB, seq_len=256, **keys):
    torch.manual_seed(0)
    settings = resolve_model(least_table(family) | keys)
    return build_model(settings, vocab_size=token_ids, seq_len=seq_len, eod_id=256)


def toy_model(family, *, noise=0.3, **keys):
    """Several weights start as identities or zeros, which would hide a leak or a wrong formula."""
    sizes = {"width": 16, "layers": 2, "heads": 2} if family == "gpt" else TOY.get(family, {})
    model = fresh_model(family, **sizes | keys).double().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(noise * torch.randn_like(parameter))
    model.grow(1, 1)
    return model


def random_ids(rows, positions, seed=1):
    return torch.randint(VOCAB, (rows, positions), generator=torch.Generator().manual_seed(seed))


def close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def decoded(model, ids, sizes):
    """The logits after each piece of `ids`, and the positions that they belong to."""
    cache, logits = None, []
    for piece in ids.split(sizes, dim=1):
        last, cache = model.decode(piece, cache)
        logits.append(last)
    ends = torch.tensor([piece.shape[1] for piece in ids.split(sizes, dim=1)]).cumsum(0) - 1
    return torch.stack(logits, dim=1), ends


def rms(x, norm, eps=1e-6):
    return norm.weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def turned(x, position, first, second):
    """RoPE on one position's [heads, size]; pair i is the channels `first[i]` and `second[i]`."""
    size = x.shape[-1]
    angles = position * 10_000.0 ** (-2 * torch.arange(size // 2, dtype=x.dtype) / size)
    pairs = torch.complex(x[:, first], x[:, second]) * torch.polar(torch.ones_like(angles), angles)
    result = torch.empty_like(x)
    result[:, first], result[:, second] = pairs.real, pairs.imag
    return result


def attend(query, keys, values, bias=0.0):
    """One position's [heads, size] against lists of keys and values of that shape."""
    scores = torch.stack([(query * key).sum(-1) for key in keys], dim=1) / query.shape[-1] ** 0.5
    return torch.einsum("hj,jhd->hd", (scores + bias).softmax(-1), torch.stack(values)).flatten()
