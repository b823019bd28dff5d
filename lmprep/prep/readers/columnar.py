"""Parquet, and Arrow in both its file (Feather) and stream (saved Hugging Face) forms."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from lmprep.errors import LmprepError
from lmprep.prep.corpus import ReadSettings
from lmprep.prep.field_types import STRINGS
from lmprep.prep.readers.base import FileSection, RawBatch, kept_column
from lmprep.prep.readers.chat import record_fields
from lmprep.prep.readers.fields import Fault, TextFields, Value, no_such_field, top_name, value_at
from lmprep.storage.streams import BLOCK_BYTES, compression_of, read_blocks, refuse_lfs_pointer

_BATCH_BYTES = 4 << 20
_WHOLE_GROUP_BYTES = 16 << 20
_MAX_BATCH_ROWS = 16_384
_TEXT_TYPES = (*STRINGS, pa.binary(), pa.large_binary(), pa.binary_view(), pa.null())


@contextmanager
def _opened(section: FileSection) -> Iterator[BinaryIO]:
    """A file that can seek. Errors from Arrow, which name no file, get its name."""
    location = section.file.location
    with ExitStack() as stack:
        # Parquet asks for just the column chunks that it needs.
        file = stack.enter_context(location.open(read_ahead=section.file.format != "parquet"))
        start = file.read(64)
        refuse_lfs_pointer(start, section.shown)
        if compression_of(start) or not location.address:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(read_blocks(location))
        elif location.is_local:
            file = stack.enter_context(pa.OSFile(location.address))  # reads without the GIL
        file.seek(0)
        try:
            yield file
        except (pa.ArrowException, OSError) as error:
            raise LmprepError(
                f"{section.shown} is truncated, damaged or not {section.file.format.title()} "
                f"({str(error).strip()}); fetch it again"
            ) from None


def _open_parquet(file: BinaryIO) -> pq.ParquetFile:
    opened = partial(pq.ParquetFile, file, pre_buffer=False, page_checksum_verification=True)
    if not isinstance(file, pa.OSFile):
        return opened(buffer_size=_BATCH_BYTES)  # few, large requests
    # With no buffer a column chunk is read at once, which saves a copy but holds all of it.
    whole = opened()
    groups = map(whole.metadata.row_group, range(whole.num_row_groups))
    if all(group.total_byte_size <= _WHOLE_GROUP_BYTES for group in groups):
        return whole
    return opened(metadata=whole.metadata, buffer_size=BLOCK_BYTES)


def _open_arrow(file: BinaryIO) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_stream:
        stream = pa.ipc.open_stream(file, options=options)
        return stream.schema, iter(stream)
    reader = pa.ipc.open_file(file, options=options)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def field_names(section: FileSection, settings: ReadSettings) -> list[str] | None:
    with _opened(section) as file:
        if section.file.format == "parquet":
            return _open_parquet(file).schema_arrow.names or None
        return _open_arrow(file)[0].names or None


def _may_hold(type: pa.DataType, steps: list[str]) -> bool:
    """Whether a nested path can lead anywhere in a value of this type."""
    if not steps or steps[0] == "*" or pa.types.is_map(type) or pa.types.is_null(type):
        return True
    if pa.types.is_struct(type):
        return steps[0] in type.names and _may_hold(type.field(steps[0]).type, steps[1:])
    is_list = pa.types.is_nested(type) and hasattr(type, "value_type")
    return is_list and _may_hold(type.value_type, steps[steps[0].isdecimal() :])


def _nested_names(field: pa.Field) -> list[str]:
    if not pa.types.is_struct(type := getattr(field.type, "value_type", field.type)):
        return [field.name]
    return [f"{field.name}.{name}" for child in type for name in _nested_names(child)]


def _columns(section: FileSection, schema: pa.Schema, settings: ReadSettings) -> list[str]:
    """The columns to read. Those that hold the text must be there."""
    columns = []
    for path in settings.text_fields or schema.names:
        if (name := top_name(path, schema.names)) is None:
            raise no_such_field(section.shown, path, schema.names)
        if schema.names.count(name) > 1:
            raise LmprepError(f"{section.shown} has several columns named {name!r}; rename them")
        if not _may_hold(schema.field(name).type, path.removeprefix(name).split(".")[1:]):
            raise no_such_field(section.shown, path, [n for f in schema for n in _nested_names(f)])
        columns.append(name)
    kept = [top_name(field.path, schema.names) for field in settings.read_fields.values()]
    return list(dict.fromkeys([*columns, *filter(None, kept)]))


def _parquet_batches(
    section: FileSection, file: BinaryIO, settings: ReadSettings
) -> Iterator[tuple[int, pa.RecordBatch]]:
    parquet = _open_parquet(file)
    if not parquet.schema_arrow.names:
        return
    columns = _columns(section, parquet.schema_arrow, settings)
    start, stop = section.span or (0, float("inf"))
    next_row = 0
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        row, next_row = next_row, next_row + group.num_rows
        if not group.num_rows or not start <= group.column(0).data_page_offset < stop:
            continue
        rows = _batch_rows(parquet, number, columns)
        for batch in parquet.iter_batches(rows, [number], columns, use_threads=False):
            yield row, batch
            row += len(batch)


def _batch_rows(parquet: pq.ParquetFile, number: int, columns: list[str]) -> int:
    """How many rows of a row group make a batch of bounded size."""
    group = parquet.metadata.row_group(number)
    chunks = (group.column(column) for column in range(group.num_columns))
    used = [chunk for chunk in chunks if top_name(chunk.path_in_schema, columns)]
    row_bytes = sum(chunk.total_uncompressed_size for chunk in used) / group.num_rows
    if group.num_rows > 1024 and row_bytes < 4096:
        # With a dictionary, a few stored bytes a row may stand for copies of long texts.
        first = next(parquet.iter_batches(64, [number], columns, use_threads=False))
        row_bytes = max(row_bytes, first.nbytes / len(first))
    return max(1, min(_MAX_BATCH_ROWS, int(_BATCH_BYTES / max(row_bytes, 1))))


def _arrow_batches(
    section: FileSection, file: BinaryIO, settings: ReadSettings
) -> Iterator[tuple[int, pa.RecordBatch]]:
    schema, batches = _open_arrow(file)
    columns, row = _columns(section, schema, settings), 0
    for whole in batches:
        batch = whole.select(columns)
        for column in batch.columns:  # Arrow trusts stored offsets, and would crash on bad ones
            column.view(_as_binary(column.type)).validate(full=True)
        rows = max(1, min(_MAX_BATCH_ROWS, _BATCH_BYTES * len(batch) // max(batch.nbytes, 1)))
        for start in range(0, len(batch), rows):
            yield row + start, batch.slice(start, rows)
        row += len(batch)


def _as_binary(type: pa.DataType) -> pa.DataType:
    """`type` with bytes in place of strings, which need not be valid UTF-8."""
    if type in STRINGS:
        return _TEXT_TYPES[STRINGS.index(type) + len(STRINGS)]
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_as_binary(field.type)) for field in type])
    if pa.types.is_dictionary(type):
        return pa.dictionary(type.index_type, _as_binary(type.value_type))
    if pa.types.is_map(type):
        return pa.map_(type.key_type, _as_binary(type.item_type))
    if pa.types.is_list(type) or pa.types.is_large_list(type):
        make = pa.list_ if pa.types.is_list(type) else pa.large_list
        return make(type.value_field.with_type(_as_binary(type.value_type)))
    return type


def _python_records(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    maps = "lossy" if "map<" in str(batch.schema.types) else None  # "lossy" is six times slower
    try:
        return list(batch.to_pylist(maps_as_pydicts=maps))
    except UnicodeDecodeError:
        columns = [column.view(_as_binary(column.type)) for column in batch.columns]
        return list(pa.record_batch(columns, batch.schema.names).to_pylist(maps_as_pydicts=maps))


def _text(record: dict[str, Any], fields: TextFields) -> Value:
    try:
        text = fields.text_of(record)
        return text.decode() if isinstance(text, bytes) else text
    except UnicodeDecodeError:
        return Fault("malformed", "the text is not valid UTF-8")


def _texts(row: int, batch: pa.RecordBatch, fields: TextFields) -> list[Value] | pa.Array:
    if len(fields.paths) == 1 and fields.paths[0] in batch.schema.names:
        column = batch[fields.paths[0]]
        if pa.types.is_dictionary(column.type):
            column = column.dictionary.cast(pa.large_binary()).take(column.indices)
        if column.type in _TEXT_TYPES:
            binary = column.cast(pa.large_binary())
            with suppress(pa.ArrowInvalid):
                binary.view(pa.large_string()).validate(full=True)
                return binary
    texts = (_text(record, fields) for record in _python_records(batch))
    return [t.at(f"row {n}") if isinstance(t, Fault) else t for n, t in enumerate(texts, row)]


def _values(batch: pa.RecordBatch, path: str) -> list[Any] | pa.Array:
    if (name := top_name(path, batch.schema.names)) is None:
        return pa.nulls(len(batch))
    if name == path:
        return batch[name]
    return [value_at(record, path) for record in _python_records(batch.select([name]))]


def read(section: FileSection, settings: ReadSettings) -> Iterator[RawBatch]:
    fields = record_fields(settings)
    batches = _parquet_batches if section.file.format == "parquet" else _arrow_batches
    with _opened(section) as file:
        for row, batch in batches(section, file, settings):
            columns = {
                name: kept_column(section, field, _values(batch, field.path))
                for name, field in settings.read_fields.items()
            }
            yield RawBatch(row, _texts(row, batch, fields), batch.nbytes, columns)


def whole_records(section: FileSection) -> Iterator[tuple[str, Any]]:
    batches = _parquet_batches if section.file.format == "parquet" else _arrow_batches
    with _opened(section) as file:
        for first, batch in batches(section, file, ReadSettings()):
            for row, record in enumerate(_python_records(batch), first):
                yield f"row {row}", record
