"""`lmprep shard` beside sentencepiece, gigatoken, tokenizers 1.0 and datatrove.

Whole processes, on the same cores, with their ids compared. datatrove needs tokenizers 0.x and runs
in this environment; `--peers` is one with tokenizers 1.0, gigatoken and pyarrow.

The fast contenders get copies of the corpus, so that start-up hardly counts. Copies suit a cache of
words better than new text would, so each ratio is also given for the corpus once, with start-up
taken off both sides.
"""

import argparse
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import xxhash

from benchmarks import inputs
from benchmarks.harness import (
    Cost,
    in_turns,
    lmprep,
    measure,
    median_ratio,
    prepared_corpus,
    prepared_tokenizer,
    report,
)
from benchmarks.race import Contender, Text, race, race_parser, report_speed
from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.documents import iter_documents
from lmprep.shards.reader import Shards
from lmprep.tokenize.loading import load_tokenizer

SCRIPT = Path(__file__).with_name("shard_contenders.py")
COPIES = 10
# These keep no ids between documents, or are so slow that the corpus once is long enough.
SLOW_PEERS = ("sentencepiece", "datatrove")
IN_PEERS_ENVIRONMENT = ("gigatoken", "tokenizers")
# Where a peer is known to differ: it reads U+2581 as a space, or finds special tokens in text.
KNOWN_DIFFERENCES = {
    "sentencepiece": "\u2581",
    "gigatoken": r"\u2581|</?s>|<unk>|<pad>|\[/?[A-Z_]+\]|<\|\w+\|>",
    "tokenizers": "(?!)",
    "datatrove": r"<\|endoftext\|>",
}


def hashes(ids: np.ndarray, ends: np.ndarray) -> Iterator[int]:
    documents = np.split(ids.astype(np.uint32), ends.astype(np.int64))[:-1]
    return (xxhash.xxh3_64_intdigest(document[:-1]) for document in documents)


def check_equal(corpus: Path, shards: Path, peer: str, out: Path) -> None:
    """Every document must have the same ids in both outputs, in whatever order."""
    theirs: Counter[int] = Counter()
    for path in out.glob("*.ds"):
        ends = np.fromfile(f"{path}.index", np.int64)
        theirs.update(hashes(np.fromfile(path, f"u{path.stat().st_size // ends[-1]}"), ends))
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


def fresh_output(args: argparse.Namespace, name: str) -> Path:
    shutil.rmtree(out := args.work / "shard" / name, ignore_errors=True)
    return out


def run_script(
    args: argparse.Namespace, name: str, tokenizer: Path, folder: Path, *tiny: Path
) -> Cost:
    python = args.peers if name in IN_PEERS_ENVIRONMENT else sys.executable
    return measure(python, SCRIPT, name, tokenizer, folder, fresh_output(args, name), *tiny)


def run_shard(args: argparse.Namespace, tokenizer: Path, corpus: Path) -> Cost:
    flags = ["--tokenizer", tokenizer, "--allow-lossy"]
    return lmprep("shard", corpus, *flags, "-o", fresh_output(args, "lmprep"))


def ingested(args: argparse.Namespace, raw: Path) -> Path:
    lmprep("ingest", raw, "-o", out := args.work / f"corpus-of-{raw.name}")
    return out


def race_at_two_lengths(
    args: argparse.Namespace,
    runs: dict[str, Callable[[Path], Cost]],
    texts: tuple[Text, Text],
    corpus: Path,
    targets: dict[str, float],
) -> None:
    """`texts` are the copies, and the data once. `corpus` is the latter, as `ingest` stores it."""
    copies, once = texts
    long, short = {}, {}
    for name in (name for name in runs if name in args.only):
        if name in SLOW_PEERS or copies == once:
            long[name] = short[name] = Contender(name, runs[name], once)
        else:
            long[name] = Contender(name, runs[name], copies)
            short[name] = Contender(f"{name} once", runs[name], once, short=True)
    # The short runs come last, since theirs are the outputs that are compared.
    race([*long.values(), *(short[n] for n in short if short[n] is not long[n])], args.runs)
    for name, target in targets.items():
        if "lmprep" in long and name in long:
            check_equal(corpus, args.work / "shard/lmprep", name, args.work / "shard" / name)
            report_speed(long["lmprep"], long[name], at_least=target)
            report_speed(short["lmprep"], short[name], less_start_up=True)


def compare(
    args: argparse.Namespace, label: str, tokenizer: Path, targets: dict[str, float]
) -> None:
    print(f"{label}, {args.copies} copies")
    once = prepared_corpus(args)
    copies = once
    if args.copies > 1:
        copies = ingested(args, inputs.copied(args.work, args.data, args.copies))
    tiny = ingested(args, inputs.tiny_parquet(args.work))
    runs = {"lmprep": partial(run_shard, args, tokenizer)}
    runs |= {name: partial(run_script, args, name, tokenizer) for name in targets}
    long, short = (Text(corpus, inputs.text_bytes(corpus), tiny) for corpus in (copies, once))
    race_at_two_lengths(args, runs, (long, short), once, targets)


def compare_by_source(args: argparse.Namespace, model: Path) -> None:
    tiny = ingested(args, inputs.tiny_parquet(args.work))

    def seconds_less_start_up(name: str, corpus: Path) -> float:
        return float(run_script(args, name, model, corpus, tiny).stdout)

    names = [name for name in ("lmprep", "gigatoken") if name in args.only]
    for source in sorted(path.name for path in args.data.iterdir() if path.is_dir()):
        print(f"SentencePiece BPE, {source}, start-up taken off")
        corpus = prepared_corpus(args, [source])
        runs = {name: partial(seconds_less_start_up, name, corpus) for name in names}
        seconds = in_turns(runs, args.runs)
        if len(names) == 2:
            outputs = args.work / "shard"
            check_equal(corpus, outputs / "lmprep", "gigatoken", outputs / "gigatoken")
            ratio = median_ratio(seconds["gigatoken"], seconds["lmprep"])
            report(f"{source}, speed against gigatoken", ratio, "times", at_least=1)


def compare_with_datatrove(args: argparse.Namespace, tokenizer: Path) -> None:
    """From raw files. datatrove reads only a plain `text` column, so both get only such files."""
    print(f"GPT-2, ingest and shard, {args.copies} copies")

    def copy_plain_files(folder: Path) -> None:
        for path in args.data.rglob("*.parquet"):
            if "text" in pq.read_schema(path).names:
                target = folder / path.relative_to(args.data)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)

    def both_stages(raw: Path) -> Cost:
        first = lmprep("ingest", raw, "-o", corpus := fresh_output(args, "corpus"))
        return first.followed_by(run_shard(args, tokenizer, corpus))

    raw, tiny = inputs.made(args.work / "plain", copy_plain_files), inputs.tiny_parquet(args.work)
    size = inputs.text_bytes(corpus := ingested(args, raw))
    copies = Text(inputs.copied(args.work, raw, args.copies), args.copies * size, tiny)
    runs = {"lmprep": both_stages, "datatrove": partial(run_script, args, "datatrove", tokenizer)}
    race_at_two_lengths(args, runs, (copies, Text(raw, size, tiny)), corpus, {"datatrove": 5})


def main() -> None:
    cases = ["bpe", "sources", "unigram", "gpt2", "datatrove"]
    parser = race_parser(__doc__, cases, ["lmprep", *KNOWN_DIFFERENCES])
    parser.add_argument("--peers", default="bench-data/peers/bin/python", help="an interpreter")
    parser.set_defaults(copies=COPIES)
    args = parser.parse_args()
    if set(args.only) & set(IN_PEERS_ENVIRONMENT) and not shutil.which(args.peers):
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
    shutil.rmtree(args.work / "shard", ignore_errors=True)


if __name__ == "__main__":
    main()
