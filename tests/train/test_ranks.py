"""Real processes under torchrun. Jobs share a start-up, which costs more than they do."""

import subprocess
import time

import pytest
import torch

from lmprep.curriculum.accounting.audit import audit
from lmprep.curriculum.accounting.balance import ledger
from lmprep.curriculum.accounting.run_folder import METRICS_NAME, StoredRun, read_log
from tests.train import own_model
from tests.train.helpers import (
    ROOT,
    assert_identical,
    events,
    losses,
    python_command,
    run_python,
    tensors,
    tiny_shards,
    train,
    train_on_ranks,
    write_recipe,
)

PADDED = {"data": {"packing": "documents", "seq_len": 40, "crop": "start"}}
CASES = {
    "muon": {"train": {"batch_size": 5, "micro_batch_size": 2}},
    "adamw-padded": PADDED | {"optimizer": {"name": "adamw"}, "train": {"batch_size": 7}},
    "muon-padded": PADDED | {"train": {"micro_batch_size": 2, "activation_checkpointing": True}},
    "bestfit": {"data": {"packing": "bestfit", "seq_len": 40}, "train": {"batch_size": 5}},
    "rank-without-rows": {"train": {"batch_size": 1}, "optimizer": {"name": "adamw"}},
    "tied-and-growing": {"model": {"family": "neon", "preset": "tiny"}},
    "carried-state": {
        "model": {"family": "trident", "preset": "tiny"},
        "data": {"packing": "streams", "stream_windows": 4},
        "train": {"batch_size": 5, "micro_batch_size": 2},
    },
}
MODES = ["ddp", "fsdp"]


def assert_same_run(run, reference):
    assert (run.progress, ledger(run.folder)) == (reference.progress, ledger(reference.folder))
    digests = [[line["data_digest"] for line in r.metrics()] for r in (run, reference)]
    assert digests[0] == digests[1]
    assert losses(run) == pytest.approx(losses(reference), abs=1e-3)
    audit(run.folder)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    """For each case and mode: steps 1-2 on one rank, 3-10 on two, and the rest on one again."""
    root = tmp_path_factory.mktemp("ranks")
    shards, jobs = tiny_shards(root / "shards"), []
    for case, tables in CASES.items():
        recipe = write_recipe(root / case, shards, **tables)
        train(recipe, root / case / "one")
        for mode in MODES:
            train(recipe, root / case / mode, stop_after=2)
            job = {"recipe": recipe, "out": root / case / mode, "stop_after": 10}
            jobs.append(job | {"overrides": [f"train.parallel={mode}", "eval.every_steps=6"]})
    for mode in MODES:
        job = {"recipe": root / "muon/recipe.toml", "overrides": [f"train.parallel={mode}"]}
        jobs.append(job | {"out": root / f"{mode}-unbroken"})
        jobs += [job | {"out": root / f"{mode}-resumed", "stop_after": step} for step in (5, None)]
    half = {"overrides": ["train.parallel=fsdp", "train.precision=bf16"], "out": root / "half"}
    train_on_ranks(2, [*jobs, job | half, job | {"dry_run": True}])
    return root


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_equal_one(on_two_ranks, case, mode):
    run = train(on_two_ranks / case / "recipe.toml", on_two_ranks / case / mode)
    one = StoredRun(on_two_ranks / case / "one")
    assert [event["ranks"] for event in events(run, "resume")] == [2, 1]
    assert_same_run(run, one)
    norms = [[line["grad_norm"] for line in r.metrics()] for r in (run, one)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-2)


@pytest.mark.parametrize("mode", MODES)
def test_resumed_equals_unbroken_on_two_ranks(on_two_ranks, mode):
    unbroken, one = (
        StoredRun(on_two_ranks / f"{mode}-unbroken"),
        StoredRun(on_two_ranks / "muon/one"),
    )
    assert_identical(StoredRun(on_two_ranks / f"{mode}-resumed"), unbroken)
    torch.testing.assert_close(tensors(unbroken), tensors(one), atol=1e-3, rtol=0)
    for source, scores in one.evaluations()[12].items():
        assert unbroken.evaluations()[12][source] == pytest.approx(scores, rel=1e-4)


def test_fsdp_in_half_precision_learns_alike_and_stores_fp32(on_two_ranks):
    half, one = StoredRun(on_two_ranks / "half"), StoredRun(on_two_ranks / "muon/one")
    assert losses(half) == pytest.approx(losses(one), abs=0.05)
    assert {weights.dtype for weights in tensors(half).values()} == {torch.float32}


def test_from_one_to_two_to_three_ranks_with_kill_9_between(tmp_path, monkeypatch):
    """The three ranks also meet a NaN and a spike that only one of them can see."""
    recipe = write_recipe(
        tmp_path,
        model={"family": own_model.FAMILY},
        train={"steps": 24, "batch_size": 5},
        optimizer={"name": "muon"},
        guard={"spike_factor": 2, "skip_steps": 2, "clip_percentile": 50, "clip_min_history": 3},
        checkpoint={"every_steps": 4},
    )
    faults = {15: "nan", 19: "spike"}
    own_model.plant(monkeypatch, recipe, faults)
    unbroken = train(recipe, tmp_path / "unbroken")
    for ranks, killed_at, saved in ((1, 6, 4), (2, 11, 8), (3, None, 24)):
        own_model.plant(monkeypatch, recipe, {killed_at: "SIGKILL"} if killed_at else faults)
        command = ["-m", "lmprep", "train", recipe, "-o", tmp_path / "run"]
        micro = f"--set=train.micro_batch_size={4 - ranks}"
        run_python(*command, micro, ranks=ranks, fails=bool(killed_at))
        assert StoredRun(tmp_path / "run").step == saved
    run = StoredRun(tmp_path / "run")
    assert [event["ranks"] for event in events(run, "resume")] == [2, 3]
    assert run.skipped == [(15, 15), (18, 19)]
    assert_same_run(run, unbroken)


def test_sigterm_to_two_ranks_saves_and_a_second_trainer_is_refused(tmp_path, command):
    recipe = write_recipe(
        tmp_path,
        model={"family": own_model.FAMILY},
        train={"steps": 10**6},
        data={"max_epochs": 10**4},
    )
    out = tmp_path / "run"
    words = python_command("-m", "lmprep", "train", recipe, "-o", out, ranks=2)
    with (tmp_path / "log").open("w") as log, subprocess.Popen(words, cwd=ROOT, stderr=log) as job:
        try:
            while len(read_log(out / METRICS_NAME)) < 3:
                assert job.poll() is None, (tmp_path / "log").read_text()
                time.sleep(0.05)
            assert "in use" in command("train", recipe, "-o", out, fails=True).stderr
        finally:
            job.terminate()  # torchrun passes it on to both ranks
    run = StoredRun(out)
    assert [(e["step"], e["reason"]) for e in events(run, "stop")] == [(run.step, "SIGTERM")]
    assert run.step == len(run.metrics()) >= 3
    last = run.step + 2
    run = train(recipe, out, stop_after=last)
    assert run.progress == train(recipe, tmp_path / "unbroken", stop_after=last).progress
    audit(out)
