import json
import pickle

import numpy as np
import pytest
import torch
from sentencepiece import SentencePieceTrainer

from lmprep.errors import LmprepError
from lmprep.shards.interchange import exporting
from lmprep.shards.interchange.exporting import FORMATS, export_shards
from lmprep.shards.interchange.importing import import_tokens
from lmprep.shards.reader import Shards
from lmprep.storage.files import LOCK_NAME
from tests.shards.helpers import (
    all_tokens,
    byte_ids,
    flip_byte,
    folder_bytes,
    make_shards,
    random_texts,
    word_tokenizer,
)
from tests.tokenize.helpers import stock_model, write_byte_level

TRAIN = {"<b>&_%": random_texts(30), "web_val": random_texts(20, 1)}
VAL = {"web_val": random_texts(5, 2)}
FIRST, SECOND = (byte_ids(texts).tolist() for texts in TRAIN.values())


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("export") / "s", TRAIN, VAL, shard_tokens=1500)


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(exporting, "LLMC_SHARD_TOKENS", 1000)
    monkeypatch.setattr(exporting, "MAX_PT_TOKENS", 1000)


@pytest.mark.parametrize("with_manifest", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_every_export_imported_again_gives_the_same_tokens(
    shards, tmp_path, command, format, with_manifest
):
    out, back = tmp_path / "all", tmp_path / "back"
    command("export", shards, "--format", format, "-o", out, *["--seq-len", 16] * (format == "pt"))
    if not with_manifest:  # the files must stand by themselves
        (out / "manifest.json").unlink()
        (out / LOCK_NAME).unlink()
    command("import", out, "-o", back, *["--tokenizer", "bytes"] * (not with_manifest))

    expected = all_tokens(shards)
    if format == "nanogpt":  # which has no sources
        expected = {("all", "train"): FIRST + SECOND, ("all", "val"): expected["web_val", "val"]}
    assert all_tokens(back) == expected
    assert Shards(back).tokenizer_info == Shards(shards).tokenizer_info
    if format == "megatron" or (with_manifest and format != "nanogpt"):  # the documents too
        assert len({Shards(f).sequence("web_val").identity for f in (shards, back)}) == 1


def test_the_memmap_layout(shards, tmp_path):
    export_shards(shards, tmp_path, format="memmap")
    cut, total = len(FIRST), len(FIRST + SECOND)
    assert np.fromfile(tmp_path / "train.bin", "<u2").tolist() == FIRST + SECOND
    assert json.loads((tmp_path / "train.meta.json").read_text()) == {
        "total_tokens": total,
        "dtype": "uint16",
        "vocab_size": 257,
        "active_vocab_size": 257,
        "tokenizer_model": None,
        "source_stats": {"<b>&_%": cut, "web_val": total - cut},
        "source_spans": {"<b>&_%": [[0, cut]], "web_val": [[cut, total]]},
    }


def test_the_nanogpt_layout(shards, tmp_path):
    export_shards(shards, tmp_path, format="nanogpt")
    assert np.fromfile(tmp_path / "train.bin", "<u2").tolist() == FIRST + SECOND
    assert np.array_equal(np.fromfile(tmp_path / "val.bin", "<u2"), byte_ids(VAL["web_val"]))
    assert pickle.loads((tmp_path / "meta.pkl").read_bytes())["vocab_size"] == 257


@pytest.mark.parametrize("kind", ["bytes", "json", "sentencepiece"])
def test_meta_pkl_decodes_and_encodes_as_nanogpts_sampler_asks(tmp_path, kind):
    (tmp_path / "sentencepiece").write_bytes(stock_model(add_dummy_prefix=True))
    write_byte_level(tmp_path / "json", config={"eos_token": "</s>"})
    tokenizer, text = "bytes" if kind == "bytes" else tmp_path / kind, "the other\n  banana?"
    shards = make_shards(tmp_path / "s", {"a": [text]}, {"a": ["x"]}, tokenizer=tokenizer)
    export_shards(shards, tmp_path / "out", format="nanogpt")
    meta = pickle.loads((tmp_path / "out/meta.pkl").read_bytes())
    assert list(meta["itos"]) == list(range(meta["vocab_size"]))
    ids = np.fromfile(tmp_path / "out/train.bin", "<u2").tolist()
    assert "".join(meta["itos"][id_] for id_ in ids).lstrip() == text + "<|endoftext|>"
    assert Shards(shards).tokenizer().decode([meta["stoi"][c] for c in text]) == text


def test_nanogpt_is_refused_without_held_out_text(tmp_path):
    shards = make_shards(tmp_path / "s", {"a": ["text"]})
    with pytest.raises(LmprepError, match=r"val\.bin.*--format memmap"):
        export_shards(shards, tmp_path / "out", format="nanogpt")
    assert not (tmp_path / "out").exists()


def test_the_llmc_layout(shards, tmp_path):
    export_shards(shards, tmp_path, format="llmc")
    files = sorted(tmp_path.glob("web_val_train_*.bin"))
    parts = [np.fromfile(file, "<u2", offset=1024) for file in files]
    assert files[0].name == "web_val_train_000001.bin"
    assert np.concatenate(parts).tolist() == SECOND
    assert len(parts) > 1 >= np.ptp([len(part) for part in parts])
    for file, part in zip(files, parts, strict=True):
        assert np.fromfile(file, "<i4", 256).tolist() == [20240520, 1, len(part), *[0] * 253]


def test_the_pt_layout(shards, tmp_path):
    export_shards(shards, tmp_path / "out", format="pt", seq_len=16)
    folder = tmp_path / "out/web_val/train"
    files = sorted(folder.glob("*.pt"))
    rows = torch.cat([torch.load(file).long() for file in files]).tolist()
    assert rows == [SECOND[at : at + 17] for at in range(0, len(SECOND) - 16, 16)]
    assert json.loads((folder / "shard_index.json").read_text())["total_samples"] == len(rows)

    import_tokens(folder, tmp_path / "one", vocab_size=257)
    assert all_tokens(tmp_path / "one") == {("web_val", "train"): SECOND}
    files[1].unlink()
    with pytest.raises(LmprepError, match=files[1].name):
        import_tokens(folder, tmp_path / "one", vocab_size=257)


@pytest.mark.parametrize("format", FORMATS)
def test_t15_wide_ids_are_kept_or_refused_before_writing(tmp_path, format):
    tokenizer = word_tokenizer(tmp_path / "tokenizer.json", 70_000)
    wide = make_shards(tmp_path / "s", {"a": ["w32768 w65535 w65536 w70000"]}, tokenizer=tokenizer)
    if format == "nanogpt":
        with pytest.raises(LmprepError, match="16-bit"):
            export_shards(wide, tmp_path / "out", format=format)
        assert not (tmp_path / "out").exists()
        return
    export_shards(wide, tmp_path / "out", format=format, seq_len=2 if format == "pt" else None)
    import_tokens(tmp_path / "out", tmp_path / "back")
    assert all_tokens(tmp_path / "back") == {("a", "train"): [32768, 65535, 65536, 70000, 0]}


def test_another_format_replaces_only_what_lmprep_wrote(shards, tmp_path):
    (tmp_path / "val.bin").write_text("mine")
    for format in ("pt", "llmc", "megatron"):
        files = export_shards(shards, tmp_path, format=format, replace=True)["files"]
        assert folder_bytes(tmp_path).keys() == {*files, "manifest.json", "val.bin"}
    before = folder_bytes(tmp_path)
    with pytest.raises(LmprepError, match=r"val\.bin is in the way"):
        export_shards(shards, tmp_path, format="nanogpt", replace=True)
    assert folder_bytes(tmp_path) == before
    with pytest.raises(LmprepError, match="is a shards folder"):
        export_shards(shards, shards, format="nanogpt")


@pytest.mark.parametrize("names", [["train.bin"], ["train.bin", LOCK_NAME]])
def test_a_user_s_own_token_folder_is_left_as_it_was(shards, tmp_path, names):
    texts = {name: "" if name == LOCK_NAME else "mine" for name in names}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(LmprepError, match="choose another output folder"):
        export_shards(shards, tmp_path, format="nanogpt")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == texts


def test_an_export_never_replaces_the_files_that_it_reads(shards, tmp_path):
    export_shards(shards, tmp_path / "out", format="memmap")
    import_tokens(tmp_path / "out/train.bin", tmp_path / "back")
    with pytest.raises(LmprepError, match="reads its tokens from"):
        export_shards(tmp_path / "back", tmp_path / "out", format="llmc")
    with pytest.raises(LmprepError, match="no document index"):
        export_shards(tmp_path / "back", tmp_path / "other", format="megatron")
    trained = {name: ids for name, ids in all_tokens(shards).items() if name[1] == "train"}
    assert all_tokens(tmp_path / "back") == trained


def test_an_end_token_that_text_can_hold_marks_no_documents(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "tokenizer.json", 9)
    shards = make_shards(tmp_path / "s", {"a": ["w1 w2 w3"]}, tokenizer=tokenizer, eod="w2")
    export_shards(shards, tmp_path / "out", format="memmap")
    import_tokens(tmp_path / "out", tmp_path / "back")
    assert Shards(tmp_path / "back").sequence("a").documents is None


def test_damage_does_not_pass_through(tmp_path):
    shards = make_shards(tmp_path / "s", {"a": ["some text"]})
    export_shards(shards, tmp_path / "out", format="memmap")
    flip_byte(tmp_path / "out/train.bin", 0)
    with pytest.raises(LmprepError, match=r"train\.bin has changed"):
        import_tokens(tmp_path / "out", tmp_path / "back")
    flip_byte(next(shards.glob("a/*.bin")), 0)
    with pytest.raises(LmprepError, match=r"00000\.bin has changed"):
        export_shards(shards, tmp_path / "out", format="memmap")


@pytest.mark.parametrize(
    "flags", [("llmc", "--push", "me/x"), ("llmc", "--seq-len", 8), ("hf", "--seq-len", 8)]
)
def test_a_flag_for_another_format_is_refused(shards, tmp_path, command, flags):
    result = command("export", shards, "-o", tmp_path / "out", "--format", *flags, fails=True)
    assert f"{flags[1]} is only for" in result.stderr


def test_an_export_with_other_contents_needs_the_flag(shards, tmp_path):
    first = {"shards": shards, "out": tmp_path / "out", "format": "pt", "seq_len": 64}
    assert export_shards(**first) == export_shards(**first)
    before, other = folder_bytes(tmp_path / "out"), make_shards(tmp_path / "s", {"a": ["x" * 99]})
    for change in ({"shards": other}, {"format": "llmc", "seq_len": None}, {"seq_len": 32}):
        with pytest.raises(LmprepError, match="--replace"):
            export_shards(**first | change)
    assert folder_bytes(tmp_path / "out") == before


@pytest.mark.parametrize("format", FORMATS)
def test_no_file_holds_the_paths_of_the_tokenizers_trainer(tmp_path, format):
    (text := tmp_path / "text.txt").write_text("\n".join(random_texts(50)))
    options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    SentencePieceTrainer.train(input=text, model_prefix=tmp_path / "own", **options)
    model = tmp_path / "own.model"
    assert bytes(tmp_path) in model.read_bytes()
    shards = Shards(make_shards(tmp_path / "s", TRAIN, VAL, tokenizer=model, allow_lossy=True))
    export_shards(shards.folder, out := tmp_path / "out", format=format)
    assert not [name for name, data in folder_bytes(out).items() if bytes(tmp_path) in data]

    import_tokens(out, tmp_path / "copy")
    assert Shards(tmp_path / "copy").tokenizer().encode("beta") == shards.tokenizer().encode("beta")
    import_tokens(out, tmp_path / "original", tokenizer=model)
    assert Shards(tmp_path / "original").tokenizer_info == shards.tokenizer_info
