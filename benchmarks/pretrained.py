"""Published models against transformers itself: four checks, and the time of a step.

It downloads the models. Each trains with the default optimizer and schedule, on short rows so that
a CPU will do. The plain loop has its batches in memory, and uses transformers' own loss, clipping
and fused AdamW. Both timings are CPU time, and leave out start-up, evaluation and saving.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

import lmprep
from benchmarks.harness import argument_parser, in_turns, median_ratio, prepared_corpus, report
from lmprep.curriculum.accounting.run_folder import CheckpointManifest, StoredRun
from lmprep.train.evaluation.texts import held_out_text
from lmprep.train.learner import Outcome
from lmprep.train.session import Session

MODELS = ["HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"]
SOURCE = "manuals"
WINDOWS = 8
WARM_UP_STEPS = 1
SHORT_RUN = {"train.steps": 4, "eval.windows": 0}  # for the resume and the timing

Recipe = dict[str, Any]


def recipe_for(name: str, args: argparse.Namespace) -> Recipe:
    shards = args.work / f"shards-{SOURCE}-{Path(name).name}"
    lmprep.shard(prepared_corpus(args, [SOURCE]), shards, tokenizer=name, allow_lossy=True)
    return {
        "data": {"shards": shards, "seq_len": args.seq_len},
        "model": {"family": "hf", "pretrained": name},
        "train": {"steps": args.steps, "batch_size": args.rows, "device": "cpu"},
        "eval": {"windows": WINDOWS},
    }


def their_model(name: Path | str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def compare(recipe: Recipe, folder: Path) -> None:
    """A finished run in `folder` against the published model, and against its own export."""
    run = StoredRun(folder / "run")
    source = run.curriculum.plan.sources[0]
    rows = held_out_text(run.curriculum, source, WINDOWS)
    assert rows
    inputs, targets = torch.from_numpy(rows.inputs), torch.from_numpy(rows.targets)
    theirs = their_model(recipe["model"]["pretrained"])(inputs, labels=inputs, shift_labels=targets)
    before, after = (scores[source]["loss"] for scores in run.evaluations().values())
    rate = run.curriculum.recipe.optimizer.lr
    print(f"held-out loss {before:.4f}, then {after:.4f} after {run.step} steps at {rate}")
    report("loss before step 1, less transformers'", abs(before - theirs.loss.item()), at_most=1e-4)
    report("fall of the loss", before - after, at_least=1e-3)
    lmprep.export_model(run.folder, folder / "export", format="hf")
    ours = lmprep.load_model(run.folder)[0].logits(inputs[:1])
    gap = (their_model(folder / "export")(inputs[:1]).logits - ours).abs().max().item()
    report("largest difference of the export's logits", gap, at_most=1e-4)


def check(recipe: Recipe, folder: Path) -> None:
    lmprep.train_model(recipe, folder / "run")
    compare(recipe, folder)
    for name, stop_after in ("whole", None), ("resumed", 2), ("resumed", None):
        lmprep.train_model(recipe, folder / name, overrides=SHORT_RUN, stop_after=stop_after)
    whole, resumed = (
        CheckpointManifest.read(StoredRun(folder / name).checkpoint).files
        for name in ("whole", "resumed")
    )
    differing = sum(one != other for one, other in zip(whole, resumed, strict=True))
    report("files of weights and moments that a resume changes", differing, at_most=0)


def per_step(ends: list[float]) -> float:
    return (ends[-1] - ends[WARM_UP_STEPS - 1]) / (len(ends) - WARM_UP_STEPS)


def plain_loop(recipe: Recipe) -> float:
    model, ends = their_model(recipe["model"]["pretrained"]).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for batch in list(lmprep.open_stream(recipe, overrides=SHORT_RUN)):
        ids, targets = batch.input_ids, batch.target_ids.contiguous()
        model(ids, labels=ids, shift_labels=targets, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.process_time())
    return per_step(ends)


def trainer(recipe: Recipe, work: Path) -> float:
    ends, advance = [], Session.advance

    def timed(session: Session, outcome: Outcome) -> None:
        advance(session, outcome)
        ends.append(time.process_time())

    with (
        tempfile.TemporaryDirectory(dir=work) as out,
        mock.patch.object(Session, "advance", timed),
    ):
        lmprep.train_model(recipe, out, overrides=SHORT_RUN)
    return per_step(ends)


def time_steps(recipe: Recipe, args: argparse.Namespace) -> None:
    contenders = {
        "plain loop": lambda: plain_loop(recipe),
        "trainer": lambda: trainer(recipe, args.work),
    }
    seconds = in_turns(contenders, args.runs)
    ratio = median_ratio(seconds["trainer"], seconds["plain loop"])
    report("trainer's step / plain loop's", ratio, at_most=1.05)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", action="append", help=f"default: {' and '.join(MODELS)}")
    parser.add_argument("--only", choices=["checks", "step"])
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=128)
    args = parser.parse_args()
    for name in args.model or MODELS:
        threads = torch.get_num_threads()
        print(f"{name}, batches of {args.rows} x {args.seq_len}, {threads} threads")
        with contextlib.redirect_stderr(io.StringIO()):
            recipe = recipe_for(name, args)
            if args.only != "step":
                with tempfile.TemporaryDirectory(dir=args.work) as folder:
                    check(recipe, Path(folder))
            if args.only != "checks":
                time_steps(recipe, args)


if __name__ == "__main__":
    main()
