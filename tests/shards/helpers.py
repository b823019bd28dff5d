"""Small corpora and shards folders for any test."""

import json
import random
import tempfile
from pathlib import Path

import numpy as np

from lmprep.prep.ingest import ingest
from lmprep.shards.manifest import FileSpan, ShardsManifest, SourceSegment, SourceSplit, TokenFile
from lmprep.shards.reader import Shards
from lmprep.shards.write.shard import shard
from lmprep.storage.files import LOCK_NAME
from lmprep.storage.manifests import FileRecord
from lmprep.tokenize.base import ByteTokenizer


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def make_corpus(folder, train, val=None):
    """Text number i of a source is row i of SOURCE/train.jsonl, or of SOURCE/val.jsonl."""
    with tempfile.TemporaryDirectory() as raw:

        def inputs(sources, split):
            return [
                f"{name}={write_jsonl(Path(raw, str(number), f'{split}.jsonl'), texts)}"
                for number, (name, texts) in enumerate(sources.items())
            ]

        held_out = inputs(val or {}, "val")
        ingest(inputs(train, "train"), folder, val=held_out, val_fraction=0, workers=1)
    return Path(folder)


def make_shards(folder, train, val=None, tokenizer="bytes", **shard_options):
    """Shards of {"source": [texts]}, made by `ingest` and `shard`. No corpus is left behind."""
    with tempfile.TemporaryDirectory() as scratch:
        corpus = make_corpus(Path(scratch, "corpus"), train, val)
        shard(corpus, folder, tokenizer=tokenizer, **({"workers": 1} | shard_options))
    return Path(folder)


def made_up_shards(folder, tokens_by_source, shard_tokens=10**9):
    """A manifest without data files, shaped as `shard` shapes that of a very large corpus."""
    files, sequences = [], []
    for source, total in sorted(tokens_by_source.items()):
        spans, segments = [], []
        for number, start in enumerate(range(0, total, shard_tokens)):
            tokens, stem = min(shard_tokens, total - start), f"{source}/train-{number:05}-000-00000"
            documents, digest = max(1, tokens // 1000), f"{len(files):032x}"
            sizes = {"path": f"{stem}.bin", "size": 2 * tokens, "tokens": tokens}
            files.append(TokenFile(**sizes, hash=digest, dtype="uint16"))
            spans.append(FileSpan(f"{stem}.bin", 0, tokens))
            segments.append(
                SourceSegment(
                    tokens=tokens,
                    digest=digest[16:],
                    documents=documents,
                    index=FileRecord(path=f"{stem}.idx", size=42 + 20 * documents, hash=digest),
                    origins=FileRecord(path=f"{stem}.origins", size=12 * documents, hash=digest),
                    made_from=digest,
                    arrival=len(files),
                )
            )
        sequences.append(SourceSplit.of(source, "train", spans, segments))
    tokenizer = ByteTokenizer().info
    ShardsManifest(
        format="bin", vocab_size=257, tokenizer=tokenizer, sequences=sequences, files=files
    ).write(Path(folder))
    return Path(folder)


def random_texts(count, seed=0, words=30):
    draw = random.Random(seed)
    vocabulary = ["alpha", "beta", "gamma", "δέλτα", "中文", "\n", "  ", "x=1;"]
    return [
        f"{seed}.{number} " + " ".join(draw.choices(vocabulary, k=draw.randint(1, words)))
        for number in range(count)
    ]


def word_tokenizer(path, largest):
    """A tokenizer.json that maps `wN` to N, and whose only special token is 0."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {"<eos>": 0} | {f"w{number}": number for number in range(1, largest + 1)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(path))
    return path


def byte_ids(texts):
    """What the `bytes` tokenizer must give."""
    return np.array([value for text in texts for value in (*text.encode(), 256)], np.int64)


def all_tokens(folder):
    """{(source, split): ids} of a shards folder."""
    shards = Shards(folder)
    sequences = [shards.sequence(s.source, s.split) for s in shards.manifest.sequences]
    return {(s.source, s.split): s.read(0, s.tokens).tolist() for s in sequences}


def folder_bytes(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != LOCK_NAME)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def flip_byte(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 1
    path.write_bytes(content)
