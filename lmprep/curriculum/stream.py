"""Batches as tensors, for lmprep's trainer or for your own loop."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from lmprep.curriculum.accounting.ledger import Ledger, ledger_at
from lmprep.curriculum.accounting.record import RankLog, StoredRecord, begin_record, open_accounted
from lmprep.curriculum.accounting.run_folder import ShardPaths
from lmprep.curriculum.order.addresses import Addresses, addresses, step_ranges, step_rows
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.digest import rows_digest
from lmprep.curriculum.order.rows import PAD_TARGET, RowTokens, read_rows
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.recipe.tables import Overrides, RecipeLike
from lmprep.errors import LmprepError
from lmprep.progress import warn
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import folder_kind


@dataclass(frozen=True, slots=True)
class Batch:
    """One rank's rows of one step. A rank can have none.

    It unpacks into its first seven fields. Anything added after those is only an attribute, which
    is why it is no named tuple: a `DataLoader` rebuilds those from their elements.
    """

    input_ids: torch.Tensor  # int64 [rows, seq_len]; padding is 0
    target_ids: torch.Tensor  # int64 [rows, seq_len]; padding and untrained targets are -100
    source_ids: torch.Tensor  # int64 [rows]; indexes `stream.sources`
    resets: torch.Tensor  # bool [rows]; False where a row continues its text of the step before
    step: int  # from 1
    first_row: int  # of these rows, among those of all ranks
    first_sample: int  # the sample number of that row
    # For `bestfit`: like `input_ids`, each token's place in its document. Padding is 0.
    position_ids: torch.Tensor | None = None
    withheld_tokens: int = 0  # the targets that are -100 for `data.withhold`
    masked_tokens: int = 0  # the others that are -100 for lying outside the assistant's turns
    _otherwise_trained: int = 0

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.target_ids.numpy() != PAD_TARGET))

    @property
    def tokens(self) -> int:
        """The targets that were sampled."""
        return self.trained_tokens + self.withheld_tokens + self.masked_tokens

    @property
    def loss_divisor(self) -> int:
        """The trained targets, had none been withheld: so the others weigh as they would have."""
        return self.trained_tokens + self._otherwise_trained

    def digest(self) -> int:
        return rows_digest(self.input_ids.numpy(), self.target_ids.numpy(), self.first_sample)

    def __iter__(self) -> Iterator[Any]:
        yield from (self.input_ids, self.target_ids, self.source_ids, self.resets)
        yield from (self.step, self.first_row, self.first_sample)

    def __len__(self) -> int:
        return len(tuple(iter(self)))

    def __getitem__(self, index: int | slice | str) -> Any:
        if not isinstance(index, str):
            return tuple(self)[index]
        if index not in self.__dataclass_fields__:
            raise KeyError(index)
        return getattr(self, index)

    def keys(self) -> tuple[str, ...]:
        """What a model is called with, so `model.training_loss(**batch)` works."""
        return "input_ids", "target_ids", *["position_ids"] * (self.position_ids is not None)

    def items(self) -> list[tuple[str, torch.Tensor]]:
        return [(key, self[key]) for key in self.keys()]

    def pin_memory(self) -> "Batch":
        """What a `DataLoader` with `pin_memory=True` calls."""
        pinned: dict[str, Any] = {key: tensor.pin_memory() for key, tensor in self.items()}
        return replace(self, **pinned)


class BatchStream(IterableDataset[Batch]):
    """The steps after `start_step`. Each iteration starts there again.

    In a `DataLoader` (with `batch_size=None`) the workers take turns, so the order is the same.
    """

    def __init__(
        self, curriculum: Curriculum, rank: int = 0, world_size: int = 1, start_step: int = 0
    ) -> None:
        if not 0 <= rank < world_size:
            raise LmprepError(
                f"rank {rank} does not fit world_size {world_size}; ranks go from 0 to "
                "world_size - 1"
            )
        curriculum.plan.check_step(start_step, lowest=0)
        self.curriculum, self.start_step = curriculum, start_step
        self.rank, self.world_size = rank, world_size
        self.sources = list(curriculum.plan.sources)
        self.steps = curriculum.plan.steps  # of the whole run
        self.vocab_size = curriculum.vocab_size
        self.log: RankLog | None = None  # if it keeps a record
        self.pins_memory = True  # where there is a GPU

    def __len__(self) -> int:
        return self.steps - self.start_step

    def ledger(self, step: int | None = None) -> Ledger:
        """What all ranks together have seen after `step` steps; by default, at the end."""
        return ledger_at(self.curriculum, self.steps if step is None else step)

    def __iter__(self) -> Iterator[Batch]:
        steps = range(self.start_step + 1, self.steps + 1)
        if worker := get_worker_info():
            steps = steps[worker.id :: worker.num_workers]
        # A forked worker must not touch CUDA; its DataLoader pins instead.
        pinned = self.pins_memory and worker is None and torch.cuda.is_available()
        if self.log and worker:
            raise LmprepError(
                "a DataLoader's workers take batches before the loop does, which a record cannot "
                "tell; pass num_workers=0. The stream reads ahead by itself"
            )
        if self.log:
            self.log.cut_to(self.start_step)
        for piece, rows, tokens in self._read_ahead(steps):
            for batch in self._batches(piece, rows, tokens, pinned):
                if self.log:
                    self.log.append(batch.step, batch.tokens, batch.digest())
                yield batch

    def _read(self, steps: range) -> tuple[range, Addresses, RowTokens]:
        rows = addresses(self.curriculum, steps, self.rank, self.world_size)
        return steps, rows, read_rows(self.curriculum, rows)

    def _read_ahead(self, steps: range) -> Iterator[tuple[range, Addresses, RowTokens]]:
        """A thread reads the next piece while this one is used, so the loop waits for no disk."""
        pieces = step_ranges(self.curriculum.plan, steps, self.world_size)
        if (first := next(pieces, None)) is None:
            return
        current = self._read(first)
        reader = ThreadPoolExecutor(1, thread_name_prefix="lmprep-prefetch")
        try:
            for piece in pieces:
                coming = reader.submit(self._read, piece)
                yield current
                current = coming.result()
            yield current
        finally:
            reader.shutdown(wait=False, cancel_futures=True)

    def _batches(
        self, steps: range, rows: Addresses, tokens: RowTokens, pinned: bool
    ) -> Iterator[Batch]:
        plan = self.curriculum.plan
        sizes, first_samples = step_rows(plan, steps)
        resets, stop = (rows.step - 1) % plan.run_length == 0, 0
        for step, size, sample in zip(steps, sizes.tolist(), first_samples.tolist(), strict=True):
            first_row = self.rank * size // self.world_size
            start, stop = stop, stop + (self.rank + 1) * size // self.world_size - first_row
            own = slice(start, stop)
            yield Batch(
                *_tensors(tokens, own, pinned),
                torch.from_numpy(rows.source[own].copy()),
                torch.from_numpy(resets[own].copy()),
                step,
                first_row,
                sample + first_row,
                _positions(tokens, own),
                *tokens.left_out_totals(own),
            )


def _positions(tokens: RowTokens, rows: slice) -> torch.Tensor | None:
    if tokens.positions is None:
        return None
    return torch.from_numpy(tokens.positions[rows].astype(np.int64))


def _tensors(tokens: RowTokens, rows: slice, pinned: bool) -> tuple[torch.Tensor, torch.Tensor]:
    if pinned:
        shape = (2, *tokens.inputs[rows].shape)
        both = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=True)
        tokens.ids(rows, out=both.numpy())
        return both[0], both[1]
    pair = tokens.ids(rows)
    return torch.from_numpy(pair[0]), torch.from_numpy(pair[1])


def open_stream(
    recipe: RecipeLike,
    rank: int = 0,
    world_size: int = 1,
    start_step: int = 0,
    *,
    overrides: Overrides = (),
    shards: ShardPaths = (),
    record: StrPath | None = None,
    amend: bool = False,
) -> BatchStream:
    """The batches of a recipe, or of a run folder's stored plan, for your own training loop.

    Each batch is this rank's rows of one step; the ranks in order make the whole step. To resume,
    on any number of ranks, pass the steps already done as `start_step`: there is no other state.
    `recipe` and `overrides` are as for `plan`. `shards` says where they are now.

    `record` is a folder that pins the plan and logs each batch, for `ledger`, `audit`, `trace` and
    `find`. It is cut back to `start_step`. Its recipe may change from there on only with `amend`.
    """
    folder = None if record is None else Path(record)
    recorded = StoredRecord(folder, shards).curriculum if folder and folder_kind(folder) else None
    if amend and not recorded:
        raise LmprepError("amend=True changes the plan of a record; name one that exists")
    if isinstance(recipe, Mapping) or not Path(recipe).is_dir():
        at_step = start_step if recorded else 0
        curriculum = prepare(
            recipe, overrides, shards=shards, parent=recorded, at_step=at_step, amend=amend
        )
    elif overrides:
        raise LmprepError(f"{recipe} is a run, whose plan is fixed; pass overrides with a recipe")
    else:
        curriculum = open_accounted(recipe, shards).curriculum
        if recorded and recorded.plan != curriculum.plan:
            raise LmprepError(f"{folder} is the record of another plan than {recipe}'s")
    curriculum.check_tokens()
    stream = BatchStream(curriculum, rank, world_size, start_step)
    if folder:
        stream.log = RankLog(folder, rank, world_size)
        curriculum.origins = (recorded or curriculum).origins
        begin_record(stream.log, curriculum, start_step)
    for message in curriculum.warnings if rank == 0 else ():
        warn(message)
    return stream
