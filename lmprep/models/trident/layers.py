"""The layers of `trident`: a recurrent block over patches, and a decoder layer over bytes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmprep.models.shared.layers import RMSNorm, at_least_fp32, merge_heads, split_heads
from lmprep.models.trident.settings import TridentSettings


def matrix(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.02 * scale)
    return layer


def _residual_scale(settings: TridentSettings) -> float:
    return 1 / math.sqrt(2 * (settings.layers + settings.decoder_layers))


class Mlp(nn.Module):
    def __init__(self, settings: TridentSettings) -> None:
        super().__init__()
        self.norm = RMSNorm(settings.width)
        self.up = matrix(settings.width, 4 * settings.width)
        self.down = matrix(4 * settings.width, settings.width, _residual_scale(settings))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.norm(x))))


@torch.compiler.disable  # the number of chunks changes with every batch
def memory_scan(
    q: Tensor, k: Tensor, v: Tensor, log_keep: Tensor, memory: Tensor, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """`S = keep * S + k vᵀ` along [rows, heads, patches, ...]; gives each `Sᵀ q` and the last S."""
    reads = []
    chunks = (tensor.split(chunk_size, dim=2) for tensor in (q, k, v, log_keep[..., None]))
    with torch.autocast(q.device.type, enabled=False):
        for queries, keys, values, log_keeps in zip(*chunks, strict=True):
            faded = log_keeps.cumsum(2)
            # The upper triangle is cleared before `exp`, where it would overflow.
            weights = (faded - faded.mT).tril().exp() * (queries @ keys.mT).tril()
            reads.append(faded.exp() * (queries @ memory) + weights @ values)
            total = faded[:, :, -1:]
            memory = total.exp() * memory + (keys * (total - faded).exp()).mT @ values
    return torch.cat(reads, dim=2), memory


class CoreBlock(nn.Module):
    """Each head writes patches into a fading matrix, and reads from it."""

    def __init__(self, settings: TridentSettings) -> None:
        super().__init__()
        self.settings = settings
        width, heads = settings.width, settings.heads
        self.norm = RMSNorm(width)
        self.q = matrix(width, heads * settings.key_width)
        self.k = matrix(width, heads * settings.key_width)
        self.v = matrix(width, heads * settings.value_width)
        self.retention = matrix(width, heads)
        self.retention_bias = nn.Parameter(torch.linspace(0, 5, heads))
        self.read_norm = RMSNorm(settings.value_width)
        self.out = matrix(heads * settings.value_width, width, _residual_scale(settings))
        self.mlp = Mlp(settings)

    def forward(self, x: Tensor, real: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """`real` [rows, patches] is false for padding, which leaves the memory as it is."""
        y, exact, real = self.norm(x), at_least_fp32(x.dtype), real[:, None]
        q, k, v = (
            split_heads(layer(y), self.settings.heads).to(exact)
            for layer in (self.q, self.k, self.v)
        )
        lost = (-(self.retention(y).to(exact) + self.retention_bias)).sigmoid().mT
        log_keep = torch.log1p((self.settings.min_retention - 1) * lost * real)
        q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1) * real[..., None]
        read, memory = memory_scan(q, k, v, log_keep, memory.to(exact), self.settings.chunk_size)
        x = x + self.out(merge_heads(self.read_norm(read)).to(x.dtype))
        return x + self.mlp(x), memory


class DecoderLayer(nn.Module):
    """Attends to the embeddings of the latest `ring` symbols, so decoding needs no cache."""

    def __init__(self, settings: TridentSettings) -> None:
        super().__init__()
        width, heads = settings.width, settings.heads
        self.norm = RMSNorm(width)
        self.q = matrix(width, width)
        self.k = matrix(settings.code_width, width)
        self.v = matrix(settings.code_width, width)
        slopes = 2.0 ** (-8 * torch.arange(heads) / heads)
        self.lag_bias = nn.Parameter(-slopes[:, None] * torch.arange(settings.ring))
        self.out = matrix(width, width, _residual_scale(settings))
        self.mlp = Mlp(settings)

    def _band(self) -> Tensor:
        """[heads, ring, 2 ring]: the bias from a block of queries to it and the block before."""
        ring = self.lag_bias.shape[1]
        places = torch.arange(2 * ring, device=self.lag_bias.device)
        lags = places[ring:, None] - places
        bias = self.lag_bias.index_select(1, lags.clamp(0, ring - 1).flatten())
        return bias.unflatten(1, lags.shape).masked_fill((lags < 0) | (lags >= ring), -math.inf)

    def forward(self, x: Tensor, codes: Tensor) -> Tensor:
        """`codes` are the embeddings of `ring` earlier symbols, then those of x's positions."""
        (heads, ring), (rows, positions, _) = self.lag_bias.shape, x.shape

        def blocks(tensor: Tensor) -> Tensor:
            return F.pad(tensor, (0, 0, 0, -positions % ring)).unflatten(1, (-1, ring))

        def pairs(tensor: Tensor) -> Tensor:
            return torch.cat((tensor[:, :-1], tensor[:, 1:]), dim=2)

        codes = blocks(codes)
        parts = blocks(self.q(self.norm(x))), pairs(self.k(codes)), pairs(self.v(codes))
        q, k, v = (split_heads(part.flatten(0, 1), heads) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, self._band()[None].to(q.dtype))
        x = x + self.out(
            merge_heads(attended).unflatten(0, (rows, -1)).flatten(1, 2)[:, :positions]
        )
        return x + self.mlp(x)
