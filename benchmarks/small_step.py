"""A step of the default `tiny` recipe on nanoGPT's CPU batch, 12 rows of 64 characters.

Its CPU time is compared with that under AdamW. Then, while other processes keep every core busy,
its wall time is compared with that on one thread. Start-up and saving are left out.
"""

import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.harness import (
    argument_parser,
    in_turns,
    measure,
    median_ratio,
    random_shards,
    report,
)
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.stream import Batch
from lmprep.train.session import Session
from lmprep.train.training import train_model

TOKENS = 12 * 64
WARM_UP_STEPS = 3
RECIPE = """
data = {{ shards = "shards", seq_len = 64 }}
train = {{ steps = {steps}, batch_size = 12, device = "cpu" }}
eval = {{ windows = 0 }}
log = {{ every_steps = 1 }}
"""


def step_seconds(run: str) -> float:
    lines = StoredRun(run).metrics()[WARM_UP_STEPS:]
    return statistics.mean(TOKENS / line["tokens_per_second"] for line in lines)


def cpu_seconds(recipe: Path, *overrides: str) -> float:
    starts, begin_step = [], Session.begin_step

    def timed(session: Session) -> Batch:
        starts.append(time.process_time())
        return begin_step(session)

    with (
        tempfile.TemporaryDirectory() as run,
        mock.patch.object(Session, "begin_step", timed),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        train_model(recipe, run, overrides=overrides)
    return (starts[-1] - starts[WARM_UP_STEPS]) / (len(starts) - 1 - WARM_UP_STEPS)


def as_a_command(recipe: Path, **variables: str) -> float:
    env = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    with tempfile.TemporaryDirectory() as run:
        measure(sys.executable, "-m", "lmprep", "train", recipe, "-o", run, env=env | variables)
        return step_seconds(run)


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(os.cpu_count() or 1):
            other = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(other.kill)
        yield


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=20, help="in each turn")
    parser.add_argument("--only", choices=["optimizers", "threads"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        random_shards(Path(scratch), vocab_size=65, tokens=2 * args.steps * TOKENS)
        recipe = Path(scratch, "recipe.toml")
        recipe.write_text(RECIPE.format(steps=args.steps))
        if args.only != "threads":
            optimizers = {
                "default": lambda: cpu_seconds(recipe),
                "AdamW": lambda: cpu_seconds(recipe, "optimizer.name=adamw"),
            }
            seconds = in_turns(optimizers, args.runs)
            report("default step / AdamW's", median_ratio(*seconds.values()), at_most=1.3)
        if args.only != "optimizers":
            threads = {
                "default": lambda: as_a_command(recipe),
                "one thread": lambda: as_a_command(recipe, OMP_NUM_THREADS="1"),
            }
            with busy_cores():
                seconds = in_turns(threads, args.runs)
            report("on busy cores, / one thread's", median_ratio(*seconds.values()), at_most=1.5)


if __name__ == "__main__":
    main()
