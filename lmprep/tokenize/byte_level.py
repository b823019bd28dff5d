"""Recognise a `tokenizer.json` of GPT-2's kind, which the compiled encoder can run."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lmprep.tokenize.compiled.pieces import LETTER, MAX_BYTES, NUMBER, OTHER, WHITESPACE, Pieces

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = [byte for byte in range(256) if byte not in _PRINTABLE]
_LETTERS = [chr(0x100 + _MOVED.index(byte) if byte in _MOVED else byte) for byte in range(256)]

Spec = dict[str, Any]
Encode = Callable[[list[str]], list[np.ndarray]]


def _obstacle(spec: Spec) -> str | None:
    """The first setting in which `spec` is not like GPT-2's, if there is one."""
    model, splitter = spec["model"], spec.get("pre_tokenizer") or {}
    obstacles = {
        "is not a byte-level BPE": "merges" not in model
        or not all(letter in model["vocab"] for letter in _LETTERS),
        "normalises text": spec.get("normalizer") or spec.get("piece_normalizer"),
        "splits text in another way than GPT-2": splitter.get("type") != "ByteLevel"
        or splitter.get("add_prefix_space", True)
        or not splitter.get("use_regex", True),
        "has added tokens that are not special": any(
            not token["special"] for token in spec.get("added_tokens", [])
        ),
        "merges in an unusual way": any(
            map(model.get, ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"))
        ),
    }
    return next((reason for reason, present in obstacles.items() if present), None)


def byte_level_pieces(spec: Spec, vocab_size: int, load: Callable[[Spec], Encode]) -> Pieces | str:
    """What the compiled encoder needs, or why it cannot serve. `load` gives the library's."""
    if reason := _obstacle(spec):
        return reason
    vocab, merges = spec["model"]["vocab"], spec["model"]["merges"]
    tokens = [*_LETTERS, *(left + right for left, right in merges)]
    ids = [vocab.get(token, -1) for token in tokens]
    letters = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32)
    to_byte = np.full(int(letters.max()) + 1, -1, np.int16)
    to_byte[list(map(ord, _LETTERS))] = range(256)
    if min(ids) < 0 or len(set(ids)) < len(ids) or to_byte[letters].min() < 0:
        return "has merges that do not each make a new token"
    if len(letters) > MAX_BYTES:
        return "is too large"
    scores, splits = np.zeros(vocab_size, np.float32), np.zeros(vocab_size, np.int32)
    scores[ids] = -np.arange(len(ids))
    splits[ids[256:]] = [len(left) for left, _ in merges]
    return Pieces(
        text=to_byte[letters].astype(np.uint8).tobytes(),
        sizes=list(map(len, tokens)),
        ids=ids,
        scores=scores,
        byte_ids=np.array(ids[:256], np.int32),
        splits=splits,
        classify=_classifier(spec, load),
    )


def _classifier(spec: Spec, load: Callable[[Spec], Encode]) -> Callable[[np.ndarray], np.ndarray]:
    """What counts as a letter depends on the library's version of Unicode, so ask the library.

    In a tokenizer that merges "a", "0" and "!" with any byte, a character merges with the one
    whose class it shares.
    """
    samples = {"a": LETTER, "0": NUMBER, "!": OTHER}
    merges = [(sample, letter) for sample in samples for letter in _LETTERS]
    vocab = {token: n for n, token in enumerate([*_LETTERS, *map("".join, merges)])}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    encode = load({"version": "1.0", "pre_tokenizer": spec["pre_tokenizer"], "model": model})

    def classify(points: np.ndarray) -> np.ndarray:
        classes = np.full(len(points), WHITESPACE, np.uint8)
        for sample, found in samples.items():
            left = np.flatnonzero(classes == WHITESPACE)
            encoded = encode([sample + chr(point) for point in points[left].tolist()])
            classes[left[np.array([ids[0] >= 256 for ids in encoded], bool)]] = found
        return classes

    return classify
