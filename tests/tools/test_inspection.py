import json
import shutil

import pytest

import lmprep
from lmprep.curriculum.accounting.run_logs import UNDONE_NAME
from lmprep.storage.files import LOCK_NAME
from tests.shards.helpers import flip_byte, make_corpus, random_texts
from tests.tools.conftest import ODD_NAME

MAKERS = {
    "pt": lambda p, out: lmprep.shard(
        p / "corpus", out, tokenizer="bytes", format="pt", seq_len=64
    ),
    "tokens": lambda p, out: lmprep.export_shards(p / "shards", out, format="memmap"),
    "model": lambda p, out: lmprep.export_model(p / "run", out, format="safetensors"),
    "checkpoint": lambda p, out: shutil.copytree(max((p / "run/checkpoints").iterdir()), out),
}
DAMAGE = [
    flip_byte,
    lambda path: flip_byte(path, -2),
    lambda path: path.write_bytes(path.read_bytes()[:-3]),
    lambda path: path.unlink(),
]


@pytest.mark.parametrize("kind", ["corpus", "tokenizer", "shards", "run", *MAKERS])
def test_verify_names_any_flipped_cut_or_missing_file(project, command, tmp_path, kind):
    folder = tmp_path / "folder"
    MAKERS.get(kind, lambda p, out: shutil.copytree(p / kind, out))(project, folder)
    unread = (LOCK_NAME, UNDONE_NAME)
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in unread]
    assert len(files) > 1
    for path in files:
        intact = path.read_bytes()
        for damage in DAMAGE:
            damage(path)
            assert str(path) in command("verify", folder, fails=True).stderr
            path.write_bytes(intact)
    assert json.loads(command("verify", folder, "--json").stdout)["ok"]


def cat(command, *words):
    return [json.loads(line) for line in command("cat", *words).stdout.splitlines()]


def test_cat_gives_the_same_documents_from_a_corpus_and_its_shards(project, command):
    corpus, shards = cat(command, project / "corpus"), cat(command, project / "shards")
    assert [d["text"] for d in corpus] == random_texts(300, seed=1) + random_texts(600, seed=2)
    assert all(document.pop("ids")[-1] == 2 for document in shards)
    assert shards == corpus
    wanted = [d for d in corpus if (d["source"], d["split"]) == (ODD_NAME, "val")][:3]
    flags = ["--source", ODD_NAME, "--split", "val", "--limit", 3]
    assert cat(command, project / "corpus", *flags) == wanted != []


def test_cat_keeps_a_document_on_one_line_for_any_reader(tmp_path, command):
    text = "a\u2028b\x85c\x1b[2J中\n"
    assert [d["text"] for d in cat(command, make_corpus(tmp_path / "c", {"s": [text]}))] == [text]


def test_the_wrong_folder_or_source_is_explained(project, command):
    assert "name a corpus or shards" in command("cat", project / "run", fails=True).stderr
    assert "'plain'" in command("cat", project / "shards", "--source", "plan", fails=True).stderr
    assert "does not exist" in command("verify", project / "nothing", fails=True).stderr
