"""The first step of `shard`, `import` and `export`, whose folders all carry a tokenizer."""

from collections.abc import Iterable

from lmprep.shards.manifest import TOKENIZER_FOLDER, tokenizer_files
from lmprep.storage.output_folder import OutputFolder
from lmprep.tokenize.base import Tokenizer


def claim_with_tokenizer(
    output: OutputFolder,
    names: Iterable[str],
    tokenizer: Tokenizer | None,
    *,
    stays_finished: bool = False,
) -> None:
    """Claim `names` and the tokenizer's files, and save the tokenizer unless it is there."""
    carried = tokenizer_files(tokenizer.info if tokenizer else None)
    output.claim({*names, *(file.path for file in carried)}, stays_finished=stays_finished)
    if tokenizer and any(file.fault(output.folder) for file in carried):
        tokenizer.save(output.folder / TOKENIZER_FOLDER)
