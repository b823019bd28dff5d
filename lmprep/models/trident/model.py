"""Trident: a byte model that spends its depth on patches of about equal surprise.

A fast head scores each byte from the four before it, and the scores cut the text into patches.
Recurrent blocks run over the patches; a small decoder predicts each byte from the latest closed
patch and the latest bytes. A call reads `input_ids`, and position t predicts the byte after t.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmprep.models.base import IGNORE, LanguageModel, ModelInput, ModelOutput, Role
from lmprep.models.shared.layers import RMSNorm, at_least_fp32
from lmprep.models.shared.loss import logits_loss
from lmprep.models.trident.layers import CoreBlock, DecoderLayer, Mlp, matrix
from lmprep.models.trident.patches import END_OF_DOCUMENT, UNITS_PER_BIT, Patches, find_patches
from lmprep.models.trident.settings import FAST_CONTEXT, SYMBOLS, TridentSettings

FILLER = SYMBOLS  # stands for the symbols before the start of a stream


@dataclass(frozen=True)
class TridentPass:
    logits: Tensor
    fast_logits: Tensor
    patches: Patches
    rounds: Tensor  # [rows, patches]
    state: list[Tensor]


def _pick(sequence: Tensor, places: Tensor) -> Tensor:
    """`sequence[row, places[row]]`. Unlike indexing, `gather` is repeatable going back on a CPU."""
    return sequence.gather(1, places[..., None].expand(-1, -1, sequence.shape[-1]))


class Trident(LanguageModel):
    settings: TridentSettings

    def __init__(self, settings: TridentSettings, seq_len: int) -> None:
        super().__init__()
        self.settings, self.window = settings, seq_len // settings.tbptt_windows
        width, code, symbols = settings.width, settings.code_width, settings.padded(SYMBOLS)
        self.embedding = nn.Embedding(symbols + 1, code)
        self.fast_in = matrix(FAST_CONTEXT * code, width)
        self.fast_head = matrix(width, symbols)
        self.patch_in = matrix(settings.max_patch_bytes * code, width)
        self.core = nn.ModuleList(CoreBlock(settings) for _ in range(settings.layers))
        self.refine = Mlp(settings)
        self.summary_norm = RMSNorm(width)
        self.summary_out = matrix(width, width)
        self.offsets = nn.Embedding(settings.max_patch_bytes, width)
        self.decoder = nn.ModuleList(DecoderLayer(settings) for _ in range(settings.decoder_layers))
        self.norm = RMSNorm(width)
        self.head = matrix(width, symbols)
        nn.init.normal_(self.offsets.weight, std=0.02)

    def initial_state(self, rows: int, device: torch.device) -> list[Tensor]:
        """Each block's memory, the latest patch's summary, the ring, and the open patch."""
        settings, dtype = self.settings, at_least_fp32(self.norm.weight.dtype)
        shape = rows, settings.heads, settings.key_width, settings.value_width
        return [
            *(torch.zeros(shape, dtype=dtype, device=device) for _ in self.core),
            torch.zeros(rows, settings.width, dtype=dtype, device=device),
            torch.full((rows, settings.ring), FILLER, device=device),
            torch.zeros(rows, 2, dtype=torch.int64, device=device),
        ]

    def _fast(self, codes: Tensor, input_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features and logits that follow each input, and the surprise of each input."""
        ring, count = self.settings.ring, input_ids.shape[1] + 1
        recent = [codes[:, ring - lag :][:, :count] for lag in range(1, FAST_CONTEXT + 1)]
        features = F.gelu(self.fast_in(torch.cat(recent, dim=-1)))
        logits = self.fast_head(features)
        scores = logits.detach()[:, :-1].log_softmax(-1, dtype=at_least_fp32(logits.dtype))
        units = scores.gather(-1, input_ids[..., None])[..., 0] * (-UNITS_PER_BIT / math.log(2))
        # A diverged model must still give whole numbers, so that a guard gets to see its loss.
        surprises = units.nan_to_num().clamp(0, 2**24).round().long()
        return features[:, 1:], logits[:, 1:], surprises

    def _patch_inputs(self, codes: Tensor, patches: Patches) -> Tensor:
        lags = torch.arange(self.settings.max_patch_bytes, device=codes.device)
        places = self.settings.ring + patches.ends[..., None] - lags
        slots = _pick(codes, places.flatten(1)).unflatten(1, (-1, len(lags)))
        used = lags < patches.lengths[..., None]
        return self.patch_in((slots * used[..., None]).flatten(2)).to(codes.dtype)

    def _refined(self, x: Tensor, patches: Patches) -> tuple[Tensor, Tensor]:
        """Each patch's summary, and how many rounds it was given."""
        if self.settings.rounds == "adaptive":
            most, full = self.settings.max_rounds, 8 * UNITS_PER_BIT * patches.lengths.clamp(min=1)
            rounds = ((most * patches.surprises + full - 1) // full).clamp(1, most)
        else:
            most = self.settings.rounds
            rounds = torch.full_like(patches.lengths, most)
        for done in range(most):
            x = x + self.refine(x) * (done < rounds)[..., None]
        return self.summary_norm(x), rounds

    def read(
        self, input_ids: Tensor, state: list[Tensor] | None = None, valid: Tensor | None = None
    ) -> TridentPass:
        """Read the first `valid[row]` symbols of each row (default: all), going on from `state`.

        State and gradients pass from each window of a row to the next, so the windows of truncated
        backpropagation differ from one long window only in where `max_patches` counts afresh.
        """
        rows, positions = input_ids.shape
        *memories, summary, ring, still_open = state or self.initial_state(rows, input_ids.device)
        valid = input_ids.new_full((rows,), positions) if valid is None else valid
        symbols = torch.cat((ring, input_ids), dim=1)
        codes = self.embedding(symbols)
        features, fast_logits, surprises = self._fast(codes, input_ids)
        patches = find_patches(input_ids, surprises, valid, still_open, self.window, self.settings)

        x = self._patch_inputs(codes, patches)
        for number, block in enumerate(self.core):
            x, memories[number] = block(x, patches.lengths > 0, memories[number])
        x, rounds = self._refined(x, patches)
        summaries = torch.cat((summary[:, None].to(x.dtype), x), dim=1)

        h = self.offsets(patches.offsets) + features
        h = h + _pick(self.summary_out(summaries), patches.closed)
        for layer in self.decoder:
            h = layer(h, codes)

        summary = _pick(summaries, patches.closed[:, -1:])[:, 0].to(summary.dtype)
        ring = symbols.gather(1, valid[:, None] + torch.arange(ring.shape[1], device=ring.device))
        state = [*memories, summary, ring, patches.still_open]
        return TridentPass(self.head(self.norm(h)), fast_logits, patches, rounds, state)

    def score(self, rows: ModelInput) -> ModelOutput:
        target_ids = rows.target_ids
        real = target_ids != IGNORE
        # What follows the last target is skipped as padding, unless the next call goes on from it.
        needed = torch.ones_like(real) if rows.state else real
        valid = (needed * torch.arange(1, real.shape[1] + 1, device=real.device)).amax(1)
        reading = self.read(rows.input_ids, rows.state, valid)
        output = logits_loss(reading.logits, target_ids, self.z_loss)
        fast_loss = logits_loss(reading.fast_logits, target_ids, 0.0).loss_sum
        extra_sum = output.extra_sum + self.settings.fast_head_weight * fast_loss
        state = [tensor.detach() for tensor in reading.state]
        patches, bits = reading.patches, output.loss_sum.detach() / math.log(2)
        closed = (patches.lengths > 0).float()
        stats = {
            "bits_per_byte": (bits, (real & (target_ids != END_OF_DOCUMENT)).sum().float()),
            "patch_length": (patches.lengths.sum().float(), closed.sum()),
            "rounds": ((reading.rounds * closed).sum(), closed.sum()),
            "capped": (bits.new_tensor(patches.capped), valid.sum().float()),
        }
        return output._replace(extra_sum=extra_sum, stats=stats, state=state)

    def logits(self, input_ids: Tensor) -> Tensor:
        return self.read(input_ids).logits

    def decode(
        self, input_ids: Tensor, cache: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        reading = self.read(input_ids, cache)
        return reading.logits[:, -1], reading.state

    def roles(self) -> dict[str, Role]:
        roles = super().roles()
        roles |= {
            name: "other" for name in roles if name.endswith(("lag_bias", "retention.weight"))
        }
        return roles | {
            "embedding.weight": "embedding",
            "offsets.weight": "other",
            "fast_head.weight": "head",
            "head.weight": "head",
        }


def build(
    settings: TridentSettings, *, vocab_size: int, seq_len: int, eod_id: int | None
) -> Trident:
    return Trident(settings, seq_len)
