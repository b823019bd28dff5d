"""The trainer's step against a bare loop over the same model, and the share spent on batches.

The bare loop has its batches in memory, and does only the forward and backward passes, clipping
and the same optimizers' update. The trainer also reads the mixture, hashes the digest, judges the
step and writes its log. Both leave out start-up, evaluation and saving.
"""

import contextlib
import io
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path
from unittest import mock

import torch

from benchmarks.harness import argument_parser, in_turns, median_ratio, prepared_shards, report
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.stream import Batch, open_stream
from lmprep.train.checkpoints import new_model
from lmprep.train.devices.world import World
from lmprep.train.optim.optimizers import Optimizers
from lmprep.train.session import Session
from lmprep.train.training import train_model

WARM_UP_STEPS = 5
STREAM_STEPS = 2000

RECIPE = """
data = {{ shards = "{shards}", seq_len = 128, max_epochs = 100, warn_epochs = 0 }}
model = {{ family = "gpt", preset = "tiny" }}
train = {{ steps = {steps}, batch_size = 16, device = "cpu" }}
guard = {{ spike_factor = 3 }}
eval = {{ windows = 0 }}
"""


def per_step(starts: list[float]) -> float:
    """The mean, so that steps which also write the log count in full."""
    return (starts[-1] - starts[WARM_UP_STEPS]) / (len(starts) - 1 - WARM_UP_STEPS)


def bare_loop(recipe: Path, steps: int) -> float:
    curriculum = prepare(recipe)
    model = new_model(curriculum)
    optimizers = Optimizers(model, curriculum.recipe.optimizer, World(torch.device("cpu")), "fp32")
    starts = []
    for batch in list(islice(open_stream(recipe), steps)):
        starts.append(time.perf_counter())
        (model(batch.input_ids, batch.target_ids).loss_sum / batch.target_ids.numel()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizers.step(1.0)
        model.zero_grad()
    return per_step(starts)


def trainer(recipe: Path, steps: int, waits: list[float]) -> float:
    starts, waited, begin_step = [], [], Session.begin_step

    def timed(session: Session) -> Batch:
        starts.append(time.perf_counter())
        batch = begin_step(session)
        waited.append(time.perf_counter() - starts[-1])
        return batch

    with (
        tempfile.TemporaryDirectory(dir=recipe.parent) as out,
        mock.patch.object(Session, "begin_step", timed),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        train_model(recipe, out, stop_after=steps)
    waits.append(statistics.mean(waited[WARM_UP_STEPS:]))
    return per_step(starts)


def stream_alone(recipe: Path) -> float:
    """All the work of a batch, including what a thread does ahead of the loop."""
    stream = open_stream(recipe)
    started = time.process_time()
    steps = sum(1 for _ in stream)
    return (time.process_time() - started) / steps


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=26, help="in each turn")
    parser.set_defaults(runs=11)
    args = parser.parse_args()
    shards, recipe = prepared_shards(args, 4096).resolve(), args.work / "step.toml"
    recipe.write_text(RECIPE.format(shards=shards, steps=STREAM_STEPS))
    print(f"gpt tiny, Muon, 16 x 128 tokens, {torch.get_num_threads()} threads; seconds per step")
    waits: list[float] = []
    contenders = {
        "bare loop": lambda: bare_loop(recipe, args.steps),
        "trainer": lambda: trainer(recipe, args.steps, waits),
    }
    seconds = in_turns(contenders, args.runs)
    ratio = median_ratio(seconds["trainer"], seconds["bare loop"])
    step = statistics.median(seconds["trainer"])
    report("trainer's step / bare loop's", ratio, at_most=1.03)
    report("waiting for batches", 100 * statistics.median(waits) / step, "% of a step", at_most=1)
    report("CPU time of batches", 100 * stream_alone(recipe) / step, "% of a step", at_most=1)


if __name__ == "__main__":
    main()
