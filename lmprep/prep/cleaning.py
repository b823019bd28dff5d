"""From the records of some inputs to batches of valid documents, with every record counted."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.corpus import Settings
from lmprep.prep.readers import decoding
from lmprep.prep.readers.base import BinaryFileError, InputFile, Piece, Records
from lmprep.prep.readers.fields import Fault, Value
from lmprep.prep.readers.registry import read_records
from lmprep.prep.texts import text_sizes

SCHEMA = pa.schema([("text", pa.large_string()), ("file", pa.string()), ("row", pa.int64())])
MAX_NOTES = 10
_BATCH_BYTES = 1 << 20


@dataclass
class _Raw:
    """Records of one or more files. Converting many small files at once is far cheaper."""

    values: "list[Value] | pa.Array" = field(default_factory=list)
    runs: list[tuple[int, int, int]] = field(default_factory=list)  # piece, first row, length
    size: int = 0

    def add(self, piece: int, records: Records) -> None:
        self.values += records.values
        self.runs.append((piece, records.first_row, len(records.values)))
        self.size += records.size + 64 * len(records.values)

    def origins(self) -> tuple[np.ndarray, np.ndarray]:
        """Each record's piece and row."""
        pieces, first_rows, lengths = np.array(self.runs).T
        shifts = first_rows - (np.cumsum(lengths) - lengths)
        return np.repeat(pieces, lengths), np.arange(lengths.sum()) + np.repeat(shifts, lengths)


def _join(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Twice as fast as `pa.array`, but only for values that are all str or all bytes."""
    encoded = list(map(str.encode, values)) if isinstance(values[0], str) else values
    data = b"".join(encoded)
    offsets = np.zeros(len(values) + 1, np.int32 if kind == pa.string() else np.int64)
    np.cumsum(np.fromiter(map(len, encoded), np.int64, len(values)), out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind, len(values), buffers)


def _from_numpy(values: np.ndarray) -> pa.Array:
    """`pa.array`, without the time that it takes to import numpy.ma, and pandas if installed."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(data)])


def _to_binary(values: "list[Value] | pa.Array") -> tuple[pa.Array, dict[int, Fault]]:
    """A large_binary array that is null at each fault, and the faults by position."""
    if isinstance(values, pa.Array):
        return values, {}
    try:
        return _join(values, pa.large_binary()), {}
    except (TypeError, UnicodeEncodeError):
        faults = {n: value for n, value in enumerate(values) if isinstance(value, Fault)}
        plain = [
            None if n in faults else decoding.to_bytes(value) if isinstance(value, str) else value
            for n, value in enumerate(values)
        ]
        return pa.array(plain, pa.large_binary()), faults


def _repair(binary: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Valid strings, and which of them needed a U+FFFD."""
    repaired = np.zeros(len(binary), bool)
    texts = binary.view(pa.large_string())
    try:
        texts.validate(full=True)
        return texts, repaired
    except pa.ArrowInvalid:
        pass
    mended = binary.to_pylist()
    for number, value in enumerate(mended):
        if value is not None:
            mended[number] = value.decode(errors="replace").encode()
            repaired[number] = mended[number] != value
    return pa.array(mended, pa.large_binary()).view(pa.large_string()), repaired


def no_usable_record(shown: str, example: str) -> LmprepError:
    return LmprepError(
        f"no record of {shown} has the text field ({example}); pass --text-field, "
        "or make this file a source of its own"
    )


class Cleaner:
    """Iterate over `batches()`; the other attributes then say what happened."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        settings: Settings,
        *,
        skip_faults: bool,
        budget: int | None = None,
        is_excluded: Callable[[pa.Array], np.ndarray] | None = None,
    ) -> None:
        self._pieces, self._settings, self._skip_faults = pieces, settings, skip_faults
        self._budget, self._is_excluded = budget, is_excluded
        self._labels = _join([piece.file.label for piece in pieces], pa.string())
        self._records = np.zeros(len(pieces), np.int64)
        self._fieldless: Counter[int] = Counter()  # by piece
        self._first_faults: dict[int, Fault] = {}
        self._noted_repairs: set[int] = set()
        self.tally: Counter[str] = Counter()
        self.text_bytes = 0
        self.cut = False  # whether the budget ran out
        self.notes: list[str] = []
        self.binaries: list[str] = []

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Batches with the corpus's columns and `repaired`."""
        for raw in self._raw():
            yield self._clean(raw)
            if self.cut:
                return
        for number, fault in self._first_faults.items():
            piece = self._pieces[number]
            if self._fieldless[number] == self._records[number] and not piece.span:
                raise no_usable_record(piece.shown, f"{fault.place}: {fault.detail}")

    def _read(self, piece: Piece) -> Iterable[Records]:
        try:
            yield from read_records(piece, self._settings)
        except BinaryFileError:
            if piece.file.named or piece.file.format != "text":
                raise
            self.binaries.append(piece.file.label)

    def _raw(self) -> Iterator[_Raw]:
        raw = _Raw()
        for number, piece in enumerate(self._pieces):
            for records in self._read(piece):
                if isinstance(records.values, pa.Array):
                    if raw.values:
                        yield raw
                    raw = _Raw()
                    yield _Raw(records.values, [(number, records.first_row, len(records.values))])
                    continue
                raw.add(number, records)
                left = _BATCH_BYTES if self._budget is None else self._budget - self.text_bytes
                if raw.values and raw.size > min(_BATCH_BYTES, left):
                    yield raw
                    raw = _Raw()
        if raw.values:
            yield raw

    def _clean(self, raw: _Raw) -> pa.RecordBatch:
        pieces, rows = raw.origins()
        binary, faults = _to_binary(raw.values)
        texts, repaired = _repair(binary)
        lengths = text_sizes(texts)
        if lengths.max() > decoding.MAX_DOCUMENT_BYTES:
            worst = lengths.argmax()
            place = f"{self._pieces[pieces[worst]].shown}, row {rows[worst]},"
            raise decoding.too_large(place, "break it into shorter records")
        drops = self._drops(texts, lengths)
        keep = ~np.logical_or.reduce(list(drops.values()))
        read = self._within_budget(lengths * keep)
        keep[read:] = False

        self.tally["read"] += read
        self._records += np.bincount(pieces[:read], minlength=len(self._pieces))
        counted = np.zeros(read, bool)
        counted[[number for number in faults if number < read]] = True
        for reason, dropped in drops.items():
            self.tally[reason] += int((dropped[:read] & ~counted).sum())
            counted |= dropped[:read]
        self.tally["repaired"] += int((repaired & keep).sum())
        self.text_bytes += int(lengths[keep].sum())
        for number in sorted({*faults, *np.flatnonzero(repaired & keep).tolist()}):
            if number < read:
                self._report(int(pieces[number]), int(rows[number]), faults.get(number))

        one_file = pieces[0] == pieces[-1]
        files = (
            pa.repeat(self._labels[pieces[0]], len(rows)) if one_file else self._labels.take(pieces)
        )
        columns = [texts, files, _from_numpy(rows), _from_numpy(repaired)]
        batch = pa.record_batch(columns, [*SCHEMA.names, "repaired"])
        return batch if keep.all() else batch.filter(keep)

    def _drops(self, texts: pa.Array, lengths: np.ndarray) -> dict[str, np.ndarray]:
        """Which texts each reason applies to. The first reason that applies is the one counted."""
        drops = {"null": np.zeros(len(texts), bool), "empty": lengths == 0}
        if texts.null_count:
            drops["null"] = texts.is_null().to_numpy(zero_copy_only=False)
        if self._settings.min_chars > 1:
            import pyarrow.compute as pc

            characters = pc.utf8_length(texts).fill_null(0).to_numpy()
            drops["too_short"] = characters < self._settings.min_chars
        if self._is_excluded:
            drops["excluded"] = self._is_excluded(texts)
        return drops

    def _within_budget(self, kept_bytes: np.ndarray) -> int:
        """How many of the records are read before the first that would pass the budget."""
        if self._budget is None:
            return len(kept_bytes)
        read = int(np.searchsorted(np.cumsum(kept_bytes), self._budget - self.text_bytes, "right"))
        self.cut = read < len(kept_bytes)
        return read

    def _report(self, piece: int, row: int, fault: Fault | None) -> None:
        """Count or raise a fault; with none, the record was repaired."""
        file: InputFile = self._pieces[piece].file
        if fault is None:
            if piece in self._noted_repairs:
                return
            self._noted_repairs.add(piece)
            note = (
                f"{file.label}, row {row}: invalid Unicode was replaced with U+FFFD; "
                "if the file is in another encoding, pass --encoding"
            )
        elif self._skip_faults:
            self.tally[fault.reason] += 1
            self._fieldless[piece] += fault.reason != "wrong_type" and file.format != "text"
            self._first_faults.setdefault(piece, fault)
            note = f"{file.label}, {fault.place}: skipped as {fault.reason}: {fault.detail}"
        else:
            option = "" if fault.reason == "malformed" else ", pass another --text-field"
            raise LmprepError(
                f"{file.location.shown}, {fault.place}: {fault.detail}. Mend the record{option}, "
                "or pass --on-error skip to count and skip such records"
            )
        if len(self.notes) < MAX_NOTES:
            self.notes.append(note.encode(errors="backslashreplace").decode())
