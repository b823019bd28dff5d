"""Mamba: blocks of a selective state-space mixer, with the embedding tied to the head."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmprep.models.base import LanguageModel, ModelInput, ModelOutput, Role
from lmprep.models.mamba.pretrained import NORM_EPS
from lmprep.models.mamba.scan import SCANS, selective_scan
from lmprep.models.mamba.settings import MambaSettings
from lmprep.models.shared.convolution import depthwise_conv, with_history
from lmprep.models.shared.decoding import Memory
from lmprep.models.shared.layers import RMSNorm, at_least_fp32
from lmprep.models.shared.loss import head_loss


class StateSpaceMixer(nn.Module):
    def __init__(self, settings: MambaSettings) -> None:
        super().__init__()
        inner = settings.expand * settings.width
        rank, size = settings.step_rank, settings.state_size
        self.sizes, self.scan = (rank, size, size), SCANS[settings.scan]
        self.in_proj = nn.Linear(settings.width, 2 * inner, bias=settings.bias)
        self.conv1d = nn.Conv1d(
            inner, inner, settings.conv_width, groups=inner, bias=settings.conv_bias
        )
        self.x_proj = nn.Linear(inner, rank + 2 * size, bias=False)
        self.dt_proj = nn.Linear(rank, inner)  # its default weights are the specified ones
        self.A_log = nn.Parameter(torch.arange(1.0, size + 1).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner))
        self.out_proj = nn.Linear(inner, settings.width, bias=settings.bias)
        with torch.no_grad():
            first_steps = torch.empty(inner).uniform_(math.log(0.001), math.log(0.1)).exp()
            self.dt_proj.bias.copy_(first_steps.expm1().log())  # the inverse of softplus
            if settings.init == "scaled":
                self.out_proj.weight /= math.sqrt(settings.layers)

    def forward(self, x: Tensor, memory: Memory | None) -> Tensor:
        past = memory or {}
        inputs, gate = self.in_proj(x).chunk(2, dim=-1)
        kernel = self.conv1d.weight.squeeze(1)
        inputs = with_history(inputs, past.get("inputs"), kernel.shape[1] - 1)
        signal = F.silu(depthwise_conv(inputs, kernel, self.conv1d.bias))
        step, write, read = self.x_proj(signal).split(self.sizes, dim=-1)
        exact = at_least_fp32(signal.dtype)
        step, rate = F.softplus(self.dt_proj(step).to(exact)), -self.A_log.to(exact).exp().T
        y, state = selective_scan(
            step, signal, write, read, rate, past.get("state"), scan=self.scan
        )
        if memory is not None:
            memory.update(inputs=inputs, state=state)
        return self.out_proj((self.D * signal + y).to(gate.dtype) * F.silu(gate))


class MambaBlock(nn.Module):
    def __init__(self, settings: MambaSettings) -> None:
        super().__init__()
        self.norm = RMSNorm(settings.width, NORM_EPS)
        self.mixer = StateSpaceMixer(settings)

    def forward(self, x: Tensor, memory: Memory | None) -> Tensor:
        return x + self.mixer(self.norm(x), memory)


class Mamba(LanguageModel):
    """Parameters are named as in `MambaForCausalLM`, less its `backbone.` prefix."""

    settings: MambaSettings

    def __init__(self, settings: MambaSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings, self.vocab_size = settings, vocab_size
        self.embeddings = nn.Embedding(settings.padded(vocab_size), settings.width)
        self.layers = nn.ModuleList(MambaBlock(settings) for _ in range(settings.layers))
        self.norm_f = RMSNorm(settings.width, NORM_EPS)
        if settings.init == "scaled":
            nn.init.normal_(self.embeddings.weight, std=0.02)

    def _hidden(self, input_ids: Tensor, memories: list[Memory] | None = None) -> Tensor:
        x = self.embeddings(input_ids)
        for number, block in enumerate(self.layers):
            x = block(x, memories[number] if memories else None)
        return self.norm_f(x)

    def score(self, rows: ModelInput) -> ModelOutput:
        hidden, head = self._hidden(rows.input_ids), self.embeddings.weight
        return head_loss(hidden, head, rows.target_ids, self.z_loss, compiled=self.compile_loss)

    def logits(self, input_ids: Tensor) -> Tensor:
        return F.linear(self._hidden(input_ids), self.embeddings.weight)

    def decode(
        self, input_ids: Tensor, cache: list[Memory] | None = None
    ) -> tuple[Tensor, list[Memory]]:
        """Rows of the embedding that the tokenizer has no text for are left out."""
        memories = [dict(memory) for memory in cache] if cache else [{} for _ in self.layers]
        hidden = self._hidden(input_ids, memories)[:, -1]
        return F.linear(hidden, self.embeddings.weight[: self.vocab_size]), memories

    def roles(self) -> dict[str, Role]:
        roles: dict[str, Role] = {
            name: "matrix" if name.endswith("_proj.weight") else "other"
            for name, _ in self.named_parameters()
        }
        return roles | {"embeddings.weight": "embedding"}


def build(settings: MambaSettings, *, vocab_size: int, seq_len: int, eod_id: int | None) -> Mamba:
    return Mamba(settings, vocab_size)
