"""Other tools' token files, written here by hand from their layouts."""

import json

import numpy as np

from lmprep.shards.documents import iter_documents
from lmprep.shards.formats.megatron import index_blocks

IDS = list(range(5, 105))


def raw(path, ids=IDS, dtype="uint16"):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.array(ids, dtype).tofile(path)
    return path


def memmap(folder, ids=IDS, stored="uint16", **fields):
    meta = {"total_tokens": 100, "dtype": "uint16", "vocab_size": 200} | fields
    (folder / "train.meta.json").write_text(json.dumps(meta))
    return raw(folder / "train.bin", ids, stored)


def llmc(path, ids, magic=20240520, version=1, dtype="uint16"):
    header = np.array([magic, version, len(ids), *[0] * 253], "<i4")
    path.write_bytes(header.tobytes() + np.array(ids, dtype).tobytes())
    return path


def documents(folder):
    return [(found["file"], found["row"], found["ids"]) for found in iter_documents(folder)]


def megatron(path, lengths):
    blocks = index_blocks(np.array(lengths), "uint16")
    path.with_suffix(".idx").write_bytes(b"".join(map(bytes, blocks)))
    return raw(path)
