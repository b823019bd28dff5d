"""The default family: a pre-norm decoder with the shape and the arithmetic of Qwen3."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from lmprep.errors import LmprepError
from lmprep.models.base import LanguageModel, ModelInput, ModelOutput, Role
from lmprep.models.gpt.settings import NORM_EPS, GptSettings
from lmprep.models.shared.branches import branch_mask, branch_positions
from lmprep.models.shared.decoding import Context, Memory, extended, remember
from lmprep.models.shared.document_blocks import document_blocks, suits_blocks
from lmprep.models.shared.layers import (
    RMSNorm,
    Rope,
    merge_heads,
    rope_angles,
    rotate_halves,
    split_heads,
)
from lmprep.models.shared.loss import head_loss

Mask = Tensor | BlockMask | None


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

    def forward(self, x: Tensor, rope: Rope, mask: Mask, memory: Memory | None) -> Tensor:
        # Heads move ahead of positions only at the end, so that each step reads memory in order.
        q = self.q_norm(self.q_proj(x).unflatten(-1, (self.heads, -1)))
        k = self.k_norm(self.k_proj(x).unflatten(-1, (self.kv_heads, -1)))
        q, k = rotate_halves(q, rope).transpose(1, 2), rotate_halves(k, rope).transpose(1, 2)
        v = split_heads(self.v_proj(x), self.kv_heads)
        if memory is not None:
            k, v = remember(memory, k, v)
        grouped = self.kv_heads < self.heads
        if isinstance(mask, BlockMask):
            q, k = q.to(v.dtype), k.to(v.dtype)
            mixed = flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)
        else:
            mixed = F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, enable_gqa=grouped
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


class GptBlock(nn.Module):
    def __init__(self, settings: GptSettings) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(settings.width, NORM_EPS)
        self.self_attn = Attention(settings)
        self.post_attention_layernorm = RMSNorm(settings.width, NORM_EPS)
        self.mlp = FeedForward(settings)

    def forward(self, x: Tensor, rope: Rope, mask: Mask, memory: Memory | None) -> Tensor:
        """When decoding, `memory` holds earlier keys and values and is given the new ones."""
        x = x + self.self_attn(self.input_layernorm(x), rope, mask, memory)
        return x + self.mlp(self.post_attention_layernorm(x))


def _attention_mask(places: Tensor, start: int, documents: Tensor | None) -> Tensor | None:
    """Which keys each query from `start` on may see; None is the plain causal mask."""
    if documents is None and not start:
        return None
    causal = places[start:, None] >= places
    if documents is None:
        return causal
    return causal & (documents[:, None, start:, None] == documents[:, None, None, :])


class Gpt(LanguageModel):
    """Parameters are named as in `Qwen3ForCausalLM`, less its `model.` prefix."""

    settings: GptSettings
    reads_branches = compiles_statically = takes_half_weights = True

    def __init__(
        self, settings: GptSettings, vocab_size: int, seq_len: int, restart_after: int | None
    ) -> None:
        super().__init__()
        self.settings, self.seq_len, self.restart_after = settings, seq_len, restart_after
        self.embed_tokens = nn.Embedding(vocab_size, settings.width)
        self.layers = nn.ModuleList(GptBlock(settings) for _ in range(settings.layers))
        self.norm = RMSNorm(settings.width, NORM_EPS)
        self.lm_head = nn.Linear(settings.width, vocab_size, bias=False)
        nn.init.zeros_(self.lm_head.weight)

    def _documents(self, input_ids: Tensor, position_ids: Tensor | None) -> Tensor | None:
        """Which document of its row each token is in; None if a row is read as one text."""
        if position_ids is not None:
            return (position_ids == 0).cumsum(1)
        if self.restart_after is None:
            return None
        # RoPE sees only distances, so hiding earlier documents restarts the positions too.
        ends = (input_ids == self.restart_after).long()
        return ends.cumsum(1) - ends

    def _mask(self, places: Tensor, start: int, documents: Tensor | None) -> Mask:
        """Blocks save time and memory only where they are compiled."""
        in_a_step = self.compile_loss and not start
        if in_a_step and documents is not None and suits_blocks(documents, self.settings.head_size):
            return document_blocks(documents)
        return _attention_mask(places, start, documents)

    def _branched(self, input_ids: Tensor, branches: Tensor) -> tuple[Tensor | None, Tensor]:
        """The mask and the positions. Only a document's end that a token sees hides anything."""
        mask = branch_mask(branches)
        positions = branch_positions(mask)
        if self.restart_after is not None:
            ends = input_ids == self.restart_after
            documents = (mask[:, 0] & ends[:, None]).sum(-1) - ends.long()
            mask &= documents[:, None, :, None] == documents[:, None, None, :]
        return mask, positions

    def _hidden(
        self,
        input_ids: Tensor,
        start: int = 0,
        memories: list[Memory] | None = None,
        position_ids: Tensor | None = None,
        branches: Tensor | None = None,
    ) -> Tensor:
        """The final states of the positions from `start` on; `memories` hold those before."""
        x = self.embed_tokens(input_ids[:, start:])
        places = torch.arange(input_ids.shape[1], device=x.device)
        if branches is None:
            mask = self._mask(places, start, self._documents(input_ids, position_ids))
        else:
            mask, position_ids = self._branched(input_ids, branches)
        positions = (places if position_ids is None else position_ids)[..., start:, None]
        rope = rope_angles(positions, self.settings.head_size, self.settings.rope_base, x.dtype)
        for number, block in enumerate(self.layers):
            x = block(x, rope, mask, memories[number] if memories else None)
        return self.norm(x)

    def score(self, rows: ModelInput) -> ModelOutput:
        hidden = self._hidden(
            rows.input_ids, position_ids=rows.position_ids, branches=rows.branches
        )
        head = self.lm_head.weight
        return head_loss(hidden, head, rows.target_ids, self.z_loss, compiled=self.compile_loss)

    def logits(self, input_ids: Tensor) -> Tensor:
        return self.lm_head(self._hidden(input_ids))

    def decode(self, input_ids: Tensor, cache: Context | None = None) -> tuple[Tensor, Context]:
        context, start = extended(cache, input_ids, self.seq_len, len(self.layers))
        hidden = self._hidden(context.input_ids, start, context.memories)
        return self.lm_head(hidden[:, -1]), context

    def roles(self) -> dict[str, Role]:
        return super().roles() | {"embed_tokens.weight": "embedding", "lm_head.weight": "head"}


def build(settings: GptSettings, *, vocab_size: int, seq_len: int, eod_id: int | None) -> Gpt:
    if settings.restart_at_documents and eod_id is None:
        raise LmprepError(
            "model.restart_at_documents: these shards have no tokenizer, so their end-of-document "
            "id is unknown; import them with --tokenizer, or set this key to false"
        )
    restart_after = eod_id if settings.restart_at_documents else None
    return Gpt(settings, settings.padded(vocab_size), seq_len, restart_after)
