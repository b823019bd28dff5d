"""`data.withhold`: from a list of files and rows to the tokens that a plan withholds."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from lmprep.curriculum.order.plan import Plan, Withholding
from lmprep.errors import LmprepError, listed
from lmprep.shards.manifest import SPLITS
from lmprep.shards.reader import PlacedDocument, Shards

MAX_WITHHELD = 1_000_000  # each checkpoint stores the list

Origin = tuple[str, int]  # a file and a row


def read_origins(path: Path) -> list[Origin]:
    """JSON Lines with "file" and "row". Other keys and blank lines are passed over."""
    from lmprep.prep.readers.decoding import choose_encoding  # loads pyarrow

    try:
        content = path.read_bytes()
        encoding, start = choose_encoding(content, None)
        lines = content[start:].decode(encoding).split("\n")
    except (OSError, UnicodeError) as error:
        raise LmprepError(
            f"cannot read {path} ({error}); name a UTF-8 file, relative to the recipe. A run keeps "
            "its list beside its recipe.toml"
        ) from None
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if len(numbered) > MAX_WITHHELD:
        raise LmprepError(
            f"{path} is over the limit of {MAX_WITHHELD:,} lines; drop so many documents with "
            "`lmprep curate` instead"
        )
    return [_origin(line, f"{path}, line {number},") for number, line in numbered]


def _origin(line: str, place: str) -> Origin:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        entry = None
    match entry:
        case {"file": str(file), "row": int(row)} if type(row) is int and 0 <= row < 2**63:
            return file, row
    raise LmprepError(
        f'{place} is not like {{"file": "web/part-0.parquet", "row": 12}}; make the list with '
        "`lmprep find -o` or `lmprep cat`"
    )


def locate(
    origins: Collection[Origin], plan: Plan, homes: Mapping[str, Shards]
) -> dict[str, list[PlacedDocument]]:
    """The training documents of the plan among `origins`, each of which must be in the shards."""
    rows, unknown, found = defaultdict(set), set(origins), {}
    for file, row in origins:
        rows[file].add(row)
    lacking = None
    for source, shards in homes.items() if origins else ():
        for split in SPLITS:
            try:
                (sequence := shards.sequence(source, split)).require_origins()
            except LmprepError as error:
                lacking = lacking or error
                continue
            documents = list(sequence.documents_from(rows))
            unknown -= {(document.file, document.row) for document in documents}
            end = plan.pin(source).tail_start if split == "train" and source in plan.sources else 0
            if own := [document for document in documents if document.start < end]:
                if not shards.tokenizer_info:
                    shards.tokenizer()  # raises: it is needed for the separator
                found[source] = own
    if unknown:
        names = [f"{file} row {row}" for file, row in sorted(unknown)]
        cause = f"\nAlso, {lacking}" if lacking else ""
        raise LmprepError(
            "the shards have no such document; correct or remove these, which are named as "
            f"`lmprep cat` prints them:{listed(names, 5)}{cause}"
        )
    return found


def withholdings_with(earlier: list[Withholding], new: Withholding) -> list[Withholding]:
    """`earlier`, with `new` in force from its step on unless it names the same documents."""
    if earlier and earlier[-1].origins == new.origins:  # a source that is not drawn on yet can move
        new = Withholding(after_step=earlier[-1].after_step, documents=new.documents)
        return [*earlier[:-1], new]
    kept = [each for each in earlier if each.after_step < new.after_step]
    return kept if (kept[-1].origins if kept else []) == new.origins else [*kept, new]
