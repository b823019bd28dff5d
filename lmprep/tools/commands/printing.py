"""How commands print a result, and the likely next command."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lmprep.errors import LmprepError
from lmprep.progress import note, printable
from lmprep.shards.manifest import DEFAULT_SHARD_TOKENS, ShardsManifest
from lmprep.storage.manifests import MANIFEST_NAME
from lmprep.storage.remote import redact
from lmprep.tables import Table, cell_text, latex, markdown

_LOG_WIDTH = 1000


def is_first_rank() -> bool:
    """Under `torchrun` every rank gets the result, and one prints it."""
    return os.environ.get("RANK", "0") == "0"


def print_json(result: Any) -> None:
    click.echo(json.dumps(result, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Names in the first column, figures in the rest. Cells are text, never markup."""

    def cell(value: object) -> Text:
        return Text(cell_text(value))

    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, header in enumerate(headers):
        table.add_column(cell(header), justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    console = Console(width=None if sys.stdout.isatty() else _LOG_WIDTH)
    if title:
        console.print(Text(printable(title), style="bold"))
    console.print(table)


def print_tables(tables: Iterable[Table], format: str = "table") -> None:
    for number, table in enumerate(tables):
        if number:
            click.echo()
        if format == "table":
            print_table(*table)
        else:
            click.echo(markdown(table) if format == "markdown" else latex(table), nl=False)


def print_next(*words: object) -> None:
    """Name the likely next command, ready to paste."""
    note(f"Next: lmprep {shlex.join(redact(str(word)) for word in words)}")


def print_next_after_ingest(corpus: Path, *, is_new: bool) -> None:
    """More text keeps the tokenizer: a new one would not fit the shards and runs made so far."""
    tokenizer, shards = corpus.parent / "tokenizer", corpus.parent / "shards"
    if is_new:
        print_next("tokenize", corpus, "-o", tokenizer)
    elif (flags := _shard_flags(shards)) is not None:
        print_next("shard", corpus, *flags, "-o", shards)
    else:
        named = tokenizer if (tokenizer / MANIFEST_NAME).exists() else "TOKENIZER"
        print_next("shard", corpus, "--tokenizer", named, "-o", shards)


def _shard_flags(shards: Path) -> list[object] | None:
    """The flags that append to this folder, if `shard` made it."""
    try:
        manifest = ShardsManifest.read_to_update(shards, "shard")
    except LmprepError:
        return None
    settings, is_pt = manifest.settings, manifest.format == "pt"
    flags = ["--format", "pt", "--seq-len", settings["seq_len"]] if is_pt else []
    if settings["shard_tokens"] != DEFAULT_SHARD_TOKENS:
        flags += ["--shard-tokens", settings["shard_tokens"]]
    return [*flags, "--bos"] if settings["bos"] else flags


def print_next_after(kind: str, path: Path) -> None:
    """Name the command that usually comes next for a recipe, or for a folder of this kind."""
    match kind:
        case "corpus":
            print_next_after_ingest(path, is_new=not (path.parent / "shards").exists())
        case "tokenizer":
            print_next("shard", "CORPUS", "--tokenizer", path, "-o", path.parent / "shards")
        case "shards":
            print_next("init", path, "-o", path.parent / "recipe.toml")
        case "recipe":
            print_next("train", path, "-o", path.parent / "run")
        case "run" | "checkpoint":
            print_next("sample", path, "--prompt", "The")
