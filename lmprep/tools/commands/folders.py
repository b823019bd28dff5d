"""`lmprep cat` and `verify`."""

import json
import re
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import click

import lmprep
from lmprep.progress import printable
from lmprep.tools.commands.flags import PATH, json_option
from lmprep.tools.commands.printing import print_json, print_next_after

# JSON allows these raw, but some line readers split at them and some terminals obey them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")


@click.command("cat")
@click.argument("folder", type=PATH, metavar="CORPUS|SHARDS")
@click.option("--source", help="Only this source.")
@click.option("--split", type=click.Choice(["train", "val"]), help="Only this split.")
@click.option("--where", metavar="SQL", help="Only the documents of a corpus that meet this.")
@click.option("--dropped", is_flag=True, help="The origin and reason of each dropped document.")
@click.option("--limit", type=click.IntRange(min=0), help="At most this many documents.")
@click.option("--json", is_flag=True, hidden=True, expose_value=False)  # it prints nothing else
def cat_command(folder: Path, limit: int | None, **options: Any) -> None:
    """Print the documents of a corpus or shards as JSON Lines.

    \b
    Example:
      lmprep cat corpus --source web --limit 3
    """
    for document in islice(lmprep.documents(folder, **options), limit):
        line = json.dumps(document, ensure_ascii=False)
        line = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line)
        sys.stdout.buffer.write(line.encode() + b"\n")
    sys.stdout.buffer.flush()


@click.command("verify")
@click.argument("folder", type=PATH)
@json_option
def verify_command(folder: Path, as_json: bool) -> None:
    """Check every hash, size, index and id range of a folder.

    FOLDER is a corpus, tokenizer, shards, run, checkpoint or export.

    \b
    Example:
      lmprep verify shards
    """
    result = lmprep.verify(folder)
    if as_json:
        print_json(result)
    else:
        click.echo(printable(f"{folder}: an intact {result['kind']} folder"))
    print_next_after(result["kind"], folder)
