"""`lmprep eval` and `lmprep sample`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import lmprep
from lmprep.curriculum.accounting.scores import headline, scores_table
from lmprep.progress import printable
from lmprep.tools.commands.flags import PATH, choice_option, json_option, shards_option
from lmprep.tools.commands.printing import print_json, print_next, print_table

if TYPE_CHECKING:  # it loads torch
    from lmprep.train.evaluation.held_out_loss import Evaluation

device_option = choice_option("--device", ["auto", "cpu", "cuda"], "`auto` is CUDA if present.")


def print_scores(result: "Evaluation") -> None:
    if overall := result["overall"]:
        click.echo(f"{headline(overall)}\n")
    print_table(*scores_table(result["sources"], f"After step {result['step']:,}"))


@click.command("eval")
@click.argument("run", type=PATH)
@click.option(
    "--windows",
    type=int,
    metavar="N",
    help="The most windows per source.  [default: up to 10M tokens; all of --text]",
)
@click.option("--text", type=PATH, help="Score this UTF-8 file instead of the held-out data.")
@click.option(
    "--carry-state", is_flag=True, help="Let a stateful model remember from window to window."
)
@device_option
@shards_option
@json_option
def eval_command(run: Path, as_json: bool, **options: Any) -> None:
    """Score a run, or one of its checkpoints, on held-out text.

    \b
    Examples:
      lmprep eval run
      lmprep eval run/checkpoints/step-00001000 --text book.txt
    """
    result = lmprep.evaluate(run, **options)
    if os.environ.get("RANK", "0") == "0":
        (print_json if as_json else print_scores)(result)
        print_next("sample", run, "--prompt", "The")


@click.command("sample")
@click.argument("run", type=PATH)
@click.option("--prompt", default="", help="The text to continue.  [default: a new document]")
@click.option("--chat", is_flag=True, help="Take the prompt as a user's message; write the reply.")
@click.option(
    "--max-tokens",
    default=200,
    show_default=True,
    help="Stop after this many, if the document has not ended.",
)
@click.option("--temperature", default=0.8, show_default=True, help="0 takes the likeliest token.")
@click.option("--top-k", type=int, help="Draw only from this many likeliest tokens.")
@click.option(
    "--top-p",
    default=1.0,
    show_default=True,
    help="Draw only from the likeliest tokens that together have this probability.",
)
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same text.")
@device_option
@shards_option
@json_option
def sample_command(run: Path, as_json: bool, **options: Any) -> None:
    """Write text with a run's model, or with one of its checkpoints.

    \b
    Example:
      lmprep sample run --prompt "The kernel" --temperature 0.7 --top-p 0.9
    """
    result = lmprep.sample(run, **options)
    if as_json:
        print_json(result)
    else:
        click.echo(printable(result["text"].replace("\r\n", "\n")))
    print_next("export", run, "--format", "safetensors", "-o", "model")
