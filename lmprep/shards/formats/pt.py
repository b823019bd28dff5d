"""`.pt` files of 2-D tensors: rows of T + 1 tokens at stride T, with a `shard_index.json`.

The reader maps the tensors' bytes directly, so only writing and importing need torch.
"""

import io
import json
import struct
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from lmprep.shards.manifest import TokenFile, file_name
from lmprep.storage.manifests import FileRecord, write_blocks

DEFAULT_SEQ_LEN = 2048
MAX_PT_TOKENS = 1 << 25  # a tensor is built in memory, and other readers load it whole
INDEX_NAME = "shard_index.json"
TAIL_NAME = "tail.bin"


def tokens_in_rows(tokens: int, stride: int) -> int:
    """How many of a sequence's first tokens go into rows. The rest are its tail, never empty."""
    return max(tokens - 1, 0) // stride * stride


def rows_path(source: str, split: str, number: int) -> str:
    return f"{pt_claims(source, split)[0]}-{number:06}.pt"


def pt_claims(source: str, split: str) -> list[str]:
    """The stem of a split's `.pt` files, its tail and its index."""
    return [f"{file_name(source)}/{split}/{name}" for name in ("rows", TAIL_NAME, INDEX_NAME)]


def tensor_offset(file: IO[bytes], tensor_bytes: int) -> int:
    """Where the bytes of the only tensor start in a file from `torch.save`, a plain zip."""
    with zipfile.ZipFile(file) as archive:
        (entry,) = (entry for entry in archive.infolist() if "/data/" in entry.filename)
    if entry.file_size != tensor_bytes or entry.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"a tensor has {entry.file_size:,} bytes, not {tensor_bytes:,}")
    file.seek(entry.header_offset + 26)
    name_bytes, extra_bytes = struct.unpack("<HH", file.read(4))
    return file.tell() + int(name_bytes + extra_bytes)


def write_rows(folder: Path, path: str, ids: np.ndarray, stride: int) -> TokenFile:
    """Write as many whole rows as `ids` holds."""
    import torch

    rows = np.lib.stride_tricks.sliding_window_view(ids, stride + 1)[::stride]
    saved = io.BytesIO()  # a file's name would go into its bytes, and a full disk be obscured
    torch.save(torch.from_numpy(rows.copy()), saved)
    return TokenFile(
        **write_blocks(folder, path, [saved.getbuffer()]).plain(),
        dtype=ids.dtype.name,
        tokens=len(rows) * stride,
        offset=tensor_offset(saved, rows.nbytes),
        stride=stride,
    )


def write_ending(
    folder: Path, source: str, split: str, files: list[TokenFile], tail: np.ndarray, stride: int
) -> tuple[TokenFile, FileRecord]:
    """Write the tail and the index of a split, unless they are already right."""
    entries = [{"file": Path(file.path).name, "length": file.tokens // stride} for file in files]
    index = {
        "shards": entries,
        "total_samples": sum(file.tokens // stride for file in files),
        "stride": stride,
        "dtype": tail.dtype.name,
        "tail": TAIL_NAME,
    }

    def write(path: str, content: bytes) -> FileRecord:
        if (folder / path).is_file() and (folder / path).read_bytes() == content:
            return FileRecord.of(folder, path)
        return write_blocks(folder, path, [content])

    _, tail_path, index_path = pt_claims(source, split)
    return (
        TokenFile(
            **write(tail_path, tail.tobytes()).plain(), dtype=tail.dtype.name, tokens=len(tail)
        ),
        write(index_path, json.dumps(index, indent=1).encode()),
    )
