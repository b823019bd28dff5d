"""The quick way through JSON Lines: Arrow's parser, which makes no objects and frees the GIL."""

import pyarrow as pa
from pyarrow import json

_WORTH_BYTES = 128 << 10  # fewer are cheaper to parse in Python, with other small files


def plain_texts(lines: list[bytes], paths: list[str]) -> pa.Array | None:
    """Each line's text as large_binary, or None unless every line is beyond doubt.

    That is one valid object, with a string in the one top-level text field. All else, faults
    included, is left to the parser that takes a line at a time.
    """
    if len(paths) != 1 or "." in paths[0] or sum(map(len, lines)) < _WORTH_BYTES:
        return None
    # Arrow ignores line ends. But "}\n{" cannot stand inside an object, so if these hold, each
    # line has at least one; and with as many rows as lines, exactly one.
    if not all(line[:1] == b"{" and line.endswith((b"}\n", b"}\r\n", b"}")) for line in lines):
        return None
    block = b"".join(lines)
    bounds = pa.array([0, len(block)], pa.int64()).buffers()[1]
    whole = pa.LargeStringArray.from_buffers(1, bounds, pa.py_buffer(block))
    reading = json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    parsing = json.ParseOptions(
        explicit_schema=pa.schema([(paths[0], pa.large_string())]),
        unexpected_field_behavior="ignore",
    )
    try:
        whole.validate(full=True)  # Arrow overlooks bad bytes in the fields that it ignores
        [texts] = json.read_json(pa.BufferReader(block), reading, parsing).column(0).chunks
        texts.validate(full=True)  # some versions of Arrow let lone surrogates through
    except ValueError:
        return None
    if len(texts) != len(lines) or texts.null_count:  # a null may be a missing field
        return None
    return texts.view(pa.large_binary())
