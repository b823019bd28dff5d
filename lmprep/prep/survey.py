"""A quick pass over the inputs: hash them, and count the lines before each range of a large one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lmprep.files import hash_json, new_hash
from lmprep.prep.corpus import Input
from lmprep.prep.layout import Slot
from lmprep.prep.readers.base import InputFile, Piece
from lmprep.prep.readers.json_records import BLANK
from lmprep.prep.streams import BLOCK_BYTES, read_span
from lmprep.progress import progress
from lmprep.tasks import Runner


class _Scan(NamedTuple):
    hash: str
    lines: int = 0
    records: int = 0


def _count_lines(blocks: Iterable[bytes]) -> tuple[int, int]:
    """How many lines end in `blocks`, and how many of those are blank."""
    lines = blanks = 0
    blank_so_far = True  # of the line that runs into this block
    for block in blocks:
        data = np.frombuffer(block, np.uint8)
        ends = np.flatnonzero(data == 10)
        starts = np.concatenate([[0], ends + 1])
        for number in np.flatnonzero(data[starts[:-1]] <= 32).tolist():
            if (number or blank_so_far) and not block[starts[number] : ends[number]].strip(BLANK):
                blanks += 1
        lines += len(ends)
        blank_so_far = (len(ends) > 0 or blank_so_far) and not block[starts[-1] :].strip(BLANK)
    return lines, blanks


def _scan_span(file: InputFile, span: tuple[int, int]) -> _Scan:
    digest, by_lines = new_hash(), file.format != "parquet"

    def blocks() -> Iterator[bytes]:
        for number, block in enumerate(read_span(file.location, span, whole_lines=by_lines)):
            digest.update(block)
            yield block if number or span[0] else block.removeprefix(b"\xef\xbb\xbf")

    if not by_lines:
        for _ in blocks():
            pass
        return _Scan(digest.hexdigest())
    lines, blanks = _count_lines(blocks())
    return _Scan(digest.hexdigest(), lines, lines if file.format == "text" else lines - blanks)


def identify(file: InputFile) -> str:
    """A hash of a local file's bytes, or of what its server says of a remote one."""
    if not file.location.is_local:
        return hash_json([file.location.size, file.location.version])
    digest = new_hash()
    with file.location.open() as opened:
        while block := opened.read(min(BLOCK_BYTES, (file.location.size or 0) + 1)):
            digest.update(block)
    return digest.hexdigest()


def _scan(task: tuple[list[InputFile], tuple[int, int] | None]) -> list[_Scan]:
    files, span = task
    if span and files[0].location.is_local:
        return [_scan_span(files[0], span)]
    return [_Scan(identify(file)) for file in files]


@dataclass
class Survey:
    """Looks at each file once, when it is first needed: --max-bytes may never reach it."""

    runner: Runner
    slots: list[Slot]
    _scans: dict[str, dict[tuple[int, int] | None, _Scan]] = field(default_factory=dict)

    def cover(self, wanted: Iterable[Slot]) -> None:
        labels = {file.label for slot in wanted for file in slot.files} - self._scans.keys()
        slots = [slot for slot in self.slots if slot.files and slot.files[0].label in labels]
        scans: dict[str, dict[tuple[int, int] | None, _Scan]] = defaultdict(dict)
        results = self.runner.map(_scan, ((slot.files, slot.span) for slot in slots))
        with progress("checking inputs", sum(s.input_bytes for s in slots), "bytes") as advance:
            for slot, found in zip(slots, results, strict=True):
                for file, scan in zip(slot.files, found, strict=True):
                    scans[file.label][slot.span] = scan
                advance(slot.input_bytes)
        self._scans |= scans

    def inputs(self, slot: Slot) -> list[Input]:
        return [
            Input(file=f.label, format=f.format, size=f.location.size, hash=self._identity(f))
            for f in slot.files
        ]

    def _identity(self, file: InputFile) -> str:
        hashes = [scan.hash for scan in self._scans[file.label].values()]
        return hashes[0] if len(hashes) == 1 else hash_json(hashes)

    def pieces(self, slot: Slot) -> list[Piece]:
        if slot.span is None:
            return [Piece(file) for file in slot.files]
        [file] = slot.files
        before = [
            scan for span, scan in self._scans[file.label].items() if span and span < slot.span
        ]
        rows, lines = sum(scan.records for scan in before), sum(scan.lines for scan in before)
        return [Piece(file, slot.span, rows, lines + 1)]
