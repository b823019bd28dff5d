import json
import re
import shlex

import lmprep
from tests.shards.helpers import folder_bytes, random_texts


def test_one_plain_file_trains_and_a_rerun_keeps_everything(tmp_path, command):
    text, out = tmp_path / "input.txt", tmp_path / "out"
    text.write_text("\n".join(random_texts(400)))
    result = json.loads(command("run", text, "-o", out, "--json").stdout)
    assert {path.name for path in out.iterdir()} == {
        "corpus",
        "tokenizer",
        "shards",
        "recipe.toml",
        "run",
    }
    assert result["eval_after"]["input"]["loss"] < 0.7 * result["eval_before"]["input"]["loss"]
    assert result["ledger"] == lmprep.plan(out / "recipe.toml") == lmprep.audit(out / "run")
    before = folder_bytes(out)
    assert "bits per byte" in command("run", text, "-o", out).stdout
    assert folder_bytes(out) == before


def test_flags_reach_their_stages(tmp_path, command):
    text, out = tmp_path / "input.txt", tmp_path / "out"
    text.write_text("".join(f"line number {n}\n" for n in range(500)))
    flags = ["--text-mode", "line", "--tokenizer", "bytes", "--max-tokens", "1k"]
    result = command("run", text, "-o", out, *flags, "--set", "train.steps=2", "--json")
    assert json.loads(result.stdout)["steps"] == 2
    assert lmprep.plan(out / "recipe.toml")["tokens"] <= 1000
    assert len(list(lmprep.documents(out / "shards"))) == 500
    assert not (out / "tokenizer").exists()


def test_a_rerun_that_asks_for_more_is_refused_with_commands_that_work(tmp_path, command):
    raw, out = tmp_path / "raw", tmp_path / "out"
    raw.mkdir()
    (raw / "input.txt").write_text("\n".join(random_texts(400)))
    (raw / "empty.txt").touch()
    first = ["run", raw, "-o", out, "--max-tokens", "1k", "--vocab-size", 300]
    command(*first)
    recipe = out / "recipe.toml"
    noted = recipe.read_text()

    def advice(*args):
        before, said = folder_bytes(out), command(*args, fails=True).stderr
        assert folder_bytes(out) == before
        return said, [shlex.split(line) for line in re.findall(r"(?m)^  lmprep (.*)", said)]

    for text in (noted.partition("\n")[2], noted):  # an earlier lmprep wrote no note
        recipe.write_text(text)
        assert "nothing to do" in command(*first).stderr
        assert "--preset" in advice(*first, "--preset", "neon230")[0]
        _, [longer] = advice(*first, "--max-tokens", "2k")
    assert "--vocab-size" in advice(*first, "--vocab-size", 400)[0]
    assert "--tokenizer" in advice("run", raw, "-o", out, "--tokenizer", "bytes")[0]
    assert "new folder" in advice(*first, "--replace")[0]
    assert advice(*first, "--set", "train.tokens=2000")[1] == [longer]
    command(*longer)
    assert 1000 < lmprep.audit(out / "run")["tokens"] <= 2000

    (more := tmp_path / "more.txt").write_text("Quite other words. " * 500)
    said, steps = advice(*first, more)
    assert "more.txt" in said and len(steps) == 3
    filled = {"NEW_SOURCE=PATH": f"more={more}", "train.tokens=N": "train.tokens=3k"}
    for words in steps:
        command(*(filled.get(word, word) for word in words))
    assert lmprep.audit(out / "run")["sources"]["more"]["sampled_tokens"] > 0
