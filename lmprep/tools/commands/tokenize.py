"""`lmprep tokenize`."""

from pathlib import Path
from typing import Any

import click

import lmprep
from lmprep.tools.commands.flags import PATH, choice_option, json_option, replace_option
from lmprep.tools.commands.printing import print_json, print_next, print_table


@click.command("tokenize")
@click.argument("corpus", type=PATH)
@click.option("-o", "--out", type=PATH, required=True, help="The tokenizer folder to write.")
@click.option("--vocab-size", metavar="N", help="Pieces in all.  [default: sized to the sample]")
@choice_option("--model-type", ["bpe", "unigram", "byte-bpe"])
@click.option(
    "--sample-bytes",
    metavar="SIZE",
    help="Text to learn from, such as 50MB.  [default: what fits in 4 GB of memory]",
)
@click.option(
    "--special", metavar="TOKEN", multiple=True, help="Reserve an id for a token; repeatable."
)
@replace_option
@json_option
def tokenize_command(corpus: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Train a lossless tokenizer on a corpus.

    \b
    Example:
      lmprep tokenize corpus -o tokenizer --vocab-size 32000
    """
    result = lmprep.train_tokenizer(corpus, out, **options)
    if as_json:
        print_json(result)
    else:
        print_table(
            ["source", "sample bytes", "bytes per token"],
            [
                [name, source["sample_bytes"], f"{source['bytes_per_token']:.2f}"]
                for name, source in result["sources"].items()
            ],
            title=f"{out}: {result['vocab_size']:,} {result['model_type']} pieces",
        )
    print_next("shard", corpus, "--tokenizer", out, "-o", out.parent / "shards")
