"""`eval --harness`, against `--task` and the harness's own back end for transformers.

`make test` runs this file apart: with pandas on the path, every other test would start slower.
"""

import json
import random
import sys

import pytest

import lmprep
from lmprep.errors import LmprepError
from tests.judge.helpers import phrase, quiz_rows, write_rows
from tests.shards.helpers import make_corpus
from tests.train.helpers import train, write_recipe

CHANCE = random.Random(0)
CHOICE = {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}


def gap_row():
    sentence = f"{phrase(CHANCE, 3)} _ {phrase(CHANCE, 3)}"
    return {"sentence": sentence, "option1": "cat", "option2": "warm mat", "answer": "2"}


# Each task's rows, and its settings. `include` takes those of one of the harness's own tasks.
TASKS = {
    "quiz": (
        [*quiz_rows(10), {"context": "the cat ", "choices": ["sat", "on"], "answer": 0}],
        CHOICE | {"doc_to_text": "context", "doc_to_choice": "choices", "doc_to_target": "answer"},
    ),
    "gaps": ([gap_row() for _ in range(6)], {"include": "winogrande/default.yaml"}),
    "last_word": (
        [{"text": f"{phrase(CHANCE, 9)} {word}"} for word in ("the", "cat", "a") * 2],
        {"include": "lambada/lambada_openai.yaml"},
    ),
    "rolling": (
        [{"text": phrase(CHANCE, 90)} for _ in range(3)],
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    ),
    "writing": (
        [{"context": phrase(CHANCE, 4), "answer": "a"} for _ in range(3)],
        {"output_type": "generate_until", "doc_to_text": "context", "doc_to_target": "answer"}
        | {"generation_kwargs": {"until": ["mat"], "max_gen_toks": 6}},
    ),
}
SCORED = ["quiz", "gaps", "last_word"]


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield


@pytest.fixture(scope="module")
def project(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("harness")
    own_tasks = pytest.importorskip("lm_eval.tasks").__path__[0]
    for name, (rows, settings) in TASKS.items():
        data = {"test": str(write_rows(folder / f"{name}.jsonl", rows))}
        settings = settings | {
            "task": name,
            "tag": [],
            "dataset_path": "json",
            "dataset_name": None,
        }
        settings |= {"dataset_kwargs": {"data_files": data}, "validation_split": None}
        settings |= {"training_split": None, "test_split": "test", "fewshot_split": "test"}
        if "include" in settings:
            settings["include"] = f"{own_tasks}/{settings['include']}"
        (folder / f"{name}.yaml").write_text(json.dumps(settings))
    corpus = make_corpus(folder / "corpus", {"a": [phrase(CHANCE, 30) for _ in range(400)]})
    lmprep.train_tokenizer(corpus, folder / "tokenizer", vocab_size=280, model_type="byte-bpe")
    lmprep.shard(corpus, folder / "shards", tokenizer=folder / "tokenizer", workers=1)
    train(write_recipe(folder, data={"seq_len": 32}, train={"steps": 30}), folder / "run")
    lmprep.export_model(folder / "run", folder / "model", format="hf")
    return folder


def by_transformers(project, names, **options):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(project), include_defaults=False)
    # Its cache misscores a request whose tokens another has too, with a shorter context.
    model = HFLM(str(project / "model"), device="cpu", logits_cache=False)
    return lm_eval.simple_evaluate(
        model, tasks=names, task_manager=manager, bootstrap_iters=0, **options
    )


@pytest.fixture(autouse=True)
def no_survey_of_the_machine(project, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)


@pytest.mark.parametrize("shots", [0, 2])
def test_three_ways_agree_on_every_example(project, shots):
    options = {"shots": shots, "answers": True}
    files = [project / f"{name}.jsonl" for name in SCORED]
    direct = lmprep.evaluate(project / "run", task=files, **options)["tasks"]
    through = lmprep.evaluate(project / "run", harness=SCORED, include_path=project, **options)
    theirs = by_transformers(project, SCORED, num_fewshot=shots)
    for name in SCORED:
        ours = [direct[name], through["tasks"][name]]
        if name == "last_word" and shots:  # there the harness puts two spaces before a solution
            del ours[0]
        for sample, *answers in zip(
            theirs["samples"][name], *(s.pop("answers") for s in ours), strict=True
        ):
            expected = [found[0] for found in sample["filtered_resps"]]
            for answer in answers:
                assert answer["log_probabilities"] == pytest.approx(expected, abs=1e-4)
                assert answer["correct"] == sample["acc"]
        assert through["harness"][name]["acc"] == theirs["results"][name]["acc,none"]
        assert through["harness"][name]["acc_stderr"] == pytest.approx(direct[name]["stderr"])
        if len(ours) == 2:
            assert ours[0] == pytest.approx(ours[1])


def test_long_texts_and_generation(project, command, monkeypatch):
    from lmprep.judge.harness_model import HarnessModel

    written, write = [], HarnessModel.generate_until
    monkeypatch.setattr(
        HarnessModel, "generate_until", lambda *given: written.extend(write(*given)) or written
    )
    flags = ["--harness", "rolling,writing", "--include-path", project, "--json"]
    ours = json.loads(command("eval", project / "run", *flags).stdout)["harness"]
    theirs = by_transformers(project, ["rolling", "writing"])
    expected = theirs["results"]["rolling"]["bits_per_byte,none"]
    assert ours["rolling"]["bits_per_byte"] == pytest.approx(expected, rel=1e-5)
    assert any(written)
    assert written == [sample["filtered_resps"][0] for sample in theirs["samples"]["writing"]]


def test_mistakes(project, monkeypatch):
    run = project / "run"
    with pytest.raises(LmprepError, match="both name 'quiz'"):
        lmprep.evaluate(run, harness="quiz", task=project / "quiz.jsonl")
    with pytest.raises(LmprepError, match="is no folder"):
        lmprep.evaluate(run, harness="quiz", include_path=project / "quiz.yaml")
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(LmprepError, match=r"\[harness\]"):
        lmprep.evaluate(run, harness="quiz")
