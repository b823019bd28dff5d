"""`eval --task`, and tasks and outside texts in training."""

import json
import math
import shutil
import statistics

import pytest

import lmprep
from lmprep.curriculum.accounting.run_folder import CheckpointManifest, StoredRun
from lmprep.errors import LmprepError
from lmprep.prep.tasks.files import read_task
from lmprep.prep.tasks.prompts import prompts
from tests.judge.helpers import plain_likelihood, quiz_rows, write_rows
from tests.shards.helpers import write_jsonl
from tests.train import own_model
from tests.train.helpers import assert_identical, train, train_on_ranks, write_recipe

ROWS = quiz_rows(12)
EVAL = {"tasks": ["evals/quiz.jsonl"], "texts": ["wiki=evals/text.jsonl"], "every_steps": 4}
TABLES = {"data": {"seq_len": 24}, "checkpoint": {"every_steps": 2, "keep": 1}}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The outside text is the held-out text of `code`, and one document that is trained on."""
    folder = tmp_path_factory.mktemp("tasks")
    write_recipe(folder, **TABLES, eval=EVAL)
    write_rows(folder / "evals/quiz.jsonl", ROWS)
    held_out, trained = (
        [each["text"] for each in lmprep.documents(folder / "shards", source="code", split=split)]
        for split in ("val", "train")
    )
    write_jsonl(folder / "evals/text.jsonl", [trained[5], *held_out])
    train(folder / "recipe.toml", folder / "run")
    return folder


def test_scores_are_those_of_a_plain_loop(project, command):
    model, _ = lmprep.load_model(project / "run")
    sums, cut = [], 0
    for row in ROWS:
        texts = [(row["context"].encode(), f" {choice}".encode()) for choice in row["choices"]]
        sums.append([plain_likelihood(model, [*a, *b], len(b), 24)[0] for a, b in texts])
        cut += any(len(a + b) > 25 for a, b in texts)
    right, by_length, nats, size = [], [], 0, 0
    for row, found in zip(ROWS, sums, strict=True):
        normed = [value / len(text) for value, text in zip(found, row["choices"], strict=True)]
        right.append(found.index(max(found)) == row["answer"])
        by_length.append(normed.index(max(normed)) == row["answer"])
        nats -= found[row["answer"]]
        size += len(row["choices"][row["answer"]].encode()) + 1

    done = command("eval", project / "run", "--task", project / "evals/quiz.jsonl", "--answers")
    score = json.loads(done.stdout)["tasks"]["quiz"]
    for answer, expected in zip(score.pop("answers"), sums, strict=True):
        assert answer["log_probabilities"] == pytest.approx(expected, abs=1e-4)
    assert 0 < cut < 12 and f"{cut} of 12 examples of quiz are longer" in done.stderr
    assert "too few to rely on: quiz" in done.stderr
    assert score == pytest.approx(
        {
            "examples": 12,
            "accuracy": sum(right) / 12,
            "accuracy_norm": sum(by_length) / 12,
            "stderr": statistics.stdev(right) / 12**0.5,
            "chance": statistics.mean(1 / len(row["choices"]) for row in ROWS),
            "bits_per_byte": nats / size / math.log(2),
            "tokens": size,
            "bytes": size,
            "cut": cut,
        }
    )
    assert StoredRun(project / "run").task_results()[12]["quiz"] == pytest.approx(score)


def test_solved_examples_never_give_the_answer_away(tmp_path):
    rows = [{"context": f"q{n}", "answer": f"a{n}"} for n in [0, 0, 0, 0, 1, 2]]
    task = read_task(write_rows(tmp_path / "t.jsonl", rows))
    for example, [(context, answer)] in prompts(task, 2, None):
        *solved, question = context.split("\n\n")
        assert (question, answer) == (rows[example.row]["context"], f" a{question[1]}")
        assert len(solved) == 2 and {*solved} <= {"q0 a0", "q1 a1", "q2 a2"} - {question + answer}
    with pytest.raises(LmprepError, match="fewer shots"):
        list(prompts(task, 3, None))


def test_tasks_and_texts_change_nothing_in_training(project, tmp_path):
    run = StoredRun(project / "run")
    plain = train(write_recipe(tmp_path, project / "shards", **TABLES), tmp_path / "run")
    assert_identical(run, plain)
    kept = [
        [CheckpointManifest.read(c).held_out_loss for c in r.checkpoints()] for r in (run, plain)
    ]
    assert kept[0] == kept[1]
    assert lmprep.evaluate(run.folder)["overall"] == lmprep.evaluate(plain.folder)["overall"]
    assert list(run.task_results()) == list(run.evaluations()) == [0, 2, 4, 6, 8, 10, 12]


def test_an_outside_text_scores_like_a_source_without_what_is_trained_on(project, command):
    done = command("eval", project / "run", "--json")
    assert "documents of wiki are in the training data" in done.stderr
    evaluated = json.loads(done.stdout)
    for scores in (evaluated["sources"], StoredRun(project / "run").evaluations()[12]):
        assert scores["wiki"] == pytest.approx(scores["code"] | {"outside": True})
    assert list(evaluated["tasks"]) == ["quiz"]


def test_a_run_alone_scores_a_task_and_says_so_in_its_card(project, command, tmp_path):
    run = shutil.copytree(project / "run", tmp_path / "far/run")
    done = command("eval", run, "--task", project / "evals/quiz.jsonl", "--limit", 5, "--shots", 1)
    assert done.stdout.splitlines()[-1].split()[0::6] == ["quiz", "5"]
    lmprep.export_model(run, tmp_path / "model", format="safetensors")
    card = (tmp_path / "model/README.md").read_text()
    assert "| quiz |" in card and "evals" not in card


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('eval.tasks=["bad.jsonl"]', r"eval.tasks\[0\]: .*bad.jsonl, line 2: 'answer' is 9"),
        ('eval.tasks=["evals/quizz.jsonl"]', "did you mean 'quiz.jsonl'"),
        ('eval.texts=["code=evals/text.jsonl"]', "'code' is the name of a source"),
        ('eval.texts=["evals/quiz.jsonl"]', "cannot tell which field"),
        ('eval.tasks=["s3://bucket/quiz.jsonl"]', "download it first"),
        ("eval.shots=12", "fewer shots"),
        ("eval.windows=0", "eval.texts: eval.windows = 0"),
    ],
)
def test_plan_finds_faults(project, setting, message):
    write_rows(project / "bad.jsonl", [ROWS[0], ROWS[1] | {"answer": 9}])
    with pytest.raises(LmprepError, match=message):
        lmprep.plan(project / "recipe.toml", overrides=[setting])


def test_a_users_own_model_is_scored_without_held_out_text(project, tmp_path):
    settings = {"tasks": [str(project / "evals/quiz.jsonl")], "windows": 0, "limit": 3}
    model = {"family": own_model.FAMILY}
    recipe = write_recipe(tmp_path, project / "shards", model=model, eval=settings)
    result = lmprep.train_model(recipe, tmp_path / "run")
    assert result["tasks"]["quiz"]["examples"] == 3
    assert result["tasks"] == lmprep.evaluate(tmp_path / "run")["tasks"]


def test_two_ranks_score_as_one_does(project, tmp_path):
    sharded = ["train.parallel=fsdp", "train.micro_batch_size=1", "eval.limit=11"]
    job = {"recipe": project / "recipe.toml", "out": tmp_path / "run", "overrides": sharded}
    train_on_ranks(2, [job])
    alone = lmprep.evaluate(tmp_path / "run")["tasks"]["quiz"]
    assert StoredRun(tmp_path / "run").task_results()[12]["quiz"] == pytest.approx(alone, rel=1e-5)
