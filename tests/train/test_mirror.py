"""`checkpoint.mirror`: a run that loses its disk ends as an unbroken one does."""

import json
import random
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from lmprep.curriculum.accounting.audit import audit
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.errors import LmprepError
from lmprep.storage.stores import FileChange, FolderStore, HubStore, open_store
from lmprep.train.mirror import background
from lmprep.train.session import Session
from lmprep.train.training import train_model
from tests.prep.servers import s3_server
from tests.train import own_model
from tests.train.helpers import (
    assert_identical,
    events,
    run_python,
    tiny_shards,
    train,
    train_on_ranks,
    write_recipe,
)
from tests.train.hub_server import hub_server

pytestmark = pytest.mark.slow

SECRET = "dummy/s3cr3t"
EVERY_STORE = pytest.mark.parametrize("place", ["folder", "s3", "hf"], indirect=True)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """Saves every second step, prunes, and with `spike` goes back from step 9 to step 4."""
    folder = tmp_path_factory.mktemp("mirrored")
    return write_recipe(
        folder,
        tiny_shards(folder / "shards"),
        model={"family": own_model.FAMILY, "dropout": 0.1},
        optimizer={"name": "adamw", "lr": 0.01},
        guard={"spike_factor": 2, "skip_steps": 4},
        checkpoint={"every_steps": 2, "keep": 1, "keep_best": False},
    )


@pytest.fixture
def spike(recipe, monkeypatch):
    own_model.plant(monkeypatch, recipe, {9: "spike"})


@pytest.fixture
def place(request, tmp_path, monkeypatch):
    """An empty place, with `key` to mirror to it, and `files()` to read it behind lmprep's back."""
    kind = getattr(request, "param", "folder")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LMPREP_RETRY_SECONDS", "0")
    monkeypatch.setattr(background, "FIRST_PAUSE_SECONDS", 0.01)

    def described(url, files, server=None):
        return SimpleNamespace(url=url, key=f"checkpoint.mirror={url}", files=files, server=server)

    if kind == "folder":
        yield described(str(tmp_path / "mirror"), lambda: files_in(tmp_path / "mirror"))
    elif kind == "hf":
        with hub_server(monkeypatch) as server:
            yield described("hf://me/tiny", lambda: dict(server.files), server)
    else:
        with s3_server() as server:
            bucket = empty_bucket(server, tmp_path, monkeypatch)

            def files():
                return {
                    name.removeprefix("a/run/"): bucket.keys[name].value for name in bucket.keys
                }

            yield described("s3://bucket/a/run", files, server)


def empty_bucket(server, tmp_path, monkeypatch):
    from moto.s3.models import s3_backends

    for name in "AWS_PROFILE", "AWS_ENDPOINT_URL_S3":
        monkeypatch.delenv(name, raising=False)
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    s3 = s3_backends["123456789012"]["aws"]
    s3.reset()
    return s3.create_bucket("bucket", "us-east-1")


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lmprep-lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def steps_in(files):
    return sorted(
        {int(path.split("/")[1][5:]) for path in files if path.startswith("checkpoints/")}
    )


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


def put_back(place, files, scratch):
    changes = [FileChange(path, None) for path in place.files().keys() - files.keys()]
    scratch.mkdir(exist_ok=True)
    for number, (path, content) in enumerate(files.items() - place.files().items()):
        (scratch / str(number)).write_bytes(content)
        changes.append(FileChange(path, scratch / str(number)))
    if changes:
        open_store(place.url).apply(changes)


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
