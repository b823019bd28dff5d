"""The flags that several commands take."""

from pathlib import Path
from typing import Any

import click

from lmprep.tokenize.split_rules import SPLIT_RULES

PATH = click.Path(path_type=Path)


def choice_option(flag: str, choices: list[str], help: str | None = None) -> Any:
    """The first choice is the default."""
    return click.option(
        flag, type=click.Choice(choices), default=choices[0], show_default=True, help=help
    )


split_rule_option = click.option(
    "--split-rule",
    type=click.Choice(list(SPLIT_RULES)),
    help="For a tiktoken rank file or vocab.json.  [default: known for published files]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
workers_option = click.option(
    "--workers", type=click.IntRange(min=1), help="Tasks at once.  [default: the usable cores]"
)
engine_option = choice_option(
    "--engine", ["local", "ray"], "Run here, or on a Ray cluster with a shared file system."
)
replace_option = click.option(
    "--replace", is_flag=True, help="Overwrite what was stored from other inputs or settings."
)
prune_option = click.option(
    "--prune", is_flag=True, help="Drop what was stored and is no longer among the inputs."
)
chat_template_option = click.option(
    "--chat-template",
    type=PATH,
    metavar="FILE",
    help="The Jinja template for conversations.  [default: the tokenizer's]",
)
allow_lossy_option = click.option(
    "--allow-lossy", is_flag=True, help="Accept a tokenizer that loses over 0.1% of the characters."
)
set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a recipe key."
)
shards_option = click.option(
    "--shards",
    type=PATH,
    multiple=True,
    help="Where the shards are now; repeat it for each folder.",
)
table_format_option = choice_option("--format", ["table", "markdown", "latex"])
device_option = choice_option("--device", ["auto", "cpu", "cuda"], "`auto` is CUDA if present.")


def task_options(command: Any) -> Any:
    for option in (
        click.option(
            "--limit", type=click.IntRange(min=1), metavar="N", help="Only a task's first examples."
        ),
        click.option(
            "--shots",
            type=click.IntRange(min=0),
            metavar="N",
            help="Solved examples before each question.",
        ),
        click.option(
            "--task",
            multiple=True,
            metavar="[NAME=]FILE",
            help="A file of questions; repeat it for each.  [default: the run's eval.tasks]",
        ),
    ):
        command = option(command)
    return command


def set_flags(overrides: tuple[str, ...]) -> list[object]:
    """`--set` again, for the next command."""
    return [word for override in overrides for word in ("--set", override)]


def shards_flags(shards: tuple[Path, ...]) -> list[object]:
    """`--shards` again, for the next command."""
    return [word for folder in shards for word in ("--shards", folder)]
