"""How `ingest` and `shard` grow from the corpus to ten copies, and `tokenize` on those."""

import shutil
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import (
    Cost,
    argument_parser,
    lmprep,
    prepared_corpus,
    prepared_tokenizer,
    report,
)
from benchmarks.race import Contender, Text, race, report_speed


def main() -> None:
    parser, model_types = argument_parser(__doc__), ["bpe", "unigram"]
    parser.add_argument("--model-types", nargs="*", choices=model_types, default=model_types)
    parser.add_argument("--copies", type=int, default=10, help="of the data")
    args = parser.parse_args()
    tokenizer, out = prepared_tokenizer(args, 32000), args.work / "scaling"
    size, tiny = inputs.text_bytes(prepared_corpus(args)), inputs.tiny_parquet(args.work)
    copies = inputs.copied(args.work, args.data, args.copies)

    def corpus_of(raw: Path) -> Path:
        return out / f"corpus-of-{raw.name}"

    def ingest(raw: Path) -> Cost:
        return lmprep("ingest", raw, "-o", inputs.emptied(corpus_of(raw)))

    def shard(raw: Path) -> Cost:
        shards = inputs.emptied(out / "shards")
        return lmprep("shard", corpus_of(raw), "--tokenizer", tokenizer, "-o", shards)

    for stage in ingest, shard:
        print(stage.__name__)
        once = Contender("once", stage, Text(args.data, size, tiny), short=True)
        long = Contender(f"{args.copies} copies", stage, Text(copies, args.copies * size, tiny))
        race([once, long], args.runs)
        report_speed(long, once, less_start_up=True, at_least=0.9)
        report("  largest process", long.peak_bytes() / 1e6, "MB", at_most=1000)
    for model_type in args.model_types:
        flags = ["-o", out / model_type, "--model-type", model_type]
        cost = lmprep("tokenize", corpus_of(copies), *flags)
        report(f"tokenize {model_type}, default sample", cost.seconds, "s")
        report(f"tokenize {model_type}, peak memory", cost.peak_bytes / 1e6, "MB", at_most=4000)
    shutil.rmtree(out)


if __name__ == "__main__":
    main()
