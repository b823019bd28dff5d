"""`lmprep tokenize`: from a corpus to a tokenizer folder."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, get_args

import pyarrow as pa

from lmprep.errors import LmprepError, suggest
from lmprep.prep.corpus import CorpusManifest, Part
from lmprep.progress import note
from lmprep.storage.files import StrPath, hash_json
from lmprep.storage.output_folder import open_output
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.byte_bpe import learn_byte_bpe
from lmprep.tokenize.chat.default import DEFAULT_TEMPLATE, ROLE_TOKENS
from lmprep.tokenize.info import JSON_NAME, MODEL_NAME
from lmprep.tokenize.manifest import ModelType, SourceReport, TokenizerManifest, TokenizerSettings
from lmprep.tokenize.sampling import draw_sample
from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
from lmprep.tokenize.tokenizer_json import HuggingFaceTokenizer
from lmprep.tokenize.vocabulary import BUILT_IN, default_vocab_size, learn_model, reserved_ids
from lmprep.units import format_bytes, parse_bytes, parse_count

# To stay under 4 GB. On text without spaces, such as Chinese, BPE needs 80 bytes for each byte.
# Unigram is limited by its time.
_DEFAULT_SAMPLE_BYTES = {"bpe": 36_000_000, "unigram": 50_000_000, "byte-bpe": 36_000_000}
_MAX_SAMPLE_BYTES = 2_000_000_000  # the unigram trainer counts characters in 32 bits
_MAX_VOCAB_SIZE = 1_000_000
_MEASURED_BYTES = 2_000_000  # of each source, for its bytes per token


class SourceSample(TypedDict):
    sample_bytes: int
    bytes_per_token: float


class TrainedTokenizer(TypedDict):
    model_type: ModelType
    vocab_size: int
    hash: str
    sources: dict[str, SourceSample]


def train_tokenizer(
    corpus: StrPath,
    out: StrPath,
    *,
    vocab_size: int | str | None = None,
    model_type: ModelType = "bpe",
    sample_bytes: int | str | None = None,
    special: Sequence[str] = (),
    replace: bool = False,
) -> TrainedTokenizer:
    """Train a lossless tokenizer on a sample of `corpus`'s training text.

    Writes `out/tokenizer.model`, or for "byte-bpe" `out/tokenizer.json`. The first ids are
    pad 0, BOS 1, EOS 2, unk 3 and then the `special` tokens. A corpus with conversations also gets
    role tokens and a chat template.
    `vocab_size` defaults to a size that suits the sample, and `sample_bytes` to what fits in 4 GB
    of memory. A finished tokenizer of the same corpus and settings is kept; another is overwritten
    only with `replace`.

    Returns the tokenizer's size and hash, and each source's sample size and bytes per token.
    """
    corpus, out = Path(corpus), Path(out)
    source = CorpusManifest.read(corpus)
    has_chats = any(each.settings.chat for each in source.sources.values())
    tokens = [special] if isinstance(special, str) else list(special)
    settings = _settings(vocab_size, model_type, sample_bytes, tokens + ROLE_TOKENS * has_chats)
    parts = [part for part in source.parts if part.split == "train"]
    if not parts:
        raise LmprepError(f"{corpus} has no training text; ingest some first")
    identity = hash_json([[part.source, part.file.hash] for part in parts])
    with open_output(out, "tokenize", TokenizerManifest) as output:
        if output.is_new:
            output.check_free({JSON_NAME if model_type == "byte-bpe" else MODEL_NAME})
        manifest = output.previous
        if manifest and not replace:
            output.refuse_to_replace(_differences(manifest, settings, identity))
        if (
            manifest
            and (manifest.settings, manifest.corpus) == (settings, identity)
            and not any(file.fault(out) for file in manifest.stored_files())
        ):
            note(f"{out} is up to date")
            output.finish(manifest)
        else:
            tokenizer, sources = _train(corpus, parts, settings)
            if has_chats:
                tokenizer.info = tokenizer.info.changed(config={"chat_template": DEFAULT_TEMPLATE})
            manifest = TokenizerManifest(
                settings=settings, corpus=identity, tokenizer=tokenizer.info, sources=sources
            )
            if not replace:  # a damaged one is made again, which a newer library may do otherwise
                output.refuse_to_replace(output.outdated_by(manifest))
            with output.draft() as draft:
                tokenizer.save(draft)
                output.move_in(draft, manifest)
    return {
        "model_type": settings.model_type,
        "vocab_size": manifest.tokenizer.vocab_size,
        "hash": manifest.tokenizer.hash,
        "sources": manifest.plain()["sources"],
    }


def _differences(stored: TokenizerManifest, settings: TokenizerSettings, corpus: str) -> list[str]:
    before = stored.settings.plain()
    found = [
        f"a tokenizer with another --{key.replace('_', '-')}"
        for key, value in settings.plain().items()
        if before.get(key) != value
    ]
    if stored.corpus != corpus:
        found.append("a tokenizer of other text (appended text needs only `lmprep shard`)")
    return found


def _settings(
    vocab_size: int | str | None,
    model_type: ModelType,
    sample_bytes: int | str | None,
    special: list[str],
) -> TokenizerSettings:
    if model_type not in (choices := get_args(ModelType)):
        raise LmprepError(f"unknown --model-type {model_type!r}; {suggest(model_type, choices)}")
    tokens = list(dict.fromkeys(special))
    for token in tokens:
        if len(token) < 2 or not token.isprintable() or re.search(r"[\s\u2581]|^<0x..>$", token):
            raise LmprepError(
                f"--special {token!r} cannot be told from text; a special token has two or more "
                "printable characters and no space, like <|user|>"
            )
    tokens = [token for token in tokens if token not in BUILT_IN]
    size = None if vocab_size is None else parse_count(vocab_size)
    if size is not None and not reserved_ids(tokens) < size <= _MAX_VOCAB_SIZE:
        raise LmprepError(
            f"--vocab-size must be from {reserved_ids(tokens) + 1} (256 bytes, the special tokens "
            f"and a space) to {_MAX_VOCAB_SIZE}, not {size}"
        )
    budget = None if sample_bytes is None else parse_bytes(sample_bytes)
    if budget is not None and not 0 < budget <= _MAX_SAMPLE_BYTES:
        raise LmprepError(
            f"--sample-bytes must be from 1 to {format_bytes(_MAX_SAMPLE_BYTES)}, "
            f"not {sample_bytes}"
        )
    return TokenizerSettings(
        model_type=model_type, vocab_size=size, sample_bytes=budget, special=tokens
    )


def _default_sample_bytes(parts: list[Part], model_type: ModelType) -> int:
    """Less where documents are only a few words: each takes as much memory as 8 bytes of text."""
    size, documents = sum(p.text_bytes for p in parts), sum(p.documents for p in parts)
    return _DEFAULT_SAMPLE_BYTES[model_type] * size // (size + 8 * documents)


def _train(
    corpus: Path, parts: list[Part], settings: TokenizerSettings
) -> tuple[Tokenizer, dict[str, SourceReport]]:
    budget = settings.sample_bytes or _default_sample_bytes(parts, settings.model_type)
    sample = draw_sample(corpus, parts, budget)
    sizes = {name: sum(len(text.encode()) for text in own) for name, own in sample.items()}
    total = sum(sizes.values())
    size = settings.vocab_size or default_vocab_size(total, settings.special)
    note(f"Learning up to {size:,} {settings.model_type} pieces from {format_bytes(total)} of text")
    passages = [text for own in sample.values() for text in own]
    tokenizer: Tokenizer
    if settings.model_type == "byte-bpe":
        content = learn_byte_bpe(passages, size, settings)
        tokenizer = HuggingFaceTokenizer(content, JSON_NAME, "</s>", "<s>")
    else:
        tokenizer = SentencePieceTokenizer(learn_model(passages, size, settings), MODEL_NAME)
    return tokenizer, {
        name: SourceReport(
            sample_bytes=sizes[name],
            bytes_per_token=_bytes_per_token(tokenizer, own[:: sizes[name] // _MEASURED_BYTES + 1]),
        )
        for name, own in sample.items()
    }


def _bytes_per_token(tokenizer: Tokenizer, passages: list[str]) -> float:
    ids, _ = tokenizer.encode_documents(pa.array(passages, pa.large_string()), bos=False)
    size = sum(len(passage.encode()) for passage in passages)
    return round(size / max(len(ids) - len(passages), 1), 3)
