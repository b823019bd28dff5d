import json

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
    assert "held-out loss" in command("run", text, "-o", out).stdout
    assert folder_bytes(out) == before

    (tmp_path / "more.txt").write_text("Quite other words. " * 500)
    command("run", text, tmp_path / "more.txt", "-o", out)
    assert lmprep.audit(out / "run") == result["ledger"]


def test_flags_reach_their_stages(tmp_path, command):
    text, out = tmp_path / "input.txt", tmp_path / "out"
    text.write_text("".join(f"line number {n}\n" for n in range(500)))
    flags = ["--text-mode", "line", "--tokenizer", "bytes", "--max-tokens", "1k"]
    result = command("run", text, "-o", out, *flags, "--set", "train.steps=2", "--json")
    assert json.loads(result.stdout)["steps"] == 2
    assert lmprep.plan(out / "recipe.toml")["tokens"] <= 1000
    assert len(list(lmprep.documents(out / "shards"))) == 500
    assert not (out / "tokenizer").exists()
