"""Turn one split's `bin` shards into `pt` files, keeping those that an earlier run finished.

Rows run on across shards, so their places are known only when all before them is encoded. A
segment's file holds the rows that end in it: it depends on nothing later, and outlives appends.
"""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby, takewhile
from pathlib import Path

import numpy as np

from lmprep.shards.flat_tokens import FlatTokens, ReaderSpan
from lmprep.shards.formats.pt import rows_path, tokens_in_rows, write_ending, write_rows
from lmprep.shards.formats.token_files import TokenFileReader
from lmprep.shards.manifest import ShardsManifest, SourceSegment, SplitName, TokenFile
from lmprep.shards.write.bin_shards import BinShard
from lmprep.storage.manifests import FileRecord
from lmprep.storage.output_folder import OutputFolder
from lmprep.workers import Runner


@dataclass(frozen=True)
class FinishedRows:
    """The start of a split that is already in `pt` files."""

    tasks: int
    segments: list[SourceSegment]
    files: list[TokenFile]
    tail: np.ndarray  # the tokens of `segments` that are not in `files`


def finished_rows(
    output: OutputFolder[ShardsManifest], name: SplitName, keys: list[str], stride: int
) -> FinishedRows:
    """The most tasks, from the first on, whose keys are unchanged and whose files are intact."""
    nothing = FinishedRows(0, [], [], np.empty(0, np.uint16))
    previous, folder = output.previous, output.folder
    stored = previous.find(*name) if previous else None
    if not previous or not stored:
        return nothing
    by_path = {file.path: file for file in previous.files}
    intact = list(takewhile(lambda f: not f.fault(folder), (by_path[s.file] for s in stored.spans)))
    spans = [ReaderSpan(TokenFileReader(folder, file), 0, file.tokens) for file in intact]
    readable = FlatTokens(spans, intact[0].dtype if intact else "uint16")

    segments: list[SourceSegment] = []
    tasks = tokens = 0
    for key, (made_from, group) in zip(
        keys, groupby(stored.segments, lambda segment: segment.made_from), strict=False
    ):
        made = list(group)
        end = tokens + sum(segment.tokens for segment in made)
        sidecars = (file for segment in made for file in segment.sidecars())
        if key != made_from or end > readable.tokens or any(f.fault(folder) for f in sidecars):
            break
        segments += made
        tasks, tokens = tasks + 1, end
    if not tasks:
        return nothing
    in_rows = tokens_in_rows(tokens, stride)
    ends = accumulate(file.tokens for file in intact)
    files = [file for file, end in zip(intact, ends, strict=True) if end <= in_rows]
    return FinishedRows(tasks, segments, files, readable.read(in_rows, tokens))


def _write(task: tuple[str, np.ndarray, TokenFileReader], stride: int) -> TokenFile:
    path, tail_before, shard = task
    ids = np.concatenate([tail_before, shard.read(0, shard.file.tokens)], dtype=shard.file.dtype)
    return write_rows(shard.folder, path, ids, stride)


def write_pt_split(
    folder: Path,
    runner: Runner,
    name: SplitName,
    start: FinishedRows,
    shards: list[BinShard],
    stride: int,
) -> tuple[list[TokenFile], FileRecord]:
    """The split's token files, the tail last, and its `shard_index.json`."""
    tail = start.tail
    todo: list[tuple[str, np.ndarray, TokenFileReader]] = []
    for shard in shards:
        reader, tokens = TokenFileReader(folder, shard.file), shard.file.tokens
        if in_rows := tokens_in_rows(len(tail) + tokens, stride):
            todo.append((rows_path(*name, len(start.files) + len(todo)), tail, reader))
            tail = reader.read(in_rows - len(tail), tokens).copy()
        else:
            tail = np.concatenate([tail, reader.read(0, tokens)], dtype=shard.file.dtype)
    files = [*start.files, *runner.map(partial(_write, stride=stride), todo)]
    tail_file, index = write_ending(folder, *name, files, tail, stride)
    return [*files, tail_file], index
