"""A Hugging Face `tokenizer.json`, run by tokenizers 0.x or 1.x."""

import json
import re
from collections.abc import Collection
from functools import cached_property

import numpy as np
import orjson
import tokenizers

from lmprep.errors import LmprepError
from lmprep.tokenize.base import Ids, LibraryTokenizer, SpecialToken, separator_id
from lmprep.tokenize.byte_level import LETTERS
from lmprep.tokenize.compiled.pieces import Obstacle, Pieces
from lmprep.tokenize.info import JSON_NAME
from lmprep.tokenize.json_pieces import json_pieces
from lmprep.tokenize.special_tokens import document_end
from lmprep.tokenize.spelling import UTF8_BYTES
from lmprep.tokenize.tokenizers_library import VERSION_1, Library, Spec


def vocabulary_of(spec: Spec) -> dict[str, int]:
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):  # unigram: pairs of piece and score
        vocab = {piece: number for number, (piece, _) in enumerate(vocab)}
    return vocab | {token["content"]: token["id"] for token in spec.get("added_tokens", [])}


def plain_spec(spec: Spec) -> Spec:
    """`spec` without what would cut, pad, wrap or randomise a document."""
    model = spec["model"] | ({"dropout": None} if "dropout" in spec["model"] else {})
    unused = dict.fromkeys(("truncation", "padding", "post_processor"))
    return spec | {"model": model, "added_tokens": _as_numbered(spec)} | unused


def _as_numbered(spec: Spec) -> list[Spec]:
    """The added tokens with the ids that the library gives them, whatever the file declares."""
    ids = vocabulary_of({"model": spec["model"]})
    free = len(spec["model"]["vocab"])
    for token in spec.get("added_tokens", []):
        free = max(free, ids.setdefault(token["content"], free) + 1)
    return [token | {"id": ids[token["content"]]} for token in spec.get("added_tokens", [])]


def _hide(spec: Spec, special: Collection[str], salt: str) -> Spec:
    """`spec` with its special tokens renamed, so that no text spells them.

    `encode_special_tokens` is not enough: a model that has `</s>` in its own vocabulary, as every
    one converted from SentencePiece does, still finds it in the text.
    """
    names = {token: f"\U0010ffff{salt}{token}" for token in special if len(token) > 1}
    model = dict(spec["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        vocab = model["vocab"] = dict(model["vocab"])
        for token in names.keys() & vocab.keys():
            vocab[names[token]] = vocab.pop(token)
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        skip = len(model.get("continuing_subword_prefix") or "")
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [
            (left, right)
            for left, right in pairs
            if left not in names and right not in names and left + right[skip:] not in names
        ]
    added = [
        token | {"content": names[token["content"]], "special": True}
        if token["content"] in names
        else token
        for token in spec.get("added_tokens", [])
    ]
    return spec | {"model": model, "added_tokens": added}


class HuggingFaceTokenizer(LibraryTokenizer):
    """`eod` and `bos` are tokens or ids; without `eod`, `eos` or a sole special token serves."""

    def __init__(
        self,
        content: bytes,
        name: str,
        eod: str | int | None = None,
        bos: str | int | None = None,
        *,
        eos: str | None = None,
    ) -> None:
        self._name = name
        try:
            spec = plain_spec(orjson.loads(content.decode(json.detect_encoding(content))))
            vocabulary = vocabulary_of(spec)
            added = spec.get("added_tokens", [])
            special = [token["content"] for token in added if token["special"]]
            vocab_size = max(vocabulary.values()) + 1
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise LmprepError(
                f"{name} is not a tokenizer.json ({type(error).__name__}: {error}); name the "
                "file of that name that the tokenizers library saves"
            ) from None
        if isinstance(eod, int):  # stored shards may hold an id that their file only declared
            vocab_size = max(vocab_size, eod + 1)
        elif eod is None:
            eod = document_end(eos, vocabulary)
        super().__init__(
            "huggingface",
            {JSON_NAME: content},
            vocab_size=vocab_size,
            eod_id=eod if isinstance(eod, int) else separator_id(eod, vocabulary, special, name),
            bos_id=vocabulary.get(bos) if isinstance(bos, str) else bos,
        )
        self._separator = next((t for t, n in vocabulary.items() if n == self.info.eod_id), "")
        self._special = {
            token["content"]: SpecialToken(
                token["id"], bool(token.get("lstrip")), bool(token.get("rstrip"))
            )
            for token in added
            if token["special"] or token["id"] == self.info.eod_id
        }
        try:
            self._pieces = json_pieces(spec, [token for token in self._special if len(token) > 1])
            if isinstance(self._pieces, Obstacle):
                _ = self._library  # a file that it cannot load is refused before any work
        except Exception as error:  # the library raises bare Exceptions
            raise LmprepError(
                f"tokenizers {tokenizers.__version__} cannot load {name} ({error}); "
                "check the file, or upgrade tokenizers"
            ) from None

    def spec(self) -> Spec:
        """The file as `plain_spec` gives it. It is large, so it is read anew for each use."""
        return plain_spec(json.loads(self.files[JSON_NAME]))

    @cached_property
    def _library(self) -> Library:
        return Library(_hide(self.spec(), self._special, self.info.hash))

    def _encode_with_library(self, texts: list[str]) -> list[np.ndarray]:
        try:
            return self._library.encode(texts)
        except Exception as error:  # as when a word-level model has no token for unknown words
            raise LmprepError(
                f"{self._name} cannot encode the text ({error}); use a tokenizer that covers it"
            ) from error

    def keeps_every_byte(self) -> bool:
        pieces = self._pieces  # the compiled encoder normalises at most by NFC
        return isinstance(pieces, Pieces) and bool(pieces.byte_ids[UTF8_BYTES].min() >= 0)

    def _compilable(self) -> Pieces | Obstacle:
        return self._pieces

    def _library_name(self) -> str:
        old = "" if VERSION_1 else " (1.0 is many times faster)"
        return f"tokenizers {tokenizers.__version__}{old}"

    def encode(self, text: str) -> list[int]:
        return list(self._encode_with_library([text])[0].tolist())

    def decode(self, ids: Ids) -> str:
        return str(self._library.tokenizer.decode(np.asarray(ids, np.int64).tolist()))

    def separator(self) -> str:
        return self._separator

    def special_tokens(self) -> dict[str, SpecialToken]:
        return self._special

    def without_first_space(self) -> "HuggingFaceTokenizer | None":
        spec = self.spec()
        splitter = spec.get("pre_tokenizer") or {}
        steps = splitter.get("pretokenizers", [splitter])
        if not (first := next((s for s in steps if s.get("prepend_scheme") == "first"), None)):
            return None
        first["prepend_scheme"] = "never"
        return HuggingFaceTokenizer(json.dumps(spec).encode(), self._name, self.info.eod_id)

    def spellings(self) -> list[bytes]:
        spec = self.spec()
        added = {token["content"] for token in spec["added_tokens"]}
        byte_level = '"ByteLevel"' in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
        byte_piece = re.compile(r"<0x[0-9A-F]{2}>")
        values = {ord(letter): value for value, letter in enumerate(LETTERS)}
        spelled = [b""] * self.info.vocab_size
        for token, number in vocabulary_of(spec).items():
            if token in added:
                spelled[number] = b"" if token in self._special else token.encode()
            elif byte_level:
                spelled[number] = token.translate(values).encode("latin-1", "replace")
            elif byte_piece.fullmatch(token):
                spelled[number] = bytes.fromhex(token[3:5])
            else:  # decoders treat a text's first token apart, so take a second one
                once, twice = self.decode([number]), self.decode([number, number])
                spelled[number] = twice[len(once) :].encode()
        return spelled
