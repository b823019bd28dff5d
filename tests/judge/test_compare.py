"""`compare`, against `eval`, scipy's paired test and simulated samples."""

import json
import random
import shutil
import statistics

import numpy as np
import pytest
from scipy.stats import ttest_rel

import lmprep
from lmprep.errors import LmprepError
from lmprep.judge.comparison.intervals import Ratio, difference
from tests.judge.helpers import phrase, quiz_rows, write_rows
from tests.shards.helpers import make_corpus, make_shards
from tests.train.helpers import train, write_recipe

CHANCE = random.Random(0)
TEXTS = {name: [f"{name}{n} {phrase(CHANCE, 12)}" for n in range(240)] for name in "ab"}
TRAIN = {name: texts[40:] for name, texts in TEXTS.items()}
VAL = {name: texts[:40] for name, texts in TEXTS.items()}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    make_shards(folder / "shards", TRAIN, VAL)
    write_rows(folder / "quiz.jsonl", quiz_rows(30))
    recipe = write_recipe(folder, eval={"tasks": ["quiz.jsonl"], "limit": 25})
    train(recipe, folder / "base")
    train(recipe, folder / "seed_1", "seed=1")
    train(recipe, folder / "only_a", "phase[0].weights={a=1}", "train.steps=16")
    return folder


def run_on(folder, shards, **tables):
    return train(write_recipe(folder, shards, **tables), folder / "run").folder


def test_figures_are_those_of_eval_and_intervals_are_paired(project, command):
    runs = [project / name for name in ("base", "seed_1", "only_a")]
    result = json.loads(command("compare", *runs, "--json").stdout)
    alone = [lmprep.evaluate(run) for run in runs]
    assert {"seed", "train.steps", "phase[0].weights.a"} <= set(result["differences"])
    assert "data.shards" not in result["differences"] and not result["left_out"]
    for entry, expected in zip(result["runs"], alone, strict=True):
        scores = entry["sources"] | entry["tasks"] | {"all": entry["overall"]}
        wanted = expected["sources"] | expected["tasks"] | {"all": expected["overall"]}
        for name, score in scores.items():
            assert {key: score[key] for key in wanted[name]} == pytest.approx(wanted[name])

    base, _, only_a = result["runs"]
    assert (only_a["step"], only_a["tokens"]) == (16, 16 * 6 * 16)
    for ours, theirs in (
        (only_a["overall"], base["overall"]),
        (only_a["sources"]["b"], base["sources"]["b"]),
    ):
        found = ours["difference"]["bits_per_byte"]
        assert found["mean"] == pytest.approx(ours["bits_per_byte"] - theirs["bits_per_byte"])
        assert found["low"] < found["mean"] < found["high"]
    assert only_a["tasks"]["quiz"]["examples"] == 25

    [group] = result["seeds"]
    losses = [each["overall"]["loss"] for each in alone[:2]]
    assert group["runs"] == list(map(str, runs[:2]))
    assert group["overall"]["loss"] == pytest.approx(
        {"mean": statistics.mean(losses), "std": statistics.stdev(losses)}, abs=1e-5
    )


def test_an_accuracys_interval_is_that_of_a_paired_t_test():
    first, other = np.random.default_rng(0).integers(2, size=(2, 40)).astype(float)
    found = difference(Ratio(first, np.ones(40)), Ratio(other, np.ones(40)))
    assert (found["low"], found["high"]) == pytest.approx(
        ttest_rel(other, first).confidence_interval()
    )


def test_intervals_cover_the_truth_19_times_in_20():
    chance, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        sizes = chance.uniform(10, 300, 60)
        rates = chance.normal(2, 0.5, 60)
        other = Ratio(sizes * (rates + chance.normal(0.1, 0.05, 60)), sizes)
        found = difference(Ratio(sizes * rates, sizes), other)
        covered += found["low"] < 0.1 < found["high"]
    assert 925 < covered < 970


@pytest.mark.parametrize(("format", "name"), [("markdown", r"only\_a |"), ("latex", r"only\_a &")])
def test_tables(project, command, format, name):
    flags = ["--format", format, "--windows", 5]
    text = command("compare", project / "base", project / "only_a", *flags).stdout
    assert name in text and " ± " in text and "not seeds" in text


def test_another_tokenizer_compares_by_bits_per_byte_without_what_it_saw(project, tmp_path):
    """It has trained on five of the held-out documents of `a`, and on all those of `b`."""
    texts = {"a": TEXTS["a"][35:], "b": TEXTS["b"]}
    corpus = make_corpus(tmp_path / "corpus", texts, {"a": VAL["a"][:35]})
    lmprep.train_tokenizer(corpus, tmp_path / "tokenizer", vocab_size=300)
    lmprep.shard(corpus, tmp_path / "shards", tokenizer=tmp_path / "tokenizer", workers=1)
    other = run_on(tmp_path, tmp_path / "shards", data={"seq_len": 12})
    result = lmprep.compare([project / "base", other])
    gone = [(each["source"], each["run"], each["documents"]) for each in result["left_out"]]
    assert gone == [("a", str(other), 5), ("b", str(other), 40)]
    assert "data.shards" in result["differences"]
    [base], [found] = (entry["sources"].values() for entry in result["runs"])
    assert base["documents"] == 35 and base["tokens"] > 2 * found["tokens"]
    assert found["bytes"] == pytest.approx(base["bytes"], abs=3)
    assert list(found["difference"]) == ["bits_per_byte"]
    own = lmprep.evaluate(other)["sources"]["a"]
    assert found["bits_per_byte"] == pytest.approx(own["bits_per_byte"])


def test_a_shorter_tail_leaves_only_its_own_text(tmp_path):
    shards = make_shards(tmp_path / "shards", {"book": [" ".join(TEXTS["a"])]})
    long, short = (run_on(tmp_path / str(t), shards, data={"val_tail": t}) for t in (0.4, 0.2))
    own = lmprep.evaluate(short)["sources"]["book"]
    for runs in ([long, short], [short, long]):
        result = lmprep.compare(runs)
        found = result["runs"][runs.index(short)]["sources"]["book"]
        assert (found["tokens"], found["loss"]) == pytest.approx((own["tokens"], own["loss"]))
        assert len(result["left_out"]) == (runs[0] == long)
        assert result["runs"][1]["overall"]["difference"]["loss"]["low"] is not None


def test_runs_without_their_shards_compare_on_tasks(project, tmp_path):
    runs = [shutil.copytree(project / name, tmp_path / name) for name in ("base", "only_a")]
    task = project / "quiz.jsonl"
    alone = lmprep.compare(runs, task=task)["runs"][1]
    whole = lmprep.compare(runs, task=task, shards=project / "shards", windows=4)["runs"][1]
    assert (alone["sources"], list(whole["sources"])) == ({}, ["a", "b"])
    assert alone["tasks"] == whole["tasks"]


def test_mistakes(project):
    for runs, message in ([["base"], "at least two"], [["base", "base/."], "named twice"]):
        with pytest.raises(LmprepError, match=message):
            lmprep.compare([project / name for name in runs])
