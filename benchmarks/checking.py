"""The check of the shards before a run: its speed, and what a resume then reads of them.

The tokens are the real corpus's bytes, copied until they are large enough and imported in place.
"""

import os
import shutil
import statistics
import time
from pathlib import Path

from benchmarks.harness import argument_parser, lmprep, prepared_shards, report
from lmprep import train_model
from lmprep.curriculum.planning.prepare import prepare

RECIPE = """
data = { shards = "shards", seq_len = 64 }
train = { steps = 4, batch_size = 2, device = "cpu" }
model = { width = 16, layers = 1, heads = 1 }
eval = { windows = 0 }
"""


def bytes_read() -> int:
    """By this process, through calls of `read`. Linux only."""
    return int(Path("/proc/self/io").read_text().split()[1])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--copies", type=int, default=4)
    args = parser.parse_args()
    source, folder = prepared_shards(args, 0), args.work / "checking"
    shutil.rmtree(folder, ignore_errors=True)
    (tokens := folder / "tokens").mkdir(parents=True)
    for number, path in enumerate(sorted(source.glob("*/train*.bin")) * args.copies):
        shutil.copyfile(path, tokens / f"train-{number:04}.bin")
    lmprep("import", tokens, "-o", folder / "shards", "--dtype", "uint16", "--vocab-size", 257)
    (recipe := folder / "recipe.toml").write_text(RECIPE)
    size = sum(path.stat().st_size for path in tokens.iterdir())
    os.environ["LMPREP_CACHE"] = str(cache := folder / "cache")

    def check(*, first: bool) -> float:
        if first:
            shutil.rmtree(cache, ignore_errors=True)
        curriculum, started = prepare(recipe), time.perf_counter()
        curriculum.check_tokens()
        return time.perf_counter() - started

    seconds = statistics.median(check(first=True) for _ in range(args.runs))
    report(f"first check of {size / 1e9:.2f} GB", size / 1e9 / seconds, "GB/s", at_least=1)
    report("a later check", 1e3 * check(first=False), "ms")
    train_model(recipe, folder / "run", stop_after=2)
    shutil.rmtree(cache)  # as on another machine: only the run's own receipts are left
    before = bytes_read()
    train_model(recipe, folder / "run")
    share = 100 * (bytes_read() - before) / size
    report("all that a resume reads, against the shards' size", share, "%", at_most=1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
