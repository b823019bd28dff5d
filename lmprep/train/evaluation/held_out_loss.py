"""Loss, perplexity and bits per byte, on held-out windows or an outside text."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from lmprep.curriculum.accounting.run_folder import ShardPaths
from lmprep.curriculum.accounting.scores import HeldOutScores, SourceScore, overall_score, score_of
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.errors import LmprepError
from lmprep.models.base import IGNORE, LanguageModel
from lmprep.progress import progress, warn
from lmprep.storage.files import StrPath
from lmprep.train.checkpoints import load_model
from lmprep.train.devices.parallel import DTYPES, choose_precision
from lmprep.train.devices.world import World, join_world
from lmprep.train.evaluation.texts import ByteCounter, TextRows, held_out_text, outside_text

MOST_TOKENS = 10_000_000  # of a source, unless --windows asks for more
FEW_TOKENS = 1000
MAX_ROWS_AT_ONCE = 32  # the run may have spread its batch over many more devices than are here

_NO_PROGRESS = nullcontext(lambda tokens: None)

NamedTexts = Iterable[tuple[str, TextRows]]


class Evaluation(TypedDict):
    step: int
    overall: SourceScore | None
    sources: HeldOutScores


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
            shown = self.shows_progress and self.world.leads
            with progress(name, rows.tokens, "tokens") if shown else _NO_PROGRESS as advance:
                nats = self._summed_loss(rows, advance)
            scores[name] = _counted(nats, rows, counter)
        return scores

    def _apart(self, lanes: Tensor) -> Tensor:
        """Each of the windows that the model sees in a row becomes a lane of its own."""
        return lanes.reshape(-1, 1, lanes.shape[-1] // self.model.settings.windows_per_row)

    @torch.no_grad()
    def _summed_loss(self, rows: TextRows, advance: Callable[[int], object]) -> float:
        """Each rank takes a share of the lanes."""
        world, length = self.world, min(self.lane_windows, len(rows.inputs))
        inputs, targets = _in_lanes(rows.inputs, length, 0), _in_lanes(rows.targets, length, IGNORE)
        total = torch.zeros((), dtype=torch.float64, device=world.device)
        for lanes in torch.arange(len(inputs)).split(self.rows_at_once * world.size):
            mine = lanes[world.rank :: world.size]
            # A rank that has run out still makes the call, since a sharded model waits for all.
            read = mine if len(mine) else slice(1)
            pair = inputs[read].to(world.device), targets[read].to(world.device)
            loss = _lanes_loss(self.model, *(pair if self.carries else map(self._apart, pair)))
            if len(mine):
                total += loss
            advance(int((targets[lanes] != IGNORE).sum()))
        return float(world.sum(total))


def _counted(nats: float, rows: TextRows, counter: ByteCounter) -> SourceScore:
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


def _held_out(curriculum: Curriculum, windows: int) -> Iterator[tuple[str, TextRows]]:
    """One source is in memory at a time."""
    for name in curriculum.plan.sources:
        if rows := held_out_text(curriculum, name, windows):
            yield name, rows


def evaluate_model(
    model: LanguageModel, curriculum: Curriculum, *, windows: int, rows_at_once: int, world: World
) -> HeldOutScores:
    """The scores of each source that has held-out data. See `Scorer`."""
    return Scorer(model, world, rows_at_once).scores(curriculum, _held_out(curriculum, windows))


def _check_state(model: LanguageModel, curriculum: Curriculum, world: World, on_text: bool) -> None:
    if not model.initial_state(1, world.device):
        raise LmprepError(
            f"a {curriculum.recipe.model.family} model carries no state from one window to the "
            "next; leave out --carry-state"
        )
    if not on_text and not curriculum.packing.CONTINUES:
        raise LmprepError(
            '--carry-state needs consecutive windows, which only data.packing = "streams" holds '
            "out; give it a file with --text"
        )


def _check_scores(scores: HeldOutScores) -> None:
    if not scores:
        raise LmprepError(
            "no source has a held-out window; name a file with --text, or next time ingest with "
            "a larger --val-fraction or set data.val_tail"
        )
    if not all(math.isfinite(score["loss"]) for score in scores.values()):
        raise LmprepError(
            "the model's loss is not finite, so its training has diverged; "
            "name an earlier checkpoint from the run's checkpoints folder"
        )


def _warn_of_gaps(scores: HeldOutScores, expected: list[str]) -> None:
    if missing := [name for name in expected if name not in scores]:
        warn(f"nothing is held out of {', '.join(missing)}, so there is no score")
    if few := [name for name, score in scores.items() if score["tokens"] < FEW_TOKENS]:
        warn(f"scored on fewer than {FEW_TOKENS:,} tokens, too few to rely on: {', '.join(few)}")


def evaluate(
    run: StrPath,
    *,
    windows: int | None = None,
    text: StrPath | None = None,
    carry_state: bool = False,
    device: str = "auto",
    shards: ShardPaths = (),
) -> Evaluation:
    """Score a run's latest weights, or a checkpoint's, on each source's held-out text.

    `windows` is the most per source, by default as many as hold 10 million tokens. With `text`,
    that file is scored instead, by default all of it. `carry_state` lets a stateful model remember
    from one window to the next. Under `torchrun` the ranks share the work.
    """
    if windows is not None and windows < 1:
        raise LmprepError(f"--windows must be at least 1, not {windows}")
    with join_world(device) as world:
        model, curriculum, step = load_model(run, world.device, shards)
        data, train = curriculum.recipe.data, curriculum.recipe.train
        if carry_state:
            _check_state(model, curriculum, world, on_text=text is not None)
        texts: NamedTexts
        if text is None:
            world.on_leader(lambda: curriculum.check_tokens(held_out_only=True))
            texts = _held_out(curriculum, windows or -(-MOST_TOKENS // data.seq_len))
        else:
            texts = [(Path(text).stem, outside_text(curriculum, Path(text), windows))]
        at_once = min(train.micro_batch_size or train.batch_size, MAX_ROWS_AT_ONCE)
        lane_windows = data.stream_windows if carry_state else 1
        scorer = Scorer(
            model, world, at_once, lane_windows, shows_progress=True, carries=carry_state
        )
        dtype = DTYPES[choose_precision("auto", world.device)]
        with torch.autocast(world.device.type, dtype, enabled=dtype != torch.float32):
            scores = scorer.scores(curriculum, texts)
        _check_scores(scores)
        if world.leads:
            _warn_of_gaps(scores, curriculum.plan.sources if text is None else [])
    return {"step": step, "overall": overall_score(scores), "sources": scores}
