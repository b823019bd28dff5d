"""`lmprep curate` beside datatrove's filters: text per CPU-second, and how many verdicts agree.

datatrove is slow, so it gets a seeded sample, on which the verdicts are compared. lmprep is timed
on copies of that sample; it keeps nothing from one document to the next.
"""

import argparse
import random
import statistics
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import inputs
from benchmarks.harness import (
    Cost,
    argument_parser,
    lmprep,
    measure,
    median_ratio,
    prepared_corpus,
    report,
)
from lmprep.prep.documents import iter_documents

CASES = {  # the filters, in the order in which datatrove gets them
    "repetition": ["repetition"],
    "all": ["c4", "repetition", "gopher", "fineweb"],  # lmprep also rewrites the text first
    "gopher": ["gopher"],
    "c4": ["c4"],
    "fineweb": ["fineweb"],
}
TARGETS = {"repetition": 100, "all": 100}
LONGEST_SAMPLED_CHARS = 100_000

DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import filters, readers, writers
source, out, *names = sys.argv[1:]
known = {"repetition": filters.GopherRepetitionFilter, "gopher": filters.GopherQualityFilter,
         "c4": filters.C4QualityFilter, "fineweb": filters.FineWebQualityFilter}
steps = [readers.ParquetReader(source), *(known[name]() for name in names),
         writers.ParquetWriter(f"{out}/kept", compression="zstd")]
LocalPipelineExecutor(steps, logging_dir=f"{out}/logs").run()
"""


def sample(work: Path, corpus: Path, megabytes: float) -> Path:
    """A Parquet folder, in which a document's `id` is its row."""

    def write(folder: Path) -> None:
        short = [text for text in inputs.texts_of(corpus) if len(text) <= LONGEST_SAMPLED_CHARS]
        rng, share = random.Random(0), megabytes * 1e6 / sum(len(text.encode()) for text in short)
        texts = [text for text in short if rng.random() < share]
        table = pa.table({"text": texts, "id": [str(row) for row in range(len(texts))]})
        pq.write_table(table, inputs.emptied(folder) / "sample.parquet")

    return inputs.made(work / f"sample-{corpus.name}-{megabytes:g}", write)


def ingested(work: Path, folder: Path) -> Path:
    lmprep("ingest", folder, "-o", out := work / f"corpus-of-{folder.name}")
    return out


def curate(args: argparse.Namespace, corpus: Path, filters: list[str]) -> Cost:
    flags = [word for name in filters for word in ("--filter", name)]
    out = inputs.emptied(args.work / "curate-ours")
    return lmprep("curate", corpus, "-o", out, "--workers", 1, *flags)


def datatrove(args: argparse.Namespace, folder: Path, filters: list[str]) -> Cost:
    return measure(
        args.peer, "-c", DATATROVE, folder, inputs.emptied(args.work / "curate-peer"), *filters
    )


def report_agreement(work: Path, documents: int) -> None:
    """Of the two last outputs. A kept document must have the same text in both."""
    ours = {(each["row"], each["text"]) for each in iter_documents(work / "curate-ours")}
    tables = map(pq.read_table, work.glob("curate-peer/kept/*.parquet"))
    theirs = {(int(each["id"]), each["text"]) for table in tables for each in table.to_pylist()}
    differing = len({row for row, _ in ours ^ theirs})
    label = f"  same verdict on {documents:,} documents, of which datatrove kept {len(theirs):,}"
    report(label, 100 * (1 - differing / documents), "%", at_least=95)


def run_case(args: argparse.Namespace, case: str, few: Path, small: Path, large: Path) -> None:
    filters = CASES[case]
    sample_mb, all_mb = inputs.text_bytes(small) / 1e6, inputs.text_bytes(large) / 1e6
    print(f"{case}: lmprep on {all_mb:,.0f} MB, datatrove on {sample_mb:.1f} MB")
    start_up = datatrove(args, inputs.tiny_parquet(args.work), filters).cpu_seconds
    curate(args, small, filters)  # may compile
    ours, theirs = [], []
    for _ in range(args.runs):
        ours.append(all_mb / curate(args, large, filters).cpu_seconds)
        # The sample is short, so datatrove's start-up would count against it too heavily.
        theirs.append(sample_mb / (datatrove(args, few, filters).cpu_seconds - start_up))
    report("  lmprep", statistics.median(ours), "MB a CPU-second")
    label = f"  datatrove, less its start-up of {start_up:.1f} s"
    report(label, statistics.median(theirs), "MB a CPU-second")
    ratio = median_ratio(ours, theirs)
    report("  lmprep against datatrove", ratio, "times", at_least=TARGETS.get(case))
    curate(args, small, filters)
    report_agreement(args.work, pq.read_metadata(few / "sample.parquet").num_rows)


def run_scaling(args: argparse.Namespace) -> None:
    """The one process is the worker. This filter keeps the most text, and takes the longest."""
    corpora = prepared_corpus(args), ingested(args.work, inputs.copied(args.work, args.data, 10))
    once, tenfold = (curate(args, corpus, ["repetition"]) for corpus in corpora)
    print(f"scaling: {once.cpu_seconds:.1f} and {tenfold.cpu_seconds:.1f} CPU seconds")
    report("  ten copies against one", tenfold.cpu_seconds / once.cpu_seconds, "times", at_most=11)
    report("  peak memory, one copy", once.peak_bytes / 1e6, "MB")
    report("  peak memory, ten copies", tenfold.peak_bytes / 1e6, "MB", at_most=1000)


def main() -> None:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=[*CASES, "scaling"], default=[*CASES, "scaling"])
    add("--sample-mb", type=float, default=5, help="of the data")
    add("--copies", type=int, default=200, help="of the sample, for lmprep")
    add("--peer", default=sys.executable, help="an interpreter with datatrove and spaCy")
    args = parser.parse_args()
    few = sample(args.work, prepared_corpus(args), args.sample_mb)
    large = ingested(args.work, inputs.copied(args.work, few, args.copies))
    for case in args.cases:
        if case == "scaling":
            run_scaling(args)
        else:
            run_case(args, case, few, ingested(args.work, few), large)


if __name__ == "__main__":
    main()
