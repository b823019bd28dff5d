"""`lmprep shard` beside sentencepiece, gigatoken, tokenizers 1.0 and datatrove.

Whole processes, on the same files and cores, with their ids compared. datatrove needs tokenizers
0.x and runs in this environment; `--peers` is one with tokenizers 1.0, gigatoken and pyarrow.
"""

import argparse
import re
import shutil
import statistics
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import xxhash

from benchmarks.harness import (
    argument_parser,
    in_turns,
    lmprep,
    measure,
    median_ratio,
    prepared_corpus,
    prepared_tokenizer,
    report,
)
from lmprep.prep.corpus import CorpusManifest, iter_documents
from lmprep.shards.reader import Shards
from lmprep.tokenize.loading import load_tokenizer

CONTENDERS = Path(__file__).with_name("shard_contenders.py")
# Where a peer is known to differ: it reads U+2581 as a space, or finds special tokens in text.
KNOWN_DIFFERENCES = {
    "sentencepiece": "\u2581",
    "gigatoken": "\u2581|</?s>|<unk>|<pad>",
    "tokenizers": "(?!)",
    "datatrove": r"<\|endoftext\|>",
}


def hashes(ids: np.ndarray, ends: np.ndarray) -> Iterator[int]:
    documents = np.split(ids.astype(np.uint16), ends.astype(np.int64))[:-1]
    return (xxhash.xxh3_64_intdigest(document) for document in documents)


def check_equal(corpus: Path, shards: Path, peer: str, out: Path) -> None:
    """Every document must have the same ids in both outputs, in whatever order."""
    theirs: Counter[int] = Counter()
    for path in out.glob("*.ds"):
        theirs.update(hashes(np.fromfile(path, np.uint16), np.fromfile(f"{path}.index", np.int64)))
    total, excused, reader = theirs.total(), 0, Shards(shards)
    for source, split in {(part.source, part.split) for part in CorpusManifest.read(corpus).parts}:
        sequence = reader.sequence(source, split)
        ours = hashes(sequence.read(0, sequence.tokens), sequence.document_bounds()[1:])
        for document, found in zip(iter_documents(corpus, source, split), ours, strict=True):
            if theirs[found] > 0:
                theirs[found] -= 1
            elif re.search(KNOWN_DIFFERENCES[peer], document["text"]):
                excused += 1
            else:
                raise SystemExit(f"{peer} differs on {document['file']}, row {document['row']}")
    if theirs.total() != excused:
        raise SystemExit(f"{peer} wrote another number of documents")
    print(f"  {peer}: {total - excused:,} documents equal; {excused} differ in a known way")


def run_contender(args: argparse.Namespace, name: str, *arguments: object) -> tuple[float, float]:
    """The seconds of the whole process, and those that it printed."""
    out = args.work / "shard" / name
    shutil.rmtree(out, ignore_errors=True)
    python = args.peers if name in ("gigatoken", "tokenizers") else sys.executable
    cost = measure(python, CONTENDERS, name, *arguments[:2], out, *arguments[2:])
    return cost.seconds, float(cost.stdout)


def run_shard(args: argparse.Namespace, corpus: Path, tokenizer: Path) -> float:
    out = args.work / "shard/lmprep"
    shutil.rmtree(out, ignore_errors=True)
    return lmprep("shard", corpus, "--tokenizer", tokenizer, "-o", out).seconds


def compare(
    args: argparse.Namespace, label: str, tokenizer: Path, targets: dict[str, float]
) -> None:
    print(label)
    corpus = prepared_corpus(args)
    run_shard(args, corpus, tokenizer)  # the first run on a machine compiles the encoder
    contenders = {"lmprep": lambda: run_shard(args, corpus, tokenizer)} | {
        name: lambda name=name: run_contender(args, name, tokenizer, corpus)[0] for name in targets
    }
    seconds = in_turns(contenders, args.runs)
    size = sum(part.text_bytes for part in CorpusManifest.read(corpus).parts)
    report(f"{label}, lmprep", size / 1e6 / statistics.median(seconds["lmprep"]), "MB/s")
    for name, target in targets.items():
        check_equal(corpus, args.work / "shard/lmprep", name, args.work / "shard" / name)
        ratio = median_ratio(seconds[name], seconds["lmprep"])
        report(f"{label}, speed against {name}", ratio, "times", at_least=target)


def compare_by_source(args: argparse.Namespace, model: Path) -> None:
    tiny = args.work / "corpus-tiny"
    (args.work / "tiny.txt").write_text("Only start-up.")
    lmprep("ingest", args.work / "tiny.txt", "-o", tiny)
    for source in sorted(path.name for path in args.data.iterdir() if path.is_dir()):
        print(f"SentencePiece BPE, {source}, start-up taken off")
        corpus = prepared_corpus(args, [source])
        contenders = {
            name: lambda name=name, corpus=corpus: run_contender(args, name, model, corpus, tiny)[1]
            for name in ("lmprep", "gigatoken")
        }
        seconds = in_turns(contenders, args.runs)
        check_equal(corpus, args.work / "shard/lmprep", "gigatoken", args.work / "shard/gigatoken")
        ratio = median_ratio(seconds["gigatoken"], seconds["lmprep"])
        report(f"{source}, speed against gigatoken", ratio, "times", at_least=1)


def compare_with_datatrove(args: argparse.Namespace, tokenizer: Path) -> None:
    """From raw files. datatrove reads only a plain `text` column, so both get only such files."""
    print("GPT-2, ingest and shard")
    raw, corpus = args.work / "shard/raw", args.work / "shard/corpus"
    shutil.rmtree(raw, ignore_errors=True)
    for path in args.data.rglob("*.parquet"):
        if "text" in pq.read_schema(path).names:
            (raw / path.relative_to(args.data)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, raw / path.relative_to(args.data))

    def ours() -> float:
        shutil.rmtree(corpus, ignore_errors=True)
        return lmprep("ingest", raw, "-o", corpus).seconds + run_shard(args, corpus, tokenizer)

    def theirs() -> float:
        return run_contender(args, "datatrove", tokenizer, raw)[0]

    seconds = in_turns({"lmprep": ours, "datatrove": theirs}, args.runs)
    check_equal(corpus, args.work / "shard/lmprep", "datatrove", args.work / "shard/datatrove")
    ratio = median_ratio(seconds["datatrove"], seconds["lmprep"])
    report("GPT-2, ingest and shard, speed against datatrove", ratio, "times", at_least=5)


def main() -> None:
    cases = ["bpe", "sources", "unigram", "gpt2", "datatrove"]
    parser = argument_parser(__doc__)
    parser.add_argument("--peers", default="bench-data/peers/bin/python", help="an interpreter")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    args = parser.parse_args()
    if not shutil.which(args.peers):
        parser.error(f"{args.peers} is missing: name a Python with tokenizers 1.0 and gigatoken")

    def model(model_type: str) -> Path:
        return prepared_tokenizer(args, 32000, model_type=model_type) / "tokenizer.model"

    def gpt2() -> Path:
        load_tokenizer("openai-community/gpt2").save(args.work / "gpt2")
        return args.work / "gpt2/tokenizer.json"

    if "bpe" in args.cases:
        targets = {"sentencepiece": 10.0, "gigatoken": 2.0}
        compare(args, "SentencePiece BPE", model("bpe"), targets)
    if "sources" in args.cases:
        compare_by_source(args, model("bpe"))
    if "unigram" in args.cases:
        compare(args, "SentencePiece unigram", model("unigram"), {"sentencepiece": 4})
    if "gpt2" in args.cases:
        compare(args, "GPT-2", gpt2(), {"tokenizers": 0.85})
    if "datatrove" in args.cases:
        compare_with_datatrove(args, gpt2())
    shutil.rmtree(args.work / "shard")


if __name__ == "__main__":
    main()
