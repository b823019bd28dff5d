"""SymbolicLight: spikes feed a decaying average, beside windowed attention on the dense stream."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmprep.models.base import IGNORE, LanguageModel, ModelInput, ModelOutput, Role
from lmprep.models.shared.decoding import Memory
from lmprep.models.shared.layers import (
    at_least_fp32,
    merge_heads,
    rope_angles,
    rotate_halves,
    split_heads,
)
from lmprep.models.shared.loss import head_loss
from lmprep.models.symboliclight.settings import SymbolicLightSettings
from lmprep.models.symboliclight.spikes import membrane_spikes, spike, topk_spikes

ANCHORS = 4  # the first positions, which every later one may attend to
ROPE_BASE = 10_000.0
PRIOR_SCALE = 0.1
DECAY_CHUNK = 64
HEAD_WEIGHTS = "head.out.weight", "head.prior_out.weight"


@dataclass
class SpikingCache:
    position: int
    membrane: Tensor | None
    memories: list[Memory]


def _powers(log_base: Tensor, size: int) -> Tensor:
    """[heads, size, size]: base^(i - j) on and below the diagonal, 0 above it."""
    steps = torch.arange(size, device=log_base.device)
    return (log_base[:, None, None] * (steps[:, None] - steps).clamp(min=0)).exp().tril()


def decaying_average(z: Tensor, logit: Tensor, start: Tensor | None = None) -> Tensor:
    """`m = λ m + (1 - λ) z` along [rows, heads, positions, size], λ being each head's σ(logit).

    One matrix product averages inside the chunks, and a second links their ends.
    """
    logit = logit.to(at_least_fp32(logit.dtype))
    log_decay, positions = F.logsigmoid(logit), z.shape[2]
    size = min(DECAY_CHUNK, positions)
    chunks = F.pad(z, (0, 0, 0, -positions % size)).unflatten(2, (-1, size))
    weights = _powers(log_decay, size) * (-logit).sigmoid()[:, None, None]
    inside = weights[:, None].to(z.dtype) @ chunks
    first = torch.zeros_like(z[:, :, :1]) if start is None else start
    ends = torch.cat((first, inside[:, :, :-1, -1]), dim=2)
    before = _powers(log_decay * size, ends.shape[2]).to(z.dtype) @ ends
    fading = (log_decay[:, None] * torch.arange(1, size + 1, device=z.device)).exp()
    average = inside + fading[:, None, :, None].to(z.dtype) * before.unsqueeze(3)
    return average.flatten(2, 3)[:, :, :positions]


class WindowedAttention(nn.Module):
    """Only positions with a spike take part, as queries or as keys."""

    def __init__(self, settings: SymbolicLightSettings) -> None:
        super().__init__()
        self.heads, self.window = settings.heads, settings.window
        self.q, self.k, self.v = (
            nn.Linear(settings.width, settings.width, bias=False) for _ in range(3)
        )
        self.gate = nn.Parameter(torch.zeros(1))  # attention's share against the decay path

    def _remember(self, memory: Memory, **new: Tensor) -> list[Tensor]:
        """Each tensor after its earlier positions; keeps the anchors and the window of each."""
        joined = []
        for name, tensor in new.items():
            whole = torch.cat((memory[name], tensor), dim=2) if name in memory else tensor
            recent = whole[:, :, ANCHORS:][:, :, -self.window :]
            memory[name] = torch.cat((whole[:, :, :ANCHORS], recent), dim=2)
            joined.append(whole)
        return joined

    def forward(
        self, x: Tensor, active: Tensor, positions: Tensor, memory: Memory | None
    ) -> Tensor:
        q, k, v = (split_heads(layer(x), self.heads) for layer in (self.q, self.k, self.v))
        rope = rope_angles(positions, q.shape[-1], ROPE_BASE, q.dtype)
        q, k = rotate_halves(q, rope), rotate_halves(k, rope)
        places, open_keys = positions[None, None], active[:, None]
        if memory is not None:
            k, v, places, open_keys = self._remember(
                memory, keys=k, values=v, places=places, active=open_keys
            )
        distance = positions[:, None] - places
        in_reach = (distance >= 0) & ((distance <= self.window) | (places < ANCHORS))
        # Every query sees itself, so no softmax is empty; an inactive one is zeroed afterwards.
        mask = in_reach & (open_keys | (distance == 0))
        attended = F.scaled_dot_product_attention(q, k, v, mask[:, None])
        return merge_heads(attended) * active[..., None]


class SpikingBlock(nn.Module):
    def __init__(self, settings: SymbolicLightSettings) -> None:
        super().__init__()
        width, self.silent_gradient = settings.width, settings.silent_gradient
        self.decay_in = nn.Linear(width, width, bias=False)
        self.decay_logit = nn.Parameter(torch.full((settings.heads,), 3.0))
        self.attention = WindowedAttention(settings) if settings.attention else None
        self.out = nn.Linear(width, width, bias=False)
        self.mix_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, settings.ffn_width, bias=False)
        self.down = nn.Linear(settings.ffn_width, width, bias=False)
        self.ffn_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(
        self, spikes: Tensor, x: Tensor, positions: Tensor, memory: Memory | None
    ) -> tuple[Tensor, Tensor]:
        active = spikes.detach().amax(-1) > 0
        if not self.silent_gradient:
            spikes = spikes * active[..., None]  # the same values, but no gradient where none fired
        z = split_heads(self.decay_in(spikes), len(self.decay_logit))
        average = decaying_average(z, self.decay_logit, (memory or {}).get("average"))
        if memory is not None:
            memory["average"] = average[:, :, -1:]
        mixed = merge_heads(average)
        if self.attention is not None:
            attended = self.attention(x, active, positions, memory)
            mixed = mixed.lerp(attended, self.attention.gate.sigmoid().to(mixed.dtype))
        x = self.mix_norm(x + self.out(self.dropout(mixed)))
        x = self.ffn_norm(x + self.down(self.dropout(spike(self.up(x)))))
        return spike(x), x


class Head(nn.Module):
    """The output matrix and the prior, side by side, so that one product gives the logits."""

    def __init__(self, settings: SymbolicLightSettings, vocab_size: int) -> None:
        super().__init__()
        self.out = nn.Linear(settings.width, vocab_size, bias=False)
        self.dynamic = settings.prior == "dynamic"
        if self.dynamic:
            self.prior_in = nn.Linear(settings.width, settings.width // 4, bias=False)
            self.prior_out = nn.Linear(settings.width // 4, vocab_size, bias=False)
        else:
            self.prior_bias = nn.Parameter(torch.zeros(vocab_size))
        learned = settings.learn_prior_scale
        self.prior_scale = nn.Parameter(torch.full((1,), PRIOR_SCALE)) if learned else PRIOR_SCALE

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Features and a weight, whose product is the logits."""
        if self.dynamic:
            prior, weight = F.gelu(self.prior_in(x)), self.prior_out.weight
        else:
            prior, weight = torch.ones_like(x[..., :1]), self.prior_bias[:, None]
        features = torch.cat((x, (self.prior_scale * prior).to(x.dtype)), dim=-1)
        return features, torch.cat((self.out.weight, weight), dim=1)


class SymbolicLight(LanguageModel):
    settings: SymbolicLightSettings

    def __init__(self, settings: SymbolicLightSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.embedding = nn.Embedding(vocab_size, settings.width)
        self.norm = nn.LayerNorm(settings.width)
        self.blocks = nn.ModuleList(SpikingBlock(settings) for _ in range(settings.layers))
        self.head = Head(settings, vocab_size)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def _encode(self, x: Tensor, cache: SpikingCache | None) -> Tensor:
        if self.settings.encoder == "topk":
            share = 1 - Fraction(str(self.settings.topk_sparsity))
            return topk_spikes(x, max(1, math.floor(share * self.settings.width)))
        spikes, membrane = membrane_spikes(x, cache.membrane if cache else None)
        if cache:
            cache.membrane = membrane
        return spikes

    def _hidden(
        self, input_ids: Tensor, cache: SpikingCache | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The last states, and each position's share of spikes after the encoder and each block."""
        x = self.norm(self.embedding(input_ids))
        spikes = self._encode(x, cache)
        positions = torch.arange(x.shape[1], device=x.device) + (cache.position if cache else 0)
        firing = [spikes.detach().mean(-1, dtype=torch.float32)]
        for number, block in enumerate(self.blocks):
            spikes, x = block(spikes, x, positions, cache.memories[number] if cache else None)
            firing.append(spikes.detach().mean(-1, dtype=torch.float32))
        return x, firing

    def score(self, rows: ModelInput) -> ModelOutput:
        x, firing = self._hidden(rows.input_ids)
        features, head = self.head(x)
        output = head_loss(features, head, rows.target_ids, self.z_loss, compiled=self.compile_loss)
        real = (rows.target_ids != IGNORE).float()
        silent, count = ((1 - torch.stack(firing)) * real).sum((1, 2)), real.sum()
        names = ["sparsity", *(f"sparsity_block_{n}" for n in range(1, len(firing)))]
        stats = {name: (value, count) for name, value in zip(names, silent, strict=True)}
        return output._replace(stats=stats)

    def logits(self, input_ids: Tensor) -> Tensor:
        return F.linear(*self.head(self._hidden(input_ids)[0]))

    def decode(
        self, input_ids: Tensor, cache: SpikingCache | None = None
    ) -> tuple[Tensor, SpikingCache]:
        past = cache or SpikingCache(0, None, [{} for _ in self.blocks])
        cache = replace(past, memories=[dict(memory) for memory in past.memories])
        x, _ = self._hidden(input_ids, cache)
        cache.position += input_ids.shape[1]
        return F.linear(*self.head(x[:, -1])), cache

    def roles(self) -> dict[str, Role]:
        roles = super().roles()
        roles |= {name: "head" for name in roles if name in HEAD_WEIGHTS}
        return roles | {"embedding.weight": "embedding"}


def build(
    settings: SymbolicLightSettings, *, vocab_size: int, seq_len: int, eod_id: int | None
) -> SymbolicLight:
    return SymbolicLight(settings, settings.padded(vocab_size))
