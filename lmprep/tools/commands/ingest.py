"""`lmprep ingest`."""

from pathlib import Path
from typing import Any

import click

import lmprep
from lmprep.storage.manifests import MANIFEST_NAME
from lmprep.tools.commands.flags import (
    PATH,
    choice_option,
    engine_option,
    json_option,
    prune_option,
    replace_option,
    workers_option,
)
from lmprep.tools.commands.printing import print_json, print_next_after_ingest, print_table


def _unescape(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    for escape, character in ("\\n", "\n"), ("\\t", "\t"), ("\\f", "\f"), ("\\0", "\0"):
        text = text and text.replace(escape, character)
    return text


@click.command("ingest")
@click.argument("inputs", nargs=-1, required=True, type=click.Path(), metavar="[NAME=]PATH...")
@click.option("-o", "--out", type=PATH, required=True, help="The corpus folder to make or update.")
@click.option(
    "--text-field",
    multiple=True,
    metavar="[SOURCE=]FIELD",
    help="The field with the text; a,b joins two, a.b is nested.  [default: detected]",
)
@click.option(
    "--chat",
    multiple=True,
    metavar="[SOURCE=]FIELD",
    help="The field with a conversation: a list of role/content or from/value turns.",
)
@click.option(
    "--keep-field",
    multiple=True,
    metavar="[SOURCE=]FIELD[:NAME]",
    help="Store this field beside the text, as a column.",
)
@click.option(
    "--where",
    multiple=True,
    metavar="SQL",
    help="Keep only the records that meet this, such as 'score >= 3'. It may read any field.",
)
@click.option(
    "--records",
    multiple=True,
    metavar="[SOURCE=]PATH",
    help="The list of records inside a JSON object, such as data or data.paragraphs.",
)
@click.option(
    "--text-mode",
    type=click.Choice(["file", "line", "separator"]),
    help="What makes a document in a text file.  [default: file]",
)
@click.option(
    "--separator",
    callback=_unescape,
    help="For --text-mode separator; \\n is a line end.  [default: <|endoftext|>, or blank lines]",
)
@click.option(
    "--format",
    type=click.Choice(
        ["parquet", "arrow", "jsonl", "json", "csv", "tsv", "text", "wet", "tar", "zip"]
    ),
    help="Read every input as this.  [default: by its name]",
)
@click.option(
    "--encoding",
    multiple=True,
    metavar="[SOURCE=]NAME",
    help="Of text files without a BOM, such as cp1252 or gbk.  [default: utf-8]",
)
@click.option("--val", multiple=True, metavar="NAME=PATH", help="A source's own held-out files.")
@click.option(
    "--val-fraction", default=0.01, show_default=True, help="The share of documents held out."
)
@click.option("--strip", is_flag=True, help="Remove white space from both ends of each text.")
@click.option("--min-chars", default=0, help="Drop documents with fewer characters.")
@choice_option("--dedup", ["none", "exact", "near"], "Drop later copies, across files and sources.")
@click.option(
    "--exclude",
    multiple=True,
    type=click.Path(),
    help="Drop documents that quote this evaluation set. The corpus keeps the set.",
)
@click.option("--ignore", multiple=True, metavar="GLOB", help="Leave out these files or folders.")
@choice_option("--on-error", ["fail", "skip"], "Stop at a bad record, or count and skip it.")
@click.option("--max-bytes", metavar="SIZE", help="The most text to take from each source: 2GB.")
@replace_option
@prune_option
@workers_option
@engine_option
@json_option
def ingest_command(inputs: tuple[str, ...], out: Path, as_json: bool, **options: Any) -> None:
    """Read Parquet, Arrow, JSON, CSV and text files into a corpus.

    A PATH is a file, a folder, a glob or a URL (s3://, https://, hf://). NAME=PATH is one source;
    a bare folder makes a source of each sub-folder. Run it again to resume or to append.

    \b
    Example:
      lmprep ingest web=crawl/ books='books/*.txt' -o corpus --dedup exact
    """
    is_new = not (out / MANIFEST_NAME).exists()
    result = lmprep.ingest(inputs, out, **options)
    if as_json:
        print_json(result)
    else:
        rows = [
            [name, counts["read"], counts["kept"], counts["repaired"], _dropped(counts["dropped"])]
            for name, counts in result["sources"].items()
        ]
        print_table(["source", "read", "kept", "repaired", "dropped"], rows)
    print_next_after_ingest(out, is_new=is_new)


def _dropped(reasons: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in reasons.items()) or "0"
