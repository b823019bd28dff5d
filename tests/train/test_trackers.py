"""Each tracker runs with its real library, offline, and is read back from what that stored."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.errors import LmprepError
from lmprep.train.monitor import trackers
from tests.train.helpers import losses, run_python, train, write_recipe

# A resumed run, in a process of its own: the libraries read their settings when imported.
SCRIPT = """
import sys
from lmprep.train.training import train_model
for stop_after in (2, None):
    train_model(sys.argv[1], sys.argv[2], stop_after=stop_after)
"""


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trackers")
    recipe = write_recipe(folder, train={"steps": 4}, log={"trackers": list(trackers.OPENERS)})
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL"):
            patch.delenv(name, raising=False)
        for name in ("TRACKIO_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(folder / name.lower()))
        patch.setenv("HF_HUB_OFFLINE", "1")
        done = run_python("-c", SCRIPT, recipe, folder / "run")
    assert done.stdout == ""
    assert "failed" not in done.stderr
    return StoredRun(folder / "run")


def assert_has_the_metrics(run, lines):
    """`lines` maps each step to its values."""
    assert [lines[step]["loss"] for step in (1, 2, 3, 4)] == pytest.approx(losses(run))
    assert lines[4]["eval/code/loss"] == pytest.approx(run.evaluations()[4]["code"]["loss"])


def test_tensorboard(tracked):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    stored, lines = EventAccumulator(str(tracked.folder / "tensorboard")).Reload(), {}
    for tag in stored.Tags()["scalars"]:
        for event in stored.Scalars(tag):
            lines.setdefault(event.step, {})[tag] = event.value
    assert_has_the_metrics(tracked, lines)


def wandb_records(path):
    """wandb's log is in LevelDB's format: a 7-byte header, then pieces in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""
        if -at % 32768 < 7:
            at += -at % 32768


def test_wandb(tracked):
    paths, lines = list(tracked.folder.glob("wandb/offline-run-*/*.wandb")), {}
    assert len({path.name for path in paths}) == 1  # the resume kept the run's id
    for record in (record for path in paths for record in wandb_records(path)):
        values = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        lines.setdefault(values.get("step"), {}).update(values)
    assert_has_the_metrics(tracked, lines)


def test_no_tracker_is_sent_a_path(tracked):
    sent = [
        record.SerializeToString()
        for path in tracked.folder.glob("wandb/offline-run-*/*.wandb")
        for record in wandb_records(path)
    ]
    sent += [path.read_bytes() for path in tracked.folder.parent.glob("trackio_dir/lmprep.db*")]
    assert sum(b"seq_len" in content for content in sent) >= 2
    assert not [content for content in sent if str(tracked.folder.parent).encode() in content]


def test_trackio(tracked):
    with closing(sqlite3.connect(tracked.folder.parent / "trackio_dir/lmprep.db")) as database:
        rows = database.execute("select run_name, step, metrics from metrics").fetchall()
    assert len({name for name, _, _ in rows}) == 1
    assert_has_the_metrics(tracked, {step: json.loads(values) for _, step, values in rows})


def test_a_tracker_that_cannot_start_does_not_end_the_run(tmp_path, capsys):
    recipe = write_recipe(tmp_path, log={"trackers": ["tensorboard"]})
    train(recipe, tmp_path / "run", "log.trackers=[]", stop_after=1)
    (tmp_path / "run/tensorboard").write_text("a file, where its folder should go")
    assert train(recipe, tmp_path / "run").step == 12
    assert capsys.readouterr().err.count("tensorboard failed to start") == 1


def test_a_tracker_that_breaks_midway_warns_once(tmp_path, capsys, monkeypatch):
    def broken(*arguments):
        raise ConnectionError("gone")

    monkeypatch.setitem(trackers.OPENERS, "tensorboard", lambda folder, config: (broken, broken))
    recipe = write_recipe(tmp_path, log={"trackers": ["tensorboard"]})
    assert train(recipe, tmp_path / "run").step == 12
    assert capsys.readouterr().err.count("tensorboard failed") == 1


@pytest.mark.parametrize("name", trackers.OPENERS)
def test_a_missing_library_gives_the_install_command(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(LmprepError, match=rf"pip install \".\[{name}\]\""):
        train(write_recipe(tmp_path, log={"trackers": [name]}), tmp_path / "run")
