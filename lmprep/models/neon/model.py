"""Neon: attention gated by an average over depth, and convolutions that widen during training."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmprep.models.base import LanguageModel, ModelInput, ModelOutput, Role
from lmprep.models.neon.settings import NeonSettings
from lmprep.models.shared.convolution import depthwise_conv, with_history
from lmprep.models.shared.decoding import Context, Memory, extended, remember
from lmprep.models.shared.layers import (
    RMSNorm,
    Rope,
    merge_heads,
    rope_angles,
    rotate_neighbours,
    split_heads,
)
from lmprep.models.shared.loss import head_loss

ROPE_BASE = 10_000.0


class GrowingConv(nn.Module):
    """Starts as the identity. Taps not yet in use get no gradient, so they stay at exactly 0."""

    def __init__(self, name: str, channels: int, widest: int) -> None:
        super().__init__()
        self.name = name
        # Not an argument, which `torch.compile` would make symbolic: a kernel's size cannot be.
        self.width = 1
        self.taps = nn.Parameter(torch.zeros(channels, widest))  # indexed by lag
        nn.init.ones_(self.taps[:, 0])

    def forward(self, x: Tensor, memory: Memory | None = None) -> Tensor:
        if self.width == 1:
            return x * self.taps[:, 0].to(x.dtype)
        x = with_history(x, (memory or {}).get(self.name), self.width - 1)
        if memory is not None:
            memory[self.name] = x
        return depthwise_conv(x, self.taps[:, : self.width].flip(1))


class NeonBlock(nn.Module):
    def __init__(self, settings: NeonSettings) -> None:
        super().__init__()
        width, widest = settings.width, settings.widest_kernel
        self.heads = settings.heads
        self.attention_norm = RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.qkv_conv = GrowingConv("qkv", 3 * width, widest)
        self.q_norm = RMSNorm(width // self.heads)
        self.k_norm = RMSNorm(width // self.heads)
        self.delta_norm = RMSNorm(width)
        self.delta = nn.Linear(width, width, bias=False)
        self.retention = nn.Parameter(torch.zeros(width))
        self.intent_norm = RMSNorm(width)
        self.intent_conv = GrowingConv("intent", width, widest)
        self.out = nn.Linear(width, width, bias=False)
        self.ffn_norm = RMSNorm(width)
        self.gate_conv = GrowingConv("gate", width, widest)
        self.gate = nn.Linear(width, settings.ffn_width, bias=False)
        self.up = nn.Linear(width, settings.ffn_width, bias=False)
        self.down = nn.Linear(settings.ffn_width, width, bias=False)

    def _attend(self, qkv: Tensor, rope: Rope, memory: Memory | None) -> Tensor:
        q, k, v = split_heads(qkv, 3 * self.heads).chunk(3, dim=1)
        q, k = rotate_neighbours(self.q_norm(q), rope), rotate_neighbours(self.k_norm(k), rope)
        mask = None
        if memory is not None:
            k, v = remember(memory, k, v)
        if k.shape[2] > q.shape[2]:
            positions = torch.arange(k.shape[2], device=k.device)
            mask = positions[-q.shape[2] :, None] >= positions
        return merge_heads(F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None))

    def forward(
        self, x: Tensor, intent: Tensor, rope: Rope, memory: Memory | None
    ) -> tuple[Tensor, Tensor]:
        y = self.attention_norm(x)
        attended = self._attend(self.qkv_conv(self.qkv(y), memory), rope, memory)
        keep = self.retention.sigmoid()
        intent = keep * intent + (1 - keep) * self.delta(self.delta_norm(y))
        x = x + self.out(self.intent_conv(self.intent_norm(intent), memory).sigmoid() * attended)
        y = self.ffn_norm(x)
        return x + self.down(F.silu(self.gate(self.gate_conv(y, memory))) * self.up(y)), intent


class Neon(LanguageModel):
    settings: NeonSettings
    kernel_width: Tensor  # a buffer, so that it is saved and restored with the weights

    def __init__(self, settings: NeonSettings, vocab_size: int, seq_len: int) -> None:
        super().__init__()
        self.settings, self.seq_len = settings, seq_len
        self.embedding = nn.Embedding(vocab_size, settings.width)
        self.blocks = nn.ModuleList(NeonBlock(settings) for _ in range(settings.layers))
        self.norm = RMSNorm(settings.width)
        self.register_buffer("kernel_width", torch.tensor(1))
        nn.init.uniform_(self.embedding.weight, -(settings.width**-0.5), settings.width**-0.5)

    def _hidden(
        self, input_ids: Tensor, start: int = 0, memories: list[Memory] | None = None
    ) -> Tensor:
        """The final states of the positions from `start` on; `memories` hold those before."""
        width = int(self.kernel_width)
        for module in self.modules():
            if isinstance(module, GrowingConv):
                module.width = width
        x = self.embedding(input_ids[:, start:])
        positions = torch.arange(start, input_ids.shape[1], device=x.device)
        rope = rope_angles(positions, x.shape[-1] // self.settings.heads, ROPE_BASE, x.dtype)
        intent = torch.zeros_like(x)
        for number, block in enumerate(self.blocks):
            x, intent = block(x, intent, rope, memories[number] if memories else None)
        return self.norm(x)

    def score(self, rows: ModelInput) -> ModelOutput:
        hidden, head = self._hidden(rows.input_ids), self.embedding.weight
        output = head_loss(hidden, head, rows.target_ids, self.z_loss, compiled=self.compile_loss)
        taps = self.kernel_width.float()
        return output._replace(stats={"kernel_width": (taps, torch.ones_like(taps))})

    def logits(self, input_ids: Tensor) -> Tensor:
        return F.linear(self._hidden(input_ids), self.embedding.weight)

    def decode(self, input_ids: Tensor, cache: Context | None = None) -> tuple[Tensor, Context]:
        context, start = extended(cache, input_ids, self.seq_len, len(self.blocks))
        hidden = self._hidden(context.input_ids, start, context.memories)
        return F.linear(hidden[:, -1], self.embedding.weight), context

    def roles(self) -> dict[str, Role]:
        roles = super().roles()
        roles |= {name: "other" for name in roles if name.endswith(".taps")}
        return roles | {"embedding.weight": "embedding"}

    def grow(self, steps_done: int, total_steps: int) -> str | None:
        before, due = int(self.kernel_width), self.settings.kernel_width(steps_done, total_steps)
        if due <= before:
            return None
        self.kernel_width.fill_(due)
        return f"kernels grew from {before} to {due} taps"


def build(settings: NeonSettings, *, vocab_size: int, seq_len: int, eod_id: int | None) -> Neon:
    return Neon(settings, settings.padded(vocab_size), seq_len)
