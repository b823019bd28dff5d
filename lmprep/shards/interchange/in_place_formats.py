"""Formats that hold ids back to back, and so can be used where they lie."""

import re
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from lmprep.errors import LmprepError
from lmprep.shards.formats.megatron import read_index
from lmprep.shards.formats.pt import INDEX_NAME, TAIL_NAME, tensor_offset
from lmprep.storage.files import read_json

DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
LLMC_HEADER_BYTES = 1024
LLMC_VARIANTS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # magic and version
_LLMC_VOCABULARIES = {"uint16": 50_257, "uint32": 128_256}  # GPT-2's and Llama 3's
# How files start that hold more than bare ids.
_HEADERS = {
    rb"LITPKDS": "a LitGPT packed data set",
    rb"MMIDIDX\0|TNTIDX\0": "a Megatron index",
    rb"..\x34\x01.{508}\0{512}": "an llm.c file other than a token shard",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh.1AY|\x04\x22\x4d\x18": "a compressed file",
    rb"PK\x03\x04|.{257}ustar": "an archive, such as .npz or .pt",
    rb"PAR1|ARROW1": "a Parquet or Arrow file",
    rb"\x89HDF": "an HDF5 file",
    rb'.{4}\0{4}\{"': "a safetensors file",
    rb"\x80[\x04\x05]\x95.{4}\0{4}": "a pickle",
    rb"version https://git-lfs": "a Git LFS pointer",
}


@dataclass(frozen=True)
class InPlaceFile:
    path: Path
    dtype: str
    tokens: int
    offset: int = 0
    stride: int | None = None
    vocab_size: int | None = None
    bounds: Callable[[], np.ndarray] | None = None  # of its documents; read when needed
    spans: Callable[[], dict[str, list[tuple[int, int]]]] | None = None  # if it names its sources


def choose_dtype(path: Path, stated: str | None, given: str | None) -> str:
    if stated and given and stated != given:
        raise LmprepError(f"{path} is stated to hold {stated}, not {given}; leave out --dtype")
    if not (dtype := stated or given):
        raise LmprepError(
            f"nothing says which integer type {path} holds; give --dtype (mostly uint16, "
            "or uint32 for a vocabulary over 65,536)"
        )
    return dtype


def expect_tokens(file: InPlaceFile, says: object, *, longer: bool = False) -> InPlaceFile:
    expected = file.offset + file.tokens * np.dtype(file.dtype).itemsize
    size = file.path.stat().st_size
    if size < expected or (size > expected and not longer):
        raise LmprepError(
            f"{file.path} has {size:,} bytes, but {says} promises {file.tokens:,} {file.dtype} "
            f"tokens ({expected:,} bytes); restore the file, or finish copying it"
        )
    return file


def refuse_header(path: Path) -> None:
    """A header read as ids may well be within the vocabulary."""
    with path.open("rb") as file:
        start = file.read(LLMC_HEADER_BYTES)
    for pattern, kind in _HEADERS.items():
        if re.match(pattern, start, re.DOTALL):
            raise LmprepError(
                f"{path} has the header of {kind}; fetch or unpack its ids with the tool that "
                "wrote it, and save them as .npy or as Parquet lists"
            )


def open_raw(path: Path, dtype: str | None) -> InPlaceFile:
    refuse_header(path)
    dtype = choose_dtype(path, None, dtype)
    tokens, rest = divmod(path.stat().st_size, np.dtype(dtype).itemsize)
    if rest:
        raise LmprepError(f"{path} is not a whole number of {dtype} ids: it is cut, or not {dtype}")
    file = InPlaceFile(path, dtype, tokens)
    # Wide ids read as narrow ones are all in range, so the vocabulary check would pass them.
    start = np.fromfile(path, dtype, 1 << 16)
    if len(start) >= 256 and start[::2].max() > 15 and 0 <= start[1::2].max() <= 3:
        raise LmprepError(
            f"every second {dtype} of {path} is zero or close to it, so its ids are of a wider "
            "type; give that with --dtype"
        )
    return file


def open_npy(path: Path, dtype: str | None) -> InPlaceFile:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        raise LmprepError(f"cannot read {path} ({error}); save a 1-D integer array") from None
    if array.ndim != 1 or array.dtype.name not in DTYPES or array.dtype.byteorder == ">":
        raise LmprepError(
            f"{path} holds a {array.ndim}-D array of {array.dtype}; "
            "save a 1-D array of little-endian integers"
        )
    return InPlaceFile(path, choose_dtype(path, array.dtype.name, dtype), len(array), array.offset)


def llmc_header(path: Path) -> tuple[str, int] | None:
    """The type and the number of the tokens, if the file starts as llm.c's do."""
    with path.open("rb") as file:
        magic, version, tokens = struct.unpack("<3i", file.read(12).ljust(12, b"\0"))
    found = [dtype for dtype, variant in LLMC_VARIANTS.items() if variant[0] == magic]
    if found and version != LLMC_VARIANTS[found[0]][1]:
        raise LmprepError(f"{path} is an llm.c file of the unknown version {version}; remake it")
    return (found[0], tokens) if found else None


def open_llmc(path: Path, dtype: str | None) -> InPlaceFile:
    header = llmc_header(path)
    assert header
    dtype = choose_dtype(path, header[0], dtype)
    file = InPlaceFile(
        path, dtype, header[1], LLMC_HEADER_BYTES, vocab_size=_LLMC_VOCABULARIES[dtype]
    )
    return expect_tokens(file, "its header")


def open_megatron(path: Path, dtype: str | None) -> InPlaceFile:
    index_path = path.with_suffix(".idx")
    index = read_index(index_path)
    file = InPlaceFile(
        path,
        choose_dtype(path, index.dtype, dtype),
        int(index.document_bounds[-1]),
        bounds=lambda: read_index(index_path).document_bounds,
    )
    return expect_tokens(file, index_path)


def _metadata_lines(path: Path) -> list[str]:
    return path.read_text(errors="replace").splitlines() if path.is_file() else []


def open_datatrove(path: Path, dtype: str | None) -> InPlaceFile:
    metadata, index = Path(f"{path}.metadata"), Path(f"{path}.index")
    lines = _metadata_lines(metadata)
    width = lines[0].rpartition("|")[2] if lines else None
    dtype = choose_dtype(path, {"2": "uint16", "4": "uint32"}.get(width or ""), dtype)
    file = InPlaceFile(path, dtype, path.stat().st_size // np.dtype(dtype).itemsize)
    if len(lines) > 1 and lines[1].isdecimal():
        file = replace(file, tokens=int(lines[1]))
    expect_tokens(file, metadata if lines else "--dtype")

    def bounds() -> np.ndarray:
        found = np.concatenate([[0], np.fromfile(index, "<i8")])
        if index.stat().st_size % 8 or found[-1] != file.tokens or (np.diff(found) < 0).any():
            raise LmprepError(
                f"{index} does not list rising document ends up to the {file.tokens:,} tokens "
                f"of {path.name}; restore both files"
            )
        return found

    return replace(file, bounds=bounds) if index.is_file() else file


def check_datatrove_total(metadata: Path, files: list[Path]) -> None:
    """The merger writes NAME.ds.metadata for all of 000_NAME.ds, 001_NAME.ds and so on."""
    total, tokens = (
        _metadata_lines(metadata)[1:2],
        sum(open_datatrove(f, None).tokens for f in files),
    )
    if total != [str(tokens)]:
        raise LmprepError(
            f"{metadata} counts other than the {tokens:,} tokens of the {len(files)} files that it "
            "sums up; restore the missing ones, or name the files to import with a quoted glob"
        )


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and value >= 0


def strided_index(folder: Path) -> dict[str, Any] | None:
    """The index of a `pt` folder that lmprep wrote, whose rows are known to overlap."""
    try:
        index = read_json(folder / INDEX_NAME) if (folder / INDEX_NAME).is_file() else {}
    except LmprepError:  # another tool's index is never needed, so it may be broken
        return None
    return index if "stride" in index and index.get("tail") == TAIL_NAME else None


def open_strided(path: Path, dtype: str | None) -> list[InPlaceFile]:
    """All the files that the index at `path` lists."""
    index = read_json(path)
    dtype = choose_dtype(path, index.get("dtype"), dtype)
    files = []
    try:
        stride, rows = index["stride"], {e["file"]: e["length"] for e in index["shards"]}
        if odd := rows.keys() ^ {file.name for file in path.parent.glob("*.pt")}:
            raise ValueError(f"only one of them has {min(odd)}")
        for name, length in rows.items():
            with (path.parent / name).open("rb") as file:
                offset = tensor_offset(file, length * (stride + 1) * np.dtype(dtype).itemsize)
            files.append(InPlaceFile(path.parent / name, dtype, length * stride, offset, stride))
    except (KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise LmprepError(f"{path} and its folder disagree ({error}); export them again") from None
    return [*files, open_raw(path.with_name(TAIL_NAME), dtype)]
