"""`lmprep ingest` beside bare loops that only read and rewrite, and on awkward shapes of input.

Plain copies lengthen the input, as no contender keeps anything from one document to the next.
`--dedup` does, so its copies are respelled.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import xxhash

from benchmarks import inputs
from benchmarks.harness import Cost, lmprep, measure, prepared_corpus, report
from benchmarks.race import Contender, Text, race, race_parser, report_speed
from lmprep.prep.corpus import CorpusManifest
from lmprep.workers import usable_cores

COPIES, DEDUP_COPIES = 10, 5
SMALL_FILES = 50_000
CONTENDERS = ("lmprep", "lmprep-1-worker", "bare-loop")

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


def digest(texts: Iterator[str]) -> str:
    total = xxhash.xxh3_128()
    for text in texts:
        total.update(text.encode() + b"\xff")
    return total.hexdigest()


def ingest(args: argparse.Namespace, flags: list[object], source: Path) -> Cost:
    return lmprep("ingest", source, *flags, "-o", inputs.emptied(args.work / "ingest-ours"))


def peer(args: argparse.Namespace, script: str, source: Path) -> Cost:
    return measure(sys.executable, "-c", script, source, inputs.emptied(args.work / "ingest-peer"))


def against_a_loop(args: argparse.Namespace, text: Text, script: str) -> list[Contender]:
    """Race those that were chosen. Returns all of `CONTENDERS`; the others have no costs."""
    runs = [
        partial(ingest, args, []),
        partial(ingest, args, ["--workers", 1]),
        partial(peer, args, script),
    ]
    contenders = [Contender(name, run, text) for name, run in zip(CONTENDERS, runs, strict=True)]
    race([contender for contender in contenders if contender.name in args.only], args.runs)
    return contenders


def from_parquet(args: argparse.Namespace, corpus: Path) -> None:
    copies = args.copies or COPIES
    print(f"Parquet, {copies} copies")
    folder, tiny = inputs.copied(args.work, args.data, copies), inputs.tiny_parquet(args.work)
    text = Text(folder, copies * inputs.text_bytes(corpus), tiny)
    every, one, bare = against_a_loop(args, text, PYARROW_LOOP)
    target = 100.0
    if bare.costs and (every.costs or one.costs):
        theirs = (args.work / "ingest-peer").iterdir()
        counts = CorpusManifest.read(args.work / "ingest-ours").counts().values()
        assert sum(pq.read_metadata(p).num_rows for p in theirs) == sum(c["read"] for c in counts)
        target = min(target, 0.7 * statistics.median(bare.rates()))
    for ours, cores in (every, usable_cores()), (one, 1):
        report_speed(ours, bare)
        if ours.costs:
            rate = statistics.median(ours.rates()) / cores
            report(f"  {ours.name}", rate, "MB/s a core", at_least=target)


def from_json_lines(args: argparse.Namespace, corpus: Path) -> None:
    copies = args.copies or COPIES
    print(f"JSON Lines, {copies} copies in one file")
    path, tiny = inputs.json_lines(args.work, corpus, copies), inputs.tiny_json_lines(args.work)
    text = Text(path, copies * inputs.text_bytes(corpus), tiny)
    every, one, bare = against_a_loop(args, text, JSON_LOOP)
    if bare.costs and (every.costs or one.costs):
        batches = pq.ParquetFile(args.work / "ingest-peer/all.parquet").iter_batches(1000)
        theirs = (text for batch in batches for text in batch["text"].to_pylist())
        assert digest(theirs) == digest(inputs.texts_of(args.work / "ingest-ours"))
    report_speed(every, bare, at_least=1.5)
    report_speed(one, bare)
    report_speed(every, one, at_least=1.5)
    if one.costs:
        report("  peak memory of a worker", one.peak_bytes() / 1e6, "MB", at_most=1000)


def with_dedup(args: argparse.Namespace, corpus: Path) -> None:
    copies = args.copies or DEDUP_COPIES
    print(f"Duplicates, {copies} respelled copies")
    folder, tiny = inputs.respelled(args.work, corpus, copies), inputs.tiny_parquet(args.work)
    text = Text(folder, copies * inputs.text_bytes(corpus), tiny)
    contenders = [
        Contender(f"--dedup {dedup}", partial(ingest, args, ["--dedup", dedup]), text)
        for dedup in ("exact", "near")
    ]
    race(contenders, args.runs)
    for contender in contenders:
        cpu_seconds = statistics.median(cost.cpu_seconds for cost in contender.costs)
        report(f"  {contender.name}", text.size_bytes / 1e6 / cpu_seconds, "MB a CPU-second")
        report(f"  {contender.name}, peak memory", contender.peak_bytes() / 1e6, "MB")


def many_small_files(args: argparse.Namespace, corpus: Path) -> None:
    print(f"{SMALL_FILES:,} small files")
    folder = inputs.small_files(args.work, corpus, SMALL_FILES)
    size = sum(path.stat().st_size for path in folder.rglob("*.txt"))
    out, shards = args.work / "ingest-ours", inputs.emptied(args.work / "ingest-shards")

    def as_one_source(path: Path) -> Cost:
        return lmprep("ingest", f"small={path}", "-o", inputs.emptied(out))

    text = Text(folder, size, inputs.small_files(args.work, corpus, 2))
    race([Contender("lmprep", as_one_source, text)], args.runs)
    report("  parts", len(CorpusManifest.read(out).parts), at_most=20)
    lmprep("shard", out, "--tokenizer", "bytes", "-o", shards)
    report("  shards", len(list(shards.rglob("*.bin"))), at_most=20)


CASES = {
    "parquet": from_parquet,
    "jsonl": from_json_lines,
    "dedup": with_dedup,
    "small-files": many_small_files,
}


def main() -> None:
    args = race_parser(__doc__, list(CASES), CONTENDERS).parse_args()
    corpus = prepared_corpus(args)
    for case in args.cases:
        CASES[case](args, corpus)


if __name__ == "__main__":
    main()
