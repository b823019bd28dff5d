"""`lmprep ingest` beside bare loops that only read and rewrite, and on awkward shapes of input."""

import argparse
import itertools
import json
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow.parquet as pq
import xxhash

from benchmarks.harness import (
    Cost,
    argument_parser,
    in_turns,
    lmprep,
    measure,
    median_ratio,
    prepared_corpus,
    report,
)
from lmprep.prep.corpus import CorpusManifest, iter_documents
from lmprep.workers import usable_cores

# Both peers write zstd Parquet at level 1, as lmprep does, on one core.
PYARROW_LOOP = """
import pathlib, sys
import pyarrow as pa, pyarrow.parquet as pq
pa.set_cpu_count(1)
for number, path in enumerate(sorted(pathlib.Path(sys.argv[1]).rglob("*.parquet"))):
    table = pq.ParquetFile(path).read(use_threads=False)
    pq.write_table(table, f"{sys.argv[2]}/{number:05}.parquet", compression="zstd",
                   compression_level=1, use_dictionary=False, write_statistics=False)
"""
JSON_LOOP = """
import itertools, json, sys
import pyarrow as pa, pyarrow.parquet as pq
schema = pa.schema([("text", pa.large_string())])
with open(sys.argv[1], "rb") as lines, pq.ParquetWriter(
    f"{sys.argv[2]}/all.parquet", schema, compression="zstd", compression_level=1,
    use_dictionary=False, write_statistics=False
) as writer:
    while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 1000)]:
        writer.write_table(pa.table([texts], schema=schema))
"""


def texts_of(corpus: Path) -> Iterator[str]:
    return (document["text"] for document in iter_documents(corpus))


def digest(texts: Iterator[str]) -> str:
    total = xxhash.xxh3_128()
    for text in texts:
        total.update(text.encode() + b"\xff")
    return total.hexdigest()


def made(path: Path, make: Callable[[Path], None]) -> Path:
    """An input that is made once, and kept only if it is whole."""
    if not path.exists():
        make(aside := path.with_name(f"unfinished-{path.name}"))
        aside.rename(path)
    return path


def write_jsonl(path: Path, corpus: Path, size: int | None = None) -> None:
    """The corpus once, or over and over until the file has `size` bytes."""
    with path.open("wb") as file:
        while not file.tell() or file.tell() < (size or 0):
            for number, text in enumerate(texts_of(corpus)):
                file.write(json.dumps({"id": number, "text": text}).encode() + b"\n")
                if size and file.tell() >= size:
                    return


def write_small_files(folder: Path, corpus: Path) -> None:
    texts = (text[:2000] for text in texts_of(corpus))
    for number, text in zip(range(50_000), itertools.cycle(texts)):
        path = folder / f"{number // 1000:02}/{number:05}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def ingest(args: argparse.Namespace, *arguments: object) -> Cost:
    return lmprep("ingest", *arguments, "-o", emptied(args.work / "ingest-ours"))


def peer(args: argparse.Namespace, script: str, source: Path) -> Cost:
    return measure(sys.executable, "-c", script, source, emptied(args.work / "ingest-peer"))


def race(args: argparse.Namespace, source: Path, script: str) -> dict[str, list[float]]:
    contenders = {
        "lmprep, 1 worker": lambda: ingest(args, source, "--workers", 1).seconds,
        "lmprep, all cores": lambda: ingest(args, source).seconds,
        "bare loop": lambda: peer(args, script, source).seconds,
    }
    return in_turns(contenders, args.runs)


def from_parquet(args: argparse.Namespace, text_bytes: int) -> None:
    print("Parquet")
    one, every, bare = race(args, args.data, PYARROW_LOOP).values()
    rows = sum(pq.read_metadata(path).num_rows for path in (args.work / "ingest-peer").iterdir())
    counts = CorpusManifest.read(args.work / "ingest-ours").counts()
    assert rows == sum(source["read"] for source in counts.values())
    bare_rate = text_bytes / 1e6 / statistics.median(bare)
    target = min(100, 0.7 * bare_rate)
    report("bare pyarrow read and rewrite, 1 core", bare_rate, "MB/s")
    report("lmprep, 1 core", text_bytes / 1e6 / statistics.median(one), "MB/s", at_least=target)
    per_core = text_bytes / 1e6 / statistics.median(every) / usable_cores()
    report(f"lmprep, {usable_cores()} cores", per_core, "MB/s a core", at_least=target)


def from_json_lines(args: argparse.Namespace, corpus: Path) -> None:
    print("JSON Lines")
    path = made(args.work / "corpus.jsonl", lambda aside: write_jsonl(aside, corpus))
    one, every, bare = race(args, path, JSON_LOOP).values()
    batches = pq.ParquetFile(args.work / "ingest-peer/all.parquet").iter_batches(1000)
    theirs = (text for batch in batches for text in batch["text"].to_pylist())
    assert digest(theirs) == digest(texts_of(args.work / "ingest-ours"))
    report("1 worker against a json.loads loop", median_ratio(bare, one), "times")
    report("all cores against a json.loads loop", median_ratio(bare, every), "times", at_least=1.5)


def with_dedup(args: argparse.Namespace, text_bytes: int) -> None:
    for dedup in "exact", "near":
        cost = min(
            (ingest(args, args.data, "--dedup", dedup) for _ in "12"), key=lambda c: c.seconds
        )
        report(f"--dedup {dedup}", text_bytes / 1e6 / cost.cpu_seconds, "MB a CPU-second")
        report(f"--dedup {dedup}, peak memory", cost.peak_bytes / 1e6, "MB")


def one_large_file(args: argparse.Namespace, corpus: Path) -> None:
    path = made(args.work / "large.jsonl", lambda aside: write_jsonl(aside, corpus, 10**9))
    alone, together = ingest(args, path, "--workers", 1), ingest(args, path, "--workers", 2)
    report("one 1 GB JSON Lines file, 2 workers", together.seconds, "s")
    report("  speed-up over 1 worker", alone.seconds / together.seconds, "times", at_least=1.5)
    report("  peak memory of a worker", alone.peak_bytes / 1e6, "MB", at_most=1000)


def many_small_files(args: argparse.Namespace, corpus: Path) -> None:
    folder = made(args.work / "small-files", lambda aside: write_small_files(aside, corpus))
    report("50,000 small files", ingest(args, f"small={folder}").seconds, "s")
    out = args.work / "ingest-ours"
    report("  parts", len(CorpusManifest.read(out).parts), at_most=20)
    shards = emptied(args.work / "ingest-shards")
    lmprep("shard", out, "--tokenizer", "bytes", "-o", shards)
    report("  shards", len(list(shards.rglob("*.bin"))), at_most=20)


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    corpus = prepared_corpus(args)
    text_bytes = sum(part.text_bytes for part in CorpusManifest.read(corpus).parts)
    from_parquet(args, text_bytes)
    from_json_lines(args, corpus)
    with_dedup(args, text_bytes)
    one_large_file(args, corpus)
    many_small_files(args, corpus)


if __name__ == "__main__":
    main()
