"""Learns from a batch: accumulation, the sums over ranks, clipping and the update."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.stream import Batch
from lmprep.models.base import IGNORE, ModelOutput
from lmprep.train.devices.parallel import Parallel, local_part
from lmprep.train.optim.optimizers import Optimizers


@dataclass(frozen=True)
class Outcome:
    """What a step measured, over all ranks and equal on each."""

    tokens: int  # sampled: the trained, withheld and masked targets
    targets: int  # trained
    divisor: int  # of the summed loss, for the gradient; see `Batch.loss_divisor`
    digest: int  # of this step's rows
    stop: bool  # some rank has been asked to
    loss: float = math.nan  # the mean cross-entropy
    norm: float = math.nan  # of the gradient, before clipping
    stats: dict[str, tuple[float, float]] = field(default_factory=dict)


def seed_torch(device: torch.device, *position: object) -> None:
    """Randomness is a function of the seed and the position, so there is none to save."""
    seed = xxhash.xxh3_64_intdigest(repr(position).encode())
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class Carry:
    """The state that each of this rank's rows takes from one step to the next."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []  # empty if every row starts afresh
        self.first_row = 0

    def for_batch(self, batch: Batch, fresh: list[Tensor]) -> list[Tensor]:
        if not self.tensors or batch.resets.all():
            return fresh
        start = batch.first_row - self.first_row  # a checkpoint holds the rows of all ranks
        state = []
        for blank, kept in zip(fresh, self.tensors, strict=True):
            resets = batch.resets.to(blank.device).view(-1, *[1] * (blank.ndim - 1))
            state.append(torch.where(resets, blank, kept[start : start + len(blank)].to(blank)))
        return state

    def keep(self, tensors: list[Tensor], first_row: int = 0) -> None:
        self.tensors, self.first_row = tensors, first_row


class Learner:
    def __init__(
        self,
        parallel: Parallel,
        optimizers: Optimizers,
        curriculum: Curriculum,
        stop_requested: Callable[[], bool],
    ) -> None:
        recipe, packing = curriculum.recipe, curriculum.packing
        self.parallel, self.optimizers = parallel, optimizers
        self.model, self.world = parallel.model, parallel.world
        self.seed, self.micro_batch_size = recipe.seed, recipe.micro_batch_size
        device = self.world.device
        self.carries_state = packing.CONTINUES and bool(self.model.initial_state(1, device))
        self.carry = Carry()
        # A compiled model would be compiled again for each length.
        self._trims_padding = packing.PADS and not parallel.compiled
        self._pads_rows = parallel.compiled and self.model.compiles_statically
        self._usual_batch = recipe.train.batch_size
        self.stop_requested = stop_requested
        self._parameters = list(self.model.parameters())
        self._gradients: list[Tensor] = []
        self._to_mean = 1.0  # turns the stored gradients into those of the mean loss

    def rows_at_once(self, batch_size: int) -> int:
        """Where rows are padded, the same at every step, and with as few blank ones as can be."""
        share = math.ceil((self._usual_batch if self._pads_rows else batch_size) / self.world.size)
        rows = min(self.micro_batch_size, share)
        return math.ceil(share / math.ceil(share / rows)) if self._pads_rows else rows

    @contextmanager
    def rehearsing(self, like: Batch) -> Iterator[Callable[[int], object]]:
        """Yields what takes a gradient on so many blank rows. The model is left as it was."""

        def rehearse(rows: int) -> None:
            blank = like.input_ids.new_zeros(rows, like.input_ids.shape[1]).to(self.world.device)
            self._learn(blank, blank, None if like.position_ids is None else blank, [], 0.0, True)

        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        with self.parallel.uncompiled():
            yield rehearse
        self._drop_gradients()
        for name, before in buffers.items():
            self.model.get_buffer(name).detach().copy_(before)

    def backward(self, batch: Batch, batch_size: int, loss_scale: float) -> Outcome:
        """Take the gradient of a step of `batch_size` rows, of which `batch` is this rank's."""
        # The real targets of all ranks are not known yet, so divide by the slots for now.
        weight = loss_scale / (batch_size * batch.input_ids.shape[1])
        sums, stat_names = self._accumulate(batch, batch_size, weight * self.world.size)
        self.parallel.check_ranks_agree()
        self._gradients = [local_part(p.grad) for p in self._parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(self._gradients).to(sums)
        if not (self.parallel.sharded or self.world.leads):  # copies of one gradient count once
            norm = torch.zeros_like(norm)
        counted, (square, loss, *stats) = self._share(
            batch, torch.cat((norm.square().view(1), sums))
        )
        self._to_mean = 1 / (weight * max(counted.divisor, 1))
        return replace(
            counted,
            loss=loss / max(counted.targets, 1),
            norm=math.sqrt(square) * self._to_mean,
            stats=dict(zip(stat_names, zip(stats[::2], stats[1::2], strict=True), strict=True)),
        )

    def pass_over(self, batch: Batch) -> Outcome:
        """Count a step's rows without learning from them."""
        return self._share(batch, torch.zeros(0, device=self.world.device))[0]

    def update(self, outcome: Outcome, max_norm: float, lr_scale: float) -> None:
        factor = self._to_mean * (max_norm / outcome.norm if outcome.norm > max_norm else 1)
        if not math.isclose(factor, 1, rel_tol=1e-12):
            torch._foreach_mul_(self._gradients, factor)
        self.optimizers.step(lr_scale)
        self._drop_gradients()

    def discard(self, *, keep_carry: bool = False) -> None:
        """Unless what the rows last read is still good, they start afresh."""
        self._drop_gradients()
        if not keep_carry:
            self.carry.keep([])

    def _drop_gradients(self) -> None:
        self._gradients = []
        for parameter in self._parameters:
            parameter.grad = None

    def _accumulate(self, batch: Batch, batch_size: int, weight: float) -> tuple[Tensor, list[str]]:
        """This rank's summed loss, then each statistic's two sums; and the statistics' names."""
        device, rows = self.world.device, len(batch.input_ids)
        inputs = batch.input_ids.to(device, non_blocking=True)
        targets = batch.target_ids.to(device, non_blocking=True)
        positions = None if batch.position_ids is None else batch.position_ids.to(device)
        fresh = self.model.initial_state(rows, device) if self.carries_state and rows else []
        state = self.carry.for_batch(batch, fresh) if fresh else []
        most_rows = -(-batch_size // self.world.size)
        starts = range(0, most_rows, self.rows_at_once(batch_size))
        if self._pads_rows and (missing := len(starts) * starts.step - rows):
            below, rows = (0, 0, 0, missing), rows + missing
            inputs, targets = F.pad(inputs, below), F.pad(targets, below, value=IGNORE)
            positions = None if positions is None else F.pad(positions, below)
        sums, carried = [], []
        for start in starts:
            seed_torch(device, self.seed, batch.step, batch.first_row + start)
            last, part = start == starts[-1], slice(start, start + starts.step)
            if start < rows:
                part_state = [tensor[part] for tensor in state]
                used = part, slice(self._length(batch.target_ids[part]))
                places = None if positions is None else positions[used]
                output = self._learn(inputs[used], targets[used], places, part_state, weight, last)
                sums.append(_figures(output))
                carried.append([tensor.detach() for tensor in output.state] if state else [])
            else:  # out of rows, but the other ranks wait for this one's gradient
                blank = inputs.new_zeros(1, inputs.shape[1])
                output = self._learn(blank, blank, None, [], 0.0, last)
                sums.append(torch.zeros_like(_figures(output)))
        self.carry.keep([torch.cat(parts) for parts in zip(*carried, strict=True)], batch.first_row)
        return sum(sums[1:], sums[0]), list(output.stats)

    def _length(self, targets: Tensor) -> int | None:
        """As far as the last target of any row."""
        if not self._trims_padding:
            return None
        trained = (targets != IGNORE).any(0).nonzero()
        return int(trained[-1]) + 1 if len(trained) else None

    def _learn(
        self,
        inputs: Tensor,
        targets: Tensor,
        positions: Tensor | None,
        state: list[Tensor],
        weight: float,
        last: bool,
    ) -> ModelOutput:
        with self.parallel.micro_batch(last):
            with self.parallel.autocast():
                output: ModelOutput = self.parallel.forward(
                    inputs, targets, state or None, position_ids=positions
                )
            ((output.loss_sum + output.extra_sum) * weight).backward()
        return output

    def _share(self, batch: Batch, figures: Tensor) -> tuple[Outcome, list[float]]:
        """Sum the counts and `figures` over ranks: one exchange, and one wait for the device."""
        counts = [batch.tokens, batch.trained_tokens, batch.loss_divisor]
        digest, stop = batch.digest(), self.stop_requested()
        if self.world.size == 1:
            tokens, trained, divisor = counts
            return Outcome(tokens, trained, divisor, digest, stop), figures.tolist()
        counts += [digest >> 32, digest & 0xFFFFFFFF, stop]  # halves add up exactly in float64
        mine = torch.cat((torch.tensor(counts, dtype=torch.float64).to(figures.device), figures))
        totals = self.world.sum(mine).tolist()
        tokens, trained, divisor, high, low, stops = map(int, totals[: len(counts)])
        digest = ((high << 32) + low) % 2**64
        return Outcome(tokens, trained, divisor, digest, stops > 0), totals[len(counts) :]


def _figures(output: ModelOutput) -> Tensor:
    loss = output.loss_sum.detach()
    figures = [loss, *(value for pair in output.stats.values() for value in pair)]
    return torch.stack([figure.detach().to(loss.device, torch.float64) for figure in figures])
