"""Read ids from one token file: scattered windows through a map, long ranges directly."""

import mmap
import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from lmprep.shards.manifest import RESTORE_SHARDS, TokenFile

# Over all folders. Each map holds a descriptor, and most of those are left to the rest of a job.
MAX_OPEN_FILES = min(256, os.sysconf("SC_OPEN_MAX") // 4)
_LONG_READ_TOKENS = 1 << 16


@dataclass(frozen=True, eq=False)
class TokenFileReader:
    """Holds nothing open itself, so it can be pickled, forked and shared between threads."""

    folder: Path
    file: TokenFile

    @property
    def path(self) -> Path:
        return self.folder / self.file.path

    def read(self, start: int, stop: int) -> np.ndarray:
        stride = self.file.stride
        if stride is None:
            return self._stored(start, stop)
        first, last = start // stride, -(-stop // stride)
        rows = self._stored(first * (stride + 1), last * (stride + 1)).reshape(-1, stride + 1)
        return rows[:, :stride].ravel()[start - first * stride : stop - first * stride]

    def gather(self, starts: np.ndarray, length: int) -> np.ndarray:
        ids, stride = _mapped(self), self.file.stride
        if stride is not None:
            rows, columns = np.divmod(starts, stride)
            if columns.max() + length > stride + 1:  # some window runs on into the next row
                places = starts[:, None] + np.arange(length)
                return ids[places + places // stride]
            starts = starts + rows
        shape, strides = (len(ids) - length + 1, length), (ids.itemsize, ids.itemsize)
        return np.ndarray(shape, ids.dtype, ids, strides=strides)[starts]

    def _stored(self, start: int, stop: int) -> np.ndarray:
        if stop - start < _LONG_READ_TOKENS:
            return _mapped(self)[start:stop].copy()  # a view would keep the file open
        # The map has read-ahead turned off, which would make a long cold read crawl.
        self.check_size()
        dtype = np.dtype(self.file.dtype)
        offset = self.file.offset + start * dtype.itemsize
        return np.fromfile(self.path, dtype, stop - start, offset=offset)

    def check_size(self) -> None:
        self.file.check(self.folder, RESTORE_SHARDS, contents=False)


@lru_cache(maxsize=MAX_OPEN_FILES)
def _mapped(reader: TokenFileReader) -> np.ndarray:
    """Every stored id of a file. The map closes once the cache and all views have let go."""
    reader.check_size()
    file = reader.file
    with reader.path.open("rb", buffering=0) as opened:
        mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.madvise(mmap.MADV_RANDOM)  # or each cold window would read hundreds of KB around it
    repeats = file.tokens // file.stride if file.stride else 0
    return np.frombuffer(mapped, file.dtype, file.tokens + repeats, file.offset)
