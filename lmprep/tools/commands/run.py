"""`lmprep run` and `lmprep demo`."""

from pathlib import Path
from typing import Any

import click

import lmprep
from lmprep.curriculum.accounting.ledger_tables import sources_table
from lmprep.progress import printable
from lmprep.tools.commands.curate import curate_command, one_thread_a_worker
from lmprep.tools.commands.flags import (
    PATH,
    allow_lossy_option,
    chat_template_option,
    json_option,
    set_option,
    split_rule_option,
)
from lmprep.tools.commands.ingest import ingest_command
from lmprep.tools.commands.printing import print_json, print_next, print_table
from lmprep.tools.commands.train import exit_if_signalled, print_summary, result_of
from lmprep.tools.demo import write_demo_text

_INGEST_PARAMETERS = [p for p in ingest_command.params if p.name not in ("out", "as_json")]
_CURATE_FLAGS = "filter", "edit", "score", "bucket", "rules"
_CURATE_PARAMETERS = [p for p in curate_command.params if p.name in _CURATE_FLAGS]
_DEMO_VOCAB_SIZE = 2048
_DEMO_TOKENS = "500k"  # about a minute on two CPU cores


@click.command("run", params=_INGEST_PARAMETERS + _CURATE_PARAMETERS)
@click.option("-o", "--out", type=PATH, required=True, help="The folder for all the stages.")
@click.option("--tokenizer", type=click.Path(), help="As for `shard`.  [default: train one]")
@split_rule_option
@click.option("--vocab-size", metavar="N", help="Of the tokenizer to train.")
@chat_template_option
@allow_lossy_option
@click.option("--preset", metavar="NAME", help="A ready recipe, as for `init`.")
@click.option(
    "--pretrained", metavar="NAME", help="Go on training a published model, with its tokenizer."
)
@click.option("--max-tokens", metavar="N", help="Train on at most N tokens.  [default: one pass]")
@set_option
@json_option
def run_command(inputs: tuple[str, ...], out: Path, as_json: bool, **options: Any) -> None:
    """Ingest, curate, tokenize, shard, plan and train in one go.

    Makes OUT/{corpus,tokenizer,shards,recipe.toml,run}, and OUT/curated if a flag of `curate`
    is given. Run it again to resume.

    \b
    Examples:
      lmprep run input.txt -o out
      lmprep run notes/ --pretrained HuggingFaceTB/SmolLM2-135M -o out
    """
    one_thread_a_worker()
    result = result_of(lambda: lmprep.run(inputs, out, **options))
    (print_json if as_json else print_summary)(result)
    exit_if_signalled(result)
    prompt = ["--chat", "--prompt", "Hello"] if options.get("chat") else ["--prompt", "The"]
    print_next("sample", out / "run", *prompt)


@click.command("demo")
@click.argument("folder", type=PATH, default="lmprep-demo", metavar="[DIR]")
@click.option(
    "--max-tokens", metavar="N", default=_DEMO_TOKENS, show_default=True, help="To train."
)
@json_option
def demo_command(folder: Path, max_tokens: str, as_json: bool) -> None:
    """Train a small model on Python's own code and docstrings.

    Nothing is downloaded. DIR is lmprep-demo by default.

    \b
    Example:
      lmprep demo
    """
    inputs = write_demo_text(folder / "text")
    result = result_of(
        lambda: lmprep.run(inputs, folder, vocab_size=_DEMO_VOCAB_SIZE, max_tokens=max_tokens)
    )
    exit_if_signalled(result)
    text = lmprep.sample(folder / "run", prompt="Return the", max_tokens=80, top_k=40)["text"]
    if as_json:
        print_json(result | {"sample": text})
    else:
        ledger = sources_table(result["ledger"])
        print_table(*ledger._replace(title=f"Ledger: {ledger.title.lower()}"))
        click.echo()
        print_summary(result)
        click.echo(f"\nSample:\n{printable(text)}\n")
    print_next("report", folder / "run", "-o", folder / "report.html")
