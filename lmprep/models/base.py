"""What the trainer, evaluation and sampling ask of a model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

IGNORE = -100  # the target of a padded position

# embedding: an input table, tied to the head or not.  head: an untied output matrix.
# matrix: a 2-D hidden weight, the only kind that Muon takes.
# other: gains, biases, kernels and whatever sets dynamics; these never decay.
Role = Literal["embedding", "head", "matrix", "other"]


@dataclass
class Output:
    """Sums over real targets, so that micro-batches and ranks combine exactly."""

    loss_sum: Tensor  # cross-entropy in nats: the loss that is reported
    extra_sum: Tensor | float = 0.0  # z-loss and the like: trained on, but not reported
    # Figures for the log, as (numerator, denominator). The keys are the same at every call.
    stats: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    state: list[Tensor] = field(default_factory=list)  # see `initial_state`


class LanguageModel(nn.Module):
    """One loop trains every subclass. All tensors of ids are int64 [rows, positions]."""

    z_loss: float = 0.0  # weight of the squared log-partition in `extra_sum`; the trainer sets it
    compile_loss: bool = False  # likewise, when it compiles the blocks

    def forward(
        self, input_ids: Tensor, target_ids: Tensor, state: list[Tensor] | None = None
    ) -> Output:
        """Score `target_ids`. Padding is on the right; without `state`, rows start afresh."""
        raise NotImplementedError

    def logits(self, input_ids: Tensor) -> Tensor:
        """[rows, positions, vocabulary]: position t predicts the token after `input_ids[:, t]`."""
        raise NotImplementedError

    def decode(self, input_ids: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """Read tokens that follow those in `cache`; give the next one's logits and a new cache."""
        raise NotImplementedError

    def roles(self) -> dict[str, Role]:
        """The role of each name in `named_parameters()`."""
        raise NotImplementedError

    def repeated_blocks(self) -> list[nn.Module]:
        """The units to shard, recompute and compile. Each is run by calling it."""
        return []

    def initial_state(self, rows: int, device: torch.device) -> list[Tensor]:
        """What a fresh row carries from step to step, rows first; empty if there is nothing."""
        return []

    def load_pretrained(self, recipe_folder: Path) -> None:
        """Called on a new run only: take the outside weights that the settings name, if any."""

    def grow(self, steps_done: int, total_steps: int) -> str | None:
        """Called before each step. Describes a change, if one was made; growth never reverses."""
        return None
