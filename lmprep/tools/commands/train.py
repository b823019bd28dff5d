"""`lmprep train`."""

import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import lmprep
from lmprep.curriculum.accounting.ledger_tables import size_text
from lmprep.curriculum.accounting.scores import headline, scores_table
from lmprep.curriculum.accounting.task_scores import tasks_table
from lmprep.tools.commands.flags import (
    PATH,
    json_option,
    set_flags,
    set_option,
    shards_flags,
    shards_option,
)
from lmprep.tools.commands.printing import is_first_rank, print_json, print_next, print_table
from lmprep.train.result import TrainResult
from lmprep.train.stopping import Interrupted


def print_summary(result: TrainResult) -> None:
    done = f"{result['steps']:,} of {result['total_steps']:,} steps, {result['tokens']:,} tokens"
    # A signal leaves no time to evaluate, and an earlier loss does not belong beside these counts.
    scores = result["eval_after"] if result["eval_after_step"] == result["steps"] else {}
    if scores and result["overall"]:
        click.echo(headline(result["overall"]))
    click.echo(f"{size_text(result)}\n")
    if scores:
        print_table(*scores_table(scores, "Held-out text", result["eval_before"]))
        click.echo()
    if result["tasks"]:
        print_table(*tasks_table(result["tasks"], "Tasks"))
        click.echo()
    sources = result["ledger"]["sources"].items()
    print_table(
        ["source", "tokens", "epochs"],
        [[name, seen["sampled_tokens"], f"{seen['epochs']:.4f}"] for name, seen in sources],
        title=f"Dry run passed: {done}; nothing was kept" if result["dry_run"] else done,
    )


def result_of(training: Callable[[], TrainResult]) -> TrainResult:
    """Also after Ctrl-C, which the command reports before it exits."""
    try:
        return training()
    except Interrupted as interrupted:
        return interrupted.result


def exit_if_signalled(result: TrainResult) -> None:
    if result["stopped_by"] in ("SIGINT", "SIGTERM"):
        raise SystemExit(128 + signal.Signals[result["stopped_by"]])


def _flags_to_repeat(options: dict[str, Any]) -> list[object]:
    flags = set_flags(options["overrides"]) + shards_flags(options["shards"])
    if options["dry_run"]:  # it has changed nothing, so these are still to be done
        flags += ["--from", options["from_checkpoint"]] if options["from_checkpoint"] else []
        flags += ["--weights-only"] if options["weights_only"] else []
        flags += ["--amend"] if options["amend"] else []
    return flags


@click.command("train")
@click.argument("recipe", type=PATH)
@click.option("-o", "--out", type=PATH, metavar="RUN", help="The run folder; resumed if it exists.")
@set_option
@click.option(
    "--stop-after",
    type=click.IntRange(min=0),
    metavar="STEP",
    help="Save and exit after this step; the plan is unchanged.",
)
@click.option("--amend", is_flag=True, help="Change the plan from the latest checkpoint on.")
@click.option(
    "--from",
    "from_checkpoint",
    type=PATH,
    metavar="CHECKPOINT",
    help="Start from a checkpoint (or a run's latest), with its cursors and ledger.",
)
@click.option("--weights-only", is_flag=True, help="With --from: take the weights alone.")
@click.option("--dry-run", is_flag=True, help="Train, save and resume briefly in a scratch folder.")
@shards_option
@json_option
def train_command(recipe: Path, out: Path | None, as_json: bool, **options: Any) -> None:
    """Train a model from a recipe, or resume it.

    SIGTERM and Ctrl-C save a checkpoint and exit.

    \b
    Examples:
      lmprep train recipe.toml -o run
      torchrun --nproc-per-node 8 -m lmprep train recipe.toml -o run
      lmprep train recipe.toml -o run --amend --set train.tokens=5B
      lmprep train anneal.toml -o anneal --from run/checkpoints/step-00020000
    """
    result = result_of(lambda: lmprep.train_model(recipe, out, **options))
    if is_first_rank():
        (print_json if as_json else print_summary)(result)
        if result["steps"] == result["total_steps"] and not result["dry_run"]:
            print_next("ledger", out)
        else:
            print_next("train", recipe, "-o", out or "run", *_flags_to_repeat(options))
    exit_if_signalled(result)
