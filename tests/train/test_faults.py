"""Planted faults. After each, nothing is lost or counted twice, and the audit passes."""

import json
import shutil
import signal

import pytest
import torch

from lmprep.curriculum.accounting.audit import audit
from lmprep.curriculum.accounting.balance import ledger
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.errors import LmprepError
from tests.train import own_model
from tests.train.helpers import (
    assert_identical,
    events,
    losses,
    run_python,
    tensors,
    train,
    write_recipe,
)

STEP_TOKENS = 6 * 16


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(
        tmp_path,
        model={"family": own_model.FAMILY},
        train={"steps": 20},
        optimizer={"name": "adamw", "lr": 0.01},
        schedule={"name": "constant", "warmup_steps": 0},
        guard={"spike_factor": 2, "skip_steps": 3, "max_rollbacks": 4, "max_nonfinite_steps": 2},
        checkpoint={"every_steps": 4},
    )


@pytest.fixture
def clean(recipe, tmp_path):
    return train(recipe, tmp_path / "clean")


def assert_accounted(run, clean, skipped):
    assert [line["step"] for line in run.metrics()] == list(range(1, 21))
    assert (run.data_digest, run.skipped, run.faults()) == (clean.data_digest, skipped, [])
    steps = [step for first, last in skipped for step in range(first, last + 1)]
    assert [line["step"] for line in run.metrics() if line["loss"] is None] == steps
    sources = ledger(run.folder)["sources"].values()
    assert sum(source["sampled_tokens"] for source in sources) == 20 * STEP_TOKENS
    assert sum(source["skipped_tokens"] for source in sources) == len(steps) * STEP_TOKENS
    audit(run.folder)


def test_a_nan_step_changes_nothing_but_the_counts(recipe, clean, tmp_path, monkeypatch):
    own_model.plant(monkeypatch, recipe, {5: "nan"})
    run = train(recipe, tmp_path / "run", stop_after=4)
    before = {name: tensors(run, name) for name in ("model", "optimizer")}
    run = train(recipe, run.folder, stop_after=5)
    torch.testing.assert_close(
        {name: tensors(run, name) for name in before}, before, rtol=0, atol=0
    )
    run = train(recipe, run.folder)
    assert [(e["step"], e["reason"]) for e in events(run, "skip")] == [(5, "non_finite")]
    assert_accounted(run, clean, [(5, 5)])


def test_a_spike_rolls_back_once_and_lowers_the_rate(recipe, clean, tmp_path, monkeypatch):
    own_model.plant(monkeypatch, recipe, {13: "spike"})
    run = train(recipe, tmp_path / "run", "checkpoint.keep=1", "checkpoint.keep_best=false")
    [rollback] = events(run, "rollback")
    assert (rollback["step"], rollback["to_step"], rollback["skip"]) == (13, 8, [11, 13])
    assert [line["lr"] for line in run.metrics()] == [0.01] * 8 + [0.005] * 12
    assert losses(run)[:9] == losses(clean)[:9]
    assert_accounted(run, clean, [(11, 13)])


def test_frequent_saves_do_not_crowd_out_the_one_to_return_to(recipe, tmp_path, monkeypatch):
    own_model.plant(monkeypatch, recipe, {13: "spike"})
    saves = ["checkpoint.every_steps=1", "checkpoint.keep=1", "checkpoint.keep_best=false"]
    run = train(recipe, tmp_path / "run", *saves, stop_after=14)
    assert [event["to_step"] for event in events(run, "rollback")] == [10]
    assert len(run.checkpoints()) == 3


def test_a_rollback_survives_being_killed_before_the_next_save(recipe, tmp_path, monkeypatch):
    own_model.plant(monkeypatch, recipe, {13: "spike"})
    unbroken = train(recipe, tmp_path / "unbroken")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("lmprep.train.learner.Learner.pass_over", lambda *_: 1 / 0)
        train(recipe, tmp_path / "run")
    for step in (12, None):
        run = train(recipe, tmp_path / "run", stop_after=step)
    assert len(events(run, "rollback")) == 1
    assert_identical(run, unbroken)


def test_a_rollback_before_any_periodic_save_returns_to_the_start(
    recipe, clean, tmp_path, monkeypatch
):
    own_model.plant(monkeypatch, recipe, {6: "nan", 7: "nan", 8: "nan"})
    run = train(recipe, tmp_path / "run", "checkpoint.every_steps=0", "guard.spike_factor=")
    assert [(e["to_step"], e["skip"]) for e in events(run, "rollback")] == [(0, [5, 8])]
    assert_accounted(run, clean, [(5, 8)])


def test_a_spike_that_never_ends_gives_up(recipe, clean, tmp_path, monkeypatch, command):
    own_model.plant(monkeypatch, recipe, dict.fromkeys(range(10, 21), "spike"))
    for _ in range(2):  # a resume does not renew the tries
        failed = command("train", recipe, "-o", tmp_path / "run", fails=True)
        assert "giving up at step 14" in failed.stderr
    run = StoredRun(tmp_path / "run")
    assert [e["lr_factor"] for e in events(run, "rollback")] == [0.5, 0.25, 0.125, 0.125]
    audit(run.folder)
    monkeypatch.delenv(own_model.FAULTS)
    assert_accounted(train(recipe, run.folder), clean, [(8, 13)])


def test_a_rollback_across_an_amendment_keeps_both_plans(recipe, tmp_path, monkeypatch):
    changes = ["train.batch_size=4", "optimizer.name=muon"]
    for name in ("clean", "run"):
        train(recipe, tmp_path / name, stop_after=10)
    clean = train(recipe, tmp_path / "clean", *changes, amend=True)
    own_model.plant(monkeypatch, clean.folder, {14: "spike"})
    run = train(recipe, tmp_path / "run", *changes, "guard.skip_steps=5", amend=True)
    assert (events(run, "rollback")[0]["to_step"], run.skipped) == (8, [(10, 14)])
    assert run.data_digest == clean.data_digest
    audit(run.folder)


KILL_DURING_SAVE = """
import os, signal, sys
from lmprep.train import checkpoints
from lmprep.train import training

def save_file(tensors, path, save=checkpoints.save_file):
    save(tensors, path)
    if "step-00000008" in path.parent.name and "optimizer" in path.name:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

checkpoints.save_file = save_file
training.train_model(*sys.argv[1:])
"""


def test_kill_9_during_a_save(recipe, clean, tmp_path):
    killed = run_python("-c", KILL_DURING_SAVE, recipe, tmp_path / "run", fails=True)
    run = StoredRun(tmp_path / "run")
    assert (killed.returncode, run.step) == (-signal.SIGKILL, 4)
    assert 8 <= len(run.metrics()) <= 12  # the next save waits for this one
    audit(run.folder)
    for log in ("metrics.jsonl", "events.jsonl"):
        with (run.folder / log).open("a") as file:
            file.write('{"step": 9, "lo')
    run = train(recipe, run.folder)
    assert_identical(run, clean)
    assert_accounted(run, clean, [])
    assert [event["event"] for event in run.events()] == ["start", "resume", "finish"]
    assert sorted((run.folder / "checkpoints").iterdir()) == run.checkpoints()


@pytest.mark.parametrize("failing_save", [1, 5])
def test_a_full_disk_is_a_clear_error_and_can_be_resumed(
    recipe, clean, tmp_path, monkeypatch, failing_save
):
    from lmprep.train.checkpoints import save_file

    calls = []

    def save(tensors, path):
        calls.append(path)
        if len(calls) == failing_save:
            raise OSError(28, "No space left on device")
        save_file(tensors, path)

    monkeypatch.setattr("lmprep.train.checkpoints.save_file", save)
    with pytest.raises(LmprepError, match="no space left"):
        train(recipe, tmp_path / "run")
    assert_identical(train(recipe, tmp_path / "run"), clean)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flip": flip,
    "cut": lambda p: p.write_bytes(p.read_bytes()[:-9]),
    "gone": lambda p: p.unlink(),
}


@pytest.mark.parametrize(
    ("name", "damage"),
    [("model.safetensors", "flip"), ("optimizer.safetensors", "cut"), ("manifest.json", "gone")],
)
def test_a_corrupt_latest_checkpoint_falls_back_loudly(
    recipe, clean, tmp_path, command, name, damage
):
    run = train(recipe, tmp_path / "run", stop_after=10)
    DAMAGE[damage](run.checkpoint / name)
    assert [name in fault for fault in run.faults()] == [True]
    done = command("train", recipe, "-o", run.folder)
    assert "step-00000010 is damaged" in done.stderr and "step-00000008" in done.stderr
    run = StoredRun(run.folder)
    assert [(e["step"], e["to_step"]) for e in events(run, "damaged_checkpoint")] == [(10, 8)]
    assert_identical(run, clean)
    assert_accounted(run, clean, [])


def test_a_run_with_no_whole_checkpoint_is_not_started_again(recipe, clean):
    for checkpoint in clean.checkpoints():
        flip(checkpoint / "model.safetensors")
    with pytest.raises(LmprepError, match="no whole checkpoint"):
        train(recipe, clean.folder)


@pytest.mark.parametrize("log", ["metrics.jsonl", "events.jsonl"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_checkpoints_vouch_for_the_logs(clean, log, damage):
    DAMAGE[damage](clean.folder / log)
    assert [log in fault for fault in clean.faults()] == [True]


def test_a_deleted_latest_checkpoint_is_noticed(recipe, clean, tmp_path, capsys):
    run = train(recipe, tmp_path / "run", stop_after=10)
    shutil.rmtree(run.checkpoint)
    assert run.faults() == [f"{run.checkpoint} is missing"]
    assert_identical(train(recipe, run.folder), clean)
    assert "step-00000010 is missing" in capsys.readouterr().err


def test_a_run_that_ends_on_broken_weights_fails(recipe, tmp_path, command):
    flags = ["--set=optimizer.lr=1e30", "--set=train.steps=3"]
    failed = command("train", recipe, "-o", tmp_path / "run", *flags, fails=True)
    assert "without a usable model" in failed.stderr


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_the_step_that_it_falls_in(
    recipe, clean, tmp_path, monkeypatch, command, name
):
    own_model.plant(monkeypatch, recipe, {7: name})
    handler = signal.getsignal(signal.Signals[name])
    stopped = command("train", recipe, "-o", tmp_path / "run", "--json", fails=True)
    assert stopped.exit_code == 128 + signal.Signals[name]
    assert json.loads(stopped.stdout)["steps"] == StoredRun(tmp_path / "run").step == 7
    assert signal.getsignal(signal.Signals[name]) == handler
    assert_identical(train(recipe, tmp_path / "run"), clean)
