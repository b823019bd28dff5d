"""A flat `X.bin`, whose `X.meta.json` gives its type, length and sources."""

import json
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lmprep.errors import LmprepError
from lmprep.shards.interchange.in_place_formats import (
    DTYPES,
    InPlaceFile,
    choose_dtype,
    expect_tokens,
    is_count,
    refuse_header,
)
from lmprep.storage.files import read_json

_ONE_SOURCE = "or give --name to import the whole file as one source"


def open_memmap(path: Path, dtype: str | None) -> InPlaceFile:
    refuse_header(path)
    meta_path = path.with_suffix(".meta.json")
    meta = read_json(meta_path)
    stated = str(meta.get("dtype")).lower().removeprefix("np.")
    dtype = choose_dtype(path, stated if stated in DTYPES else None, dtype)
    total, vocab_size = meta.get("total_tokens"), meta.get("vocab_size")
    if not is_count(total):
        raise LmprepError(f"{meta_path} lacks a whole number `total_tokens`; add it")
    file = InPlaceFile(path, dtype, total, vocab_size=vocab_size if is_count(vocab_size) else None)
    expect_tokens(file, meta_path, longer=True)
    end = total * np.dtype(dtype).itemsize
    if path.stat().st_size > end and np.memmap(path, mode="r", offset=end).any():
        raise LmprepError(
            f"{path} holds more than zeros after the {total:,} total_tokens of {meta_path.name}; "
            f"correct that number, or cut the file to {end:,} bytes"
        )
    if not (meta.get("source_stats") or meta.get("source_spans")):
        return file
    return replace(file, spans=partial(_source_spans, meta_path, meta, total))


def _source_spans(path: Path, meta: dict[str, Any], total: int) -> dict[str, list[tuple[int, int]]]:
    stats, listed = meta.get("source_stats") or {}, meta.get("source_spans")
    if not isinstance(stats, dict) or not all(map(is_count, stats.values())):
        raise LmprepError(f"`source_stats` in {path} must map names to token counts; correct it")
    if not listed:
        return _spans_from_stats(path, stats, total)
    try:
        spans = {name: [(start, stop) for start, stop in pairs] for name, pairs in listed.items()}
    except (AttributeError, TypeError, ValueError):
        raise LmprepError(
            f"`source_spans` in {path} must map names to [start, end] pairs"
        ) from None
    for name, pairs in spans.items():
        for start, stop in pairs:
            if not (is_count(start) and is_count(stop) and start <= stop <= total):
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
            raise LmprepError(
                f"{path}: the spans of {name!r} hold {held:,} tokens, not the {count:,} of "
                f"`source_stats`; correct them, {_ONE_SOURCE}"
            )
    if unowned := total - sum(stop - start for start, stop, _ in ordered):
        raise LmprepError(
            f"{path}: {unowned:,} tokens are in no source's spans; give them one, {_ONE_SOURCE}"
        )
    return spans


def _spans_from_stats(
    path: Path, stats: dict[str, int], total: int
) -> dict[str, list[tuple[int, int]]]:
    if sum(stats.values()) != total:
        raise LmprepError(
            f"{path} has no `source_spans`, and its `source_stats` sum to {sum(stats.values()):,} "
            f"rather than to the {total:,} total_tokens. Add the spans, {_ONE_SOURCE}"
        )
    in_order = pairwise(accumulate(stats.values(), initial=0))
    spans = {name: [span] for name, span in zip(stats, in_order, strict=True)}
    if sum(map(bool, stats.values())) > 1:
        raise LmprepError(
            f"{path} has `source_stats` but no `source_spans`, so nothing says where each source "
            f'lies. If they follow each other, add "source_spans": {json.dumps(spans)}, '
            f"{_ONE_SOURCE}"
        )
    return spans
