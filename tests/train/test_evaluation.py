import json
import math

import pytest
import torch
import torch.nn.functional as F

import lmprep
from lmprep.errors import LmprepError
from lmprep.judge.evaluating import evaluate
from lmprep.train.checkpoints import load_model
from tests.shards.helpers import make_shards
from tests.tokenize.helpers import made_up_text, stock_model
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
    counts = {"tokens": len(targets), "bytes": text_bytes}
    return scores | counts | {"bits_per_byte": nats / math.log(2) / text_bytes}


def assert_scores(scores, run, rows, **counts):
    expected = expected_scores(run, rows) | counts
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def held_out_ids(source):
    return [token for text in VAL[source] for token in (*text.encode(), EOD)]


def windows_of(ids, seq_len=16):
    return [ids[start : start + seq_len + 1] for start in range(0, len(ids) - 1, seq_len)]


def test_all_held_out_text_scores_as_in_a_plain_loop(run, command):
    done = command("eval", run.folder, "--json")
    result = json.loads(done.stdout)
    assert result["step"] == 12
    assert list(result["sources"]) == ["en", "zh"]
    assert "bare" in done.stderr
    assert "too few" in done.stderr
    for source, texts in VAL.items():
        ids, documents = held_out_ids(source), len(texts)
        counts = {"total_tokens": len(ids) - 1, "documents": documents}
        assert_scores(result["sources"][source], run, windows_of(ids), **counts)
    everything = [row for source in VAL for row in windows_of(held_out_ids(source))]
    assert_scores(result["overall"], run, everything, documents=5, total_documents=5)
    table = command("eval", run.folder).stdout
    assert table.startswith(f"{result['overall']['bits_per_byte']:.4f} bits per byte")
    assert f"all {result['overall']['tokens']}" in table


def test_a_sample_says_how_much_it_rests_on_and_weighs_sources_by_their_size(run, command):
    result, ids = evaluate(run.folder, windows=1), held_out_ids("en")
    counts = {"total_tokens": len(ids) - 1, "documents": 1, "total_documents": 3}
    assert_scores(result["sources"]["en"], run, windows_of(ids)[:1], **counts)
    sizes = {source: len(held_out_ids(source)) - 1 for source in VAL}
    nats = sum(result["sources"][source]["loss"] * size for source, size in sizes.items())
    assert result["overall"]["loss"] == pytest.approx(nats / sum(sizes.values()))
    assert f"16 of {len(ids) - 1}" in command("eval", run.folder, "--windows", 1).stdout


def test_the_recipes_windows_repeat_what_training_logged_but_the_default_is_all(shards, tmp_path):
    run = train(write_recipe(tmp_path, shards, eval={"windows": 2}), tmp_path / "run")
    for checkpoint in run.checkpoints()[0], run.checkpoint:
        result = evaluate(checkpoint, windows=2)
        for source, logged in run.evaluations()[result["step"]].items():
            assert result["sources"][source] == pytest.approx(logged)
    assert evaluate(run.folder)["sources"]["en"]["tokens"] == len(held_out_ids("en")) - 1 > 32


@pytest.mark.parametrize("seq_len", [8, 32])
def test_documents_are_scored_to_their_ends_and_padding_is_not(shards, tmp_path, seq_len):
    data = {"packing": "documents", "seq_len": seq_len, "crop": "start"}
    run = train(write_recipe(tmp_path, shards, data=data), tmp_path / "run")
    documents = [windows_of([*text.encode(), EOD], seq_len) for text in VAL["en"]]
    rows = [row for document in documents for row in document]
    total = sum(len(text) for text in VAL["en"])
    assert_scores(evaluate(run.folder)["sources"]["en"], run, rows, total_tokens=total, documents=3)
    starts = evaluate(run.folder, windows=2)["sources"]["en"]
    assert_scores(starts, run, [document[0] for document in documents[:2]], documents=2)


@pytest.mark.parametrize("text", ["x", "sixteen bytes ..", "猫 sat\r\non the mat, " * 5])
def test_every_byte_of_an_outside_text_is_scored_once(run, tmp_path, text):
    (path := tmp_path / "book.txt").write_bytes(text.encode())
    rows, total = windows_of([EOD, *text.encode()]), len(text.encode())
    assert_scores(evaluate(run.folder, text=path)["sources"]["book"], run, rows)
    first = evaluate(run.folder, text=path, windows=1)["sources"]["book"]
    assert_scores(first, run, rows[:1], total_tokens=total)


def run_with_sentencepiece(folder, held_out, **options):
    (folder / "pieces.model").write_bytes(stock_model(add_dummy_prefix=True, **options))
    texts = {"a": ["the other banana"] * 200}
    shards = make_shards(folder / "s", texts, {"a": held_out}, tokenizer=folder / "pieces.model")
    return train(write_recipe(folder, shards, train={"steps": 1}), folder / "run")


def test_the_space_that_a_tokenizer_adds_is_no_byte_of_the_text(tmp_path):
    texts = [made_up_text(5, seed).strip() + "." for seed in range(20)]
    run = run_with_sentencepiece(tmp_path, texts)
    tokenizer = run.curriculum.tokenizer()
    never_a_target = tokenizer.decode(tokenizer.encode(texts[0])[:1])
    size = len("".join(texts).encode()) - len(never_a_target.encode())
    assert evaluate(run.folder)["overall"]["bytes"] == size


def test_a_normalising_tokenizer_gets_the_true_bytes_or_the_reason(tmp_path, command):
    options = {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}
    run = run_with_sentencepiece(tmp_path, ["then the nana"], **options)
    (path := tmp_path / "page.txt").write_text("the      other\n\n\nｂａｎａｎａ\n" * 8)
    page = evaluate(run.folder, text=path)["overall"]
    bits = page["loss"] * page["tokens"] / math.log(2)
    assert page["bits_per_byte"] == pytest.approx(bits / path.stat().st_size)
    for unknown in (evaluate(run.folder), evaluate(run.folder, text=path, windows=1)):
        assert unknown["overall"]["bits_per_byte"] is None
    assert "changes text" in command("eval", run.folder).stdout


def test_plan_ledger_and_train_give_the_size_and_the_summary_leads_with_bits(run, command):
    recipe, model = run.folder.parent / "recipe.toml", load_model(run.folder, CPU)[0]
    result = json.loads(command("train", recipe, "-o", run.folder, "--json").stdout)
    parameters, table = sum(p.numel() for p in model.parameters()), 257 * 32
    size = {
        "parameters": parameters,
        "non_embedding_parameters": parameters - 2 * table,
        "flops": 6 * (parameters - table) * 12 * 6 * 16,
    }
    assert size.items() <= result.items()
    assert size.items() <= lmprep.plan(recipe).items()
    assert lmprep.plan(recipe) == lmprep.ledger(run.folder)
    summary = command("train", recipe, "-o", run.folder).stdout
    assert summary.startswith(f"{result['overall']['bits_per_byte']:.4f} bits per byte")


def test_two_ranks_print_once_what_one_rank_does(run):
    done = run_python("-m", "lmprep", "eval", run.folder, "--json", ranks=2)
    shared = json.loads(done.stdout)["sources"]
    assert shared == {s: pytest.approx(v) for s, v in evaluate(run.folder)["sources"].items()}


def test_carried_state_scores_as_one_long_row(shards, tmp_path):
    data = {"packing": "streams", "stream_windows": 2}
    run = train(write_recipe(tmp_path, shards, data=data, model=TRIDENT), tmp_path / "run")
    ids = held_out_ids("en")
    carried = evaluate(run.folder, carry_state=True)["sources"]["en"]
    assert_scores(carried, run, windows_of(ids, 32))
    afresh = evaluate(run.folder)["sources"]["en"]
    assert_scores(afresh, run, windows_of(ids))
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
