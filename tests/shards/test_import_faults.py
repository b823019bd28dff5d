"""`import` honours what files and their names say beyond the ids, or refuses."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from lmprep.errors import LmprepError
from lmprep.shards.interchange.importing import import_tokens
from lmprep.shards.reader import Shards
from tests.shards.foreign_files import IDS, documents, llmc, megatron, memmap, raw
from tests.shards.helpers import all_tokens, folder_bytes, word_tokenizer

FLAT = {"dtype": "uint16", "vocab_size": 200}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def files(names):
    """File number n holds the one id n."""
    return [raw(Path("data", name), [number]) for number, name in enumerate(names.split())]


def parquet(**columns):
    pq.write_table(pa.table(columns), "data/x.parquet")


@pytest.mark.parametrize(
    "names",
    [
        "train.bin val.bin",
        "Train.bin DEV.bin",
        "train/0.bin eval/0.bin",
        "train.bin heldout.bin",
        "training/0.bin evaluation/0.bin",
        "wiki_trainset.bin wiki_valset.bin",
        "wiki_train.bin wiki_val.bin",
        "train_wiki_3.bin dev_wiki.bin",
        "wiki-train/a.bin wiki-valid/a.bin",
        "train/dev_blogs.bin val/dev_blogs.bin",
        "train-00000-of-00002-a0f.npy dev-00000-of-00001-7bc.npy",
    ],
)
def test_a_split_follows_the_name_in_a_folder_and_one_at_a_time(names):
    for path in files(names):
        import_tokens(Path(*path.parts[:2]), "apart", **FLAT)
    import_tokens("data", "together", **FLAT)
    for out in ("apart", "together"):
        (source,) = Shards(out).sources
        assert all_tokens(out) == {(source, "train"): [0], (source, "val"): [1]}


@pytest.mark.parametrize(
    "name", ["test.bin", "dev_blogs.bin", "dev/0.bin", "a/unit-test.bin", "hold_out.bin"]
)
def test_a_name_that_may_be_held_out_needs_the_flag(name):
    files(f"news.bin {name}")
    for given in ("data", "data/**/*.bin"):
        with pytest.raises(LmprepError, match="--split"):
            import_tokens(given, "out", **FLAT)
    import_tokens("data", "out", name="x", split="train", **FLAT)
    assert sorted(all_tokens("out")["x", "train"]) == [0, 1]


@pytest.mark.parametrize("name", ["test.bin", "testing.bin", "testset.bin"])
def test_a_test_split_is_used_only_when_asked_for(name):
    _, test = files(f"train.bin {name}")
    import_tokens("data", "out", **FLAT)
    with pytest.raises(LmprepError, match="test split"):
        import_tokens(test, "out", **FLAT)
    import_tokens(test, "out", name="data", split="val", **FLAT)
    assert all_tokens("out") == {("data", "train"): [0], ("data", "val"): [1]}


@pytest.mark.parametrize(
    "change", [{"name": "b"}, {"split": "val"}, {"vocab_size": 300}, {"eod_id": 9}, {"path": "y"}]
)
def test_an_earlier_import_is_replaced_only_with_the_flag(change):
    options = {"path": raw(Path("x")), "out": "out", "name": "a", **FLAT}
    raw(Path("y"), IDS[::-1])
    import_tokens(**options)
    before = folder_bytes("out")
    with pytest.raises(LmprepError, match="--replace"):
        import_tokens(**options | change)
    assert folder_bytes("out") == before
    import_tokens(**options | change, replace=True)
    assert len(all_tokens("out")) == 1 and folder_bytes("out") != before


def test_converted_rows_may_grow_but_not_change():
    for rows in ([[1, 2]], [[1, 2]], [[1, 2], [3]]):
        parquet(input_ids=rows)
        import_tokens("data", "out", vocab_size=9)
    for rows in ([[1, 2]], [[1], [2, 3]], [[], [1, 2], [3]]):
        parquet(input_ids=rows)
        with pytest.raises(LmprepError, match="--replace"):
            import_tokens("data", "out", vocab_size=9)
    assert [ids for *_, ids in documents("out")] == [[1, 2], [3]]


@pytest.mark.parametrize("prefix", ["", "chosen_"])
@pytest.mark.parametrize("kind", [int, bool])
def test_padding_is_left_out_on_either_side(prefix, kind):
    columns = {
        "input_ids": [[5, 0, 0], [0, 6, 7], [0, 0, 0]],
        "attention_mask": np.array([[1, 1, 0], [0, 1, 1], [0, 0, 0]], kind).tolist(),
        "labels": [[5, 0, -100], [-100, 6, 7], [0, 0, 0]],
        "special_tokens_mask": [[0, 1, 1]] * 3,
    }
    other = {"rejected_input_ids": [[1]] * 3, "rejected_attention_mask": [[0]] * 3}
    parquet(**{prefix + name: rows for name, rows in columns.items()}, **other)
    import_tokens("data", "out", vocab_size=9, column=f"{prefix}input_ids")
    assert [ids for *_, ids in documents("out")] == [[5, 0], [6, 7]]


@pytest.mark.parametrize(
    ("name", "row"),
    [("labels", [-100, 6]), ("labels", [7]), ("completion_mask", [0, 1]), ("loss_mask", [1, 0.5])],
)
def test_a_mask_column_is_refused_until_it_is_waived(name, row):
    parquet(input_ids=[[5, 6]], **{name: [row]})
    with pytest.raises(LmprepError, match=f"{name}.*--ignore-masks"):
        import_tokens("data", "out", vocab_size=9)
    assert import_tokens("data", "out", vocab_size=9, ignore_masks=True)["tokens"] == 2


@pytest.mark.parametrize("given", ["data", "data/token_ids.npy", "data/*.npy"])
def test_a_mask_file_never_becomes_tokens(given):
    files("token_ids.npy labels_mask.npy")
    with pytest.raises(LmprepError, match=r"labels_mask\.npy.*--ignore-masks"):
        import_tokens(given, "out", **FLAT)
    import_tokens(given, "out", name="x", ignore_masks=True, **FLAT)
    assert all_tokens("out") == {("x", "train"): [0]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.bin", b"LITPKDS" + bytes(17), "LitGPT"),
        ("b.bin", gzip.compress(bytes(99), mtime=0), "compressed"),
        ("b.bin", pickle.dumps(IDS), "pickle"),
        ("b.bin", safetensors.numpy.save({"ids": np.arange(9)}), "safetensors"),
        ("b.bin", np.array([20240522, 1, *[0] * 300], "<i4").tobytes(), "llm.c"),
        ("b.bin.zst", b"", "does not read"),
        ("doc_offsets.npy", bytes(8), "like an index"),
        ("index.json", b'{"chunks": [{"filename": "a.bin"}]}', "litdata"),
    ],
    ids=range(8),
)
def test_what_is_not_bare_ids_is_refused(name, content, message):
    files("a.bin")
    Path("data", name).write_bytes(content)
    with pytest.raises(LmprepError, match=message):
        import_tokens("data", "out", dtype="uint16", vocab_size=65536)


def test_a_known_header_counts_under_any_name_and_a_link_counts_once():
    with Path("data/x.bin").open("wb") as file:
        np.save(file, np.array(IDS, "<u2"))
    Path("data/y.bin").symlink_to("x.bin")
    for path in ("data", llmc(Path("z.tokens"), IDS)):
        import_tokens(path, "out", vocab_size=200)
    assert all_tokens("out") == {("data", "train"): IDS, ("z", "train"): IDS}


@pytest.mark.parametrize("given", ["data", "data/wiki"])
def test_megatron_s_cache_is_no_data(given):
    megatron(Path("data/wiki.bin"), [100])
    raw(Path("data/wiki/cache/GPTDataset_indices/0f-train-sample_index.npy"))
    assert import_tokens(given, "out", vocab_size=200)["tokens"] == 100


@pytest.mark.parametrize("in_pickle", [False, True])
def test_a_tokenizer_must_agree_with_the_stated_vocabulary(in_pickle):
    if in_pickle:
        raw(Path("data/train.bin"))
        Path("data/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 200}))
    else:
        memmap(Path("data"))
    with pytest.raises(LmprepError, match=r"of 200.*--vocab-size 257"):
        import_tokens("data", "out", tokenizer="bytes")
    assert import_tokens("data", "out", tokenizer="bytes", vocab_size=257)["vocab_size"] == 257


def test_a_type_too_narrow_for_the_vocabulary_is_refused():
    parquet(input_ids=pa.array([[1]], pa.list_(pa.uint16())))
    for path in ("data", raw(Path("x.bin"))):
        with pytest.raises(LmprepError, match="wrapped"):
            import_tokens(path, "out", dtype="uint16", vocab_size=100_000)
    import_tokens("x.bin", "out", dtype="uint16", vocab_size=65_537)


def test_the_separator_must_occur_and_becomes_the_tokenizer_s():
    options = {"dtype": "uint16", "tokenizer": word_tokenizer(Path("tokenizer.json"), 199)}
    with pytest.raises(LmprepError, match="never occurs"):
        import_tokens(raw(Path("x.bin")), "out", eod_id=0, **options)
    with pytest.raises(LmprepError, match="has the id 0, not 9"):
        import_tokens("x.bin", "out", eod_id=9, eod="<eos>", **options)
    import_tokens("x.bin", "out", eod_id=9, **options)
    assert Shards("out").tokenizer().info == Shards("out").tokenizer_info
    assert Shards("out").tokenizer_info.eod_id == 9


def test_a_tokenizer_s_settings_for_exports_are_no_other_vocabulary():
    """Older imports stored none."""
    options = {"dtype": "uint16", "tokenizer": word_tokenizer(Path("tokenizer.json"), 199)}
    import_tokens(raw(Path("a.bin")), "out", **options)
    before = folder_bytes("out")
    Path("tokenizer_config.json").write_text('{"pad_token": "<eos>"}')
    import_tokens("a.bin", "out", **options)
    assert folder_bytes("out") == before
    import_tokens(raw(Path("b.bin")), "out", **options)
    import_tokens(raw(Path("b.bin"), [7]), "out", replace=True, **options)
    assert all_tokens("out") == {("a", "train"): IDS, ("b", "train"): [7]}
