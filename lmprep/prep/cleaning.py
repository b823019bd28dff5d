"""From the records of some inputs to batches of valid documents, with every record counted."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmprep.errors import LmprepError
from lmprep.prep.corpus import FAULTS, ReadSettings
from lmprep.prep.drops import count_reasons, drop_rows
from lmprep.prep.inputs.archives import unpacked
from lmprep.prep.readers import decoding
from lmprep.prep.readers.base import BinaryFileError, FileSection, RawBatch
from lmprep.prep.readers.fields import Fault, Value
from lmprep.prep.readers.registry import read_records
from lmprep.prep.texts import text_sizes

MAX_NOTES = 10
_BATCH_BYTES = 1 << 20

DropRule = Callable[[pa.RecordBatch], np.ndarray]  # says which rows to drop; a text may be null
# Given every column and the rows to ask about: which of them stay, and how often it was null.
Condition = Callable[[pa.RecordBatch, np.ndarray], tuple[np.ndarray, int]]
# Batches, each with the number of its section. Converting many small files at once is far cheaper.
_Bundle = list[tuple[int, RawBatch]]


def _origins(bundle: _Bundle) -> tuple[np.ndarray, np.ndarray]:
    """Each record's section and row."""
    runs = [(number, records.first_row, len(records.values)) for number, records in bundle]
    sections, first_rows, lengths = np.array(runs).T
    shifts = first_rows - (np.cumsum(lengths) - lengths)
    return np.repeat(sections, lengths), np.arange(lengths.sum()) + np.repeat(shifts, lengths)


def _to_strings(bundle: _Bundle) -> tuple[pa.Array, dict[int, Fault], np.ndarray]:
    """Texts that are null at each fault; the faults by position; which texts needed a U+FFFD."""
    repaired = np.zeros(sum(len(records.values) for _, records in bundle), bool)
    if isinstance(array := bundle[0][1].values, pa.Array):
        return array.view(pa.large_string()), {}, repaired
    values: list[Value] = list(chain.from_iterable(records.values for _, records in bundle))
    # Arrow converts str to strings four times as fast as to bytes.
    kind = pa.large_string() if isinstance(values[0], str) else pa.large_binary()
    with suppress(TypeError, ValueError):
        return pa.array(values, kind).view(pa.large_string()), {}, repaired
    faults = {}
    for number, value in enumerate(values):
        if isinstance(value, Fault):
            values[number], faults[number] = None, value
        elif isinstance(value, str) and not value.isascii():
            values[number], repaired[number] = decoding.SURROGATE.subn("\ufffd", value)
    return pa.array(values, pa.large_string()), faults, repaired


def no_usable_record(shown: str, example: str) -> LmprepError:
    return LmprepError(
        f"no record of {shown} gives a text ({example}); if the text is in another field, pass "
        "--text-field, make this file a source of its own, or leave it out with --ignore"
    )


class Cleaner:
    """Iterate over `batches()`; the other attributes then say what happened.

    `rules` are further reasons to drop a record. The first reason that applies is the one counted.
    `on_drops` gets the origin and the reason of what was dropped.
    """

    def __init__(
        self,
        sections: Sequence[FileSection],
        settings: ReadSettings,
        *,
        skip_faults: bool,
        budget: int | None = None,
        rules: Mapping[str, DropRule] | None = None,
        where: Condition | None = None,
        on_drops: Callable[[pa.RecordBatch], None] | None = None,
    ) -> None:
        self._inputs, self._settings, self._skip_faults = sections, settings, skip_faults
        self._budget, self._rules = budget, rules or {}
        self._where, self._on_drops = where, on_drops
        self._sections: list[FileSection] = []  # so far, with the members in place of an archive
        self._input_labels: list[str] = []  # for each of those
        self._records: Counter[int] = Counter()  # by section
        self._fieldless: Counter[int] = Counter()  # by section
        self._first_faults: dict[int, Fault] = {}
        self._noted_repairs: set[int] = set()
        self.dropped: Counter[str] = Counter()  # by reason
        self.read = self.repaired = self.text_bytes = self.nulls = 0
        self.cut = False  # whether the budget ran out
        self.cut_in: str | None = None  # the label of the file in which it did
        self.notes: list[str] = []
        self.binaries: list[str] = []

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Batches with the corpus's columns, the kept fields and `repaired`."""
        for bundle in self._bundles():
            yield self._clean(bundle)
            if self.cut:
                return
        for number, fault in self._first_faults.items():
            section = self._sections[number]
            if self._fieldless[number] == self._records[number] and not section.span:
                raise no_usable_record(section.shown, f"{fault.place}: {fault.detail}")

    def _each_section(self) -> Iterator[FileSection]:
        for whole in self._inputs:
            for file in unpacked(whole.file, self.binaries):
                self._sections.append(whole if file is whole.file else FileSection(file))
                self._input_labels.append(whole.file.label)
                yield self._sections[-1]

    def _read(self, section: FileSection) -> Iterable[RawBatch]:
        try:
            yield from read_records(section, self._settings)
        except BinaryFileError:
            if section.file.named or section.file.format != "text":
                raise
            self.binaries.append(section.file.label)

    def _bundles(self) -> Iterator[_Bundle]:
        """Lists of Python values are bundled. An array stands alone."""
        bundle: _Bundle = []
        size = 0
        for number, section in enumerate(self._each_section()):
            for records in filter(lambda records: len(records.values), self._read(section)):
                is_array = isinstance(records.values, pa.Array)
                if is_array and bundle:
                    yield bundle
                    bundle = []
                bundle.append((number, records))
                size += records.size + 64 * len(records.values)
                left = _BATCH_BYTES if self._budget is None else self._budget - self.text_bytes
                if is_array or size > min(_BATCH_BYTES, left):
                    yield bundle
                    bundle, size = [], 0
        if bundle:
            yield bundle

    def _clean(self, bundle: _Bundle) -> pa.RecordBatch:
        sections, rows = _origins(bundle)
        texts, faults, repaired = _to_strings(bundle)
        if self._settings.strip and not self._settings.chat:  # its reader strips each turn
            texts = pc.utf8_trim_whitespace(texts)
        lengths = text_sizes(texts)
        if lengths.max() > decoding.MAX_DOCUMENT_BYTES:
            worst = lengths.argmax()
            place = f"{self._sections[sections[worst]].shown}, row {rows[worst]},"
            raise decoding.too_large(place, "break it into shorter records")
        first, last = bundle[0][0], bundle[-1][0]
        labels = pa.array(
            [each.file.label for each in self._sections[first : last + 1]], pa.string()
        )
        columns = {"text": texts, "file": labels.take(sections - first), "row": rows}
        fields = {
            name: pa.concat_arrays([records.columns[name] for _, records in bundle])
            for name in bundle[0][1].columns
        }
        kept = {n: column for n, column in fields.items() if n not in self._settings.where_fields}
        batch = pa.record_batch(columns | kept | {"repaired": repaired})

        drops = list(self._drops(batch, lengths))
        if self._where:
            every = pa.record_batch(columns | fields | {"text": texts.fill_null("")})
            asked = ~np.logical_or.reduce([dropped for _, dropped in drops])
            passed, nulls = self._where(every, asked)
            drops.append(("where", ~passed))
        drops += [(reason, rule(batch)) for reason, rule in self._rules.items()]
        keep = ~np.logical_or.reduce([dropped for _, dropped in drops])
        read = self._within_budget(lengths * keep)
        if self.cut:
            self.cut_in = self._input_labels[sections[read]]
        keep[read:] = False
        if self._where:
            asked[read:] = False
            self.nulls += self._where(every, asked)[1] if self.cut else nulls
        if not keep[:read].all():
            self._count_drops(batch.slice(0, read), drops, faults)
        for number, records in bundle:
            self._records[number] += len(records.values)
        self.read += read
        self.repaired += int((repaired & keep).sum())
        self.text_bytes += int(lengths[keep].sum())
        for number in sorted({*faults, *np.flatnonzero(repaired & keep).tolist()}):
            if number < read:
                self._report(int(sections[number]), int(rows[number]), faults.get(number))
        return batch if keep.all() else batch.filter(keep)

    def _drops(self, batch: pa.RecordBatch, sizes: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Each reason, and the rows that it applies to."""
        yield "null", batch["text"].is_null().to_numpy(zero_copy_only=False)
        yield "empty", sizes == 0
        if self._settings.min_chars > 1:
            characters = pc.utf8_length(batch["text"]).fill_null(0).to_numpy()
            yield "too_short", characters < self._settings.min_chars

    def _count_drops(
        self, batch: pa.RecordBatch, drops: list[tuple[str, np.ndarray]], faults: dict[int, Fault]
    ) -> None:
        reasons = [*(reason for reason, _ in drops), *FAULTS]
        codes = np.select([dropped for _, dropped in drops], range(len(drops)), -1)
        codes[list(faults)] = [reasons.index(fault.reason) for fault in faults.values()]
        codes = codes[: len(batch)]
        self.dropped.update(count_reasons(reasons, codes))
        if self._on_drops:
            source = self._inputs[0].file.label.partition("/")[0]
            self._on_drops(drop_rows(source, batch, reasons, codes))

    def _within_budget(self, kept_bytes: np.ndarray) -> int:
        """How many of the records are read before the first that would pass the budget."""
        if self._budget is None:
            return len(kept_bytes)
        read = int(np.searchsorted(np.cumsum(kept_bytes), self._budget - self.text_bytes, "right"))
        self.cut = read < len(kept_bytes)
        return read

    def _report(self, section: int, row: int, fault: Fault | None) -> None:
        """Note or raise a fault; with none, the record was repaired."""
        file = self._sections[section].file
        if fault is None:
            if section in self._noted_repairs:
                return
            self._noted_repairs.add(section)
            note = f"{file.label}, row {row}: a lone surrogate was replaced with U+FFFD"
        elif self._skip_faults:
            fieldless = fault.reason in ("missing", "malformed")
            self._fieldless[section] += fieldless and file.format != "text"
            self._first_faults.setdefault(section, fault)
            note = f"{file.label}, {fault.place}: skipped as {fault.reason}: {fault.detail}"
        else:
            flag = "--chat [SOURCE=]FIELD" if self._settings.chat else "--text-field"
            of_field = fault.reason in ("missing", "wrong_type")
            option = f", pass another {flag}, --ignore the file" if of_field else ""
            raise LmprepError(
                f"{file.location.shown}, {fault.place}: {fault.detail}. Fix the record{option}, "
                "or pass --on-error skip to count and skip such records"
            )
        if len(self.notes) < MAX_NOTES:
            self.notes.append(note.encode(errors="backslashreplace").decode())
