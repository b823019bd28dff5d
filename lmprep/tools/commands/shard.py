"""`lmprep shard`."""

from pathlib import Path
from typing import Any

import click

import lmprep
from lmprep.progress import printable
from lmprep.shards.manifest import ShardsSummary, SplitSummary
from lmprep.tools.commands.flags import (
    PATH,
    allow_lossy_option,
    chat_template_option,
    choice_option,
    engine_option,
    json_option,
    prune_option,
    replace_option,
    split_rule_option,
    workers_option,
)
from lmprep.tools.commands.printing import print_json, print_next, print_table


def print_sources(result: ShardsSummary) -> None:
    """The table of what a shards folder holds."""

    def cells(split: SplitSummary | None) -> list[object]:
        if split is None:
            return [0, 0]
        return [split["tokens"], "unknown" if split["documents"] is None else split["documents"]]

    print_table(
        ["source", "train tokens", "documents", "val tokens", "documents"],
        (
            [name, *cells(splits.get("train")), *cells(splits.get("val"))]
            for name, splits in result["sources"].items()
        ),
        f"{result['tokens']:,} tokens, vocabulary {result['vocab_size']:,}",
    )
    for name, share in result.get("lost_text", {}).items():
        click.echo(printable(f"{name}: the tokenizer loses {share:.3%} of the characters"))


@click.command("shard")
@click.argument("corpus", type=PATH)
@click.option(
    "--tokenizer",
    metavar="T",
    help="A folder from `tokenize`, a SentencePiece .model, a tokenizer.json, "
    "a tiktoken or Tekken file, a Hugging Face Hub name, or `bytes`.  "
    "[default: that of the shards in --out]",
)
@click.option("-o", "--out", required=True, type=PATH, help="The shards folder.")
@choice_option("--format", ["bin", "pt"], "Megatron .bin/.idx pairs, or 2-D tensors.")
@click.option(
    "--seq-len", type=int, help="For pt: rows hold this many tokens + 1.  [default: 2048]"
)
@click.option(
    "--shard-tokens",
    default="2B",
    show_default=True,
    metavar="N",
    help="The most tokens in a shard, unless one document is longer.",
)
@click.option("--bos", is_flag=True, help="Start each document with the BOS token.")
@click.option("--eod", metavar="TOKEN", help="The token that ends a document.  [default: the EOS]")
@split_rule_option
@chat_template_option
@allow_lossy_option
@replace_option
@prune_option
@workers_option
@engine_option
@json_option
def shard_command(corpus: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Encode a corpus into token shards. A rerun keeps finished work, and appends.

    \b
    Example:
      lmprep shard corpus --tokenizer tokenizer -o shards
    """
    result = lmprep.shard(corpus, out, **options)
    (print_json if as_json else print_sources)(result)
    print_next("init", out, "-o", "recipe.toml")
