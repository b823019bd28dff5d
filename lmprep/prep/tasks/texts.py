"""Reading an outside text: documents that are only scored."""

from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.cleaning import Cleaner
from lmprep.prep.corpus import ReadSettings
from lmprep.prep.inputs.archives import samples
from lmprep.prep.readers.base import FileSection
from lmprep.prep.readers.registry import choose_text_fields
from lmprep.prep.tasks.files import named_files

MOST_BYTES = 128 << 20  # every rank holds its tokens


class OutsideText(NamedTuple):
    name: str
    documents: pa.Array


def read_text(argument: str | Path) -> OutsideText:
    """The documents that `ingest` would find in "[NAME=]PATH", given no flags."""
    name, files = named_files(argument)
    try:
        settings = ReadSettings(text_fields=choose_text_fields(samples(files), ReadSettings()))
        sections = [FileSection(file) for file in files]
        cleaner = Cleaner(sections, settings, skip_faults=False, budget=MOST_BYTES)
        texts = [batch["text"] for batch in cleaner.batches()]
    except LmprepError as error:
        raise LmprepError(
            f"{error}. A recipe takes no flags: ingest the file with them, and name what "
            "`lmprep cat` prints"
        ) from None
    if cleaner.cut:
        raise LmprepError(f"{argument} has over {MOST_BYTES >> 20} MiB of text; name a part of it")
    if not cleaner.text_bytes:
        raise LmprepError(f"{argument} holds no text; check the path")
    return OutsideText(name, pa.concat_arrays(texts))
