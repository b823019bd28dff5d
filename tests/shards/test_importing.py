"""`import` of each format, and into an earlier import."""

import os
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lmprep.errors import LmprepError
from lmprep.shards.documents import iter_documents
from lmprep.shards.interchange import adopting
from lmprep.shards.interchange.importing import import_tokens
from lmprep.shards.reader import Shards
from lmprep.shards.verify import verify_shards
from lmprep.storage.output_folder import OutputFolder
from tests.shards.foreign_files import IDS, documents, llmc, megatron, memmap, raw
from tests.shards.helpers import all_tokens, byte_ids, flip_byte, folder_bytes, make_shards

SPANS = {"web": [[0, 30], [50, 90]], "code": [[30, 50], [90, 100]]}


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "shards"


@pytest.mark.parametrize("named", ["", "train.bin", "train.meta.json"])
def test_interleaved_spans_are_used_in_place(data, out, named):
    memmap(data, [*IDS, 0, 0, 0], source_spans=SPANS, source_stats={"web": 70, "code": 30})
    before = folder_bytes(data)
    import_tokens(data / named, out)

    web = IDS[:30] + IDS[50:90]
    assert all_tokens(out) == {("web", "train"): web, ("code", "train"): IDS[30:50] + IDS[90:]}
    windows = Shards(out).sequence("web").gather(np.arange(62), 9)
    assert windows.tolist() == [web[start : start + 9] for start in range(62)]
    assert (list(folder_bytes(out)), folder_bytes(data)) == (["manifest.json"], before)
    assert verify_shards(out) == []


def test_in_place_files_move_with_the_folder_and_are_verified(tmp_path):
    import_tokens(raw(tmp_path / "a/x.bin"), tmp_path / "a/s", dtype="uint16", vocab_size=200)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert all_tokens(moved / "s") == {("x", "train"): IDS}
    flip_byte(moved / "x.bin")
    assert "x.bin has changed" in verify_shards(moved / "s")[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"source_stats": {"web": 70, "code": 30}}, r'"code": \[\[70, 100'),
        ({"source_spans": {"web": [[10, 20]], "none": []}}, "90 tokens are in no source"),
        ({"source_spans": SPANS, "source_stats": {"web": 60, "code": 40}}, "not the 60"),
    ],
)
def test_tokens_whose_source_is_in_doubt_need_one_name(data, out, fields, message):
    with pytest.raises(LmprepError, match=f"{message}.*--name"):
        import_tokens(memmap(data, **fields), out)
    import_tokens(data, out, name="all")
    assert all_tokens(out) == {("all", "train"): IDS}


def test_a_wide_type_in_any_case_and_one_name_for_all(data, out):
    ids = [70_000 + id for id in IDS]
    memmap(data, ids, "uint32", dtype="NP.UInt32", vocab_size=80_000, source_spans=SPANS)
    import_tokens(data, out, name="all")
    assert all_tokens(out) == {("all", "train"): ids}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "float16"}, "give --dtype"),
        ({"dtype": None}, "give --dtype"),
        ({"total_tokens": 101}, "promises 101"),
        ({"total_tokens": 99}, "more than zeros"),
        ({"total_tokens": "100"}, "total_tokens"),
        ({"vocab_size": 100}, r"train.bin has the id 100 at token offset 95"),
        ({"vocab_size": None}, "give --vocab-size"),
        ({"source_stats": {"a": 60, "b": 30}}, "sum to 90"),
        ({"source_spans": {"a": [[0, 60]], "b": [[59, 100]]}}, "overlap at token 59"),
        ({"source_spans": {"a": [[0, 101]]}}, "not within"),
        ({"source_spans": {"a": [0, 100]}}, "pairs"),
    ],
)
def test_a_faulty_meta_file_is_refused(data, out, fields, message):
    with pytest.raises(LmprepError, match=message):
        import_tokens(memmap(data, **fields), out)
    assert not (out / "manifest.json").exists()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "uint32", "int64"])
def test_a_raw_file_has_one_identity_in_any_type(data, tmp_path, dtype):
    import_tokens(raw(data / "x.bin", IDS, dtype), tmp_path / "a", dtype=dtype, vocab_size=200)
    raw(data / "parts/2.bin", IDS[:40])
    raw(data / "parts/10.bin", IDS[40:])
    import_tokens(data / "parts", tmp_path / "b", dtype="uint16", vocab_size=200, name="x")
    assert all_tokens(tmp_path / "a") == all_tokens(tmp_path / "b") == {("x", "train"): IDS}
    assert len({Shards(tmp_path / name).sequence("x").identity for name in "ab"}) == 1


@pytest.mark.parametrize(
    ("ids", "stored", "options", "message"),
    [
        (IDS, "uint16", {"dtype": None}, "give --dtype"),
        (IDS, "uint16", {"vocab_size": None}, "give --vocab-size or --tokenizer"),
        (IDS, "uint16", {"dtype": "float32"}, "unknown --dtype"),
        (IDS, "uint16", {"tokenizer": "bytes"}, "leave out --vocab-size"),
        ([1, 2, 3], "uint8", {}, "not a whole number"),
        (IDS * 3, "uint32", {}, "wider type"),
        ([1, 65536 + 7], "uint32", {"dtype": "uint32"}, "id 65543 at token offset 1"),
        ([1, 2, -1], "int32", {"dtype": "int32"}, "id -1 at token offset 2"),
        ([], "uint16", {}, "holds no tokens"),
    ],
)
def test_a_raw_file_is_never_guessed_at_or_clamped(data, out, ids, stored, options, message):
    options = {"dtype": "uint16", "vocab_size": 200} | options
    with pytest.raises(LmprepError, match=message):
        import_tokens(raw(data / "x.bin", ids, stored), out, **options)


def test_npy_files_with_and_without_a_header(data, out):
    np.save(data / "numpy.npy", np.array(IDS, np.int32))
    import_tokens(data / "numpy.npy", out, vocab_size=200)
    import_tokens(raw(data / "olmo.npy"), out, vocab_size=200, dtype="uint16")
    assert all_tokens(out) == {("numpy", "train"): IDS, ("olmo", "train"): IDS}


def test_a_nanogpt_folder(data, out):
    raw(data / "train.bin")
    raw(data / "val.bin", [1, 2])
    (data / "input.txt").write_text("passed over")
    (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 105, "stoi": {"a": 0}}))
    assert import_tokens(data, out)["vocab_size"] == 105
    assert all_tokens(out) == {("data", "train"): IDS, ("data", "val"): [1, 2]}


def test_what_an_import_lacks_is_refused_by_name(data, out):
    import_tokens(raw(data / "x.bin"), out, dtype="uint16", vocab_size=200)
    with pytest.raises(LmprepError, match="no tokenizer"):
        Shards(out).tokenizer()
    with pytest.raises(LmprepError, match=r"no document index.*--eod-id"):
        list(iter_documents(out))
    import_tokens(data / "x.bin", out, dtype="uint16", vocab_size=200, eod_id=50, replace=True)
    assert documents(out) == [(None, None, IDS[:46]), (None, None, IDS[46:])]
    with pytest.raises(LmprepError, match="no origins"):
        Shards(out).sequence("x").origins([0])


def test_found_documents_have_the_identity_of_native_shards(data, out, monkeypatch):
    monkeypatch.setattr(adopting, "_SEGMENT_TOKENS", 8)
    texts = ["one", "two", "a longer one", "four"]
    path = raw(data / "a.bin", byte_ids(texts))
    import_tokens(path, out, dtype="uint16", tokenizer="bytes", eod_id=256)
    native = Shards(make_shards(data / "native", {"a": texts})).sequence("a")
    assert [found["text"] for found in iter_documents(out)] == texts
    assert len(Shards(out).sequence("a").segments) == 3
    assert Shards(out).sequence("a").identity == native.identity
    assert verify_shards(out) == []


def test_a_run_can_pin_an_import_that_later_grows(data, out, monkeypatch):
    monkeypatch.setattr("lmprep.shards.identity.BLOCK_TOKENS", 16)
    monkeypatch.setattr(adopting, "_SEGMENT_TOKENS", 64)
    identities = []
    for number in range(2):
        raw(data / f"{number}.bin")
        import_tokens(data, out, dtype="uint16", vocab_size=200)
        identities.append(Shards(out).sequence("data").identity)
    assert Shards(out).sequence("data", tokens=100).identity == identities[0] != identities[1]


@pytest.mark.parametrize(
    ("variant", "vocab_size"), [((20240520, 1, "uint16"), 50257), ((20240801, 7, "uint32"), 128256)]
)
def test_llmc_shards(data, out, variant, vocab_size):
    llmc(data / "fineweb_val_000000.bin", [vocab_size - 1], *variant)
    llmc(data / "fineweb_train_000001.bin", IDS[:60], *variant)
    last = llmc(data / "fineweb_train_000002.bin", IDS[60:], *variant)
    assert import_tokens(data, out)["vocab_size"] == vocab_size
    assert all_tokens(out) == {("fineweb", "train"): IDS, ("fineweb", "val"): [vocab_size - 1]}
    os.truncate(last, 1100)
    with pytest.raises(LmprepError, match=r"000002\.bin has 1,100 bytes"):
        import_tokens(data, out)


def test_empty_megatron_documents_are_counted(data, out):
    megatron(data / "books.bin", [0, 60, 0, 40])
    import_tokens(data / "books", out, vocab_size=200)
    assert documents(out) == [(None, None, IDS[:60]), (None, None, IDS[60:])]
    counts = {"read": 4, "kept": 2, "repaired": 0, "dropped": {"empty": 2}}
    assert Shards(out).counts == {"books": counts}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 198), "promises 100"),
        (lambda path: os.truncate(path.with_suffix(".idx"), 60), "header promises"),
        (lambda path: flip_byte(path.with_suffix(".idx"), 0), "MMIDIDX"),
        (Path.unlink, r"books\.bin does not exist"),
    ],
)
def test_a_damaged_megatron_pair_is_refused(data, out, damage, message):
    megatron(data / "intact.bin", [100])
    damage(megatron(data / "books.bin", [60, 40]))
    with pytest.raises(LmprepError, match=message):
        import_tokens(data, out, vocab_size=200)


@pytest.mark.parametrize("index", [None, '{"shards": [{"file": "0.pt", "length": 99}]}', "{"])
def test_pt_shards_of_every_shape_whatever_their_index_says(data, out, index):
    torch.save(torch.arange(12).reshape(3, 4)[1:, :3], data / "0.pt")
    torch.save(torch.tensor([7, 8], dtype=torch.uint16), data / "1.pt")
    torch.save([[1], [], torch.tensor([2, 3], dtype=torch.int16), (4, 5, 6)], data / "2.pt")
    torch.save(torch.tensor([[9]]), data / "3.pt", _use_new_zipfile_serialization=False)
    if index:
        (data / "shard_index.json").write_text(index)
    import_tokens(data, out, vocab_size=11)
    assert documents(out) == [
        ("data/0.pt", 0, [4, 5, 6]),
        ("data/0.pt", 1, [8, 9, 10]),
        ("data/1.pt", 0, [7, 8]),
        ("data/2.pt", 0, [1]),
        ("data/2.pt", 2, [2, 3]),
        ("data/2.pt", 3, [4, 5, 6]),
        ("data/3.pt", 0, [9]),
    ]
    assert Shards(out).counts["data"]["dropped"] == {"empty": 1}
    assert verify_shards(out) == []


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (torch.ones(2, 3), "float32"),
        (torch.ones(2, 3, 4, dtype=torch.int64), "3-D"),
        ({"input_ids": torch.tensor([1])}, "is a dict"),
        ([[1], [2.5]], "row 1 of"),
        ([[1], [2, -100]], r"row 1 of .*0\.pt has the id -100 at token offset 1"),
        (torch.tensor([[1, 2], [65537, 3]]), "row 1 of .* id 65537 at token offset 0"),
    ],
)
def test_a_pt_file_that_is_no_shard_is_refused(data, out, stored, message):
    torch.save(stored, data / "0.pt")
    with pytest.raises(LmprepError, match=message):
        import_tokens(data, out, vocab_size=11)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_runs_code(data, out, tmp_path):
    planted = MakesAFolder(tmp_path / "ran")
    torch.save([planted], tmp_path / "0.pt")
    with pytest.raises(LmprepError, match="could run code"):
        import_tokens(tmp_path / "0.pt", out, vocab_size=200)
    raw(data / "train.bin")
    (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 200, "itos": planted}))
    with pytest.raises(LmprepError, match=r"meta\.pkl.*only plain data"):
        import_tokens(data, out)
    import_tokens(data, out, vocab_size=200)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("type", [pa.list_(pa.int64()), pa.large_list(pa.uint8())])
def test_parquet_lists_with_their_splits(data, out, type, capsys):
    def write(name, rows):
        pq.write_table(pa.table({"scores": rows, "tokenized": pa.array(rows, type)}), data / name)

    write("train_0.parquet", [[1, 2], None, [], [3]])
    write("train_1.parquet", [[0, 4]])
    write("val.parquet", [[5]])
    write("test.parquet", [[6]])
    (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 32}))
    assert import_tokens(data, out, name="chess")["vocab_size"] == 32
    assert documents(out) == [
        ("chess/train_0.parquet", 0, [1, 2]),
        ("chess/train_0.parquet", 3, [3]),
        ("chess/train_1.parquet", 0, [0, 4]),
        ("chess/val.parquet", 0, [5]),
    ]
    assert all_tokens(out)["chess", "val"] == [5]
    counts = {"read": 6, "kept": 4, "repaired": 0, "dropped": {"null": 1, "empty": 1}}
    assert Shards(out).counts == {"chess": counts}
    assert "test.parquet, a test split" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("columns", "column", "message"),
    [
        ({"text": ["a"]}, None, "use `lmprep ingest`"),
        ({"a": [[1]], "b": [[2]]}, None, "choose one with --column"),
        ({"tokens": [[1]]}, "token", "did you mean 'tokens'"),
        ({"a": [[1], [2, None]]}, None, "row 1 of .* has a null"),
        ({"a": [[1]] * 2000 + [[3, 40]]}, None, "row 2000 of .* id 40"),
    ],
)
def test_a_faulty_parquet_file_is_refused(data, out, columns, column, message):
    pq.write_table(pa.table(columns), data / "x.parquet")
    with pytest.raises(LmprepError, match=message):
        import_tokens(data, out, vocab_size=32, column=column)


def test_sub_folders_are_sources_and_formats_do_not_mix(data, out):
    for name in ("web/train/0.bin", "web/validation/0.bin", "code/x.bin", "top.bin"):
        raw(data / name)
    import_tokens(data, out, dtype="uint16", vocab_size=200)
    names = [("code", "train"), ("data", "train"), ("web", "train"), ("web", "val")]
    assert list(all_tokens(out)) == names
    torch.save(torch.tensor([1]), data / "checkpoint.pt")
    with pytest.raises(LmprepError, match="mixes formats"):
        import_tokens(data, out, dtype="uint16", vocab_size=200)


def test_no_file_is_read_twice_or_from_an_earlier_output(data, out):
    raw(data / "a/0.bin")
    (data / "a/loop").symlink_to(data)
    for folder in (data / "first", data / "first", out):
        import_tokens(data, folder, dtype="uint16", vocab_size=200, eod_id=9)
        assert all_tokens(folder) == {("a", "train"): IDS}


def test_a_glob_chooses_files(data, out):
    for number, name in enumerate(["web_1.bin", "web_0.bin", "other.bin", "web_notes.txt"]):
        raw(data / name, [number])
    import_tokens(data / "web_*", out, dtype="uint16", vocab_size=200)
    assert all_tokens(out) == {("data", "train"): [1, 0]}


def test_imports_add_up_and_a_failed_one_loses_nothing(data, out):
    options = {"dtype": "uint16", "vocab_size": 200}
    import_tokens(raw(data / "a.bin"), out, **options)
    import_tokens(raw(data / "held.bin", [1]), out, name="a", split="val", **options)
    with pytest.raises(LmprepError, match="another vocabulary"):
        import_tokens(raw(data / "b.bin", [2]), out, dtype="uint16", vocab_size=300)
    for name in "ab":
        with pytest.raises(LmprepError, match="id 200"):
            import_tokens(raw(data / "b.bin", [200]), out, name=name, **options)
    assert all_tokens(out) == {("a", "train"): IDS, ("a", "val"): [1]}
    import_tokens(raw(data / "b.bin", [2]), out, **options)
    assert all_tokens(out) == {("a", "train"): IDS, ("a", "val"): [1], ("b", "train"): [2]}


def test_a_half_replaced_source_must_be_imported_again(data, out, monkeypatch):
    options = {"dtype": "uint16", "vocab_size": 200, "eod_id": 9, "replace": True}
    import_tokens(raw(data / "a.bin"), out, **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(OutputFolder, "finish", lambda *_: 1 / 0)
        import_tokens(raw(data / "a.bin", [9, *IDS[5:]]), out, **options)
    with pytest.raises(LmprepError, match=r"'a' into .* is unfinished"):
        import_tokens(raw(data / "b.bin"), out, **options)
    for name in ("a.bin", "b.bin"):
        import_tokens(raw(data / name), out, **options)
    assert verify_shards(out) == []


def test_importing_beside_the_files_never_deletes_them(data):
    for name in ("a.bin", "b.bin"):
        import_tokens(
            raw(data / name), data, name="x", dtype="uint16", vocab_size=200, eod_id=9, replace=True
        )
    assert {"a.bin", "b.bin"} < folder_bytes(data).keys()
    assert verify_shards(data) == []


def test_native_shards_are_neither_imported_nor_overwritten(data, out):
    native = make_shards(out, {"a": ["x"]})
    with pytest.raises(LmprepError, match="already is a shards folder"):
        import_tokens(native, data)
    with pytest.raises(LmprepError, match="made by `lmprep shard`"):
        import_tokens(memmap(data), native)
    import_tokens(data, data / "imported")
    with pytest.raises(LmprepError, match="made by `lmprep import`"):
        make_shards(data / "imported", {"a": ["x"]})
