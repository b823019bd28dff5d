"""Held-out bits per byte of each family's `tiny` preset, against plain token frequencies."""

import json
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import argument_parser, lmprep, prepared_shards, report
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.rows import held_out_rows
from lmprep.models.base import IGNORE

# Vocabulary (0 is bytes) and steps, for about a minute each on 2 cores.
FAMILIES = {
    "symboliclight": (4096, 400),
    "mamba": (4096, 400),
    "neon": (4096, 400),
    "trident": (0, 1000),
}

RECIPE = """
[data]
shards = {shards}
seq_len = 128

[model]
family = "{family}"
preset = "tiny"

[train]
steps = {steps}
batch_size = 16

[eval]
every_steps = 0
"""


def frequency_bits_per_byte(curriculum: Curriculum) -> dict[str, float]:
    """Of the counts (plus one) of all training tokens, on the rows that the model is scored on."""
    counts, piece = np.ones(curriculum.vocab_size), 1 << 24
    for source in curriculum.plan.sources:
        sequence = curriculum.shards_of(source).sequence(source)
        for start in range(0, sequence.tokens, piece):
            ids = sequence.read(start, min(start + piece, sequence.tokens))
            counts += np.bincount(ids, minlength=len(counts))
    bits, token_bytes = -np.log2(counts / counts.sum()), curriculum.tokenizer().token_bytes()
    scores = {}
    for source in curriculum.plan.sources:
        _, targets = held_out_rows(curriculum, source, curriculum.recipe.eval.windows)
        if len(targets := targets[targets != IGNORE]):
            scores[source] = bits[targets].sum() / token_bytes[targets].sum()
    return scores


def train(family: str, shards: Path, steps: int, folder: Path) -> str:
    """Print the results by source, and return a row of the table in docs/models.md."""
    recipe = folder / "recipe.toml"
    shards_path = json.dumps(str(shards.resolve()))
    recipe.write_text(RECIPE.format(shards=shards_path, family=family, steps=steps))
    cost = lmprep("train", recipe, "-o", folder / "run")
    run = StoredRun(folder / "run")
    curriculum, metrics = run.curriculum, run.metrics()
    plain = frequency_bits_per_byte(curriculum)
    ours = {source: metrics[-1]["eval"][source]["bits_per_byte"] for source in plain}
    print(f"{family}:")
    for source in plain:
        print(f"  {source}: {ours[source]:.3f} bits per byte, against {plain[source]:.3f}")
    mean, plain_mean = statistics.mean(ours.values()), statistics.mean(plain.values())
    speed = statistics.median(line["tokens_per_second"] for line in metrics)
    report(f"{family}, bits per byte against frequencies", mean / plain_mean, "times", at_most=0.9)
    report(f"{family}, whole process", cost.seconds, "s", at_most=300)
    work = f"{metrics[-1]['tokens']:,} | {speed:,.0f} | {cost.seconds:.0f}"
    return f"| `{family}` | {mean:.2f} | {plain_mean:.2f} | {work} |"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--family", action="append", choices=FAMILIES, help="default: all")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    rows = []
    for family in args.family or FAMILIES:
        vocab_size, steps = FAMILIES[family]
        with tempfile.TemporaryDirectory(dir=args.work) as folder:
            rows.append(train(family, prepared_shards(args, vocab_size), steps, Path(folder)))
    print("| Family | Bits per byte | Token frequencies | Tokens trained | Tokens/s | Seconds |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
