"""`checkpoint.mirror`: a run that loses its disk ends as an unbroken one does."""

import json
import random
import shutil
import threading
from pathlib import Path

import pytest

from lmprep.curriculum.accounting.audit import audit
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.errors import LmprepError
from lmprep.storage.stores import FolderStore, HubStore, open_store
from lmprep.tools.inspection import verify
from lmprep.train.mirror import background
from lmprep.train.session import Session
from tests.train import own_model
from tests.train.helpers import (
    assert_identical,
    events,
    run_python,
    train,
    train_on_ranks,
)
from tests.train.mirror.helpers import EVERY_STORE, files_in, put_back, steps_in

pytestmark = pytest.mark.slow


def record_copies(patch, place, chance):
    """Give a list that fills with the mirror's contents after each single change to it.

    Those are the states in which a kill can leave it. Training waits for some copies, and lets
    others fall behind.
    """
    states, kind = [], type(open_store(place.url))
    apply, update, copied = kind.apply, background.Mirror.update, threading.Event()

    def apply_singly(store, changes):
        for group in [changes] if kind is HubStore else ([change] for change in changes):
            apply(store, group)
            states.append(place.files())
        copied.set()

    def update_and_wait(mirror):
        copied.clear()
        update(mirror)
        assert copied.wait(60)

    def update_if_lucky(session):
        if session.mirror and chance.random() < 0.6:
            session.mirror.update()

    patch.setattr(kind, "apply", apply_singly)
    patch.setattr(background.Mirror, "update", update_and_wait)
    patch.setattr(Session, "_update_mirror", update_if_lucky)
    return states


@EVERY_STORE
def test_a_run_resumes_from_any_moment_of_any_copy(recipe, spike, place, tmp_path, monkeypatch):
    unbroken, out, chance = train(recipe, tmp_path / "unbroken"), tmp_path / "run", random.Random(4)
    assert [event["to_step"] for event in events(unbroken, "rollback")] == [4]
    with monkeypatch.context() as patch:
        states = record_copies(patch, place, chance)
        train(recipe, out, place.key)
    assert place.files() == files_in(out)
    resumed_at = set()
    for state in chance.sample(states, 2 if place.server else 6):
        put_back(place, state, tmp_path / "state")
        shutil.rmtree(out)
        run = train(recipe, out, place.key)
        assert_identical(run, unbroken)
        assert run.faults() == []
        audit(out)
        assert place.files() == files_in(out)
        whole = steps_in(path for path in state if path.endswith("manifest.json"))
        assert [e["step"] for e in events(run, "resume")] == [s for s in whole[-1:] if s < 12]
        resumed_at.update(whole[-1:])
    assert any(0 < step < 12 for step in resumed_at)


@EVERY_STORE
def test_a_run_is_killed_at_random_bytes_of_its_copies(recipe, spike, place, tmp_path, monkeypatch):
    unbroken, out = train(recipe, tmp_path / "unbroken"), tmp_path / "run"
    size, chance = sum(map(len, files_in(unbroken.checkpoint).values())), random.Random(16)
    # The first kill leaves no whole checkpoint; each later one comes after at least one more.
    limits = [int(size * chance.uniform(*span)) for span in [(0.1, 1), (1.6, 3), (1.6, 3)]]
    if place.url.startswith("hf"):
        monkeypatch.setenv("HF_ENDPOINT", place.server.url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    run_python("-m", "tests.train.killed_in_copies", recipe, out, place.key, *limits)
    assert not out.exists()
    run = train(recipe, out, place.key)
    assert 0 < events(run, "resume")[-1]["step"] < 12
    assert_identical(run, unbroken)
    assert audit(out) == audit(unbroken.folder)
    assert place.files() == files_in(out)


def test_a_real_kill_and_two_ranks(recipe, place, tmp_path, monkeypatch):
    unbroken, out = train(recipe, tmp_path / "unbroken"), tmp_path / "run"
    train(recipe, out, place.key, stop_after=2)
    with monkeypatch.context() as patch:
        own_model.plant(patch, recipe, {11: "SIGKILL"})
        done = run_python(
            "-m", "lmprep", "train", recipe, "-o", out, "--set", place.key, fails=True
        )
    assert done.returncode == -9
    shutil.rmtree(out)
    shutil.copytree(place.url, tmp_path / "second")
    assert_identical(train(recipe, out, place.key), unbroken)
    shutil.rmtree(out)
    overrides = [f"checkpoint.mirror={tmp_path / 'second'}"]
    train_on_ranks(2, [{"recipe": recipe, "out": out, "overrides": overrides}])
    assert events(StoredRun(out), "resume")[-1]["ranks"] == 2
    assert StoredRun(out).data_digest == unbroken.data_digest
    assert files_in(tmp_path / "second") == files_in(out)


def test_a_rollback_to_a_save_that_was_not_copied_is_met_again(recipe, spike, place, tmp_path):
    unbroken, out = train(recipe, tmp_path / "unbroken"), tmp_path / "run"
    train(recipe, out, place.key, "checkpoint.keep=0")
    for checkpoint in StoredRun(place.url).checkpoints()[2:]:
        shutil.rmtree(checkpoint)
    shutil.rmtree(out)
    assert_identical(train(recipe, out, place.key, "checkpoint.keep=0"), unbroken)


def test_a_slow_copy_holds_up_no_step_and_outlives_pruning(recipe, place, tmp_path, monkeypatch):
    apply, save, copies = FolderStore.apply, Session.save, []
    begun, last_save = threading.Event(), threading.Event()

    def slow_apply(store, changes):
        begun.set()
        assert last_save.wait(60)
        apply(store, changes)
        copies.append(steps_in(place.files()))

    def save_and_tell(session, *args):
        save(session, *args)
        assert begun.wait(60)
        if session.progress.step == 12:
            session.finish_saving()
            last_save.set()

    monkeypatch.setattr(FolderStore, "apply", slow_apply)
    monkeypatch.setattr(Session, "save", save_and_tell)
    train(recipe, tmp_path / "run", place.key, "guard.spike_factor=")
    assert (copies[0], copies[-1]) == ([0], [12])


def test_a_damaged_copy_is_passed_over_and_made_again(recipe, place, tmp_path, capsys):
    out = tmp_path / "run"
    before = files_in(train(recipe, out, place.key).checkpoint)["model.safetensors"]
    weights = StoredRun(place.url).checkpoint / "model.safetensors"
    weights.write_bytes(before[:-1] + bytes([before[-1] ^ 1]))
    shutil.rmtree(out)
    assert events(train(recipe, out, place.key), "resume")[0]["step"] == 10
    assert "step-00000012 in the mirror" in capsys.readouterr().err
    assert weights.read_bytes() == before
    for weights in Path(place.url).glob("checkpoints/*/model.safetensors"):
        weights.write_bytes(b"")
    with pytest.raises(LmprepError, match="no whole checkpoint"):
        train(recipe, tmp_path / "again", place.key)


@EVERY_STORE
def test_failed_copies_let_training_end_and_then_fail_it(
    recipe, place, tmp_path, monkeypatch, command
):
    words = ["train", recipe, "-o", tmp_path / "run", "--set", place.key, "--stop-after", 4]
    with monkeypatch.context() as patch:
        if place.url.startswith("hf"):
            patch.setattr(place.server, "failures", [503] * 1000)
        elif place.url.startswith("s3"):
            patch.setattr(
                place.server, "s3_error", lambda e: e["REQUEST_METHOD"] == "PUT" and "AccessDenied"
            )
        else:
            patch.setattr(FolderStore, "apply", lambda *_: Path("/dev/full").write_text("x"))
        assert "mirror is behind" in command(*words, fails=True).stderr
    assert StoredRun(tmp_path / "run").step == 4
    assert not place.files()
    command(*words)
    assert place.files() == files_in(tmp_path / "run")


def test_a_failed_copy_is_tried_again_before_the_next_save(
    recipe, place, tmp_path, monkeypatch, capsys
):
    apply, save, failures, copied = FolderStore.apply, Session.save, [1, 2], threading.Event()

    def flaky_apply(store, changes):
        if failures:
            raise OSError(failures.pop(), "gone")
        apply(store, changes)
        copied.set()

    def save_and_wait(session, *args):
        save(session, *args)
        assert copied.wait(60)

    monkeypatch.setattr(FolderStore, "apply", flaky_apply)
    monkeypatch.setattr(Session, "save", save_and_wait)
    train(recipe, tmp_path / "run", place.key, stop_after=1)
    assert capsys.readouterr().err.count("training goes on") == 2


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_an_unreadable_mirror_is_not_taken_for_an_empty_one(recipe, place, tmp_path):
    with pytest.raises(LmprepError, match="check the bucket's name"):
        train(recipe, tmp_path / "typo", "checkpoint.mirror=s3://buket/run")
    train(recipe, tmp_path / "run", place.key, stop_after=1)
    place.server.s3_error = lambda environ: "AccessDenied"
    with pytest.raises(LmprepError, match="cannot read the mirror"):
        train(recipe, tmp_path / "new", place.key)
    assert not (tmp_path / "new").exists()
    with pytest.raises(LmprepError, match="mirror is behind"):
        train(recipe, tmp_path / "run", place.key, stop_after=2)
    assert StoredRun(tmp_path / "run").step == 2


def test_the_list_of_withheld_documents_travels_with_the_run(recipe, place, tmp_path):
    (listed := tmp_path / "list.jsonl").write_text('{"file": "prose/train.jsonl", "row": 3}')
    keys = place.key, f"data.withhold={listed}"
    train(recipe, tmp_path / "lost", *keys, stop_after=2)
    assert verify(place.url)["ok"]
    shutil.rmtree(tmp_path / "lost")
    train(recipe, tmp_path / "restored", *keys, stop_after=2)
    [copy] = (tmp_path / "restored").glob("withheld-*.jsonl")
    assert json.loads(copy.read_text()) == json.loads(listed.read_text())
