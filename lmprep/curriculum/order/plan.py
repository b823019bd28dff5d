"""The plan: plain data from which the whole order follows. A run stores it.

A *draw* takes one unit of a source: a window, a document, or a run of `run_length` windows that
one row follows for as many steps. A *sample* is one row of one step. Steps count from 1, and
everything else from 0.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from lmprep.curriculum.order.mixing import Mixer
from lmprep.curriculum.order.permutation import Shuffles
from lmprep.curriculum.recipe.settings import PackingName
from lmprep.errors import LmprepError
from lmprep.shards.reader import PlacedDocument
from lmprep.shards.stretches import Stretches
from lmprep.storage.records import Record, added

ORDER_VERSION = 1


class Pin(Record):
    """A source as it was when it entered the plan.

    tokens = available_tokens + edge_tokens + short_tokens + cropped_tokens + tail_tokens
    """

    name: str
    tokens: int  # of its training split
    identity: str
    val_tokens: int  # of its held-out split
    val_identity: str
    tail_tokens: int  # held out by `val_tail`, from the end of the training split
    windows: int  # the rows of one epoch
    available_tokens: int  # the targets of one epoch
    edge_tokens: int
    short_tokens: int = 0
    cropped_tokens: int = 0
    rows_hash: str | None = added(None)  # of its row table, under `bestfit`
    since_step: int = 0  # the steps that were done when it entered
    # By split, the stretches of held-out text that are trained on too; see planning/overlap.py.
    trained_on: dict[str, list[tuple[int, int]]] = added({})
    masks: dict[str, str] = added({})  # their hash by split, if only the assistant is trained on

    @property
    def tail_start(self) -> int:
        return self.tokens - self.tail_tokens


class PlanSegment(Record):
    """A phase, or the part of one between amendments. The mappings hold its weighted sources.

    One that an amendment cut short keeps its quotas, since its order depends on them.
    """

    name: str
    first_step: int
    last_step: int
    batch_size: int
    first_sample: int
    quotas: dict[str, int]  # draws
    cursors: dict[str, int]  # draws before this segment
    requested: dict[str, float]  # the recipe's weights as shares; only for display

    @cached_property
    def draws(self) -> int:
        return sum(self.quotas.values())


class Amendment(Record):
    step: int  # the steps that were done
    changes: list[str]


class Withholding(Record):
    """The documents that `data.withhold` names, from some step on. None of them is held out."""

    after_step: int  # the steps that were done
    documents: dict[str, list[PlacedDocument]]  # by source, in stored order

    @cached_property
    def origins(self) -> list[tuple[str, int]]:
        return sorted({(d.file, d.row) for own in self.documents.values() for d in own})

    @cached_property
    def stretches(self) -> dict[str, Stretches]:
        return {
            name: Stretches([(document.start, document.stop) for document in own])
            for name, own in self.documents.items()
        }


class Plan(Record):
    order_version: int
    seed: int
    seq_len: int
    packing: PackingName
    run_length: int  # 1 except for streams
    min_tokens: int
    crop_limits: tuple[int, int]  # a 32-bit hash below these keeps the start, the end; else any
    vocab_size: int
    tokenizer_hash: str | None
    pins: list[Pin]  # in the order of `sources`
    segments: list[PlanSegment]
    amendments: list[Amendment]
    withholdings: list[Withholding] = added([])  # each lasts until the next

    @property
    def steps(self) -> int:
        return self.segments[-1].last_step if self.segments else 0

    @cached_property
    def sources(self) -> list[str]:
        """Names, in the order that `source_ids` index."""
        return [pin.name for pin in self.pins]

    @cached_property
    def weighted(self) -> set[str]:
        """The sources to which some phase gives a weight."""
        return {name for segment in self.segments for name in segment.quotas}

    @cached_property
    def source_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.sources)}

    @cached_property
    def shuffles(self) -> Shuffles:
        return Shuffles(self.seed, self.sources, [self.units(name) for name in self.sources])

    @cached_property
    def _mixers(self) -> dict[int, Mixer]:
        return {}

    def changed(self, **fields: object) -> "Plan":
        """A copy with other fields. `model_copy` would carry the cached properties over."""
        return Plan.model_validate({key: getattr(self, key) for key in Plan.model_fields} | fields)

    def extended(self, segments: list[PlanSegment]) -> "Plan":
        return self.changed(segments=self.segments + segments)

    def fits_tokenizer(self, vocab_size: int, tokenizer_hash: str | None) -> bool:
        """Whether such ids mean what the plan's do. Imported shards may have only a size."""
        hashes = {self.tokenizer_hash, tokenizer_hash} - {None}
        return self.vocab_size == vocab_size and len(hashes) < 2

    def pin(self, source: str) -> Pin:
        return self.pins[self.source_numbers[source]]

    def units(self, source: str) -> int:
        """The draws of one epoch."""
        return self.pin(source).windows // self.run_length

    def mixer(self, segment: PlanSegment) -> Mixer:
        if segment.first_step not in self._mixers:
            quotas = {self.source_numbers[name]: n for name, n in segment.quotas.items()}
            self._mixers[segment.first_step] = Mixer(quotas)
        return self._mixers[segment.first_step]

    def withheld(self, source: str, steps: np.ndarray) -> Iterator[tuple[np.ndarray, Stretches]]:
        """For each list with documents of a source: which of `steps` it rules, and their tokens."""
        ruling = np.searchsorted([each.after_step for each in self.withholdings], steps) - 1
        for number, each in enumerate(self.withholdings):
            if source in each.documents:
                yield ruling == number, each.stretches[source]

    def check_step(self, step: int, lowest: int = 1) -> None:
        if not lowest <= step <= self.steps:
            raise LmprepError(
                f"step {step:,} is outside the plan; choose one from {lowest} to {self.steps:,}"
            )

    def segment_at(self, step: int) -> PlanSegment:
        """Step 0, the state before training, belongs to the first segment."""
        self.check_step(step, lowest=0)
        return self.segments[bisect_left(self.segments, step, key=lambda s: s.last_step)]

    def phase_at(self, step: int) -> str:
        return self.segment_at(step).name

    def batch_size_at(self, step: int) -> int:
        """The rows of a step, over all ranks. Only the end of an `epochs` budget falls short."""
        segment = self.segment_at(step)
        block = max(step - segment.first_step, 0) // self.run_length
        return min(segment.batch_size, segment.draws - block * segment.batch_size)

    def segment_draws(self, segment: PlanSegment, step: int) -> dict[str, int]:
        """Each weighted source's draws that `segment` has begun by the end of `step`."""
        steps = max(min(step, segment.last_step) - segment.first_step + 1, 0)
        draws = min(-(-steps // self.run_length) * segment.batch_size, segment.draws)
        if draws == segment.draws:
            return dict(segment.quotas)
        counts = self.mixer(segment).counts(draws)
        return {name: counts.get(self.source_numbers[name], 0) for name in segment.quotas}

    def cursors_at(self, step: int) -> dict[str, int]:
        """Every source's draws that have begun by the end of `step`."""
        cursors = dict.fromkeys(self.sources, 0)
        for segment in self.segments:
            if segment.first_step <= step:
                for name, draws in self.segment_draws(segment, step).items():
                    cursors[name] += draws
        return cursors

    def steps_of_places(self, segment: PlanSegment, places: np.ndarray) -> np.ndarray:
        """The step at which each of these draws of a segment begins."""
        return segment.first_step + places // segment.batch_size * self.run_length

    def step_of_draw(self, source: str, draw: int) -> int | None:
        """The step at which a source's draw begins, or None if the plan never reaches it."""
        for segment in self.segments:
            number = draw - segment.cursors.get(source, 0)
            if 0 <= number < segment.quotas.get(source, 0):
                places = self.mixer(segment).positions(self.source_numbers[source], [number])
                step = int(self.steps_of_places(segment, places)[0])
                if step <= segment.last_step:
                    return step
        return None
