"""Time and peak memory of `ingest`, `tokenize` and `shard` at ten times the corpus."""

import shutil
import statistics
from pathlib import Path

from benchmarks.harness import (
    argument_parser,
    lmprep,
    median_ratio,
    prepared_tokenizer,
    report,
)

TIMES = 10


def repeated(data: Path, out: Path) -> Path:
    """`TIMES` copies of every file, each in its source's folder."""
    for path in data.rglob("*.parquet"):
        for copy in range(TIMES):
            target = out / path.relative_to(data).with_name(f"{copy}-{path.name}")
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
    return out


def main() -> None:
    parser, model_types = argument_parser(__doc__), ["bpe", "unigram"]
    parser.add_argument("--model-types", nargs="*", choices=model_types, default=model_types)
    args = parser.parse_args()
    tokenizer = prepared_tokenizer(args, 32000)
    inputs = {1: args.data, TIMES: repeated(args.data, args.work / "repeated")}
    out = args.work / "scaling"
    corpus, shards = out / "corpus", out / "shards"
    costs = {stage: {times: [] for times in inputs} for stage in ("ingest", "shard")}
    for _ in range(args.runs):
        for times, data in inputs.items():
            shutil.rmtree(out, ignore_errors=True)
            costs["ingest"][times].append(lmprep("ingest", data, "-o", corpus))
            costs["shard"][times].append(
                lmprep("shard", corpus, "--tokenizer", tokenizer, "-o", shards)
            )
    for stage, by_size in costs.items():
        small, large = ([cost.seconds for cost in by_size[times]] for times in inputs)
        report(f"{stage}, {TIMES} times the corpus", statistics.median(large), "s")
        report(f"{stage}, growth of time", median_ratio(large, small), "times", at_most=11)
        peak = max(cost.peak_bytes for cost in by_size[TIMES])
        report(f"{stage}, largest process", peak / 1e6, "MB", at_most=1000)
    for model_type in args.model_types:
        cost = lmprep("tokenize", corpus, "-o", out / model_type, "--model-type", model_type)
        report(f"tokenize {model_type}, default sample", cost.seconds, "s")
        report(f"tokenize {model_type}, peak memory", cost.peak_bytes / 1e6, "MB", at_most=4000)
    shutil.rmtree(out)


if __name__ == "__main__":
    main()
