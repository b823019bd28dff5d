"""How commands print a result, and the likely next command."""

import json
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lmprep.progress import note, printable
from lmprep.tools.tables import cell_text

_LOG_WIDTH = 1000


def print_json(result: Any) -> None:
    click.echo(json.dumps(result, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Names in the first column, figures in the rest. Cells are text, never markup."""

    def cell(value: object) -> Text:
        return Text(cell_text(value))

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, header in enumerate(headers):
        table.add_column(cell(header), justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    console = Console(width=None if sys.stdout.isatty() else _LOG_WIDTH)
    if title:
        console.print(Text(printable(title), style="bold"))
    console.print(table)


def print_next(*words: object) -> None:
    """Name the likely next command, ready to paste."""
    note(f"Next: lmprep {shlex.join(map(str, words))}")


def print_next_after(kind: str, path: Path) -> None:
    """Name the command that usually comes next for a recipe, or for a folder of this kind."""
    match kind:
        case "corpus":
            print_next("tokenize", path, "-o", path.parent / "tokenizer")
        case "tokenizer":
            print_next("shard", "CORPUS", "--tokenizer", path, "-o", path.parent / "shards")
        case "shards":
            print_next("init", path, "-o", path.parent / "recipe.toml")
        case "recipe":
            print_next("train", path, "-o", path.parent / "run")
        case "run" | "checkpoint":
            print_next("sample", path, "--prompt", "The")
