"""`lmprep mix`."""

from pathlib import Path
from typing import Any

import click

import lmprep
from lmprep.judge.mixture.results import confirmed_table, weights_table
from lmprep.progress import note
from lmprep.tools.commands.flags import PATH, json_option
from lmprep.tools.commands.printing import print_json, print_next, print_tables


@click.command("mix")
@click.argument("recipe", type=PATH)
@click.option(
    "-o", "--out", type=PATH, required=True, metavar="DIR", help="The search; resumed if it exists."
)
@click.option(
    "--runs",
    type=click.IntRange(min=1),
    metavar="N",
    help="Proxies to train.  [default: 3 x (sources + 1)]",
)
@click.option("--proxy-tokens", metavar="N", help="Of each proxy.  [default: 5% of the recipe's]")
@click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="A recipe key, for the proxies."
)
@click.option(
    "--target",
    multiple=True,
    metavar="NAME",
    help="A source, outside text or task to do well on.  [default: all]",
)
@click.option("--phase", metavar="NAME", help="The phase to search.  [default: the longest]")
@json_option
def mix_command(recipe: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Search for a recipe's weights with small proxy runs, within its caps.

    Several processes can share DIR.

    \b
    Example:
      lmprep mix recipe.toml -o search --proxy-tokens 20M --set model.preset=tiny
    """
    result = lmprep.mix(recipe, out, **options)
    if as_json:
        print_json(result)
    else:
        print_tables([weights_table(result), confirmed_table(result)])
    note(f"The fit is shown in {lmprep.report(out, out / 'report.html')['report']}")
    print_next("train", out / "recipe.toml", "-o", out.parent / "run")
