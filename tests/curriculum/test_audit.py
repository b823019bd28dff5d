"""`audit` passes on honest runs, and each of its checks can fail."""

import dataclasses
import json

import pytest

import lmprep
from lmprep.curriculum.accounting import audit as audit_module
from lmprep.curriculum.order.permutation import Shuffles
from lmprep.curriculum.stream import BatchStream
from tests.shards.helpers import flip_byte
from tests.train import own_model
from tests.train.helpers import train, write_recipe


def make_recipe(folder, **data):
    phases = [{"until": 0.5, "weights": {"prose": 3, "code": 1}}, {"weights": "natural"}]
    model = {"family": own_model.FAMILY}
    return write_recipe(folder, model=model, data=data, phase=phases, train={"steps": 16})


@pytest.mark.parametrize(
    "data",
    [{}, {"packing": "documents", "crop": "random"}, {"packing": "streams", "stream_windows": 4}],
)
def test_it_returns_the_ledger_part_way_and_at_the_end(tmp_path, command, data):
    recipe, run = make_recipe(tmp_path, **data), tmp_path / "run"
    for step in (0, 5, 16):
        train(recipe, run, stop_after=step)
        assert lmprep.audit(run) == lmprep.open_stream(recipe).ledger(step)
    printed = [
        command(*words, "--json").stdout
        for words in (["audit", run], ["ledger", run], ["plan", recipe])
    ]
    assert printed[0] == printed[1] == printed[2]


def test_a_changed_shard_byte_fails_by_name(tmp_path, command):
    run = train(make_recipe(tmp_path), tmp_path / "run")
    shard = next((tmp_path / "shards/code").glob("train*.bin"))
    flip_byte(shard)
    assert shard.name in command("audit", run.folder, fails=True).stderr


@pytest.mark.parametrize("rows", [[0, 0, 2, 3, 4, 5], [0, 1, 2, 3, 4], [1, 0, 2, 3, 4, 5]])
def test_a_repeated_dropped_or_moved_row_fails_at_its_step(tmp_path, monkeypatch, rows):
    honest = BatchStream.__iter__

    def faulty(self):
        for batch in honest(self):
            fields = ("input_ids", "target_ids", "source_ids", "resets")
            changed = {name: getattr(batch, name)[rows] for name in fields}
            yield dataclasses.replace(batch, **changed) if batch.step == 7 else batch

    monkeypatch.setattr(BatchStream, "__iter__", faulty)
    run = train(make_recipe(tmp_path), tmp_path / "run")
    with pytest.raises(lmprep.LmprepError, match=r"at step 7, .* after step 6"):
        lmprep.audit(run.folder)


def test_an_order_that_repeats_windows_fails_although_its_digest_agrees(tmp_path, monkeypatch):
    honest = Shuffles.drawn
    monkeypatch.setattr(
        Shuffles, "drawn", lambda self, source, draws: honest(self, source, draws // 2)
    )
    run = train(make_recipe(tmp_path), tmp_path / "run")
    with pytest.raises(lmprep.LmprepError, match="repeated before its epoch ended") as error:
        lmprep.audit(run.folder)
    assert "unique_tokens" in str(error.value) and "digest" not in str(error.value)


def test_a_wrong_formula_fails_against_the_tally(tmp_path, monkeypatch):
    run = train(make_recipe(tmp_path), tmp_path / "run")
    wrong = lmprep.ledger(run.folder)
    wrong["sources"]["code"]["skipped_tokens"] += 16
    wrong["phases"][1]["windows"]["prose"] -= 1
    monkeypatch.setattr(audit_module, "ledger_at", lambda *_: wrong)
    with pytest.raises(lmprep.LmprepError, match=r"code: skipped_tokens.*\n.*prose: phase"):
        lmprep.audit(run.folder)


def test_a_log_that_tells_another_story_fails(tmp_path):
    run = train(make_recipe(tmp_path), tmp_path / "run")
    lines = run.metrics()
    lines[2]["skipped"] = "non_finite"
    (run.folder / "metrics.jsonl").write_text(
        "".join(json.dumps(m) + "\n" for m in [*lines, lines[-1]])
    )
    with pytest.raises(lmprep.LmprepError, match=r"a step twice\n.*step 3 was skipped"):
        lmprep.audit(run.folder)
