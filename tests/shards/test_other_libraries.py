"""Megatron's and datatrove's own code reads our files, and writes files that we read."""

import shutil
import warnings

import numpy as np
import pytest
import torch

from lmprep.errors import LmprepError
from lmprep.shards.documents import iter_documents
from lmprep.shards.interchange.exporting import export_shards
from lmprep.shards.interchange.importing import import_tokens
from tests.shards.helpers import flip_byte, make_shards, word_tokenizer
from tests.train.test_conversations import chat_shards

sizes = pytest.mark.parametrize("largest", [60_000, 70_000], ids=["16-bit", "32-bit"])


def documents_up_to(largest):
    draw = np.random.default_rng(0)
    return [[*draw.integers(1, largest, size).tolist(), largest, 0] for size in range(30)]


def spelled(documents):
    return [" ".join(f"w{id}" for id in ids[:-1]) for ids in documents]


def our_shards(tmp_path, largest, **options):
    tokenizer = word_tokenizer(tmp_path / "tokenizer.json", largest)
    texts = {"a": spelled(documents_up_to(largest))}
    return make_shards(tmp_path / "ours", texts, tokenizer=tokenizer, **options)


def imported(folder):
    return [document["ids"] for document in iter_documents(folder)]


@pytest.fixture(scope="module")
def megatron():
    with warnings.catch_warnings(action="ignore"):  # about GPU libraries that it would like
        module = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    from megatron.core.safe_globals import SAFE_GLOBALS

    # The import lets `torch.load` build these. Leaving this block forbids them again.
    with torch.serialization.safe_globals(SAFE_GLOBALS):
        return module


@sizes
def test_megatron_reads_our_shards_and_our_export(tmp_path, megatron, largest):
    shards = our_shards(tmp_path, largest, shard_tokens=200)
    export_shards(shards, tmp_path / "export", format="megatron")
    for files in (sorted(shards.glob("a/*.bin")), [tmp_path / "export/a_train.bin"]):
        datasets = [megatron.IndexedDataset(str(file.with_suffix(""))) for file in files]
        read = [dataset[n].tolist() for dataset in datasets for n in range(len(dataset))]
        assert read == documents_up_to(largest)
        assert all(d.document_indices.tolist() == list(range(len(d) + 1)) for d in datasets)


def test_megatron_reads_shards_of_conversations(tmp_path, megatron):
    shards = chat_shards(tmp_path)
    [file] = shards.glob("talk/train-*.bin")
    dataset = megatron.IndexedDataset(str(file.with_suffix("")))
    ours = iter_documents(shards, "talk", "train")
    assert [dataset[n].tolist() for n in range(len(dataset))] == [each["ids"] for each in ours]


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_we_read_megatron_s_files_with_several_sequences_to_a_document(tmp_path, megatron, dtype):
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "text_document.bin"), dtype=dtype)
    for ids in documents_up_to(60_000):
        for sentence in torch.tensor(ids).split(7):
            builder.add_item(sentence)
        builder.end_document()
    builder.finalize(str(tmp_path / "text_document.idx"))
    import_tokens(tmp_path / "text_document", tmp_path / "shards", vocab_size=60_001)
    assert imported(tmp_path / "shards") == documents_up_to(60_000)


@sizes
def test_we_read_datatrove_s_files(tmp_path, largest):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer

    tokenizer = word_tokenizer(tmp_path / "tokenizer.json", largest)
    DocumentTokenizer(
        str(tmp_path / "ds"), str(tokenizer), eos_token="<eos>", shuffle_documents=False
    ).run([Document(text, id="") for text in spelled(documents_up_to(largest))])
    import_tokens(tmp_path / "ds", tmp_path / "shards", tokenizer=tokenizer)
    assert imported(tmp_path / "shards") == documents_up_to(largest)

    index = next(tmp_path.glob("ds/*.ds.index"))
    index.write_bytes(index.read_bytes()[:-8])
    with pytest.raises(LmprepError, match=index.name):
        import_tokens(tmp_path / "ds", tmp_path / "other", tokenizer=tokenizer)


@sizes
def test_datatrove_reads_our_shard(tmp_path, largest):
    from datatrove.utils.dataset import DatatroveFileDataset

    path = shutil.copy(next(our_shards(tmp_path, largest).glob("a/*.bin")), tmp_path / "a.ds")
    dataset = DatatroveFileDataset(str(path), seq_len=10, token_size=2 if largest < 65536 else 4)
    ids = np.concatenate(documents_up_to(largest))
    windows = [dataset[number]["input_ids"].tolist() for number in range(len(dataset))]
    assert windows == ids[: len(ids) // 11 * 11].reshape(-1, 11).tolist()


@pytest.mark.parametrize("chunks", [None, 16])
def test_we_read_datatrove_s_merged_files(tmp_path, chunks):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger

    tokenizer, merged = word_tokenizer(tmp_path / "tokenizer.json", 99), tmp_path / "merged"
    DocumentTokenizer(
        str(tmp_path / "ds"), str(tokenizer), eos_token="<eos>", save_loss_metadata=True, seed=0
    ).run([Document(text, id="") for text in spelled(documents_up_to(99))])
    options = {"max_tokens_per_file": 200, "save_loss_metadata": True, "shuffle_chunk_size": chunks}
    DocumentTokenizerMerger(str(tmp_path / "ds"), str(merged), "web", seed=0, **options).run()
    import_tokens(merged, tmp_path / "shards", tokenizer=tokenizer)
    written = [id for path in sorted(merged.glob("*.ds")) for id in np.fromfile(path, "<u2")]
    assert [id for ids in imported(tmp_path / "shards") for id in ids] == written
    assert chunks or sorted(imported(tmp_path / "shards")) == sorted(documents_up_to(99))

    flip_byte(merged / "000_web.ds.loss")
    with pytest.raises(LmprepError, match=r"000_web\.ds\.loss masks"):
        import_tokens(merged, tmp_path / "other", tokenizer=tokenizer)
    for path in merged.glob("001_*"):
        path.unlink()
    with pytest.raises(LmprepError, match="restore the missing"):
        import_tokens(merged, tmp_path / "other", tokenizer=tokenizer)
