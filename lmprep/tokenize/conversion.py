"""Other files of byte-level BPE, as a `tokenizer.json` that gives their own library's ids.

Shards are identified by the bytes made here, so those must not change.
"""

import hashlib
import re
from base64 import b64decode
from codecs import BOM_UTF8, charmap_decode
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import orjson

from lmprep.errors import LmprepError
from lmprep.tokenize.byte_level import LETTERS
from lmprep.tokenize.special_tokens import FolderSettings
from lmprep.tokenize.spelling import END_OF_TEXT, halves
from lmprep.tokenize.split_rules import SPLIT_RULES
from lmprep.tokenize.tokenizers_library import Spec

VOCAB_NAME, MERGES_NAME = "vocab.json", "merges.txt"
_ALPHABET = "".join(LETTERS)
_RANK_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*[A-Za-z0-9+/]+=*[ \t]+\d+\r?\n")
_ASK_FOR_RULE = f"name it with --split-rule: {', '.join(SPLIT_RULES)}"
_CLASS_RULES = {"GPT2": "gpt2", "Roberta": "gpt2", "Bart": "gpt2", "Qwen2": "qwen"}
# Those of Tekken files that list none.
_TEKKEN_SPECIAL = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


class Converted(NamedTuple):
    content: bytes
    eos: str | None
    bos: str | None


def byte_level_spec(model: Spec, added: Iterable[Spec], pattern: str, *, nfc: bool = False) -> Spec:
    """Added tokens join the model's vocabulary too, or the library would number them itself."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokens = sorted((flags | {"special": True} | token for token in added), key=lambda t: t["id"])
    vocab = model["vocab"] | {token["content"]: token["id"] for token in tokens}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [split | {"invert": False}, level | {"use_regex": False}]
    return {
        "version": "1.0",
        "added_tokens": tokens,
        "normalizer": {"type": "NFC"} if nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": level,
        "model": {"type": "BPE"} | model | {"vocab": vocab},
    }


def _ranked_model(ranks: Iterable[tuple[str | bytes, int]]) -> Spec:
    """From base64 tokens. tiktoken joins any two neighbours that spell one, lowest rank first."""
    vocab = {
        charmap_decode(b64decode(token, validate=True), "strict", _ALPHABET)[0]: rank
        for token, rank in sorted(ranks, key=lambda pair: pair[1])
    }
    if not vocab.keys() >= set(LETTERS):
        raise ValueError("some of the 256 bytes have no token")
    if len(set(vocab.values())) < len(vocab):
        raise ValueError("two tokens have one rank")
    merges = [pair for token in vocab for pair in halves(token, vocab)]
    return {"ignore_merges": True, "vocab": vocab, "merges": merges}


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LmprepError(
            f"{path} is not a whole {kind} ({type(error).__name__}: {error}); fetch it again"
        ) from None


def is_ranks(content: bytes) -> bool:
    return bool(_RANK_LINE.match(content))


def is_tekken(content: bytes) -> bool:
    return b'"default_num_special_tokens":' in content


def from_ranks(path: Path, content: bytes, split_rule: str | None) -> Converted:
    """Lines of `BASE64 RANK`. A published file is known by its hash, and needs no `split_rule`."""
    with _reading(path, "tiktoken rank file"):
        words = content.removeprefix(BOM_UTF8).split()
        model = _ranked_model(zip(words[::2], map(int, words[1::2]), strict=True))
    digest = hashlib.sha256(content).hexdigest()[:16]
    known = next((name for name, rule in SPLIT_RULES.items() if digest in rule.sha256), None)
    if not (name := split_rule or known):
        raise LmprepError(
            f"{path} is a tiktoken rank file, which does not say how text is split; {_ASK_FOR_RULE}"
        )
    rule, taken = SPLIT_RULES[name], set(model["vocab"].values())
    free = (number for number in count() if number not in taken)
    added = [{"id": n, "content": t} for t, n in zip(rule.special, free, strict=False) if t]
    spec = byte_level_spec(model, added, rule.pattern, nfc=rule.nfc)
    return Converted(orjson.dumps(spec), rule.eos, rule.bos)


def from_tekken(path: Path, content: bytes) -> Converted:
    """The special tokens come first, and then as many ranks as fit the vocabulary's size."""
    with _reading(path, "Tekken file"):
        tekken = orjson.loads(content)
        config = tekken["config"]
        shift, size = config["default_num_special_tokens"], config["default_vocab_size"]
        used = tekken["vocab"][: size - shift]
        model = _ranked_model((token["token_bytes"], token["rank"] + shift) for token in used)
        listed = {token["rank"]: token["token_str"] for token in tekken.get("special_tokens") or []}
        names = listed or dict(enumerate(_TEKKEN_SPECIAL))
        added = [{"id": n, "content": names.get(n, f"<SPECIAL_{n}>")} for n in range(shift)]
        spec = byte_level_spec(model, added, config["pattern"])
    return Converted(orjson.dumps(spec), "</s>", "<s>")


def from_vocab_and_merges(path: Path, split_rule: str | None) -> Converted:
    """`path` is a `vocab.json`. The split rule is that of the configured class, or GPT-2's."""
    settings, merges_path = FolderSettings(path.parent), path.with_name(MERGES_NAME)
    if not merges_path.is_file():
        raise LmprepError(f"{path} is not a tokenizer.json, and needs a {MERGES_NAME} beside it")
    kind = settings.values.get("tokenizer_class") or "GPT2Tokenizer"
    if not (name := split_rule or _CLASS_RULES.get(kind.partition("Tokenizer")[0])):
        raise LmprepError(f"cannot tell how the {kind} of {path} splits text; {_ASK_FOR_RULE}")
    with _reading(path, f"byte-level vocabulary for {MERGES_NAME}"):
        vocab = orjson.loads(path.read_text("utf-8-sig"))
        lines = merges_path.read_text("utf-8-sig").splitlines()
        merges = [line.split() for line in lines if line.strip() and line[:8] != "#version"]
        if LETTERS[ord(" ")] not in vocab:
            raise ValueError("it has no token for a space")
        if unknown := [left + right for left, right in merges if left + right not in vocab]:
            raise ValueError(f"it lacks the merged token {unknown[0]!r}")
        special = [token for token in [*settings.special(), END_OF_TEXT] if token in vocab]
        added = {token: {"id": vocab[token], "content": token} for token in special}
        added |= {token["content"]: token for token in settings.added()}
    rule = SPLIT_RULES[name]
    model = {"vocab": vocab, "merges": merges}
    spec = byte_level_spec(model, added.values(), rule.pattern, nfc=rule.nfc)
    if settings.values.get("add_prefix_space") and name == "gpt2":
        spec["pre_tokenizer"] = spec["decoder"] | {"add_prefix_space": True}
    default = END_OF_TEXT if END_OF_TEXT in added else None
    return Converted(orjson.dumps(spec), settings.eos or default, settings.bos)
