import json
import math

import pytest
import torch
import torch.nn.functional as F

from lmprep.curriculum.accounting.run_folder import checkpoint_path
from lmprep.errors import LmprepError
from lmprep.train.checkpoints import load_model
from lmprep.train.evaluation.held_out_loss import evaluate
from tests.shards.helpers import make_shards
from tests.train.helpers import run_python, train, write_recipe

CPU, EOD = torch.device("cpu"), 256
TRAIN = {"en": ["the cat sat on the mat"] * 60, "zh": ["猫坐在垫子上"] * 60, "bare": ["abc"] * 200}
VAL = {
    "en": ["the mat sat on a cat", "a cat", "on the mat it sat, the cat"],
    "zh": ["垫子坐在猫上"] * 2,
}
TRIDENT = {"family": "trident", "width": 32}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("evaluation") / "shards", TRAIN, val=VAL)


@pytest.fixture(scope="module")
def run(shards):
    recipe = write_recipe(shards.parent, shards, train={"micro_batch_size": 2})
    return train(recipe, shards.parent / "run")


def summed_loss(run, rows):
    """One row at a time, from the model's logits."""
    model = load_model(run.folder, CPU)[0]
    return sum(
        F.cross_entropy(model.logits(ids[None, :-1])[0], ids[1:], reduction="sum").item()
        for ids in map(torch.tensor, rows)
    )


def expected_scores(run, rows):
    nats, targets = summed_loss(run, rows), [token for row in rows for token in row[1:]]
    text_bytes = sum(token != EOD for token in targets)
    loss = nats / len(targets)
    scores = {"loss": loss, "perplexity": math.exp(loss)}
    return pytest.approx(scores | {"bits_per_byte": nats / math.log(2) / text_bytes}, rel=1e-5)


def test_each_source_scores_as_in_a_plain_loop(run, command):
    done = command("eval", run.folder, "--windows", 100, "--json")
    result = json.loads(done.stdout)
    assert result["step"] == 12
    assert list(result["sources"]) == ["en", "zh"]
    assert "bare" in done.stderr
    for source, texts in VAL.items():
        ids = [token for text in texts for token in (*text.encode(), EOD)]
        rows = [ids[start : start + 17] for start in range(0, len(ids) - 16, 16)]
        assert result["sources"][source] == expected_scores(run, rows)
        assert (
            f"{result['sources'][source]['loss']:.4f}"
            in command("eval", run.folder, "--windows", 100).stdout
        )


def test_by_default_it_repeats_what_training_logged_for_any_checkpoint(run):
    for step, scores in run.evaluations().items():
        result = evaluate(checkpoint_path(run.folder, step))
        for source, logged in scores.items():
            assert result["sources"][source] == pytest.approx(logged)


def test_padding_is_not_scored(shards, tmp_path):
    recipe = write_recipe(
        tmp_path, shards, data={"packing": "documents", "seq_len": 32, "crop": "start"}
    )
    run = train(recipe, tmp_path / "run")
    rows = [[*text.encode(), EOD] for text in VAL["en"]]
    assert evaluate(run.folder)["sources"]["en"] == expected_scores(run, rows)


@pytest.mark.parametrize("text", ["x", "sixteen bytes ..", "猫 sat\r\non the mat, " * 5])
def test_every_byte_of_an_outside_text_is_scored_once(run, tmp_path, text):
    (path := tmp_path / "book.txt").write_bytes(text.encode())
    ids = [EOD, *text.encode()]
    rows = [ids[start : start + 17] for start in range(0, len(ids) - 1, 16)]
    assert evaluate(run.folder, text=path)["sources"] == {"book": expected_scores(run, rows)}
    first = evaluate(run.folder, text=path, windows=1)["sources"]
    assert first == {"book": expected_scores(run, rows[:1])}


def test_two_ranks_print_once_what_one_rank_does(run):
    done = run_python("-m", "lmprep", "eval", run.folder, "--json", ranks=2)
    shared = json.loads(done.stdout)["sources"]
    assert shared == {s: pytest.approx(v) for s, v in evaluate(run.folder)["sources"].items()}


def test_carried_state_scores_as_one_long_row(shards, tmp_path):
    data = {"packing": "streams", "stream_windows": 2}
    run = train(write_recipe(tmp_path, shards, data=data, model=TRIDENT), tmp_path / "run")
    ids = [token for text in VAL["en"] for token in (*text.encode(), EOD)]
    carried = evaluate(run.folder, carry_state=True)["sources"]["en"]
    assert carried == expected_scores(run, [ids[:33], ids[32:49]])
    afresh = evaluate(run.folder)["sources"]["en"]
    assert afresh == expected_scores(run, [ids[:17], ids[16:33], ids[32:49]])
    assert afresh["loss"] != pytest.approx(carried["loss"], rel=1e-4)


def test_carried_state_needs_consecutive_windows(shards, tmp_path):
    run = train(write_recipe(tmp_path, shards, model=TRIDENT, train={"steps": 1}), tmp_path / "run")
    with pytest.raises(LmprepError, match="streams"):
        evaluate(run.folder, carry_state=True)


def test_a_run_with_nothing_held_out_says_what_to_do(tmp_path):
    shards = make_shards(tmp_path / "shards", TRAIN)
    run = train(write_recipe(tmp_path, shards, train={"steps": 1}), tmp_path / "run")
    with pytest.raises(LmprepError, match="--text"):
        evaluate(run.folder)


def test_mistakes_are_named(run, shards, tmp_path, command):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "latin.txt").write_bytes("café".encode("latin-1"))
    for arguments, message in [
        ([run.folder, "--text", tmp_path / "empty.txt"], "is empty"),
        ([run.folder, "--text", tmp_path / "latin.txt"], "not UTF-8"),
        ([run.folder, "--text", tmp_path / "absent.txt"], "absent.txt"),
        ([run.folder, "--carry-state"], "carries no state"),
        ([run.folder, "--windows", 0], "--windows"),
        ([shards], "not a run folder"),
    ]:
        assert message in command("eval", *arguments, fails=True).stderr


@pytest.mark.gpu
def test_a_gpu_agrees_with_the_cpu(run):
    on_gpu, on_cpu = (evaluate(run.folder, device=d)["sources"]["en"] for d in ("cuda", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.03)
