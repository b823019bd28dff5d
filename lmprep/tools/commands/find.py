"""`lmprep find`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import lmprep
from lmprep.progress import note, printable
from lmprep.tools.commands.flags import PATH, json_option, shards_option, workers_option
from lmprep.tools.commands.printing import print_json, print_next

if TYPE_CHECKING:
    from lmprep.judge.exposure.scanning import Match

_SHOWN_MATCHES = 20
_SHOWN_STEPS = 12


@click.command("find")
@click.argument("folder", type=PATH, metavar="CORPUS|SHARDS|RUN")
@click.argument("text", required=False)
@click.option("--task", metavar="FILE", help="Find quotes of this task's examples, not a text.")
@click.option("-i", "--ignore-case", is_flag=True, help="Match upper and lower case alike.")
@click.option("--limit", type=click.IntRange(min=0), help="List this many; all are counted.")
@click.option("-o", "--out", type=PATH, help="Write the matches here, for data.withhold.")
@shards_option
@workers_option
@json_option
def find_command(folder: Path, limit: int | None, as_json: bool, **options: Any) -> None:
    """Find the documents that hold a text, and the steps that trained on it.

    \b
    Examples:
      lmprep find run "the capital of Australia" -o matches.jsonl
      lmprep find shards --task evals/arc_easy.jsonl
    """
    shown = _SHOWN_MATCHES if limit is None else limit
    result = lmprep.find(folder, limit=limit if as_json or options["out"] else shown, **options)
    if as_json:
        print_json(result)
    else:
        for match in result["matches"][:shown]:
            click.echo(_lines(match))
        count = result["count"]
        more = f"; these are the first {shown:,} (--limit)" if count > shown else ""
        note(f"{count:,} {'match' if count == 1 else 'matches'}{more}")
    if out := options["out"]:
        print_next("train", "RECIPE", "-o", "NEW", "--set", f"data.withhold={out.resolve()}")


def _lines(match: "Match") -> str:
    facts = [f"{match['file']} row {match['row']}" if match["file"] else match["source"]]
    facts += ["held out"] * (match["split"] == "val")
    if "example" in match:
        facts.append(f"example {match['example']}")
    if steps := match.get("steps"):
        more = f" and {len(steps) - _SHOWN_STEPS:,} more" if len(steps) > _SHOWN_STEPS else ""
        facts.append(f"trained on in steps {' '.join(map(str, steps[:_SHOWN_STEPS]))}{more}")
    elif steps is not None:
        facts.append("never trained on")
    heading, snippet = (" ".join(text.split()) for text in (", ".join(facts), match["snippet"]))
    return printable(f"{heading}\n    {snippet}")
