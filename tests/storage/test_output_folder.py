import os
from itertools import count

import pytest

from lmprep.errors import LmprepError
from lmprep.storage.manifests import FileRecord, Manifest
from lmprep.storage.output_folder import open_output


class Box(Manifest):
    KIND = "box"
    MADE_BY = "lmprep box"

    files: list[FileRecord]

    def stored_files(self):
        return self.files


def fill(folder, texts, **options):
    with open_output(folder, "box", Box) as output, output.draft() as draft:
        for name, text in texts.items():
            (draft / name).write_text(text)
        output.move_in(draft, Box(files=[FileRecord.of(draft, name) for name in texts]), **options)


def texts_in(folder):
    return {p.name: p.read_text() for p in folder.glob("[!.]*") if p.name != "manifest.json"}


def test_earlier_files_are_replaced_and_the_users_stay(tmp_path):
    (tmp_path / "notes").write_text("mine")
    fill(tmp_path, {"a": "1", "b": "2"})
    (tmp_path / "b").write_text("damaged")
    fill(tmp_path, {"b": "3", "c": "4"})
    assert texts_in(tmp_path) == {"notes": "mine", "b": "3", "c": "4"}


def test_a_refusal_leaves_no_trace(tmp_path):
    (tmp_path / "a").write_text("mine")
    with pytest.raises(LmprepError, match="a is in the way"):
        fill(tmp_path, {"a": "1"})
    assert os.listdir(tmp_path) == ["a"] and texts_in(tmp_path) == {"a": "mine"}  # noqa: PTH208


def test_edited_files_can_count_as_the_users(tmp_path):
    fill(tmp_path, {"a": "1", "b": "2"})
    (tmp_path / "a").write_text("edited")
    with pytest.raises(LmprepError, match="a is in the way"):
        fill(tmp_path, {"a": "1"}, keep_edited=True)
    fill(tmp_path, {"c": "3"}, keep_edited=True)
    assert texts_in(tmp_path) == {"a": "edited", "c": "3"}


@pytest.mark.parametrize("keep_edited", [False, True])
def test_after_a_stop_at_any_point_a_manifest_is_true_and_a_rerun_ends_the_work(
    tmp_path, monkeypatch, keep_edited
):
    def stopping(function, left):
        def call(*args, **keywords):
            if next(left) <= 0:
                raise KeyboardInterrupt
            return function(*args, **keywords)

        return call

    for allowed in count():
        out, new, left = tmp_path / str(allowed), {"b": "3", "c": "4"}, count(allowed, -1)
        fill(out, {"a": "1", "b": "2"})
        with monkeypatch.context() as patch:
            for name in ("replace", "rename", "unlink"):
                patch.setattr(os, name, stopping(getattr(os, name), left))
            try:
                fill(out, new, keep_edited=keep_edited)
                break
            except KeyboardInterrupt:
                pass
        if (out / "manifest.json").exists():
            assert not any(file.fault(out) for file in Box.read(out).files)
        fill(out, new, keep_edited=keep_edited)
        assert texts_in(out) == new
        assert [path.name for path in out.glob(".*")] == [".lmprep-lock"]
    assert allowed > 8
