"""Loss, perplexity and bits per byte, on held-out windows or an outside text."""

import math
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from lmprep.curriculum.accounting.run_folder import HeldOutScores, ShardPaths
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.rows import held_out_rows
from lmprep.errors import LmprepError
from lmprep.models.base import IGNORE, LanguageModel
from lmprep.progress import warn
from lmprep.storage.files import StrPath
from lmprep.train.checkpoints import load_model
from lmprep.train.devices.parallel import DTYPES, choose_precision
from lmprep.train.devices.world import World, join_world

DEFAULT_WINDOWS = 64  # for a run that was trained without evaluation
MAX_ROWS_AT_ONCE = 32  # the run may have spread its batch over many more devices than are here

Rows = tuple[np.ndarray, np.ndarray]  # input ids and target ids, each [rows, seq_len]


class Evaluation(TypedDict):
    step: int
    sources: HeldOutScores


def _in_lanes(ids: np.ndarray, length: int, filler: int) -> Tensor:
    """[lanes, length, seq_len]: each lane is `length` consecutive rows."""
    padded = np.pad(ids.astype(np.int64), ((0, -len(ids) % length), (0, 0)), constant_values=filler)
    return torch.from_numpy(padded).unflatten(0, (-1, length))


def _lanes_loss(model: LanguageModel, inputs: Tensor, targets: Tensor) -> Tensor:
    state, losses = None, []
    for window in range(inputs.shape[1]):
        output = model(inputs[:, window], targets[:, window], state)
        state = output.state or None
        losses.append(output.loss_sum)
    return torch.stack(losses).double().sum()


@torch.no_grad()
def _summed_loss(
    model: LanguageModel, rows: Rows, lane_windows: int, rows_at_once: int, world: World
) -> float:
    """State is carried through each `lane_windows` rows. Each rank takes a share of the lanes."""
    length = min(lane_windows, len(rows[0]))
    inputs, targets = _in_lanes(rows[0], length, 0), _in_lanes(rows[1], length, IGNORE)
    mine = torch.arange(len(inputs))[world.rank :: world.size]
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    for start in range(0, -(-len(inputs) // world.size), rows_at_once):
        lanes = mine[start : start + rows_at_once]
        # A rank that has run out still makes the call, since a sharded model waits for all.
        read = lanes if len(lanes) else slice(1)
        loss = _lanes_loss(model, inputs[read].to(world.device), targets[read].to(world.device))
        if len(lanes):
            total += loss
    return float(world.sum(total))


def _scores(
    model: LanguageModel,
    curriculum: Curriculum,
    sources: dict[str, Rows],
    rows_at_once: int,
    world: World,
    lane_windows: int = 1,
) -> HeldOutScores:
    token_bytes = None if curriculum.eod_id is None else curriculum.tokenizer().token_bytes()
    scores: HeldOutScores = {}
    for source, rows in sources.items():
        nats = _summed_loss(model, rows, lane_windows, rows_at_once, world)
        targets = rows[1][rows[1] != IGNORE]
        loss = nats / len(targets)
        text_bytes = 0 if token_bytes is None else int(token_bytes[targets].sum())
        scores[source] = {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),  # a diverged model must not overflow a float
            "bits_per_byte": nats / math.log(2) / text_bytes if text_bytes else None,
        }
    return scores


def _held_out(curriculum: Curriculum, windows: int) -> dict[str, Rows]:
    found = {name: held_out_rows(curriculum, name, windows) for name in curriculum.plan.sources}
    return {name: rows for name, rows in found.items() if (rows[1] != IGNORE).any()}


def evaluate_model(
    model: LanguageModel, curriculum: Curriculum, *, windows: int, rows_at_once: int, world: World
) -> HeldOutScores:
    """The scores of each source that has held-out data. Every rank must call this.

    The caller chooses evaluation mode and the precision.
    """
    return _scores(model, curriculum, _held_out(curriculum, windows), rows_at_once, world)


def opening_id(curriculum: Curriculum) -> int:
    """The token that came before a document's text in training: BOS if it had one, else EOD."""
    info = curriculum.tokenizer().info
    return info.bos_id if curriculum.begins_with_bos and info.bos_id is not None else info.eod_id


def _text_rows(path: Path, curriculum: Curriculum, windows: int | None) -> Rows:
    """The file as one document, opened by a separator so that its first token is scored too."""
    try:
        text = path.read_bytes().decode()
    except UnicodeDecodeError as error:
        raise LmprepError(
            f"{path} is not UTF-8 text (see byte {error.start:,}); give --text a plain text file"
        ) from None
    ids = np.array([opening_id(curriculum), *curriculum.tokenizer().encode(text)], np.int64)
    if len(ids) == 1:
        raise LmprepError(f"{path} is empty; give --text a file with some text")
    seq_len = curriculum.recipe.data.seq_len
    padding = (0, -(len(ids) - 1) % seq_len)
    inputs, targets = np.pad(ids[:-1], padding), np.pad(ids[1:], padding, constant_values=IGNORE)
    return inputs.reshape(-1, seq_len)[:windows], targets.reshape(-1, seq_len)[:windows]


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


def _report_missing(curriculum: Curriculum, found: dict[str, Rows], world: World) -> None:
    if not found:
        raise LmprepError(
            "no source has a held-out window; name a file with --text, or next time ingest with "
            "a larger --val-fraction or set data.val_tail"
        )
    if world.leads and (missing := [s for s in curriculum.plan.sources if s not in found]):
        warn(f"left out, for want of a held-out window: {', '.join(missing)}")


def evaluate(
    run: StrPath,
    *,
    windows: int | None = None,
    text: StrPath | None = None,
    carry_state: bool = False,
    device: str = "auto",
    shards: ShardPaths = (),
) -> Evaluation:
    """Score a run's latest weights, or a checkpoint's, on each source's held-out windows.

    `windows` is the most per source, by default the recipe's `eval.windows`. With `text`, that
    file is scored instead, by default all of it. `carry_state` lets a stateful model remember
    from one window to the next. Under `torchrun` the ranks share the work.
    """
    if windows is not None and windows < 1:
        raise LmprepError(f"--windows must be at least 1, not {windows}")
    with join_world(device) as world:
        model, curriculum, step = load_model(run, world.device, shards)
        recipe = curriculum.recipe
        if carry_state:
            _check_state(model, curriculum, world, on_text=text is not None)
        if text is None:
            world.on_leader(lambda: curriculum.check_tokens(held_out_only=True))
            sources = _held_out(curriculum, windows or recipe.eval.windows or DEFAULT_WINDOWS)
            _report_missing(curriculum, sources, world)
        else:
            sources = {Path(text).stem: _text_rows(Path(text), curriculum, windows)}
        at_once = min(recipe.train.micro_batch_size or recipe.train.batch_size, MAX_ROWS_AT_ONCE)
        lane_windows = recipe.data.stream_windows if carry_state else 1
        dtype = DTYPES[choose_precision("auto", world.device)]
        with torch.autocast(world.device.type, dtype, enabled=dtype != torch.float32):
            scores = _scores(model, curriculum, sources, at_once, world, lane_windows)
    return {"step": step, "sources": scores}
