"""What the trainer, evaluation and sampling ask of a model."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lmprep.errors import LmprepError
from lmprep.models.pretrained_weights import load_pretrained
from lmprep.models.settings import ModelSettings

IGNORE = -100  # a target that is not scored: padding, or any other position of a row

# embedding: an input table, tied to the head or not.  head: an untied output matrix.
# matrix: a 2-D hidden weight, the only kind that Muon takes.
# other: gains, biases, kernels and whatever sets dynamics; these never decay.
Role = Literal["embedding", "head", "matrix", "other"]


class ModelInput(NamedTuple):
    """The arguments of `LanguageModel.forward`."""

    input_ids: Tensor
    target_ids: Tensor
    state: list[Tensor] | None
    position_ids: Tensor | None
    per_token: bool
    branches: Tensor | None


class ModelOutput(NamedTuple):
    """Sums over real targets, so that micro-batches and ranks combine exactly.

    It must stay a tuple: FSDP2 hooks the tensors that it finds in what a model returns.
    """

    loss_sum: Tensor  # cross-entropy in nats: the loss that is reported
    extra_sum: Tensor | float = 0.0  # z-loss and the like: trained on, but not reported
    token_losses: Tensor | None = None  # [rows, positions], 0 at IGNORE; it has no gradient
    # Figures for the log, as (numerator, denominator). The keys are the same at every call.
    stats: dict[str, tuple[Tensor, Tensor]] = {}
    state: list[Tensor] = []  # see `initial_state`
    token_hits: Tensor | None = None  # under `no_grad`: whether each target was the likeliest id


class LanguageModel(nn.Module):
    """One loop trains every subclass. All tensors of ids are int64 [rows, positions]."""

    settings: ModelSettings
    z_loss: float = 0.0  # weight of the squared log-partition in `extra_sum`; the trainer sets it
    compile_loss: bool = False  # likewise, when it compiles the blocks
    # Whether a row without targets changes nothing, and each block is one graph of fixed shapes.
    compiles_statically: bool = False
    takes_half_weights: bool = False  # whether FSDP2 may give the blocks theirs in half precision
    may_skip_parameters: bool = False  # whether a step can leave some without a gradient
    reads_branches: bool = False  # whether `forward` takes `branches`

    def forward(
        self,
        input_ids: Tensor,
        target_ids: Tensor,
        state: list[Tensor] | None = None,
        *,
        position_ids: Tensor | None = None,
        per_token: bool = False,
        branches: Tensor | None = None,
    ) -> ModelOutput:
        """Score `target_ids`. This is the only call that works on a model sharded by FSDP2.

        Without `state`, rows start afresh. `position_ids` go back to 0 where a document starts,
        and each document is then read as if alone. `per_token` asks for `token_losses` and
        `token_hits`. With `branches`, the texts of a row share their start: see shared/branches.py.
        """
        if position_ids is not None and not self.settings.stops_at_documents:
            raise LmprepError(
                f"model.family: {self.settings.family} cannot keep apart the documents of a row, "
                "so it takes no position_ids; leave them out, or use gpt"
            )
        assert branches is None or (self.reads_branches and position_ids is None)
        rows = ModelInput(input_ids, target_ids, state, position_ids, per_token, branches)
        output = self.score(rows)
        return output if per_token else output._replace(token_losses=None, token_hits=None)

    def score(self, rows: ModelInput) -> ModelOutput:
        """A family's part of `forward`."""
        raise NotImplementedError

    def logits(self, input_ids: Tensor) -> Tensor:
        """[rows, positions, vocabulary]: position t predicts the token after `input_ids[:, t]`."""
        raise NotImplementedError

    def decode(self, input_ids: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """Read tokens that follow those in `cache`; give the next one's logits and a new cache."""
        raise NotImplementedError

    def roles(self) -> dict[str, Role]:
        """The role of each name in `named_parameters()`. A family adds its tables to these."""
        return {name: "matrix" if p.ndim == 2 else "other" for name, p in self.named_parameters()}

    def repeated_blocks(self) -> list[nn.Module]:
        """The units to shard, recompute and compile. Each is run by calling it."""
        lists = [child for child in self.children() if isinstance(child, nn.ModuleList)]
        return [block for blocks in lists for block in blocks]

    def initial_state(self, rows: int, device: torch.device) -> list[Tensor]:
        """What a fresh row carries from step to step, rows first; empty if there is nothing."""
        return []

    def load_pretrained(self, recipe_folder: Path) -> None:
        """Called on a new run only: take the outside weights that the settings name, if any."""
        if isinstance(self.settings.pretrained, str):
            load_pretrained(self, self.settings, recipe_folder)

    def grow(self, steps_done: int, total_steps: int) -> str | None:
        """Called before each step. Describes a change, if one was made; growth never reverses."""
        return None
