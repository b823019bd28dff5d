"""The default family: a pre-norm decoder with the shape and the arithmetic of Qwen3."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmprep.errors import LmprepError
from lmprep.models.base import LanguageModel, Output, Role
from lmprep.models.gpt.settings import GptSettings
from lmprep.models.shared.layers import (
    RMSNorm,
    Rope,
    merge_heads,
    rope_angles,
    rotate_halves,
    split_heads,
)
from lmprep.models.shared.loss import head_loss

NORM_EPS = 1e-6


@dataclass(frozen=True)
class Cache:
    input_ids: Tensor  # the context so far
    memories: list[list[Tensor]]  # for each block, the keys and values of that context


class Attention(nn.Module):
    def __init__(self, settings: GptSettings) -> None:
        super().__init__()
        self.heads, self.kv_heads = settings.heads, settings.kv_heads
        width, kv_width = settings.width, settings.kv_heads * settings.head_size
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, kv_width, bias=False)
        self.v_proj = nn.Linear(width, kv_width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.q_norm = RMSNorm(settings.head_size, NORM_EPS)
        self.k_norm = RMSNorm(settings.head_size, NORM_EPS)
        nn.init.zeros_(self.o_proj.weight)

    def forward(
        self, x: Tensor, rope: Rope, mask: Tensor | None, memory: list[Tensor] | None
    ) -> Tensor:
        # Heads move ahead of positions only at the end, so that each step reads memory in order.
        q = self.q_norm(self.q_proj(x).unflatten(-1, (self.heads, -1)))
        k = self.k_norm(self.k_proj(x).unflatten(-1, (self.kv_heads, -1)))
        q, k = rotate_halves(q, rope).transpose(1, 2), rotate_halves(k, rope).transpose(1, 2)
        v = split_heads(self.v_proj(x), self.kv_heads)
        if memory:
            k, v = torch.cat((memory[0], k), dim=2), torch.cat((memory[1], v), dim=2)
        if memory is not None:
            memory[:] = k, v
        mixed = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=self.kv_heads < self.heads
        )
        return self.o_proj(merge_heads(mixed))


class FeedForward(nn.Module):
    def __init__(self, settings: GptSettings) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(settings.width, settings.ffn_width, bias=False)
        self.up_proj = nn.Linear(settings.width, settings.ffn_width, bias=False)
        self.down_proj = nn.Linear(settings.ffn_width, settings.width, bias=False)
        nn.init.zeros_(self.down_proj.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, settings: GptSettings) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(settings.width, NORM_EPS)
        self.self_attn = Attention(settings)
        self.post_attention_layernorm = RMSNorm(settings.width, NORM_EPS)
        self.mlp = FeedForward(settings)

    def forward(
        self, x: Tensor, rope: Rope, mask: Tensor | None, memory: list[Tensor] | None
    ) -> Tensor:
        """When decoding, `memory` holds earlier keys and values and is given the new ones."""
        x = x + self.self_attn(self.input_layernorm(x), rope, mask, memory)
        return x + self.mlp(self.post_attention_layernorm(x))


class Gpt(LanguageModel):
    """Parameters are named as in `Qwen3ForCausalLM`, less its `model.` prefix."""

    def __init__(
        self, settings: GptSettings, vocab_size: int, seq_len: int, restart_after: int | None
    ) -> None:
        super().__init__()
        self.settings, self.seq_len, self.restart_after = settings, seq_len, restart_after
        self.embed_tokens = nn.Embedding(vocab_size, settings.width)
        self.layers = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = RMSNorm(settings.width, NORM_EPS)
        self.lm_head = nn.Linear(settings.width, vocab_size, bias=False)
        nn.init.zeros_(self.lm_head.weight)

    def _mask(self, input_ids: Tensor, start: int) -> Tensor | None:
        """Which keys each query from `start` on may see; None is the plain causal mask."""
        if self.restart_after is None and not start:
            return None
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        mask = positions[start:, None] >= positions
        if self.restart_after is None:
            return mask
        # RoPE sees only distances, so hiding earlier documents restarts the positions too.
        ends = (input_ids == self.restart_after).long()
        document = (ends.cumsum(1) - ends)[:, None]
        return mask & (document[..., start:, None] == document[..., None, :])

    def _hidden(
        self, input_ids: Tensor, start: int = 0, memories: list[list[Tensor]] | None = None
    ) -> Tensor:
        """The final states of the positions from `start` on; `memories` hold those before."""
        x = self.embed_tokens(input_ids[:, start:])
        positions = torch.arange(start, input_ids.shape[1], device=x.device)[:, None]
        rope = rope_angles(positions, self.settings.head_size, self.settings.rope_base, x.dtype)
        mask = self._mask(input_ids, start)
        for number, block in enumerate(self.layers):
            x = block(x, rope, mask, memories[number] if memories else None)
        return self.norm(x)

    def forward(
        self, input_ids: Tensor, target_ids: Tensor, state: list[Tensor] | None = None
    ) -> Output:
        hidden, head = self._hidden(input_ids), self.lm_head.weight
        return head_loss(hidden, head, target_ids, self.z_loss, compiled=self.compile_loss)

    def logits(self, input_ids: Tensor) -> Tensor:
        return self.lm_head(self._hidden(input_ids))

    def decode(self, input_ids: Tensor, cache: Cache | None = None) -> tuple[Tensor, Cache]:
        """The model knows no distance beyond `seq_len`, so a full context drops its older half.

        The rest is read again: keys computed from dropped tokens are nothing it was trained on.
        """
        context = torch.cat((cache.input_ids, input_ids), dim=1) if cache else input_ids
        if context.shape[1] > self.seq_len:
            keep = min(max(self.seq_len // 2, input_ids.shape[1]), self.seq_len)
            context, cache = context[:, -keep:], None
        memories = [list(m) for m in cache.memories] if cache else [[] for _ in self.layers]
        hidden = self._hidden(context, cache.input_ids.shape[1] if cache else 0, memories)
        return self.lm_head(hidden[:, -1]), Cache(context, memories)

    def roles(self) -> dict[str, Role]:
        roles: dict[str, Role] = {
            name: "matrix" if parameter.ndim == 2 else "other"
            for name, parameter in self.named_parameters()
        }
        return roles | {"embed_tokens.weight": "embedding", "lm_head.weight": "head"}

    def repeated_blocks(self) -> list[nn.Module]:
        return list(self.layers)


def build(settings: GptSettings, *, vocab_size: int, seq_len: int, eod_id: int | None) -> Gpt:
    if settings.restart_at_documents and eod_id is None:
        raise LmprepError(
            "model.restart_at_documents: these shards have no tokenizer, so their end-of-document "
            "id is unknown; import them with --tokenizer, or set this key to false"
        )
    return Gpt(settings, vocab_size, seq_len, eod_id if settings.restart_at_documents else None)
