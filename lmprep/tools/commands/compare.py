"""`lmprep compare`."""

from pathlib import Path
from typing import Any

import click

import lmprep
from lmprep.judge.comparison.results import comparison_tables
from lmprep.tools.commands.flags import (
    PATH,
    device_option,
    json_option,
    shards_option,
    table_format_option,
    task_options,
)
from lmprep.tools.commands.printing import is_first_rank, print_json, print_next, print_tables


@click.command("compare")
@click.argument("runs", type=PATH, nargs=-1, required=True, metavar="RUN RUN...")
@table_format_option
@task_options
@click.option(
    "--windows",
    type=click.IntRange(min=1),
    metavar="N",
    help="The most windows per source.  [default: up to 10M tokens]",
)
@device_option
@shards_option
@json_option
def compare_command(runs: tuple[Path, ...], format: str, as_json: bool, **options: Any) -> None:
    """Score runs on the first one's held-out text and tasks, with 95% intervals.

    \b
    Example:
      lmprep compare base more-code --task arc_easy.jsonl --format markdown
    """
    result = lmprep.compare(runs, **options)
    if not is_first_rank():
        return
    if as_json:
        print_json(result)
    else:
        print_tables(comparison_tables(result), format)
    print_next("report", *runs, "-o", "report.html")
