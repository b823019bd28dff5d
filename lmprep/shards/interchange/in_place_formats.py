"""Formats that hold ids back to back, and so can be used where they lie."""

import json
import pickle
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lmprep.errors import LmprepError
from lmprep.progress import warn
from lmprep.shards.formats.megatron import read_index
from lmprep.shards.formats.pt import INDEX_NAME, TAIL_NAME, tensor_offset

DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
LLMC_HEADER_BYTES = 1024
LLMC_VARIANTS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # magic and version
_LLMC_VOCABULARIES = {"uint16": 50_257, "uint32": 128_256}  # GPT-2's and Llama 3's


@dataclass(frozen=True)
class InPlaceFile:
    path: Path
    dtype: str
    tokens: int
    offset: int = 0
    stride: int | None = None
    vocab_size: int | None = None
    bounds: Callable[[], np.ndarray] | None = None  # of its documents; read when needed
    spans: dict[str, list[tuple[int, int]]] | None = None  # if it names its sources


def _choose_dtype(path: Path, stated: str | None, given: str | None) -> str:
    if stated and given and stated != given:
        raise LmprepError(f"{path} is stated to hold {stated}, not {given}; leave out --dtype")
    if not (dtype := stated or given):
        raise LmprepError(
            f"nothing says which integer type {path} holds; give --dtype (mostly uint16, "
            "or uint32 for a vocabulary over 65,536)"
        )
    return dtype


def _expect_tokens(file: InPlaceFile, says: object, *, longer: bool = False) -> InPlaceFile:
    expected = file.offset + file.tokens * np.dtype(file.dtype).itemsize
    size = file.path.stat().st_size
    if size < expected or (size > expected and not longer):
        raise LmprepError(
            f"{file.path} has {size:,} bytes, but {says} promises {file.tokens:,} {file.dtype} "
            f"tokens ({expected:,} bytes); restore the file, or finish copying it"
        )
    return file


def open_raw(path: Path, dtype: str | None) -> InPlaceFile:
    dtype = _choose_dtype(path, None, dtype)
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
    return InPlaceFile(path, _choose_dtype(path, array.dtype.name, dtype), len(array), array.offset)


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
    dtype = _choose_dtype(path, header[0], dtype)
    file = InPlaceFile(
        path, dtype, header[1], LLMC_HEADER_BYTES, vocab_size=_LLMC_VOCABULARIES[dtype]
    )
    return _expect_tokens(file, "its header")


def open_megatron(path: Path, dtype: str | None) -> InPlaceFile:
    index_path = path.with_suffix(".idx")
    index = read_index(index_path)
    file = InPlaceFile(
        path,
        _choose_dtype(path, index.dtype, dtype),
        int(index.document_bounds[-1]),
        bounds=lambda: read_index(index_path).document_bounds,
    )
    return _expect_tokens(file, index_path)


def open_datatrove(path: Path, dtype: str | None) -> InPlaceFile:
    metadata, index = Path(f"{path}.metadata"), Path(f"{path}.index")
    lines = metadata.read_text(errors="replace").splitlines() if metadata.is_file() else []
    width = lines[0].rpartition("|")[2] if lines else None
    dtype = _choose_dtype(path, {"2": "uint16", "4": "uint32"}.get(width or ""), dtype)
    file = InPlaceFile(path, dtype, path.stat().st_size // np.dtype(dtype).itemsize)
    if len(lines) > 1 and lines[1].isdecimal():
        file = replace(file, tokens=int(lines[1]))
    _expect_tokens(file, metadata if lines else "--dtype")
    if Path(f"{path}.loss").exists():
        warn(f"{path}.loss is not used: lmprep trains on every token")

    def bounds() -> np.ndarray:
        found = np.concatenate([[0], np.fromfile(index, "<i8")])
        if index.stat().st_size % 8 or found[-1] != file.tokens or (np.diff(found) < 0).any():
            raise LmprepError(
                f"{index} does not list rising document ends up to the {file.tokens:,} tokens "
                f"of {path.name}; restore both files"
            )
        return found

    return replace(file, bounds=bounds) if index.is_file() else file


def _read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise LmprepError(f"{path} is not valid JSON ({error}); correct or restore it") from None
    if not isinstance(stored, dict):
        raise LmprepError(f"{path} does not hold a JSON object; correct or restore it")
    return stored


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def open_memmap(path: Path, dtype: str | None) -> InPlaceFile:
    meta_path = path.with_suffix(".meta.json")
    meta = _read_json(meta_path)
    stated = str(meta.get("dtype")).lower().removeprefix("np.")
    dtype = _choose_dtype(path, stated if stated in DTYPES else None, dtype)
    total, vocab_size = meta.get("total_tokens"), meta.get("vocab_size")
    if not isinstance(total, int) or not _is_count(total):
        raise LmprepError(f"{meta_path} lacks a whole number `total_tokens`; add it")
    file = InPlaceFile(path, dtype, total, vocab_size=vocab_size if _is_count(vocab_size) else None)
    _expect_tokens(file, meta_path, longer=True)
    if np.fromfile(path, dtype, 1 << 16, offset=total * np.dtype(dtype).itemsize).any():
        warn(f"{path} holds more than zeros after its {total:,} total_tokens; that is left out")
    return replace(file, spans=_source_spans(meta_path, meta, total))


def _source_spans(
    path: Path, meta: dict[str, Any], total: int
) -> dict[str, list[tuple[int, int]]] | None:
    stats, listed = meta.get("source_stats") or {}, meta.get("source_spans")
    if not isinstance(stats, dict) or not all(map(_is_count, stats.values())):
        raise LmprepError(f"`source_stats` in {path} must map names to token counts; correct it")
    if not listed:
        return _spans_from_stats(path, stats, total) if stats else None
    try:
        spans = {name: [(start, stop) for start, stop in pairs] for name, pairs in listed.items()}
    except (AttributeError, TypeError, ValueError):
        raise LmprepError(
            f"`source_spans` in {path} must map names to [start, end] pairs"
        ) from None
    for name, pairs in spans.items():
        for start, stop in pairs:
            if not (_is_count(start) and _is_count(stop) and start <= stop <= total):
                raise LmprepError(
                    f"{path}: the span [{start}, {stop}] of {name!r} is not within the "
                    f"{total:,} total_tokens; correct it"
                )
    ordered = sorted((*pair, name) for name, pairs in spans.items() for pair in pairs)
    ordered = [span for span in ordered if span[0] < span[1]]
    for (_, stop, name), (start, _, other) in pairwise(ordered):
        if start < stop:
            raise LmprepError(
                f"{path}: spans of {name!r} and {other!r} overlap at token {start}; correct them"
            )
    for name, count in stats.items():
        if (held := sum(stop - start for start, stop in spans.get(name, []))) != count:
            warn(f"{path}: the spans of {name!r} hold {held:,} tokens, not its stated {count:,}")
    if unowned := total - sum(stop - start for start, stop, _ in ordered):
        warn(f"{path}: {unowned:,} tokens are in no source's spans, and are left out")
    return spans


def _spans_from_stats(
    path: Path, stats: dict[str, int], total: int
) -> dict[str, list[tuple[int, int]]]:
    if sum(stats.values()) != total:
        raise LmprepError(
            f"{path} has no `source_spans`, and its `source_stats` sum to {sum(stats.values()):,} "
            f"rather than to the {total:,} total_tokens. Add the spans, or remove `source_stats` "
            "to import the file as one source"
        )
    if len(stats) > 1:
        warn(
            f"{path} has only `source_stats`, so each source is taken to be one span, in the "
            "order of the keys. That is wrong if the sources interleave"
        )
    spans = pairwise(accumulate(stats.values(), initial=0))
    return {name: [span] for name, span in zip(stats, spans, strict=True)}


def strided_index(folder: Path) -> dict[str, Any] | None:
    """The index of a `pt` folder that lmprep wrote, whose rows are known to overlap."""
    try:
        index = _read_json(folder / INDEX_NAME) if (folder / INDEX_NAME).is_file() else {}
    except LmprepError:  # another tool's index is never needed, so it may be broken
        return None
    return index if "stride" in index and index.get("tail") == TAIL_NAME else None


def open_strided(path: Path, dtype: str | None) -> list[InPlaceFile]:
    """All the files that the index at `path` lists."""
    index = _read_json(path)
    dtype = _choose_dtype(path, index.get("dtype"), dtype)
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


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it would run {module}.{name}, and only plain data is read")


def pickled_vocab_size(path: Path) -> int | None:
    """`vocab_size` of a `meta.pkl`."""
    try:
        with path.open("rb") as file:
            size = _PlainUnpickler(file).load().get("vocab_size")
    except Exception as error:  # a broken pickle can raise nearly anything
        raise LmprepError(f"cannot read {path}: {error}. Give --vocab-size instead") from None
    return size if _is_count(size) else None
