import os
from pathlib import Path

import numpy as np
import pytest

from lmprep.shards.manifest import ShardsManifest
from lmprep.shards.verify import verify_shards
from lmprep.storage.manifests import FileRecord
from tests.shards.helpers import flip_byte, folder_bytes, make_shards, word_tokenizer


@pytest.mark.parametrize("options", [{}, {"format": "pt", "seq_len": 2}], ids=["bin", "pt"])
@pytest.mark.parametrize("damage", [flip_byte, Path.unlink, lambda path: os.truncate(path, 1)])
def test_damage_to_any_file_is_named(tmp_path, options, damage):
    tokenizer = word_tokenizer(tmp_path / "tokenizer.json", 9)
    folder = make_shards(tmp_path / "s", {"a": ["w1 w2 w3"]}, {"a": ["w4"]}, tokenizer, **options)
    assert verify_shards(folder) == []
    for name, content in folder_bytes(folder).items():
        if name != "manifest.json":
            damage(folder / name)
            (fault,) = verify_shards(folder)
            assert name in fault
            (folder / name).write_bytes(content)


def rehash(folder):
    """Make the manifest list the files as they now are, as a faulty writer would."""

    def renewed(value):
        if isinstance(value, dict) and "hash" in value and "path" in value:
            return value | FileRecord.of(folder, value["path"]).plain()
        if isinstance(value, dict):
            return {key: renewed(item) for key, item in value.items()}
        return [renewed(item) for item in value] if isinstance(value, list) else value

    ShardsManifest.model_validate(renewed(ShardsManifest.read(folder).plain())).write(folder)


@pytest.mark.parametrize(
    ("suffix", "place", "content", "message"),
    [
        ("bin", 2, np.uint16(257), "id 257 at token offset 1"),
        ("bin", 2, np.uint16(7), "differ from those"),
        ("idx", 34, np.int32(3), "back to back"),
        ("idx", 38, np.int32(9), "disagrees with its manifest"),
        ("origins", 16, np.uint32(5), "points to a file"),
    ],
)
def test_faults_behind_matching_hashes_are_found(tmp_path, suffix, place, content, message):
    folder = make_shards(tmp_path / "shards", {"a": ["abc", "de"]})
    path = next(folder.glob(f"a/*.{suffix}"))
    with path.open("r+b") as file:
        file.seek(place)
        file.write(content.tobytes())
    rehash(folder)
    (fault,) = verify_shards(folder)
    assert message in fault
    assert path.name in fault
