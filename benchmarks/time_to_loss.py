"""How much sooner the default `gpt` recipe reaches the held-out loss of a GPT-2 baseline.

The baseline trains for 700 steps at the best of three rates, chosen on the first seed. For each
seed, lmprep's trainer then gets rising budgets until a run ends at or below the baseline's loss.
Both have the same sizes, fp32, threads, batches in the same order, and held-out windows. Only the
time inside training steps counts, and of lmprep's runs only the one that got there.

Each finished run is kept in WORK/time-to-loss/, so the benchmark can be stopped and continued.
Delete a file there to measure it again.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks import gpt2
from benchmarks.harness import argument_parser, median_ratio, prepared_shards, report
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.rows import held_out_rows
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.stream import open_stream
from lmprep.storage.files import hash_json, write_atomic
from lmprep.train.training import train_model

SIZES = {
    "small": {"width": 128, "layers": 4, "heads": 4},
    "larger": {"width": 192, "layers": 4, "heads": 6},
}
TARGETS = {"small": 4, "larger": 1}
RATES = (1e-3, 3e-3, 6e-3)
# No smaller budget is tried, so these can only understate the ratio.
FIRST_BUDGETS = {"small": 0.17, "larger": 0.27}  # fractions of the baseline's steps
BUDGET_GROWTH = 1.1
BATCH_SIZE, SEQ_LEN, WINDOWS = 16, 128, 256

RECIPE = """
seed = {seed}
data = {{ shards = {shards}, seq_len = {seq_len} }}
model = {{ width = {width}, layers = {layers}, heads = {heads} }}
train = {{ steps = {steps}, batch_size = {batch_size}, device = "cpu" }}
eval = {{ windows = {windows} }}
"""


@dataclass(frozen=True)
class Result:
    steps: int
    seconds: float
    loss: float


def mixed_loss(curriculum: Curriculum, losses: dict[str, float]) -> float:
    """Each source's held-out loss, weighted by its share of the training data."""
    return statistics.fmean(losses.values(), [curriculum.plan.units(name) for name in losses])


def run_baseline(recipe: Path, size: str, lr: float) -> Result:
    curriculum = prepare(recipe)
    steps = curriculum.plan.steps
    torch.manual_seed(curriculum.recipe.seed)
    model = gpt2.Gpt2(curriculum.vocab_size, SEQ_LEN, **SIZES[size])
    optimizer = gpt2.adamw(model, lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: gpt2.cosine(step, steps))
    batches = list(open_stream(recipe))
    started = time.perf_counter()
    for batch in batches:
        model(batch.input_ids, batch.target_ids).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    seconds, losses = time.perf_counter() - started, {}
    with torch.no_grad():
        for source in curriculum.plan.sources:
            inputs, targets = map(torch.from_numpy, held_out_rows(curriculum, source, WINDOWS))
            if len(inputs):
                losses[source] = model(inputs, targets).item()
    return Result(steps, seconds, mixed_loss(curriculum, losses))


def run_lmprep(recipe: Path) -> Result:
    train_model(recipe, recipe.parent / "run")
    run = StoredRun(recipe.parent / "run")
    lines = [{"tokens": 0}, *run.metrics()]
    seconds = sum((b["tokens"] - a["tokens"]) / b["tokens_per_second"] for a, b in pairwise(lines))
    losses = {name: scores["loss"] for name, scores in run.evaluations()[run.step].items()}
    return Result(run.step, seconds, mixed_loss(run.curriculum, losses))


@dataclass(frozen=True)
class Contest:
    shards: Path
    results: Path
    size: str
    baseline_steps: int

    def _kept(self, name: str, seed: int, steps: int, run: Callable[[Path], Result]) -> Result:
        """Run, unless this has been run before with the same data and, for lmprep, defaults."""
        with tempfile.TemporaryDirectory() as scratch:
            recipe = Path(scratch, "recipe.toml")
            fixed = {"seq_len": SEQ_LEN, "batch_size": BATCH_SIZE, "windows": WINDOWS}
            shards = json.dumps(str(self.shards.resolve()))
            recipe.write_text(
                RECIPE.format(seed=seed, steps=steps, shards=shards, **fixed, **SIZES[self.size])
            )
            curriculum = prepare(recipe)
            made_from = [SIZES[self.size], [pin.identity for pin in curriculum.plan.pins]]
            if run is run_lmprep:
                made_from += [curriculum.recipe.model_dump(include={"optimizer", "schedule"})]
            label = f"{self.size}-{name}-seed{seed}-steps{steps}"
            path = self.results / f"{label}-{hash_json(made_from)[:8]}.json"
            if not path.exists():
                write_atomic(path, json.dumps(asdict(run(recipe))))
        result = Result(**json.loads(path.read_text()))
        print(f"  {label}: loss {result.loss:.4f} in {result.seconds:.1f} s", flush=True)
        return result

    def baseline(self, seed: int, lr: float) -> Result:
        return self._kept(
            f"gpt2-lr{lr:g}",
            seed,
            self.baseline_steps,
            lambda recipe: run_baseline(recipe, self.size, lr),
        )

    def first_to_reach(self, seed: int, loss: float) -> Result:
        """The schedule spans the budget, so each budget is a run of its own."""
        steps = max(round(FIRST_BUDGETS[self.size] * self.baseline_steps), 1)
        while steps <= self.baseline_steps:
            if (result := self._kept("lmprep", seed, steps, run_lmprep)).loss <= loss:
                return result
            steps = max(round(steps * BUDGET_GROWTH), steps + 1)
        raise SystemExit(f"{self.size}: MISSED, as lmprep never reached a loss of {loss:.4f}")


def compare(contest: Contest, seeds: int) -> None:
    best = min(RATES, key=lambda lr: contest.baseline(0, lr).loss)
    print(f"{contest.size}: the baseline's best rate is {best:g}")
    theirs, ours = [], []
    for seed in range(seeds):
        theirs.append(contest.baseline(seed, best))
        ours.append(contest.first_to_reach(seed, theirs[-1].loss))
    steps = median_ratio([r.steps for r in theirs], [r.steps for r in ours])
    sooner = median_ratio([r.seconds for r in theirs], [r.seconds for r in ours])
    report(f"{contest.size}, fewer steps", steps, "times")
    report(f"{contest.size}, sooner", sooner, "times", at_least=TARGETS[contest.size])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--size", choices=SIZES, help="only this size; --runs counts seeds")
    parser.add_argument("--only-rate", type=float, choices=RATES, help="just this baseline run")
    parser.add_argument("--baseline-steps", type=int, default=700, help="fewer, for a quick look")
    args = parser.parse_args()
    shards = prepared_shards(args, 4096, ["manuals", "dictionary"])
    for size in [args.size] if args.size else SIZES:
        contest = Contest(shards, args.work / "time-to-loss", size, args.baseline_steps)
        if args.only_rate:
            contest.baseline(0, args.only_rate)
        else:
            compare(contest, args.runs)


if __name__ == "__main__":
    main()
