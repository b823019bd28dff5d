"""Batches of all sources mixed, against slicing a memmap row by row; and reads from a cold cache.

Their share of a training step is in `benchmarks.step`.
"""

import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import argument_parser, in_turns, median_ratio, prepared_shards, report
from lmprep.curriculum.order.addresses import addresses
from lmprep.curriculum.stream import BatchStream, open_stream

SHAPES = {(32, 256): 4, (64, 1024): None}  # batch size and length -> the target
COLD_WINDOWS = 1024
TOKENS = 200_000_000  # a second or two, so that opening the stream hardly counts

Pair = tuple[torch.Tensor, torch.Tensor]


def stream_of(
    shards: Path, batch_size: int, seq_len: int, tokens: int, packing: str = "windows"
) -> BatchStream:
    recipe = shards.parent / "batches.toml"
    recipe.write_text(
        f'data = {{ shards = "{shards.name}", seq_len = {seq_len}, max_epochs = 1000 }}\n'
        f"train = {{ tokens = {tokens}, batch_size = {batch_size} }}\n"
    )
    return open_stream(recipe, overrides=["data.warn_epochs=0", f"data.packing={packing}"])


def flat_copy(stream: BatchStream, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """All sources in one memmap, and the offsets of the stream's rows in it, [steps, rows]."""
    sequences = [stream.curriculum.sequence(name) for name in stream.sources]
    with path.open("wb") as file:
        for sequence in sequences:
            file.writelines(chunk.tobytes() for chunk in sequence.chunks())
    firsts = np.cumsum([0, *(sequence.tokens for sequence in sequences)])
    rows = addresses(stream.curriculum, range(1, stream.steps + 1))
    offsets = (firsts[rows.source] + rows.spans.start).reshape(stream.steps, -1)
    return np.memmap(path, sequences[0].dtype, "r"), offsets


def row_by_row(data: np.ndarray, offsets: np.ndarray, seq_len: int) -> Iterator[Pair]:
    """The usual loader of small training scripts. It is given its offsets for free."""
    for starts in offsets.tolist():
        x = [torch.from_numpy(data[i : i + seq_len].astype(np.int64)) for i in starts]
        y = [torch.from_numpy(data[i + 1 : i + 1 + seq_len].astype(np.int64)) for i in starts]
        yield torch.stack(x), torch.stack(y)


def seconds_to_drain(batches: Iterable[object]) -> float:
    started = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - started


def compare(shards: Path, batch_size: int, seq_len: int, runs: int) -> None:
    stream = stream_of(shards, batch_size, seq_len, TOKENS)
    flat = shards.parent / "batches-flat.bin"
    data, offsets = flat_copy(stream, flat)
    for batch, (x, y) in zip(stream, row_by_row(data, offsets, seq_len), strict=True):
        if not (torch.equal(batch.input_ids, x) and torch.equal(batch.target_ids, y)):
            raise SystemExit(f"the two loaders differ at step {batch.step}")
    print(
        f"{batch_size} x {seq_len}, {len(stream.sources)} sources, {stream.steps:,} equal batches"
    )
    contenders = {
        "lmprep": lambda: seconds_to_drain(stream),
        "row by row": lambda: seconds_to_drain(row_by_row(data, offsets, seq_len)),
    }
    seconds = in_turns(contenders, runs)
    for name, times in seconds.items():
        report(f"  {name}", offsets.size * seq_len / float(np.median(times)) / 1e6, "M tokens/s")
    ratio = median_ratio(seconds["row by row"], seconds["lmprep"])
    report("  against row by row", ratio, "times", at_least=SHAPES[batch_size, seq_len])
    flat.unlink()


def bytes_from_disk() -> int:
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"])


def cold_reads(shards: Path) -> None:
    """Must come first: the system cannot drop pages that this process has mapped."""
    if not Path("/proc/self/io").exists():
        print("cold cache: not measured, as this system does not count a process's reads")
        return
    stream = stream_of(shards, 32, 256, COLD_WINDOWS * 256)
    for path in shards.rglob("*.bin"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = bytes_from_disk()
    seconds_to_drain(stream)
    if read := bytes_from_disk() - before:
        report("cold cache, read for a window", read / COLD_WINDOWS / 1000, "kB", at_most=16)
    else:
        print("cold cache: not measured, as this file system read nothing from a disk")


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    shards = prepared_shards(args, 4096)
    cold_reads(shards)
    for batch_size, seq_len in SHAPES:
        compare(shards, batch_size, seq_len, args.runs)


if __name__ == "__main__":
    main()
