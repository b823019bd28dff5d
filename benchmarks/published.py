"""`lmprep shard` with published tokenizers: its ids, CPU time and memory.

`corpus` runs lmprep and its peers on the corpus once, as whole processes, and compares the ids of
every document. All get the same file: the one that lmprep stores with its shards. `runs` encodes
long runs of one character, which cannot be cut.
"""

import argparse
import json
import shutil
import statistics
from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import Cost, argument_parser, median_ratio, prepared_corpus, report
from benchmarks.shard import check_equal, ingested, run_script, run_shard
from lmprep.tokenize.loading import load_tokenizer

ON_THE_HUB = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
LIBRARIES = {".json": "tokenizers", ".model": "sentencepiece"}


def stored(args: argparse.Namespace, name: str) -> Path:
    tokenizer, folder = load_tokenizer(name, eod=args.eod), inputs.emptied(args.work / "published")
    (file,) = tokenizer.save(folder).files
    if file.path.endswith(".json"):
        config = {"eos_token": tokenizer.separator()}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / file.path


def loads(args: argparse.Namespace, peer: str, tokenizer: Path, tiny: Path) -> bool:
    try:
        run_script(args, peer, tokenizer, tiny)
    except SystemExit as failure:
        print(f"  {peer} fails: {str(failure).splitlines()[-1]}")
        return False
    return True


def on_corpus(args: argparse.Namespace, tokenizer: Path) -> None:
    corpus, tiny = prepared_corpus(args), ingested(args, inputs.tiny_parquet(args.work))
    run_shard(args, tokenizer, tiny)  # which may compile
    peers = [LIBRARIES[tokenizer.suffix]] * ("library" in args.only)
    if "gigatoken" in args.only and loads(args, "gigatoken", tokenizer, tiny):
        peers.append("gigatoken")
    runs = {"lmprep": partial(run_shard, args, tokenizer)}
    runs |= {peer: partial(run_script, args, peer, tokenizer) for peer in peers}
    costs: dict[str, list[Cost]] = {name: [] for name in runs}
    for _ in range(args.runs):
        for name, run in runs.items():
            costs[name].append(run(corpus))
    cpu = {name: [cost.cpu_seconds for cost in each] for name, each in costs.items()}
    for name, each in costs.items():
        seconds = statistics.median(cost.seconds for cost in each)
        megabytes = max(cost.peak_bytes for cost in each) / 1e6
        busy = statistics.median(cpu[name])
        print(f"  {name}: {busy:.3g} CPU s, {seconds:.3g} s, {megabytes:.0f} MB")
    for peer in peers:
        check_equal(corpus, args.work / "shard/lmprep", peer, args.work / "shard" / peer)
    if peers:
        ratio = max(median_ratio(cpu["lmprep"], cpu[peer]) for peer in peers)
        report("  CPU time against the faster peer", ratio, at_most=0.8)


def on_long_runs(args: argparse.Namespace, tokenizer: Path) -> None:
    for character in "a 7":
        costs = []
        for megabytes in (10, 50):
            text = character * megabytes * 10**6 + "."  # or spaces would count as empty
            path = args.work / f"{megabytes}MB-of-{ord(character)}.txt"
            inputs.made(path, partial(Path.write_text, data=text))
            costs.append(run_shard(args, tokenizer, ingested(args, path)))
        short, long = costs
        print(
            f"  {character!r}: 10 MB in {short.cpu_seconds:.2g} CPU s, 50 in {long.cpu_seconds:.2g}"
        )
        report("    peak memory", long.peak_bytes / 1e6, "MB", at_most=1000)


def main() -> None:
    cases = {"corpus": on_corpus, "runs": on_long_runs}
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("tokenizers", nargs="*", default=ON_THE_HUB, help="whatever `--tokenizer` takes")
    add("--cases", nargs="+", choices=cases, default=list(cases))
    add("--only", nargs="*", choices=["library", "gigatoken"], default=["library", "gigatoken"])
    add("--eod", help="for tokenizers that do not name their separator")
    add("--peers", default="bench-data/peers/bin/python", help="an interpreter")
    args = parser.parse_args()
    for name in args.tokenizers:
        print(name, flush=True)
        tokenizer = stored(args, name)
        for case in args.cases:
            cases[case](args, tokenizer)
    shutil.rmtree(args.work / "shard", ignore_errors=True)


if __name__ == "__main__":
    main()
