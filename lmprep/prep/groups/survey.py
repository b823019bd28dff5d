"""A quick pass over the inputs: hash them, and count the lines before each range of a large one."""

import codecs
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lmprep.prep.corpus import StoredInput
from lmprep.prep.groups.layout import Slot
from lmprep.prep.readers.base import FileSection, InputFile
from lmprep.prep.readers.decoding import whole_lines
from lmprep.prep.readers.json_records import BLANK
from lmprep.storage.files import hash_json, new_hash
from lmprep.storage.streams import BLOCK_BYTES, read_span
from lmprep.workers import Runner


class _Scan(NamedTuple):
    hash: str
    lines: int = 0
    records: int = 0


def _scan_span(file: InputFile, span: tuple[int, int]) -> _Scan:
    digest, lines, blanks = new_hash(), 0, 0
    if file.format == "parquet":
        for block in read_span(file.location, span, whole_lines=False):
            digest.update(block)
        return _Scan(digest.hexdigest())

    def blocks() -> Iterator[bytes]:
        for number, block in enumerate(read_span(file.location, span, whole_lines=True)):
            digest.update(block)
            yield block if number or span[0] else block.removeprefix(codecs.BOM_UTF8)

    shown = file.location.shown + (f", counting from byte {span[0]:,}" if span[0] else "")
    for some in whole_lines(blocks(), shown):
        lines += len(some)
        if file.format != "text":
            blanks += sum(not line.strip(BLANK) for line in some if line[0] in BLANK)
    return _Scan(digest.hexdigest(), lines, lines - blanks)


def identify(file: InputFile) -> str:
    """A hash of a local file's bytes, or of what its server says of a remote one."""
    if not file.location.is_local:
        return hash_json([file.location.size, file.location.version])
    digest = new_hash()
    with file.location.open() as opened:
        while block := opened.read(min(BLOCK_BYTES, (file.location.size or 0) + 1)):
            digest.update(block)
    return digest.hexdigest()


def _scan(slot: Slot) -> list[_Scan]:
    if slot.span and slot.files[0].location.is_local:
        return [_scan_span(slot.files[0], slot.span)]
    return [_Scan(identify(file)) for file in slot.files]


@dataclass
class InputSurvey:
    """Looks at each file once, when it is first needed: --max-bytes may never reach it."""

    runner: Runner
    slots: list[Slot]
    _scans: dict[str, dict[tuple[int, int] | None, _Scan]] = field(default_factory=dict)

    def cover(self, wanted: Iterable[Slot]) -> None:
        labels = {file.label for slot in wanted for file in slot.files} - self._scans.keys()
        slots = [slot for slot in self.slots if slot.files and slot.files[0].label in labels]
        if not slots:
            return
        scans = self.runner.map_with_progress(
            _scan, slots, "checking inputs", lambda slot: slot.input_bytes
        )
        for slot, found in zip(slots, scans, strict=True):
            for file, scan in zip(slot.files, found, strict=True):
                self._scans.setdefault(file.label, {})[slot.span] = scan

    def inputs(self, slot: Slot) -> list[StoredInput]:
        return [
            StoredInput(file=f.label, format=f.format, size=f.location.size, hash=self._identity(f))
            for f in slot.files
        ]

    def inputs_among(self, labels: Container[str]) -> dict[str, StoredInput]:
        slots = [slot for slot in self.slots if any(file.label in labels for file in slot.files)]
        self.cover(slots)
        return {each.file: each for s in slots for each in self.inputs(s) if each.file in labels}

    def _identity(self, file: InputFile) -> str:
        hashes = [scan.hash for scan in self._scans[file.label].values()]
        return hashes[0] if len(hashes) == 1 else hash_json(hashes)

    def sections(self, slot: Slot) -> list[FileSection]:
        if slot.span is None:
            return [FileSection(file) for file in slot.files]
        [file] = slot.files
        before = [
            scan for span, scan in self._scans[file.label].items() if span and span < slot.span
        ]
        rows, lines = sum(scan.records for scan in before), sum(scan.lines for scan in before)
        return [FileSection(file, slot.span, rows, lines + 1)]
