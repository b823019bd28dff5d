"""A run refuses tokens, origins, logs and checkpoints other than those that it recorded."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

import lmprep
from lmprep import LmprepError
from lmprep.curriculum.accounting.run_folder import StoredRun, checkpoint_path
from lmprep.curriculum.accounting.run_logs import UNDONE_NAME, read_log
from lmprep.storage import manifests
from tests.shards.helpers import flip_byte, folder_bytes, make_shards, random_texts
from tests.train import own_model
from tests.train.helpers import before_step, train, write_recipe

STORED = Path(__file__).parents[1] / "stored/v1"


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path, model={"family": own_model.FAMILY}, checkpoint={"every_steps": 2})


@pytest.fixture
def run(recipe, tmp_path):
    return train(recipe, tmp_path / "run", stop_after=4).folder


def zero_half(path):
    """Its size and its time of modification stay as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(before.st_size // 2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_damaged_tokens_are_refused_before_anything_is_written(recipe, run, tmp_path):
    before = folder_bytes(run)
    for path in tmp_path.glob("shards/*/*.bin"):
        zero_half(path)
    for command in (
        lambda: train(recipe, run),
        lambda: train(recipe, tmp_path / "new"),
        lambda: lmprep.evaluate(run),
        lambda: lmprep.open_stream(run),
        lambda: lmprep.open_stream(recipe),
    ):
        with pytest.raises(LmprepError, match=r"\.bin has changed"):
            command()
    assert folder_bytes(run) == before and not (tmp_path / "new").exists()


def test_a_damaged_tokenizer_is_refused_before_the_first_step(tmp_path):
    stored = shutil.copytree(STORED, tmp_path / "v1")
    flip_byte(stored / "bin/tokenizer/tokenizer.model")
    with pytest.raises(LmprepError, match=r"tokenizer\.model has changed"):
        train(stored / "gpt.toml", stored / "gpt-run")
    assert folder_bytes(stored / "gpt-run") == folder_bytes(STORED / "gpt-run")


def test_a_save_does_not_read_the_manifests_of_the_earlier_ones(recipe, tmp_path, monkeypatch):
    read, honest = [], manifests._read_json
    monkeypatch.setattr(manifests, "_read_json", lambda path: read.append(path) or honest(path))
    run = train(recipe, tmp_path / "run", "checkpoint.milestone_steps=1")
    assert len(run.checkpoints()) >= 12
    assert read.count(checkpoint_path(run.folder, 1) / "manifest.json") == 1


@pytest.mark.parametrize(
    ("first", "kept"),
    [
        ("checkpoint.keep=0", [0, 2, 4, 6, 12]),
        ("checkpoint.milestone_steps=4", [4, 12]),
        ("train.steps=6", [6, 12]),
    ],
)
def test_what_was_saved_to_be_kept_stays(tmp_path, first, kept):
    saves = {"every_steps": 2, "keep": 1, "keep_best": False, "milestone_steps": 0}
    model, schedule = {"family": own_model.FAMILY}, {"name": "constant"}
    recipe = write_recipe(tmp_path, model=model, schedule=schedule, checkpoint=saves)
    train(recipe, tmp_path / "run", first, stop_after=6)
    run = train(recipe, tmp_path / "run", amend=True)
    assert run.checkpoints() == [checkpoint_path(run.folder, step) for step in kept]


def test_tokens_damaged_while_it_trains_reach_no_checkpoint(recipe, run, tmp_path, monkeypatch):
    before_step(monkeypatch, 7, lambda: zero_half(min(tmp_path.glob("shards/*/train*.bin"))))
    with pytest.raises(LmprepError, match=r"\.bin has changed"):
        train(recipe, run)
    assert StoredRun(run).step == 6


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_token_file_is_hashed_once(recipe, tmp_path, monkeypatch, has_cache):
    monkeypatch.setenv("LMPREP_CACHE", str(tmp_path / "cache" if has_cache else recipe))
    hashed, honest = [], manifests.hash_file
    monkeypatch.setattr(manifests, "hash_file", lambda path: hashed.append(path) or honest(path))
    time.sleep(0.05)  # a file that has only just been written gets no receipt
    for step in (2, 4):
        run = train(recipe, tmp_path / "run", stop_after=step)
    if has_cache:
        lmprep.evaluate(run.folder)
        for rank in range(2):
            lmprep.open_stream(recipe, rank, 2)
    token_files = sorted(tmp_path.glob("shards/*/*.bin"))
    assert sorted(path for path in hashed if path.suffix == ".bin") == token_files


def test_origins_are_checked_when_read_and_pinned_by_the_run(tmp_path):
    texts, shards = random_texts(60, 1, words=16), tmp_path / "shards"
    recipe = write_recipe(tmp_path, make_shards(shards, {"a": texts}), train={"steps": 2})
    run = train(recipe, tmp_path / "run").folder
    expected = lmprep.trace_step(run, 1)
    origins = next(shards.glob("a/*.origins"))
    origins.write_bytes(origins.read_bytes().replace(b"train.jsonl", b"other.jsonl"))
    for read in (lambda: lmprep.trace_step(run, 1), lambda: list(lmprep.documents(shards))):
        with pytest.raises(LmprepError, match=f"{origins.name} has changed"):
            read()
    shifted = make_shards(tmp_path / "shifted", {"a": ["", *texts]})
    train(recipe, run, shards=shifted)  # the tokens are the same, and the pin stays
    for command in (
        lambda: lmprep.trace_document(run, "a/train.jsonl", 3),
        lambda: lmprep.audit(run),
    ):
        with pytest.raises(LmprepError, match="other input files or rows"):
            command()
    longer = make_shards(tmp_path / "longer", {"a": [*texts, "more"]}, format="pt", seq_len=16)
    assert lmprep.trace_step(run, 1, shards=longer) == expected


def flatter(log):
    lines = [json.dumps(line | {"loss": 0.01}) + "\n" for line in read_log(log)]
    log.write_text("".join(lines))


def repeat_a_step(log):
    log.write_text(log.read_text() + json.dumps(read_log(log)[0] | {"loss": 0.01}) + "\n")


@pytest.mark.parametrize("edit", [Path.unlink, flatter, repeat_a_step])
def test_a_changed_log_is_never_taken_in(recipe, run, tmp_path, edit):
    edit(run / "metrics.jsonl")
    for command in (
        lambda: lmprep.audit(run),
        lambda: train(recipe, run),
        lambda: lmprep.verify(run),
        lambda: lmprep.report(run, tmp_path / "report.html"),
    ):
        with pytest.raises(LmprepError, match=r"metrics\.jsonl (is missing|has changed)"):
            command()
    lmprep.export_model(run, tmp_path / "model", format="safetensors")
    assert all(b": 0.01," not in text for text in folder_bytes(tmp_path / "model").values())
    train(recipe, tmp_path / "new", from_checkpoint=checkpoint_path(run, 4))
    assert lmprep.audit(tmp_path / "new") == lmprep.plan(recipe)


def test_a_log_edited_while_it_trains_is_noticed(recipe, run, monkeypatch):
    before_step(monkeypatch, 6, lambda: flip_byte(run / "metrics.jsonl", -30))
    with pytest.raises(LmprepError, match=r"metrics\.jsonl has changed"):
        train(recipe, run, stop_after=8)
    assert [Path(fault.split()[0]).name for fault in StoredRun(run).faults()] == ["metrics.jsonl"]


@pytest.mark.parametrize(
    "lost", ["optimizer.safetensors", "model.safetensors", "manifest.json", ""]
)
def test_only_a_resume_goes_back_from_a_damaged_checkpoint(recipe, run, tmp_path, command, lost):
    latest, earlier, log = (
        checkpoint_path(run, 4),
        checkpoint_path(run, 2),
        StoredRun(run).metrics(),
    )
    (Path.unlink if lost else shutil.rmtree)(latest / lost)
    for words in (["eval"], ["export", "--format", "safetensors", "-o", tmp_path / "model"]):
        if lost == "optimizer.safetensors":
            assert json.loads(command(*words, run, "--json").stdout)["step"] == 4
        else:
            assert f"name {earlier}" in command(*words, run, fails=True).stderr
    for words in (["audit"], ["train", recipe, "-o", tmp_path / "new", "--from"]):
        assert f"name {earlier}" in command(*words, run, fails=True).stderr
    assert lmprep.audit(earlier)["steps"] == 2
    assert train(recipe, run, stop_after=4).faults() == []
    assert read_log(run / UNDONE_NAME) == log[2:]


@pytest.mark.parametrize("step", [2, 4, 6])
@pytest.mark.parametrize("kin", ["stranger", "copy"])
def test_another_runs_checkpoint_is_refused(recipe, tmp_path, kin, step):
    run, other = train(recipe, tmp_path / "run", stop_after=0).folder, tmp_path / "other"
    if kin == "copy":
        shutil.copytree(run, other)
    train(recipe, run, stop_after=4)
    train(recipe, other, "guard.clip_norm=0.01", stop_after=6)
    shutil.rmtree(intruder := checkpoint_path(run, step), ignore_errors=True)
    shutil.copytree(checkpoint_path(other, step), intruder)
    commands = [lambda: train(recipe, run), lambda: lmprep.verify(run)]
    for command in commands + [lambda: lmprep.sample(run)] * (step >= 4):
        with pytest.raises(LmprepError, match=f"{intruder.name} was saved by another run"):
            command()


def test_version_1_runs_are_checked_against_the_hashes_that_they_have(tmp_path):
    stored = shutil.copytree(STORED, tmp_path / "v1")
    shutil.rmtree(stored / "gpt-run/checkpoints")
    shutil.copytree(stored / "mamba-run/checkpoints", stored / "gpt-run/checkpoints")
    flatter(stored / "neon-run/metrics.jsonl")
    zero_half(next(stored.glob("bytes/a/train*.bin")))
    faults = {"gpt": "another run", "neon": "jsonl has changed", "trident": "bin has changed"}
    for family, fault in faults.items():
        with pytest.raises(LmprepError, match=fault):
            train(stored / f"{family}.toml", stored / f"{family}-run")
    before = folder_bytes(stored / "mamba-run")
    train(stored / "mamba.toml", stored / "mamba-run", stop_after=4)
    assert folder_bytes(stored / "mamba-run") == before
