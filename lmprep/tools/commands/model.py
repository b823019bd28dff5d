"""`lmprep eval` and `lmprep sample`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import lmprep
from lmprep.curriculum.accounting.scores import headline, scores_table
from lmprep.curriculum.accounting.task_scores import tasks_table
from lmprep.progress import printable
from lmprep.tables import Table, figure
from lmprep.tools.commands.flags import (
    PATH,
    device_option,
    json_option,
    shards_option,
    task_options,
)
from lmprep.tools.commands.printing import is_first_rank, print_json, print_next, print_tables

if TYPE_CHECKING:  # it loads torch
    from lmprep.judge.evaluating import Evaluation


def print_scores(result: "Evaluation") -> None:
    if overall := result["overall"]:
        click.echo(f"{headline(overall)}\n")
    title, tables = f"After step {result['step']:,}", []
    if result["sources"]:
        tables.append(scores_table(result["sources"], title))
    if "tasks" in result:
        tables.append(tasks_table(result["tasks"], "Tasks" if tables else title))
    if "harness" in result:
        metrics = result["harness"].items()
        rows = [
            [name, key, figure(value)] for name, found in metrics for key, value in found.items()
        ]
        tables.append(Table(["task", "metric", "value"], rows, "From lm-evaluation-harness"))
    print_tables(tables)
    for name, score in result.get("tasks", {}).items():
        if short := score.get("too_short"):
            click.echo(printable(f"{name}: {short:,} examples are too short to tell if seen"))


@click.command("eval")
@click.argument("run", type=PATH)
@click.option(
    "--windows",
    type=int,
    metavar="N",
    help="The most windows per source.  [default: up to 10M tokens; all of --text; "
    "beside tasks, the run's eval.windows]",
)
@click.option("--text", type=PATH, help="Score this UTF-8 file instead of the held-out data.")
@click.option(
    "--carry-state", is_flag=True, help="Let a stateful model remember from window to window."
)
@task_options
@click.option("--by-exposure", is_flag=True, help="Score apart the examples that it trained on.")
@click.option(
    "--harness", multiple=True, metavar="NAME,...", help="Tasks of lm-evaluation-harness to score."
)
@click.option("--include-path", type=PATH, metavar="DIR", help="Your own tasks for --harness.")
@click.option(
    "--answers", is_flag=True, help="Add each example's result to the JSON; implies --json."
)
@device_option
@shards_option
@json_option
def eval_command(run: Path, as_json: bool, **options: Any) -> None:
    """Score a run, or one of its checkpoints, on held-out text and on tasks.

    \b
    Examples:
      lmprep eval run
      lmprep eval run/checkpoints/step-00001000 --text book.txt
      lmprep eval run --task arc_easy.jsonl --shots 5
      lmprep eval run --harness hellaswag,piqa
    """
    result = lmprep.evaluate(run, **options)
    if is_first_rank():
        (print_json if as_json or options["answers"] else print_scores)(result)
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
