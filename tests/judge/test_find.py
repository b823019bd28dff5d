"""`find` against a brute-force scan: of the decoded documents, and of every slot of every batch."""

import json
import random
import re
import shutil
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmprep
from lmprep.curriculum.accounting.ledger import trained_tokens
from lmprep.curriculum.order.addresses import addresses
from lmprep.errors import LmprepError
from lmprep.judge.exposure import scanning
from lmprep.shards.reader import Shards
from lmprep.train.guard import Guard, Skip
from lmprep.train.session import Session
from tests.shards.helpers import make_corpus, make_shards, word_tokenizer, write_jsonl
from tests.train.helpers import PACKINGS, SMALLEST, train, write_recipe

WORDS = ["alpha", "Beta", "gamma", "δέλτα", "中文", "汉字", "aaaa", "x=1;", "\n", "a.c"]


def sentences(count, seed, longest=14):
    draw = random.Random(seed)
    return [
        f"{seed}{number} " + " ".join(draw.choices(WORDS, k=draw.randint(1, longest)))
        for number in range(count)
    ]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("find")
    turns = zip(sentences(12, 3, 5), sentences(12, 4, 5), strict=True)
    chats = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in turns
    ]
    lmprep.ingest(
        {
            "web": write_jsonl(folder / "web.jsonl", sentences(30, 1)),
            "talk": write_lines(folder / "talk.jsonl", chats),
        },
        folder / "corpus",
        chat={"talk": "messages"},
        val={"web": write_jsonl(folder / "val.jsonl", sentences(4, 2))},
        val_fraction=0,
        workers=1,
    )
    return folder / "corpus"


@pytest.fixture(scope="module")
def shards(corpus):
    """By model type. With so few pieces, some characters take several tokens."""
    for kind in ("bpe", "byte-bpe"):
        tokenizer = corpus.parent / f"tokenizer-{kind}"
        lmprep.train_tokenizer(corpus, tokenizer, vocab_size=320, model_type=kind)
        lmprep.shard(corpus, corpus.parent / kind, tokenizer=tokenizer, shard_tokens=300, workers=1)
    return {kind: corpus.parent / kind for kind in ("bpe", "byte-bpe")}


def trained_at(run):
    """By source and token, the steps whose batch had it as a target and was learnt from."""
    stream, steps = lmprep.open_stream(run.folder), defaultdict(set)
    for batch in (b for b in stream if not run.progress.skips(b.step)):
        spans = addresses(stream.curriculum, range(batch.step, batch.step + 1)).spans
        for row, column, start, length in zip(*spans, strict=True):
            source = stream.sources[batch.source_ids[row]]
            ids = stream.curriculum.sequence(source).read(start, start + length)
            for n, target in enumerate(batch.target_ids[row, column : column + length - 1], 1):
                assert target in (-100, ids[n])
                if target != -100:
                    steps[source, start + n].add(batch.step)
    return steps


def brute_force(folder, text, steps):
    sizes, expected, starts = Shards(folder).tokenizer().token_bytes(), {}, defaultdict(int)
    for document in lmprep.documents(folder):
        key, content = (document["source"], document["split"]), document["text"].encode()
        token_of_byte = starts[key] + np.arange(len(document["ids"])).repeat(sizes[document["ids"]])
        token_of_byte = token_of_byte[len(token_of_byte) - len(content) :]
        starts[key] += len(document["ids"])
        for at in range(len(content)):
            if content.startswith(text.encode(), at):
                own = expected.setdefault((document["file"], document["row"]), set())
                first, last = token_of_byte[[at, at + len(text.encode()) - 1]]
                for token in range(first, last + 1) if key[1] == "train" else ():
                    own |= steps[key[0], token]
    return {origin: sorted(own) for origin, own in expected.items()}


@pytest.mark.parametrize("packing", PACKINGS)
@settings(max_examples=3)
@given(seed=st.integers(0, 10**6))
def test_the_steps_are_those_of_a_scan_of_the_batches(packing, shards, tmp_path_factory, seed):
    draw, folder = random.Random(seed), tmp_path_factory.mktemp("run")
    own = shards[draw.choice(list(shards))]
    documents, skips = list(lmprep.documents(own)), draw.sample(range(1, 21), 3)
    data = {"packing": packing, "seq_len": draw.randint(7, 20), "max_epochs": 99}
    data |= PACKINGS[packing] | {"withhold": "list.jsonl", "val_tail": draw.choice([0, 0.2])}
    tables = {"model": SMALLEST, "train": {"steps": 20, "batch_size": 9}, "eval": {"windows": 0}}
    recipe = write_recipe(folder, own, data=data, seed=seed, **tables)
    begin_step, judge, steps = Session.begin_step, Guard.judge, []

    def watched(session):
        steps.append(session.progress.step + 1)
        return begin_step(session)

    def skipping(guard, *figures, **options):
        return Skip("overflow") if steps[-1] in skips else judge(guard, *figures, **options)

    with (
        mock.patch.object(Session, "begin_step", watched),
        mock.patch.object(Guard, "judge", skipping),
    ):
        write_lines(folder / "list.jsonl", draw.sample(documents, 6))
        train(recipe, folder / "run", stop_after=2 * draw.randint(1, 8))
        write_lines(folder / "list.jsonl", draw.sample(documents, draw.choice([0, 8])))
        run = train(recipe, folder / "run", "phase.0.weights={web=1, talk=2}", amend=True)

    trained = trained_at(run)
    for name, account in lmprep.audit(run.folder)["sources"].items():
        tally = sum(len(own) for (source, _), own in trained.items() if source == name)
        assert 0 < tally <= trained_tokens(account)  # a step can hold a token twice
    whole = [document["text"] for document in draw.choices(documents, k=6)]
    parts = [t[(at := draw.randrange(len(t))) : at + draw.choice([2, 9, 60])] for t in whole]
    for text in [*parts, "文 汉", "aaa", "lph"]:
        found = lmprep.find(run.folder, text, workers=1)
        expected = brute_force(own, text, trained)
        assert {(m["file"], m["row"]): m["steps"] for m in found["matches"]} == expected
        assert found["count"] == len(expected)


@pytest.mark.parametrize("text", ["a.c", "A.C", " 10", "10 ", "ΔΈΛΤΑ", "beta\n", "\n", "a c"])
@pytest.mark.parametrize("ignore_case", [False, True])
def test_documents_are_those_that_hold_the_text(corpus, shards, monkeypatch, text, ignore_case):
    monkeypatch.setattr(scanning, "PIECE_TOKENS", 100)
    fold = str.casefold if ignore_case else str
    for folder in (corpus, *shards.values()):
        documents = [d for d in lmprep.documents(folder) if fold(text) in fold(d["text"])]
        found = lmprep.find(folder, text, ignore_case=ignore_case, workers=2)
        keys = ("source", "split", "file", "row")
        origins = [sorted([m[k] for k in keys] for m in ms) for ms in (found["matches"], documents)]
        assert origins[0] == origins[1]
        assert all(fold(text) in fold(match["snippet"]) for match in found["matches"])
        first = lmprep.find(folder, text, ignore_case=ignore_case, limit=2)
        assert first == {"count": len(documents), "matches": found["matches"][:2]}


def test_a_tokenizer_of_whole_words(tmp_path, capsys):
    tokenizer = word_tokenizer(tmp_path / "words.json", 30)
    texts = {"a": ["w2 w3", "w23", "w3 w2"]}
    shards = make_shards(tmp_path / "shards", texts, tokenizer=tokenizer, allow_lossy=True)
    assert [m["snippet"] for m in lmprep.find(shards, "2 w")["matches"]] == ["w2 w3"]
    assert lmprep.find(shards, "w2\tw3")["count"] == 0
    assert "stores this text as 'w2 w3'" in capsys.readouterr().err


QUESTION = "which of these animals can fly over the tall green hill in the early morning light"
TASK = [
    {"context": "too short", "choices": ["yes", "no"], "answer": 0},
    {"context": QUESTION, "choices": ["a bat", "a cow"], "answer": 0},
    {"context": "我们今天在学校学习了很多新的汉字", "answer": "好"},
    {"context": "nobody has ever written down these nine words before", "answer": "true"},
]
QUOTING = [
    "filler " * 20,
    "filler " * 20 + QUESTION.upper().replace(" ", ",  ") + " filler" * 20,
    " ".join(QUESTION.split()[:12]),
    f"他说：我们今天在学校学习了很多新的汉字。{QUESTION}",
    "Too short!",
]


def test_a_task_matches_what_exclude_drops(tmp_path):
    task = write_lines(tmp_path / "task.jsonl", TASK)
    inputs = {"a": write_jsonl(tmp_path / "train.jsonl", QUOTING)}
    lmprep.ingest(inputs, tmp_path / "clean", exclude=[task], val_fraction=0, workers=1)
    dropped = {document["row"] for document in lmprep.documents(tmp_path / "clean", dropped=True)}
    for make in (make_corpus, make_shards):
        folder = make(tmp_path / make.__name__, {"a": QUOTING})
        matches = lmprep.find(folder, task=task)["matches"]
        assert [(m["row"], m["example"]) for m in matches] == [(1, 1), (3, 1), (3, 2), (4, 0)]
        assert {match["row"] for match in matches} == dropped


def test_a_quote_has_the_steps_of_its_own_words(tmp_path):
    shards = make_shards(tmp_path / "shards", {"a": QUOTING})
    tables = {"model": SMALLEST, "train": {"epochs": 1, "batch_size": 1}}
    recipe = write_recipe(tmp_path, shards, data={"seq_len": 8}, **tables)
    list(lmprep.open_stream(recipe, record=tmp_path / "record"))
    task = write_lines(tmp_path / "task.jsonl", TASK)
    quotes = [QUESTION.upper().replace(" ", ",  "), QUESTION, TASK[2]["context"], "Too short"]
    expected = [lmprep.find(tmp_path / "record", quote)["matches"][0]["steps"] for quote in quotes]
    matches = lmprep.find(tmp_path / "record", task=task)["matches"]
    assert [match["steps"] for match in matches] == expected and all(expected)


def test_scores_by_exposure(tmp_path, command):
    """The example in row 2 is quoted only by a withheld document, and that in row 3 held out."""
    texts = [*QUOTING[:3], TASK[2]["context"], "too short"]
    shards = make_shards(tmp_path / "shards", {"a": texts}, {"a": [TASK[3]["context"]]})
    write_lines(tmp_path / "list.jsonl", [{"file": "a/train.jsonl", "row": 3}])
    tables = {"data": {"withhold": "list.jsonl"}, "train": {"epochs": 1}, "model": SMALLEST}
    run = train(write_recipe(tmp_path, shards, **tables), tmp_path / "run").folder
    task = write_lines(tmp_path / "task.jsonl", TASK)
    score = lmprep.evaluate(run, task=task, by_exposure=True)["tasks"]["task"]
    for part, rows in (("seen", TASK[1:2]), ("unseen", TASK[2:])):
        alone = lmprep.evaluate(run, task=write_lines(tmp_path / f"{part}.jsonl", rows))
        assert score[part] == pytest.approx(alone["tasks"][part])
    assert (score["examples"], score["too_short"]) == (4, 1)
    assert "task, unseen" in command("eval", run, "--task", task, "--by-exposure").stdout


def test_earlier_weights_are_remembered_by_a_branch_and_a_lone_checkpoint(tmp_path, command):
    recipe = write_recipe(tmp_path, model=SMALLEST, train={"steps": 1}, eval={"windows": 0})
    first = train(recipe, tmp_path / "first").folder
    second = train(recipe, tmp_path / "second", from_checkpoint=first, weights_only=True).folder
    branch = train(recipe, tmp_path / "branch", "train.steps=2", from_checkpoint=second)
    alone = shutil.copytree(branch.checkpoint, tmp_path / "alone")
    for run in (first, second, branch.folder, alone):
        said = command("find", run, "cat", "--shards", tmp_path / "shards").stderr
        lmprep.export_model(run, model := tmp_path / f"{run.name}-model", format="safetensors")
        card = (model / "README.md").read_text()
        assert ("began from trained" in said) == ("earlier weights" in card) == (run != first)


def test_the_command_keeps_text_as_text_and_spares_other_files(tmp_path, command):
    shards = make_shards(tmp_path / "shards", {"a": ["one \x1b[31m[bold]red\x9b", "red two"]})
    out = tmp_path / "matches.jsonl"
    printed = command("find", shards, "red", "-o", out).stdout
    assert r"one \x1b[31m[bold]red\x9b" in printed and "a/train.jsonl row 1" in printed
    result = json.loads(command("find", shards, "two", "-o", out, "--json").stdout)
    assert [json.loads(out.read_text())] == result["matches"]
    out.write_text("mine")
    assert "no list of matches" in command("find", shards, "red", "-o", out, fails=True).stderr
    assert out.read_text() == "mine"


@pytest.mark.parametrize(
    "options, question, missing",
    [
        ({"vocab_size": 257, "eod_id": 256}, {}, "no tokenizer"),
        ({"tokenizer": "bytes", "eod_id": 256}, {"out": "matches.jsonl"}, "no origins"),
    ],
)
def test_shards_that_cannot_answer_are_refused(tmp_path, monkeypatch, options, question, missing):
    monkeypatch.chdir(tmp_path)
    np.array([*b"one \xff", 256, *b"two", 256], np.uint16).tofile("train.bin")
    lmprep.import_tokens("train.bin", "shards", name="a", dtype="uint16", **options)
    with pytest.raises(LmprepError, match=missing):
        lmprep.find("shards", "one", **question)
    if "tokenizer" in options:
        (match,) = lmprep.find("shards", "one")["matches"]
        assert (match["file"], match["snippet"]) == (None, "one ?")


@pytest.mark.parametrize(
    "arguments, message",
    [([""], "is empty"), (["a" * 20_001], "over 20,000"), (["\udcff"], "UTF-8"), ([], "either")],
)
def test_a_text_that_is_no_question_is_refused(corpus, arguments, message):
    with pytest.raises(LmprepError, match=message):
        lmprep.find(corpus, *arguments)


def test_damaged_shards_give_no_answer(tmp_path):
    shards = make_shards(tmp_path / "shards", {"a": ["needle"]})
    (path,) = shards.rglob("*.bin")
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(LmprepError, match=re.escape(path.name)):
        lmprep.find(shards, "needle")
