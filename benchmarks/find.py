"""`find`: its scan of shards for a text and for a task, and a match's steps in a huge plan."""

import json
import os
import random
import shutil
import timeit
from itertools import islice
from pathlib import Path

from benchmarks.harness import argument_parser, lmprep, prepared_shards, report
from benchmarks.plan import large_recipe
from lmprep import documents
from lmprep.curriculum.accounting.exposure import trained_steps
from lmprep.curriculum.planning.prepare import prepare
from lmprep.shards.manifest import ShardsManifest
from lmprep.shards.reader import Shards
from lmprep.shards.stretches import Stretches

EXAMPLES, WORDS = 10_000, 30


def text_bytes(folder: Path) -> int:
    shards = Shards(folder)
    sizes = shards.tokenizer().token_bytes()
    splits = [shards.sequence(name, split) for name in shards.sources for split in ("train", "val")]
    return sum(int(sizes[ids].sum()) for split in splits for ids in split.chunks())


def repeated(shards: Path, out: Path, copies: int) -> Path:
    """The same files under further source names, so that start-up counts for little."""
    if not out.exists():
        shutil.copytree(shards, out, copy_function=os.link)
        manifest = ShardsManifest.read(shards)
        splits = [
            s.changed(source=f"{s.source}{n}") for n in range(copies) for s in manifest.sequences
        ]
        manifest.changed(sequences=splits).write(out)
    return out


def made_up_task(shards: Path, path: Path) -> Path:
    """Its words are the corpus's. One example in a hundred is a quote; the others are shuffled."""
    first = islice(documents(shards, source=Shards(shards).sources[-1]), 2000)
    words, chance = " ".join(each["text"] or "" for each in first).split(), random.Random(0)
    with path.open("w") as task:
        for row in range(EXAMPLES):
            at = chance.randrange(len(words) - WORDS)
            chosen = chance.sample(words, WORDS) if row % 100 else words[at : at + WORDS]
            print(json.dumps({"context": " ".join(chosen), "answer": "yes"}), file=task)
    return path


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--copies", type=int, default=10, help="of the corpus, for a text")
    args = parser.parse_args()
    shards = prepared_shards(args, 32_000)
    size = text_bytes(shards) / 1e6
    many = repeated(shards, args.work / f"find-x{args.copies}", args.copies)
    task = made_up_task(shards, args.work / "find-task.jsonl")
    questions = {
        "a text": (args.copies, [many, "the number of bytes read"]),
        "a text, ignoring case": (args.copies, [many, "The Number of Bytes Read", "--ignore-case"]),
        f"{EXAMPLES:,} examples": (1, [shards, "--task", task]),
    }
    for label, (copies, words) in questions.items():
        lmprep("find", *words)  # compiles, and checks the shards
        costs = [lmprep("find", *words, "--json") for _ in range(args.runs)]
        cost = sorted(costs, key=lambda each: each.cpu_seconds)[len(costs) // 2]
        print(f"{label}: {json.loads(cost.stdout)['count']:,} matches in {cost.seconds:.2f} s")
        wanted = None if "--task" in words else 200
        report(
            "  whole process", copies * size / cost.cpu_seconds, "MB a CPU-second", at_least=wanted
        )
        report("  peak memory", cost.peak_bytes / 1e6, "MB", at_most=1000)

    curriculum = prepare(large_recipe(args.work / "plan-15T"))
    source, passage = curriculum.plan.sources[-1], Stretches([10**9, 10**9 + 20])
    question = curriculum, source, passage, curriculum.plan.steps, Stretches([])
    seconds = timeit.timeit(lambda: print(" ", trained_steps(*question)), number=1)
    report("the steps of a match, 15T tokens", seconds, "s", at_most=1)


if __name__ == "__main__":
    main()
