import errno
import fcntl
import os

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
    with (
        locked(tmp_path),
        pytest.raises(LmprepError, match=f"pid {os.getpid()} on"),
        locked(tmp_path),
    ):
        pass
    with locked(tmp_path):
        pass


def test_locking_clears_only_our_leftovers(tmp_path):
    (tmp_path / f".a.1{STAGING_SUFFIX}").write_text("half")
    (tmp_path / "notes.tmp").write_text("mine")
    with locked(tmp_path):
        assert {p.name for p in tmp_path.iterdir()} == {"notes.tmp", LOCK_NAME}


def test_a_writer_inside_the_folder_keeps_its_staging_files(tmp_path):
    with locked(tmp_path / "inner"), staged(tmp_path / "inner/deep/a") as aside:
        aside.write_text("whole")
        with locked(tmp_path):
            pass
    assert (tmp_path / "inner/deep/a").read_text() == "whole"


@pytest.mark.parametrize("number", [524, errno.ENOSYS])
def test_without_locks_the_lock_file_keeps_a_second_writer_out(
    tmp_path, monkeypatch, capsys, number
):
    def unsupported(*_):
        raise OSError(number, "not supported")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    for _ in range(2):
        refused = pytest.raises(LmprepError, match=f"(?s)pid {os.getpid()} .*delete .*{LOCK_NAME}")
        with locked(tmp_path), refused, locked(tmp_path):
            pass
    assert "mount option" in capsys.readouterr().err
