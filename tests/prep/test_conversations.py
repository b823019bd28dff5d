"""`ingest --chat`: the layouts that people have, bad turns, and what else sees the text."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmprep
from lmprep.errors import LmprepError
from lmprep.prep.conversations import TURNS_COLUMN, joined, split_turns
from lmprep.prep.corpus import CorpusManifest, read_part
from tests.chats import chat, random_chats, write_chats
from tests.shards.helpers import write_jsonl

CHATS = [[{"role": "system", "content": 'Be\n"brief", 猫'}, *chat("", " y\n")], *random_chats(5)]
SHARE_GPT = {"system": "System", "user": "human", "assistant": "gpt"}


def ingest(inputs, out, **options):
    options = {"chat": "messages", "val_fraction": 0, "workers": 1} | options
    return lmprep.ingest(inputs, out, **options)["sources"]


def stored(corpus):
    parts = CorpusManifest.read(corpus).parts
    rows = [row for part in parts for b in read_part(corpus, part) for row in b.to_pylist()]
    return [split_turns(row["text"], row[TURNS_COLUMN]) for row in rows]


def write_as(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            rows = ([record["id"], json.dumps(record["messages"])] for record in records)
            csv.writer(file).writerows([records[0], *rows])
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@given(st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": st.text()}), min_size=1))
def test_turns_come_back_from_their_text(messages):
    assert split_turns(*joined(messages)) == messages


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda turn: turn,
        lambda turn: {"from": SHARE_GPT[turn["role"]], "value": turn["content"]},
        lambda turn: turn | {"content": [{"type": "text", "text": turn["content"]}]},
    ],
    ids=["role", "from", "parts"],
)
def test_every_layout_gives_the_same_turns(suffix, spell, tmp_path):
    records = [{"id": n, "messages": list(map(spell, each))} for n, each in enumerate(CHATS)]
    ingest(write_as(tmp_path / f"a.{suffix}", records), tmp_path / "corpus")
    assert stored(tmp_path / "corpus") == CHATS


@pytest.mark.parametrize(
    ("bad", "reason", "message"),
    [
        ([{"role": "narrator", "content": "x"}, *chat("a", "b")], "unknown_role", "'narrator'"),
        (chat("a", "b")[:1], "no_assistant_turn", "no turn of the assistant"),
        (chat("a", None), "wrong_type", "turn 2 has no text"),
        ([chat("a", "")[1] | {"tool_calls": [{"name": "f"}]}], "wrong_type", "tool calls"),
        ("hello", "wrong_type", "plain text"),
    ],
)
def test_a_bad_conversation_is_an_error_or_a_counted_drop(bad, reason, message, tmp_path):
    file = write_chats(tmp_path / "a.jsonl", [CHATS[0], bad, CHATS[1]])
    with pytest.raises(LmprepError, match=rf"a\.jsonl, (line 2|row 1): .*{message}.*--on-error"):
        ingest(file, tmp_path / "corpus")
    [counts] = ingest(file, tmp_path / "corpus", on_error="skip").values()
    assert (counts["read"], counts["dropped"]) == (3, {reason: 1})
    assert stored(tmp_path / "corpus") == CHATS[:2]


def test_duplicates_and_evaluation_sets_are_found_in_the_turns(tmp_path):
    long, quoted, other = (" ".join(f"{word}{n}" for n in range(60)) for word in "abc")
    chats = [chat("q", long), chat("q", long), chat("r", long), chat(quoted, "s"), chat("q", other)]
    file, test = write_chats(tmp_path / "a.jsonl", chats), tmp_path / "set.jsonl"
    ingest(file, tmp_path / "exact", dedup="exact", exclude=write_jsonl(test, [quoted]))
    assert stored(tmp_path / "exact") == chats[::2]
    ingest(file, tmp_path / "near", dedup="near")
    assert stored(tmp_path / "near") == [chats[0], *chats[3:]]


def test_strip_and_edits_go_turn_by_turn(tmp_path):
    chats = [chat(" Write to ann@mail.org\n", "\nNo. "), chat(" ", "x")]
    ingest(write_chats(tmp_path / "a.jsonl", chats), tmp_path / "corpus", strip=True)
    assert stored(tmp_path / "corpus") == [chat("Write to ann@mail.org", "No."), chat("", "x")]
    lmprep.curate(tmp_path / "corpus", tmp_path / "curated", edit="pii", workers=1)
    [question, reply], _ = stored(tmp_path / "curated")
    assert "ann@" not in question["content"] and reply["content"] == "No."


def test_the_flags_choose_each_sources_kind(tmp_path, command):
    talk, web = write_chats(tmp_path / "a.jsonl", CHATS), write_jsonl(tmp_path / "b.jsonl", ["x"])
    words = "ingest", f"talk={talk}", f"web={web}", "--workers", 1, "-o", tmp_path / "corpus"
    for flags, message in [
        ([], "pass --chat messages"),
        (["--chat", "messages"], "--chat [SOURCE=]FIELD"),
        (["--chat", "talk=a,b"], "one field"),
        (["--chat", "messages", "--text-field", "text"], "both given for every source"),
    ]:
        assert message in command(*words, *flags, fails=True).stderr
    for flags in ["--chat", "talk=messages"], ["--chat", "messages", "--text-field", "web=text"]:
        command(*words, *flags)
        sources = CorpusManifest.read(tmp_path / "corpus").sources
        assert [sources[name].settings.chat for name in ("talk", "web")] == ["messages", None]
    refusal = command(*words, "--text-field", "talk=messages.content", fails=True).stderr
    assert "--chat messages" in refusal and "--replace" in refusal
