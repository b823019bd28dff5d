"""`lmprep --help`, `plan` on the real shards, and `plan` on a made-up 15 trillion tokens.

The commands are mostly start-up, which is what their user waits for. So the planning itself is
also timed in this process.
"""

import contextlib
import io
import json
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import Cost, argument_parser, lmprep, measure, prepared_shards, report
from lmprep import plan
from lmprep.curriculum.recipe.tables import value_text
from lmprep.shards.manifest import DEFAULT_SHARD_TOKENS
from tests.shards.helpers import made_up_shards

TOKENS, SOURCES = 15 * 10**12, 200
PLANS_PER_RUN = 5

LAST_BATCH = """
import sys
from lmprep.curriculum.order.addresses import addresses
from lmprep.curriculum.planning.prepare import prepare

curriculum = prepare(sys.argv[1])
plan = curriculum.plan
rows = addresses(curriculum, range(plan.steps, plan.steps + 1))
places = [
    list(curriculum.sequence(plan.sources[source]).locate(start, start + length))
    for source, start, length in zip(rows.source, rows.spans.start, rows.spans.length)
]
print(f"{len(places):,} rows of step {plan.steps:,}, each down to its file and offset")
"""


def large_recipe(folder: Path) -> Path:
    """Sources sized by Zipf's law, in three phases that run into both kinds of cap."""
    scale = TOKENS / sum(1 / rank for rank in range(1, SOURCES + 1))
    sizes = {f"source-{rank:03}": int(scale / rank) + 1 for rank in range(1, SOURCES + 1)}
    made_up_shards(folder / "shards", sizes, DEFAULT_SHARD_TOKENS)
    flatter = {name: round(size**0.5 / 1000, 2) for name, size in sizes.items()}
    caps = {"max_epochs": 2, "max_oversample": 5, "on_exhausted": "rebalance"}
    tables = {
        "data": {"shards": "shards", "seq_len": 4096, **caps},
        "phase": [
            {"until": 0.2},
            {"until": 0.65, "weights": flatter},
            {"weights": dict.fromkeys(sizes, 1)},
        ],
        "train": {"tokens": TOKENS, "batch_size": 4096},
    }
    recipe = folder / "recipe.toml"
    recipe.write_text("".join(f"{key} = {value_text(table)}\n" for key, table in tables.items()))
    return recipe


def timed(label: str, run: Callable[[], Cost], runs: int, most_seconds: float) -> str:
    costs = [run() for _ in range(runs)]
    report(label, statistics.median(cost.seconds for cost in costs), "s", at_most=most_seconds)
    report(f"{label}, peak memory", max(c.peak_bytes for c in costs) / 1e6, "MB", at_most=300)
    return costs[-1].stdout


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    timed("--help", lambda: lmprep("--help"), args.runs, 0.2)
    large = large_recipe(args.work / "plan-15T")
    timed("plan, 15T tokens", lambda: lmprep("plan", large), args.runs, 2)
    ledger = json.loads(lmprep("plan", large, "--json").stdout)
    print(f"  {ledger['tokens']:,} tokens from {len(ledger['sources'])} sources")
    with contextlib.redirect_stderr(io.StringIO()):  # its warnings about caps
        seconds = timeit.repeat(lambda: plan(large), number=1, repeat=PLANS_PER_RUN * args.runs)
    report("plan, 15T tokens, without start-up", statistics.median(seconds), "s")
    last_batch = [sys.executable, "-c", LAST_BATCH, large]
    print(" ", timed("last batch's addresses", lambda: measure(*last_batch), args.runs, 2).strip())

    real = args.work / "plan-real.toml"
    lmprep("init", prepared_shards(args, 4096), "-o", real, "--force")
    timed("plan, real corpus", lambda: lmprep("plan", real), args.runs, 1)


if __name__ == "__main__":
    main()
