"""Share the inputs out into groups. The layout depends on names and sizes, never on workers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from lmprep.prep.corpus import Group, ReadSettings
from lmprep.prep.file_names import ARCHIVES, COLUMNAR, FileName
from lmprep.prep.readers.base import InputFile
from lmprep.prep.readers.registry import can_split

GROUP_BYTES = 64 << 20  # of text, roughly
_EXPANSION = 3  # of compressed text
_LOCAL_OPEN_BYTES, _REMOTE_OPEN_BYTES = 2 << 10, 256 << 10  # what opening a file is worth


@dataclass
class Slot:
    """A group to be. `group` starts as what the corpus holds for it, if anything."""

    source: str
    files: list[InputFile]  # none for a stored group that stays although an input is absent
    span: tuple[int, int] | None
    group: Group | None = None
    number: int = 0  # within its source
    is_new: bool = False  # `group` was made by this command

    @property
    def made(self) -> Group:
        assert self.group is not None
        return self.group

    @property
    def file_bytes(self) -> int:
        return sum(file.location.size or 0 for file in self.files)

    @property
    def input_bytes(self) -> int:
        return self.span[1] - self.span[0] if self.span else self.file_bytes


def _expansion(file: InputFile) -> int:
    is_packed = file.format in (*COLUMNAR, *ARCHIVES) or FileName.of(file.label).compression
    return _EXPANSION if is_packed else 1


def _weight(file: InputFile) -> int:
    size = GROUP_BYTES if file.location.size is None else file.location.size * _expansion(file)
    return size + (_LOCAL_OPEN_BYTES if file.location.is_local else _REMOTE_OPEN_BYTES)


def _bundle(source: str, files: Iterable[InputFile], settings: ReadSettings) -> Iterator[Slot]:
    bundle: list[InputFile] = []
    weight = 0
    for file in files:
        if bundle and (weight + _weight(file) > GROUP_BYTES or file.held_out != bundle[0].held_out):
            yield Slot(source, bundle, None)
            bundle, weight = [], 0
        size, step = file.location.size or 0, GROUP_BYTES // _expansion(file)
        if size > step and can_split(file, settings):
            count = -(-size // (2 * step)) * 2  # even, so that two cores finish together
            for number in range(count):
                yield Slot(source, [file], (size * number // count, size * (number + 1) // count))
        else:
            bundle.append(file)
            weight += _weight(file)
    if bundle:
        yield Slot(source, bundle, None)


def lay_out(
    stored: list[Group],
    files: Mapping[str, Mapping[str, InputFile]],
    settings: Mapping[str, ReadSettings],
    *,
    prune: bool,
) -> list[Slot]:
    """Stored inputs keep their places, and new ones follow by source and path."""
    slots: list[Slot] = []
    placed: set[str] = set()
    for group in stored:
        labels, present = [each.file for each in group.inputs], files.get(group.source, {})
        fresh = [present[label] for label in labels if label in present and label not in placed]
        placed.update(labels)
        if not prune and not all(label in present for label in labels):
            slots.append(Slot(group.source, [], group.span, group))
        elif fresh:
            slots += _bundle(group.source, fresh, settings[group.source])
    for source, present in files.items():
        fresh = [file for label, file in present.items() if label not in placed]
        slots += _bundle(source, fresh, settings[source])
    _match_stored(slots, stored)
    return slots


def _match_stored(slots: list[Slot], stored: list[Group]) -> None:
    by_inputs = {(tuple(each.file for each in g.inputs), g.span): g for g in stored}
    numbers: Counter[str] = Counter()
    for slot in slots:
        slot.number = numbers[slot.source]
        numbers[slot.source] += 1
        if slot.files:
            slot.group = by_inputs.get((tuple(file.label for file in slot.files), slot.span))
