"""The reader of each format, and what can be learnt from the start of a file."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from lmprep.errors import LmprepError
from lmprep.prep.corpus import Format, ReadSettings
from lmprep.prep.file_names import ARCHIVES
from lmprep.prep.readers import columnar, decoding, delimited, json_records, plain_text, wet
from lmprep.prep.readers.base import FileSection, InputFile, RawBatch
from lmprep.prep.readers.chat import USUAL_FIELDS, with_turns
from lmprep.prep.readers.fields import detect_fields, quoted_names
from lmprep.storage.streams import BLOCK_BYTES, Location, compression_of, read_blocks

_READERS = {
    "parquet": columnar,
    "arrow": columnar,
    "jsonl": json_records,
    "json": json_records,
    "csv": delimited,
    "tsv": delimited,
    "text": plain_text,
    "wet": wet,
}


def read_records(section: FileSection, settings: ReadSettings) -> Iterator[RawBatch]:
    if settings.chat and section.file.format in ("text", "wet"):
        raise LmprepError(
            f"{section.shown} is plain text, and --chat reads a field of records. Name the source "
            f"that has conversations, as in --chat SOURCE={settings.chat}, or --ignore this file"
        )
    batches = _READERS[section.file.format].read(section, settings)
    return (with_turns(batch, settings.strip) for batch in batches) if settings.chat else batches


def whole_records(file: InputFile) -> Iterator[tuple[str, Any]]:
    """Each row's place, such as "line 5", and its fields, or a `Fault`. For small files."""
    if file.format == "wet":
        raise LmprepError(f"{file.location.shown} holds web pages, not rows with fields")
    return _READERS[file.format].whole_records(FileSection(file))


def field_names(file: InputFile, settings: ReadSettings) -> list[str] | None:
    """Those at the top of the file's first records, if it has any."""
    return _READERS[file.format].field_names(FileSection(file), settings)


def choose_text_fields(files: Iterable[InputFile], settings: ReadSettings) -> list[str]:
    """The fields asked for, or else those that the first file with records makes plain."""
    fields_if_none = settings.text_fields
    for file in files:
        if file.format in ARCHIVES:  # which may hold records
            fields_if_none = settings.text_fields or ["text"]
        if file.format in ("text", "wet", *ARCHIVES):
            continue
        names = field_names(file, settings)
        if names is None:
            continue
        if fields := settings.text_fields or detect_fields(names):
            return fields
        hint = "Name it with --text-field (several: a,b; nested: a.b; for one source: SOURCE=a)"
        if turns := next((name for name in names if name in USUAL_FIELDS), None):
            hint += f". For conversations, pass --chat {turns}"
        elif "tokenized" in names or "input_ids" in names:
            hint += ". Token ids go through `lmprep import`"
        elif file.format in ("csv", "tsv"):
            hint += ". If it has no header row, add one"
        elif file.format in ("json", "jsonl"):
            hint += ". If the records are a list inside an object, pass --records FIELD"
        if not file.named:
            hint += ". If the file holds no documents, leave it out with --ignore GLOB"
        raise LmprepError(
            f"cannot tell which field of {file.location.shown} holds the text; it has "
            f"{quoted_names(names)}. {hint}"
        )
    return fields_if_none


def sniff_format(location: Location) -> Format:
    """The format of a file whose name does not say, such as Spark's `part-00000`."""
    with closing(read_blocks(location)) as blocks:
        head = next(blocks, b"")
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(b"ARROW1"):
        return "arrow"
    if head.startswith(b"WARC/1."):
        return "wet"
    if head.startswith(b"PK\3\4"):
        return "zip"
    if head.startswith((b"ustar\0", b"ustar  \0"), 257):
        return "tar"
    first_line = head.partition(b"\n")[0].rstrip()
    is_object = first_line.endswith(b"}") or len(first_line) == BLOCK_BYTES
    return "jsonl" if first_line.startswith(b'{"') and is_object else "text"


def can_split(file: InputFile, settings: ReadSettings) -> bool:
    """Whether ranges of the file's bytes can be read apart from each other."""
    if file.format == "parquet" and not file.location.is_local:
        # A plain web server may not serve ranges, and every task would then download it all.
        url = file.location.shown.lower()
        return url.endswith(".parquet") and not url.startswith("http")
    by_lines = (file.format in ("jsonl", "json") and not settings.records) or (
        file.format == "text" and settings.text_mode == "line"
    )
    if not file.location.is_local or not (by_lines or file.format == "parquet"):
        return False
    with file.location.open() as opened:
        head = opened.read(BLOCK_BYTES)
    if compression_of(head) or file.format == "parquet":
        return not compression_of(head)
    encoding, bom_bytes = decoding.choose_encoding(head, settings.encoding)
    if encoding != "utf-8" or (b"\n" not in head and b"\r" in head):
        return False
    named_so = file.format == "jsonl"
    return file.format == "text" or json_records.is_json_lines(head[bom_bytes:], named_so=named_so)
