"""Checkpoints are written while the run goes on, and hold the run as it was at their step."""

import threading

import pytest

from lmprep.curriculum.accounting.audit import audit
from lmprep.curriculum.accounting.run_folder import StoredRun, checkpoint_path
from lmprep.errors import LmprepError
from lmprep.train import checkpoints
from lmprep.train.guard import Guard, Rollback
from lmprep.train.saving import BackgroundSave
from tests.train import own_model
from tests.train.helpers import (
    assert_identical,
    before_step,
    events,
    run_python,
    train,
    write_recipe,
)


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(
        tmp_path,
        model={"family": own_model.FAMILY},
        guard={"spike_factor": 2, "skip_steps": 2},
        checkpoint={"every_steps": 4, "keep": 0},
    )


def before_writing(monkeypatch, step, act):
    honest = checkpoints.save_file

    def save_file(tensors, path):
        if f"step-{step:08}" in path.parent.name:
            act()
        honest(tensors, path)

    monkeypatch.setattr(checkpoints, "save_file", save_file)


def hold_save(monkeypatch, step):
    """The save of `step` writes nothing until the event is set."""
    go = threading.Event()
    before_writing(monkeypatch, step, lambda: go.wait(60) or pytest.fail("the loop was held"))
    return go


def throw(error):
    raise error


def test_a_save_holds_its_own_step_though_training_has_gone_on(recipe, tmp_path, monkeypatch):
    stopped = train(recipe, tmp_path / "stopped", stop_after=4)
    before_step(monkeypatch, 8, hold_save(monkeypatch, 4).set)
    run = train(recipe, tmp_path / "run")
    saved = StoredRun(checkpoint_path(run.folder, 4)).saved
    assert (saved.files, saved.progress) == (stopped.saved.files, stopped.saved.progress)
    assert saved.guard == stopped.saved.guard
    (mark,) = (mark for mark in saved.logs if mark.path == "metrics.jsonl")
    assert (run.folder / mark.path).read_bytes()[: mark.size].count(b"\n") == 4
    audit(run.folder)


def test_a_rollback_waits_for_the_save_that_it_returns_to(recipe, tmp_path, monkeypatch):
    own_model.plant(monkeypatch, recipe, {7: "spike"})
    go, judge = hold_save(monkeypatch, 4), Guard.judge

    def judge_and_release(*args, **options):
        if isinstance(verdict := judge(*args, **options), Rollback):
            threading.Timer(0.2, go.set).start()
        return verdict

    monkeypatch.setattr(Guard, "judge", judge_and_release)
    run = train(recipe, tmp_path / "run")
    assert [event["to_step"] for event in events(run, "rollback")] == [4]
    audit(run.folder)


@pytest.mark.parametrize(("step", "last_line"), [(4, 5), (12, 12)])
def test_a_failed_save_ends_the_run_within_a_step(recipe, tmp_path, monkeypatch, step, last_line):
    with monkeypatch.context() as patch, pytest.raises(LmprepError, match="no space left"):
        before_writing(patch, step, lambda: throw(OSError(28, "No space left on device")))
        before_step(patch, 5, own_model.await_saves)
        train(recipe, tmp_path / "run", "checkpoint.keep=1")
    run = StoredRun(tmp_path / "run")
    assert (run.step, len(run.metrics()), events(run, "finish")) == (step - 4, last_line, [])
    assert_identical(train(recipe, run.folder), train(recipe, tmp_path / "clean"))


@pytest.mark.parametrize(("error", "kept"), [(ZeroDivisionError, 4), (KeyboardInterrupt, 0)])
def test_an_error_waits_for_the_save_and_a_second_ctrl_c_drops_it(
    recipe, tmp_path, monkeypatch, error, kept
):
    go, leave = hold_save(monkeypatch, 4), BackgroundSave.__exit__
    before_step(monkeypatch, 6, lambda: throw(error))
    release = threading.Timer(0.2, go.set)
    monkeypatch.setattr(BackgroundSave, "__exit__", lambda *args: release.start() or leave(*args))
    with pytest.raises(error):
        train(recipe, tmp_path / "run")
    run = StoredRun(tmp_path / "run")
    assert run.step == kept
    assert sorted((run.folder / "checkpoints").iterdir()) == run.checkpoints()


def test_a_failed_save_reaches_two_ranks(recipe, tmp_path):
    run_python("-m", "tests.train.full_disk", recipe, tmp_path / "run", ranks=2)
    for rank in range(2):
        assert "no space left" in (tmp_path / f"rank-{rank}").read_text()
    assert StoredRun(tmp_path / "run").step == 0
