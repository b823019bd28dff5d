"""`lmprep report`."""

from pathlib import Path
from typing import Any

import click

import lmprep
from lmprep.progress import printable
from lmprep.tools.commands.flags import PATH, json_option, shards_option
from lmprep.tools.commands.printing import print_json, print_next_after


@click.command("report")
@click.argument("path", type=PATH, nargs=-1, required=True, metavar="RUN...|RECIPE|CORPUS|SHARDS")
@click.option(
    "-o", "--out", type=PATH, default="report.html", show_default=True, help="The page to write."
)
@shards_option
@click.option(
    "--examples",
    type=PATH,
    metavar="CORPUS",
    help="Show some dropped text, taken from the corpus that this one was curated from.",
)
@json_option
def report_command(path: tuple[Path, ...], out: Path, as_json: bool, **options: Any) -> None:
    """Write a self-contained HTML page of losses, mixture and counts.

    Several runs are laid over each other.

    \b
    Examples:
      lmprep report run -o report.html
      lmprep report small medium large -o sizes.html
    """
    result = lmprep.report(path, out, **options)
    if as_json:
        print_json(result)
    else:
        click.echo(printable(f"Open {out} in a browser."))
    print_next_after(result["kind"], path[0])
