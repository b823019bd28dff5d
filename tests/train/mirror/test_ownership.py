"""`checkpoint.mirror`: a place is written only by its own run, and keeps what is not lmprep's."""

import json
import shutil
from pathlib import Path

import pytest

from lmprep.curriculum.accounting.audit import audit
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.errors import LmprepError
from lmprep.train.mirror import background
from lmprep.train.training import train_model
from tests.train.helpers import (
    train,
)
from tests.train.mirror.helpers import EVERY_STORE, SECRET, files_in, put_back, steps_in

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("place", ["hf"], indirect=True)
def test_a_repository_is_made_private_and_a_public_one_refused(recipe, place, tmp_path):
    place.server.private = False
    with pytest.raises(LmprepError, match="is public"):
        train(recipe, tmp_path / "run", place.key)
    created = place.server.created[0]
    assert created.get("private") or created["visibility"] == "private"
    assert not place.files()


def test_another_recipe_is_refused_and_nothing_is_written(recipe, place, tmp_path):
    first = "optimizer.weight_decay=0.25"
    train(recipe, tmp_path / "run", place.key, first, stop_after=2)
    before, out = place.files(), tmp_path / "new"
    for change in ("seed=5", "train.steps=13", "optimizer.lr=0.5", "guard.z_loss=0.1"):
        with pytest.raises(LmprepError, match=f"does not resume:\n  {change.split('=')[0]}"):
            train(recipe, out, place.key, first, change)
    with pytest.raises(LmprepError, match=r"optimizer\.weight_decay"):
        train(recipe, out, place.key)
    with pytest.raises(LmprepError, match="to repeat that run"):
        train(tmp_path / "run/recipe.toml", out)
    assert (place.files(), out.exists()) == (before, False)
    amended = [place.key, "train.steps=4", "train.micro_batch_size=2"]
    train(recipe, out, *amended, amend=True, stop_after=3)
    shutil.rmtree(out)
    assert train(recipe, out, *amended).step == 4


def test_a_mirror_is_not_written_by_another_run_or_an_older_folder(recipe, place, tmp_path):
    train(recipe, tmp_path / "other", stop_after=1)
    train(recipe, tmp_path / "old", place.key, stop_after=2)
    train(recipe, tmp_path / "new", place.key, stop_after=4)
    shutil.copytree(tmp_path / "old", tmp_path / "copy")
    shutil.copy(tmp_path / "new/manifest.json", tmp_path / "copy")  # as if taken while it trained
    before = place.files()
    for folder, message in {"other": "another run", "old": "gone on", "copy": "gone on"}.items():
        with pytest.raises(LmprepError, match=message):
            train(recipe, tmp_path / folder, place.key)
    assert place.files() == before


@EVERY_STORE
def test_a_place_that_holds_other_things_is_refused(recipe, place, tmp_path):
    if place.url.startswith("hf"):
        place.server.created.append({})
    for name in ("checkpoints/step-00000002/model.safetensors", "manifest.json", ".lmprep-lock"):
        put_back(place, {name: b"mine"}, tmp_path / "state")
        before = place.files()
        with pytest.raises(LmprepError, match="to an empty place"):
            train(recipe, tmp_path / "run", place.key)
        assert place.files() == before


def test_the_users_files_and_milestones_stay_in_a_mirror(recipe, place, tmp_path):
    out, keys = tmp_path / "run", [place.key, "checkpoint.milestone_steps=4", "guard.spike_factor="]
    train(recipe, out, *keys, stop_after=6)
    note = Path(place.url, "checkpoints/step-00000006/notes.txt")
    note.write_text("mine")
    shutil.rmtree(out / "checkpoints/step-00000004")
    train(recipe, out, *keys)
    assert list(note.parent.iterdir()) == [note]
    assert steps_in(place.files()) == [4, 6, 8, 12]
    audit(Path(place.url, "checkpoints/step-00000004"), shards=recipe.parent / "shards")


def test_a_mirror_does_not_follow_a_folder_that_is_being_deleted(
    recipe, place, tmp_path, monkeypatch
):
    train(recipe, tmp_path / "run", place.key, stop_after=4)
    before, take = place.files(), background.take_snapshot

    def take_and_lose(run, snapshot):
        take(run, snapshot)
        (snapshot / "metrics.jsonl").unlink()

    monkeypatch.setattr(background, "take_snapshot", take_and_lose)
    with pytest.raises(LmprepError, match="run folder is damaged"):
        train(recipe, tmp_path / "run", place.key, stop_after=6)
    assert place.files() == before


def test_dry_runs_and_branches_leave_the_parents_mirror_alone(recipe, place, tmp_path):
    parent = train(recipe, tmp_path / "run", place.key, stop_after=2).folder
    before, out = place.files(), tmp_path / "branch"
    train_model(recipe, parent, overrides=[place.key], dry_run=True)
    plain = train(recipe, tmp_path / "plain", from_checkpoint=parent, stop_after=3)
    assert plain.curriculum.recipe.checkpoint.mirror is None
    for weights_only in (False, True):
        with pytest.raises(LmprepError, match="mirror of its own"):
            train(recipe, out, place.key, from_checkpoint=parent, weights_only=weights_only)
    assert place.files() == before
    shutil.rmtree(place.url)
    with pytest.raises(LmprepError, match="mirror of its own"):
        train(recipe, out, place.key, from_checkpoint=parent)

    own = f"checkpoint.mirror={tmp_path / 'own'}"
    train(recipe, out, own, from_checkpoint=parent, stop_after=3)
    shutil.rmtree(out)
    shutil.rmtree(parent)
    assert train(recipe, out, own, from_checkpoint=parent, stop_after=4).step == 4


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_credentials_are_never_stored_or_shown(recipe, place, tmp_path, command):
    key = f"checkpoint.mirror=s3://id:{SECRET}@bucket/a/run?token={SECRET}"
    out, export = tmp_path / "run", tmp_path / "export"
    shown = [
        command("plan", recipe, "--set", key),
        command("train", recipe, "-o", out, "--set", key, "--stop-after", 1),
        command("export", out, "--format", "safetensors", "-o", export),
        command("plan", recipe, "--set", key.replace("s3:", "gs:"), fails=True),
    ]
    assert "neither used nor stored" in shown[1].stderr
    assert not any("s3cr3t" in result.output for result in shown)
    assert not any(b"s3cr3t" in content for content in place.files().values())
    assert not any(b"bucket" in content for content in files_in(export).values())
    assert StoredRun(out).curriculum.recipe.checkpoint.mirror == place.url


def test_the_key_is_checked_and_not_stored_while_unset(recipe, tmp_path):
    out = tmp_path / "run"
    for wrong in ("hf://tiny", "hf://datasets/me/tiny", "s3://", "https://host/x", "7"):
        with pytest.raises(LmprepError, match=r"checkpoint\.mirror: should be"):
            train(recipe, out, f"checkpoint.mirror={wrong}")
    with pytest.raises(LmprepError, match="outside each other"):
        train(recipe, out, f"checkpoint.mirror={out / 'copy'}")
    stored = json.loads(files_in(train(recipe, out, stop_after=0).folder)["manifest.json"])
    assert "mirror" not in stored["curriculum"]["recipe"]["checkpoint"]
    train(recipe, out, "checkpoint.mirror=beside", stop_after=0)
    assert files_in(recipe.parent / "beside") == files_in(out)
