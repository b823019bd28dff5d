"""`bestfit` packing: its padding, its batches against `windows`, and opening 100M documents."""

import os
import sys
from pathlib import Path

import numpy as np

from benchmarks.batches import TOKENS, seconds_to_drain, stream_of
from benchmarks.harness import (
    argument_parser,
    in_turns,
    lmprep,
    measure,
    median_ratio,
    prepared_shards,
    report,
)
from lmprep.shards.formats.megatron import index_blocks

SEQ_LEN, BATCH_SIZE = 2048, 32
FILE_DOCUMENTS = 2_000_000
MEAN_TOKENS = 30  # the cost of opening follows the documents; longer ones would only fill the disk

OPEN = "import sys, lmprep; stream = lmprep.open_stream(sys.argv[1])"
FIRST_BATCH = f"{OPEN}; next(iter(stream))"


def compare(shards: Path, runs: int) -> None:
    streams = {
        packing: stream_of(shards, BATCH_SIZE, SEQ_LEN, 2 * TOKENS, packing)
        for packing in ("bestfit", "windows")
    }
    pins = streams["bestfit"].curriculum.plan.pins
    filled = sum(pin.available_tokens for pin in pins) / sum(pin.windows for pin in pins) / SEQ_LEN
    report(f"padding at {SEQ_LEN}", 100 * (1 - filled), "%", at_most=2)
    seconds = in_turns({n: lambda s=s: seconds_to_drain(s) for n, s in streams.items()}, runs)
    share = median_ratio(seconds["windows"], seconds["bestfit"])
    report(f"batches of {BATCH_SIZE} x {SEQ_LEN}, of the rate of windows", share, at_least=0.5)


def made_up_recipe(folder: Path, documents: int) -> Path:
    """Imported Megatron files, whose tokens are holes in the file system."""
    if not (folder / "shards" / "manifest.json").exists():
        (folder / "raw").mkdir(parents=True, exist_ok=True)
        chance = np.random.default_rng(0)
        for number in range(documents // FILE_DOCUMENTS):
            lengths = 1 + chance.geometric(1 / (MEAN_TOKENS - 1), FILE_DOCUMENTS)
            path = folder / "raw" / f"train-{number:03}.bin"
            path.touch()
            os.truncate(path, 2 * int(lengths.sum()))
            path.with_suffix(".idx").write_bytes(b"".join(index_blocks(lengths, "uint16")))
        lmprep("import", folder / "raw", "-o", folder / "shards", "--name=web", "--vocab-size=256")
    recipe = folder / "recipe.toml"
    recipe.write_text(
        f'data = {{ shards = "shards", seq_len = {SEQ_LEN}, packing = "bestfit" }}\n'
        f"train = {{ epochs = 1, batch_size = {BATCH_SIZE} }}\n"
    )
    return recipe


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--documents", type=int, default=100_000_000, help="0 leaves that part out")
    args = parser.parse_args()
    os.environ["LMPREP_CACHE"] = str(args.work.resolve() / "cache")
    compare(prepared_shards(args, 4096), args.runs)
    if args.documents:
        recipe = made_up_recipe(args.work / f"bestfit-{args.documents}", args.documents)
        report("making the table", measure(sys.executable, "-c", OPEN, recipe).seconds, "s")
        for label, script in ("open", OPEN), ("open and read a batch", FIRST_BATCH):
            cost = measure(sys.executable, "-c", script, recipe)
            report(label, cost.seconds, "s", at_most=10)
            report(f"{label}, peak memory", cost.peak_bytes / 1e6, "MB", at_most=1000)


if __name__ == "__main__":
    main()
