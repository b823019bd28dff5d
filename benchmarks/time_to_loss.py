"""How much sooner the default `gpt` recipe reaches the held-out loss of a tuned GPT-2 baseline.

The baseline trains for 700 steps. Its rate is doubled or halved, on the first seed, until both
neighbours do worse. For each seed, lmprep's trainer then gets budgets a tenth apart, until one ends
at or below the baseline's loss and the next smaller one does not. Both have the same sizes, fp32,
batches in the same order, and held-out windows.

A time is a run's steps times the cost of a step, which is measured last, in turns. So only that
part needs an idle machine. Each run's loss is kept in WORK/time-to-loss/, so the benchmark can be
stopped and continued, or shared out with --width. Delete a file there to train it again.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import gpt2
from benchmarks.harness import argument_parser, in_turns, median_ratio, prepared_shards, report
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.rows import held_out_rows
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.stream import open_stream
from lmprep.storage.files import hash_json, write_atomic
from lmprep.train.training import train_model

WIDTHS, LAYERS, HEAD_SIZE = (128, 192, 256), 4, 32
BATCH_SIZE, SEQ_LEN, WINDOWS = 16, 128, 256
FIRST_RATE = 3e-3
FIRST_BUDGET, BUDGET_GROWTH = 0.18, 1.1  # the first is a fraction of the baseline's steps
WARM_UP_STEPS, TIMED_STEPS = 3, 12

RECIPE = """
seed = {seed}
data = {{ shards = {shards}, seq_len = {seq_len} }}
model = {{ width = {width}, layers = {layers}, heads = {heads} }}
train = {{ steps = {steps}, batch_size = {batch_size}, device = "cpu" }}
eval = {{ windows = {windows} }}
"""


def mixed_loss(curriculum: Curriculum, losses: dict[str, float]) -> float:
    """Each source's held-out loss, weighted by its share of the training data."""
    return statistics.fmean(losses.values(), [curriculum.plan.units(name) for name in losses])


class Baseline:
    def __init__(self, recipe: Path, width: int, lr: float, schedule: str) -> None:
        self.recipe, self.curriculum = recipe, prepare(recipe)
        torch.manual_seed(self.curriculum.recipe.seed)
        sizes = {"width": width, "layers": LAYERS, "heads": width // HEAD_SIZE}
        self.model = gpt2.Gpt2(self.curriculum.vocab_size, SEQ_LEN, **sizes)
        self.optimizer = gpt2.adamw(self.model, lr)
        shape, steps = gpt2.SCHEDULES[schedule], self.curriculum.plan.steps
        self.rates = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: shape(n, steps))

    def train(self) -> list[float]:
        """The seconds of each step."""
        seconds = []
        for batch in list(open_stream(self.recipe)):
            started = time.perf_counter()
            self.model(batch.input_ids, batch.target_ids).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.rates.step()
            seconds.append(time.perf_counter() - started)
        return seconds

    def final_loss(self) -> float:
        self.train()
        losses = {}
        for source in self.curriculum.plan.sources:
            inputs, targets = map(torch.from_numpy, held_out_rows(self.curriculum, source, WINDOWS))
            if len(inputs):
                with torch.no_grad():
                    losses[source] = self.model(inputs, targets).item()
        return mixed_loss(self.curriculum, losses)


def train_lmprep(recipe: Path, *overrides: str) -> StoredRun:
    with contextlib.redirect_stderr(io.StringIO()):
        train_model(recipe, recipe.parent / "run", overrides=overrides)
    return StoredRun(recipe.parent / "run")


def lmprep_loss(recipe: Path) -> float:
    run = train_lmprep(recipe)
    losses = {name: scores["loss"] for name, scores in run.evaluations()[run.step].items()}
    return mixed_loss(run.curriculum, losses)


@dataclass(frozen=True)
class Contest:
    shards: Path
    results: Path
    width: int
    baseline_steps: int
    schedule: str  # the baseline's

    @contextlib.contextmanager
    def recipe(self, seed: int, steps: int) -> Iterator[Path]:
        sizes = {"width": self.width, "layers": LAYERS, "heads": self.width // HEAD_SIZE}
        fixed = {"seq_len": SEQ_LEN, "batch_size": BATCH_SIZE, "windows": WINDOWS}
        shards = json.dumps(str(self.shards.resolve()))
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "recipe.toml")
            path.write_text(RECIPE.format(seed=seed, steps=steps, shards=shards, **fixed, **sizes))
            yield path

    def _kept(self, name: str, seed: int, steps: int, run: Callable[[Path], float]) -> float:
        """Run, unless this has been run before with the same data and, for lmprep, defaults."""
        label = f"width{self.width}-{name}-seed{seed}-steps{steps}"
        with self.recipe(seed, steps) as recipe:
            curriculum = prepare(recipe)
            made_from: list[object] = [pin.identity for pin in curriculum.plan.pins]
            if run is lmprep_loss:
                made_from += [curriculum.recipe.model_dump(include={"optimizer", "schedule"})]
            path = self.results / f"{label}-{hash_json(made_from)[:8]}.txt"
            if not path.exists():
                write_atomic(path, str(run(recipe)))
        loss = float(path.read_text())
        print(f"  {label}: loss {loss:.4f}", flush=True)
        return loss

    def baseline_loss(self, seed: int, lr: float) -> float:
        return self._kept(
            f"gpt2-{self.schedule}-lr{lr:g}",
            seed,
            self.baseline_steps,
            lambda recipe: Baseline(recipe, self.width, lr, self.schedule).final_loss(),
        )

    def best_rate(self) -> float:
        rate, loss = FIRST_RATE, self.baseline_loss(0, FIRST_RATE)
        for factor in (2, 0.5) if self.width == WIDTHS[0] else (0.5, 2):  # the likelier way first
            while (tried := self.baseline_loss(0, rate * factor)) < loss:
                rate, loss = rate * factor, tried
            if rate != FIRST_RATE:
                break
        return rate

    def fewest_steps(self, seed: int, loss: float) -> int:
        """The schedule spans the budget, so each budget is a run of its own."""

        def budget(rung: int) -> int:
            return round(FIRST_BUDGET * self.baseline_steps * BUDGET_GROWTH**rung)

        def reaches(rung: int) -> bool:
            if budget(rung) > self.baseline_steps:
                raise SystemExit(f"MISSED, as lmprep never reached a loss of {loss:.4f}")
            return (
                budget(rung) > 0 and self._kept("lmprep", seed, budget(rung), lmprep_loss) <= loss
            )

        rung = 0
        while not reaches(rung):
            rung += 1
        while rung <= 0 and reaches(rung - 1):
            rung -= 1
        return budget(rung)

    def baseline_step(self) -> float:
        with self.recipe(0, WARM_UP_STEPS + TIMED_STEPS) as recipe:
            seconds = Baseline(recipe, self.width, FIRST_RATE, self.schedule).train()
        return statistics.fmean(seconds[WARM_UP_STEPS:])

    def lmprep_step(self) -> float:
        with self.recipe(0, WARM_UP_STEPS + TIMED_STEPS) as recipe:
            lines = train_lmprep(recipe, "eval.windows=0", "log.every_steps=1").metrics()
        speeds = [line["tokens_per_second"] for line in lines[WARM_UP_STEPS:]]
        return statistics.fmean(BATCH_SIZE * SEQ_LEN / speed for speed in speeds)


def compare(contest: Contest, seeds: int, turns: int) -> None:
    rate = contest.best_rate()
    print(f"width {contest.width}: the baseline's best rate is {rate:g}")
    steps = [contest.fewest_steps(n, contest.baseline_loss(n, rate)) for n in range(seeds)]
    fewer = contest.baseline_steps / statistics.fmean(steps)
    report(f"width {contest.width}, {steps} steps: fewer", fewer, "times")
    if turns:
        contenders = {"lmprep's step": contest.lmprep_step, "baseline's": contest.baseline_step}
        cost = median_ratio(*in_turns(contenders, turns).values())
        report(f"width {contest.width}, cost of a step", cost, "times")
        report(f"width {contest.width}, sooner", fewer / cost, "times", at_least=5)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--width", type=int, choices=WIDTHS, help="only this one")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--schedule", choices=gpt2.SCHEDULES, default="wsd", help="the baseline's")
    parser.add_argument("--baseline-steps", type=int, default=700, help="fewer, for a quick look")
    parser.set_defaults(runs=5)
    args = parser.parse_args()
    shards = prepared_shards(args, 4096, ["manuals", "dictionary"])
    for width in [args.width] if args.width else WIDTHS:
        results = args.work / "time-to-loss"
        contest = Contest(shards, results, width, args.baseline_steps, args.schedule)
        compare(contest, args.seeds, args.runs)


if __name__ == "__main__":
    main()
