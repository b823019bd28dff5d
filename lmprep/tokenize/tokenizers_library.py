"""The tokenizers library, 0.x or 1.x, and what it makes of single characters."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import orjson
import tokenizers

from lmprep.tokenize.byte_level import LETTERS
from lmprep.tokenize.compiled.cutting.patterns import Members

VERSION_1 = hasattr(tokenizers.Tokenizer, "compile")

Spec = dict[str, Any]


class Library:
    """The calls that differ between the versions."""

    def __init__(self, spec: Spec) -> None:
        loaded: Any = tokenizers.Tokenizer.from_str(orjson.dumps(spec).decode())
        if not VERSION_1:
            loaded.encode_special_tokens = True
        self.tokenizer = loaded.compile() if VERSION_1 else loaded

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        if VERSION_1:
            encodings = self.tokenizer.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=True
            )
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]


def normaliser(settings: Spec) -> Callable[[str], str]:
    """Version 1 runs a normaliser only inside a tokenizer, so this one's ids are bytes."""
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    model = {"type": "BPE", "vocab": dict(zip(LETTERS, range(256), strict=True)), "merges": []}
    parts = {"normalizer": settings, "pre_tokenizer": level | {"use_regex": False}}
    library = Library({"version": "1.0", "model": model} | parts)
    if VERSION_1:
        return lambda text: library.encode([text])[0].astype(np.uint8).tobytes().decode()
    normalise: Callable[[str], str] = library.tokenizer.normalizer.normalize_str
    return normalise


def matching(atom: str) -> Members:
    """Finds the characters that match a regular expression of one character."""
    without = normaliser({"type": "Replace", "pattern": {"Regex": atom}, "content": ""})
    return lambda characters: set(characters).difference(without(characters))


def digits(characters: str) -> Collection[str]:
    """Those that `Digits` isolates. It follows another version of Unicode than expressions do."""
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    splitter = {"type": "Digits", "individual_digits": True}
    library = Library({"version": "1.0", "model": model, "pre_tokenizer": splitter})

    def among(some: str) -> str:
        if len(library.encode([some + "a"])[0]) == 1:
            return ""
        half = len(some) // 2
        return among(some[:half]) + among(some[half:]) if half else some

    return among(characters)
