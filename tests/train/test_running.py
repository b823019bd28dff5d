import json
import shutil

import pytest
import torch

from lmprep.curriculum.accounting.audit import audit
from lmprep.curriculum.accounting.balance import ledger
from lmprep.curriculum.accounting.run_folder import StoredRun, checkpoint_step
from lmprep.curriculum.planning.prepare import plan
from lmprep.curriculum.stream import open_stream
from lmprep.errors import LmprepError
from lmprep.storage.files import locked
from lmprep.train.checkpoints import load_model
from lmprep.train.training import train_model
from tests.shards.helpers import make_shards
from tests.train import own_model
from tests.train.helpers import assert_identical, events, losses, tensors, train, write_recipe


def steps_kept(run):
    return [checkpoint_step(path) for path in run.checkpoints()]


def rates(run):
    return [line["lr"] for line in run.metrics()]


@pytest.mark.parametrize(
    "name", ["muon", "adamw", "adafactor", "adam8bit", "layerwise_sgd", "auto"]
)
def test_resumed_three_times_equals_unbroken_and_the_loss_falls(tmp_path, name):
    if name == "adam8bit":
        pytest.importorskip("bitsandbytes")
    optimizer = {"name": name} if name == "muon" else {"name": name, "lr": 0.02}
    recipe = write_recipe(tmp_path, optimizer=optimizer, guard={"z_loss": 1e-4})
    unbroken = train(recipe, tmp_path / "unbroken")
    for step in (1, 5, 8, None):
        resumed = train(recipe, tmp_path / "resumed", stop_after=step)
        assert resumed.step == (step or 12)
    assert_identical(resumed, unbroken)
    before, after = unbroken.evaluations()[0], unbroken.evaluations()[12]
    assert all(after[source]["loss"] < before[source]["loss"] - 0.5 for source in ("prose", "code"))


@pytest.mark.parametrize(
    "tables",
    [
        {"model": {"family": own_model.FAMILY, "dropout": 0.5}, "train": {"micro_batch_size": 4}},
        {"guard": {"clip_percentile": 10, "clip_min_history": 2, "clip_max_history": 4}},
        {"train": {"precision": "bf16"}},
        {"train": {"precision": "fp16"}},
        {"model": {"family": "neon", "preset": "tiny"}},
        {
            "model": {"family": "trident", "preset": "tiny"},
            "data": {"packing": "streams", "stream_windows": 4},
            "train": {"micro_batch_size": 4},
        },
    ],
    ids=["dropout", "percentile", "bf16", "fp16", "growth", "carried-state"],
)
def test_all_other_state_survives_a_resume(tmp_path, tables):
    recipe = write_recipe(tmp_path, **tables)
    for step in (6, 9, None):
        resumed = train(recipe, tmp_path / "resumed", stop_after=step)
    assert_identical(resumed, train(recipe, tmp_path / "unbroken"))
    assert losses(resumed)[-1] < losses(resumed)[0]


def test_the_trainer_equals_a_plain_loop_on_padded_rows(tmp_path):
    recipe = write_recipe(
        tmp_path,
        model={"family": own_model.FAMILY},
        data={"packing": "documents", "seq_len": 48, "crop": "start"},
        train={"micro_batch_size": 4},
        optimizer={
            "name": "adamw",
            "lr": 0.01,
            "weight_decay": 0,
            "betas": [0.8, 0.9],
            "eps": 0.01,
        },
        schedule={"name": "constant", "warmup_steps": 4},
        guard={"clip_norm": 0.95, "z_loss": 0.01},
    )
    run = train(recipe, tmp_path / "run", "checkpoint.keep=0")
    model = load_model(run.checkpoints()[0], torch.device("cpu"))[0]
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.9), eps=0.01, weight_decay=0)
    expected, norms = [], []
    for batch in open_stream(recipe):
        real = batch.target_ids != -100
        logits = model.net(batch.input_ids)[real]
        loss = torch.nn.functional.cross_entropy(logits, batch.target_ids[real])
        (loss + 0.01 * logits.logsumexp(-1).square().mean()).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.95)))
        optimizer.param_groups[0]["lr"] = 0.01 * min(batch.step / 4, 1)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert min(norms) < 0.95 < max(norms)
    assert losses(run) == pytest.approx(expected, abs=1e-5)
    assert [line["grad_norm"] for line in run.metrics()] == pytest.approx(norms, abs=1e-5)
    torch.testing.assert_close(tensors(run), model.state_dict())
    assert run.progress.tokens == plan(recipe)["tokens"] < 12 * 6 * 48


@pytest.mark.parametrize("packing", ["windows", "documents"])
@pytest.mark.parametrize("override", ["micro_batch_size=4", "activation_checkpointing=true"])
def test_ways_to_save_memory_equal_one_large_batch(tmp_path, packing, override):
    recipe = write_recipe(tmp_path, data={"packing": packing, "seq_len": 40, "crop": "start"})
    whole, parts = train(recipe, tmp_path / "a"), train(recipe, tmp_path / "b", f"train.{override}")
    assert parts.data_digest == whole.data_digest
    assert losses(parts) == pytest.approx(losses(whole), abs=1e-4)


def test_a_cpu_takes_a_large_batch_in_parts_unless_told_otherwise(tmp_path, monkeypatch):
    rows, forward = [], own_model.Model.forward
    monkeypatch.setattr(
        own_model.Model, "forward", lambda self, ids: rows.append(len(ids)) or forward(self, ids)
    )
    tables = {"train": {"steps": 1, "batch_size": 1500}, "eval": {"windows": 0}}
    recipe = write_recipe(tmp_path, model={"family": own_model.FAMILY}, **tables)
    train(recipe, tmp_path / "unset")
    train(recipe, tmp_path / "set", "train.micro_batch_size=1500")
    assert rows[-3:] == [16384 // 16, 1500 - 1024, 1500]


@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_blocks_are_really_run(tmp_path, monkeypatch, recompute):
    calls = []

    def backend(graph, inputs):  # stands in for Inductor, which takes a minute to warm up
        return lambda *args: calls.append(1) or graph(*args)

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda f, mode, real=torch.compile: real(f, backend=backend)
    )
    settings = {"steps": 3, "activation_checkpointing": recompute}
    recipe = write_recipe(tmp_path, model={"family": own_model.FAMILY}, train=settings)
    compiled = train(recipe, tmp_path / "compiled", "train.compile=true", "eval.windows=0")
    assert len(calls) == 3 * 2 * (1 + recompute)
    assert_identical(compiled, train(recipe, tmp_path / "eager"))


def test_rows_carry_their_state_from_step_to_step(tmp_path):
    recipe = write_recipe(
        tmp_path,
        model={"family": "trident", "preset": "tiny"},
        data={"packing": "streams", "stream_windows": 4},
        train={"steps": 8, "micro_batch_size": 4},
        optimizer={"name": "adamw", "lr": 0.0},
    )
    run = train(recipe, tmp_path / "run")
    model, state, expected = load_model(run.folder, torch.device("cpu"))[0], None, []
    for batch in open_stream(recipe):
        output = model(batch.input_ids, batch.target_ids, None if batch.resets.all() else state)
        state = output.state
        expected.append(output.loss_sum.item() / batch.target_ids.numel())
    assert losses(run) == pytest.approx(expected, abs=1e-5)
    saved = [tensor for _, tensor in sorted(tensors(run, "carry").items())]
    torch.testing.assert_close(saved, state, atol=1e-4, rtol=0)


def test_the_command_reports_the_planned_ledger_and_logs_the_last_step(tmp_path, command):
    recipe = write_recipe(tmp_path, log={"every_steps": 5}, data={"warn_epochs": 0.01})
    done = command("train", recipe, "-o", tmp_path / "run", "--json")
    result, run = json.loads(done.stdout), StoredRun(tmp_path / "run")
    assert result["ledger"] == plan(recipe)
    assert result["eval_after"]["code"]["loss"] < result["eval_before"]["code"]["loss"]
    assert [line["step"] for line in run.metrics()] == [5, 10, 12]
    assert "step 10/12  loss" in done.stderr and "'code' has reached 0.01 epochs" in done.stderr
    drawn = sum(line["draws"]["code"] for line in run.metrics())
    assert drawn == result["ledger"]["sources"]["code"]["sampled_windows"]
    assert run.faults() == []
    audit(run.folder)
    again = command("train", recipe, "-o", run.folder)
    assert "nothing to do" in again.stderr and "12 of 12 steps" in again.stdout


def test_an_epochs_budget_ends_on_its_short_step(tmp_path):
    recipe = write_recipe(tmp_path, train={"epochs": 1, "batch_size": 999, "micro_batch_size": 400})
    run = train(recipe, tmp_path / "run", "model.layers=1")
    assert run.progress.tokens == plan(recipe)["tokens"] < run.step * 999 * 16
    audit(run.folder)


def test_a_changed_plan_needs_amend_and_joins_the_new_curve(tmp_path):
    schedule = {"name": "cosine", "warmup_steps": 2}
    recipe = write_recipe(tmp_path, schedule=schedule, optimizer={"lr": 0.02})
    before = train(recipe, tmp_path / "run", stop_after=6).metrics()
    with pytest.raises(LmprepError, match=r"train\.steps.*--amend"):
        train(recipe, tmp_path / "run", "train.steps=20")
    changes = ["train.steps=20", "train.batch_size=4", "phase[0].weights={code=1}"]
    train(recipe, tmp_path / "run", *changes, amend=True, stop_after=9)
    run = train(recipe, tmp_path / "run", *changes, "checkpoint.every_steps=7")
    assert run.metrics()[:6] == before and run.progress.tokens == (6 * 6 + 14 * 4) * 16
    planned = train(recipe, tmp_path / "planned", "train.steps=20")
    assert rates(run)[6:] == pytest.approx(rates(planned)[6:])
    assert rates(run)[6:] == sorted(set(rates(run)[6:]), reverse=True)
    assert [event["step"] for event in events(run, "amend")] == [6]
    audit(run.folder)


def test_a_branch_with_the_same_recipe_ends_where_its_parent_does(tmp_path):
    recipe = write_recipe(tmp_path, checkpoint={"every_steps": 5})
    parent = train(recipe, tmp_path / "parent")
    start = parent.folder / "checkpoints/step-00000005"
    for step in (8, None):  # a requeued job repeats its command
        child = train(recipe, tmp_path / "child", from_checkpoint=start, stop_after=step)
    torch.testing.assert_close(tensors(child), tensors(parent), rtol=0, atol=0)
    assert child.progress == parent.progress
    with pytest.raises(LmprepError, match="did not start from"):
        train(recipe, parent.folder, from_checkpoint=child.folder)


@pytest.mark.parametrize("inherit", [True, False])
def test_an_anneal_falls_from_the_parents_rate_over_the_remaining_steps(tmp_path, inherit):
    stable = {"name": "constant", "warmup_steps": 3}
    recipe = write_recipe(tmp_path, optimizer={"name": "adamw", "lr": 0.01}, schedule=stable)
    parent = train(recipe, tmp_path / "parent")
    changes = ["train.steps=16", "schedule.name=linear", "schedule.min_lr_ratio=0.2"]
    changes += ["phase[0].weights={prose=1}", f"optimizer.inherit_state={json.dumps(inherit)}"]
    child = train(recipe, tmp_path / "child", *changes, from_checkpoint=parent.folder)
    assert rates(child) == pytest.approx([0.01, 0.008, 0.006, 0.004])
    assert tensors(child, "optimizer")["norm.weight/step"] == (16 if inherit else 4)
    assert child.progress.tokens == 16 * 6 * 16
    audit(child.folder)


def test_weights_only_starts_a_new_ledger_and_refuses_what_does_not_fit(tmp_path):
    recipe = write_recipe(tmp_path)
    parent = train(recipe, tmp_path / "parent")
    options = {"from_checkpoint": parent.folder, "weights_only": True}
    child = train(recipe, tmp_path / "child", "seed=5", "data.seq_len=8", stop_after=0, **options)
    torch.testing.assert_close(tensors(child), tensors(parent), rtol=0, atol=0)
    assert (child.step, child.progress.tokens, tensors(child, "optimizer")) == (0, 0, {})
    with pytest.raises(LmprepError, match=r"do not fit the model: .* is \[257, 32\], not"):
        train(recipe, tmp_path / "wide", "model.width=64", **options)


def test_a_dry_run_saves_and_resumes_and_leaves_nothing(tmp_path, command):
    recipe = write_recipe(tmp_path)
    run = train(recipe, tmp_path / "run", stop_after=3)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for out, steps in (([], 4), (["-o", tmp_path / "new"], 4), (["-o", run.folder], 7)):
        done = command("train", recipe, "--dry-run", *out)
        assert "Resuming" in done.stderr and f"Dry run passed: {steps} of 12" in done.stdout
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_retention_keeps_the_last_the_best_and_milestones(tmp_path, monkeypatch):
    held_out = iter([9, 5, 1, 4, 3, 2, 2])  # at steps 0, 2, 4...
    monkeypatch.setattr(
        "lmprep.train.session.evaluate_model", lambda *_, **__: {"code": {"loss": next(held_out)}}
    )
    recipe = write_recipe(tmp_path, checkpoint={"every_steps": 2, "keep": 1, "milestone_steps": 5})
    notes = train(recipe, tmp_path / "run", stop_after=2).checkpoint / "notes.txt"
    notes.write_text("mine")
    run = train(recipe, tmp_path / "run")
    assert steps_kept(run) == [4, 5, 10, 12]
    assert [path.read_text() for path in run.folder.rglob("notes.txt")] == ["mine"]


def test_a_run_and_its_shards_can_be_moved_together(tmp_path):
    recipe = write_recipe(tmp_path / "here", shards="shards")
    write_recipe(tmp_path / "here", name="absolute.toml")
    train(recipe, tmp_path / "here/run", stop_after=4)
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert train(there / "recipe.toml", there / "run").step == 12
    assert load_model(there / "run", torch.device("cpu"))[2] == 12


def test_a_finished_run_learns_where_its_shards_have_gone(tmp_path):
    recipe = write_recipe(tmp_path)
    train(recipe, tmp_path / "run")
    moved = (tmp_path / "shards").rename(tmp_path / "moved")
    run = train(recipe, tmp_path / "run", f"data.shards={moved}")
    assert load_model(run.folder, torch.device("cpu"))[2] == 12
    assert run.faults() == []
    audit(run.folder)


def test_a_checkpoint_copied_elsewhere_is_enough_to_go_on_from(tmp_path):
    recipe = write_recipe(tmp_path)
    parent = train(recipe, tmp_path / "parent", stop_after=5)
    copy = shutil.copytree(parent.checkpoint, tmp_path / "copy")
    child = train(recipe, tmp_path / "child", from_checkpoint=copy)
    parent = train(recipe, parent.folder)
    torch.testing.assert_close(tensors(child), tensors(parent), rtol=0, atol=0)
    assert ledger(child.folder) == ledger(parent.folder)


def test_refusals_leave_other_folders_as_they_were(tmp_path, command):
    recipe, out = write_recipe(tmp_path), tmp_path / "run"

    def refusal(*args):
        return command("train", recipe, *args, fails=True).stderr

    assert "max_epochs" in refusal("-o", out, "--set", "train.steps=9999")
    assert "fsdp" in refusal(
        "-o", out, "--set=train.parallel=fsdp", "--set=optimizer.name=adafactor"
    )
    assert "needs a run to amend" in refusal("-o", out, "--amend")
    assert "needs --from" in refusal("-o", out, "--weights-only")
    assert "-o RUN" in refusal()
    assert not out.exists()
    assert "not a run folder" in refusal("-o", tmp_path / "shards")
    with locked(out):
        assert "in use by another" in refusal("-o", out)
    (out / "metrics.jsonl").write_text("mine")
    assert "would be written over" in refusal("-o", out)
    assert (out / "metrics.jsonl").read_text() == "mine"


def test_changed_shards_are_refused_on_resume(tmp_path):
    recipe = write_recipe(tmp_path)
    train(recipe, tmp_path / "run", stop_after=2)
    other = make_shards(tmp_path / "other", {"prose": ["abc " * 900], "code": ["xyz " * 900]})
    with pytest.raises(LmprepError, match=r"data\.shards"):
        train(recipe, tmp_path / "run", f"data.shards={other}")


def test_running_out_of_memory_names_the_key_to_lower(tmp_path, monkeypatch):
    monkeypatch.setattr(
        own_model.Model, "forward", lambda *_: torch.empty(1 << 60, dtype=torch.int8)
    )
    recipe = write_recipe(tmp_path, model={"family": own_model.FAMILY})
    with pytest.raises(LmprepError, match=r"lower train\.micro_batch_size from 6 to 3"):
        train(recipe, tmp_path / "run")
    monkeypatch.undo()
    assert train(recipe, tmp_path / "run", "train.micro_batch_size=3").step == 12


def test_the_callers_random_state_is_left_alone(tmp_path):
    recipe, before = write_recipe(tmp_path), torch.get_rng_state()
    train_model(recipe, tmp_path / "run", stop_after=1)
    assert torch.equal(torch.get_rng_state(), before)
