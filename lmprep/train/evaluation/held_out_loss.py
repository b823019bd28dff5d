"""Loss, perplexity and bits per byte, on held-out windows or an outside text."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lmprep.curriculum.accounting.scores import HeldOutScores, SourceScore, score_of
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.models.base import IGNORE, LanguageModel
from lmprep.progress import progress
from lmprep.train.devices.world import World
from lmprep.train.evaluation.texts import ByteCounter, TextRows, held_out_text

_NO_PROGRESS = nullcontext(lambda tokens: None)

Advance = Callable[[int], object]
NamedTexts = Iterable[tuple[str, TextRows]]


def _in_lanes(ids: np.ndarray, length: int, filler: int) -> Tensor:
    """[lanes, length, seq_len]: each lane is `length` consecutive rows."""
    padded = np.pad(ids, ((0, -len(ids) % length), (0, 0)), constant_values=filler)
    return torch.from_numpy(padded).unflatten(0, (-1, length))


def _lanes_loss(model: LanguageModel, inputs: Tensor, targets: Tensor) -> Tensor:
    state, losses = None, []
    for window in range(inputs.shape[1]):
        output = model(inputs[:, window], targets[:, window], state)
        state = output.state or None
        losses.append(output.loss_sum)
    return torch.stack(losses).double().sum()


@dataclass
class Scorer:
    """Every rank must make the same calls. The caller chooses evaluation mode and the precision."""

    model: LanguageModel
    world: World
    rows_at_once: int
    lane_windows: int = 1  # state is carried through this many rows
    shows_progress: bool = False
    carries: bool = False  # state, from each of the model's windows to the next

    def scores(self, curriculum: Curriculum, texts: NamedTexts) -> HeldOutScores:
        counter, scores = ByteCounter(curriculum), {}
        for name, rows in texts:
            with self._progress(name, rows) as advance:
                nats = self._summed_loss(rows, advance)
            scores[name] = counted(nats, rows, counter)
        return scores

    @torch.no_grad()
    def token_losses(self, name: str, rows: TextRows) -> np.ndarray:
        """Shaped like `rows.targets`. No state is carried."""
        world, losses = self.world, torch.zeros(rows.targets.shape)
        ids = torch.from_numpy(rows.inputs), torch.from_numpy(rows.targets)
        with self._progress(name, rows) as advance:
            for everyones, mine, read in self._turns(len(losses)):
                pair = (self._apart(each[read].to(world.device))[:, 0] for each in ids)
                found = self.model(*pair, per_token=True).token_losses
                losses[mine] = found.view(-1, losses.shape[1])[: len(mine)].float().cpu()
                advance(int((ids[1][everyones] != IGNORE).sum()))
        return world.sum(losses.to(world.device)).cpu().numpy()

    def _progress(self, name: str, rows: TextRows) -> AbstractContextManager[Advance]:
        shown = self.shows_progress and self.world.leads
        return progress(name, rows.tokens, "tokens") if shown else _NO_PROGRESS

    def _turns(self, lanes: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each call of the model: all ranks' lanes, this one's, and those that it reads.

        A rank that has run out still makes the call, since a sharded model waits for all.
        """
        for everyones in torch.arange(lanes).split(self.rows_at_once * self.world.size):
            mine = everyones[self.world.rank :: self.world.size]
            yield everyones, mine, mine if len(mine) else everyones[:1]

    def _apart(self, lanes: Tensor) -> Tensor:
        """Each of the windows that the model sees in a row becomes a lane of its own."""
        return lanes.reshape(-1, 1, lanes.shape[-1] // self.model.settings.windows_per_row)

    @torch.no_grad()
    def _summed_loss(self, rows: TextRows, advance: Advance) -> float:
        """Each rank takes a share of the lanes."""
        world, length = self.world, min(self.lane_windows, len(rows.inputs))
        inputs, targets = _in_lanes(rows.inputs, length, 0), _in_lanes(rows.targets, length, IGNORE)
        total = torch.zeros((), dtype=torch.float64, device=world.device)
        for lanes, mine, read in self._turns(len(inputs)):
            pair = inputs[read].to(world.device), targets[read].to(world.device)
            loss = _lanes_loss(self.model, *(pair if self.carries else map(self._apart, pair)))
            if len(mine):
                total += loss
            advance(int((targets[lanes] != IGNORE).sum()))
        return float(world.sum(total))


def counted(nats: float, rows: TextRows, counter: ByteCounter) -> SourceScore:
    text_bytes = counter.count(rows)
    score: SourceScore = {
        **score_of(nats, rows.tokens, text_bytes),
        "tokens": rows.tokens,
        "total_tokens": rows.total_tokens,
        "documents": rows.documents,
        "total_documents": rows.total_documents,
        "bytes": text_bytes,
    }
    if text_bytes is None and counter.why_unknown:
        score["bytes_unknown"] = counter.why_unknown
    return score


def held_out_texts(curriculum: Curriculum, windows: int) -> Iterator[tuple[str, TextRows]]:
    """One source is in memory at a time."""
    for name in curriculum.plan.sources if windows else ():
        if rows := held_out_text(curriculum, name, windows):
            yield name, rows


def evaluate_model(
    model: LanguageModel, curriculum: Curriculum, *, windows: int, rows_at_once: int, world: World
) -> HeldOutScores:
    """The scores of each source that has held-out data. See `Scorer`."""
    return Scorer(model, world, rows_at_once).scores(
        curriculum, held_out_texts(curriculum, windows)
    )
