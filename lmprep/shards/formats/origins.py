"""The `.origins` file: the input file and row of each document of a segment.

For D documents it holds D int64 rows, D uint32 file numbers, and a JSON list of the file names.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmprep.errors import LmprepError


@dataclass(frozen=True)
class Origins:
    names: list[str]
    files: np.ndarray  # [documents], indexes into names
    rows: np.ndarray  # [documents]

    def __getitem__(self, documents: slice) -> "Origins":
        return Origins(self.names, self.files[documents], self.rows[documents])

    @classmethod
    def join(cls, pieces: list["Origins"]) -> "Origins":
        """Names are numbered by first use, so the bytes do not depend on where pieces end."""
        numbers: dict[str, int] = {}
        files = []
        for piece in pieces:
            used, first_uses = np.unique(piece.files, return_index=True)
            renumbered = np.zeros(len(piece.names), "<u4")
            for old in used[np.argsort(first_uses)].tolist():
                renumbered[old] = numbers.setdefault(piece.names[old], len(numbers))
            files.append(renumbered[piece.files])
        rows = np.concatenate([piece.rows for piece in pieces], dtype="<i8")
        return cls(list(numbers), np.concatenate(files), rows)

    def blocks(self) -> Iterator[bytes | memoryview]:
        yield self.rows.astype("<i8", copy=False).data
        yield self.files.astype("<u4", copy=False).data
        yield json.dumps(self.names).encode()

    @classmethod
    def read(cls, path: Path, documents: int) -> "Origins":
        """The arrays are mapped, so looking up a few documents reads little."""
        try:
            stored = np.asarray(np.memmap(path, mode="r"))
            names = json.loads(stored[12 * documents :].tobytes())
        except (OSError, ValueError) as error:
            raise LmprepError(f"cannot read {path} ({error}); restore or remake it") from None
        files = stored[8 * documents : 12 * documents].view("<u4")
        return cls(names, files, stored[: 8 * documents].view("<i8"))
