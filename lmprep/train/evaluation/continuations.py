"""The log-probability of a continuation after a context, by lm-evaluation-harness's rules."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.models.base import IGNORE, LanguageModel
from lmprep.train.devices.world import World
from lmprep.train.evaluation.texts import opening_id

CPU_BATCH_TOKENS = 1024  # more would only leave the cache, and need more padding
_MOST_BRANCH_TOKENS = 512  # in a row, whose attention grows with the square of its length


class Request(NamedTuple):
    ids: list[int]  # the context, of one token or more, and then the continuation
    scored: int  # the continuation's tokens


class Likelihood(NamedTuple):
    log_probability: float
    greedy: bool  # whether each token was the likeliest


class PromptEncoder:
    def __init__(self, curriculum: Curriculum) -> None:
        self.encode = lru_cache(maxsize=64)(curriculum.tokenizer().encode)  # choices share contexts
        self.opening, self.with_bos = opening_id(curriculum), curriculum.begins_with_bos

    def context(self, text: str) -> list[int]:
        ids = self.encode(text)
        return [self.opening, *ids] if self.with_bos or not ids else ids

    def request(self, context: str, continuation: str) -> Request:
        """White space at the context's end belongs to the continuation, as tokens begin with it."""
        head = context.rstrip()
        rest = self.encode(context + continuation)[len(self.encode(head)) :]
        return Request(self.context(head) + rest, len(rest))


def windows(request: Request, context: int, stride: int) -> Iterator[Request]:
    """Pieces that the model can hold, each scoring `stride` tokens after all the text that fits."""
    first = len(request.ids) - request.scored
    for start in range(first, len(request.ids), stride):
        stop = min(start + stride, len(request.ids))
        yield Request(request.ids[max(stop - context - 1, 0) : stop], stop - start)


class _Row(NamedTuple):
    """Windows whose first `trunk` tokens are the same, each with the number of its request."""

    trunk: int
    branches: list[tuple[int, Request]]

    @property
    def length(self) -> int:
        return self.trunk + sum(len(window.ids) - 1 - self.trunk for _, window in self.branches)


def _trunk(a: Request, b: Request) -> int:
    """The inputs that both begin with, and after which neither has a target to score."""
    heads = [window.ids[: -window.scored - 1] for window in (a, b)]
    return len(os.path.commonprefix(heads))  # noqa: RUF071


def _shared_rows(pieces: list[tuple[int, Request]]) -> list[_Row]:
    """A window joins the row before it if that saves work. A question's choices are neighbours."""
    rows: list[_Row] = []
    for piece in pieces:
        alone = _Row(len(piece[1].ids) - piece[1].scored - 1, [piece])
        if rows:
            trunk = min(rows[-1].trunk, _trunk(rows[-1].branches[0][1], piece[1]))
            both = _Row(trunk, [*rows[-1].branches, piece])
            saved = rows[-1].length + alone.length - both.length
            if saved > alone.trunk / 2 and both.length - trunk <= _MOST_BRANCH_TOKENS:
                rows[-1] = both
                continue
        rows.append(alone)
    return rows


def _batches(rows: list[_Row], tokens: int) -> Iterator[list[_Row]]:
    """Longest first, so that little is padding and a lack of memory shows at once."""
    rows, start = sorted(rows, key=lambda row: -row.length), 0
    while start < len(rows):
        count = max(tokens // rows[start].length, 1)
        yield rows[start : start + count]
        start += count


def _laid_out(batch: list[_Row]) -> np.ndarray:
    """[4, rows, positions]: each slot's input, target, branch, and the number of its request."""
    slots = np.zeros((4, len(batch), batch[0].length), np.int64)
    slots[1], slots[2] = IGNORE, -1
    for row, (inputs, targets, branches, owners) in zip(batch, slots.swapaxes(0, 1), strict=True):
        start = row.trunk
        inputs[:start], branches[:start] = row.branches[0][1].ids[:start], 0
        for branch, (number, (ids, scored)) in enumerate(row.branches, 1):
            stop = start + len(ids) - 1 - row.trunk
            inputs[start:stop], targets[stop - scored : stop] = ids[row.trunk : -1], ids[-scored:]
            branches[start:stop], owners[start:stop] = branch, number
            start = stop
    return slots


@dataclass
class ContinuationScorer:
    """Every rank must make the same calls. The caller chooses evaluation mode and the precision."""

    model: LanguageModel
    world: World
    context: int  # the most tokens that the model reads at once
    batch_tokens: int

    @classmethod
    def of(cls, model: LanguageModel, curriculum: Curriculum, world: World, rows: int) -> Self:
        """A published model keeps its own context, however short the rows that it goes on with."""
        seq_len = curriculum.recipe.data.seq_len
        return cls(model, world, getattr(model, "context", None) or seq_len, rows * seq_len)

    def cuts(self, request: Request) -> bool:
        return len(request.ids) > self.context + 1

    def likelihoods(
        self,
        requests: Sequence[Request],
        advance: Callable[[int], object] = lambda tokens: None,
        *,
        rolling: bool = False,
    ) -> list[Likelihood]:
        """`advance` is told of scored tokens. With `rolling`, windows overlap only at the end."""
        pieces = []
        for number, request in enumerate(requests):
            whole = rolling or request.scored <= self.context
            stride = self.context if whole else max(self.context // 2, 1)
            pieces += [(number, window) for window in windows(request, self.context, stride)]
        shares = self.model.reads_branches
        rows = _shared_rows(pieces) if shares else [_Row(0, [piece]) for piece in pieces]
        nats, misses = self._sums(rows, len(requests), advance).tolist()
        return [Likelihood(-loss, not missed) for loss, missed in zip(nats, misses, strict=True)]

    @torch.no_grad()
    def _sums(self, rows: list[_Row], count: int, advance: Callable[[int], object]) -> torch.Tensor:
        """[2, count]: each request's loss, and its tokens that were not the likeliest."""
        world, tokens = self.world, self.batch_tokens
        tokens = min(tokens, CPU_BATCH_TOKENS) if world.device.type == "cpu" else tokens
        batches, sums = list(_batches(rows, tokens)), np.zeros((2, count))
        for first in range(0, len(batches), world.size):
            turn = batches[first : first + world.size]
            # A rank that has run out still makes the call, since a sharded model waits for all.
            slots = _laid_out(turn[min(world.rank, len(turn) - 1)])
            inputs, targets, branches = torch.from_numpy(slots[:3]).to(world.device)
            forked = branches if slots[2].max() > 1 else None
            output = self.model(inputs, targets, per_token=True, branches=forked)
            if world.rank < len(turn):
                real = slots[1] != IGNORE
                for total, values in zip(
                    sums, (output.token_losses, ~output.token_hits), strict=True
                ):
                    np.add.at(total, slots[3][real], values.cpu().double().numpy()[real])
            advance(sum(w.scored for batch in turn for row in batch for _, w in row.branches))
        return world.sum(torch.from_numpy(sums).to(world.device))
