"""`lmprep init`, `lmprep plan` and `lmprep schema`."""

from pathlib import Path
from typing import Any

import click

from lmprep.curriculum.accounting.ledger import Ledger, ledger_at
from lmprep.curriculum.accounting.ledger_tables import size_text, token_coverage
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.recipe.schema import recipe_schema
from lmprep.curriculum.starter.first_recipe import init_recipe
from lmprep.progress import printable, warn
from lmprep.tools.commands.flags import (
    PATH,
    json_option,
    set_flags,
    set_option,
    shards_flags,
    shards_option,
)
from lmprep.tools.commands.printing import print_json, print_next, print_table
from lmprep.units import format_count


@click.command("init")
@click.argument("shards", type=PATH, nargs=-1, required=True)
@click.option(
    "-o", "--out", type=PATH, default="recipe.toml", show_default=True, help="The file to write."
)
@click.option(
    "--preset",
    metavar="NAME",
    help="Start from a ready recipe: symboliclight, chess-mamba, chess-mamba-anneal, neon230, "
    "low-memory or trident.",
)
@click.option(
    "--pretrained", metavar="NAME", help="Go on training a model of transformers: Hub or folder."
)
@click.option("--max-tokens", metavar="N", help="Size the run for at most N tokens, such as 50M.")
@click.option("--force", is_flag=True, help="Replace a different file of that name.")
@json_option
def init_command(shards: tuple[Path, ...], out: Path, as_json: bool, **options: Any) -> None:
    """Write a commented recipe, sized to the data.

    \b
    Example:
      lmprep init shards -o recipe.toml
    """
    result = init_recipe(shards, out, **options)
    if as_json:
        print_json(result)
    else:
        click.echo(
            f"{out}: {result['family']} {result['model_preset']} "
            f"({format_count(result['parameters'] or 0)} parameters), {result['steps']:,} steps of "
            f"{result['batch_size']:,} x {result['seq_len']:,} tokens"
        )
    print_next("plan", out)


@click.command("plan")
@click.argument("recipe", type=PATH)
@set_option
@shards_option
@json_option
def plan_command(
    recipe: Path, overrides: tuple[str, ...], shards: tuple[Path, ...], as_json: bool
) -> None:
    """Check a recipe, and show what each phase will draw.

    With --json it prints the ledger that the finished run will have.

    \b
    Example:
      lmprep plan recipe.toml --set train.tokens=3B
    """
    curriculum = prepare(recipe, overrides, shards=shards)
    ledger = ledger_at(curriculum, curriculum.plan.steps)
    if as_json:
        print_json(ledger)
    else:
        _print_run(curriculum, ledger)
        _print_phases(curriculum, ledger)
        _print_sources(curriculum, ledger)
    for message in curriculum.warnings:
        warn(message)
    flags = set_flags(overrides) + shards_flags(shards)
    print_next("train", recipe, "-o", recipe.parent / "run", *flags)


def _print_run(curriculum: Curriculum, ledger: Ledger) -> None:
    recipe = curriculum.recipe
    size = f" {recipe.model.preset}: {size_text(ledger)}" if ledger["parameters"] else ""
    click.echo(
        f"{ledger['steps']:,} steps of {recipe.train.batch_size:,} x {recipe.data.seq_len:,} "
        f"({recipe.data.packing}): {ledger['tokens']:,} tokens\n"
        f"{recipe.model.family}{size}\n{recipe.optimizer.name} at {recipe.optimizer.lr:g}, "
        f"{recipe.schedule.name} schedule"
    )
    if curriculum.packing.PADS:
        accounts = ledger["sources"].values()
        padding = format_count(sum(account["padding_tokens"] for account in accounts))
        cropped = format_count(sum(account["cropped_tokens"] for account in accounts))
        short = format_count(sum(account["short_tokens"] for account in accounts))
        losses = f"; an epoch loses {cropped} tokens to cropping and {short} in short documents"
        click.echo(f"{padding} slots are padding{'' if cropped == short == '0' else losses}")
    for name, account in ledger["sources"].items():
        if withheld := account.get("withheld_tokens"):
            click.echo(printable(f"{name}: {withheld:,} tokens are withheld"))
        if masked := account.get("masked_tokens"):
            share = f"{masked:,} of {account['sampled_tokens']:,} tokens"
            click.echo(
                printable(f"{name}: {share} are masked, being outside the assistant's turns")
            )


def _print_phases(curriculum: Curriculum, ledger: Ledger) -> None:
    for segment, phase in zip(curriculum.plan.segments, ledger["phases"], strict=True):
        total = sum(phase["windows"].values())
        rows = [
            (name, f"{segment.requested[name]:.2%}", f"{windows / total:.2%}", windows)
            for name, windows in phase["windows"].items()
        ]
        click.echo()
        title = f"{phase['name']}: steps {phase['first_step']:,} to {phase['last_step']:,}"
        print_table(("source", "requested", "actual", "windows"), rows, title)


def _print_sources(curriculum: Curriculum, ledger: Ledger) -> None:
    recipe = curriculum.recipe
    rows = [
        (
            name,
            source["total_windows"],
            source["sampled_windows"],
            format_count(source["sampled_tokens"]),
            f"{source['epochs']:.3f}",
            f"{recipe.data.cap(name, recipe.train.epochs)[0]:g}",
            f"{token_coverage(source):.1%}",
        )
        for name, source in ledger["sources"].items()
    ]
    click.echo()
    headers = ("source", "windows", "sampled", "tokens", "epochs", "cap", "coverage")
    print_table(headers, rows, "At the end")


@click.command("schema")
def schema_command() -> None:
    """Print the JSON Schema of a recipe, for an editor to check and complete it.

    \b
    Example:
      lmprep schema > recipe.schema.json
    """
    print_json(recipe_schema())
    print_next("init", "SHARDS", "-o", "recipe.toml")
