"""The `lmprep` program: finds a command, and turns a user's mistake into a short message."""

import atexit
import gc
import importlib
import os
import sys
from typing import Any

import click

from lmprep import __version__
from lmprep.errors import LmprepError, suggest
from lmprep.progress import printable

# Each command's module in `commands/`, and its line in `lmprep --help`, which imports none of them.
COMMANDS = {
    "demo": ("run", "Train a small model, with nothing to download."),
    "run": ("run", "All the stages in one go, from text to a model."),
    "ingest": ("ingest", "Read files into a corpus."),
    "stats": ("curate", "Show what a corpus's columns hold."),
    "curate": ("curate", "Edit, score, filter and bucket a corpus."),
    "tokenize": ("tokenize", "Train a tokenizer."),
    "shard": ("shard", "Encode a corpus into token shards."),
    "init": ("plan", "Write a first recipe."),
    "mix": ("mix", "Search for a recipe's weights."),
    "plan": ("plan", "Check a recipe, and show what it will draw."),
    "train": ("train", "Train a model, or resume."),
    "ledger": ("ledger", "Show what a run has seen."),
    "audit": ("ledger", "Prove a run's ledger."),
    "trace": ("ledger", "From a step to its documents, or back."),
    "find": ("find", "Find a text, and the steps that trained on it."),
    "eval": ("model", "Score a run on held-out text and tasks."),
    "compare": ("compare", "Score runs side by side."),
    "sample": ("model", "Write text with a run's model."),
    "report": ("report", "Write an HTML page of losses, mixture and counts."),
    "cat": ("folders", "Print documents as JSON Lines."),
    "verify": ("folders", "Check a folder for damage."),
    "import": ("interchange", "Use tokens that another tool wrote."),
    "export": ("interchange", "Write tokens or a model for other tools."),
    "schema": ("plan", "Print the JSON Schema of a recipe."),
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in COMMANDS.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"unknown command {cmd_name!r}; {suggest(cmd_name, COMMANDS)}")
        module = importlib.import_module(f"lmprep.tools.commands.{COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # the reader of `lmprep cat ... | head` has had enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return None
        except (LmprepError, OSError) as error:
            if os.environ.get("LMPREP_TRACEBACK"):
                raise
            raise click.ClickException(printable(str(error))) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="lmprep")
def cli() -> None:
    """From raw text to a trained language model, with an exact account of what it saw.

    \b
    Example:
      lmprep run input.txt -o out
    """


def _tune_for_streaming() -> None:
    """Settings of the whole process, which a library call must not impose."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each idle thread would spin at first
    # Freed buffers are kept for reuse: fresh ones, which the system clears, cost up to a tenth.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "10000")  # Arrow's allocator; in milliseconds
    bytes(30 << 20)  # once it has freed so large a block, glibc keeps smaller ones


def main() -> None:
    # With the default of 700, reading a large tokenizer.json spends a second looking for garbage.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # nor does all memory need a last search
    if sys.argv[1:2] in (["ingest"], ["shard"]):
        _tune_for_streaming()
    cli(prog_name="lmprep")
