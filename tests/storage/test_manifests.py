import pytest

from lmprep.errors import LmprepError
from lmprep.storage.files import locked
from lmprep.storage.manifests import FileRecord, Manifest


class Box(Manifest):
    KIND = "box"
    MADE_BY = "lmprep box"

    files: list[FileRecord]


class NewerBox(Box):
    VERSION = 2


class Bag(Box):
    KIND = "bag"


@pytest.fixture
def box(tmp_path):
    (tmp_path / "a").write_text("abc")
    manifest = Box(files=[FileRecord.of(tmp_path, "a")])
    manifest.write(tmp_path)
    return manifest


def test_round_trip(tmp_path, box):
    assert Box.read(tmp_path) == box


def test_every_flipped_byte_is_refused_by_name(tmp_path, box):
    path = tmp_path / "manifest.json"
    intact = path.read_bytes()
    for at in range(len(intact)):
        path.write_bytes(intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :])
        with pytest.raises(LmprepError, match=r"manifest\.json"):
            Box.read(tmp_path)


def test_another_kind_and_a_newer_version_are_refused(tmp_path, box):
    with pytest.raises(LmprepError, match="not a bag"):
        Bag.read(tmp_path)
    NewerBox(files=[]).write(tmp_path)
    with pytest.raises(LmprepError, match="upgrade lmprep"):
        Box.read(tmp_path)


def test_an_unfinished_folder_says_how_to_finish_it(tmp_path):
    with locked(tmp_path), pytest.raises(LmprepError, match=r"unfinished.*lmprep box"):
        Box.read(tmp_path)


@pytest.mark.parametrize(("content", "fault"), [("abd", "changed"), ("ab", "has 2 bytes")])
def test_a_file_record_notices_damage(tmp_path, box, content, fault):
    assert box.files[0].fault(tmp_path) is None
    (tmp_path / "a").write_text(content)
    assert fault in box.files[0].fault(tmp_path)
