import errno

import pytest

from lmprep.errors import LmprepError
from lmprep.storage.files import LOCK_NAME, STAGING_SUFFIX, locked, staged, write_atomic


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    write_atomic(tmp_path / "a", "old")
    with pytest.raises(LmprepError, match="no space left"), staged(tmp_path / "a") as aside:
        aside.write_text("half")
        raise OSError(errno.ENOSPC, "full")
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"a": "old"}


def test_a_staged_folder_appears_only_when_whole(tmp_path):
    with staged(tmp_path / "out") as aside:
        aside.mkdir()
        (aside / "a").write_text("1")
        assert not (tmp_path / "out").exists()
    assert (tmp_path / "out/a").read_text() == "1"


def test_a_second_writer_is_refused_until_the_first_ends(tmp_path):
    with locked(tmp_path), pytest.raises(LmprepError, match="in use"), locked(tmp_path):
        pass
    with locked(tmp_path):
        pass


def test_locking_clears_only_our_leftovers(tmp_path):
    (tmp_path / f".a.1{STAGING_SUFFIX}").write_text("half")
    (tmp_path / "notes.tmp").write_text("mine")
    with locked(tmp_path):
        assert {p.name for p in tmp_path.iterdir()} == {"notes.tmp", LOCK_NAME}
