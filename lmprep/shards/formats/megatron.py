"""Megatron's `.idx` file, which is also lmprep's own document index."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmprep.errors import LmprepError

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_CODES = {name: code for code, name in _DTYPES.items()}


def index_blocks(lengths: np.ndarray, dtype: str) -> Iterator[bytes | memoryview]:
    """The bytes of an index with one sequence per document."""
    if len(lengths) and lengths.max() >= 1 << 31:
        raise LmprepError(f"a document of {lengths.max():,} tokens passes the limit of 2^31 - 1")
    yield _HEADER.pack(MAGIC, 1, _CODES[dtype], len(lengths), len(lengths) + 1)
    yield lengths.astype("<i4").data
    yield ((np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize).data
    yield np.arange(len(lengths) + 1, dtype="<i8").data


class Index(NamedTuple):
    dtype: str
    document_bounds: np.ndarray  # in tokens: 0 first, the total last


def read_index(path: Path) -> Index:
    """Read and check an index. A document may be several sequences, as with split sentences."""

    def damaged(reason: str) -> LmprepError:
        return LmprepError(f"{path} is not a valid Megatron index: {reason}; restore or remake it")

    if not path.is_file():
        raise LmprepError(f"{path} is missing; restore or remake it")
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(MAGIC):
            raise damaged("it lacks the MMIDIDX header")
        _, version, code, sequences, marks = _HEADER.unpack(header)
        if version != 1:
            raise damaged(f"its version is {version}, not 1")
        if code not in _DTYPES:
            raise damaged(f"its type code {code} is not that of an integer")
        size, expected = path.stat().st_size, _HEADER.size + 12 * sequences + 8 * marks
        if size == expected + sequences != expected:
            raise LmprepError(f"{path} is multimodal; lmprep reads only indexes of text")
        if size != expected:
            raise damaged(f"it has {size:,} bytes, and its header promises {expected:,}")
        lengths = np.fromfile(file, "<i4", sequences)
        pointers = np.fromfile(file, "<i8", sequences)
        firsts = np.fromfile(file, "<i8", marks)
    bounds = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if (lengths < 0).any() or (pointers != bounds[:-1] * np.dtype(_DTYPES[code]).itemsize).any():
        raise damaged("its sequences do not lie back to back")
    if not marks or firsts[0] != 0 or firsts[-1] != sequences or (np.diff(firsts) < 0).any():
        raise damaged("its documents do not cover its sequences")
    return Index(_DTYPES[code], bounds[firsts])
