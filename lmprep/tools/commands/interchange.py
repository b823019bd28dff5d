"""`lmprep import` and `lmprep export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

import lmprep
from lmprep.tools.commands.flags import (
    PATH,
    json_option,
    replace_option,
    shards_option,
    split_rule_option,
)
from lmprep.tools.commands.printing import print_json, print_next, print_table
from lmprep.tools.commands.shard import print_sources

_TOKEN_FORMATS = ("memmap", "pt", "nanogpt", "llmc", "megatron")
_MODEL_FORMATS = ("safetensors", "hf")


@click.command("import")
@click.argument("path", type=PATH)
@click.option("-o", "--out", required=True, type=PATH, help="The shards folder to make or add to.")
@click.option("--name", metavar="S", help="Make one source of this name.  [default: from PATH]")
@click.option(
    "--split", type=click.Choice(["train", "val"]), help="[default: from each file's name]"
)
@click.option("--dtype", metavar="D", help="The type of the ids, if no file states it: uint16, ...")
@click.option("--vocab-size", type=int, help="Every id must be below this.")
@click.option("--tokenizer", metavar="T", help="As for `shard`; needed to turn ids into text.")
@click.option("--eod", metavar="TOKEN", help="The tokenizer's end-of-document token.")
@split_rule_option
@click.option("--eod-id", type=int, help="For files without an index: documents end after this id.")
@click.option(
    "--bos", is_flag=True, help="Documents begin with the tokenizer's BOS.  [default: as found]"
)
@click.option("--column", metavar="C", help="The Parquet column that holds the lists of ids.")
@click.option(
    "--ignore-masks", is_flag=True, help="Train on every token, whatever masks or labels say."
)
@replace_option
@json_option
def import_command(path: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Train on tokens that another tool wrote.

    PATH is a file or a folder: train.bin + train.meta.json, raw .bin or .npy, nanoGPT, .pt,
    Parquet lists, Megatron, llm.c or datatrove. Flat files are used in place.

    \b
    Example:
      lmprep import train.bin -o shards --dtype uint16 --vocab-size 50257
    """
    result = lmprep.import_tokens(path, out, **options)
    (print_json if as_json else print_sources)(result)
    print_next("init", out, "-o", "recipe.toml")


@click.command("export")
@click.argument("folder", metavar="SHARDS|RUN", type=PATH)
@click.option(
    "--format",
    required=True,
    type=click.Choice([*_TOKEN_FORMATS, *_MODEL_FORMATS]),
    help="The last two are for a run, the others for shards.",
)
@click.option("-o", "--out", required=True, type=PATH, help="The folder to write.")
@click.option(
    "--seq-len",
    type=int,
    help="For pt: rows hold this many tokens + 1.  [default: that of pt shards, or 2048]",
)
@click.option("--push", metavar="REPO", help="Then upload the model to the Hugging Face Hub.")
@shards_option
@replace_option
@json_option
def export_command(
    folder: Path,
    format: Any,
    out: Path,
    seq_len: int | None,
    push: str | None,
    shards: tuple[Path, ...],
    replace: bool,
    as_json: bool,
) -> None:
    """Write tokens, or a trained model, for other tools.

    \b
    Examples:
      lmprep export shards --format nanogpt -o data/mine
      lmprep export run --format hf -o model
    """
    if format in _MODEL_FORMATS:
        if seq_len is not None:
            raise click.UsageError("--seq-len is only for --format pt")
        model = lmprep.export_model(
            folder, out, format=format, push=push, replace=replace, shards=shards
        )
        _print_export(model, out, as_json)
        if model["url"] and not as_json:
            click.echo(f"Uploaded to {model['url']}")
    else:
        if push is not None or shards:
            flag = "--shards" if shards else "--push"
            raise click.UsageError(f"{flag} is only for a run: --format safetensors or hf")
        tokens = lmprep.export_shards(folder, out, format=format, seq_len=seq_len, replace=replace)
        _print_export(tokens, out, as_json)
    print_next("verify", out)


def _print_export(result: Mapping[str, Any], out: Path, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        files = ([name, (out / name).stat().st_size] for name in result["files"])
        print_table(["file", "bytes"], files, f"Wrote {out} ({result['format']})")
